"""Tiles along one axis, for sound, for frames of video, and for any window but a square of 3 by 3.

A long window is cut into runs of a few taps. Each run, at each place along the window's other axes, has its own pixels
transformed, and counts as more channels. In a dilated convolution, a tile's results lie as far apart as its taps. In a
strided one, a run's taps lie as far apart as its results.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod

import numpy as np

from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, choose_dot
from rabbet.backends.tvm.cpu.schedules.products import Left, dense_results, stage_left
from rabbet.backends.tvm.cpu.schedules.winograd.tiling import Grid, Points, Tiling, finish_checked, raise_peak
from rabbet.backends.tvm.cpu.schedules.winograd.transforms import to_points, weight_matrix
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, flatten, lane, unflatten
from rabbet.graph import Graph, Kind, NDArray, Node, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide
from rabbet.lowering.contraction import Contraction

# A tile's results, and a run's taps.
_SHAPES = ((5, 2), (4, 3), (6, 3), (5, 4), (4, 5))
# Pixels are read several times. If one takes more nodes than this, they are all stored first.
_MOST_REPEATED = 4
_LONGEST, _MANY_CHANNELS = 256, 128


def _axes(node: Node) -> list[int]:
    """Those of a convolution's window along which tiles can lie."""
    conv, w = Contraction.at(node).conv, node.inputs[1]
    if conv is None or conv.groups > 1 or not w.is_constant:
        return []
    geometry = enumerate(zip(w.shape, conv.strides, conv.dilation, strict=False))
    return [axis for axis, (taps, stride, gap) in geometry if 1 in (stride, gap) and stride < taps <= _LONGEST]


def halves_the_work(node: Node) -> bool:
    """Whether a product in float32 takes about half the time in such tiles."""
    w = node.inputs[1]
    return (
        any(w.shape[axis] >= 5 * node.attrs.strides[axis] for axis in _axes(node))
        and min(w.shape[-2:]) >= _MANY_CHANNELS
    )


def tilings(writer: Writer) -> list[Tiling]:
    node, w = writer.anchor, writer.anchor.inputs[1]
    if w.dtype != dtypes.float32 or not _axes(node) or min(w.shape[-2:]) < writer.lanes("float32"):
        return []
    dot, ways = choose_dot(node, writer.machine), product(_axes(node), _SHAPES)
    longest = [ceil_divide(n, stride) for n, stride in zip(w.shape, node.attrs.strides, strict=False)]
    return [_Lines(node, axis, size, taps, dot) for axis, (size, taps) in ways if taps <= longest[axis]]


def _transform_weights(axis: int, stride: int, points: int, taps: int, w: NDArray) -> NDArray:
    """As `[points, the window's other axes, runs, stride, in, out]`."""
    w = np.moveaxis(w, axis, -3)
    w = np.pad(w, [(0, 0)] * (w.ndim - 3) + [(0, -w.shape[-3] % (taps * stride)), (0, 0), (0, 0)])
    runs = w.reshape(-1, taps, stride * prod(w.shape[-2:]))
    return np.asarray(weight_matrix(points, taps).astype(w.dtype) @ runs).swapaxes(0, 1)


