"""Register tiles: a block of a product's results that stays in vector registers while it is summed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.cpu.schedules.dots import DepthDot, Dot, HalfDot, MatrixDot
from rabbet.backends.tvm.expr import Expr, literal, shuffle
from rabbet.backends.tvm.index import Index, lane
from rabbet.graph import NDArray
from rabbet.graph.dims import ceil_divide

# A processor starts about two multiply-adds and two loads a cycle, and a sum is ready after four.
_LATENCY = 4
# With no more than these, x86 has no multiply-add that broadcasts, and loads keep up less well.
_FEW_REGISTERS = 16
# A sum of so many terms in float16 is off by about as much as rounding its factors to float16 made it.
_HALF_TERMS = 32


def tile_shapes(
    rows: int, columns: int, steps: int, registers: int, *, most_rows: int = 12, spare: int = 0, dot: Dot | None = None
) -> list[list[int]]:
    """Tiles as [rows, vectors], best first, for a result of `rows` by `columns` vectors.

    A tile needs a register for each sum, for each vector of the right operand, and for one element of the left; or,
    if `dot` takes several steps or rows at once, for each row's elements and for a few vectors. `spare` more sums are
    kept for each row. The first tile's width does not depend on `rows`, so that weights which were packed for one
    length or batch size serve all.
    """
    steps_a_load, together = (dot.steps_a_load, dot.rows) if dot else (1, 1)

    def fits(height: int, vectors: int) -> bool:
        if together > 1:
            return ceil_divide(height, together) * (together * (vectors + spare) + 1) + 4 <= registers
        if steps_a_load > 1:
            return height * (vectors + spare + 1) + 2 <= registers
        return (height + 1) * (vectors + spare) + 1 <= registers

    def cycles_a_row(shape: list[int]) -> float:
        height, vectors = shape
        loads, paid = height / steps_a_load + vectors + spare, ceil_divide(height, together) * together
        # Wide tiles stream the right operand faster than the second-level cache delivers it.
        loading = loads / (2 if registers > _FEW_REGISTERS else 1.8)
        step = max(paid * (vectors + spare) / 2, loading, _LATENCY, 2 * vectors) + vectors / 4 + loads / 16
        # Arm's cores issue few instructions a cycle, so there each load takes the place of a multiply-add.
        step += loads / 2 if steps_a_load > 1 else 0
        return -(-columns // vectors) * (steps * step + 3 * height * vectors + 10) / height

    shapes = [
        [height, vectors]
        for height, vectors in product(range(1, most_rows + 1), range(1, min(columns, 8) + 1))
        if fits(height, vectors)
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

    @staticmethod
    def of(phase: Phase, dot: Dot, rows: int, vectors: int, lanes: int) -> "Tile":
        """Of the kind that an instruction needs."""
        kinds: dict[type[Dot], type[Tile]] = {DepthDot: _DepthTile, HalfDot: _HalfTile, MatrixDot: _PairedTile}
        return kinds.get(type(dot), Tile)(phase, dot, rows, vectors, lanes)

    def step(self, left: Callable[[int], Expr], right: Callable[[int], Expr], steps: int = 1) -> None:
        """Add the products of each row's element of the left operand with each vector of the right.

        For several steps, `left` gives a row's elements for all, and the vectors are numbered on from step to step.
        """
        if steps > 1:
            self.phase.keep_rolled()
            rows = [self.dot.spread_each(self.phase, left(row), self.lanes) for row in range(self.rows)]
            for step, column in product(range(steps), range(self.vectors)):
                factor = right(step * self.vectors + column)
                for sums, elements in zip(self._sums, rows, strict=True):
                    sums[column].set(self.dot.step(self.phase, sums[column].get(), elements[step], factor))
            return
        if self.vectors == 1 and self.phase.writer.machine.registers <= _FEW_REGISTERS:
            # Unrolled, the broadcasts of two steps are live at once, and sums are spilled.
            self.phase.keep_rolled()
        vectors = [right(vector) for vector in range(self.vectors)]
        for row, sums in enumerate(self._sums):
            element = self.phase.builder.let(self.dot.spread(self.phase, left(row), self.lanes))
            for total, vector in zip(sums, vectors, strict=True):
                total.set(self.dot.step(self.phase, total.get(), element, vector))

    def start(self, vector: int, value: Expr) -> None:
        """Have every row's sums in one vector start from a value."""
        for sums in self._sums:
            sums[vector].set(value)

    def resume(self, read: Callable[[int, int], Expr]) -> None:
        """Go on from the sums that `read` gives by row and vector."""
        for row, vector in product(range(self.rows), range(self.vectors)):
            self._sums[row][vector].set(read(row, vector))

    def add(self, other: "Tile") -> None:
        for own, added in zip(chain(*self._sums), chain(*other._sums), strict=True):
            own.set(self.phase.math.add(own.get(), added.get()))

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


