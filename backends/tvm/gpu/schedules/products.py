"""Matrix products, and convolutions as products whose left matrix is gathered from the image as it is read.

A block brings a tile of each operand to shared memory, round by round along the depth, and each thread keeps a small
tile of sums in registers. Where there are too few results to fill the device, the block's threads also split the depth.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

from rabbet.backends.tvm.builder import Buffer, Cell, both
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.gpu.codegen.operands import factor, pixel, zero
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules.tilings import VECTOR, Problem, Tiling
from rabbet.backends.tvm.index import Index, Position, unflatten
from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.search.translation import Translation, parallel_extents
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide


@dataclass(frozen=True)
class Matrices:
    """An anchor as a batch of products. Each function takes the number in the batch, a row and a column."""

    left: Callable[[Index, Index, Index], Expr]
    right: Callable[[Index, Index, Index], Expr]
    result: Callable[[Index, Index, Index], Position]


def write_matmul(writer: Writer) -> None:
    problem, leading = Problem.of(writer.anchor), writer.anchor.output.shape[:-1]

    def place(batch: Index, row: Index, column: Index) -> Position:
        if problem.batch == 1:
            return (*unflatten(row, leading), column)
        return (*unflatten(batch, leading[:-1]), row, column)

    def right(batch: Index, row: Index, column: Index) -> Expr:
        return factor(writer, writer.anchor, 1, (*unflatten(batch, leading[:-1]), row, column))

    _write(writer, Matrices(lambda *at: factor(writer, writer.anchor, 0, place(*at)), right, place))


def write_conv(writer: Writer) -> None:
    """An implicit GEMM for each group: a row is a pixel of the result, and the depth is taps times channels."""
    pixels, filter_ = writer.anchor.output.shape[:-1], writer.anchor.inputs[1].shape[:-1]
    filters = Problem.of(writer.anchor).columns

    def left(group: Index, row: Index, step: Index) -> Expr:
        *tap, channel = unflatten(step, filter_)
        return pixel(writer, writer.anchor, unflatten(row, pixels), tap, group * filter_[-1] + channel)

    def right(group: Index, step: Index, column: Index) -> Expr:
        return factor(writer, writer.anchor, 1, (*unflatten(step, filter_), group * filters + column))

    def result(group: Index, row: Index, column: Index) -> Position:
        return (*unflatten(row, pixels), group * filters + column)

    _write(writer, Matrices(left, right, result))


def _write(writer: Writer, matrices: Matrices) -> None:
    assert writer.choice is not None
    if "search" not in writer.choice:
        _Block(writer, matrices).write()
        return
    from rabbet.backends.tvm.search.space import scheduled

    nest = Problem.of(writer.anchor).nest(writer.target)
    loops = scheduled(nest, writer.choice["search"])
    _Searched(nest, writer, matrices, parallel_extents(loops)).write(loops)


class _Searched(Translation):
    """The product in loops that MetaSchedule chose. The nest's extents are rounded up, and its edges are guarded."""

    def __init__(self, nest: Nest, writer: Writer, matrices: Matrices, extents: dict[str, int]) -> None:
        tags = ("blockIdx.x", "threadIdx.x")
        numbers = writer.builder.grid(*(extents.get(tag, 1) for tag in tags))
        super().__init__(nest, writer.builder, zero(writer.anchor), dict(zip(tags, numbers, strict=True)))
        self._writer, self._matrices, self._problem = writer, matrices, Problem.of(writer.anchor)

    def _element(self, read: Callable[..., Expr], batch: Index, at: Position, extents: tuple[int, int]) -> Expr:
        inside = both(*map(self.builder.less, at, extents))
        return self.builder.choose(inside, partial(read, batch, *at), partial(zero, self._writer.anchor), 1)

    def left(self, position: Position) -> Expr:
        batch, row, _, step = position
        return self._element(self._matrices.left, batch, (row, step), (self._problem.rows, self._problem.depth))

    def right(self, position: Position) -> Expr:
        batch, _, _, step, column = position
        return self._element(self._matrices.right, batch, (step, column), (self._problem.depth, self._problem.columns))

    def step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        return self._writer.math.multiply_add(left, right, total)

    def finish(self, position: Position, total: Expr) -> None:
        (batch, row, _, column), less = position, self.builder.less
        with self.builder.when(both(less(row, self._problem.rows), less(column, self._problem.columns))):
            self._writer.write(self._matrices.result(batch, row, column), total)

    def shared(self, size: int) -> Buffer:
        return self._writer.builder.shared(zero(self._writer.anchor).dtype, size)

    def barrier(self) -> None:
        self._writer.builder.barrier()


