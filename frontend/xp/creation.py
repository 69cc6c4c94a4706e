"""Making arrays. As in NumPy, the default dtypes are int64, float64 and complex128."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from rabbet.frontend.array import Array, ArrayLike, ArrayTypeError, as_array, check_device
from rabbet.frontend.sizes import sizes_of
from rabbet.frontend.xp.arithmetic import ceil
from rabbet.frontend.xp.logic import where
from rabbet.frontend.xp.manipulation import stack
from rabbet.frontend.xp.operands import (
    SCALARS,
    as_dtype,
    cast,
    counted,
    integers,
    reshaped,
    scalar,
    stretched,
    value_of,
)
from rabbet.graph import DType, ModelError, constant, dims, dtypes, require
from rabbet.graph.conditions import assume
from rabbet.graph.limits import admit_table

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like", "linspace", "meshgrid",
    "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def asarray(obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None) -> Array:
    """An array from another, from a number, from nested sequences or from a buffer. Data is always copied."""
    check_device(device)
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Array) and (dtype is None or dtype == obj.dtype):
        return Array(obj.value) if copy else obj
    require(copy is not False, "copy=False cannot be met: an array never shares memory that its maker could change")
    if isinstance(obj, list | tuple) and _holds_inputs(obj):
        obj = stack([part if type(part) in SCALARS else asarray(part, dtype=dtype) for part in obj])
    elif isinstance(obj, list | tuple) or (type(obj) in SCALARS and not dims.is_open(obj)):
        try:
            with np.errstate(over="ignore"):
                obj = np.asarray(obj, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise ArrayTypeError(f"this {type(obj).__name__} cannot become an array: {error}") from None
    value = value_of(obj)
    return Array(value if dtype is None else cast(value, dtype))


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array with the elements of another library's array."""
    check_device(device)
    if isinstance(x, Array):
        return asarray(x, copy=copy)
    if copy is False:
        raise BufferError("copy=False cannot be met: an array never shares memory that its maker could change")
    on_host = x.__dlpack_device__() == np.empty(0).__dlpack_device__()
    return as_array(np.from_dlpack(x, device=None if on_host else "cpu"))


def full(
    shape: int | Sequence[int], fill_value: ArrayLike, *, dtype: DType | None = None, device: str | None = None
) -> Array:
    """An array in which every element is `fill_value`."""
    extents = integers(shape)
    require(assume(*[n >= 0 for n in extents]), f"the shape {extents} has a negative extent")
    return Array(stretched(asarray(fill_value, dtype=dtype, device=device).value, extents))


