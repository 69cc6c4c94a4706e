"""Element types. A dtype is a NumPy dtype everywhere; ml_dtypes supplies those that NumPy lacks."""

from enum import Flag, auto
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")
HALVES = (float16, bfloat16)


class Category(Flag):
    """Families of dtypes. `STORAGE` (float8, int4 and the like) can be moved and cast, but has no arithmetic."""

    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()
    STORAGE = auto()
    INTEGER = SIGNED | UNSIGNED
    BITS = BOOL | INTEGER
    REAL = INTEGER | FLOAT
    INEXACT = FLOAT | COMPLEX
    NUMBER = REAL | COMPLEX
    ORDERED = BOOL | REAL
    ANY = BOOL | NUMBER


_CATEGORIES = {
    **dict.fromkeys([bool_], Category.BOOL),
    **dict.fromkeys([int8, int16, int32, int64], Category.SIGNED),
    **dict.fromkeys([uint8, uint16, uint32, uint64], Category.UNSIGNED),
    **dict.fromkeys([float16, bfloat16, float32, float64], Category.FLOAT),
    **dict.fromkeys([complex64, complex128], Category.COMPLEX),
}


def category(dtype: DType) -> Category:
    return _CATEGORIES.get(dtype, Category.STORAGE)


def is_float(dtype: DType) -> bool:
    return category(dtype) is Category.FLOAT


def is_integer(dtype: DType) -> bool:
    return category(dtype) in Category.INTEGER


def is_supported(dtype: DType) -> bool:
    return dtype in _CATEGORIES or dtype.type.__module__.startswith("ml_dtypes")


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept: float32 for the half-precision types."""
    return float32 if dtype in (float16, bfloat16) else dtype


@cache
def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of an ordered type, infinities included."""
    if dtype == bool_:
        return False, True
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -np.inf, np.inf
