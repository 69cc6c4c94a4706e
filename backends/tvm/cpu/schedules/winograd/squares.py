"""Square tiles, for windows of 3 by 3: `m` by `m` results take `(m + 2) ** 2` products."""

from collections.abc import Callable
from functools import partial
from math import gcd, prod

import numpy as np

from rabbet.backends.tvm.builder import Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.amx import tile_dot
from rabbet.backends.tvm.cpu.schedules.dots import Dot, WordDot, choose_dot
from rabbet.backends.tvm.cpu.schedules.products import zero_point
from rabbet.backends.tvm.cpu.schedules.winograd.tiling import Grid, Points, Tiling, finish_checked, raise_peak
from rabbet.backends.tvm.cpu.schedules.winograd.transforms import DENOMINATORS, from_points, to_points, weight_matrix
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import NDArray, Node, dtypes
from rabbet.graph.dims import ceil_divide, estimate, maximum, minimum
from rabbet.lowering.contraction import Contraction

_WORDS = WordDot("int16", "int16", "int32")


def has_its_window(node: Node) -> bool:
    """Whether a product is a convolution of 3 by 3 neighbours, without strides."""
    conv = Contraction.at(node).conv
    return conv is not None and conv.strides == conv.dilation == (1, 1) and node.inputs[1].shape[:2] == (3, 3)


def tilings(writer: Writer) -> list[Tiling]:
    node = writer.anchor
    (_, w, *zeros), groups = node.inputs, node.attrs.groups
    dot = _WORDS if zeros else choose_dot(node, writer.machine)
    lanes = writer.lanes(dot.total)
    if not (has_its_window(node) and w.is_constant and w.shape[2] >= writer.lanes(dot.left) and w.shape[3] >= lanes):
        return []
    # A vector of results lies within one group.
    if groups > 1 and w.shape[3] // groups % lanes:
        return []
    side = min(map(estimate, node.output.shape[1:3]))
    if w.dtype == dtypes.float32:
        return [_Squares(node, size, dot) for size in (2, 4) if size <= side]
    return [_IntegerSquares(node, size, dot) for size in exact_sizes(node, writer.machine) if size <= side]


def exact_sizes(node: Node, machine: Machine) -> tuple[int, ...]:
    """The tiles in which a convolution of bytes with these very weights overflows nothing, whatever its input."""
    if (found := Contraction.of(node)) is None or not (found.zero_points and has_its_window(node) and machine.is_x86):
        return ()
    x, w = found.x, found.w
    if not (x.dtype.itemsize == w.dtype.itemsize == 1 and w.shape[2] > 1) or tile_dot(node, machine, w.shape[2]):
        return ()
    weights = _WORDS.pack_right(w.data, found.zero_points[1].data).reshape(-1, w.shape[3])
    largest = np.abs(weights).max(initial=0)
    # The inputs span 255 steps, among which is their zero point.
    most = 255 * max(part.sum(axis=0).max(initial=0) for part in (weights.clip(min=0), -weights.clip(max=0)))

    def fits(size: int) -> bool:
        gain = np.abs(weight_matrix(size + 2, 3, whole=True)).sum(axis=1).max() ** 2
        return bool(largest * gain < 2**15 and most * _even_part(size) < 2**31)

    return tuple(filter(fits, (2, 4)))


def _even_part(size: int) -> int:
    """The power of two in the multiple of each result that a tile of integers gives."""
    return gcd(DENOMINATORS[size + 2] ** 2, 2**32)


def _transform_weights(size: int, w: NDArray) -> NDArray:
    matrix = weight_matrix(size + 2, 3, whole=w.dtype != dtypes.float32)
    return np.asarray(np.kron(matrix, matrix).astype(np.float32) @ w.reshape(9, -1), w.dtype)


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
    """Exact, for bytes. They are multiplied as 16-bit integers, which have room for the transforms.

    To avoid fractions, a multiple of each result is computed, which may wrap around. Its odd factor has an inverse
    modulo `2 ** 32`, so only its power of two costs any bits.
    """

    effort, waiting, handicap = 5, 1.5, 1.15

    def finish_tile(self, phase: Phase, half: Grid, results: Grid, corner: Position, peak: Cell) -> None:
        even = _even_part(self.size)
        inverse = pow(DENOMINATORS[self.span] ** 2 // even, -1, 2**32)
        with phase.builder.loop(self.size) as line:
            for number, value in enumerate(from_points(phase, half.row(line), self.size)):
                product = phase.math.multiply(value, literal(inverse, "uint32").view("int32"))
                results.put(line, Index(number), product >> even.bit_length() - 1)
