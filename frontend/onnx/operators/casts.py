"""Conversions between element types."""

import ml_dtypes

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.registry import choose, operator
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.graph import DType, dtypes, primitives
from rabbet.graph.dtypes import Category


def convert(x: Array, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` in another dtype. With `saturate`, a narrow float takes its greatest value in place of overflowing."""
    if x.dtype == dtype or dtypes.category(dtype) is not Category.STORAGE:
        return xp.astype(x, dtype)
    if "int" in dtype.name:
        # An integer wraps. A float that does not fit has no stated result, and wraps too.
        return xp.astype(xp.astype(x, dtypes.int32), dtype)
    wide = x if x.dtype == dtypes.float64 else xp.astype(x, dtypes.float32)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _power_of_two(xp.astype(wide, dtypes.float32), dtype, saturate, round_mode)
    limit = xp.finfo(dtype).max
    return xp.astype(xp.clip(wide, -limit, limit) if saturate else wide, dtype)


def _power_of_two(x: Array, dtype: DType, saturate: bool, round_mode: str) -> Array:
    """float8e8m0 is the exponent field of a float32, with 255 for NaN."""
    bits = Array(primitives.bitcast(x.value, dtype=dtypes.int32)) & 0x7FFFFFFF
    carry = choose(round_mode, {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0})
    exponent = (xp.minimum(bits, 0x7F800000) + carry) >> 23
    exponent = xp.where(xp.isnan(x), 255, xp.minimum(exponent, 254) if saturate else exponent)
    return Array(primitives.bitcast(xp.astype(exponent, dtypes.uint8).value, dtype=dtype))


@operator("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    if (dtype := dtype_of(to)) == dtypes.bool_:
        return Array(primitives.bitcast(x.value, dtype=dtypes.uint8)) != 0
    source = xp.astype(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    return Array(primitives.bitcast(source.value, dtype=dtype))
