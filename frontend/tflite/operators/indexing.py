"""Slicing, gathering and scattering. Indices may be known only at run time."""

from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Blockwise, Quantized
from rabbet.frontend.nn.selecting import scatter
from rabbet.frontend.tflite.table import Call, blockwise, integers, operator, quantized, size, sizes
from rabbet.frontend.xp.operands import Span, axis_of, index_grid, windowed
from rabbet.graph import dims, dtypes, primitives, require
from rabbet.graph.attributes import ScatterMode
from rabbet.graph.conditions import assume, assume_equal, possibly, provably
from rabbet.graph.shape_arithmetic import to_sizes

_SEGMENT_MODES: dict[str, ScatterMode] = {
    "UNSORTED_SEGMENT_SUM": "add", "UNSORTED_SEGMENT_PROD": "multiply", "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}  # fmt: skip


@operator("SLICE", moves=True)
def slice_(call: Call, x: Array, begin: Array, extents: Array) -> Array:
    lengths = sizes(extents)
    require(begin.size == len(lengths) == x.ndim, f"it needs a start and a size for each axis of {x.value.type}")
    if to_sizes(begin.value) is not None or not all(provably(n >= 0) for n in lengths):
        axes = list(zip(x.shape, sizes(begin), lengths, strict=True))
        spans = [Span(start, length if assume(length != -1) else n - start) for n, start, length in axes]
        gaps = [
            gap
            for n, (start, count, _) in zip(x.shape, spans, strict=True)
            for gap in (start, count, n - start - count)
        ]
        require(
            assume(*[gap >= 0 for gap in gaps]), f"the slice at {sizes(begin)} of size {lengths} leaves {x.value.type}"
        )
        return Array(windowed(x.value, spans))
    # The shape does not depend on where the slice starts, so that need not be read out as a size.
    require(
        assume(*[m <= n for m, n in zip(lengths, x.shape, strict=True)]), f"{x.value.type} has no slice of {lengths}"
    )
    for axis, count in enumerate(lengths):
        if not provably(count == x.shape[axis]):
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
            start = None if options.begin_mask & bit else sizes(begin)[position]
            stop = None if options.end_mask & bit else sizes(end)[position]
            key.append(
                slice(start, stop + start if options.offset and stop is not None and start is not None else stop, step)
            )
    # One index at a time, from the last, so that each stays an index along one axis even if it is known late.
    for position, entry in reversed(list(enumerate(key))):
        if isinstance(entry, Array):
            after = any(earlier is ... for earlier in key[:position])
            others = [other for other in (key[position + 1 :] if after else key[:position]) if other is not None]
            axis = -1 - len(others) if after else len(others)
            x = x[(slice(None),) * axis_of(x, axis) + (entry if to_sizes(entry.value) is None else size(entry),)]
            del key[position]
    return x[tuple(key)]


@operator("DYNAMIC_UPDATE_SLICE", moves=True)
def dynamic_update_slice(call: Call, x: Array, update: Array, starts: Array) -> Array:
    """The update is moved as far as it takes to lie inside."""
    fits = update.ndim == x.ndim and assume(*[m <= n for m, n in zip(update.shape, x.shape, strict=True)])
    require(fits, "the update is larger than the tensor")
    shorter = [axis for axis in range(x.ndim) if possibly(update.shape[axis] < x.shape[axis])]
    if not shorter:
        return update
    axes = range(shorter[0], shorter[-1] + 1)
    grid = index_grid(update.shape[axes.start : axes.stop])
    indices = [xp.clip(starts[a], 0, x.shape[a] - update.shape[a]) + along for a, along in zip(axes, grid, strict=True)]
    return Array(primitives.scatter(x.value, update.value, *(i.value for i in indices), axis=axes[0], mode="update"))


@operator("GATHER", moves=True)
def gather(call: Call, x: Array, indices: Array) -> Array:
    axis, shared = axis_of(x, call.options.axis), call.options.batch_dims
    shared += indices.ndim if shared < 0 else 0
    require(
        0 <= shared <= axis and assume_equal(x.shape[:shared], indices.shape[:shared]),
        f"they have no {shared} batch axes",
    )
    indices = _checked(indices, x.shape[axis])
    if not shared:
        return xp.take(x, indices, axis=axis)
    batch = index_grid(x.shape[:shared] + (1,) * (indices.ndim - shared))[:shared]
    picked = xp.moveaxis(x, axis, shared)[*batch, indices]
    return xp.moveaxis(picked, range(shared, indices.ndim), range(axis, axis + indices.ndim - shared))


@operator("GATHER_ND", moves=True)
def gather_nd(call: Call, x: Array, indices: Array) -> Array:
    return x[_coordinates(indices, x)]


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call, indices: Array, table: Array) -> Array:
    return xp.take(table, _checked(indices, table.shape[0]), axis=0)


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
    zeros = xp.zeros(call.plausible(sizes(shape)), dtype=updates.dtype)
    return scatter(zeros, _coordinates(indices, zeros), updates, "add")


