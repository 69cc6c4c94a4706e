"""The loop nest of every matrix product and convolution.

The right operand is packed into panels, each as wide as a register tile, in the order in which a tile reads it. An item
is one panel against one chunk of rows; a chunk is sized so that it stays in the second-level cache while the panels
pass. Meanwhile the next panel is prefetched, which hides the wait for weights that come from main memory, and so is
the next chunk.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Protocol

import numpy as np

from rabbet.backends.tvm.cpu.codegen.writer import Block, Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import DepthDot, Dot
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem
from rabbet.backends.tvm.cpu.schedules.tiles import Columns, Tile, tile_shapes
from rabbet.backends.tvm.expr import Expr, bits, literal, shuffle
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, flatten, lane, unflatten
from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.search.translation import Translation, parallel_extents
from rabbet.graph import NDArray, Value
from rabbet.graph.conditions import possibly, provably
from rabbet.graph.dims import ceil_divide, divide, estimate, is_open, known_divisor, maximum, minimum

_CHUNK_BYTES = 256 * 1024
_CACHED_WEIGHT_BYTES = 128 * 1024
_CACHED_TENSOR_BYTES = 1024 * 1024
# It takes this many independent sums to keep the multipliers busy.
_BUSY_SUMS, _LONG_DEPTH = 8, 64
# A sum of an open length is taken in pieces of this many terms, as one running sum would lose digits.
_PIECE = 256
# Tiles are fitted to at least this many rows where their number is open.
_FEW_ROWS = 48
# But rows that come in multiples of this many or more, as for each image of a batch, are fitted as they are.
_REGULAR_ROWS = 8


class Step(Protocol):
    def __call__(
        self, tile: Tile, tap: Position, k: Index, count: int, right: Callable[[int], Expr] | None = None
    ) -> None:
        """Add so many steps to a tile's sums, at a tap and a place in the depth. `right` reads other weights."""


Prefetch = Callable[[Index], None]
"""What a tile asks the cache for at each of its steps."""
Sums = Callable[[Index, Index | int], Expr]
"""Reads a tile's sums from the stack, by row and vector."""


@dataclass(frozen=True)
class Strip:
    """Tiles that meet one panel in turn, by their numbers from `first` to `end`."""

    batch: Index
    panel: Index
    first: Index
    end: Index
    locate: Callable[[Index], tuple[Index, Block]]
    """Gives the first row of a tile's run, and its block of that run's rows."""
    prefetch: Callable[[Index, Index], Prefetch]
    """Is given a tile's number and its first row, before it starts."""


