"""Winograd's algorithm for 3x3 convolutions: `m` by `m` results take `(m + 2) ** 2` products, not `9 * m * m`.

Three steps: each tile of the input is transformed; each of the tile's points is one matrix product over the channels;
and the products are transformed back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.backends.tvm.builder import Builder, Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane, multiply_add, sum_of_lanes
from rabbet.backends.tvm.cpu.codegen.writer import Block, Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, WordDot, choose_dot
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm, Operands, Problem, Rows
from rabbet.backends.tvm.cpu.schedules.products import zero_point
from rabbet.backends.tvm.cpu.schedules.sparse import SPARSE_COST
from rabbet.backends.tvm.cpu.schedules.winograd_transforms import POINTS, from_points, to_points, transform_weights
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import NDArray, Node, dtypes
from rabbet.graph.dims import ceil_divide, estimate, maximum, minimum
from rabbet.lowering.contraction import Contraction

# In the time of one vector multiply-add, main memory delivers about this many weights.
_WEIGHTS_A_STEP = 1.0
# A block's points fit the second-level cache, and the weights that it meets the third.
_BLOCK_BYTES, _SMALL_WEIGHT_BYTES, _MOST_BLOCKED_WEIGHT_BYTES = 256 << 10, 1 << 20, 4 << 20
# Against a tile's largest result: what may be only rounding errors, and what has lost a third of its digits. Of 128
# ordinary results, about one is faint. The products before the transform count too, as they may cancel.
_NOISE, _FAINT, _MOST_FAINT, _PRODUCTS_WEIGHT = 2.0**-16, 2.0**-8, 7, 2.0**-3
# With more channels, four times a sum of products of bytes might not fit in int32.
_MOST_INTEGER_INPUTS = 2**31 // (4 * 9 * 255**2)


def has_its_window(node: Node) -> bool:
    """Whether a product is a convolution of 3 by 3 neighbours, without strides."""
    conv = Contraction.at(node).conv
    return conv is not None and conv.strides == conv.dilation == (1, 1) and node.inputs[1].shape[:2] == (3, 3)


def tile_sizes(writer: Writer) -> list[int]:
    """The tile sizes worth trying for a convolution, best first. 1 stands for the direct schedule."""
    node = writer.anchor
    (x, w, *_), attrs, dot = node.inputs, node.attrs, choose_dot(node, writer.machine)
    lanes = writer.lanes(dot.total)
    if not (has_its_window(node) and w.is_constant and w.shape[2] >= writer.lanes(dot.left) and w.shape[3] >= lanes):
        return [1]
    # A vector of results lies within one group.
    if attrs.groups > 1 and w.shape[3] // attrs.groups % lanes:
        return [1]
    if w.dtype == dtypes.float32:
        sizes = list(POINTS)
    elif isinstance(dot, WordDot) and x.dtype.itemsize == 1 and w.shape[2] <= _MOST_INTEGER_INPUTS:
        sizes = [2]
    else:
        return [1]
    batch, height, width, outputs = map(estimate, node.output.shape)
    inputs = int(w.shape[2])

    def steps(size: int) -> float:
        points, tiles = (size + 2) ** 2, batch * -(-height // size) * -(-width // size)
        transforms = (
            tiles * points * (inputs * attrs.groups / writer.lanes(dot.left) + outputs / lanes) * 12 if size > 1 else 0
        )
        share = SPARSE_COST if size == 1 and writer.sketch.is_sparse else 1
        return transforms + points * inputs * outputs * max(share * tiles / lanes, 1 / _WEIGHTS_A_STEP)

    return sorted([1, *(size for size in sizes if size <= min(height, width))], key=steps)


def write_winograd(writer: Writer, size: int) -> None:
    node = writer.anchor
    batch, height, width, outputs = node.output.shape
    (x, w, *zeros), dot, lanes = node.inputs, choose_dot(node, writer.machine), writer.lanes("float32")
    grid, inputs, points = (batch, ceil_divide(height, size), ceil_divide(width, size)), x.shape[3], (size + 2) ** 2
    count, groups = prod(grid), node.attrs.groups
    depth, columns = inputs // groups, outputs // groups
    gemm = Gemm(writer, dot, Problem(points * groups, count, (), depth, columns))
    block = writer.knob("winograd_block", _block_sizes(gemm, writer.threads))
    tiling = (_IntegerTiling if zeros else _FloatTiling)(node, size, grid, dot, block or count)
    spread = writer.scratch("transformed", dot.left, points * tiling.plane(inputs), per_thread=bool(block))
    products = writer.scratch("products", dot.total, points * tiling.plane(outputs), per_thread=bool(block))

    def offset(matrix: Index, tile: Index, tap: Position, k: Index) -> Index:
        point, group = divmod(matrix, groups)
        return tiling.slot(point, tile, group * depth + k, inputs)

    def finish(phase: Phase, matrix: Index, tile: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
        point, group = divmod(matrix, groups)
        phase.store(products, tiling.slot(point, tile, group * columns + column, outputs), total)

    def pack(*data: NDArray) -> NDArray:
        by_group = transform(dot.pack_right(*data), size).reshape(points, depth, groups, columns).swapaxes(1, 2)
        return gemm.pack(by_group.reshape(-1, 1, depth, columns))

    # A packing outlives the graph, so it must not hold the tiling.
    transform = tiling.transform_weights
    weights = writer.packed(f"winograd {size} {groups} {gemm.layout}", dot.right, pack, w, *zeros[1:])
    operands = Operands(Rows(spread, offset, inputs), weights, finish)
    work = count * points * 8 // lanes
    if not block:
        with writer.phase(count, work * inputs) as phase:
            tiling.transform_input(phase, spread, phase.item, phase.item)
        gemm.write(writer, operands)
        with writer.phase(count, work * outputs) as phase:
            tiling.transform_output(phase, products, phase.item, phase.item)
        return
    with writer.phase(ceil_divide(count, block), work * (inputs + outputs + depth * outputs // 8)) as phase:
        b, tiles = phase.builder, phase.block(phase.item, block, count)
        with b.loop(tiles.count) as tile:
            tiling.transform_input(phase, spread, tiles.existing(tile), tile)
        # The last rows of a block that overhangs multiply what the memory held before, and are not read.
        rows = (Index.of(tiles.count) + gemm.height - 1) // gemm.height
        with b.loops((points * groups, gemm.columns.panels)) as (matrix, panel), b.loop(rows) as row:
            gemm.write_tile(phase, operands, (matrix, ZERO, panel), Block(phase, row * gemm.height, gemm.height))
        with b.loop(tiles.count) as tile:
            tiling.transform_output(phase, products, tiles.existing(tile), tile)


def _block_sizes(gemm: Gemm, threads: int) -> list[int]:
    """How many tiles a thread may take through all three steps, best first. With 0, each step is a phase.

    A block's points stay in the cache, but every block reads all the weights, so it pays unless those are large.
    """
    problem = gemm.problem
    inputs, outputs, count = problem.depth, problem.columns, estimate(problem.rows)
    tiles = _BLOCK_BYTES // (4 * problem.batches * (inputs + outputs))
    sizes = [max(1, n // gemm.height) * gemm.height for n in (tiles, tiles // 2, tiles * 2)]
    sizes = [n for n in dict.fromkeys(sizes) if n * 4 * threads <= count]
    weight_bytes = 4 * problem.batches * inputs * outputs
    # With one block for each thread, no points pass between cores, which costs more than reading small weights twice.
    if not sizes and threads > 1 and count >= threads * gemm.height and weight_bytes <= _SMALL_WEIGHT_BYTES:
        sizes = [ceil_divide(count, threads * gemm.height) * gemm.height]
    return [*sizes, 0] if weight_bytes <= _MOST_BLOCKED_WEIGHT_BYTES else [0, *sizes]


@dataclass(frozen=True)
class _Tiling(ABC):
    node: Node
    size: int
    grid: tuple[int, int, int]
    dot: Dot
    held: int
    """How many tiles the scratch memory holds."""

    @staticmethod
    @abstractmethod
    def transform_weights(w: NDArray, size: int) -> NDArray: ...

    @abstractmethod
    def finish_tile(self, phase: Phase, half: "_Grid", results: "_Grid", corner: Position, peak: Cell) -> None:
        """Transform the rows of a tile whose columns have been transformed back. `peak` has its largest products."""

    @property
    def span(self) -> int:
        return self.size + 2

    def plane(self, channels: int) -> int:
        """The room for one point of all tiles. The spare line keeps a tile's points out of each other's cache sets."""
        return self.held * channels + 16

    def slot(self, point: Index, tile: Index, channel: Index, channels: int) -> Index:
        return point * self.plane(channels) + tile * channels + channel

    def corner(self, phase: Phase, tile: Index) -> Position:
        """The image, the row and the column of a tile's first result."""
        image, row, column = unflatten(tile, self.grid)
        height, width = (maximum(n, self.size) for n in self.node.output.shape[1:3])
        return image, phase.block_start(row, self.size, height), phase.block_start(column, self.size, width)

    def pixel(self, phase: Phase, image: Index, row: Index, column: Index, channel: Index) -> Expr:
        # An open image may be smaller than a tile.
        spare = (maximum(self.size - n, 0) for n in self.node.output.shape[1:3])
        padding = (
            (0, 0),
            *((low, high + n) for (low, high), n in zip(self.node.attrs.padding, spare, strict=True)),
            (0, 0),
        )
        position = (image, row, column, channel)
        element = phase.elements.read_padded(self.node.inputs[0], position, padding, lambda: zero_point(phase))
        return self.dot.stage_left(phase, element, zero_point(phase))

    def transform_input(self, phase: Phase, spread: Memory, tile: Index, place_held: Index) -> None:
        b, span, channels = phase.builder, self.span, self.node.inputs[0].shape[-1]
        image, top, left = self.corner(phase, tile)
        half = _Grid(phase, self.dot.left, span, span)
        with b.loop(-(-channels // half.lanes)) as vector:
            channel = phase.block_start(vector, half.lanes, channels) + lane(half.lanes)
            with b.loop(span) as column:
                pixels = [self.pixel(phase, image, top + row, left + column, channel) for row in range(span)]
                for row, value in enumerate(to_points(phase, pixels)):
                    half.put(Index(row), column, value)
            with b.loop(span) as line:
                for point, value in enumerate(to_points(phase, half.row(line))):
                    phase.store(spread, self.slot(line * span + point, place_held, channel, channels), value)

    def transform_output(self, phase: Phase, products: Memory, tile: Index, place_held: Index) -> None:
        b, span, size, channels = phase.builder, self.span, self.size, self.node.output.shape[-1]
        image, top, left = self.corner(phase, tile)
        _, *place = unflatten(tile, self.grid)
        skipped = [
            b.clamp(number * size - start, 0, size - 1) for number, start in zip(place, (top, left), strict=True)
        ]
        half, results = _Grid(phase, self.dot.total, size, span), _Grid(phase, self.dot.total, size, size)
        with b.loop(-(-channels // half.lanes)) as vector:
            channel = phase.block_start(vector, half.lanes, channels) + lane(half.lanes)
            peak = b.cell(self.dot.total, half.lanes, 0)
            with b.loop(span) as column:
                slots = [self.slot(row * span + column, place_held, channel, channels) for row in range(span)]
                values = [phase.load(products, slot) for slot in slots]
                for row, value in enumerate(from_points(phase, values)):
                    half.put(Index(row), column, value)
                peak.set(_extreme(b, Expr.at_least, [peak.get(), *(b.let(phase.math.abs(x)) for x in values)]))
            self.finish_tile(phase, half, results, (image, top, left, channel), peak)
            # A tile that was moved back leaves the overlap to its neighbour, whose results round differently.
            height, width = (minimum(n, size) for n in self.node.output.shape[1:3])
            with b.loop(skipped[0], height) as i, b.loop(skipped[1], width) as j:
                phase.elements.write((image, top + i, left + j, channel), results.get(i, j))


class _FloatTiling(_Tiling):
    """The transforms mix a tile's pixels, so that each result has rounding errors of the size of the largest.

    A row of results is computed again directly where that shows: if any is not finite, if one is so small that it may
    be nothing but such errors, or if more of the tile's are far below its largest than chance explains.
    """

    transform_weights = staticmethod(transform_weights)

    def finish_tile(self, phase: Phase, half: "_Grid", results: "_Grid", corner: Position, peak: Cell) -> None:
        b, math, lanes = phase.builder, phase.math, half.lanes
        # Zero times anything but a finite number is NaN.
        witness, least = b.cell("float32", lanes, 0), b.cell("float32", lanes, np.inf)
        peak.set(peak.get() * _PRODUCTS_WEIGHT)
        with b.loop(self.size) as line:
            values = from_points(phase, half.row(line))
            witness.set(multiply_add(sum(values[1:], values[0]), 0.0, witness.get()))
            for number, value in enumerate(values):
                results.put(line, Index(number), value)
            sizes = [b.let(math.abs(value)) for value in values]
            peak.set(_extreme(b, Expr.at_least, [peak.get(), *sizes]))
            least.set(_extreme(b, Expr.at_most, [least.get(), *sizes]))
        # Tiles of 2 mix no pixel into a result whose window does not hold it.
        floor = b.let(peak.get() * (_NOISE if self.size > 2 else 0.0))
        bound = b.cell("float32", lanes, floor)
        if self.size > 2:
            faint, count = b.let(peak.get() * _FAINT), b.cell("int32", lanes, 0)
            with b.loop(self.size) as line:
                for value in results.row(line):
                    count.set(count.get() + (math.abs(value) < faint).astype("int32"))
            is_uneven = b.let(sum_of_lanes(count.get()) >= min(lanes, _MOST_FAINT))
            bound.set(select(is_uneven, faint, floor))
        is_lost = b.let(any_lane(math.isnan(witness.get())))
        with b.when(is_lost | any_lane(least.get() < bound.get())), b.loop(self.size) as line:
            smallest = _extreme(b, Expr.at_most, [b.let(math.abs(value)) for value in results.row(line)])
            with b.when(is_lost | any_lane(smallest < bound.get())):
                self._row_directly(phase, results, corner, line)

    def _row_directly(self, phase: Phase, results: "_Grid", corner: Position, line: Index) -> None:
        b, w, (image, top, left, channel) = phase.builder, self.node.inputs[1], corner
        totals = [b.cell("float32", results.lanes, 0) for _ in range(self.size)]
        groups = self.node.attrs.groups
        first = (channel - lane(results.lanes)) // (w.shape[3] // groups) * w.shape[2] if groups > 1 else ZERO
        with b.loops(w.shape[:3]) as (i, j, k):
            weight = phase.elements.read(w, (i, j, k, channel))
            for number, total in enumerate(totals):
                element = self.pixel(phase, image, top + line + i, left + number + j, first + k)
                total.set(multiply_add(element, weight, total.get()))
        for number, total in enumerate(totals):
            results.put(line, Index(number), total.get())


def _extreme(builder: Builder, pick: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """In pairs, so that the steps overlap."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return builder.let(pick(_extreme(builder, pick, values[:half]), _extreme(builder, pick, values[half:])))


class _IntegerTiling(_Tiling):
    """Exact, for bytes on a processor that multiplies them as 16-bit integers, which have room for the transforms.

    With tiles of 2, the only fractions are the weights' quarters. Four times the results is computed instead.
    """

    @staticmethod
    def transform_weights(w: NDArray, size: int) -> NDArray:
        return (4 * transform_weights(w.astype(np.float32), size)).astype(w.dtype)

    def finish_tile(self, phase: Phase, half: "_Grid", results: "_Grid", corner: Position, peak: Cell) -> None:
        with phase.builder.loop(self.size) as line:
            for number, value in enumerate(from_points(phase, half.row(line))):
                results.put(line, Index(number), value >> 2)


class _Grid:
    """Rows and columns of vectors, on the stack."""

    def __init__(self, phase: Phase, dtype: str, rows: int, columns: int) -> None:
        self._builder, self._columns, self.lanes = phase.builder, columns, phase.writer.lanes(dtype)
        self._stack = phase.builder.allocate(dtype, rows * columns * self.lanes)

    def get(self, row: Index, column: Index) -> Expr:
        return self._builder.load(self._stack, (row * self._columns + column) * self.lanes + lane(self.lanes))

    def row(self, row: Index) -> list[Expr]:
        return [self.get(row, Index(column)) for column in range(self._columns)]

    def put(self, row: Index, column: Index, value: Expr) -> None:
        self._builder.store(self._stack, (row * self._columns + column) * self.lanes + lane(self.lanes), value)
