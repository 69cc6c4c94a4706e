"""Schedules for windows that keep channels apart: pooling and depthwise convolution. Vectors run along the channels."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, LongDot, WordDot
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.cpu.schedules.products import zero_point
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import Index, IndexLike, Position, flatten, lane, unflatten
from rabbet.graph import NDArray, Node, dims, dtypes
from rabbet.graph.dims import ceil_divide, estimate, is_open, maximum, minimum
from rabbet.graph.primitives.reductions import identity

# Wider windows, and more padding, would unroll into too much code.
_WIDEST_WINDOW = 32
_MOST_PADDING = 32


def write_pool(writer: Writer) -> None:
    node = writer.anchor
    (x,), reducer, window = node.inputs, node.attrs.reducer, node.attrs.window
    dtype = held_as(x.dtype)
    kept = "uint8" if dtype == "bool" else dtype

    def body(phase: Phase, position: Position) -> None:
        nothing = literal(identity(reducer, x.dtype), dtype)
        total = phase.builder.cell(kept, lanes_of(position), nothing.astype(kept))
        with phase.builder.loops(window) as tap:
            geometry = zip(position, node.attrs.strides, tap, node.attrs.dilation, strict=True)
            source = tuple(index * stride + offset * gap for index, stride, offset, gap in geometry)
            element = phase.elements.read_padded(x, source, node.attrs.padding, lambda: nothing)
            total.set(phase.math.combine(reducer, total.get(), element.astype(kept)))
        phase.elements.write(position, total.get().astype(dtype))

    sweep(writer, node.output.shape, body, effort=prod(window))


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
    node = writer.anchor
    _, w, *zeros = node.inputs
    *outer, width, channels = node.output.shape
    dtype = held_as(node.output.dtype)
    lanes = min(channels, writer.lanes(dtype))
    # A product of bytes fits the instruction for pairs of words, if the weights' second words are zero.
    in_words = bool(zeros) and writer.machine.is_x86 and lanes in (4, 8, 16)
    # NEON multiplies 16 bits twice as fast as 32, and widens eight bytes to them at once.
    is_long = bool(zeros) and not writer.machine.is_x86 and channels >= 8
    lanes, factor = (8, "int16") if is_long else (lanes, dtype)

    def centred(w: NDArray, *zero: NDArray) -> NDArray:
        w = np.asarray(w, factor) - np.asarray(zero[0] if zero else 0, factor)
        return np.asarray(w & 0xFFFF) if in_words else w

    dot = WordDot("int16", "int16", dtype) if in_words else (LongDot if is_long else Dot)(factor, factor, dtype)
    weights = writer.packed(f"depthwise {dot}", factor, centred, w, *zeros[1:]) if w.is_constant else None
    typical = max(estimate(width), 32) if is_open(width) else width
    widest = min(typical, writer.machine.registers // 4)
    sizes = sorted(range(max(1, widest // 2), widest + 1), key=lambda size: -(-typical // size) * (size + 2))
    kernel = _Depthwise(node, weights, dot, writer.knob("pixels", sizes), lanes)
    parts = 1 if estimate(prod(outer)) >= 4 * writer.threads else ceil_divide(width, 16 * kernel.pixels)
    work = node.output.size // kernel.lanes * (prod(w.shape[:-1]) + 4)
    with writer.phase(prod(outer) * parts, work) as phase:
        row, part = divmod(phase.item, parts)
        is_regular = not is_open(width, node.inputs[0].shape[-2], *node.attrs.padding[-1])
        for first, count in (kernel.tiles if is_regular else kernel.open_tiles)(phase, part, parts):
            with phase.builder.loop(-(-channels // kernel.lanes)) as vector:
                channel = phase.block_start(vector, kernel.lanes, channels) + lane(kernel.lanes)
                kernel.write_tile(phase, unflatten(row, outer), first, count, channel)


@dataclass(frozen=True)
class _Depthwise:
    node: Node
    weights: Memory | None
    dot: Dot
    pixels: int
    lanes: int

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

    def write_tile(self, phase: Phase, row: Position, first: Index, count: IndexLike, channel: Index) -> None:
        b, attrs, (x, w, *_) = phase.builder, self.node.attrs, self.node.inputs
        sums = [b.cell(self.dot.total, self.lanes, 0) for _ in range(self.pixels)]
        with b.loops(w.shape[:-3]) as taps:
            geometry = zip(row[1:], attrs.strides, taps, attrs.dilation, attrs.padding, strict=False)
            source = [index * stride + tap * gap - low for index, stride, tap, gap, (low, _) in geometry]
            with b.when(both(*(b.inside(index, extent) for index, extent in zip(source, x.shape[1:], strict=False)))):
                for tap in range(w.shape[-3]):
                    weight = self._weight(phase, (*taps, Index(tap), Index(0), channel)).spread(self.lanes)
                    for pixel, total in enumerate(sums):
                        inside = b.inside(column := self.column(first + pixel, tap), x.shape[-2])
                        if inside is False:
                            continue
                        with nullcontext() if inside is True else b.when(inside):
                            element = self._element(phase, (row[0], *source, column, channel)).spread(self.lanes)
                            total.set(self.dot.step(phase, total.get(), element, weight.view(self.dot.right)))
        stack = b.allocate(self.dot.total, self.pixels * self.lanes)
        for pixel, total in enumerate(sums):
            b.store(stack, pixel * self.lanes + lane(self.lanes), total.get())
        with b.loop(count) as number:
            result = b.load(stack, number * self.lanes + lane(self.lanes))
            phase.elements.write((*row, first + number, channel), result)

    def _weight(self, phase: Phase, position: Position) -> Expr:
        w = self.node.inputs[1]
        return (
            phase.load(self.weights, flatten(position, w.shape)) if self.weights else phase.elements.read(w, position)
        )

    def _element(self, phase: Phase, position: Position) -> Expr:
        element = phase.elements.read(self.node.inputs[0], position)
        if element.is_float:
            return element
        dtype = "int16" if isinstance(self.dot, LongDot) else "int32"
        return element.astype(dtype) - zero_point(phase).astype(dtype)
