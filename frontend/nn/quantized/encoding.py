"""How integers stand for real numbers, in layers whose scales are known when they are built."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.quantized.affine import DEQUANTIZE
from rabbet.frontend.nn.quantized.fixed_point import INT32_MAX, Multiplier
from rabbet.frontend.xp.operands import ranked
from rabbet.graph import DType, NDArray, Quantization, Shape, dtypes


def round_away(x: Any) -> Array:
    """The nearest integers, with halves taken away from zero as C's `round` does."""
    x = as_array(x)
    whole = xp.trunc(x)
    return whole + xp.trunc((x - whole) * 2)


def to_float32_precision(x: Any) -> NDArray:
    """float64 numbers with float32's 24 digits. Unlike float32 ones, they neither overflow nor vanish."""
    fraction, exponent = np.frexp(x)
    return np.asarray(np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent))


@dataclass(frozen=True)
class Encoding:
    """`real = scale * (stored - zero_point)`, with stored values from `low` to `high`.

    The scale is a float32 number that is held in float64, in which multipliers are worked out. The zero point is int32.
    Each is a scalar, or broadcasts against the tensor along one axis.
    """

    dtype: DType
    scale: NDArray
    zero_point: NDArray
    low: int
    high: int

    @classmethod
    def of(cls, dtype: Any, scale: Any, zero_point: Any = 0, *, axis: int = 0, rank: int = 1) -> "Encoding":
        """From one scale and zero point, or from one for each index along `axis` of a tensor of this rank."""
        scale, zero_point = np.asarray(scale, np.float32).astype(float), np.asarray(zero_point, np.int32)
        along = (-1,) + (1,) * (rank - 1 - axis % max(rank, 1))
        zero_point = zero_point.reshape(along) if np.ptp(zero_point) else np.asarray(zero_point.flat[0])
        dtype = np.dtype(dtype)
        return cls(dtype, scale.reshape(along if scale.size > 1 else ()), zero_point, *dtypes.extremes(dtype))

    @property
    def scale32(self) -> NDArray:
        """The scale, for arithmetic on float32 tensors."""
        return self.scale.astype(np.float32)

    def quantization(self, rank: int) -> Quantization:
        """The same, as the spec of a tensor of this rank states it."""
        if not self.scale.ndim:
            return Quantization(float(self.scale), int(self.zero_point))
        scales, zero_points = (tuple(x.ravel().tolist()) for x in np.broadcast_arrays(self.scale, self.zero_point))
        return Quantization(scales, zero_points, rank - self.scale.ndim)

    def matches(self, other: "Encoding") -> bool:
        """Whether the two read the same integers alike."""
        same_numbers = np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)
        return self.dtype == other.dtype and same_numbers

    def within(self, low: float, high: float) -> "Encoding":
        """This encoding, storing only real numbers from `low` to `high`: a fused activation."""
        if (low, high) == (-np.inf, np.inf):
            return self
        ends = np.asarray(self.quantize(np.array([low, high], np.float32)))
        return replace(self, low=int(ends[0]), high=int(ends[1]))

    def clamp(self, stored: Array) -> Array:
        """Integers of any width, held to this encoding's range and given its dtype."""
        least, greatest = dtypes.extremes(stored.dtype)
        stored = xp.maximum(stored, self.low) if self.low > least else stored
        return xp.astype(xp.minimum(stored, self.high) if self.high < greatest else stored, self.dtype)

    def store(self, steps: Array) -> Array:
        """The stored form of `scale * steps`, for whole `steps`."""
        return self.clamp(steps + self.zero_point if self.zero_point.any() else steps)

    def rescale(self, x: Array, factor: Any) -> Array:
        """The stored form of `scale * factor * x`, for int32 or int64 `x`, in fixed point."""
        room = INT32_MAX - int(np.abs(self.zero_point).max())
        return self.store(Multiplier.of(factor).times(x, limit=room))

    def round(self, steps: Array) -> Array:
        """The stored form of `scale * steps`, for float `steps`. Halves go away from zero."""
        low, high = (np.asarray(end - self.zero_point.astype(float), steps.dtype) for end in (self.low, self.high))
        whole = xp.astype(round_away(xp.clip(steps, low, high)), dtypes.int32)
        return xp.astype(whole + self.zero_point if self.zero_point.any() else whole, self.dtype)

    def quantize(self, real: Any) -> Array:
        """The stored form of real numbers."""
        # Backends may take a subnormal divisor for 0.
        if np.any(self.scale < np.finfo(np.float32).smallest_normal):
            return self.quantize_exactly(real)
        return self.round(xp.astype(real, dtypes.float32) / self.scale32)

    def quantize_exactly(self, real: Any) -> Array:
        """The same in float64, where no scale is too small or too large. A scale of 0 stores only 0."""
        return self.round(xp.astype(real, dtypes.float64) / np.where(self.scale > 0, self.scale, np.inf))


@dataclass(frozen=True)
class Quantized:
    """Stored integers, and how to read them."""

    stored: Array
    encoding: Encoding

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def scale(self) -> NDArray:
        return self.encoding.scale

    @property
    def zero_point(self) -> NDArray:
        return self.encoding.zero_point

    def steps(self) -> Array:
        """How many scales each element is from zero, as int32."""
        wide = xp.astype(self.stored, dtypes.int32)
        return wide - self.zero_point if self.zero_point.any() else wide

    def real(self, dtype: DType = dtypes.float32) -> Array:
        """The numbers that the elements stand for."""
        if self.stored.value.is_weight and len(self.shape) == 2 and dtype == dtypes.float32:
            # In this form, lowering can keep the integers.
            parameters = as_array(self.scale.astype(dtype)), as_array(self.zero_point.astype(dtypes.int32))
            return Array(DEQUANTIZE(self.stored.value, *(ranked(x.value, 2) for x in parameters)))
        return xp.astype(self.steps(), dtype) * self.scale.astype(dtype)

    def holding(self, stored: Array) -> "Quantized":
        """Other integers, read in the same way."""
        return Quantized(stored, self.encoding)

    def requantize(self, encoding: Encoding) -> Array:
        """The same numbers in another encoding."""
        if self.encoding.matches(encoding):
            return encoding.clamp(self.stored)
        factor = self.scale / encoding.scale
        return encoding.store(self.steps()) if np.all(factor == 1) else encoding.rescale(self.steps(), factor)
