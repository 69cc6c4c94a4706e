"""Primitives that work along axes. All keep their operand's rank, and half-precision sums accumulate in float32."""

from typing import Any, Literal

import numpy as np

from rabbet.graph import attributes, dtypes
from rabbet.graph.attributes import Reducer
from rabbet.graph.dtypes import Category, DType, NDArray
from rabbet.graph.ops import Kind, primitive, require
from rabbet.graph.primitives.movement import replaced
from rabbet.graph.types import TensorType

UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
LONG_SUM = 8192
"""Longer float32 sums are kept in float64, lest their rounding errors pile up."""


def identity(reducer: Reducer, dtype: DType) -> Any:
    """What reducing no elements gives."""
    if reducer in ("sum", "prod"):
        return int(reducer == "prod")
    return dtypes.extremes(dtype)[reducer == "min"]


def check_reducer(reducer: Reducer, x: TensorType) -> None:
    accepts = Category.NUMBER if reducer in ("sum", "prod") else Category.ORDERED
    require(dtypes.category(x.dtype) in accepts, f"{reducer} is not defined for this dtype")


def _check_axes(x: TensorType, *axes: int) -> None:
    require(list(axes) == sorted(set(axes)) and all(0 <= axis < x.ndim for axis in axes), f"it has no axes {axes}")


def widened(x: NDArray) -> NDArray:
    return x.astype(dtypes.accumulator(x.dtype), copy=False)


def _reduce(x: NDArray, *, reducer: Reducer, axes: tuple[int, ...]) -> Any:
    x = widened(x)
    # Along any axis but the last NumPy adds one element after another, which loses a long float32 sum's digits.
    kept = np.promote_types(x.dtype, np.float64) if reducer == "sum" and x.dtype.kind in "fc" else x.dtype
    total = UFUNCS[reducer].reduce(x, axes, kept, keepdims=True, initial=identity(reducer, x.dtype))
    return total.astype(x.dtype, copy=False)


@primitive(Kind.ANCHOR, _reduce, attributes.Reduce)
def reduce(x: TensorType, *, reducer: Reducer, axes: tuple[int, ...]) -> TensorType:
    """The reduced axes stay, with extent 1. On bool, "max" is any and "min" is all."""
    check_reducer(reducer, x)
    _check_axes(x, *axes)
    return x.with_shape(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))


@primitive(
    Kind.ANCHOR,
    lambda x, reducer, axis: getattr(np, f"arg{reducer}")(widened(x), axis, keepdims=True),
    attributes.ReduceAlong,
)
def arg_reduce(x: TensorType, *, reducer: Literal["max", "min"], axis: int) -> TensorType:
    """The index of the first NaN, or else of the first extreme element."""
    check_reducer(reducer, x)
    _check_axes(x, axis)
    require(x.shape[axis] > 0, "the axis is empty")
    return TensorType(replaced(x.shape, axis, 1), dtypes.int64)


def _cumulative(x: NDArray, *, reducer: Reducer, axis: int) -> NDArray:
    x = widened(x)
    is_long = x.dtype == dtypes.float32 and reducer == "sum" and x.shape[axis] > LONG_SUM
    return UFUNCS[reducer].accumulate(x, axis, dtypes.float64 if is_long else x.dtype)


@primitive(Kind.ANCHOR, _cumulative, attributes.ReduceAlong)
def cumulative(x: TensorType, *, reducer: Reducer, axis: int) -> TensorType:
    check_reducer(reducer, x)
    _check_axes(x, axis)
    return x


def _sort(x: NDArray, *, axis: int) -> tuple[NDArray, NDArray]:
    order = np.argsort(widened(x), axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


@primitive(Kind.ANCHOR, _sort, attributes.Axis)
def sort(x: TensorType, *, axis: int) -> list[TensorType]:
    """The elements in ascending order, with NaN last, and where each came from. Equal elements keep their order."""
    check_reducer("max", x)
    _check_axes(x, axis)
    return [x, x.with_dtype(dtypes.int64)]


@primitive(Kind.ANCHOR, lambda x, axis, inverse: (np.fft.ifft if inverse else np.fft.fft)(x, axis=axis), attributes.Fft)
def fft(x: TensorType, *, axis: int, inverse: bool) -> TensorType:
    """The discrete Fourier transform of complex numbers. The inverse divides by the length."""
    require(x.dtype.kind == "c", "it is not complex")
    _check_axes(x, axis)
    require(x.shape[axis] > 0, "the axis is empty")
    return x