class Gemm:
    spare_registers = 0
    """What a step needs beside its operands."""
    fewest_tiles = 8
    """How many share each panel's way from main memory, however deep their rows."""

    def __init__(self, writer: Writer, dot: Dot, problem: Problem) -> None:
        self.dot, self.problem = dot, problem
        self.steps = ceil_divide(problem.depth, dot.depth)
        lanes = 1 if isinstance(dot, DepthDot) else writer.lanes(dot.total)
        fewest = writer.least(problem.columns, lanes)
        lanes = Columns.lanes_for(fewest, lanes)
        # Tiles that cross runs need an address register for each row; tiles that do not may leave some rows to repeat.
        self.run = problem.run if estimate(problem.run) >= 24 else problem.rows
        is_even = not (problem.run and self.run != problem.run) and (not is_open(self.run) or provably(self.run >= 12))
        shapes = tile_shapes(
            self._fitted_rows,
            -(-(estimate(problem.columns) if fewest >= lanes else 1) // lanes),
            estimate(prod(problem.taps) * self.steps),
            writer.machine.registers - max(dot.depth == 4, self.spare_registers),
            most_rows=12 if is_even else 8,
            spare=problem.sums_rows,
            dot=dot,
        )
        self.height, vectors = writer.knob("tile", shapes)
        self.columns = Columns(problem.columns, lanes, vectors, min(fewest, lanes))
        self._vectors = vectors + problem.sums_rows
        self.step_size = self._vectors * lanes * dot.depth
        self.panel_size = prod(problem.taps) * self.steps * self.step_size

    @property
    def layout(self) -> str:
        return f"{self.dot} {self.columns} {self.problem.taps} {self.problem.depth} {self.problem.sums_rows}"

    @property
    def work(self) -> int:
        vectors = self.problem.batches * self._tiles * self.height * self.columns.panels * self.columns.vectors
        return vectors * (prod(self.problem.taps) * self.steps + 8)

    @property
    def _fitted_rows(self) -> int:
        is_regular = not is_open(self.run) or known_divisor(self.run) >= _REGULAR_ROWS
        return estimate(self.run) if is_regular else max(estimate(self.run), _FEW_ROWS)

    @property
    def _tiles(self) -> int:
        return divide(self.problem.rows, self.run) * ceil_divide(self.run, self.height)

    def pack(self, w: NDArray) -> NDArray:
        """`[batches, taps, depth, columns]` as `[batches, panels, taps, steps, a panel's columns, a step's depth]`."""
        w = self.columns.arrange(w)
        if self.problem.sums_rows:
            w = np.concatenate([w, np.ones((*w.shape[:-1], self.columns.lanes), w.dtype)], axis=-1)
        if short := -w.shape[2] % self.dot.depth:
            w = np.pad(w, ((0, 0), (0, 0), (0, short), (0, 0), (0, 0)))
        return w.reshape(*w.shape[:2], self.steps, self.dot.depth, *w.shape[3:]).transpose(0, 4, 1, 2, 5, 3)

    def packed(self, writer: Writer, layout: str, arranged: Callable[..., NDArray], *constants: Value) -> Memory:
        """The right operand in panels. `arranged` makes what `pack` takes of the constants."""
        return writer.packed(layout, self.dot.right, lambda *data: self.pack(arranged(*data)), *constants)

    def write(self, writer: Writer, operands: Operands) -> None:
        problem, columns = self.problem, self.columns
        extents = (problem.batches, problem.rows, columns.panels, columns.vectors, prod(problem.taps), self.steps)
        nest = Nest(*extents, "cpu", writer.threads, writer.machine.registers - 2)
        if problem.sums_rows or problem.piece or not self.dot.is_searchable or (loops := writer.searched(nest)) is None:
            self._write_own(writer, operands)
            return
        with writer.phase(parallel_extents(loops).get("parallel", 1), prod(extents)) as phase:
            _Searched(nest, phase, self, operands).write(loops)

    def _write_own(self, writer: Writer, operands: Operands) -> None:
        rows = self.problem.rows
        if not (is_open(rows) and estimate(rows) == 1 and self.height > 1):
            self._write_tiles(writer, operands)
            return
        # An open batch is most often 1, which a tile of one row does in less time.
        single = copy(self)
        single.height = 1
        with writer.only_if(rows == 1):
            single._write_tiles(writer, operands)
        with writer.only_if(rows > 1):
            self._write_tiles(writer, operands)

    def _write_tiles(self, writer: Writer, operands: Operands) -> None:
        problem, panels = self.problem, self.columns.panels
        tiles_a_run, tiles = ceil_divide(self.run, self.height), self._tiles
        chunk = self._chunk(writer, tiles)
        chunks = ceil_divide(tiles, chunk)
        with writer.phase(problem.batches * chunks * panels, self.work) as phase:
            rest, panel = divmod(phase.item, panels)
            batch, which = divmod(rest, chunks)
            first, end = phase.part_bounds(which, chunk, tiles)

            def locate(number: Index) -> tuple[Index, Block]:
                run, within = (ZERO, number) if self.run == problem.rows else divmod(number, tiles_a_run)
                return run * self.run, phase.block(within, self.height, self.run)

            def prefetch(number: Index, row: Index) -> Prefetch:
                weights = self._start(operands, batch, panel)
                ahead = self._prefetcher(phase, operands.right, weights, number - first, chunk)
                self._prefetch_rows(phase, operands, row, panel, chunk)
                return ahead

            self._write_strip(phase, operands, Strip(batch, panel, first, end, locate, prefetch))

    def write_panels(self, phase: Phase, operands: Operands) -> None:
        """The whole product, on one thread."""
        with phase.builder.loops((self.problem.batches, self.columns.panels)) as (batch, panel):
            self.write_panel(phase, operands, batch, panel)

    def write_panel(
        self, phase: Phase, operands: Operands, batch: Index, panel: Index, only: tuple[Index, int] | None = None
    ) -> None:
        """One panel against all rows, or `only` against those of a single run that have a start and a number."""
        first, runs, length = (only[0], 1, only[1]) if only else (ZERO, divide(self.problem.rows, self.run), self.run)
        extents = runs, ceil_divide(length, self.height)

        def locate(number: Index) -> tuple[Index, Block]:
            run, within = unflatten(number, extents)
            return first + run * length, phase.block(within, self.height, length)

        def prefetch(number: Index, row: Index) -> Prefetch:
            return self._prefetcher(phase, operands.right, self._start(operands, batch, panel), number, prod(extents))

        self._write_strip(phase, operands, Strip(batch, panel, ZERO, Index.of(prod(extents)), locate, prefetch))

    def _write_strip(self, phase: Phase, operands: Operands, strip: Strip) -> None:
        with phase.builder.loop(strip.first, strip.end) as number:
            run, block = strip.locate(number)
            ahead = strip.prefetch(number, run + block.start)
            self.write_tile(phase, operands, (strip.batch, run, strip.panel), block, ahead)

    def write_tile(
        self, phase: Phase, operands: Operands, place: Position, block: Block, prefetch: Prefetch = lambda step: None
    ) -> None:
        """One register tile: at a batch, the first row of a run, and a panel, for a block of that run's rows."""
        sums = self._sum(phase, operands, place, self._stepper(phase, operands, place, block, prefetch))
        self._finish_rows(phase, operands, place, block, sums)

    def _new_tile(self, phase: Phase, operands: Operands, place: Position) -> Tile:
        """Its sums start from the `addends`. `_finish` takes those off again, and LLVM cancels the two steps."""
        (batch, _, panel), columns = place, self.columns
        tile = Tile.of(phase, self.dot, self.height, self._vectors, columns.lanes)
        for vector in range(columns.vectors):
            if addends := self._addends(phase, operands, batch, self._column(phase, panel, Index(vector), 1)):
                tile.start(vector, phase.builder.let(reduce(phase.math.add, addends)))
        return tile

    def _addends(self, phase: Phase, operands: Operands, batch: Index, column: Index) -> Sequence[Expr]:
        are_columns = self.dot.rows == 1 and self.columns.lanes == self.columns.used_lanes
        return operands.addends(phase, batch, column) if are_columns else ()

    def _finish_rows(self, phase: Phase, operands: Operands, place: Position, block: Block, sums: Sums) -> None:
        b, together = phase.builder, self._together(phase.writer, operands)
        # Rows are innermost, so that what the epilogue needs for a column is prepared once.
        with b.loop(self.columns.vectors // together) as number, b.loop(block.count) as row:
            self._finish(phase, operands, place, block, sums, row, number * together, together)

    def _finish(
        self,
        phase: Phase,
        operands: Operands,
        place: Position,
        block: Block,
        sums: Sums,
        row: Index,
        first: Index,
        count: int,
    ) -> None:
        """Take some neighbouring vectors of one of a tile's rows through the epilogue."""
        (batch, run, panel), columns = place, self.columns
        total = shuffle([sums(row, first + vector) for vector in range(count)], range(count * columns.used_lanes))
        row_sum = sums(row, columns.vectors).pick([0]) if self.problem.sums_rows else None
        column = self._column(phase, panel, first, count)
        total = reduce(phase.math.subtract, reversed(self._addends(phase, operands, batch, column)), total)
        operands.finish(phase, batch, run + block.existing(row), column, total, row_sum)

    def _column(self, phase: Phase, panel: Index, first: Index, vectors: int) -> Index:
        """The columns of some neighbouring vectors of a panel."""
        lanes = self.columns.used_lanes
        return self.columns.column(phase, panel * self.columns.vectors + first) - lane(lanes) + lane(vectors * lanes)

    def _together(self, writer: Writer, operands: Operands) -> int:
        """How many of a row's vectors go through the epilogue as one, so that its long chains of steps overlap."""
        columns = self.columns
        # Vectors that are moved back are no longer neighbours.
        if not operands.takes_wide or is_open(columns.count) or columns.count % (columns.vectors * columns.lanes):
            return 1
        return writer.knob("together", [n for n in (4, 2, 1) if columns.vectors % n == 0])

    def _start(self, operands: Operands, batch: Index, panel: Index) -> Index:
        return (operands.right_batch(batch) * self.columns.panels + panel) * self.panel_size

    def _stepper(self, phase: Phase, operands: Operands, place: Position, block: Block, prefetch: Prefetch) -> Step:
        (batch, run, panel), width = place, self.columns.lanes * self.dot.depth
        rows, weights = [run + block[row] for row in range(self.height)], self._start(operands, batch, panel)

        def step(tile: Tile, tap: Position, k: Index, count: int, right: Callable[[int], Expr] | None = None) -> None:
            number = flatten((*tap, k), (*self.problem.taps, self.steps))
            start, depth = weights + number * self.step_size, k * self.dot.depth + lane(self.dot.depth * count)
            if right is None:
                prefetch(number)
            tile.step(
                lambda row: operands.left.read(phase, batch, rows[row], tap, depth),
                right or (lambda vector: phase.load(operands.right, start + vector * width + lane(width))),
                count,
            )

        return step

    def _sum(self, phase: Phase, operands: Operands, place: Position, step: Step) -> Sums:
        b, taps, lanes, vectors = phase.builder, self.problem.taps, self.columns.lanes, self._vectors

        def add_up(first: IndexLike, end: IndexLike) -> Tile:
            """A small tile would wait for its own sums, so several take the steps in turn."""
            ways = max(1, _BUSY_SUMS // (self.height * vectors)) if provably(self.steps >= _LONG_DEPTH) else 1
            others = [Tile.of(phase, self.dot, self.height, vectors, lanes) for _ in range(ways - 1)]
            tile = self._new_tile(phase, operands, place)
            count = self.dot.steps_a_load if possibly(self.steps >= self.dot.steps_a_load) else 1
            length, stride = Index.of(end) - first, ways * count
            turns, rest = divmod(length, stride) if stride > 1 else (length, ZERO)
            with b.loops(taps) as tap:
                with b.loop(turns) as turn:
                    for way, part in enumerate((tile, *others)):
                        step(part, tap, turn * stride + way * count + first, count)
                if rest != ZERO:
                    with b.loop(turns * stride + first, end) as k:
                        step(tile, tap, k, 1)
            for other in others:
                tile.add(other)
            self._extra_steps(phase, self._start(operands, place[0], place[2]), partial(step, tile))
            return tile

        size = self.problem.piece or (_PIECE if is_open(self.steps) else 0)
        if not (size and self.dot.total == "float32" and possibly(self.steps > size)):
            return add_up(0, self.steps).spill(self.columns.used_lanes)
        totals = b.allocate(self.dot.total, count := self.height * self.step_size)
        with b.loop(count // lanes) as vector:
            b.store(totals, vector * lanes + lane(lanes), literal(0, self.dot.total))
        with b.loop(ceil_divide(self.steps, size)) as piece:
            first = b.variable(b.render(piece * size), 0, self.steps)
            end = b.variable(b.let(b.render(first + size)).at_most(b.size(self.steps)), 0, self.steps)
            return add_up(first, end).spill(self.columns.used_lanes, totals)

    def _extra_steps(self, phase: Phase, weights: Index, step: Callable[..., None]) -> None:
        """Take the steps that the panel which starts at `weights` leaves out, if it is packed so."""

    def _chunk(self, writer: Writer, tiles: int) -> int:
        """How many tiles of rows meet each panel in turn."""
        tile_bytes = self.height * self.problem.depth * (bits(self.dot.left) // 8)
        # Small weights stay cached whatever the order, and the results are then best written row after row.
        room = _CHUNK_BYTES if self.has_large_weights else _CHUNK_BYTES // 16
        room = writer.knob("chunk_bytes", [room, room // 4, room * 4])
        room = max(room, self.fewest_tiles * estimate(tile_bytes)) if self._weight_bytes > _CHUNK_BYTES * 16 else room
        items = self.problem.batches * self.columns.panels
        enough = ceil_divide(4 * writer.threads, items) if writer.threads > 1 else 1
        chunks = maximum(ceil_divide(tiles * tile_bytes, room), enough)
        return maximum(ceil_divide(tiles, minimum(chunks, tiles)), 1)

    @property
    def has_large_weights(self) -> bool:
        return self._weight_bytes > _CACHED_WEIGHT_BYTES

    @property
    def _weight_bytes(self) -> int:
        return estimate(self.columns.panels * self.panel_size) * bits(self.dot.right) // 8

    def _prefetch_rows(self, phase: Phase, operands: Operands, row: Index, panel: Index, chunk: int) -> None:
        """A tile takes short pieces of several rows, which the processor's own prefetcher does not foresee."""
        b, problem, columns = phase.builder, self.problem, self.columns
        if problem.batches != 1 or is_open(problem.depth, problem.columns):
            return
        total = problem.rows * (problem.depth * bits(self.dot.left) + problem.columns * bits(self.dot.total)) // 8
        helps = possibly(total > _CACHED_TENSOR_BYTES) and self.height > 1
        if not phase.writer.knob("prefetch_rows", [helps, not helps]):
            return

        def fetch(memory: Memory, start: Expr, length: int) -> None:
            phase.prefetch_run(memory, start, ceil_divide(length, memory.line))

        def share_of_next_chunk(memory: Memory, width: int) -> None:
            share = ceil_divide(self.height * width, columns.panels)
            fetch(memory, b.render((row + chunk * self.height) * width + panel * share), share)

        if operands.dense_left is not None:
            share_of_next_chunk(operands.dense_left, problem.depth)
        for memory in operands.dense_results:
            if not self.has_large_weights:
                share_of_next_chunk(memory, problem.columns)
                continue
            # The next chunk's results would not fit the cache. The tile's own arrive while it sums.
            width = columns.vectors * columns.lanes
            for number in range(self.height):
                fetch(memory, b.render((row + number) * problem.columns + (panel + 1) * width - 1), width)

    def _prefetcher(
        self, phase: Phase, right: Memory, weights: Index, tile: Index, tiles: int, steps: int | None = None
    ) -> Prefetch:
        """What a tile does at each step so that the chunk's tiles together bring in the next panel.

        With `steps`, they meet a panel in blocks of so many, and bring in the next block.
        """
        itemsize = bits(self.dot.right) // 8
        total = self.problem.batches * self.columns.panels * self.panel_size * itemsize
        helps = estimate(total) > _CACHED_WEIGHT_BYTES and (is_open(tiles) or tiles > 1) and self.height > 1
        if not phase.writer.knob("prefetch", [helps, not helps]):
            return lambda step: None
        b, steps = phase.builder, prod(self.problem.taps) * self.steps if steps is None else steps
        size = steps * self.step_size
        stride = b.size(minimum(right.line, ceil_divide(self.step_size, tiles)))
        start = b.let(b.render(tile) * b.size(steps))
        return lambda step: phase.prefetch(
            right, weights + size + b.variable((start + b.render(step)) * stride, 0, size)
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
        element = self._operands.left.read(self._phase, batch, row, unflatten(tap, gemm.problem.taps), depth)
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
