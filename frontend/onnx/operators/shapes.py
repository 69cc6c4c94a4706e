"""Operators that make tensors, or that only move their elements about."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.rearranging import PadMode
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.registry import choose, numbers, operator, size, sizes
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.frontend.sizes import bind
from rabbet.frontend.xp.operands import Span, axis_of, pieces, spanned
from rabbet.graph import dims, dtypes, require, shape_arithmetic
from rabbet.graph.conditions import assume

_BLOCKS_FIRST = {"DCR": True, "CRD": False}
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""Ends of a slice that mean "as far as it goes", in either direction. By the standard, backwards they give nothing."""
_FAR = 2**48


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return Array(shape_arithmetic.from_sizes(x.shape[start:end]))


@operator("Size")
def size_of(x: Array) -> Array:
    return Array(shape_arithmetic.from_sizes(x.size))


@operator("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return xp.full(sizes(shape), np.float32(0) if value is None else xp.reshape(value, ()))


@operator("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    diagonal = xp.arange(columns) == xp.arange(rows)[:, None] + dims.clamp(k, -rows, columns)
    return xp.astype(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@operator("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = (xp.reshape(widen(x), ()) for x in (start, limit, delta))
    if dtypes.is_integer(start.dtype):
        count = size(-((xp.astype(first, dtypes.int64) - end) // step))
    else:
        count = size(xp.astype(xp.ceil((xp.astype(end, dtypes.float64) - first) / step), dtypes.int64))
    return xp.astype(first + xp.arange(dims.maximum(count, 0), dtype=first.dtype) * step, start.dtype)


@operator("Reshape")
def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    def extent(axis: int, n: int) -> int:
        """A 0 stands for the input's extent."""
        return n if allowzero or dims.same(x.shape[axis : axis + 1], (n,)) or assume(n != 0) else x.shape[axis]

    return xp.reshape(x, [extent(axis, n) for axis, n in enumerate(sizes(shape))])


@operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    require(-x.ndim <= axis <= x.ndim, f"the shape {x.shape} has no axis {axis}")
    return xp.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Array, axes: Any = None) -> Array:
    chosen = [] if axes is None else sorted({axis_of(x, axis) for axis in numbers(axes)})
    return xp.squeeze(x, chosen or [axis for axis, n in enumerate(x.shape) if n == 1])


@operator("Unsqueeze")
def unsqueeze(x: Array, axes: Any) -> Array:
    return xp.expand_dims(x, numbers(axes))


@operator("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return xp.permute_dims(x, perm) if perm else x.T


@operator("Expand")
def expand(x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, sizes(shape)))


@operator("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    require(repeats.size == x.ndim, f"{repeats.size} repeats do not fit the shape {x.shape}")
    return xp.tile(x, sizes(repeats))


@operator("Concat")
def concat(*parts: Array, axis: int = 1) -> Array:
    # PyTorch lets an empty vector join tensors of any shape.
    return xp.concat([x for x in parts if not dims.same(x.shape, (0,))] or parts, axis=axis)


@operator("Split")
def split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> tuple[Array, ...]:
    if split is not None and (lengths := sizes(split)):
        return tuple(pieces(x, lengths, axis))
    extent, count = x.shape[axis], num_outputs or outputs
    require(count <= dims.maximum(extent, outputs), f"an axis of size {extent} does not split into {count}")
    each = dims.ceil_divide(extent, count)
    return tuple(pieces(x, [dims.clamp(extent - i * each, 0, each) for i in range(count)], axis))


@operator("Slice")
def slice_(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    firsts = sizes(starts)
    along = range(len(firsts)) if axes is None else numbers(axes)
    strides = [1] * len(firsts) if steps is None else numbers(steps)
    parts = [slice(None)] * x.ndim
    for axis, first, end, step in zip(along, firsts, _ends(ends, strides), strides, strict=True):
        axis = axis_of(x, axis)
        # Python gives nothing when it steps back from before the start, where ONNX begins at the first element.
        first = dims.maximum(first, -x.shape[axis]) if step < 0 else first
        parts[axis] = slice(first, None if not dims.is_open(end) and end in _OPEN_ENDS[step > 0 :] else end, step)
    return x[*parts]


def _ends(ends: Any, steps: Sequence[int]) -> list[int]:
    """An open end that only the call shows is moved to before the start, where its step goes backwards."""
    if not isinstance(ends, Array) or min(steps, default=1) > 0 or shape_arithmetic.to_sizes(ends.value) is not None:
        return sizes(ends)
    wide = xp.astype(ends, dtypes.int64)
    moved = xp.where(xp.isin(wide, _OPEN_ENDS) & np.less(steps, 0), -_FAR, xp.clip(wide, -_FAR, _FAR))
    return bind(moved.value, [(-_FAR, _FAR)] * len(steps))


@operator("Pad", since=2)
def pad(x: Array, pads: Any, value: Any = None, axes: Array | None = None, *, mode: PadMode = "constant") -> Array:
    along, widths = range(x.ndim) if axes is None else numbers(axes), sizes(pads)
    require(len(widths) == 2 * len(along), f"the pads {widths} do not fit {len(along)} axes")
    amounts = [(0, 0)] * x.ndim
    for place, axis in enumerate(along):
        amounts[axis_of(x, axis)] = widths[place], widths[place + len(along)]
    return nn.pad(x, amounts, mode, 0 if value is None or not as_array(value).size else value)


@operator("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    amounts = [(0, 0)] * x.ndim
    for given, wanted in zip(range(x.ndim) if axes is None else axes, sizes(shape), strict=True):
        require(wanted >= 0, f"an axis cannot have the size {wanted}")
        extent = x.shape[axis := axis_of(x, given)]
        kept = dims.minimum(extent, wanted)
        x = Array(spanned(x.value, axis, Span((extent - kept) // 2, kept)))
        amounts[axis] = (wanted - kept) // 2, wanted - kept - (wanted - kept) // 2
    return nn.pad(x, amounts)


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    return to_channels_first(
        nn.depth_to_space(to_channels_last(x), blocksize, blocks_first=choose(mode, _BLOCKS_FIRST))
    )


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    return to_channels_first(
        nn.space_to_depth(to_channels_last(x), blocksize, blocks_first=choose(mode, _BLOCKS_FIRST))
    )


@operator("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    # Past the corners every `k` means the same, and near the ends of int64 the sum would wrap.
    offset = 0 if k is None else xp.clip(xp.astype(xp.reshape(k, ()), dtypes.int64), -rows, columns)
    places, diagonal = xp.arange(columns), xp.arange(rows)[:, None] + offset
    return xp.where(places >= diagonal if upper else places <= diagonal, x, xp.zeros((), dtype=x.dtype))