@operator("SPARSE_TO_DENSE", moves=True)
def sparse_to_dense(call: Call, indices: Array, shape: Array, values: Array, default: Array) -> Array:
    dense = xp.full(call.plausible(sizes(shape)), xp.reshape(default, ()))
    dense[_coordinates(xp.reshape(indices, (-1, dense.ndim)), dense)] = values
    return dense


@operator("SEGMENT_SUM")
def segment_sum(call: Call, x: Array, segments: Array) -> Array:
    count = size(xp.sum(segments[-1:] + 1))
    zeros = xp.zeros(call.plausible((count, *x.shape[1:])), dtype=x.dtype)
    return scatter(zeros, (_checked(segments, count),), x, "add")


@operator(*_SEGMENT_MODES)
def unsorted_segments(call: Call, x: Array, segments: Array, count: Array) -> Array:
    """Elements of a negative segment are left out: they go to a spare row at the start."""
    mode = _SEGMENT_MODES[call.op]
    limits: Any = xp.finfo(x.dtype) if dtypes.is_float(x.dtype) else xp.iinfo(x.dtype)
    start = {"add": 0, "multiply": 1, "max": limits.min, "min": limits.max}[mode]
    rows = xp.full(call.plausible((size(count) + 1, *x.shape[segments.ndim :])), start, dtype=x.dtype)
    return scatter(rows, (xp.maximum(xp.astype(segments, dtypes.int64) + 1, 0),), x, mode)[1:]


@operator("ONE_HOT", moves=True)
def one_hot(call: Call, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    *_, count = call.plausible((*indices.shape, size(depth)))
    return nn.one_hot(indices, count, xp.reshape(on, ()), xp.reshape(off, ()), axis=call.options.axis)


@operator("WHERE", moves=True)
def where(call: Call, condition: Array) -> Array:
    return xp.astype(xp.stack(xp.nonzero(condition), axis=1), call.dtype)


@operator("REVERSE_SEQUENCE", moves=True)
def reverse_sequence(call: Call, x: Array, lengths: Array) -> Array:
    axes = call.options.batch_dim, call.options.seq_dim
    x = xp.moveaxis(x, axes, (0, 1))
    batch, step = index_grid(x.shape[:2])
    return xp.moveaxis(x[batch, xp.where(step < lengths[:, None], lengths[:, None] - 1 - step, step)], (0, 1), axes)


@operator("MATRIX_DIAG", moves=True)
def matrix_diag(call: Call, diagonal: Array) -> Array:
    shape = call.plausible((*diagonal.shape, diagonal.shape[-1]))
    return matrix_set_diag(call, xp.zeros(shape, dtype=diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", moves=True)
def matrix_set_diag(call: Call, x: Array, diagonal: Array) -> Array:
    along = xp.arange(dims.minimum(*x.shape[-2:]))
    x[..., along, along] = diagonal
    return x


def _checked(indices: Array, extent: int) -> Array:
    """The indices, with negative ones put out of range: TFLite does not count them from the end."""
    require(dtypes.is_integer(indices.dtype), f"indices are integers, not {indices.dtype}")
    wide = xp.astype(indices, dtypes.int64)
    return xp.where(wide < 0, wide - min(dims.upper_bound(extent), 2**62), wide)


def _coordinates(indices: Array, x: Array) -> tuple[Array, ...]:
    require(indices.ndim and indices.shape[-1] <= x.ndim, f"indices of shape {indices.shape} do not fit {x.value.type}")
    return tuple(map(_checked, xp.unstack(indices, axis=-1), x.shape))
