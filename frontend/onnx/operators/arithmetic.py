"""Elementwise arithmetic, comparison and logic."""

from functools import reduce

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.registry import Operator, choose, operator
from rabbet.frontend.xp.operands import binary
from rabbet.graph import dtypes
from rabbet.graph.dtypes import Category
from rabbet.graph.primitives import elementwise

_SAME_AS_XP: dict[str, Operator] = {
    "Abs": xp.abs, "Neg": xp.negative, "Sign": xp.sign, "Reciprocal": xp.reciprocal, "Sqrt": xp.sqrt,
    "Ceil": xp.ceil, "Floor": xp.floor, "Round": xp.round,
    "Exp": xp.exp, "Expm1": xp.expm1, "Log": xp.log, "Log1p": xp.log1p,
    "Sin": xp.sin, "Cos": xp.cos, "Tan": xp.tan, "Asin": xp.asin, "Acos": xp.acos, "Atan": xp.atan,
    "Sinh": xp.sinh, "Cosh": xp.cosh, "Tanh": xp.tanh, "Asinh": xp.asinh, "Acosh": xp.acosh, "Atanh": xp.atanh,
    "Add": xp.add, "Sub": xp.subtract, "Mul": xp.multiply,
    "Equal": xp.equal, "Less": xp.less, "LessOrEqual": xp.less_equal,
    "Greater": xp.greater, "GreaterOrEqual": xp.greater_equal,
    "Not": xp.logical_not, "And": xp.logical_and, "Or": xp.logical_or, "Xor": xp.logical_xor,
    "BitwiseNot": xp.bitwise_invert, "BitwiseAnd": xp.bitwise_and, "BitwiseOr": xp.bitwise_or,
    "BitwiseXor": xp.bitwise_xor, "Where": xp.where,
}  # fmt: skip

for _name, _function in _SAME_AS_XP.items():
    operator(_name)(_function)


@operator("Div")
def divide(x: Array, y: Array) -> Array:
    """Integers are rounded towards zero."""
    if dtypes.category(x.dtype) is Category.SIGNED:
        return (x - binary(elementwise.fmod, x, y)) // y
    return x // y if dtypes.is_integer(x.dtype) else x / y


@operator("Mod")
def modulo(x: Array, y: Array, *, fmod: int = 0) -> Array:
    return binary(elementwise.fmod, x, y) if fmod else x % y


@operator("Pow")
def power(x: Array, y: Array) -> Array:
    """The result has the base's dtype, whatever the exponent's."""
    exact = y.dtype == x.dtype or (dtypes.is_float(x.dtype) and x.dtype == dtypes.accumulator(x.dtype))
    return x ** xp.astype(y, x.dtype) if exact else xp.astype(widen(x) ** _signed(y, x), x.dtype)


def _signed(exponent: Array, base: Array) -> Array:
    # int64 and uint64 would be promoted to float64, which holds neither.
    return xp.astype(exponent, base.dtype) if exponent.dtype == dtypes.uint64 and base.dtype.kind == "i" else exponent


@operator("Erf")
def erf(x: Array) -> Array:
    return nn.erf(x) if dtypes.is_float(x.dtype) else xp.astype(nn.erf(xp.astype(x, dtypes.float32)), x.dtype)


@operator("BitShift")
def shift(x: Array, y: Array, *, direction: str) -> Array:
    return choose(direction, {"LEFT": xp.bitwise_left_shift, "RIGHT": xp.bitwise_right_shift})(x, y)


@operator("Sum")
def total(*terms: Array) -> Array:
    return reduce(xp.add, terms)


@operator("Mean")
def mean(*terms: Array) -> Array:
    return xp.astype(total(*map(widen, terms)) / len(terms), terms[0].dtype)


@operator("Max")
def maximum(*terms: Array) -> Array:
    return reduce(xp.maximum, terms)


@operator("Min")
def minimum(*terms: Array) -> Array:
    return reduce(xp.minimum, terms)


@operator("Clip")
def clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    return xp.clip(x, min, max)


def _testable(x: Array) -> Array:
    return xp.astype(x, dtypes.float32) if dtypes.category(x.dtype) is Category.STORAGE else x


@operator("IsNaN")
def is_nan(x: Array) -> Array:
    return xp.isnan(_testable(x))


@operator("IsInf")
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = _testable(x)
    if detect_negative and detect_positive:
        return xp.isinf(x)
    if detect_negative or detect_positive:
        return x == (xp.inf if detect_positive else -xp.inf)
    return xp.zeros_like(x, dtype=dtypes.bool_)
