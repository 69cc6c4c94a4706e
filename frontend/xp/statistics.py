"""Reductions, running totals and differences."""

from math import nan
from math import prod as product

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.arithmetic import abs, square
from rabbet.frontend.xp.logic import where
from rabbet.frontend.xp.manipulation import concat
from rabbet.frontend.xp.operands import (
    Axes,
    as_dtype,
    axes_of,
    axis_of,
    cast,
    floating,
    reshaped,
    scalar,
    sliced,
    value_of,
    without,
)
from rabbet.frontend.xp.transcendental import sqrt
from rabbet.graph import DType, ModelError, Value, dtypes, require
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Reducer
from rabbet.graph.primitives.reductions import identity

__all__ = [
    "all", "any", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "max", "mean", "min", "prod", "std",
    "sum", "var",
]  # fmt: skip


def sum(x: ArrayLike, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Array:
    """The sum over these axes, or over all. Integers are summed in 64 bits unless `dtype` says otherwise."""
    return _reduce("sum", _summable(x, dtype), axis, keepdims)


def prod(x: ArrayLike, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Array:
    """The product over these axes, or over all. Integers are multiplied in 64 bits unless `dtype` says otherwise."""
    return _reduce("prod", _summable(x, dtype), axis, keepdims)


def max(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The greatest element, or NaN if there is one. Of no elements, it is the dtype's least value."""
    return _reduce("max", value_of(x), axis, keepdims)


def min(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The least element, or NaN if there is one. Of no elements, it is the dtype's greatest value."""
    return _reduce("min", value_of(x), axis, keepdims)


def all(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return _reduce("min", cast(value_of(x), dtypes.bool_), axis, keepdims)


def any(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduce("max", cast(value_of(x), dtypes.bool_), axis, keepdims)


def count_nonzero(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are nonzero."""
    return sum(Array(cast(value_of(x), dtypes.bool_)), axis=axis, keepdims=keepdims)


def mean(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The arithmetic mean. Half-precision numbers are averaged in float32."""
    wide, dtype = _widened(x)
    return Array(cast((sum(wide, axis=axis, keepdims=keepdims) / _count(wide, axis)).value, dtype))


def var(x: ArrayLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The sum of squared deviations from the mean, divided by their number less `correction`."""
    wide, dtype = _widened(x)
    return _narrowed(_variance(wide, axis, correction, keepdims), dtype)


def std(x: ArrayLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The square root of `var`."""
    wide, dtype = _widened(x)
    return _narrowed(sqrt(_variance(wide, axis, correction, keepdims)), dtype)


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Array:
    """The running sum along an axis, starting with a 0 if `include_initial`."""
    return _accumulate("sum", _summable(x, dtype), axis, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Array:
    """The running product along an axis, starting with a 1 if `include_initial`."""
    return _accumulate("prod", _summable(x, dtype), axis, include_initial)


def diff(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: "ArrayLike | None" = None,
    append: "ArrayLike | None" = None,
) -> Array:
    """The differences between neighbours along an axis, taken `n` times, after adding `prepend` and `append`."""
    require(n >= 0, f"differences cannot be taken {n} times")
    result = concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    axis = axis_of(result.value, axis)
    for _ in range(n):
        later, earlier = (Array(sliced(result.value, axis, part)) for part in (slice(1, None), slice(-1)))
        result = later != earlier if result.dtype == dtypes.bool_ else later - earlier
    return result


def _reduce(reducer: Reducer, x: Value, axis: Axes, keepdims: bool) -> Array:
    axes = tuple(sorted(axes_of(x, axis)))
    result = p.reduce(x, reducer=reducer, axes=axes) if axes else x
    return Array(result if keepdims else reshaped(result, without(x.shape, axes)))


def _accumulate(reducer: Reducer, x: Value, axis: int | None, include_initial: bool) -> Array:
    if axis is None and x.ndim > 1:
        raise ModelError(f"a running {reducer} of {x.type} needs an axis")
    x = x if x.ndim else reshaped(x, (1,))
    axis = axis_of(x, axis or 0)
    result = p.cumulative(x, reducer=reducer, axis=axis)
    if include_initial:
        padding = tuple((int(i == axis), 0) for i in range(x.ndim))
        result = p.pad(result, scalar(identity(reducer, x.dtype), x.dtype), padding=padding)
    return Array(result)


def _summable(x: ArrayLike, dtype: DType | None) -> Value:
    value = value_of(x)
    default = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(value.dtype.kind, value.dtype)
    return cast(value, default if dtype is None else as_dtype(dtype))


def _widened(x: ArrayLike) -> tuple[Array, DType]:
    """`x` in the dtype in which it is averaged, and the dtype of the average."""
    value = value_of(x)
    dtype = floating(value.dtype)
    return Array(cast(value, dtypes.accumulator(dtype))), dtype


def _narrowed(x: Array, dtype: DType) -> Array:
    return x if dtype.kind == "c" else Array(cast(x.value, dtype))


def _count(x: Array, axis: Axes) -> int:
    return product(x.shape[i] for i in axes_of(x.value, axis))


def _variance(x: Array, axis: Axes, correction: float, keepdims: bool) -> Array:
    deviation = x - mean(x, axis=axis, keepdims=True)
    squares = square(abs(deviation) if x.dtype.kind == "c" else deviation)
    freedom = Array(scalar(_count(x, axis), dtypes.float64)) - float(correction)
    return sum(squares, axis=axis, keepdims=keepdims) / Array(
        cast(where(freedom > 0, freedom, nan).value, squares.dtype)
    )
