"""Schedules for reductions, which combine the elements of lines.

Where lines run along the last axis, a vector holds neighbours within one line. Otherwise, and for very short lines, it
holds one element each of neighbouring lines.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import Shape, Value, dtypes
from rabbet.graph.attributes import Reducer
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import LARGEST, ceil_divide, estimate, is_open, known_divisor
from rabbet.graph.primitives.reductions import LONG_SUM, identity

_ACCUMULATORS = 4

Combine = Callable[[Expr, Expr], Expr]
Pass = Callable[["Line"], None]


@dataclass(frozen=True)
class Line:
    """The elements that are combined with each other, by their number along the line."""

    phase: Phase
    x: Value
    axes: tuple[int, ...]
    start: Position
    lanes: int
    """How many neighbours along the line one vector holds."""
    turn: Index = ZERO
    """Its place among the lines of its item."""

    @property
    def length(self) -> int:
        return prod(self.x.shape[axis] for axis in self.axes)

    def position(self, number: Index) -> Position:
        along = dict(zip(self.axes, unflatten(number, [self.x.shape[axis] for axis in self.axes]), strict=True))
        return tuple(along.get(axis, index) for axis, index in enumerate(self.start))

    def read(self, number: Index) -> Expr:
        return self.phase.elements.read(self.x, self.position(number))

    def numbers(self) -> Iterator[Index]:
        return self.phase.vectors(self.length, self.lanes)

    def fold(self, reducer: Reducer, element: Callable[[Index], Expr], combine: Combine | None = None) -> Expr:
        """Combine what `element` gives for every number, in several accumulators so that steps overlap."""
        b, dtype = self.phase.builder, held_as(self.x.dtype)
        combine = combine or partial(self.phase.math.combine, reducer)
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
            cells[cell].set(combine(cells[cell].get(), value))

        if is_open(vectors) or vectors:
            with b.loop(vectors // count) as turn:
                for cell in range(count):
                    step(cell, turn * count + cell)
        if is_open(vectors) or vectors % count:
            with b.loop(vectors - vectors % count, vectors) as vector:
                step(0, vector)
        total = cells[0].get()
        for other in cells[1:]:
            total = combine(total, other.get())
        if self.lanes > 1:
            total = _halving(combine, total)
        result = b.cell(wide, initial=total, lanes=total.lanes)
        for number in self.phase.tail(vectors * self.lanes, rest) if self.lanes > 1 else ():
            tail = b.let(element(number).astype(wide).spread(lanes_of([number])))
            result.set(combine(result.get(), _halving(combine, tail)))
        return b.let(result.get().astype(dtype))


def across_lanes(phase: Phase, reducer: Reducer, x: Expr) -> Expr:
    return _halving(partial(phase.math.combine, reducer), x)


def _halving(combine: Combine, x: Expr) -> Expr:
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    total = _halving(combine, combine(x.pick(range(half)), x.pick(range(half, 2 * half))))
    return combine(total, x.pick([2 * half])) if x.lanes % 2 else total


def for_each_line(
    writer: Writer, axes: tuple[int, ...], effort: int, passes: Sequence[Pass], together: int = 1
) -> None:
    """An item is so many lines `together`, or one vector of them. All go through a pass before any goes on."""
    x = writer.anchor.inputs[0]
    lanes = writer.lanes("float32")
    starts: Shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    last_kept = max((axis for axis, extent in enumerate(starts) if extent != 1), default=-1)
    length, run = prod(x.shape[axis] for axis in axes), prod(x.shape[last_kept + 1 :])

    def across(phase: Phase, start: Position) -> None:
        for write in passes:
            write(Line(phase, x, axes, start, 1))

    if estimate(run) <= lanes // 2 and last_kept >= 0:
        sweep(writer, starts, across, lanes=lanes, effort=length)
        return
    with writer.phase(ceil_divide(prod(starts), together), x.size * effort // lanes + 20 * prod(starts)) as phase:
        # Vectors must not straddle a gap between reduced axes.
        width = lanes if run == length else next(n for n in range(lanes, 0, -1) if known_divisor(run) % n == 0)
        first, end = (
            phase.part_bounds(phase.item, together, prod(starts)) if together > 1 else (phase.item, phase.item + 1)
        )
        for write in passes:
            with phase.builder.loop(first, end) as number:
                write(Line(phase, x, axes, unflatten(number, starts), width, number - first))


def write_reduce(writer: Writer) -> None:
    reducer, axes = writer.anchor.attrs.reducer, writer.anchor.attrs.axes
    for_each_line(writer, axes, 2, [lambda line: line.phase.elements.write(line.start, line.fold(reducer, line.read))])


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
        for_each_line(writer, (axis,), 4, [along])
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
