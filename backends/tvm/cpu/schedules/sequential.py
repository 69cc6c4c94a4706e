"""Schedules for anchors whose steps must come in order: running sums, and scattered updates."""

from math import prod
from typing import Self

from rabbet.backends.tvm.arithmetic import held_as, stored_as
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import cuts_of, sweep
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


class _Target:
    """The tensor that updates are written to: the output, unless an epilogue follows."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._x = writer, writer.anchor.inputs[0]
        self._has_epilogue = any(node.op is not p.reshape for node in writer.sketch.epilogue)
        self._memory = writer.stored(writer.sketch.output)
        if self._has_epilogue:
            self._memory = writer.scratch("updated", stored_as(self._x.dtype), self._x.size)

    def __enter__(self) -> Self:
        writer, x = self._writer, self._x
        if updated_in_place(writer.sketch) is None:
            cuts = cuts_of(writer.sketch, x)
            sweep(writer, x.shape, lambda phase, at: self.put(phase, at, phase.elements.read(x, at)), cuts)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_epilogue:
            sweep(self._writer, self._x.shape, lambda phase, at: phase.elements.write(at, self.get(phase, at)))

    def get(self, phase: Phase, position: Position) -> Expr:
        return phase.math.loaded(phase.load(self._memory, flatten(position, self._x.shape)), self._x.dtype)

    def put(self, phase: Phase, position: Position, value: Expr) -> None:
        phase.store(self._memory, flatten(position, self._x.shape), phase.math.storable(value, self._x.dtype))


def write_scatter(writer: Writer) -> None:
    """The updates come in order. Different elements of a slice are independent, and are shared among threads."""
    x, updates, *indices = writer.anchor.inputs
    axis, mode, rank = writer.anchor.attrs.axis, writer.anchor.attrs.mode, indices[0].ndim

    def update(phase: Phase, within: Position) -> None:
        b, read, before, after = phase.builder, phase.elements.read, within[:axis], within[axis:]
        with b.loops(updates.shape[axis : axis + rank]) as which:
            found = [b.variable(read(i, which), 0, n - 1) for i, n in zip(indices, x.shape[axis:], strict=False)]
            position, value = (*before, *found, *after), read(updates, (*before, *which, *after))
            if mode != "update":
                value = phase.math.combine(SCATTER_REDUCERS[mode], target.get(phase, position), value)
            target.put(phase, position, value)

    with _Target(writer) as target:
        if updates.size:
            shape = (*x.shape[:axis], *x.shape[axis + len(indices) :])
            sweep(writer, shape, update, effort=prod(updates.shape[axis : axis + rank]))


def write_update_slice(writer: Writer) -> None:
    """No two updates meet, so all are shared among lanes and threads."""
    (x, new, starts), axis = writer.anchor.inputs, writer.anchor.attrs.axis

    def update(phase: Phase, at: Position) -> None:
        b, last = phase.builder, x.shape[axis] - new.shape[axis]
        start = b.variable(b.let(phase.elements.read(starts, at[:1]).at_least(0)).at_most(b.size(last)), 0, last)
        target.put(phase, (*at[:axis], at[axis] + start, *at[axis + 1 :]), phase.elements.read(new, at))

    with _Target(writer) as target:
        sweep(writer, new.shape, update, cuts_of(writer.sketch, new))
