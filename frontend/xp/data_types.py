"""Converting between dtypes, and asking about them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes

from rabbet.frontend.array import Array, ArrayLike, ArrayTypeError, check_device
from rabbet.frontend.xp.operands import SCALARS, as_dtype, cast, common_dtype, promote, value_of
from rabbet.graph import DType, dtypes, require
from rabbet.graph.dtypes import Category

__all__ = ["astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_KINDS = {
    "bool": Category.BOOL,
    "signed integer": Category.SIGNED,
    "unsigned integer": Category.UNSIGNED,
    "integral": Category.INTEGER,
    "real floating": Category.FLOAT,
    "complex floating": Category.COMPLEX,
    "numeric": Category.NUMBER,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def astype(x: ArrayLike, dtype: DType | str, /, *, copy: bool = True, device: str | None = None) -> Array:
    """`x` converted to `dtype`. Floats that an integer type cannot hold saturate, and NaN becomes 0."""
    check_device(device)
    value = cast(value_of(x), as_dtype(dtype))
    return x if not copy and isinstance(x, Array) and value is x.value else Array(value)


def can_cast(from_: DType | Array, to: DType, /) -> bool:
    """Whether promotion leads from one dtype to the other."""
    source, target = _dtype_of(from_), as_dtype(to)
    promotes = Category.STORAGE not in (dtypes.category(source), dtypes.category(target))
    return source == target or (promotes and promote(source, target) == target)


def finfo(type: DType | Array, /) -> FloatInfo:
    """The limits of a floating dtype, or of each part of a complex one."""
    info = _limits(ml_dtypes.finfo, type, "a floating")
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), info.dtype
    )


def iinfo(type: DType | Array, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    info = _limits(ml_dtypes.iinfo, type, "an integer")
    return IntegerInfo(info.bits, int(info.max), int(info.min), info.dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` is the given one, or of a kind such as "integral" or "real floating", or any of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):
        require(kind in _KINDS, f"{kind!r} is not a kind of dtype; the kinds are {', '.join(map(repr, _KINDS))}")
        return dtypes.category(as_dtype(dtype)) in _KINDS[kind]
    return as_dtype(dtype) == as_dtype(kind)


def result_type(*arrays_and_dtypes: "ArrayLike | DType") -> DType:
    """The dtype to which these arrays, dtypes and Python numbers are promoted together."""
    require(arrays_and_dtypes, "result_type needs an array or a dtype")
    strong = [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in SCALARS]
    return common_dtype(strong, [type(x) for x in arrays_and_dtypes if type(x) in SCALARS])


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if hasattr(x, "dtype") and not isinstance(x, type) else x)


def _limits(describe: Any, x: DType | Array, kind: str) -> Any:
    dtype = _dtype_of(x)
    try:
        return describe(dtype)
    except ValueError:
        raise ArrayTypeError(f"{dtype} is not {kind} dtype") from None
