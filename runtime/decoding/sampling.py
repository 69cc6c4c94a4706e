"""Choosing the next token from logits, as part of the step's own graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from secrets import randbits

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.noise import Noise
from rabbet.graph import InputError, NDArray, dtypes, primitives

# A cut-off is found four bits at a time, among the 30 that tell the floats from 0 to 1 apart.
_DIGITS, _SHIFTS = 16, range(28, -1, -4)
_PIECE = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    suppress: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name, kind, is_valid, wanted in [
            ("temperature", Real, lambda x: 0 <= x < np.inf, "a number from 0 up"),
            ("top_k", Integral, lambda x: x > 0, "a whole number above 0"),
            ("top_p", Real, lambda x: 0 < x <= 1, "a number above 0 and up to 1"),
            ("seed", Integral, lambda x: 0 <= x < 2**64, "a whole number from 0 up, of at most 64 bits"),
        ]:
            if (value := getattr(self, name)) is not None and not (isinstance(value, kind) and is_valid(value)):  # type: ignore[no-untyped-call]
                raise InputError(f"{name} must be {wanted}, not {value!r}")

    def inputs(self, rows: int, vocabulary: int) -> dict[str, NDArray]:
        """What `choose` takes. There is a plan for each set of names, so that none does work that is not asked for."""
        found: dict[str, NDArray] = {}
        if self.suppress:
            found["suppressed"] = np.isin(np.arange(vocabulary), self.suppress)
        if self.temperature == 0 or self.top_k == 1 or self.temperature is self.top_k is self.top_p is None:
            return found
        found["temperature"] = np.array([max(self.temperature or 1, 1e-30)], np.float32)
        seeds = np.random.SeedSequence(randbits(64) if self.seed is None else int(self.seed))
        found["seeds"] = seeds.generate_state(rows)[:, None]
        if self.top_k is not None and self.top_k < vocabulary:
            found["top_k"] = np.array([self.top_k], np.float32)
        if self.top_p is not None and self.top_p < 1:
            found["top_p"] = np.array([self.top_p], np.float32)
        return found


def choose(logits: Array, places: Array, given: Mapping[str, Array]) -> Array:
    """A token for each row of logits. Its random numbers follow from the row's seed and the token's place."""
    logits = xp.astype(widen(logits), dtypes.float32)
    if "suppressed" in given:
        logits = xp.where(given["suppressed"], -xp.inf, logits)
    if "temperature" not in given:
        return _argmax(logits)
    weights = xp.exp((logits - xp.max(logits, axis=1, keepdims=True)) / given["temperature"])
    if "top_k" in given:
        weights = _greatest(weights, xp.ones((1, 1), dtype=dtypes.float32), given["top_k"])
    if "top_p" in given:
        weights = _greatest(weights, weights, given["top_p"] * xp.sum(weights, axis=1, keepdims=True))
    # Of clocks that ring at random with these rates, each is the first with a chance in proportion to its rate.
    uniform = Noise((given["seeds"], places[:, None])).uniform((1, logits.shape[1]), dtypes.float32)
    return _argmax(weights / (2.0**-25 - xp.log1p(-uniform)))


def _argmax(x: Array) -> Array:
    """Along each row, in two rounds, so that all of a device can share one."""
    if x.shape[1] <= 4 * _PIECE:
        return xp.argmax(x, axis=1)
    pieces = xp.reshape(nn.pad(x, [(0, 0), (0, -x.shape[1] % _PIECE)], value=-xp.inf), (x.shape[0], -1, _PIECE))
    best = xp.clip(xp.argmax(xp.max(pieces, axis=2), axis=1), 0, pieces.shape[1] - 1)
    return best * _PIECE + xp.argmax(pieces[xp.arange(x.shape[0]), best], axis=1)


def _greatest(weights: Array, shares: Array, enough: Array) -> Array:
    """The fewest of each row's greatest weights whose shares add up to `enough`, with their equals. The rest are 0.

    Nothing is sorted. The least weight that stays is found digit by digit, as floats are in the order of their bits.
    """
    bits = Array(primitives.bitcast(weights.value, dtype=dtypes.int32))
    least = xp.zeros((1, 1), dtype=dtypes.int32)
    for shift in _SHIFTS:
        digits = xp.arange(1, min(_DIGITS, 2 ** (30 - shift)), dtype=dtypes.int32)
        totals = xp.sum(xp.where(bits[:, None] >= (least + (digits << shift))[..., None], shares[:, None], 0), axis=2)
        least = least + (xp.max(xp.where(totals >= enough, digits, 0), axis=1, keepdims=True) << shift)
    return xp.where(bits >= least, weights, 0)
