"""Rules that shorten chains of nodes that only move elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import Node, Shape, Value, attributes
from rabbet.graph import primitives as p
from rabbet.graph.dims import is_open
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import known, stretched_to, unstretched


def moves_nothing(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether transposing a tensor of this shape leaves its elements in the same order."""
    order = [axis for axis in axes if shape[axis] != 1]
    return order == sorted(order)


@rule(p.reshape, p.broadcast, p.pad, p.slice)
def drop_idle_movement(node: Node, editor: Editor) -> Value | None:
    x = node.inputs[0]
    reverses = node.op is p.slice and any(step < 0 and n > 1 for step, n in zip(node.attrs.steps, x.shape, strict=True))
    return x if x.shape == node.output.shape and not reverses else None


@rule(p.reshape)
def merge_reshapes(node: Node[attributes.ToShape], editor: Editor) -> Value | None:
    if (inner := node.inputs[0].made_by(p.reshape)) is None:
        return None
    return reshaped(inner.inputs[0], node.output.shape)


@rule(p.broadcast)
def merge_broadcasts(node: Node[attributes.ToShape], editor: Editor) -> Value | None:
    if (inner := node.inputs[0].made_by(p.broadcast)) is None:
        return None
    return stretched_to(inner.inputs[0], node.output.shape)


@rule(p.transpose)
def merge_transposes(node: Node[attributes.Transpose], editor: Editor) -> Value | None:
    if (inner := node.inputs[0].made_by(p.transpose)) is None:
        return None
    return p.transpose(inner.inputs[0], axes=tuple(inner.attrs.axes[axis] for axis in node.attrs.axes))


@rule(p.transpose)
def transpose_as_reshape(node: Node[attributes.Transpose], editor: Editor) -> Value | None:
    (x,) = node.inputs
    return reshaped(x, node.output.shape) if moves_nothing(x.shape, node.attrs.axes) else None


@rule(p.slice)
def merge_slices(node: Node[attributes.Slice], editor: Editor) -> Value | None:
    if (inner := node.inputs[0].made_by(p.slice)) is None:
        return None
    axes = list(zip(inner.attrs.starts, inner.attrs.steps, node.attrs.starts, node.attrs.steps, strict=True))
    starts = tuple(first + gap * start for first, gap, start, _ in axes)
    steps = tuple(gap * step for _, gap, _, step in axes)
    return p.slice(inner.inputs[0], starts=starts, steps=steps, shape=node.output.shape)


@rule(p.slice)
def slice_of_one_part(node: Node[attributes.Slice], editor: Editor) -> Value | None:
    if (concat := node.inputs[0].made_by(p.concat)) is None:
        return None
    axis, starts = concat.attrs.axis, node.attrs.starts
    first, span = starts[axis], node.attrs.steps[axis] * (node.output.shape[axis] - 1)
    for part in concat.inputs:
        if 0 <= first < part.shape[axis] and 0 <= first + span < part.shape[axis]:
            return node.rebuild([part], starts=replaced(starts, axis, first))[0]
        first -= part.shape[axis]
    return None


@rule(p.concat)
def drop_empty_parts(node: Node[attributes.Axis], editor: Editor) -> Value | Sequence[Value] | None:
    parts = [x for x in node.inputs if x.size]
    if len(parts) == 1:
        return parts[0]
    return node.rebuild(parts) if len(parts) < len(node.inputs) else None


@rule(p.pad)
def pad_of_nothing(node: Node[attributes.Pad], editor: Editor) -> Value | None:
    x, fill = node.inputs
    return None if x.size else stretched_to(reshaped(fill, (1,) * x.ndim), node.output.shape)


@rule(p.scatter)
def drop_empty_scatter(node: Node[attributes.Scatter], editor: Editor) -> Value | None:
    x, updates = node.inputs[:2]
    return None if updates.size else x


@rule(p.gather)
def gather_as_slice(node: Node[attributes.Axis], editor: Editor) -> Value | None:
    """Constant indices that are in range, and select elements that lie evenly spaced."""
    (x, *indices), axis = node.inputs, node.attrs.axis
    positions, offset = np.zeros((), np.int64), 0
    for index, extent in zip(indices, x.shape[axis:], strict=False):
        if (data := known(index)) is None or int(data.min()) < -extent or int(data.max()) >= extent:
            return None
        if not is_open(extent):
            positions = positions * extent + data % extent
        elif len(indices) == 1 and (data.min() >= 0 or data.max() < 0):
            positions, offset = data, extent if data.max() < 0 else 0
        else:
            return None
    gaps = np.diff(positions.ravel())
    if not (step := int(gaps[0]) if gaps.size else 1) or (gaps != step).any():
        return None
    x = reshaped(x, (*x.shape[:axis], prod(x.shape[axis:][: len(indices)]), *x.shape[axis + len(indices) :]))
    starts, steps = replaced((0,) * x.ndim, axis, offset + int(positions.flat[0])), replaced((1,) * x.ndim, axis, step)
    part = p.slice(x, starts=starts, steps=steps, shape=replaced(x.shape, axis, positions.size))
    return reshaped(part, node.output.shape)


@rule(p.gather)
def gather_of_everything(node: Node[attributes.Axis], editor: Editor) -> Value | None:
    """Indices that count along their axes, each along a later one of its own, as models spell out a mask."""
    (x, *indices), axis = node.inputs, node.attrs.axis
    along = []
    for index, extent in zip(indices, x.shape[axis:], strict=False):
        iota = (reshape.inputs[0] if (reshape := index.made_by(p.reshape)) else index).made_by(p.iota)
        is_line = iota is not None and iota.output.size == iota.output.shape[iota.attrs.axis] == extent
        if not is_line or extent not in index.shape or index.size != extent:
            return None
        along.append(index.shape.index(extent))
    return reshaped(x, node.output.shape) if along == sorted(set(along)) else None


def _counts_along(index: Value, axis: int, extent: int) -> bool:
    """Whether each element of an index is its own place along an axis."""
    index = unstretched(index)
    if index.shape != replaced((1,) * index.ndim, axis, extent):
        return False
    if (data := known(index)) is not None:
        return np.array_equal(data.ravel(), np.arange(extent))
    iota = (reshape.inputs[0] if (reshape := index.made_by(p.reshape)) else index).made_by(p.iota)
    return iota is not None and iota.output.shape[iota.attrs.axis] == extent


@rule(p.scatter)
def scatter_of_everything(node: Node[attributes.Scatter], editor: Editor) -> Value | None:
    """An assignment to all of a tensor, as models fill a mask."""
    x, updates, *indices = node.inputs
    if node.attrs.mode != "update" or node.attrs.axis or updates.shape != x.shape or indices[0].ndim != len(indices):
        return None
    return updates if all(_counts_along(index, axis, x.shape[axis]) for axis, index in enumerate(indices)) else None


RULES = (
    scatter_of_everything,
    gather_of_everything,
    drop_idle_movement,
    merge_reshapes,
    merge_broadcasts,
    merge_transposes,
    transpose_as_reshape,
    merge_slices,
    slice_of_one_part,
    drop_empty_parts,
    pad_of_nothing,
    drop_empty_scatter,
    gather_as_slice,
)
