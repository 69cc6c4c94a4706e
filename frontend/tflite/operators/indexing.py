"""Slicing, gathering and scattering. Indices may be known only at run time."""

from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Blockwise, Quantized
from rabbet.frontend.nn.selecting import scatter
from rabbet.frontend.tflite.table import Call, blockwise, integer, integers, operator, quantized
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dtypes, primitives, require
from rabbet.graph.attributes import ScatterMode

_SEGMENT_MODES: dict[str, ScatterMode] = {
    "UNSORTED_SEGMENT_SUM": "add", "UNSORTED_SEGMENT_PROD": "multiply", "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}  # fmt: skip


@operator("SLICE", moves=True)
def slice_(call: Call, x: Array, begin: Array, size: Array) -> Array:
    sizes = integers(size)
    require(begin.size == len(sizes) == x.ndim, f"it needs a start and a size for each axis of {x.value.type}")
    if begin.value.is_constant or -1 in sizes:
        starts = integers(begin)
        stops = [n if size == -1 else start + size for n, start, size in zip(x.shape, starts, sizes, strict=True)]
        fits = all(0 <= start <= stop <= n for n, start, stop in zip(x.shape, starts, stops, strict=True))
        require(fits, f"the slice at {starts} of size {sizes} leaves {x.value.type}")
        return x[tuple(map(slice, starts, stops))]
    require(all(0 <= m <= n for m, n in zip(sizes, x.shape, strict=True)), f"{x.value.type} has no slice of {sizes}")
    for axis, count in enumerate(sizes):
        if count < x.shape[axis]:
            x = xp.take(x, _checked(begin[axis] + xp.arange(count), x.shape[axis]), axis=axis)
    return x


@operator("STRIDED_SLICE", moves=True)
def strided_slice(call: Call, x: Array, begin: Array, end: Array, strides: Array) -> Array:
    options, key = call.options, list[Any]()
    for position, step in enumerate(integers(strides)):
        bit = 1 << position
        if options.ellipsis_mask & bit:
            key.append(...)
        elif options.new_axis_mask & bit:
            key.append(None)
        elif options.shrink_axis_mask & bit:
            key.append(0 if options.begin_mask & bit else begin[position])
        else:
            start = None if options.begin_mask & bit else integer(begin[position])
            stop = None if options.end_mask & bit else integer(end[position])
            key.append(slice(start, stop + (start or 0) if stop is not None and options.offset else stop, step))
    # One index at a time, from the last, so that each stays an index along one axis even if it is known late.
    for position, entry in reversed(list(enumerate(key))):
        if isinstance(entry, Array):
            after = any(earlier is ... for earlier in key[:position])
            others = [other for other in (key[position + 1 :] if after else key[:position]) if other is not None]
            axis = -1 - len(others) if after else len(others)
            x = x[(slice(None),) * axis_of(x, axis) + (int(entry) if entry.value.is_constant else entry,)]
            del key[position]
    return x[tuple(key)]


@operator("DYNAMIC_UPDATE_SLICE", moves=True)
def dynamic_update_slice(call: Call, x: Array, update: Array, starts: Array) -> Array:
    """The update is moved as far as it takes to lie inside."""
    require(update.ndim == x.ndim and all(np.less_equal(update.shape, x.shape)), "the update is larger than the tensor")
    shorter = [axis for axis in range(x.ndim) if update.shape[axis] < x.shape[axis]]
    if not shorter:
        return update
    axes = range(shorter[0], shorter[-1] + 1)
    grid = np.indices([update.shape[axis] for axis in axes], sparse=True)
    indices = [xp.clip(starts[a], 0, x.shape[a] - update.shape[a]) + along for a, along in zip(axes, grid, strict=True)]
    return Array(primitives.scatter(x.value, update.value, *(i.value for i in indices), axis=axes[0], mode="update"))


@operator("GATHER", moves=True)
def gather(call: Call, x: Array, indices: Array) -> Array:
    axis, shared = axis_of(x, call.options.axis), call.options.batch_dims
    shared += indices.ndim if shared < 0 else 0
    require(0 <= shared <= axis and x.shape[:shared] == indices.shape[:shared], f"they have no {shared} batch axes")
    indices = _checked(indices, x.shape[axis])
    if not shared:
        return xp.take(x, indices, axis=axis)
    batch = np.indices(x.shape[:shared] + (1,) * (indices.ndim - shared), sparse=True)[:shared]
    picked = xp.moveaxis(x, axis, shared)[*batch, indices]
    return xp.moveaxis(picked, range(shared, indices.ndim), range(axis, axis + indices.ndim - shared))


@operator("GATHER_ND", moves=True)
def gather_nd(call: Call, x: Array, indices: Array) -> Array:
    return x[_coordinates(indices, x)]


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call, indices: Array, table: Array) -> Array:
    return xp.take(table, _checked(indices, len(table)), axis=0)


