"""Elementwise comparisons, tests, and operations on truth values and bits."""

from typing import Any

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.operands import aligned, binary, cast, filled, promoted, unary, value_of
from rabbet.graph import Op, Value, dtypes
from rabbet.graph.primitives import elementwise as e

__all__ = [
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "equal",
    "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal", "signbit", "where",
]  # fmt: skip


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 == x2`."""
    return _compare(e.equal, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 != x2`."""
    return _compare(e.not_equal, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 < x2`."""
    return _compare(e.less, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 <= x2`."""
    return _compare(e.less_equal, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 > x2`."""
    return _compare(e.less, x2, x1)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >= x2`."""
    return _compare(e.less_equal, x2, x1)


def isnan(x: ArrayLike, /) -> Array:
    """Whether each element is NaN, in either part if it is complex."""
    return _test(e.isnan, x)


def isinf(x: ArrayLike, /) -> Array:
    """Whether each element is infinite, in either part if it is complex."""
    return _test(e.isinf, x)


def isfinite(x: ArrayLike, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    return ~(isnan(x) | isinf(x))


def signbit(x: ArrayLike, /) -> Array:
    """Whether each sign bit is set, as it is in -0.0."""
    return unary(e.signbit, x, inexact=True)


def logical_not(x: ArrayLike, /) -> Array:
    """`not x`."""
    return aligned(e.bitwise_invert, _truth(x))


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 and x2`."""
    return aligned(e.bitwise_and, _truth(x1), _truth(x2))


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 or x2`."""
    return aligned(e.bitwise_or, _truth(x1), _truth(x2))


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Whether exactly one of each pair is true."""
    return aligned(e.bitwise_xor, _truth(x1), _truth(x2))


def bitwise_invert(x: ArrayLike, /) -> Array:
    """`~x`."""
    return unary(e.bitwise_invert, x)


def bitwise_and(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 & x2`."""
    return binary(e.bitwise_and, x1, x2)


def bitwise_or(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 | x2`."""
    return binary(e.bitwise_or, x1, x2)


def bitwise_xor(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ^ x2`."""
    return binary(e.bitwise_xor, x1, x2)


def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 << x2`. Shifting by the width or more gives 0."""
    return binary(e.bitwise_left_shift, x1, x2)


def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >> x2`, which keeps the sign."""
    return binary(e.bitwise_right_shift, x1, x2)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return aligned(e.where, _truth(condition), *promoted(x1, x2))


def _truth(x: ArrayLike) -> Value:
    return cast(value_of(x), dtypes.bool_)


def _test(op: Op, x: ArrayLike) -> Array:
    value = value_of(x)
    return Array(filled(value.shape, False, dtypes.bool_) if value.dtype.kind in "biu" else op(value))


def _compare(op: Op, x1: Any, x2: Any) -> Array:
    return binary(op, _comparable(x1, x2), _comparable(x2, x1))


def _comparable(x: Any, other: Any) -> Any:
    """A Python integer beyond the range of the other's dtype compares as an infinity does."""
    if type(x) is int and hasattr(other, "dtype") and dtypes.is_integer(other.dtype):
        least, greatest = dtypes.extremes(other.dtype)
        return x if least <= x <= greatest else x * float("inf")
    return x