class _DepthTile(Tile):
    """Each register has the parts of one sum."""

    def __init__(self, phase: Phase, dot: Dot, rows: int, vectors: int, lanes: int) -> None:
        super().__init__(phase, dot, rows, vectors, dot.depth)
        self.lanes = lanes

    def sums(self) -> Iterator[tuple[int, int, Expr]]:
        for row, vector, total in super().sums():
            while half := total.lanes // 2:
                total = self.phase.builder.let(total.pick(range(half)) + total.pick(range(half, 2 * half)))
            yield row, vector, total


class _PairedTile(Tile):
    """Each register has the sums of two rows by two columns. An odd row out is paired with itself."""

    def __init__(self, phase: Phase, dot: Dot, rows: int, vectors: int, lanes: int) -> None:
        super().__init__(phase, dot, ceil_divide(rows, 2), 2 * vectors, lanes)
        self.rows, self.vectors = rows, vectors

    def step(self, left: Callable[[int], Expr], right: Callable[[int], Expr], steps: int = 1) -> None:
        self.phase.keep_rolled()
        b, rows = self.phase.builder, [left(row).view("int64") for row in range(self.rows)]
        rows += rows[-1:] * (self.rows % 2)
        pairs = [b.let(shuffle(rows[row : row + 2], range(2))) for row in range(0, self.rows, 2)]
        for vector in range(self.vectors):
            columns, size = right(vector), 2 * self.dot.depth
            for half, (sums, pair) in product(range(2), zip(self._sums, pairs, strict=True)):
                total, factor = sums[2 * vector + half], columns.pick(range(half * size, (half + 1) * size))
                total.set(self.dot.step(self.phase, total.get(), pair, factor))

    def sums(self) -> Iterator[tuple[int, int, Expr]]:
        for row, vector in product(range(self.rows), range(self.vectors)):
            halves, first = self._sums[row // 2][2 * vector : 2 * vector + 2], row % 2 * 2
            yield row, vector, shuffle([x.get() for x in halves], [first, first + 1, first + 4, first + 5])


class _HalfTile(Tile):
    """Sums in float16, which are added to float32 totals on the stack, and start again, before they lose digits."""

    def __init__(self, phase: Phase, dot: Dot, rows: int, vectors: int, lanes: int) -> None:
        super().__init__(phase, dot, rows, vectors, lanes)
        b = phase.builder
        self._totals, self._terms = b.allocate("float32", rows * vectors * lanes), b.cell("int32", initial=0)
        with b.loop(rows * vectors) as slot:
            b.store(self._totals, slot * lanes + lane(lanes), literal(0, "float32"))

    def step(self, left: Callable[[int], Expr], right: Callable[[int], Expr], steps: int = 1) -> None:
        super().step(left, right, steps)
        self._terms.set(self._terms.get() + steps)
        with self.phase.builder.when(self._terms.get() >= _HALF_TERMS):
            super().spill(self.lanes, self._totals)
            for cell in (self._terms, *chain(*self._sums)):
                cell.set(literal(0, cell.buffer.dtype))

    def add(self, other: Tile) -> None:
        b, read = self.phase.builder, other.spill(self.lanes)
        with b.loop(self.rows) as row, b.loop(self.vectors) as vector:
            slot = (row * self.vectors + vector) * self.lanes + lane(self.lanes)
            b.store(self._totals, slot, b.load(self._totals, slot) + read(row, vector))

    def sums(self) -> Iterator[tuple[int, int, Expr]]:
        return ((row, vector, total.astype("float32")) for row, vector, total in super().sums())

    def spill(self, used_lanes: int, onto: Buffer | None = None) -> Callable[[Index, Index | int], Expr]:
        assert onto is None
        return super().spill(used_lanes, self._totals)
