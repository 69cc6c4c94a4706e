"""The table of elementwise primitives, named as in the Array API.

Operands have equal rank and equal dtypes, and an extent of 1 stretches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.graph import attributes, dims, dtypes
from rabbet.graph.conditions import assume, oracle
from rabbet.graph.dtypes import Category, DType, NDArray
from rabbet.graph.interrupts import import_whole
from rabbet.graph.ops import Kind, Primitive, primitive, require, require_fit
from rabbet.graph.types import Shape, TensorType


def stretched(shapes: Sequence[Shape]) -> Shape:
    """The common shape of operands of equal rank."""
    common = shapes[0]
    for shape in shapes[1:]:
        if not dims.same(shape, common):
            require(len(shape) == len(common), "the ranks differ")
            common = tuple(map(_stretched_extent, common, shape))
    return common


def _stretched_extent(m: int, n: int) -> int:
    if dims.same(m, 1) or dims.same(n, 1):
        return n if dims.same(m, 1) else m
    require_fit(is_equal_or_stretches(m, n) or is_equal_or_stretches(n, m), "the shapes do not match")
    return dims.simplest(m, n)


def is_equal_or_stretches(extent: int, target: int) -> bool:
    """Whether an operand's extent is the target's, or is 1. An open one stretches only once it is a plain 1."""
    if dims.same(extent, 1) or assume(extent == target):
        return True
    if dims.is_open(extent) and (tracing := oracle()) is not None and extent == 1:
        tracing.make_one(extent)
    return False


def _to_bool(dtype: DType) -> DType:
    return dtypes.bool_


def _to_real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _define(
    name: str,
    accepts: Category,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    meaning: Callable[..., Any] | None = None,
) -> Primitive:
    def rule(*operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        require(all(x.dtype == dtype for x in operands), "the dtypes differ")
        require(dtypes.category(dtype) in accepts, "it is not defined for this dtype")
        return TensorType(stretched([x.shape for x in operands]), result(dtype))

    return Primitive(name, Kind.ELEMENTWISE, rule, meaning or getattr(np, name))


def _erf(x: NDArray) -> Any:
    return import_whole("scipy.special").erf(x.astype(dtypes.accumulator(x.dtype), copy=False))


def _pow(x: NDArray, y: NDArray) -> Any:
    if x.dtype.kind == "f":
        # For a lone exponent of 0.5 NumPy takes the square root, which differs from C's pow at -inf and -0.0.
        return np.pow(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y)
    if x.dtype.kind != "i":
        return np.pow(x, y)
    # NumPy refuses negative integer exponents. Truncating the true result leaves 0, unless the base is 1 or -1.
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.pow(x, np.where(y < 0, y & 1, y)))


abs = _define("abs", Category.NUMBER, _to_real)
negative = _define("negative", Category.NUMBER)
sign = _define("sign", Category.NUMBER)
real = _define("real", Category.COMPLEX, _to_real)
imag = _define("imag", Category.COMPLEX, _to_real)
conj = _define("conj", Category.COMPLEX)

ceil = _define("ceil", Category.FLOAT)
floor = _define("floor", Category.FLOAT)
trunc = _define("trunc", Category.FLOAT)
round = _define("round", Category.INEXACT, meaning=np.rint)

sqrt = _define("sqrt", Category.INEXACT)
exp = _define("exp", Category.INEXACT)
expm1 = _define("expm1", Category.INEXACT)
log = _define("log", Category.INEXACT)
log1p = _define("log1p", Category.INEXACT)
log2 = _define("log2", Category.INEXACT)
log10 = _define("log10", Category.INEXACT)
erf = _define("erf", Category.FLOAT, meaning=_erf)
sin = _define("sin", Category.INEXACT)
cos = _define("cos", Category.INEXACT)
tan = _define("tan", Category.INEXACT)
asin = _define("asin", Category.INEXACT)
acos = _define("acos", Category.INEXACT)
atan = _define("atan", Category.INEXACT)
sinh = _define("sinh", Category.INEXACT)
cosh = _define("cosh", Category.INEXACT)
tanh = _define("tanh", Category.INEXACT)
asinh = _define("asinh", Category.INEXACT)
acosh = _define("acosh", Category.INEXACT)
atanh = _define("atanh", Category.INEXACT)

add = _define("add", Category.NUMBER)
subtract = _define("subtract", Category.NUMBER)
multiply = _define("multiply", Category.NUMBER)
divide = _define("divide", Category.INEXACT)
floor_divide = _define("floor_divide", Category.REAL)
remainder = _define("remainder", Category.REAL)
fmod = _define("fmod", Category.REAL)
pow = _define("pow", Category.NUMBER, meaning=_pow)
maximum = _define("maximum", Category.ORDERED)
minimum = _define("minimum", Category.ORDERED)
atan2 = _define("atan2", Category.FLOAT)
hypot = _define("hypot", Category.FLOAT)
copysign = _define("copysign", Category.FLOAT)
nextafter = _define("nextafter", Category.FLOAT)
logaddexp = _define("logaddexp", Category.FLOAT)

# On bool these are the logical operators.
bitwise_invert = _define("bitwise_invert", Category.BITS)
bitwise_and = _define("bitwise_and", Category.BITS)
bitwise_or = _define("bitwise_or", Category.BITS)
bitwise_xor = _define("bitwise_xor", Category.BITS)
bitwise_left_shift = _define("bitwise_left_shift", Category.INTEGER)
bitwise_right_shift = _define("bitwise_right_shift", Category.INTEGER)

equal = _define("equal", Category.ANY, _to_bool)
not_equal = _define("not_equal", Category.ANY, _to_bool)
less = _define("less", Category.ORDERED, _to_bool)
less_equal = _define("less_equal", Category.ORDERED, _to_bool)
isnan = _define("isnan", Category.INEXACT, _to_bool)
isinf = _define("isinf", Category.INEXACT, _to_bool)
signbit = _define("signbit", Category.FLOAT, _to_bool)


@primitive(Kind.ELEMENTWISE, np.where)
def where(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(condition.dtype == dtypes.bool_, "the condition is not bool")
    require(x.dtype == y.dtype, "the dtypes differ")
    return TensorType(stretched([condition.shape, x.shape, y.shape]), x.dtype)


def _cast(x: NDArray, *, dtype: DType) -> NDArray:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        # Processors disagree about floats that the integer type cannot hold. Here they saturate, and NaN becomes 0.
        low, high = dtypes.extremes(dtype)
        wide = x.astype(dtypes.accumulator(x.dtype), copy=False)
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
        return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), inside))
    if dtypes.category(x.dtype) is Category.STORAGE:
        x = x.astype(dtypes.int8 if "int" in x.dtype.name else dtypes.float32)
    return x.astype(dtype)


@primitive(Kind.ELEMENTWISE, _cast, attributes.ToDType)
def cast(x: TensorType, *, dtype: DType) -> TensorType:
    require(x.dtype.kind != "c" or dtype.kind in "cb", "a cast would drop the imaginary part")
    return x.with_dtype(dtype)


@primitive(Kind.ELEMENTWISE, lambda x, dtype: x.view(dtype), attributes.ToDType)
def bitcast(x: TensorType, *, dtype: DType) -> TensorType:
    require(x.dtype.itemsize == dtype.itemsize, f"{dtype} has another width")
    return x.with_dtype(dtype)