class _Lines(Tiling):
    # Transforming back magnifies the sums' rounding errors, so those are kept small.
    piece, handicap = 32, 1.15

    def __init__(self, node: Node, axis: int, size: int, taps: int, dot: Dot) -> None:
        *window, self.channels, _ = node.inputs[1].shape
        self.node, self.axis, self.size, self.taps, self.dot = node, axis, size, taps, dot
        self.stride, self.gap = node.attrs.strides[axis], node.attrs.dilation[axis]
        self.name = f"{size} of {taps} along {axis} by {self.stride}"
        self.others = (*window[:axis], *window[axis + 1 :])
        self.runs = ceil_divide(window[axis], taps * self.stride)
        self.grid = list(node.output.shape[:-1])
        self.grid[axis + 1] = ceil_divide(self.grid[axis + 1], size * self.gap) * self.gap
        self.count, self.points = prod(self.grid), size + taps - 1
        self.inputs = prod(self.others) * self.runs * self.stride * self.channels
        self._staged: Left | None = None

    def prepare(self, writer: Writer) -> None:
        x = self.node.inputs[0]
        prologue = Graph(writer.sketch.graph.inputs, (x,)).nodes
        is_scattered = any(node.op in (p.transpose, p.gather) for node in prologue)
        if is_scattered or sum(node.op.kind is Kind.ELEMENTWISE for node in prologue) > _MOST_REPEATED:
            self._staged = stage_left(writer, self.dot, ((0, 0),) * x.ndim, self.channels, tuple(range(x.ndim)))

    def weight_transform(self) -> Callable[[NDArray], NDArray]:
        return partial(_transform_weights, self.axis, self.stride, self.points, self.taps)

    def _first(self, tile: Index) -> Position:
        """The place of a tile's first result."""
        place = unflatten(tile, self.grid)
        block, within = divmod(place[self.axis + 1], self.gap)
        return (*place[: self.axis + 1], block * (self.size * self.gap) + within, *place[self.axis + 2 :])

    def _pixel(self, phase: Phase, first: Position, others: Position, along: IndexLike, channel: Index) -> Expr:
        """What a tile's first result meets at a tap, which may lie beyond its window along the axis."""
        b, x, attrs = phase.builder, self.node.inputs[0], self.node.attrs
        tap = (*others[: self.axis], Index.of(along), *others[self.axis :])
        geometry = zip(first[1:], attrs.strides, tap, attrs.dilation, attrs.padding, strict=True)
        pixel = [i * stride + j * gap - low for i, stride, j, gap, (low, _) in geometry]
        inside = both(*(b.inside(index, extent) for index, extent in zip(pixel, x.shape[1:], strict=False)))

        def read() -> Expr:
            position = (first[0], *pixel, channel)
            if self._staged is None:
                return phase.elements.read(x, position)
            return phase.load(self._staged.memory, self._staged.offset(position))

        return b.choose(inside, read, lambda: literal(0, "float32"), lanes_of([channel]))

    def prefetch(self, phase: Phase, first: Index, tiles: int, part: Index, parts: int) -> None:
        """Along the innermost axis, a run of tiles has about one stretch of each tensor."""
        b, writer, x, y = phase.builder, phase.writer, self.node.inputs[0], self.node.output
        if any(possibly(n > 1) for n in y.shape[self.axis + 2 : -1]) or set(self.node.attrs.strides) != {1}:
            return
        sources = Graph(writer.sketch.graph.inputs, (x,)).operands
        read = [writer.stored(v) for v in writer.sketch.graph.inputs if v in sources and v.shape == x.shape]
        streams = dict.fromkeys([self._staged.memory] if self._staged else read, x.shape)
        place = self._first(b.clamp(first, 0, self.count - 1))
        for memory, shape in (dict.fromkeys(dense_results(writer), y.shape) | streams).items():
            share = ceil_divide(tiles * self.size * shape[-1], parts * memory.line)
            phase.prefetch_run(memory, b.render(flatten((*place, ZERO), shape) + part * (share * memory.line)), share)

    def transform_input(self, phase: Phase, spread: Points, tile: Index, row: Index) -> None:
        b, first = phase.builder, self._first(tile)
        pixels = Grid(phase, "float32", 1, (self.size + self.runs * self.taps - 1) * self.stride)
        lanes, length = pixels.lanes, (self.size - 1) * self.stride + self.node.inputs[1].shape[self.axis]
        # Only the last run's spare taps meet these.
        for spare in range(length, pixels.columns):
            pixels.put(ZERO, Index(spare), literal(0, "float32"))
        with b.loops(self.others) as others, b.loop(ceil_divide(self.channels, lanes)) as vector:
            channel = phase.block_start(vector, lanes, self.channels) + lane(lanes)
            with b.loop(length) as along:
                pixels.put(ZERO, along, self._pixel(phase, first, others, along, channel))
            with b.loops((self.runs, self.stride)) as (run, offset):
                start = flatten((*others, run, offset), (*self.others, self.runs, self.stride)) * self.channels
                places = ((run * self.taps + i) * self.stride + offset for i in range(self.points))
                values = to_points(phase, [pixels.get(ZERO, place) for place in places])
                for point, value in enumerate(values):
                    phase.store(spread.memory, spread.slot(Index(point), row, start + channel), value)

    def transform_output(self, phase: Phase, products: Points, tile: Index, row: Index) -> None:
        b, first, axis, shape = phase.builder, self._first(tile), self.axis + 1, self.node.output.shape
        half, results = Grid(phase, "float32", 1, self.points), Grid(phase, "float32", 1, self.size)
        left = b.clamp(Index.of(shape[axis]) - first[axis], 0, self.size * self.gap)
        used = (left + self.gap - 1) // self.gap
        with b.loop(ceil_divide(shape[-1], half.lanes)) as vector:
            channel = phase.block_start(vector, half.lanes, shape[-1]) + lane(half.lanes)
            values = [phase.load(products.memory, products.slot(Index(i), row, channel)) for i in range(self.points)]
            for point, value in enumerate(values):
                half.put(ZERO, Index(point), value)
            raise_peak(phase, peak := b.cell("float32", half.lanes, 0), values)
            finish_checked(phase, half, results, peak, lambda _: self._directly(phase, first, channel), used)
            with b.loop(used) as number:
                along = b.variable(b.render(first[axis] + number * self.gap), 0, shape[axis] - 1)
                phase.elements.write((*first[:axis], along, *first[axis + 1 :], channel), results.get(ZERO, number))

    def _directly(self, phase: Phase, first: Position, channel: Index) -> list[Expr]:
        b, w = phase.builder, self.node.inputs[1]
        totals = [b.cell("float32", lanes_of([channel]), 0) for _ in range(self.size)]
        with b.loops(w.shape[:-1]) as (*tap, k):
            weight, others = phase.elements.read(w, (*tap, k, channel)), (*tap[: self.axis], *tap[self.axis + 1 :])
            for number, total in enumerate(totals):
                total.set(
                    multiply_add(
                        self._pixel(phase, first, others, tap[self.axis] + number * self.stride, k), weight, total.get()
                    )
                )
        return [total.get() for total in totals]