class _Block:
    """The product as one of `tilings`, from the view of one block of threads."""

    def __init__(self, writer: Writer, matrices: Matrices) -> None:
        assert writer.choice is not None
        self.writer, self.builder, self.matrices = writer, writer.builder, matrices
        self.problem, self.tiling = Problem.of(writer.anchor), Tiling(**writer.choice)
        self.rows, self.columns, self.depth = self.tiling.block
        self.zero = zero(writer.anchor)
        blocks = self.tiling.blocks(self.problem)
        block, self.thread = self.builder.grid(prod(blocks), self.tiling.threads)
        self.batch, down, across = unflatten(block, blocks)
        self.top, self.side = down * self.rows, across * self.columns
        self.slice, down, across = unflatten(self.thread, (self.tiling.slices, self.tiling.down, self.tiling.across))
        # Neighbouring threads take neighbouring rows and vectors of columns, which lie in different banks.
        self.own_rows = [down + row * self.tiling.down for row in range(self.tiling.rows)]
        self.own_columns = [
            (across + column // VECTOR * self.tiling.across) * VECTOR + column % VECTOR
            for column in range(self.tiling.columns)
        ]
        self.shared = self.builder.shared(self.zero.dtype, self.tiling.shared_elements)

    def write(self) -> None:
        builder, rounds = self.builder, ceil_divide(self.problem.depth, self.depth)
        sums = [[builder.cell(self.zero.dtype, 1, self.zero) for _ in self.own_columns] for _ in self.own_rows]
        staged = [builder.cell(self.zero.dtype, 1, value) for value in self._fetch(Index(0))]
        with builder.loop(rounds) as round_:
            self._share(staged)
            builder.barrier()
            # The next round's loads are in flight while this one is summed.
            if possibly(rounds > 1):
                with builder.below(round_, rounds - 1) as before:
                    for cell, value in zip(staged, self._fetch((before + 1) * self.depth), strict=True):
                        cell.set(value)
            self._multiply(sums)
            builder.barrier()
        self._finish(sums)

    def _left_at(self, row: Index, step: Index) -> Index:
        return row * (self.depth + VECTOR) + step

    def _right_at(self, step: Index, column: Index) -> Index:
        return step * self.columns + column + self.rows * (self.depth + VECTOR)

    def _vectors(self, height: int, width: int) -> Iterator[tuple[Index, Index]]:
        """Where this thread's vectors start in a tile. If there are more threads than vectors, some lie below it."""
        for first in range(0, height * width // VECTOR, self.tiling.threads):
            row, vector = divmod(self.thread + first, width // VECTOR)
            yield row, vector * VECTOR

    def _fetch(self, start: Index) -> list[Expr]:
        """This thread's share of the operands' tiles, with zeros beyond the matrices' edges."""
        problem, less, values = self.problem, self.builder.less, []
        operands = (
            (self.matrices.left, (self.rows, self.depth), (self.top, start), (problem.rows, problem.depth)),
            (self.matrices.right, (self.depth, self.columns), (start, self.side), (problem.depth, problem.columns)),
        )
        for read, tile, corner, extents in operands:
            for down, across in self._vectors(*tile):
                for row, column in ((corner[0] + down, corner[1] + across + step) for step in range(VECTOR)):
                    inside = both(less(down, tile[0]), less(row, extents[0]), less(column, extents[1]))
                    element = partial(read, self.batch, row, column)
                    values.append(self.builder.choose(inside, element, lambda: self.zero, 1))
        return values

    def _share(self, staged: list[Cell]) -> None:
        builder, cells = self.builder, iter(staged)
        for at, tile in ((self._left_at, (self.rows, self.depth)), (self._right_at, (self.depth, self.columns))):
            for row, column in self._vectors(*tile):
                with builder.when(builder.less(row, tile[0])), builder.vectorized_stores():
                    for step in range(VECTOR):
                        builder.store(self.shared, at(row, column + step), next(cells).get())

    def _multiply(self, sums: list[list[Cell]]) -> None:
        builder, tiling = self.builder, self.tiling
        with builder.loop(tiling.depth // VECTOR) as vector:
            steps = [(vector * tiling.slices + self.slice) * VECTOR + step for step in range(VECTOR)]
            lefts = [[builder.load(self.shared, self._left_at(row, k)) for k in steps] for row in self.own_rows]
            rights = [[builder.load(self.shared, self._right_at(k, j)) for k in steps] for j in self.own_columns]
            for cells, left in zip(sums, lefts, strict=True):
                for cell, right in zip(cells, rights, strict=True):
                    total = cell.get()
                    for x, y in zip(left, right, strict=True):
                        total = self.writer.math.multiply_add(x, y, total)
                    cell.set(total)

    def _finish(self, sums: list[list[Cell]]) -> None:
        """Write the results. The slices' sums meet in shared memory, so the epilogue is one short, coalesced loop."""
        builder, size = self.builder, self.rows * self.columns
        with builder.vectorized_stores():
            for row, cells in zip(self.own_rows, sums, strict=True):
                for column, cell in zip(self.own_columns, cells, strict=True):
                    builder.store(self.shared, self.slice * size + row * self.columns + column, cell.get())
        builder.barrier()
        vector = VECTOR if self.problem.columns % VECTOR == 0 and size >= VECTOR * self.tiling.threads else 1
        with builder.loop(-(-size // (vector * self.tiling.threads))) as turn:
            first = (turn * self.tiling.threads + self.thread) * vector
            row, column = divmod(first, self.columns)
            row, column = self.top + row, self.side + column
            inside = builder.less(first, size), builder.less(row, self.problem.rows)
            with builder.when(both(*inside, builder.less(column, self.problem.columns))), builder.vectorized_stores():
                for step in range(vector):
                    total, *others = (
                        builder.load(self.shared, first + step + i * size) for i in range(self.tiling.slices)
                    )
                    for other in others:
                        total = builder.let(self.writer.math.add(total, other))
                    self.writer.write(self.matrices.result(self.batch, row, column + step), total)
