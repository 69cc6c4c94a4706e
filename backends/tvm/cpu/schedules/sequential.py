"""Schedules for anchors whose steps must come in order: running sums, and scattered updates."""

from math import prod

from rabbet.backends.tvm.arithmetic import held_as, stored_as
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.fusing import SCATTER_REDUCERS, updated_in_place
from rabbet.backends.tvm.index import Position, flatten
from rabbet.graph import dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.graph.primitives.movement import replaced
from rabbet.graph.primitives.reductions import LONG_SUM, identity


def write_cumulative(writer: Writer) -> None:
    """A vector holds one element each of neighbouring lines."""
    (x,), reducer, axis = writer.anchor.inputs, writer.anchor.attrs.reducer, writer.anchor.attrs.axis
    dtype = held_as(x.dtype)
    is_long = dtype == "float32" and reducer == "sum" and possibly(x.shape[axis] > LONG_SUM)
    kept = "uint8" if dtype == "bool" else "float64" if is_long else dtype

    def body(phase: Phase, start: Position) -> None:
        # A sum starts from the one number that changes no other, not even a negative zero.
        neutral = -0.0 if reducer == "sum" and dtypes.is_float(x.dtype) else identity(reducer, x.dtype)
        total = phase.builder.cell(kept, lanes_of(start), neutral)
        with phase.builder.loop(x.shape[axis]) as number:
            position = (*start[:axis], number, *start[axis + 1 :])
            total.set(phase.math.combine(reducer, total.get(), phase.elements.read(x, position).astype(kept)))
            phase.elements.write(position, total.get().astype(dtype))

    sweep(writer, replaced(x.shape, axis, 1), body, effort=x.shape[axis])


def write_scatter(writer: Writer) -> None:
    """The operand is copied unless it is updated in place, the updates come in order, and any epilogue follows.

    Updates to different elements of a slice are independent, so those are shared among lanes and threads.
    """
    x, updates, *indices = writer.anchor.inputs
    axis, mode, rank = writer.anchor.attrs.axis, writer.anchor.attrs.mode, indices[0].ndim
    result = writer.stored(writer.sketch.output)
    has_epilogue = any(node.op is not p.reshape for node in writer.sketch.epilogue)
    target = writer.scratch("updated", stored_as(x.dtype), x.size) if has_epilogue else result

    def get(phase: Phase, position: Position) -> Expr:
        return phase.math.loaded(phase.load(target, flatten(position, x.shape)), x.dtype)

    def put(phase: Phase, position: Position, value: Expr) -> None:
        phase.store(target, flatten(position, x.shape), phase.math.storable(value, x.dtype))

    def update(phase: Phase, within: Position) -> None:
        b, read, before, after = phase.builder, phase.elements.read, within[:axis], within[axis:]
        with b.loops(updates.shape[axis : axis + rank]) as which:
            found = [b.variable(read(i, which), 0, n - 1) for i, n in zip(indices, x.shape[axis:], strict=False)]
            position, value = (*before, *found, *after), read(updates, (*before, *which, *after))
            if mode != "update":
                value = phase.math.combine(SCATTER_REDUCERS[mode], get(phase, position), value)
            put(phase, position, value)

    if updated_in_place(writer.sketch) is None:
        sweep(writer, x.shape, lambda phase, position: put(phase, position, phase.elements.read(x, position)))
    if updates.size:
        shape = (*x.shape[:axis], *x.shape[axis + len(indices) :])
        sweep(writer, shape, update, effort=prod(updates.shape[axis : axis + rank]))
    if has_epilogue:
        sweep(writer, x.shape, lambda phase, position: phase.elements.write(position, get(phase, position)))
