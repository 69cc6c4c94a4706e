"""Winograd's algorithm for 3x3 convolutions: `m` by `m` results take `(m + 2) ** 2` products, not `9 * m * m`.

Three phases: each tile of the input is transformed; each of the tile's points is one matrix product over the channels;
and the products are transformed back. The transforms mix a tile's pixels, and would spread a NaN or an infinity to
neighbours that should not see it, so a tile whose results are not all finite is computed again directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.backends.tvm.cpu.dots import Dot
from rabbet.backends.tvm.cpu.gemm import Gemm, Operands, Problem
from rabbet.backends.tvm.cpu.vector_math import any_lane, multiply_add
from rabbet.backends.tvm.cpu.writer import Memory, Phase, Writer
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import Index, Position, lane, unflatten
from rabbet.backends.tvm.sizes import about
from rabbet.graph import NDArray, Node, dtypes

# Polynomials are evaluated at 0, at plus and minus each of these, and at infinity. These round least.
_POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}
# In the time of one vector multiply-add, main memory delivers about this many weights.
_WEIGHTS_A_STEP = 1.0


def tile_sizes(node: Node, lanes: int) -> list[int]:
    """The tile sizes worth trying for a convolution, best first. 1 stands for the direct schedule."""
    w, attrs = node.inputs[1], node.attrs
    plain = attrs["groups"] == 1 and attrs["strides"] == attrs["dilation"] == (1, 1) and w.shape[:2] == (3, 3)
    if not (plain and w.is_constant and w.dtype == dtypes.float32 and min(w.shape[2:]) >= lanes):
        return [1]
    batch, height, width, outputs = map(about, node.output.shape)
    inputs = int(w.shape[2])

    def steps(size: int) -> float:
        points, tiles = (size + 2) ** 2, batch * -(-height // size) * -(-width // size)
        transforms = tiles * points * (inputs + outputs) / lanes * 12 if size > 1 else 0
        return transforms + points * inputs * outputs * max(tiles / lanes, 1 / _WEIGHTS_A_STEP)

    return sorted([1, *(size for size in _POINTS if all(size <= n for n in node.output.shape[1:3]))], key=steps)


def write_winograd(writer: Writer, size: int) -> None:
    node = writer.anchor
    batch, height, width, outputs = node.output.shape
    w, lanes = node.inputs[1], writer.lanes("float32")
    tiling = _Tiling(node, size, (batch, -(-height // size), -(-width // size)), lanes)
    inputs, points = w.shape[2], tiling.span**2
    spread = writer.scratch("transformed", "float32", points * tiling.plane(inputs))
    products = writer.scratch("products", "float32", points * tiling.plane(outputs))

    with writer.phase(tiling.count, tiling.count * points * inputs // lanes * 8) as phase:
        tiling.transform_input(phase, spread)

    def read(phase: Phase, point: Index, tile: Index, tap: Position, k: Index) -> Expr:
        return phase.load(spread, tiling.slot(point, tile, k, inputs))

    def finish(phase: Phase, point: Index, tile: Index, channel: Index, total: Expr, row_sum: Expr | None) -> None:
        phase.store(products, tiling.slot(point, tile, channel, outputs), total)

    gemm = Gemm(writer, Dot("float32", "float32", "float32"), Problem(points, tiling.count, (), inputs, outputs))
    weights = writer.packed(
        f"winograd {size} {gemm.layout}", "float32", lambda w: gemm.pack(_transform_weights(w, size)), w
    )
    gemm.write(writer, Operands(read, weights, finish))

    with writer.phase(tiling.count, tiling.count * points * outputs // lanes * 8) as phase:
        tiling.transform_output(phase, products)


@dataclass(frozen=True)
class _Tiling:
    node: Node
    size: int
    grid: tuple[int, int, int]
    lanes: int

    @property
    def span(self) -> int:
        return self.size + 2

    @property
    def count(self) -> int:
        return prod(self.grid)

    def plane(self, channels: int) -> int:
        """The room for one point of all tiles. The spare line keeps a tile's points out of each other's cache sets."""
        return self.count * channels + 16

    def slot(self, point: Index, tile: Index, channel: Index, channels: int) -> Index:
        return point * self.plane(channels) + tile * channels + channel

    def corner(self, phase: Phase) -> Position:
        """The image, the row and the column of this item's first result."""
        image, row, column = unflatten(phase.item, self.grid)
        _, height, width, _ = self.node.output.shape
        return image, phase.block_start(row, self.size, height), phase.block_start(column, self.size, width)

    def pixel(self, phase: Phase, image: Index, row: Index, column: Index, channel: Index) -> Expr:
        padding = ((0, 0), *self.node.attrs["padding"], (0, 0))
        position = (image, row, column, channel)
        return phase.elements.read_padded(self.node.inputs[0], position, padding, lambda: literal(0, "float32"))

    def transform_input(self, phase: Phase, spread: Memory) -> None:
        b, span, channels = phase.builder, self.span, self.node.inputs[0].shape[-1]
        image, top, left = self.corner(phase)
        half = _Grid(phase, span, span, self.lanes)
        with b.loop(-(-channels // self.lanes)) as vector:
            channel = phase.block_start(vector, self.lanes, channels) + lane(self.lanes)
            with b.loop(span) as column:
                pixels = [self.pixel(phase, image, top + row, left + column, channel) for row in range(span)]
                for row, value in enumerate(_to_points(phase, pixels)):
                    half.put(Index(row), column, value)
            with b.loop(span) as line:
                for point, value in enumerate(_to_points(phase, [half.get(line, Index(j)) for j in range(span)])):
                    phase.store(spread, self.slot(line * span + point, phase.item, channel, channels), value)

    def transform_output(self, phase: Phase, products: Memory) -> None:
        b, span, size, channels = phase.builder, self.span, self.size, self.node.output.shape[-1]
        image, top, left = self.corner(phase)
        _, *place = unflatten(phase.item, self.grid)
        skipped = [
            b.clamp(number * size - start, 0, size - 1) for number, start in zip(place, (top, left), strict=True)
        ]
        half, results = _Grid(phase, size, span, self.lanes), _Grid(phase, size, size, self.lanes)
        with b.loop(-(-channels // self.lanes)) as vector:
            channel = phase.block_start(vector, self.lanes, channels) + lane(self.lanes)
            with b.loop(span) as column:
                slots = [self.slot(row * span + column, phase.item, channel, channels) for row in range(span)]
                for row, value in enumerate(_from_points(phase, [phase.load(products, slot) for slot in slots])):
                    half.put(Index(row), column, value)
            # Zero times anything but a finite number is NaN.
            witness = b.cell("float32", self.lanes, 0)
            with b.loop(size) as line:
                values = _from_points(phase, [half.get(line, Index(j)) for j in range(span)])
                witness.set(multiply_add(sum(values[1:], values[0]), 0.0, witness.get()))
                for number, value in enumerate(values):
                    results.put(line, Index(number), value)
            flags = b.let(phase.math.isnan(witness.get()))
            with b.when(any_lane(flags)), b.loops((size, size)) as (i, j):
                results.put(i, j, self._directly(phase, (image, top + i, left + j, channel)))
            # A tile that was moved back leaves the overlap to its neighbour, whose results round differently.
            with b.loop(skipped[0], size) as i, b.loop(skipped[1], size) as j:
                phase.elements.write((image, top + i, left + j, channel), results.get(i, j))

    def _directly(self, phase: Phase, position: Position) -> Expr:
        image, row, column, channel = position
        w, total = self.node.inputs[1], phase.builder.cell("float32", self.lanes, 0)
        with phase.builder.loop(prod(w.shape[:3])) as step:
            i, j, k = unflatten(step, w.shape[:3])
            element = self.pixel(phase, image, row + i, column + j, k)
            total.set(multiply_add(element, phase.elements.read(w, (i, j, k, channel)), total.get()))
        return total.get()


class _Grid:
    """Rows and columns of vectors, on the stack."""

    def __init__(self, phase: Phase, rows: int, columns: int, lanes: int) -> None:
        self._builder, self._columns, self._lanes = phase.builder, columns, lanes
        self._stack = phase.builder.allocate("float32", rows * columns * lanes)

    def get(self, row: Index, column: Index) -> Expr:
        return self._builder.load(self._stack, (row * self._columns + column) * self._lanes + lane(self._lanes))

    def put(self, row: Index, column: Index, value: Expr) -> None:
        self._builder.store(self._stack, (row * self._columns + column) * self._lanes + lane(self._lanes), value)


def _finite_points(size: int) -> NDArray:
    return np.array([0, *(sign * point for point in _POINTS[size] for sign in (1, -1))])


def _transform_weights(w: NDArray, size: int) -> NDArray:
    """`[3, 3, in, out]` as `[points, 1, in, out]`: the kernel's polynomial at each point, over Lagrange's divisor."""
    points = _finite_points(size)
    divisors = [np.prod(point - np.delete(points, number)) for number, point in enumerate(points)]
    matrix = np.vstack([np.vander(points, 3, increasing=True) / np.c_[divisors], [0, 0, 1]])
    return np.reshape(np.kron(matrix, matrix).astype(w.dtype) @ w.reshape(9, -1), (-1, 1, *w.shape[2:]))


def _weighted(phase: Phase, values: Sequence[Expr], weights: Sequence[float]) -> Expr:
    terms = sorted(
        ((x, float(k)) for x, k in zip(values, weights, strict=False) if abs(k) > 1e-9), key=lambda t: t[1] != 1
    )
    total = terms[0][0] if terms[0][1] == 1 else terms[0][0] * terms[0][1]
    for x, k in terms[1:]:
        total = multiply_add(x, k, total)
    return phase.builder.let(total)


def _to_points(phase: Phase, pixels: Sequence[Expr]) -> list[Expr]:
    """Each point weighs the pixels by the polynomial whose roots are the others. Opposite points share the work."""
    points = _finite_points(len(pixels) - 2)
    weights = [list(np.poly(np.delete(points, number))[::-1]) for number in range(len(points))]
    values = [_weighted(phase, pixels, weights[0])]
    for positive in weights[1::2]:
        even, odd = (_weighted(phase, pixels[parity::2], positive[parity::2]) for parity in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _weighted(phase, pixels, list(np.poly(points)[::-1]))]


def _from_points(phase: Phase, products: Sequence[Expr]) -> list[Expr]:
    """Result `i` weighs each point's product by the point to the power `i`."""
    size, let = len(products) - 2, phase.builder.let
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    halves = [let(plus + minus) for plus, minus in pairs], [let(plus - minus) for plus, minus in pairs]
    return [
        _weighted(
            phase, [products[0], products[-1], *halves[i % 2]], [i == 0, i == size - 1, *np.power(_POINTS[size], i)]
        )
        for i in range(size)
    ]
