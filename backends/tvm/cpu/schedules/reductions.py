"""Schedules for anchors that combine the elements of lines: reductions, softmax and layer norm.

Where lines run along the last axis, a vector holds neighbours within one line. Otherwise, and for very short lines, it
holds one element each of neighbouring lines.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import Shape, Value, dtypes
from rabbet.graph.attributes import Reducer
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import LARGEST, estimate, is_open, known_divisor
from rabbet.graph.primitives.reductions import LONG_SUM, identity

_ACCUMULATORS = 4


@dataclass(frozen=True)
class Line:
    """The elements that are combined with each other, by their number along the line."""

    phase: Phase
    x: Value
    axes: tuple[int, ...]
    start: Position
    lanes: int
    """How many neighbours along the line one vector holds."""

    @property
    def length(self) -> int:
        return prod(self.x.shape[axis] for axis in self.axes)

    def position(self, number: Index) -> Position:
        along = dict(zip(self.axes, unflatten(number, [self.x.shape[axis] for axis in self.axes]), strict=True))
        return tuple(along.get(axis, index) for axis, index in enumerate(self.start))

    def read(self, number: Index) -> Expr:
        return self.phase.elements.read(self.x, self.position(number))

    def slot(self, number: Index) -> Index:
        """Where an element is kept in a buffer that has room for the line."""
        across = lanes_of(self.start)
        return number * across + lane(across)

    def numbers(self) -> Iterator[Index]:
        return self.phase.vectors(self.length, self.lanes)

    def fold(self, reducer: Reducer, element: Callable[[Index], Expr]) -> Expr:
        """Combine what `element` gives for every number, in several accumulators so that steps overlap."""
        b, math, dtype = self.phase.builder, self.phase.math, held_as(self.x.dtype)
        wide = (
            "float64"
            if dtype == "float32" and reducer == "sum" and possibly(self.length > LONG_SUM * self.lanes)
            else dtype
        )
        wide, width = "uint8" if wide == "bool" else wide, self.lanes * lanes_of(self.start)
        vectors, rest = divmod(self.length, self.lanes)
        count = _ACCUMULATORS if is_open(vectors) or vectors >= 2 * _ACCUMULATORS else 1
        cells = [b.cell(wide, width, identity(reducer, self.x.dtype)) for _ in range(count)]

        def step(cell: int, vector: Index) -> None:
            value = element(vector * self.lanes + lane(self.lanes)).astype(wide)
            cells[cell].set(math.combine(reducer, cells[cell].get(), value))

        if is_open(vectors) or vectors:
            with b.loop(vectors // count) as turn:
                for cell in range(count):
                    step(cell, turn * count + cell)
        if is_open(vectors) or vectors % count:
            with b.loop(vectors - vectors % count, vectors) as vector:
                step(0, vector)
        total = cells[0].get()
        for other in cells[1:]:
            total = math.combine(reducer, total, other.get())
        if self.lanes > 1:
            total = across_lanes(self.phase, reducer, total)
        result = b.cell(wide, initial=total, lanes=total.lanes)
        for number in self.phase.tail(vectors * self.lanes, rest) if self.lanes > 1 else ():
            tail = b.let(element(number).astype(wide).spread(lanes_of([number])))
            result.set(math.combine(reducer, result.get(), across_lanes(self.phase, reducer, tail)))
        return b.let(result.get().astype(dtype))


def across_lanes(phase: Phase, reducer: Reducer, x: Expr) -> Expr:
    if x.lanes == 1:
        return x
    half, combine = x.lanes // 2, phase.math.combine
    total = across_lanes(phase, reducer, combine(reducer, x.pick(range(half)), x.pick(range(half, 2 * half))))
    return combine(reducer, total, x.pick([2 * half])) if x.lanes % 2 else total


def _for_each_line(writer: Writer, axes: tuple[int, ...], effort: int, body: Callable[[Line], None]) -> None:
    x = writer.anchor.inputs[0]
    lanes = writer.lanes("float32")
    starts: Shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    last_kept = max((axis for axis, extent in enumerate(starts) if extent != 1), default=-1)
    length, run = prod(x.shape[axis] for axis in axes), prod(x.shape[last_kept + 1 :])
    if estimate(run) > lanes // 2 or last_kept < 0:
        with writer.phase(prod(starts), x.size * effort // lanes + 20 * prod(starts)) as phase:
            # Vectors must not straddle a gap between reduced axes.
            width = lanes if run == length else next(n for n in range(lanes, 0, -1) if known_divisor(run) % n == 0)
            body(Line(phase, x, axes, unflatten(phase.item, starts), width))
    else:
        sweep(writer, starts, lambda phase, start: body(Line(phase, x, axes, start, 1)), lanes=lanes, effort=length)


def write_reduce(writer: Writer) -> None:
    reducer, axes = writer.anchor.attrs.reducer, writer.anchor.attrs.axes
    _for_each_line(writer, axes, 2, lambda line: line.phase.elements.write(line.start, line.fold(reducer, line.read)))


def write_arg_reduce(writer: Writer) -> None:
    node = writer.anchor
    x, axis = node.inputs[0], node.attrs.axis
    dtype = "uint8" if x.dtype == dtypes.bool_ else held_as(x.dtype)

    def along(line: Line) -> None:
        """The best value is found with whole vectors, and then the first place that has it."""
        b, best = line.phase.builder, line.fold(node.attrs.reducer, line.read)
        first = b.cell("int32", line.lanes, LARGEST)
        for number in line.numbers():
            value = b.let(line.read(number))
            is_best = value.equals(best) | line.phase.math.isnan(value)
            places = b.let(select(is_best, b.render(number).astype("int32"), LARGEST))
            places = places if places.lanes == line.lanes else across_lanes(line.phase, "min", places)
            first.set(first.get().at_most(places))
        line.phase.elements.write(line.start, across_lanes(line.phase, "min", first.get()).astype("int64"))

    if (
        axis == x.ndim - 1
        and dtypes.is_float(x.dtype)
        and not is_open(x.shape[axis])
        and 256 <= x.shape[axis] < LARGEST
    ):
        _for_each_line(writer, (axis,), 4, along)
        return

    def body(phase: Phase, start: Position) -> None:
        b, line = phase.builder, Line(phase, x, (axis,), start, 1)
        best = b.cell(dtype, lanes_of(start), line.read(ZERO).astype(dtype))
        where = b.cell("int64", lanes_of(start), 0)
        with b.loop(line.length) as number:
            value, so_far = b.let(line.read(number).astype(dtype)), best.get()
            better = value > so_far if node.attrs.reducer == "max" else value < so_far
            better = b.let(better | (phase.math.isnan(value) & so_far.equals(so_far)))
            best.set(select(better, value, so_far))
            where.set(select(better, b.render(number), where.get()))
        phase.elements.write(start, where.get())

    sweep(writer, node.output.shape, body, lanes=writer.lanes("float32"), effort=x.shape[axis])


def _normalise(writer: Writer, axis: int, effort: int, body: Callable[[Line, "_Kept"], None]) -> None:
    x = writer.anchor.inputs[0]
    across = (
        1 if axis == x.ndim - 1 and estimate(x.shape[axis]) > writer.lanes("float32") // 2 else writer.lanes("float32")
    )
    memory = writer.scratch("line", held_as(x.dtype), x.shape[axis] * across, per_thread=True)
    _for_each_line(writer, (axis,), effort, lambda line: body(line, _Kept(line, memory)))


@dataclass(frozen=True)
class _Kept:
    """A line's elements between passes, so that what is fused before the anchor is computed once."""

    line: Line
    memory: Memory

    def get(self, number: Index) -> Expr:
        return self.line.phase.load(self.memory, self.line.slot(number))

    def put(self, number: Index, value: Expr) -> Expr:
        value = self.line.phase.builder.let(value)
        self.line.phase.store(self.memory, self.line.slot(number), value)
        return value


