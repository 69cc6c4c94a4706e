"""The right operand of a fast inner product, scaled so that each term's weights and each column's are about 1."""

from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.backends.tvm.cpu.schedules.tiles import Columns
from rabbet.graph import NDArray, Shape

FEWEST_TERMS = 32
"""A row's size must be spread over so many. They are more than a column has weights too faint to show beside it."""

# The mean square of a column's crossed products, which its sums carry in vain and round with.
_MOST_CROSSED = 16
_FAINT, _MOST_FAINT = 2.0**-10, 24
_SMALL, _MOST_SMALL_SHARE = 2.0**-6, 0.25


@dataclass(frozen=True)
class Layout:
    """A step takes one term from each third of a tap's depth.

    A panel has a row of weights for each term, one with its columns' crossed sums, negated, and one with their factors.
    After the panels come the terms' factors, a third at a time, and a flag that is 1 if the weights are even.
    """

    taps: Shape
    depth: int
    columns: Columns

    @property
    def third(self) -> int:
        return -(-self.depth // 3)

    @property
    def steps(self) -> int:
        return prod(self.taps) * self.third

    @property
    def groups(self) -> int:
        """How many vectors hold a third of all terms."""
        return -(-self.steps // self.columns.lanes)

    @property
    def crossed(self) -> int:
        return 3 * self.steps

    @property
    def column_factors(self) -> int:
        return 3 * self.steps + 1

    @property
    def panel_size(self) -> int:
        return (3 * self.steps + 2) * self.columns.vectors * self.columns.lanes

    @property
    def term_factors(self) -> int:
        return self.columns.panels * self.panel_size

    @property
    def flag(self) -> int:
        return self.term_factors + 3 * self.groups * self.columns.lanes

    @property
    def size(self) -> int:
        return self.flag + self.columns.lanes

    def pack(self, w: NDArray, packed: NDArray) -> None:
        """Write `[taps, depth, columns]` over zeros, a panel at a time, so that no whole copy is made."""
        panels = packed[: self.term_factors].reshape(self.columns.panels, 3 * self.steps + 2, -1)
        terms = packed[self.term_factors : self.flag].reshape(3, -1)[:, : self.steps]
        self._arrange(w, panels)
        if (factors := _balance(panels)) is None:
            self._arrange(w, panels)
            panels[:, self.crossed], panels[:, self.column_factors], terms[...] = 0, 1, 1
        else:
            terms[...], packed[self.flag] = factors.reshape(-1, 3).T, 1

    def _arrange(self, w: NDArray, panels: NDArray) -> None:
        for panel, columns in zip(panels, self.columns.arrange(np.arange(w.shape[-1])), strict=True):
            is_run = (np.diff(columns) == 1).all()
            source = w[..., slice(columns[0], columns[-1] + 1) if is_run else columns]
            steps = panel[:-2].reshape(len(w), self.third, 3, -1)
            for term in range(3):
                part = source[:, term * self.third : (term + 1) * self.third]
                steps[:, : part.shape[1], term] = part


def _power_of_two(mean_squares: NDArray) -> NDArray:
    """The nearest to each root, or 0."""
    return np.asarray(np.exp2(np.rint(np.log2(mean_squares) / 2)), np.float32)


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def _balance(panels: NDArray) -> NDArray | None:
    """Scale the panels and fill their last two rows. Gives the terms' factors, or None if the weights stay uneven."""
    weights, crossed, columns = panels[:, :-2], panels[:, -2], panels[:, -1]
    squares = np.zeros(weights.shape[1])
    for w, factors in zip(weights, columns, strict=True):
        factors[...] = _power_of_two(np.einsum("kj,kj->j", w, w, dtype=np.float64) / len(w))
        w /= np.where(factors, factors, 1)
        squares += np.einsum("kj,kj->k", w, w, dtype=np.float64)
    terms = _power_of_two(squares / np.count_nonzero(columns))
    if not (np.isfinite(columns).all() and np.isfinite(terms).all()):
        return None
    # With signs at random, the crossed products do not pile up where the values have a mean.
    terms *= np.random.default_rng(0).choice([-1, 1], len(terms))
    divisors, used = np.where(terms, terms, 1)[:, None], np.count_nonzero(terms)
    for w, sums, factors in zip(weights, crossed, columns, strict=True):
        w /= divisors
        products, sizes = w[0::3] * w[1::3], np.abs(w)
        sums[...] = -products.sum(axis=0, dtype=np.float64)
        faint, small = (used - (sizes >= bound).sum(axis=0, dtype=np.int32) for bound in (_FAINT, _SMALL))
        is_uneven = (faint > _MOST_FAINT) | (small > _MOST_SMALL_SHARE * used)
        if (is_uneven | (np.square(products).mean(axis=0) > _MOST_CROSSED))[factors > 0].any():
            return None
    # The terms take the size of small weights, so that a sum does not overflow before a plain one would.
    shift = min(columns.max(), 1 / np.abs(terms).max())
    columns /= shift
    return terms * shift if np.isfinite(columns).all() else None
