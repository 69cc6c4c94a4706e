"""Primitives that move elements and compute nothing. Axes are non-negative."""

import builtins
from math import prod
from typing import Any

import numpy as np

from rabbet.graph import attributes, dims, dtypes
from rabbet.graph.attributes import Padding, ScatterMode
from rabbet.graph.conditions import assume, assume_equal, possibly, provably
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.errors import InputError
from rabbet.graph.ops import Kind, primitive, require, require_fit
from rabbet.graph.primitives.elementwise import is_equal_or_stretches, stretched
from rabbet.graph.types import Shape, TensorType


def replaced(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


@primitive(Kind.INDEX, lambda x, shape: x.reshape(shape), attributes.ToShape)
def reshape(x: TensorType, *, shape: Shape) -> TensorType:
    require_fit(assume(*[n >= 0 for n in shape], prod(shape) == x.size), f"it does not fit the shape {shape}")
    return x.with_shape(shape)


@primitive(Kind.INDEX, lambda x, axes: x.transpose(axes), attributes.Transpose)
def transpose(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    require(sorted(axes) == list(range(x.ndim)), f"{axes} is not a permutation of its axes")
    return x.with_shape(tuple(x.shape[axis] for axis in axes))


@primitive(Kind.INDEX, lambda x, shape: np.broadcast_to(x, shape), attributes.ToShape)
def broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    """Stretch extents of 1. The rank stays."""
    fits = len(shape) == x.ndim and all(map(is_equal_or_stretches, x.shape, shape))
    require_fit(fits and assume(*[n >= 0 for n in shape]), f"it does not stretch to {shape}")
    return x.with_shape(shape)


def slices(starts: tuple[int, ...], steps: tuple[int, ...], shape: Shape) -> tuple[builtins.slice, ...]:
    """The Python slices that the `slice` primitive's attributes stand for."""
    return tuple(
        builtins.slice(start, stop if (stop := start + step * n) >= 0 else None, step) if n else builtins.slice(0, 0)
        for start, step, n in zip(starts, steps, shape, strict=True)
    )


@primitive(Kind.INDEX, lambda x, starts, steps, shape: x[slices(starts, steps, shape)], attributes.Slice)
def slice(x: TensorType, *, starts: tuple[int, ...], steps: tuple[int, ...], shape: Shape) -> TensorType:
    """`result[i] = x[starts + steps * i]`. A step may be negative."""
    require(len(starts) == len(steps) == len(shape) == x.ndim, "it needs a start, a step and an extent for each axis")
    for start, step, n, extent in zip(starts, steps, shape, x.shape, strict=True):
        # Open slices are made by clamping, which is hard to prove and needs no guard.
        ends = (start, start + step * (n - 1)) if provably(n > 0) else ()
        inside = all(possibly(end >= 0) and possibly(end < extent) for end in ends)
        require(step and possibly(n >= 0) and inside, "the slice leaves the tensor")
    return x.with_shape(shape)


def padded(x: NDArray, fill: Any, padding: Padding) -> NDArray:
    if not any(low or high for low, high in padding):
        return x
    result = np.full([n + low + high for n, (low, high) in zip(x.shape, padding, strict=True)], fill, x.dtype)
    result[tuple(builtins.slice(low, low + n) for n, (low, _) in zip(x.shape, padding, strict=True))] = x
    return result


@primitive(Kind.INDEX, padded, attributes.Pad)
def pad(x: TensorType, fill: TensorType, *, padding: Padding) -> TensorType:
    """Surround `x` with the scalar `fill`."""
    require(not fill.ndim and fill.dtype == x.dtype, "the fill is not a scalar of the same dtype")
    require(
        len(padding) == x.ndim and assume(*[n >= 0 for pair in padding for n in pair]),
        f"the padding {padding} does not fit",
    )
    return x.with_shape(tuple(n + low + high for n, (low, high) in zip(x.shape, padding, strict=True)))


@primitive(Kind.INDEX, lambda *parts, axis: np.concatenate(parts, axis), attributes.Axis)
def concat(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    require(0 <= axis < first.ndim and all(x.ndim == first.ndim for x in parts), f"axis {axis} does not fit the ranks")
    require(all(x.dtype == first.dtype for x in parts), "the dtypes differ")
    others = [replaced(x.shape, axis, 0) for x in parts]
    require_fit(all(assume_equal(shape, others[0]) for shape in others), f"the shapes differ outside axis {axis}")
    common = tuple(dims.simplest(*extents) for extents in zip(*others, strict=True))
    return first.with_shape(replaced(common, axis, dims.total(x.shape[axis] for x in parts)))


def _iota(*, shape: Shape, axis: int, dtype: DType) -> NDArray:
    return np.broadcast_to(
        np.arange(shape[axis], dtype=dtype).reshape(replaced((1,) * len(shape), axis, shape[axis])), shape
    )


@primitive(Kind.INDEX, _iota, attributes.Iota)
def iota(*, shape: Shape, axis: int, dtype: DType) -> TensorType:
    """Each element is its own index along `axis`."""
    return TensorType(shape, dtype)


@primitive(Kind.INDEX, lambda sizes, shape, dtype: np.array(sizes, np.int64).reshape(shape), attributes.Sizes)
def sizes(*, sizes: tuple[int, ...], shape: Shape, dtype: DType) -> TensorType:
    """A small tensor whose elements, in row-major order, are sizes. It is what a shape is where a model reads one."""
    require(not dims.is_open(*shape) and prod(shape) == len(sizes), f"there are not {prod(shape)} sizes")
    return TensorType(shape, dtype)


def _indexed_shape(x: TensorType, indices: tuple[TensorType, ...], axis: int) -> Shape:
    require(indices and 0 <= axis <= x.ndim - len(indices), "there are more indices than axes")
    require(all(index.dtype == dtypes.int64 for index in indices), "indices are int64")
    shape = stretched([index.shape for index in indices])
    # Kernels clamp a wrong index, which takes an element to clamp it to.
    if not assume(*[n >= dims.minimum(prod(shape), 1) for n in x.shape[axis:][: len(indices)] if dims.is_open(n)]):
        raise InputError("an index is out of range for an axis of size 0")
    return (*x.shape[:axis], *shape, *x.shape[axis + len(indices) :])


def check_range(index: NDArray, extent: int) -> None:
    if (outside := (index < -extent) | (index >= extent)).any():
        raise InputError(f"index {index[outside].flat[0]} is out of range for an axis of size {extent}")


def _selection(x: NDArray, indices: tuple[NDArray, ...], axis: int) -> tuple[Any, ...]:
    for index, extent in zip(indices, x.shape[axis:], strict=False):
        check_range(index, extent)
    return (*[builtins.slice(None)] * axis, *indices)


@primitive(Kind.INDEX, lambda x, *indices, axis: x[_selection(x, indices, axis)], attributes.Axis)
def gather(x: TensorType, *indices: TensorType, axis: int) -> TensorType:
    """`x[:, ..., :, *indices]`, with the first index at `axis`.

    Negative indices count from the end. Lowering wraps and checks them, so a backend sees only indices in range.
    """
    return x.with_shape(_indexed_shape(x, indices, axis))


_COMBINE: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(x: NDArray, updates: NDArray, *indices: NDArray, axis: int, mode: ScatterMode) -> NDArray:
    result = np.array(x)
    if mode == "update":
        result[_selection(x, indices, axis)] = updates
    else:
        _COMBINE[mode].at(result, _selection(x, indices, axis), updates)
    return result


@primitive(Kind.ANCHOR, _scatter, attributes.Scatter)
def scatter(x: TensorType, updates: TensorType, *indices: TensorType, axis: int, mode: ScatterMode) -> TensorType:
    """A copy of `x` in which the elements that `gather` would select are combined with `updates`, in order."""
    selected = x.with_shape(_indexed_shape(x, indices, axis))
    require_fit(
        updates.dtype == x.dtype and assume_equal(updates.shape, selected.shape), f"the updates are not {selected}"
    )
    return x


broadcast.gives_view = transpose.gives_view = slice.gives_view = True
