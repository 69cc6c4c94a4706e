"""Scatters of a few slices, such as a loop's one row a pass. A thread takes their updates in order, so none race."""

from functools import partial
from math import prod

from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.fusing import SCATTER_REDUCERS, updated_in_place
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.index import Index, Position, flatten, unflatten
from rabbet.graph import Node, Shape
from rabbet.graph.conditions import provably
from rabbet.lowering.sketches import Reads

_MOST_SLICES = 16


def _places(node: Node) -> Shape:
    """The shape to which the indices stretch."""
    return node.inputs[1].shape[node.attrs.axis :][: node.inputs[2].ndim]


def refusal(node: Node) -> str | None:
    is_few = provably(prod(_places(node)) <= _MOST_SLICES)
    return None if is_few else f"it scatters at most {_MOST_SLICES} slices, as it takes them one after another"


def reads(node: Node, position: int) -> Reads:
    """Updates that were computed from the operand as they are written would keep it from being changed in place."""
    return Reads.ANYTHING if position == 0 else Reads.VIEW


def write_scatter(writer: Writer) -> None:
    (_write_every_element if updated_in_place(writer.sketch) is None else _write_in_place)(writer)


def _updated(writer: Writer, old: Expr, before: Position, which: Position, after: Position) -> Expr:
    mode, update = writer.anchor.attrs.mode, writer.read(writer.anchor.inputs[1], (*before, *which, *after))
    return update if mode == "update" else writer.math.combine(SCATTER_REDUCERS[mode], old, update)


def _indices(writer: Writer, which: Position) -> list[Index]:
    x, _, *indices = writer.anchor.inputs
    extents = x.shape[writer.anchor.attrs.axis :]
    return [writer.builder.variable(writer.read(i, which), 0, n - 1) for i, n in zip(indices, extents, strict=False)]


def _write_in_place(writer: Writer) -> None:
    """A thread has one element of a slice, and the output starts as the operand."""
    builder, math, (x, _, *indices), axis = writer.builder, writer.math, writer.anchor.inputs, writer.anchor.attrs.axis
    shape, result = (*x.shape[:axis], *x.shape[axis + len(indices) :]), writer.elements.buffer(writer.sketch.output)
    with writer.each_thread(prod(shape)) as number, builder.loops(_places(writer.anchor)) as which:
        within = unflatten(number, shape)
        place = flatten((*within[:axis], *_indices(writer, which), *within[axis:]), x.shape)
        old = math.loaded(builder.load(result, place), x.dtype)
        with builder.vectorized_stores():
            builder.store(
                result, place, math.storable(_updated(writer, old, within[:axis], which, within[axis:]), x.dtype)
            )


def _write_every_element(writer: Writer) -> None:
    """A thread has one element of the result, and looks through the indices for its own."""
    builder, (x, _, *indices), axis = writer.builder, writer.anchor.inputs, writer.anchor.attrs.axis
    with writer.each_thread(x.size) as number:
        position = unflatten(number, x.shape)
        before, own, after = position[:axis], position[axis:][: len(indices)], position[axis + len(indices) :]
        first = writer.read(x, position)
        held = "uint8" if first.dtype == "bool" else first.dtype
        cell = builder.cell(held, 1, first.astype(held))
        with builder.loops(_places(writer.anchor)) as which:
            pairs = zip(_indices(writer, which), own, strict=True)
            with builder.when(both(*(builder.inside(index - mine, 1) for index, mine in pairs))):
                cell.set(_updated(writer, cell.get().astype(first.dtype), before, which, after).astype(held))
        writer.write(position, cell.get().astype(first.dtype))


def write_update_slice(writer: Writer) -> None:
    """A thread has a vector of the slice where the output starts as the operand, and else one of the whole result."""
    builder, (x, new, starts), axis = writer.builder, writer.anchor.inputs, writer.anchor.attrs.axis
    is_in_place, last = updated_in_place(writer.sketch) is not None, x.shape[axis] - new.shape[axis]
    shape = new.shape if is_in_place else x.shape
    vector = writer.vector_width(shape[-1], prod(shape)) if axis < x.ndim - 1 else 1
    with writer.each_tile(shape, (*[1] * (x.ndim - 1), vector)) as positions:
        wanted = builder.let(writer.read(starts, positions[0][:1]).at_least(0))
        start = builder.variable(wanted.at_most(builder.size(last).astype("int64")), 0, last)
        for at in positions:
            moved = (*at[:axis], at[axis] + start * (1 if is_in_place else -1), *at[axis + 1 :])
            if is_in_place:
                writer.write(moved, writer.read(new, at))
            else:
                is_new = builder.inside(moved[axis], new.shape[axis])
                writer.write(
                    at, builder.choose(is_new, partial(writer.read, new, moved), partial(writer.read, x, at), 1)
                )