def zeros(shape: int | Sequence[int], *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array of zeros."""
    return full(shape, 0, dtype=_or(dtype, dtypes.float64), device=device)


def ones(shape: int | Sequence[int], *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array of ones."""
    return full(shape, 1, dtype=_or(dtype, dtypes.float64), device=device)


def empty(shape: int | Sequence[int], *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array to be assigned to. It holds zeros."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, *, dtype: DType | None = None, device: str | None = None
) -> Array:
    """`fill_value` in the shape of `x`, and by default in its dtype."""
    value = value_of(x)
    return full(value.shape, fill_value, dtype=_or(dtype, value.dtype), device=device)


def zeros_like(x: ArrayLike, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """Ones in the shape of `x`, and by default in its dtype."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array to be assigned to, in the shape of `x`. It holds zeros."""
    return zeros_like(x, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Array:
    """`start`, `start + step` and so on, short of `stop`. Given one number, it counts from 0 to that."""
    check_device(device)
    require(step != 0, "arange cannot step by 0")
    bounds = [np.asarray(n).item() for n in ((0, start, step) if stop is None else (start, stop, step))]
    if dims.is_open(*bounds) and all(isinstance(n, int | dims.Dim) for n in bounds):
        first, last, step = *bounds[:2], int(bounds[2])
        length = dims.ceil_divide(dims.maximum((last - first) * (1 if step > 0 else -1), 0), abs(step))
        return Array(cast((Array(counted(length)) * step + first).value, _or(dtype, dtypes.int64)))
    if dims.is_open(*bounds):
        first, last, gap = (Array(scalar(n, dtypes.float64)) for n in bounds)
        length = sizes_of(Array(cast(ceil((last - first) / gap).value, dtypes.int64)))[0]
        return Array(cast((arange(length) * gap + first).value, _or(dtype, dtypes.float64)))
    admit_table((bounds[1] - bounds[0]) / bounds[2])
    if not all(isinstance(n, int) for n in bounds):
        return Array(cast(constant(np.arange(*bounds, dtype=dtypes.float64)), _or(dtype, dtypes.float64)))
    numbers, dtype = range(*bounds), _or(dtype, dtypes.int64)
    if any(abs(n) > 2**53 for n in bounds):  # NumPy would count the elements in floating point.
        return asarray(list(numbers), dtype=dtype)
    return Array(cast(constant(np.arange(len(numbers)) * numbers.step + numbers.start), dtype))


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`."""
    require(num >= 0, f"linspace cannot give {num} numbers")
    if dims.is_open(start, stop, num):
        first, last = (as_array(end) * 1.0 for end in (start, stop))
        places, gaps = arange(num), dims.maximum(num - bool(endpoint), 1)
        numbers = where(places == gaps, last, places * ((last - first) / gaps) + first)
        return asarray(numbers, dtype=dtype, device=device)
    ends: list[Any] = [np.asarray(end * 1.0) for end in (start, stop)]
    return asarray(np.linspace(ends[0], ends[1], num, endpoint=endpoint), dtype=dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DType | None = None, device: str | None = None
) -> Array:
    """A matrix with ones on diagonal `k`, counted upwards from the main one, and zeros elsewhere."""
    check_device(device)
    n_cols = n_rows if n_cols is None else n_cols
    require(assume(n_rows >= 0, n_cols >= 0), f"a matrix cannot have {n_rows} rows and {n_cols} columns")
    if dims.is_open(n_rows, n_cols, k):
        return Array(cast((_diagonals(n_rows, n_cols) == k).value, _or(dtype, dtypes.float64)))
    admit_table(n_rows, n_cols)
    return Array(constant(np.eye(n_rows, n_cols, k, _or(dtype, dtypes.float64))))


def meshgrid(*arrays: ArrayLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Coordinate grids from coordinate vectors. With "xy", the first two axes are swapped."""
    require(indexing in ("xy", "ij"), f"indexing is 'xy' or 'ij', not {indexing!r}")
    vectors, axes = [value_of(x) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(vectors[axis].size for axis in axes)
    return tuple(
        Array(stretched(reshaped(x, (x.size, *[1] * (len(axes) - axis - 1))), shape))
        for x, axis in zip(vectors, axes, strict=True)
    )


def tril(x: ArrayLike, /, *, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    array = as_array(x)
    return where(_up_to_diagonal(array, k), array, Array(scalar(0, array.dtype)))


def triu(x: ArrayLike, /, *, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    array = as_array(x)
    return where(_up_to_diagonal(array, k - 1), Array(scalar(0, array.dtype)), array)


def _up_to_diagonal(x: Array, k: int) -> Array:
    if x.ndim < 2:
        raise ModelError(f"{x.value.type} is not a matrix or a stack of them")
    rows, columns = x.shape[-2:]
    if dims.is_open(rows, columns, k):
        return _diagonals(rows, columns) <= k
    admit_table(rows, columns)
    return Array(constant(np.tri(rows, columns, min(max(k, -rows), columns), dtypes.bool_)))


def _diagonals(rows: int, columns: int) -> Array:
    """Which diagonal each element of a matrix is on."""
    return Array(counted(columns, 2, 1)) - Array(counted(rows, 2, 0))


def _or(dtype: DType | None, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


def _holds_inputs(obj: Any) -> bool:
    if isinstance(obj, list | tuple):
        return any(map(_holds_inputs, obj))
    return dims.is_open(obj) or (isinstance(obj, Array) and not obj.value.is_constant)
