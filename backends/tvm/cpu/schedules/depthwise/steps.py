"""How a tile of a depthwise convolution gets its terms. A *line* is a row of the window, along its last axis.

A step multiplies each tap of one line, or of as many lines or input channels as one instruction adds up in a lane.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from operator import or_

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import Cell, both
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import ByteDot, Dot, LongDot, WordDot, choose_dot
from rabbet.backends.tvm.cpu.schedules.products import integer_bias, needs_row_sums, zero_point
from rabbet.backends.tvm.cpu.schedules.tiles import Columns
from rabbet.backends.tvm.expr import Expr, literal, select, shuffle
from rabbet.backends.tvm.index import ZERO, Index, Position, flatten, lane, unflatten
from rabbet.graph import NDArray, Node, dims


def column_of(node: Node, pixel: Index, tap: int) -> Index:
    """Where a tap of a pixel's window lies along the input's last spatial axis."""
    attrs = node.attrs
    return pixel * int(attrs.strides[-1]) + dims.as_size(tap * attrs.dilation[-1] - attrs.padding[-1][0])


@dataclass(frozen=True)
class Pixels:
    """A tile: neighbours in a row of the result, in one vector of channels."""

    phase: Phase
    row: Position
    first: Index
    count: int
    channel: Index
    read: Callable[[Position], Expr]
    """Gives the elements of the input."""


class Steps:
    """One line and one input channel at a time. What falls in the padding is left out."""

    def __init__(self, writer: Writer, dot: Dot, lanes: int) -> None:
        self.node, self.dot, self.lanes = writer.anchor, dot, lanes
        self.x, w, *zeros = self.node.inputs
        self.lines, (self.taps, self.inputs, channels) = prod(w.shape[:-3]), w.shape[-3:]
        self.outputs, self._columns = channels // self.node.attrs.groups, Columns(channels, lanes, 1, lanes)
        self._count = -(-self.lines * self.inputs // dot.depth)
        self._weights: Memory | None = None
        if w.is_constant:
            pack, dtype = partial(_packed, dot, self._columns), dot.total if dot.depth > 1 else dot.right
            self._weights = writer.packed(f"depthwise {dot} {self._columns}", dtype, pack, w, *zeros[1:])

    @staticmethod
    def of(writer: Writer, lanes: int = 0) -> "Steps":
        """Of the kind that suits the processor."""
        node, machine = writer.anchor, writer.machine
        channels, dtype, are_bytes = node.output.shape[-1], held_as(node.output.dtype), len(node.inputs) > 2
        # NEON multiplies 16 bits twice as fast as 32, and widens eight bytes to them at once.
        if are_bytes and not machine.is_x86 and channels >= 8 and not lanes:
            return Steps(writer, LongDot("int16", "int16", dtype), 8)
        lanes = lanes or min(channels, writer.lanes(dtype))
        if not (are_bytes and machine.is_x86 and lanes in (4, 8, 16)):
            return Steps(writer, Dot(dtype, dtype, dtype), lanes)
        if (dot := byte_dot(writer)) and prod(node.inputs[1].shape[:-3]) * node.inputs[1].shape[-2] > 2:
            return _Bytes(writer, dot, lanes)
        return _Words(writer, WordDot("int16", "int16", dtype), lanes)

    def sums(self, pixels: Pixels) -> list[Cell]:
        b = pixels.phase.builder
        sums = self._started(pixels)
        with b.loop(self.lines) as line:
            self._add_line(pixels, sums, line, line)
        return sums

    def _started(self, pixels: Pixels, *starts: Expr) -> list[Cell]:
        """An integer bias is in the sums from the start."""
        phase = pixels.phase
        start = phase.builder.let(
            reduce(phase.math.add, [*starts, *integer_bias(phase, pixels.channel)] or [literal(0, self.dot.total)])
        )
        return [phase.builder.cell(self.dot.total, self.lanes, start) for _ in range(pixels.count)]

    def _add_line(self, pixels: Pixels, sums: Sequence[Cell], line: Index, step: Index) -> None:
        source, is_inside = self._source(pixels, line)

        def element(k: Index, column: Index) -> Expr:
            value, zero = self._inputs(pixels, source, column, k), zero_point(pixels.phase)
            return value if value.is_float else value.astype(self._factor) - zero.astype(self._factor)

        with pixels.phase.builder.when(is_inside):
            for k in self._channels(pixels, 1):
                self._add(pixels, sums, self._taps(pixels, step * self.inputs + k), partial(element, k))

    @property
    def _factor(self) -> str:
        return self.dot.total if self.dot.depth > 1 else self.dot.left

    def _channels(self, pixels: Pixels, together: int) -> Iterator[Index]:
        """A group's input channels, so many at a time. A vector of several groups has a shuffle for each."""
        if self.outputs < self.lanes:
            yield from map(Index, range(self.inputs // together))
            return
        with pixels.phase.builder.loop(self.inputs // together) as k:
            yield k

    def _inputs(self, pixels: Pixels, source: Sequence[Index], column: Index, k: Index, together: int = 1) -> Expr:
        """For each lane, one input channel of its group, or several as one element."""

        def read(channel: Index) -> Expr:
            return pixels.read((pixels.row[0], *source, column, channel))

        if self.inputs == self.outputs == 1:
            return read(pixels.channel).spread(self.lanes)
        first = (pixels.channel - lane(self.lanes)) // self.outputs * self.inputs
        start, count = (k * together, together) if self.outputs == self.lanes else (ZERO, self._span)
        found = read(first + start + lane(count)).spread(count)
        found = found.view(self.dot.total) if together > 1 else found
        if self.outputs == self.lanes:
            return found.spread(self.lanes)
        picked = [n // self.outputs * self.inputs // together + k.offset for n in range(self.lanes)]
        return shuffle([found] * -(-self.lanes // found.lanes), picked)

    @property
    def _span(self) -> int:
        return int(self.lanes // self.outputs * self.inputs)

    def _source(self, pixels: Pixels, line: Index) -> tuple[list[Index], Expr | bool]:
        """The row of the input that a line of the window meets, and whether there is one."""
        attrs, taps = self.node.attrs, unflatten(line, self.node.inputs[1].shape[:-3])
        geometry = zip(pixels.row[1:], attrs.strides, taps, attrs.dilation, attrs.padding, strict=False)
        source = [index * stride + tap * gap - low for index, stride, tap, gap, (low, _) in geometry]
        return source, both(*map(pixels.phase.builder.inside, source, self.x.shape[1:]))

    def _nearest(self, pixels: Pixels, line: Index) -> tuple[list[Index], Expr | bool]:
        """As `_source`, but a line that falls outside is read from the edge."""
        source, is_inside = self._source(pixels, line)
        return [
            pixels.phase.builder.clamp(i, 0, n - 1) for i, n in zip(source, self.x.shape[1:], strict=False)
        ], is_inside

    def _has_rows(self, pixels: Pixels) -> Expr | bool:
        return both(*(pixels.phase.builder.less(0, n) for n in self.x.shape[1:-2]))

    def _taps(self, pixels: Pixels, step: Index) -> list[Expr]:
        """A step's weights."""
        phase, w, lanes = pixels.phase, self.node.inputs[1], self.lanes
        if self._weights is None:
            places = ((*unflatten(step, w.shape[:-3]), Index(tap), ZERO, pixels.channel) for tap in range(self.taps))
            return [phase.elements.read(w, place).spread(lanes) for place in places]
        # The last vector may have been moved back.
        vector, shape = (pixels.channel - lane(lanes) + (lanes - 1)) // lanes, (0, self._count, self.taps, lanes)
        return [phase.load(self._weights, flatten((vector, step, n, lane(lanes)), shape)) for n in range(self.taps)]

    def _add(
        self,
        pixels: Pixels,
        sums: Sequence[Cell],
        weights: Sequence[Expr],
        element: Callable[[Index], Expr],
        padding: Expr | None = None,
        has_rows: Expr | bool = True,
    ) -> None:
        """Each element is loaded once, and goes to all the sums whose windows hold it."""
        b, uses = pixels.phase.builder, defaultdict[Index, list[tuple[Cell, Expr]]](list)
        for pixel, total in enumerate(sums):
            for tap, weight in enumerate(weights):
                uses[column_of(self.node, pixels.first + pixel, tap)].append((total, weight))

        def add(column: Index, value: Expr | None) -> None:
            value = b.let(value or element(column))
            for total, weight in uses[column]:
                total.set(self.dot.step(pixels.phase, total.get(), value, weight.view(self.dot.right)))

        for column in sorted(uses, key=lambda column: dims.estimate(column.offset)):
            inside = both(b.inside(column, self.x.shape[-2]), has_rows)
            b.branch(inside, partial(add, column, None), partial(add, column, padding) if padding else lambda: None)


class _Words(Steps):
    """Bytes as 16-bit integers, two lines at a time. A line that falls outside weighs nothing."""

    def sums(self, pixels: Pixels) -> list[Cell]:
        b, (pairs, singles) = pixels.phase.builder, divmod(self.lines, 2)
        sums = self._started(pixels)
        if pairs:
            with b.when(self._has_rows(pixels)), b.loop(pairs) as pair:
                self._add_pair(pixels, sums, pair)
        if singles:
            self._add_line(pixels, sums, Index(2 * pairs), Index(pairs))
        return sums

    def _add_pair(self, pixels: Pixels, sums: Sequence[Cell], pair: Index) -> None:
        sources, inside = zip(*(self._nearest(pixels, pair * 2 + half) for half in (0, 1)), strict=True)
        kept = _if(inside[0], 0xFFFF) | _if(inside[1], -0x10000)

        def element(column: Index) -> Expr:
            mixed = _interleaved([self._inputs(pixels, source, column, ZERO) for source in sources])
            return (mixed.astype("int16") - zero_point(pixels.phase).astype("int16")).view(self.dot.total)

        self._add(pixels, sums, [pixels.phase.builder.let(x & kept) for x in self._taps(pixels, pair)], element)


class _Bytes(Steps):
    """Raw bytes, four lines or four input channels at a time. The zero point stands in for the padding.

    The sums start from what it adds to them, negated.
    """

    dot: ByteDot

    def __init__(self, writer: Writer, dot: ByteDot, lanes: int) -> None:
        super().__init__(writer, dot, lanes)
        _, w, _, zero = self.node.inputs
        self._totals = writer.packed("negated sums of taps", "int32", _negated_sums, w, zero)

    def sums(self, pixels: Pixels) -> list[Cell]:
        phase, b = pixels.phase, pixels.phase.builder
        zero = b.let(zero_point(phase).astype("int32"))
        start = b.let(phase.math.multiply(zero + self.dot.left_shift, phase.load(self._totals, pixels.channel)))
        sums = self._started(pixels, start)
        padding = b.let(phase.math.multiply(zero & 0xFF, zero.like(0x01010101)).spread(self.lanes))
        whole, rest = divmod(self.lines, 4)
        if self.inputs > 1:
            with b.loop(self.lines) as line:
                source, is_inside = self._source(pixels, line)
                add = partial(self._add_channels, pixels, sums, line, source, self.dot.flipped(phase, padding))
                b.branch(is_inside, partial(add, has_rows=True), partial(add, has_rows=False))
            return sums
        if whole:
            with b.loop(whole) as step:
                self._add_lines(pixels, sums, step, 4, padding)
        if rest:
            self._add_lines(pixels, sums, Index(whole), rest, padding)
        return sums

    def _add_channels(
        self, pixels: Pixels, sums: Sequence[Cell], line: Index, source: Sequence[Index], padding: Expr, has_rows: bool
    ) -> None:
        def element(k: Index, column: Index) -> Expr:
            return self.dot.flipped(pixels.phase, self._inputs(pixels, source, column, k, 4))

        for k in self._channels(pixels, 4):
            weights = self._taps(pixels, line * (self.inputs // 4) + k)
            self._add(pixels, sums, weights, partial(element, k), padding, has_rows)

    def _add_lines(self, pixels: Pixels, sums: Sequence[Cell], step: Index, count: int, padding: Expr) -> None:
        phase, b = pixels.phase, pixels.phase.builder
        sources, inside = zip(*(self._nearest(pixels, step * 4 + n) for n in range(count)), strict=True)
        kept = b.let(reduce(or_, map(_if, inside, (0xFF, 0xFF00, 0xFF0000, -0x1000000))))
        # One instruction flips the bytes that are kept, if they are signed, and replaces the others.
        others = b.let(self.dot.flipped(phase, kept.negated() & padding))

        def element(column: Index) -> Expr:
            parts = [self._inputs(pixels, source, column, ZERO) for source in sources]
            return _interleaved([*parts, *parts[-1:] * (4 - count)]).view("int32") & kept ^ others

        weights = self._taps(pixels, step)
        self._add(pixels, sums, weights, element, self.dot.flipped(phase, padding), self._has_rows(pixels))


def byte_dot(writer: Writer) -> ByteDot | None:
    """VNNI's, if the anchor's weights are signed bytes about zero."""
    dot = choose_dot(writer.anchor, writer.machine)
    return dot if isinstance(dot, ByteDot) and dot.is_vnni and not needs_row_sums(writer.anchor, dot) else None


def _packed(dot: Dot, columns: Columns, w: NDArray, *zero: NDArray) -> NDArray:
    """As `[vectors, steps, taps, lanes]`. The terms of a step share an element."""
    taps, inputs, channels = w.shape[-3:]
    w = dot.pack_right(w, *zero).reshape(-1, taps, inputs, channels).swapaxes(1, 2).reshape(-1, taps, channels)
    w = columns.arrange(np.pad(w, ((0, -len(w) % dot.depth), (0, 0), (0, 0))))
    w = np.ascontiguousarray(w.reshape(-1, dot.depth, *w.shape[1:]).transpose(3, 0, 2, 4, 1))
    return w.view(dot.total) if dot.depth > 1 else w


def _negated_sums(w: NDArray, zero: NDArray) -> NDArray:
    return np.asarray((zero.astype(np.int32) - w).reshape(-1, w.shape[-1]).sum(axis=0, dtype=np.int32))


def _interleaved(parts: Sequence[Expr]) -> Expr:
    lanes = parts[0].lanes
    return shuffle(parts, [part * lanes + n for n in range(lanes) for part in range(len(parts))])


def _if(condition: Expr | bool, number: int) -> Expr:
    """The number, or else 0."""
    if isinstance(condition, bool):
        return literal(number * condition, "int32")
    return select(condition, literal(number, "int32"), 0)
