"""The loop nest of every matrix product and convolution.

The right operand is packed into panels, each as wide as a register tile, in the order in which a tile reads it. An item
is one panel against one chunk of rows; a chunk is sized so that it stays in the second-level cache while the panels
pass. Meanwhile the next panel is prefetched, which hides the wait for weights that come from main memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.tiles import Columns, Tile, tile_shapes
from rabbet.backends.tvm.expr import Expr, bits, literal
from rabbet.backends.tvm.index import Index, Position, flatten, lane, unflatten
from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.search.translation import Translation, parallel_extents
from rabbet.backends.tvm.sizes import about, is_open, larger, least, present, smaller
from rabbet.graph import NDArray, Shape

_CHUNK_BYTES = 256 * 1024
_CACHED_WEIGHT_BYTES = 128 * 1024
_CACHE_LINE = 64


@dataclass(frozen=True)
class Problem:
    """`batches` products of `[rows, *taps, depth]` and `[*taps, depth, columns]`."""

    batches: int
    rows: int
    taps: Shape
    depth: int
    columns: int
    run: int = 0
    """If not 0, rows are evenly spaced in memory only within runs of this many."""
    sums_rows: bool = False
    """Whether each row's plain sum is wanted too. It is the product with one more vector, of ones."""


@dataclass(frozen=True)
class Operands:
    left: Callable[[Phase, Index, Index, Position, Index], Expr]
    """Reads the left operand, by its batch, row, tap and place in the depth."""
    right: Memory
    finish: Callable[[Phase, Index, Index, Index, Expr, Expr | None], None]
    """Is given a batch, a row and a column, their sum, and the row's plain sum."""
    right_batch: Callable[[Index], Index] = lambda batch: batch


