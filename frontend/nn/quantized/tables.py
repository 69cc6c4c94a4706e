"""Functions of one 8-bit or 16-bit number, worked out for every such number and then looked up."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized, round_away
from rabbet.graph import DType, NDArray, Value, dtypes, weight

RealFunction: TypeAlias = Callable[[NDArray], Any]

_INT16_MIN, _INT16_MAX = dtypes.extremes(dtypes.int16)


def every(dtype: DType) -> Array:
    """All the numbers of a narrow integer type, in the order of their bits."""
    return as_array(np.arange(256**dtype.itemsize).astype(dtype))


def look_up(table: Any, x: Array) -> Array:
    """The entries for `x` in a table that was made from `every`. An unsigned index is always in range."""
    return xp.take(table, xp.astype(x, np.dtype(f"uint{8 * x.dtype.itemsize}")))


def tabulated(function: Callable[[Quantized], Array], x: Quantized) -> Array:
    """`function(x)`, at the cost of one look-up."""
    return look_up(function(x.holding(every(x.dtype))), x.stored)


def apply(function: RealFunction, x: Quantized, result: Encoding) -> Array:
    """A function of float32 numbers: at each 8-bit number, or along 512 line segments through the 16-bit ones."""
    with np.errstate(all="ignore"):
        if x.dtype.itemsize == 1:
            real = function(np.asarray(x.holding(every(x.dtype)).real()))
            # The inverse of a vanishing scale is infinite, and 0 is still to be stored as 0.
            return look_up(result.round(as_array(np.nan_to_num(real * (1 / result.scale32)))), x.stored)
        ends = np.array([_INT16_MIN, _INT16_MAX], np.float32)
        spans = ((ends - e.zero_point.astype(np.float32)) * e.scale32 for e in (x.encoding, result))
        drawn, overflows = segments(function, *spans)
        if overflows.any():
            real = function(np.asarray(x.holding(every(x.dtype)).real(dtypes.float64)))
            drawn = np.where(overflows, np.asarray(result.quantize_exactly(real)), drawn)
        return look_up(as_array(drawn), x.stored)


def segments(function: RealFunction, domain: NDArray, image: NDArray) -> tuple[NDArray, NDArray]:
    """The table of a function that is drawn as 512 segments, each lifted by half of its error in the middle.

    `domain` and `image` are the real numbers at the two ends of int16, in the precision to work in. The second result
    marks the entries that are void, as the function is too far outside the image near them.
    """

    def nearest(x: NDArray) -> NDArray:
        return np.asarray(round_away(np.clip(x, -(2**30), 2**30)))

    step, gain = (domain[1] - domain[0]) / 512, 65536 / (image[1] - image[0])
    starts = domain[0] + np.arange(513, dtype=domain.dtype) * step
    heights, middles = function(starts) * gain, function(starts[:-1] + step / 2) * gain
    error = nearest((heights[1:] + nearest(heights[:-1])) / 2) - nearest(middles)
    knots = np.append(nearest(heights[:-1]) - nearest(error / 2), nearest(function(domain[1:]) * gain))
    knots = np.clip(knots, _INT16_MIN, _INT16_MAX).astype(np.int32)
    segment, offset = np.divmod(np.asarray(every(dtypes.int16), np.int32) - _INT16_MIN, 128)
    table = knots[segment] + ((np.diff(knots).astype(np.int16)[segment] * offset + 64) >> 7)
    # A knot depends on the segment that starts at it, so an overflow also spoils the segment before.
    fits = (abs(heights[:-1]) < 2**30) & (abs(middles) < 2**30) & (abs(heights[1:]) < 2**30)
    return table.astype(np.int16), ~np.take(fits & np.append(fits[1:], True), segment)


def logistic16(x: Array, multiplier: int, shift: int) -> Array:
    """The logistic function in Q0.15 of int16 `x`, where `x * multiplier >> shift` counts steps of 1 / (3 * 4096)."""
    return look_up(Array(_s_curve(multiplier, shift, is_tanh=False)), x)


def tanh16(x: Array, multiplier: int, shift: int) -> Array:
    """The same for tanh."""
    return look_up(Array(_s_curve(multiplier, shift, is_tanh=True)), x)


@lru_cache(maxsize=64)
def _s_curve(multiplier: int, shift: int, *, is_tanh: bool) -> Value:
    """Both functions interpolate one table of 256 knots, 1/24 apart, as `tanh(x) = 2 * logistic(2 * x) - 1`."""
    exact = 65536 / (1 + np.exp(-np.arange(513) / 48))
    lift = (exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2) / 2
    knots = np.append(np.round(exact[:-1:2] + lift)[:255], [65535, 65535]).astype(np.int64)
    x = (np.asarray(every(dtypes.int16), np.int64) * multiplier + ((1 << shift) >> 1)) >> shift
    bits = 8 if is_tanh else 9
    knot, offset = np.minimum(np.abs(x) >> bits, 255), np.abs(x) % (1 << bits)
    height = (knots[knot] << bits) + offset * np.diff(knots)[knot]
    if is_tanh:
        result = np.where(x >= 0, height - 2**23 + 128, 2**23 - height + 127) >> 8
    else:
        height = np.where(knot == 255, 32767 << 10, height)
        result = np.where(x >= 0, height + 512, 2**25 - height + 511) >> 10
    return weight(result.astype(np.int16))
