"""Elementwise roots, exponentials, logarithms and trigonometry. Integers are taken as float64."""

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.logic import isfinite, not_equal, where
from rabbet.frontend.xp.operands import binary, unary
from rabbet.graph.primitives import elementwise as e

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]  # fmt: skip


def sqrt(x: ArrayLike, /) -> Array:
    """The principal square root."""
    return unary(e.sqrt, x, inexact=True)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return binary(e.hypot, x1, x2, inexact=True)


def exp(x: ArrayLike, /) -> Array:
    """`e ** x`."""
    return unary(e.exp, x, inexact=True)


def expm1(x: ArrayLike, /) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    result = unary(e.expm1, x, inexact=True)
    # The complex formula multiplies infinities by zero, and keeps the sign of -0.
    return where(isfinite(x) & not_equal(x, 0), result, exp(x) - 1) if result.dtype.kind == "c" else result


def log(x: ArrayLike, /) -> Array:
    """The natural logarithm."""
    return unary(e.log, x, inexact=True)


def log1p(x: ArrayLike, /) -> Array:
    """`log(1 + x)`, accurate near zero."""
    return unary(e.log1p, x, inexact=True)


def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2."""
    return unary(e.log2, x, inexact=True)


def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10."""
    return unary(e.log10, x, inexact=True)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return binary(e.logaddexp, x1, x2, inexact=True)


def sin(x: ArrayLike, /) -> Array:
    """The sine of an angle in radians."""
    return unary(e.sin, x, inexact=True)


def cos(x: ArrayLike, /) -> Array:
    """The cosine of an angle in radians."""
    return unary(e.cos, x, inexact=True)


def tan(x: ArrayLike, /) -> Array:
    """The tangent of an angle in radians."""
    return unary(e.tan, x, inexact=True)


def asin(x: ArrayLike, /) -> Array:
    """The inverse sine, in radians."""
    return unary(e.asin, x, inexact=True)


def acos(x: ArrayLike, /) -> Array:
    """The inverse cosine, in radians."""
    return unary(e.acos, x, inexact=True)


def atan(x: ArrayLike, /) -> Array:
    """The inverse tangent, in radians."""
    return unary(e.atan, x, inexact=True)


def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point `(x2, x1)`, between -pi and pi."""
    return binary(e.atan2, x1, x2, inexact=True)


def sinh(x: ArrayLike, /) -> Array:
    """The hyperbolic sine."""
    return unary(e.sinh, x, inexact=True)


def cosh(x: ArrayLike, /) -> Array:
    """The hyperbolic cosine."""
    return unary(e.cosh, x, inexact=True)


def tanh(x: ArrayLike, /) -> Array:
    """The hyperbolic tangent."""
    return unary(e.tanh, x, inexact=True)


def asinh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic sine."""
    return unary(e.asinh, x, inexact=True)


def acosh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic cosine."""
    return unary(e.acosh, x, inexact=True)


def atanh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic tangent."""
    return unary(e.atanh, x, inexact=True)
