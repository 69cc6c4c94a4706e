"""Register tiles: a block of a product's results that stays in vector registers while it is summed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import Index, lane
from rabbet.graph import NDArray
from rabbet.graph.dims import ceil_divide

# A processor starts about two multiply-adds and two loads a cycle, and a sum is ready after four.
_LATENCY = 4
# With no more than these, x86 has no multiply-add that broadcasts, and loads keep up less well.
_FEW_REGISTERS = 16


def tile_shapes(
    rows: int, columns: int, steps: int, registers: int, *, most_rows: int = 12, spare: int = 0
) -> list[list[int]]:
    """Tiles as [rows, vectors], best first, for a result of `rows` by `columns` vectors.

    A tile needs a register for each sum, for each vector of the right operand, and for one element of the left.
    `spare` more sums are kept for each row. The first tile's width does not depend on `rows`, so that weights which
    were packed for one length or batch size serve all.
    """

    def cycles_a_row(shape: list[int]) -> float:
        height, vectors = shape
        loads = height + vectors + spare
        # Wide tiles stream the right operand faster than the second-level cache delivers it.
        loading = loads / (2 if registers > _FEW_REGISTERS else 1.8)
        step = max(height * (vectors + spare) / 2, loading, _LATENCY, 2 * vectors) + vectors / 4 + loads / 16
        return -(-columns // vectors) * (steps * step + 3 * height * vectors + 10) / height

    shapes = [
        [height, vectors]
        for height, vectors in product(range(1, most_rows + 1), range(1, min(columns, 8) + 1))
        if (height + 1) * (vectors + spare) + 1 <= registers
    ]
    width = min(shapes, key=cycles_a_row)[1]
    ranked = sorted((x for x in shapes if x[0] <= rows), key=lambda x: cycles_a_row(x) * -(-rows // x[0]) * x[0])
    first = next(shape for shape in ranked if shape[1] == width)
    return [first, *(shape for shape in ranked[:8] if shape != first)]


@dataclass(frozen=True)
class Columns:
    """A product's columns, as vectors that are grouped into panels. A vector that would overhang is moved back."""

    count: int
    lanes: int
    vectors: int
    """In one panel."""
    used_lanes: int
    """Fewer than `lanes` if there are fewer columns."""

    @staticmethod
    def lanes_for(count: int, lanes: int) -> int:
        """A few columns take a narrower vector, down to a quarter of the widest."""
        return next(n for n in (4, 8, lanes) if n >= min(count, lanes) and n <= lanes) if lanes >= 4 else lanes

    @property
    def panels(self) -> int:
        return ceil_divide(self.count, self.used_lanes * self.vectors)

    def column(self, phase: Phase, vector: Index) -> Index:
        return phase.block_start(vector, self.used_lanes, self.count) + lane(self.used_lanes)

    def arrange(self, x: NDArray) -> NDArray:
        """`[..., columns]` as `[..., panels, vectors * lanes]`."""
        if self.count % (self.lanes * self.vectors):
            starts = np.minimum(np.arange(self.panels * self.vectors) * self.lanes, self.count - self.used_lanes)
            x = x[..., np.minimum(starts[:, None] + np.arange(self.lanes), self.count - 1).reshape(-1)]
        return x.reshape(*x.shape[:-1], self.panels, -1)


class Tile:
    def __init__(self, phase: Phase, dot: Dot, rows: int, vectors: int, lanes: int) -> None:
        self.phase, self.dot, self.rows, self.vectors, self.lanes = phase, dot, rows, vectors, lanes
        phase.free_registers()
        self._sums = [[phase.builder.cell(dot.total, lanes, 0) for _ in range(vectors)] for _ in range(rows)]

    def step(self, left: Callable[[int], Expr], right: Callable[[int], Expr]) -> None:
        """Add the products of each row's element of the left operand with each vector of the right."""
        if self.vectors == 1 and self.phase.writer.machine.registers <= _FEW_REGISTERS:
            # Unrolled, the broadcasts of two steps are live at once, and sums are spilled.
            self.phase.keep_rolled()
        vectors = [right(vector) for vector in range(self.vectors)]
        for row, sums in enumerate(self._sums):
            element = self.phase.builder.let(self.dot.spread(self.phase, left(row), self.lanes))
            for total, vector in zip(sums, vectors, strict=True):
                total.set(self.dot.step(self.phase, total.get(), element, vector))

    def add(self, other: "Tile") -> None:
        for row, vector, total in other.sums():
            own = self._sums[row][vector]
            own.set(self.phase.math.add(own.get(), total))

    def sums(self) -> Iterator[tuple[int, int, Expr]]:
        """Each row, vector and sum, unrolled."""
        for row, vector in product(range(self.rows), range(self.vectors)):
            yield row, vector, self._sums[row][vector].get()

    def spill(self, used_lanes: int, onto: Buffer | None = None) -> Callable[[Index, Index | int], Expr]:
        """Put the sums on the stack, or add them to those there. Gives a reader by row and vector."""
        b = self.phase.builder
        stack = onto or b.allocate(self.dot.total, self.rows * self.vectors * self.lanes)
        for row, vector, total in self.sums():
            slot = (row * self.vectors + vector) * self.lanes + lane(self.lanes)
            b.store(stack, slot, total + b.load(stack, slot) if onto else total)
        return lambda row, vector: b.load(stack, (row * self.vectors + vector) * self.lanes + lane(used_lanes))
