"""Elementwise arithmetic and rounding."""

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.logic import isinf, where
from rabbet.frontend.xp.operands import binary, cast, filled, promoted, unary, value_of
from rabbet.graph import Op, dtypes
from rabbet.graph.primitives import elementwise as e

__all__ = [
    "abs", "add", "ceil", "clip", "conj", "copysign", "divide", "floor", "floor_divide", "imag", "maximum", "minimum",
    "multiply", "negative", "nextafter", "positive", "pow", "real", "reciprocal", "remainder", "round", "sign",
    "square", "subtract", "trunc",
]  # fmt: skip


def add(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 + x2`."""
    return binary(e.add, x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2`."""
    return binary(e.subtract, x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * x2`."""
    return binary(e.multiply, x1, x2)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2`. Integers are taken as float64."""
    return binary(e.divide, x1, x2, inexact=True)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 // x2`, rounded down. An integer divided by zero gives 0."""
    x, y = map(Array, promoted(x1, x2))
    quotient = binary(e.floor_divide, x, y)
    # Where an operand is infinite the standard prefers the plain quotient, while NumPy follows Python.
    return where(isinf(x) | isinf(y), x / y, quotient) if dtypes.is_float(x.dtype) else quotient


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 % x2`, which has the sign of `x2`."""
    return binary(e.remainder, x1, x2)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`."""
    return binary(e.pow, x1, x2)


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The greater of each pair, or NaN if either is."""
    return binary(e.maximum, x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The lesser of each pair, or NaN if either is."""
    return binary(e.minimum, x1, x2)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The magnitude of `x1` with the sign of `x2`."""
    return binary(e.copysign, x1, x2, inexact=True)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The float next to `x1` in the direction of `x2`."""
    return binary(e.nextafter, x1, x2, inexact=True)


def negative(x: ArrayLike, /) -> Array:
    """`-x`."""
    return unary(e.negative, x)


def positive(x: ArrayLike, /) -> Array:
    """`+x`."""
    return Array(value_of(x))


def abs(x: ArrayLike, /) -> Array:
    """The magnitude, which is real for complex numbers too."""
    return unary(e.abs, x)


def sign(x: ArrayLike, /) -> Array:
    """`x / abs(x)`, and 0 at zero."""
    return unary(e.sign, x)


def square(x: ArrayLike, /) -> Array:
    """`x * x`."""
    return multiply(x, x)


def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`."""
    return divide(1, x)


def ceil(x: ArrayLike, /) -> Array:
    """Round up."""
    return _unless_kind("biu", e.ceil, x)


def floor(x: ArrayLike, /) -> Array:
    """Round down."""
    return _unless_kind("biu", e.floor, x)


def trunc(x: ArrayLike, /) -> Array:
    """Round towards zero."""
    return _unless_kind("biu", e.trunc, x)


def round(x: ArrayLike, /) -> Array:
    """Round to the nearest integer, and ties to the even one."""
    return _unless_kind("biu", e.round, x)


def real(x: ArrayLike, /) -> Array:
    """The real part."""
    return _unless_kind("biufV", e.real, x)


def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate."""
    return _unless_kind("biufV", e.conj, x)


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part."""
    value = value_of(x)
    return Array(e.imag(value) if value.dtype.kind == "c" else filled(value.shape, 0, value.dtype))


def clip(x: ArrayLike, /, min: "ArrayLike | None" = None, max: "ArrayLike | None" = None) -> Array:
    """`x` held between the bounds that are given. NaN in any of the three gives NaN."""
    result = positive(x)
    dtype = result.dtype
    least, greatest = dtypes.extremes(dtype)
    # A Python integer beyond the dtype's range bounds nothing, and could not be converted.
    if min is not None and not (type(min) is int and min < least):
        result = maximum(result, min)
    if max is not None and not (type(max) is int and max > greatest):
        result = minimum(result, max)
    same_kind = dtypes.is_float(dtype) == dtypes.is_float(result.dtype)
    return Array(cast(result.value, dtype)) if same_kind else result


def _unless_kind(kinds: str, op: Op, x: ArrayLike) -> Array:
    """Apply an operator that leaves some kinds of dtype as they are."""
    value = value_of(x)
    return Array(value if value.dtype.kind in kinds else op(value))
