"""The schedule for depthwise convolutions. Vectors run along the channels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import Cell, both
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, LongDot, WordDot
from rabbet.backends.tvm.cpu.schedules.products import zero_point
from rabbet.backends.tvm.expr import Expr, literal, select, shuffle
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, flatten, lane, unflatten
from rabbet.graph import NDArray, Node, dims, dtypes
from rabbet.graph.dims import ceil_divide, estimate, is_open, maximum, minimum

# Wider windows, and more padding, would unroll into too much code.
_WIDEST_WINDOW = 32
_MOST_PADDING = 32
_MOST_PIXELS = 8


def is_depthwise(node: Node) -> bool:
    """Whether `write_depthwise` takes this convolution."""
    x, w, *zeros = node.inputs
    return (
        not is_open(*w.shape)
        and w.shape[-2] == 1
        and w.shape[-1] == node.attrs.groups > 1
        and w.shape[-3] <= _WIDEST_WINDOW
        and all(is_open(n) or n <= _MOST_PADDING for n in node.attrs.padding[-1])
        and (x.dtype.itemsize == w.dtype.itemsize == 1 if zeros else dtypes.is_float(x.dtype))
    )


def write_depthwise(writer: Writer) -> None:
    """An item is a row of the result, or a part of a long one.

    A row is done in tiles of neighbouring pixels, which share their loads. The tiles that touch the padding are written
    out one by one, with the taps that fall outside left out, so that no padded copy is made and no load is guarded.
    """
    node, kernel = writer.anchor, Depthwise(writer)
    *outer, width, channels = node.output.shape
    parts = 1 if estimate(prod(outer)) >= 4 * writer.threads else ceil_divide(width, 16 * kernel.pixels)
    # All channels of a tile are done before the next tile, or only so many that their weights stay near.
    vectors = -(-channels // kernel.lanes)
    together = writer.knob("channel_vectors", [vectors, *(n for n in (2, 4, 1) if n < vectors and vectors % n == 0)])
    with writer.phase(prod(outer) * parts, kernel.work) as phase:
        row, part = divmod(phase.item, parts)
        is_regular = not is_open(width, node.inputs[0].shape[-2], *node.attrs.padding[-1])
        read = partial(phase.elements.read, node.inputs[0])
        with phase.builder.loop(vectors // together) as group:
            for first, count in (kernel.tiles if is_regular else kernel.open_tiles)(phase, part, parts):
                with phase.builder.loop(together) as vector:
                    channel = phase.block_start(group * together + vector, kernel.lanes, channels) + lane(kernel.lanes)
                    kernel.write_tile(phase, unflatten(row, outer), first, count, channel, read)


def _centred(dtype: str, in_words: bool, w: NDArray, *zero: NDArray) -> NDArray:
    """The weights less their zero point, as `[lines, taps, channels]`. In words, two lines share each element."""
    w = (np.asarray(w, dtype) - np.asarray(zero[0] if zero else 0, dtype)).reshape(-1, w.shape[-3], w.shape[-1])
    if not in_words:
        return np.asarray(w)
    w = np.pad(w, ((0, len(w) % 2), (0, 0), (0, 0)))
    return np.asarray(w[::2] & 0xFFFF | w[1::2] << 16)


class Depthwise:
    """The tiles of the writer's anchor. A *line* is a row of the window, along its last axis.

    Bytes are multiplied as pairs of words where the processor can, so that one instruction takes a tap of two lines.
    """

    def __init__(self, writer: Writer, lanes: int = 0) -> None:
        self.node = node = writer.anchor
        (_, w, *zeros), (width, channels), dtype = node.inputs, node.output.shape[-2:], held_as(node.output.dtype)
        # NEON multiplies 16 bits twice as fast as 32, and widens eight bytes to them at once.
        is_long = bool(zeros) and not writer.machine.is_x86 and channels >= 8 and not lanes
        self.lanes = 8 if is_long else lanes or min(channels, writer.lanes(dtype))
        self._factor = factor = "int16" if is_long else dtype
        in_words = bool(zeros) and writer.machine.is_x86 and self.lanes in (4, 8, 16)
        self._dot = (
            WordDot("int16", "int16", dtype) if in_words else (LongDot if is_long else Dot)(factor, factor, dtype)
        )
        self._weights: Memory | None = None
        if w.is_constant:
            layout = f"depthwise by lines {self._dot}"
            self._weights = writer.packed(layout, factor, partial(_centred, factor, in_words), w, *zeros[1:])
        typical = max(estimate(width), 32) if is_open(width) else width
        # A line's weights stay in registers, beside the sums and what is being multiplied.
        spare = writer.machine.registers - w.shape[-3] - (4 if zeros else 1)
        widest = min(typical, _MOST_PIXELS, max(spare, writer.machine.registers // 4))
        sizes = sorted(range(max(1, widest // 2), widest + 1), key=lambda size: -(-typical // size) * (size + 2))
        self.pixels = writer.knob("pixels", sizes)
        self.work = node.output.size // self.lanes * (prod(w.shape[:-1]) + 4)

    def column(self, pixel: Index, tap: int) -> Index:
        attrs = self.node.attrs
        return pixel * int(attrs.strides[-1]) + dims.as_size(tap * attrs.dilation[-1] - attrs.padding[-1][0])

    def tiles(self, phase: Phase, part: Index, parts: int) -> Iterator[tuple[Index, IndexLike]]:
        """Each tile's first pixel and length. Those at the edges are constants, and those between are a loop."""
        x, w = self.node.inputs[:2]
        b, width = phase.builder, self.node.output.shape[-2]
        starts = [min(start, width - self.pixels) for start in range(0, width, self.pixels)]
        inner = [
            start
            for start in starts
            if start % self.pixels == 0
            and self.column(Index(start), 0).low >= 0
            and self.column(Index(start + self.pixels - 1), w.shape[-3] - 1).high < x.shape[-2]
        ]

        def edges(chosen: list[int]) -> Iterator[tuple[Index, int]]:
            with b.when(b.less(part, 1)):
                yield from ((Index(start), self.pixels) for start in chosen)

        yield from edges(starts[: starts.index(inner[0])] if inner else starts)
        if inner:
            each = -(-len(inner) // parts)
            with b.loop(part * each, b.clamp(part * each + each, 0, len(inner))) as number:
                yield inner[0] + number * self.pixels, self.pixels
            yield from edges(starts[starts.index(inner[-1]) + 1 :])

    def open_tiles(self, phase: Phase, part: Index, parts: int) -> Iterator[tuple[Index, IndexLike]]:
        """For a width that is open, one loop. Its tiles are bounded, or else their loads are guarded."""
        (x, w, *_), b, width = self.node.inputs, phase.builder, self.node.output.shape[-2]
        stride, count = self.node.attrs.strides[-1], ceil_divide(width, self.pixels)
        lowest = -(self.column(Index(0), 0).offset // stride)
        highest = (x.shape[-2] - 1 - self.column(Index(self.pixels - 1), w.shape[-3] - 1).offset) // stride
        with phase.part(part, ceil_divide(count, parts), count) as (_, number):
            first = b.clamp(number * self.pixels, 0, maximum(width - self.pixels, 0))
            is_inner = b.let(b.render(first) >= b.size(lowest)) & (b.render(first) <= b.size(highest))
            with b.when(is_inner):
                yield b.variable(b.render(first), lowest, highest), self.pixels
            with b.when(is_inner.negated()):
                yield first, minimum(width, self.pixels)

    def write_tile(
        self,
        phase: Phase,
        row: Position,
        first: Index,
        count: IndexLike,
        channel: Index,
        read: Callable[[Position], Expr],
    ) -> None:
        """`read` gives the elements of the input."""
        b, (x, w, *_), total = phase.builder, self.node.inputs, self._dot.total
        sums, lines = [b.cell(total, self.lanes, 0) for _ in range(self.pixels)], prod(w.shape[:-3])
        pairs, singles = divmod(lines, 2) if self._dot.depth == 2 else (0, lines)

        def element(source: Sequence[Index], column: Index) -> Expr:
            return read((row[0], *source, column, channel)).spread(self.lanes)

        def one(source: Sequence[Index], column: Index) -> Expr:
            value = element(source, column)
            return value if value.is_float else value.astype(self._factor) - zero_point(phase).astype(self._factor)

        def two(sources: Sequence[Sequence[Index]], column: Index) -> Expr:
            order = [n + half * self.lanes for n in range(self.lanes) for half in (0, 1)]
            mixed = shuffle([element(source, column) for source in sources], order)
            return (mixed.astype("int16") - zero_point(phase).astype("int16")).view(total)

        def add_pair(pair: Index) -> None:
            # A line that falls outside is read from the edge instead, and weighs nothing.
            sources, inside = zip(*(self._source(phase, row, pair * 2 + half) for half in (0, 1)), strict=True)
            sources = tuple([b.clamp(i, 0, n - 1) for i, n in zip(y, x.shape[1:], strict=False)] for y in sources)
            low, high = (_if(kept, mask) for kept, mask in zip(inside, (0xFFFF, -0x10000), strict=True))
            weights = [b.let(weight & (low | high)) for weight in self._line(phase, pair, channel)]
            with b.when(both(*(b.less(0, n) for n in x.shape[1:-2]))):
                self._add_line(phase, sums, first, weights, partial(two, sources))

        def add_single(single: Index) -> None:
            source, is_inside = self._source(phase, row, single + 2 * pairs)
            with b.when(is_inside):
                self._add_line(phase, sums, first, self._line(phase, single + pairs, channel), partial(one, source))

        for number, add in ((pairs, add_pair), (singles, add_single)):
            if number:
                with b.loop(number) as turn:
                    add(turn)
        stack = b.allocate(total, self.pixels * self.lanes)
        for pixel, cell in enumerate(sums):
            b.store(stack, pixel * self.lanes + lane(self.lanes), cell.get())
        with b.loop(count) as place:
            result = b.load(stack, place * self.lanes + lane(self.lanes))
            phase.elements.write((*row, first + place, channel), result)

    def _source(self, phase: Phase, row: Position, line: Index) -> tuple[list[Index], Expr | bool]:
        """The row of the input that a line of the window meets, and whether there is one."""
        attrs, (x, w, *_) = self.node.attrs, self.node.inputs
        geometry = zip(
            row[1:], attrs.strides, unflatten(line, w.shape[:-3]), attrs.dilation, attrs.padding, strict=False
        )
        source = [index * stride + tap * gap - low for index, stride, tap, gap, (low, _) in geometry]
        return source, both(*(phase.builder.inside(i, n) for i, n in zip(source, x.shape[1:], strict=False)))

    def _line(self, phase: Phase, line: Index, channel: Index) -> list[Expr]:
        w = self.node.inputs[1]
        places = [(*unflatten(line, w.shape[:-3]), Index(tap), ZERO, channel) for tap in range(w.shape[-3])]
        if self._weights:
            return [phase.load(self._weights, flatten(place, w.shape)).spread(self.lanes) for place in places]
        return [phase.elements.read(w, place).spread(self.lanes) for place in places]

    def _add_line(
        self,
        phase: Phase,
        sums: Sequence[Cell],
        first: Index,
        weights: Sequence[Expr],
        element: Callable[[Index], Expr],
    ) -> None:
        """Each element is loaded once, and goes to all the sums whose windows hold it."""
        b, uses = phase.builder, defaultdict[Index, list[tuple[Cell, Expr]]](list)
        for pixel, total in enumerate(sums):
            for tap, weight in enumerate(weights):
                uses[self.column(first + pixel, tap)].append((total, weight))
        for column in sorted(uses, key=lambda column: estimate(column.offset)):
            if (inside := b.inside(column, self.node.inputs[0].shape[-2])) is not False:
                with nullcontext() if inside is True else b.when(inside):
                    value = b.let(element(column))
                    for total, weight in uses[column]:
                        total.set(self._dot.step(phase, total.get(), value, weight.view(self._dot.right)))


def _if(condition: Expr | bool, number: int) -> Expr:
    """The number, or else 0."""
    if isinstance(condition, bool):
        return literal(number * condition, "int32")
    return select(condition, literal(number, "int32"), 0)
