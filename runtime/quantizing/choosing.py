"""Which scheme each site has: the first of its own list, until the speed check or the budget moves it down the list."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, TypeAlias

import numpy as np

from rabbet.graph import NDArray
from rabbet.runtime.quantizing.calibration import Calibration
from rabbet.runtime.quantizing.schemes import DEEPEST, Dynamic, Scheme, Static, WeightOnly, ranges
from rabbet.runtime.quantizing.schemes.ranges import FixedRange, RowRange
from rabbet.runtime.quantizing.sites import Site, Sites

SchemeName: TypeAlias = Literal["auto", "static", "dynamic", "weights8", "weights4"]

_DYNAMIC_GAIN = 3
"""A product starts as dynamic if that leaves this many times less error. It takes one more pass over the input."""
_SMALL_TABLE = 0.01
"""A table with less than this share of the weights is likely one of positions or rotations, which are sensitive."""
_COSTS = {"dynamic": 0.1, "weights8": 0.15}
"""What a site gives up by moving to a scheme, as a share of what it gives up by moving to float."""


@dataclass(frozen=True)
class Wishes:
    """What the user asked for."""

    scheme: SchemeName
    for_size: bool
    block_size: int
    float_layers: Collection[str]


class Choice:
    """For each site, the schemes that are left to it. It has the first, and with none it is in float."""

    def __init__(self, sites: Sites, calibration: Calibration, wishes: Wishes) -> None:
        self._calibration, self._wishes, self._weight_bytes = calibration, wishes, sites.weight_bytes
        self._ranges: dict[Site, tuple[FixedRange, RowRange]] = {}
        self.reasons = {site: why for site in sites if (why := self._refusal(site))}
        self._left = {site: list(self._schemes(site)) for site in sites if site not in self.reasons}
        self._tie_embeddings()

    @property
    def schemes(self) -> dict[Site, Scheme]:
        return {site: left[0] for site, left in self._left.items() if left}

    def to_float(self, reasons: Mapping[Site, str]) -> None:
        for site, reason in reasons.items():
            self._left[site], self.reasons[site] = [], reason

    def reduce_error(self, gains: Mapping[Site, NDArray], worth: Mapping[Site, float], shares: NDArray) -> None:
        """Move sites down their lists, those first that cost least for it, until only a share of each loss is left.

        Args:
            gains: For each site, the loss in each part of the outputs, for each unit of its scheme's error.
            worth: The time or the bytes that each site saves.
            shares: For each part.
        """

        def losses() -> NDArray:
            return np.asarray(sum(gains[site] * scheme.error for site, scheme in self.schemes.items()))

        def moves(part: int) -> Iterator[tuple[float, Site, int]]:
            for site, scheme in self.schemes.items():
                later = [*((x.error, _COSTS[x.name]) for x in self._left[site][1:]), (0.0, 1.0)]
                for steps, (error, cost) in enumerate(later, 1):
                    yield gains[site][part] * (scheme.error - error) / (cost * worth[site]), site, steps

        totals = np.maximum(losses(), 1e-300)
        while self.schemes and (excess := losses() / totals / shares).max() > 1:
            _, site, steps = max(moves(part := int(excess.argmax())), key=itemgetter(0))
            scheme, self._left[site] = self._left[site][0], self._left[site][steps:]
            blame = gains[site][part] * scheme.error / totals[part]
            self.reasons[site] = f"over the budget: as {scheme.name} it caused {blame:.1%} of the error"

    def _refusal(self, site: Site) -> str | None:
        wishes, seen = self._wishes, self._calibration.of(site)
        if site.refusal:
            return site.refusal
        if any(name in wishes.float_layers for name in site.layers):
            return "it is among the layers that were asked to stay in float"
        if site.kind == "embedding" and not wishes.for_size:
            return "a lookup is no faster in integers; ask for size to quantise its table"
        if site.kind == "embedding" and site.weights.type.nbytes < _SMALL_TABLE * self._weight_bytes:
            return "its table is too small a part of the model to be worth any error"
        if site.kind == "embedding" or wishes.scheme.startswith("weights"):
            return "its rows are shorter than half a block" if 2 * site.depth < wishes.block_size else None
        if site.depth > DEEPEST:
            return "its sums could overflow 32 bits"
        if seen is not None and not seen.is_finite:
            return "its input is not always finite"
        if wishes.scheme != "static" or (seen and seen.is_enough):
            return None
        return (
            "it is inside a loop or a branch, where no range is seen" if site.is_inner else "too few samples reach it"
        )

    def _schemes(self, site: Site) -> Iterator[Scheme]:
        name, block_size = self._wishes.scheme, self._wishes.block_size
        seen = seen if (seen := self._calibration.of(site)) and seen.is_enough else None
        if site.kind == "embedding" or name.startswith("weights"):
            yield from (WeightOnly(site, seen, bits, block_size) for bits in (4, 8)[name != "weights4" :])
            return
        if seen is None:
            yield Dynamic(site, None, ranges.plain_row_range(site.channels))
            return
        if (first := site.siblings[0]) not in self._ranges:
            readers = ranges.Readers(site.siblings, seen)
            self._ranges[first] = ranges.fixed_range(readers), ranges.row_range(readers)
        static, dynamic = Static(site, seen, self._ranges[first][0]), Dynamic(site, seen, self._ranges[first][1])
        if name != "auto":
            yield static if name == "static" else dynamic
            return
        # An image's range is hardly narrower than that of all images, while a token's may well be.
        helps = site.kind == "matmul" and dynamic.error < static.error
        if not (helps and dynamic.error * _DYNAMIC_GAIN < static.error):
            yield static
        if helps:
            yield dynamic
        if self._wishes.for_size and 2 * site.depth >= block_size:
            yield WeightOnly(site, seen, 8, block_size)

    def _tie_embeddings(self) -> None:
        """A language model's last product often has its embedding's weights. They are then rounded and stored once."""
        blocked = {site: [x for x in left if isinstance(x, WeightOnly)] for site, left in self._left.items()}
        tables = [site for site in blocked if site.kind == "embedding"]
        for head in (site for site, left in self._left.items() if site.kind == "matmul" and blocked[site] == left):
            for table in (x for x in tables if x.weights.shape[::-1] == head.weights.shape[-2:]):
                if np.array_equal(table.rows(), head.rows()):
                    for lookup, product in zip(blocked[table], blocked[head], strict=True):
                        lookup.head, product.is_tied = product, True
