"""Schedules for softmax and the norms, which find a statistic or two of a line, and then rescale it.

Each pass over a line waits for the statistic of the pass before. So short lines go through a pass several at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Writer
from rabbet.backends.tvm.cpu.schedules.reductions import Line, for_each_line
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import Index, lane
from rabbet.graph.dims import estimate

_MOST_LINES, _MOST_ELEMENTS = 8, 4096


@dataclass(frozen=True)
class _Kept:
    """A line's elements between passes, so that what is fused before the anchor is computed once."""

    line: Line
    memory: Memory

    def get(self, number: Index) -> Expr:
        return self.line.phase.load(self.memory, _slot(self.line, self.line.length, number))

    def put(self, number: Index, value: Expr) -> Expr:
        value = self.line.phase.builder.let(value)
        self.line.phase.store(self.memory, _slot(self.line, self.line.length, number), value)
        return value


def _slot(line: Line, length: int, number: Index) -> Index:
    """A place in a buffer that has `length` of them for each of an item's lines."""
    across = lanes_of(line.start)
    return (line.turn * length + number) * across + lane(across)


def _normalise(writer: Writer, axis: int, effort: int, *steps: Callable[..., Expr]) -> None:
    """Each step is given the line, its kept elements, and the statistics so far, and gives the next statistic.

    The last is given one element instead of all, and gives the result for it.
    """
    x, lanes, (*statistics, result) = writer.anchor.inputs[0], writer.lanes("float32"), steps
    length, dtype = max(estimate(x.shape[axis]), 1), held_as(x.dtype)
    is_along = axis == x.ndim - 1 and length > lanes // 2
    each = estimate(x.size) // length // (4 * writer.threads)
    together = max(min(_MOST_LINES, _MOST_ELEMENTS // length, each), 1) if is_along else 1
    lines = together if is_along else lanes
    elements = writer.scratch("lines", dtype, x.shape[axis] * lines, per_thread=True)
    found = writer.scratch("statistics", dtype, len(statistics) * lines, per_thread=True)

    def earlier(line: Line, count: int) -> list[Expr]:
        return [line.phase.load(found, _slot(line, len(statistics), Index(n))) for n in range(count)]

    def find(number: int, line: Line) -> None:
        statistic = statistics[number](line, _Kept(line, elements), *earlier(line, number))
        line.phase.store(found, _slot(line, len(statistics), Index(number)), statistic)

    def rescale(line: Line) -> None:
        kept, known = _Kept(line, elements), earlier(line, len(statistics))
        for i in line.numbers():
            line.phase.elements.write(line.position(i), result(line, kept.get(i), *known))

    for_each_line(writer, (axis,), effort, [*(partial(find, n) for n in range(len(statistics))), rescale], together)


def _scaled(line: Line, x: Expr, *statistics: Expr) -> Expr:
    return line.phase.math.rounded_product(x, statistics[-1])


def _mean(line: Line, element: Callable[[Index], Expr]) -> Expr:
    return line.fold("sum", element) / line.phase.builder.size(line.length).astype(held_as(line.x.dtype))


def _inverse_root(line: Line, element: Callable[[Index], Expr]) -> Expr:
    """Of the mean square."""

    def square(i: Index) -> Expr:
        x = line.phase.builder.let(element(i))
        return x * x

    return 1 / line.phase.math.library("sqrt", _mean(line, square) + line.phase.writer.anchor.attrs.epsilon)


def write_softmax(writer: Writer) -> None:
    def greatest(line: Line, kept: _Kept) -> Expr:
        """It may miss a NaN, which reaches the sum anyway."""
        let = line.phase.builder.let
        return line.fold("max", lambda i: kept.put(i, line.read(i)), lambda x, y: let(let(x).at_least(let(y))))

    def scale(line: Line, kept: _Kept, top: Expr) -> Expr:
        return 1 / line.fold("sum", lambda i: kept.put(i, line.phase.math.exp_of_negative(kept.get(i) - top)))

    _normalise(writer, writer.anchor.attrs.axis, 24, greatest, scale, _scaled)


def write_layer_norm(writer: Writer) -> None:
    def mean(line: Line, kept: _Kept) -> Expr:
        return _mean(line, lambda i: kept.put(i, line.read(i)))

    def scale(line: Line, kept: _Kept, mean: Expr) -> Expr:
        return _inverse_root(line, lambda i: kept.get(i) - mean)

    def result(line: Line, x: Expr, mean: Expr, scale: Expr) -> Expr:
        return _scaled(line, x - mean, scale)

    _normalise(writer, writer.anchor.output.ndim - 1, 12, mean, scale, result)


def write_rms_norm(writer: Writer) -> None:
    def scale(line: Line, kept: _Kept) -> Expr:
        return _inverse_root(line, lambda i: kept.put(i, line.read(i)))

    _normalise(writer, writer.anchor.output.ndim - 1, 8, scale, _scaled)