class Gemm:
    def __init__(self, writer: Writer, dot: Dot, problem: Problem) -> None:
        self.dot, self.problem = dot, problem
        self.steps = -(-problem.depth // dot.depth)
        lanes = Columns.lanes_for(least(problem.columns), writer.lanes(dot.total))
        # Tiles that cross runs need an address register for each row; tiles that do not may leave some rows to repeat.
        self.run = problem.run if least(problem.run) >= 24 else problem.rows
        shapes = tile_shapes(
            least(self.run),
            -(-least(problem.columns) // lanes),
            present(prod(problem.taps) * self.steps),
            writer.machine.registers - (dot.depth == 4),
            most_rows=8 if problem.run and self.run != problem.run else 12,
            spare=problem.sums_rows,
        )
        self.height, vectors = writer.knob("tile", shapes)
        self.columns = Columns(problem.columns, lanes, vectors)
        self.step_size = (vectors + problem.sums_rows) * lanes * dot.depth
        self.panel_size = prod(problem.taps) * self.steps * self.step_size

    @property
    def layout(self) -> str:
        return f"{self.dot} {self.columns} {self.problem.taps} {self.problem.depth} {self.problem.sums_rows}"

    def pack(self, w: NDArray) -> NDArray:
        """`[batches, taps, depth, columns]` as `[batches, panels, taps, steps, a panel's columns, a step's depth]`."""
        w = self.columns.arrange(w)
        if self.problem.sums_rows:
            w = np.concatenate([w, np.ones((*w.shape[:-1], self.columns.lanes), w.dtype)], axis=-1)
        if short := -w.shape[2] % self.dot.depth:
            w = np.pad(w, ((0, 0), (0, 0), (0, short), (0, 0), (0, 0)))
        return w.reshape(*w.shape[:2], self.steps, self.dot.depth, *w.shape[3:]).transpose(0, 4, 1, 2, 5, 3)

    def write(self, writer: Writer, operands: Operands) -> None:
        problem, columns = self.problem, self.columns
        extents = (problem.batches, problem.rows, columns.panels, columns.vectors, prod(problem.taps), self.steps)
        nest = Nest(*extents, "cpu", writer.threads, writer.machine.registers - 2)
        if problem.sums_rows or (loops := writer.searched(nest)) is None:
            self._write_own(writer, operands)
            return
        with writer.phase(parallel_extents(loops).get("parallel", 1), prod(extents)) as phase:
            _Searched(nest, phase, self, operands).write(loops)

    def _write_own(self, writer: Writer, operands: Operands) -> None:
        problem, panels = self.problem, self.columns.panels
        tiles_a_run = -(-self.run // self.height)
        tiles = problem.rows // self.run * tiles_a_run
        chunk = self._chunk(writer, tiles)
        chunks = -(-tiles // chunk)
        steps = prod(problem.taps) * self.steps
        work = problem.batches * tiles * panels * self.height * self.columns.vectors * (steps + 8)
        with writer.phase(problem.batches * chunks * panels, work) as phase:
            rest, panel = divmod(phase.item, panels)
            batch, which = divmod(rest, chunks)
            with phase.part(which, chunk, tiles) as (first, number):
                if self.run == problem.rows:
                    top = phase.block_start(number, self.height, self.run)
                else:
                    run, within = divmod(number, tiles_a_run)
                    top = run * self.run + phase.block_start(within, self.height, self.run)
                weights = self._start(operands, batch, panel)
                ahead = self._prefetcher(phase, operands.right, weights, number - first, chunk)
                self.write_tile(phase, operands, (batch, top, panel), ahead)

    def write_tile(
        self, phase: Phase, operands: Operands, place: Position, prefetch: Callable[[Index], None] = lambda step: None
    ) -> None:
        """One register tile, at a batch, a first row and a panel."""
        b, (batch, top, panel) = phase.builder, place

        def left(row: int, tap: Position, k: Index) -> Expr:
            return operands.left(phase, batch, top + row, tap, k)

        tile = self._sum(phase, left, operands.right, self._start(operands, batch, panel), prefetch)
        result = tile.spill(self.columns.used_lanes)
        # Rows are innermost, so that what the epilogue needs for a column is prepared once.
        with b.loop(self.columns.vectors) as vector, b.loop(self.height) as row:
            column = self.columns.column(phase, panel * self.columns.vectors + vector)
            row_sum = result(row, self.columns.vectors) if self.problem.sums_rows else None
            operands.finish(phase, batch, top + row, column, result(row, vector), row_sum)

    def _start(self, operands: Operands, batch: Index, panel: Index) -> Index:
        return (operands.right_batch(batch) * self.columns.panels + panel) * self.panel_size

    def _sum(
        self,
        phase: Phase,
        left: Callable[[int, Position, Index], Expr],
        right: Memory,
        weights: Index,
        prefetch: Callable[[Index], None],
    ) -> Tile:
        width = self.columns.lanes * self.dot.depth
        tile = Tile(phase, self.dot, self.height, self.step_size // width, self.columns.lanes)
        with phase.builder.loops((*self.problem.taps, self.steps)) as counters:
            step = flatten(counters, (*self.problem.taps, self.steps))
            prefetch(step)
            tile.step(
                lambda row: left(row, counters[:-1], counters[-1] * self.dot.depth + lane(self.dot.depth)),
                lambda vector: phase.load(right, weights + step * self.step_size + vector * width + lane(width)),
            )
        return tile

    def _chunk(self, writer: Writer, tiles: int) -> int:
        """How many tiles of rows meet each panel in turn."""
        weight_bytes = self.columns.panels * self.panel_size * bits(self.dot.right) // 8
        tile_bytes = self.height * self.problem.depth * bits(self.dot.left) // 8
        # Small weights stay cached whatever the order, and the results are then best written row after row.
        room = _CHUNK_BYTES // 16 if about(weight_bytes) <= _CACHED_WEIGHT_BYTES else _CHUNK_BYTES
        room = writer.knob("chunk_bytes", [room, room // 4, room * 4])
        items = self.problem.batches * self.columns.panels
        chunks = larger(-(-tiles * tile_bytes // room), -(-4 * writer.threads // items) if writer.threads > 1 else 1)
        return -(-tiles // smaller(chunks, tiles))

    def _prefetcher(
        self, phase: Phase, right: Memory, weights: Index, tile: Index, tiles: int
    ) -> Callable[[Index], None]:
        """What a tile does at each step so that the chunk's tiles together bring in the next panel."""
        itemsize = bits(self.dot.right) // 8
        total = self.problem.batches * self.columns.panels * self.panel_size * itemsize
        helps = about(total) > _CACHED_WEIGHT_BYTES and (is_open(tiles) or tiles > 1)
        if not phase.writer.knob("prefetch", [helps, not helps]):
            return lambda step: None
        b, steps = phase.builder, self.panel_size // self.step_size
        stride = b.size(smaller(_CACHE_LINE // itemsize, -(-self.step_size // tiles)))
        start = b.let(b.render(tile) * b.size(steps))
        return lambda step: phase.prefetch(
            right, weights + self.panel_size + b.variable((start + b.render(step)) * stride, 0, self.panel_size)
        )


class _Searched(Translation):
    """The same product, on the same packed weights, in loops that MetaSchedule chose."""

    def __init__(self, nest: Nest, phase: Phase, gemm: Gemm, operands: Operands) -> None:
        zero = literal(0, gemm.dot.total).spread(gemm.columns.lanes)
        super().__init__(nest, phase.builder, zero, {"parallel": phase.item})
        self._phase, self._gemm, self._operands = phase, gemm, operands

    def left(self, position: Position) -> Expr:
        (batch, row, tap, step), gemm = position, self._gemm
        depth = step * gemm.dot.depth + lane(gemm.dot.depth)
        element = self._operands.left(self._phase, batch, row, unflatten(tap, gemm.problem.taps), depth)
        return gemm.dot.spread(self._phase, element, gemm.columns.lanes)

    def right(self, position: Position) -> Expr:
        width = self._gemm.columns.lanes * self._gemm.dot.depth
        vector = flatten((self._operands.right_batch(position[0]), *position[1:]), self.shapes["right"])
        return self._phase.load(self._operands.right, vector * width + lane(width))

    def step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        return self._gemm.dot.step(self._phase, total, left, right)

    def finish(self, position: Position, total: Expr) -> None:
        (batch, row, panel, vector), columns = position, self._gemm.columns
        column = columns.column(self._phase, panel * columns.vectors + vector)
        self._operands.finish(self._phase, batch, row, column, total.pick(range(columns.used_lanes)), None)
