"""Choosing how a site's input is stored in bytes, by the error that each choice would leave in the site's results.

Each channel has a step of its own, which the weights then absorb. That evens out the ranges that one layer hands to the
next (equalisation), and moves outlying channels into the weights (smoothing). It is all but free at run time, as the
layer before multiplies by a vector anyway. Errors are mean squares, as a share of the results' variance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rabbet.graph import NDArray
from rabbet.runtime.quantizing.schemes.statistics import Statistics
from rabbet.runtime.quantizing.sites import Site

_STRENGTHS = (0.0, 0.5, 0.75, 1.0)
"""How far the channels' ranges are evened out."""
_REACHES = (1.25, 1.0, 0.85, 0.7, 0.55)
"""The range that is stored, as a share of the one that was seen."""
_ROW_ZERO_POINTS = (128, 80, 40, 16)
_MOST_COLUMNS = 96
_NARROWEST = 1 / 64
"""A channel that calibration found nearly dead is given this share of a usual range, as it may yet come alive."""


@dataclass(frozen=True, eq=False)
class FixedRange:
    """`x = step * (byte - zero_point)`, with one of each for each channel."""

    step: NDArray
    zero_point: NDArray
    error: float


@dataclass(frozen=True, eq=False)
class RowRange:
    """`x = shift + step * scale * (byte - zero_point)`, where each row gets the least scale that holds it."""

    shift: NDArray
    step: NDArray
    zero_point: int
    error: float


class Readers:
    """How the products that read a tensor would suffer from errors in it, and from the rounding of their weights."""

    def __init__(self, sites: Sequence[Site], seen: Statistics) -> None:
        self.seen, self.is_pointwise = seen, all(site.is_pointwise for site in sites)
        self._variance = seen.variance + max(seen.mean_square.max() * 1e-12, 1e-30)
        self._magnitudes: list[NDArray] = []
        self.importance = np.zeros(seen.low.size)
        """By channel: the error that the results get from a mean square of 1 in it."""
        peaks = []
        for site in sites:
            w = site.grouped()
            squares = np.einsum("tgio,tgio->gi", w, w).reshape(-1).astype(float)
            total = max(float(squares @ self._variance), 1e-30)
            self.importance += squares / total
            stride = -(-w.shape[-1] // _MOST_COLUMNS)
            some = np.abs(w[..., ::stride]).max(axis=0).astype(float)
            self._magnitudes.append(some * np.sqrt(len(w) * w.shape[-1] / some.shape[-1] / total))
            relative = some / np.maximum(some.max(axis=1, keepdims=True), 1e-30)
            peaks.append(np.sqrt((relative**2).mean(axis=-1)).reshape(-1))
        self._peaks = np.maximum(np.max(peaks, axis=0), 1 / 32)
        if any(site.has_other_readers and site.kind == "conv" for site in sites):
            # The bytes also stand for the tensor in a residual sum, where every channel counts.
            self.importance += 1 / self._variance.sum()

    def proportions(self, spread: NDArray, strength: float) -> NDArray:
        """The channels' steps, but for a common factor."""
        usual = max(float(np.sqrt((spread.astype(float) ** 2).mean())), 1e-20)
        evened = np.maximum(spread / usual, _NARROWEST) ** strength
        return np.asarray(evened / self._peaks ** (1 - strength) if strength else evened, np.float32)

    def weight_error(self, step: NDArray) -> float:
        """Of 8-bit weights that have absorbed these steps. Its mean is left out, as the bias makes up for it."""
        total = 1e-15
        for magnitudes in self._magnitudes:
            steps, variance = (x.reshape(len(magnitudes), -1) for x in (step.astype(float), self._variance))
            units = (magnitudes * steps[..., None]).max(axis=1) / 127
            total += float((units**2).sum(axis=1) @ (variance / steps**2).sum(axis=1)) / 12
        return total


def fixed_range(readers: Readers) -> FixedRange:
    seen, importance = readers.seen, readers.importance
    rows, shares = seen.rows()
    # Zero is stored exactly, so the elements that a ReLU cut off have no error.
    rounded = importance * np.maximum(shares @ (rows != 0), 0.05) / 12

    def trials() -> Iterator[tuple[float, float, float]]:
        for strength in _STRENGTHS:
            for reach in _REACHES:
                step, zero_point = _grid(readers, seen.first_low, seen.first_high, strength, reach)
                beyond = rows - np.clip(rows, -zero_point * step, (255 - zero_point) * step)
                clipping = (shares @ (beyond * beyond)) @ importance
                yield float(clipping + rounded @ step.astype(float) ** 2 + readers.weight_error(step)), strength, reach

    error, strength, reach = min(trials())
    step, zero_point = _grid(readers, seen.low, seen.high, strength, reach)
    return FixedRange(step, zero_point.astype(np.int32), error)


def _grid(readers: Readers, low: NDArray, high: NDArray, strength: float, reach: float) -> tuple[NDArray, NDArray]:
    """Steps and zero points that hold these ranges."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    step = readers.proportions(high - low, strength)
    if readers.is_pointwise:
        span = ((high - low) / step).max()
        below = np.where(low < 0, 0.5 - (high + low) / step / max(2 * span, 1e-20), 0).clip(0, 1)
    else:
        # Padding is one byte for all channels.
        span = (high / step).max() - (low / step).min()
        below = np.full_like(step, -(low / step).min() / max(span, 1e-20))
    # A floor, such as ReLU's or GELU's, is reached often and never passed, so only the other end moves.
    zero_point = np.ceil(255 * np.where(below < 0.2, below / reach, below)).astype(np.float32)
    return step * np.float32(max(span * reach, 1e-12) / 255), zero_point


def row_range(readers: Readers) -> RowRange:
    seen = readers.seen
    rows, shares = seen.rows()
    shift = (seen.mean * readers.is_pointwise).astype(np.float32)
    spread, centred = np.sqrt(np.sqrt(seen.variance) * (seen.high - seen.low)), rows - shift

    def trials() -> Iterator[RowRange]:
        for strength in _STRENGTHS:
            step = readers.proportions(spread, strength)
            scaled, weight_error = centred / step, readers.weight_error(step)
            above, below = scaled.max(axis=1).astype(float), -scaled.min(axis=1).astype(float)
            for zero_point in _ROW_ZERO_POINTS:
                scales = np.maximum(above / (255 - zero_point), below / zero_point)
                rounding = float(shares @ scales**2 * (readers.importance @ step**2)) / 12
                yield RowRange(shift, step, zero_point, rounding + weight_error)

    return min(trials(), key=lambda x: x.error)


def plain_row_range(channels: int) -> RowRange:
    """For an input of which nothing is known."""
    return RowRange(np.zeros(channels, np.float32), np.ones(channels, np.float32), 128, 1e-4)