def write_softmax(writer: Writer) -> None:
    def body(line: Line, kept: _Kept) -> None:
        math = line.phase.math
        top = line.fold("max", lambda i: kept.put(i, line.read(i)))
        scale = math.let(1 / line.fold("sum", lambda i: kept.put(i, math.exp_of_negative(kept.get(i) - top))))
        for i in line.numbers():
            line.phase.elements.write(line.position(i), math.rounded_product(kept.get(i), scale))

    _normalise(writer, writer.anchor.attrs.axis, 24, body)


def write_layer_norm(writer: Writer) -> None:
    def body(line: Line, kept: _Kept) -> None:
        math = line.phase.math

        def square(i: Index) -> Expr:
            centred = math.let(kept.get(i) - mean)
            return centred * centred

        length = line.phase.builder.size(line.length).astype(kept.memory.dtype)
        mean = math.let(line.fold("sum", lambda i: kept.put(i, line.read(i))) / length)
        variance = line.fold("sum", square) / length
        scale = math.let(1 / math.library("sqrt", variance + writer.anchor.attrs.epsilon))
        for i in line.numbers():
            line.phase.elements.write(line.position(i), math.rounded_product(kept.get(i) - mean, scale))

    _normalise(writer, writer.anchor.output.ndim - 1, 12, body)


def write_rms_norm(writer: Writer) -> None:
    def body(line: Line, kept: _Kept) -> None:
        math = line.phase.math

        def square(i: Index) -> Expr:
            element = kept.put(i, line.read(i))
            return element * element

        mean = line.fold("sum", square) / line.phase.builder.size(line.length).astype(kept.memory.dtype)
        scale = math.let(1 / math.library("sqrt", mean + writer.anchor.attrs.epsilon))
        for i in line.numbers():
            line.phase.elements.write(line.position(i), math.rounded_product(kept.get(i), scale))

    _normalise(writer, writer.anchor.output.ndim - 1, 8, body)
