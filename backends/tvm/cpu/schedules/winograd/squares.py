"""Square tiles, for windows of 3 by 3: `m` by `m` results take `(m + 2) ** 2` products."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.builder import Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, WordDot, choose_dot
from rabbet.backends.tvm.cpu.schedules.products import zero_point
from rabbet.backends.tvm.cpu.schedules.winograd.tiling import Grid, Points, Tiling, finish_checked, raise_peak
from rabbet.backends.tvm.cpu.schedules.winograd.transforms import from_points, to_points, weight_matrix
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import NDArray, Node, dtypes
from rabbet.graph.dims import ceil_divide, estimate, maximum, minimum
from rabbet.lowering.contraction import Contraction

# With more channels, four times a sum of products of bytes might not fit in int32.
_MOST_INTEGER_INPUTS = 2**31 // (4 * 9 * 255**2)


def has_its_window(node: Node) -> bool:
    """Whether a product is a convolution of 3 by 3 neighbours, without strides."""
    conv = Contraction.at(node).conv
    return conv is not None and conv.strides == conv.dilation == (1, 1) and node.inputs[1].shape[:2] == (3, 3)


def tilings(writer: Writer) -> list[Tiling]:
    node = writer.anchor
    (x, w, *_), groups, dot = node.inputs, node.attrs.groups, choose_dot(node, writer.machine)
    lanes = writer.lanes(dot.total)
    if not (has_its_window(node) and w.is_constant and w.shape[2] >= writer.lanes(dot.left) and w.shape[3] >= lanes):
        return []
    # A vector of results lies within one group.
    if groups > 1 and w.shape[3] // groups % lanes:
        return []
    side = min(map(estimate, node.output.shape[1:3]))
    if w.dtype == dtypes.float32:
        return [_Squares(node, size, dot) for size in (2, 4) if size <= side]
    is_exact = isinstance(dot, WordDot) and x.dtype.itemsize == 1 and w.shape[2] <= _MOST_INTEGER_INPUTS
    return [_IntegerSquares(node, 2, dot)] if is_exact and side >= 2 else []


def _transform_weights(size: int, w: NDArray) -> NDArray:
    matrix = weight_matrix(size + 2, 3)
    return np.asarray(np.kron(matrix, matrix).astype(w.dtype) @ w.reshape(9, -1))


class _Squares(Tiling):
    def __init__(self, node: Node, size: int, dot: Dot) -> None:
        batch, height, width, _ = node.output.shape
        self.node, self.size, self.span, self.name, self.dot = node, size, size + 2, size, dot
        self.grid = batch, ceil_divide(height, size), ceil_divide(width, size)
        self.count, self.points, self.inputs = prod(self.grid), self.span**2, node.inputs[0].shape[3]

    def weight_transform(self) -> Callable[[NDArray], NDArray]:
        return partial(_transform_weights, self.size)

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

    def transform_input(self, phase: Phase, spread: Points, tile: Index, row: Index) -> None:
        b, span, channels = phase.builder, self.span, self.inputs
        image, top, left = self.corner(phase, tile)
        half = Grid(phase, self.dot.left, span, span)
        with b.loop(-(-channels // half.lanes)) as vector:
            channel = phase.block_start(vector, half.lanes, channels) + lane(half.lanes)
            with b.loop(span) as column:
                pixels = [self.pixel(phase, image, top + i, left + column, channel) for i in range(span)]
                for i, value in enumerate(to_points(phase, pixels)):
                    half.put(Index(i), column, value)
            with b.loop(span) as line:
                for point, value in enumerate(to_points(phase, half.row(line))):
                    phase.store(spread.memory, spread.slot(line * span + point, row, channel), value)

    def transform_output(self, phase: Phase, products: Points, tile: Index, row: Index) -> None:
        b, span, size, channels = phase.builder, self.span, self.size, self.node.output.shape[-1]
        image, top, left = self.corner(phase, tile)
        _, *place = unflatten(tile, self.grid)
        skipped = [
            b.clamp(number * size - start, 0, size - 1) for number, start in zip(place, (top, left), strict=True)
        ]
        half, results = Grid(phase, self.dot.total, size, span), Grid(phase, self.dot.total, size, size)
        with b.loop(-(-channels // half.lanes)) as vector:
            channel = phase.block_start(vector, half.lanes, channels) + lane(half.lanes)
            peak = b.cell(self.dot.total, half.lanes, 0)
            with b.loop(span) as column:
                values = [
                    phase.load(products.memory, products.slot(i * span + column, row, channel)) for i in range(span)
                ]
                for i, value in enumerate(from_points(phase, values, size)):
                    half.put(Index(i), column, value)
                raise_peak(phase, peak, values)
            self.finish_tile(phase, half, results, (image, top, left, channel), peak)
            # A tile that was moved back leaves the overlap to its neighbour, whose results round differently.
            height, width = (minimum(n, size) for n in self.node.output.shape[1:3])
            with b.loop(skipped[0], height) as down, b.loop(skipped[1], width) as across:
                phase.elements.write((image, top + down, left + across, channel), results.get(down, across))

    def finish_tile(self, phase: Phase, half: Grid, results: Grid, corner: Position, peak: Cell) -> None:
        """Transform the rows of a tile whose columns have been transformed back."""
        finish_checked(phase, half, results, peak, partial(self._row_directly, phase, corner), self.size)

    def _row_directly(self, phase: Phase, corner: Position, line: Index) -> list[Expr]:
        b, w, (image, top, left, channel) = phase.builder, self.node.inputs[1], corner
        groups, lanes = self.node.attrs.groups, phase.writer.lanes("float32")
        totals = [b.cell("float32", lanes, 0) for _ in range(self.size)]
        first = (channel - lane(lanes)) // (w.shape[3] // groups) * w.shape[2] if groups > 1 else ZERO
        with b.loops(w.shape[:3]) as (i, j, k):
            weight = phase.elements.read(w, (i, j, k, channel))
            for number, total in enumerate(totals):
                element = self.pixel(phase, image, top + line + i, left + number + j, first + k)
                total.set(multiply_add(element, weight, total.get()))
        return [total.get() for total in totals]


class _IntegerSquares(_Squares):
    """Exact, for bytes on a processor that multiplies them as 16-bit integers, which have room for the transforms.

    With tiles of 2, the only fractions are the weights' quarters. Four times the results is computed instead.
    """

    def weight_transform(self) -> Callable[[NDArray], NDArray]:
        return lambda w: (4 * _transform_weights(2, w.astype(np.float32))).astype(w.dtype)

    def finish_tile(self, phase: Phase, half: Grid, results: Grid, corner: Position, peak: Cell) -> None:
        with phase.builder.loop(self.size) as line:
            for number, value in enumerate(from_points(phase, half.row(line), self.size)):
                results.put(line, Index(number), value >> 2)