@quantized("EMBEDDING_LOOKUP")
def quantized_embedding_lookup(call: Call, indices: Array, table: Quantized) -> Array:
    rows = embedding_lookup(call, indices, table.stored)
    if rows.dtype == call.dtype:
        return rows
    if table.dtype.itemsize > 1 or table.zero_point.any():
        return xp.astype(embedding_lookup(call, indices, table.real()), call.dtype)
    # The oldest files label their tables uint8, and store int8 in them.
    scale = xp.asarray(table.encoding.scale32)
    if scale.ndim == len(table.shape):
        scale = embedding_lookup(call, indices, scale)
    return xp.astype(xp.astype(xp.astype(rows, dtypes.int8), dtypes.float32) * scale, call.dtype)


@blockwise("EMBEDDING_LOOKUP")
def blockwise_embedding_lookup(call: Call, indices: Array, table: Blockwise) -> Array:
    require(dtypes.is_float(call.dtype), f"it gives floats, not {call.dtype}")
    rows = table.rows(_checked(xp.reshape(indices, -1), table.shape[0])).real()
    return xp.reshape(xp.astype(rows, call.dtype), (*indices.shape, *table.shape[1:]))


@operator("SCATTER_ND", moves=True)
def scatter_nd(call: Call, indices: Array, updates: Array, shape: Array) -> Array:
    zeros = xp.zeros(call.plausible(integers(shape)), dtype=updates.dtype)
    return scatter(zeros, _coordinates(indices, zeros), updates, "add")


@operator("SPARSE_TO_DENSE", moves=True)
def sparse_to_dense(call: Call, indices: Array, shape: Array, values: Array, default: Array) -> Array:
    dense = xp.full(call.plausible(integers(shape)), xp.reshape(default, ()))
    dense[_coordinates(xp.reshape(indices, (-1, dense.ndim)), dense)] = values
    return dense


@operator("SEGMENT_SUM")
def segment_sum(call: Call, x: Array, segments: Array) -> Array:
    count = integer(segments[-1]) + 1 if segments.size else 0
    zeros = xp.zeros(call.plausible((count, *x.shape[1:])), dtype=x.dtype)
    return scatter(zeros, (_checked(segments, count),), x, "add")


@operator(*_SEGMENT_MODES)
def unsorted_segments(call: Call, x: Array, segments: Array, count: Array) -> Array:
    """Elements of a negative segment are left out: they go to a spare row at the start."""
    mode = _SEGMENT_MODES[call.op]
    limits: Any = xp.finfo(x.dtype) if dtypes.is_float(x.dtype) else xp.iinfo(x.dtype)
    start = {"add": 0, "multiply": 1, "max": limits.min, "min": limits.max}[mode]
    rows = xp.full(call.plausible((integer(count) + 1, *x.shape[segments.ndim :])), start, dtype=x.dtype)
    return scatter(rows, (xp.maximum(xp.astype(segments, dtypes.int64) + 1, 0),), x, mode)[1:]


@operator("ONE_HOT", moves=True)
def one_hot(call: Call, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    *_, count = call.plausible((*indices.shape, integer(depth)))
    return nn.one_hot(indices, count, xp.reshape(on, ()), xp.reshape(off, ()), axis=call.options.axis)


@operator("WHERE", moves=True)
def where(call: Call, condition: Array) -> Array:
    return xp.astype(xp.stack(xp.nonzero(condition), axis=1), call.dtype)


@operator("REVERSE_SEQUENCE", moves=True)
def reverse_sequence(call: Call, x: Array, lengths: Array) -> Array:
    axes = call.options.batch_dim, call.options.seq_dim
    x = xp.moveaxis(x, axes, (0, 1))
    batch, step = np.indices(x.shape[:2], sparse=True)
    return xp.moveaxis(x[batch, xp.where(step < lengths[:, None], lengths[:, None] - 1 - step, step)], (0, 1), axes)


@operator("MATRIX_DIAG", moves=True)
def matrix_diag(call: Call, diagonal: Array) -> Array:
    shape = call.plausible((*diagonal.shape, diagonal.shape[-1]))
    return matrix_set_diag(call, xp.zeros(shape, dtype=diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", moves=True)
def matrix_set_diag(call: Call, x: Array, diagonal: Array) -> Array:
    along = np.arange(min(x.shape[-2:]))
    x[..., along, along] = diagonal
    return x


def _checked(indices: Array, extent: int) -> Array:
    """The indices, with negative ones put out of range: TFLite does not count them from the end."""
    require(dtypes.is_integer(indices.dtype), f"indices are integers, not {indices.dtype}")
    wide = xp.astype(indices, dtypes.int64)
    return xp.where(wide < 0, wide - extent, wide)


def _coordinates(indices: Array, x: Array) -> tuple[Array, ...]:
    require(indices.ndim and indices.shape[-1] <= x.ndim, f"indices of shape {indices.shape} do not fit {x.value.type}")
    return tuple(map(_checked, xp.unstack(indices, axis=-1), x.shape))
