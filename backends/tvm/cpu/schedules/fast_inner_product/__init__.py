"""Float32 products that keep a core's adders busy too, by Winograd's fast inner product.

`x1 * w1 + x2 * w2` is `(x1 + w2) * (x2 + w1)`, less the crossed products `x1 * x2` and `w1 * w2`, which are summed once
for a row and once for a column. So two terms take two additions and one multiply-add. A step takes a pair of terms so,
and a third as it is. Where adders and multipliers are separate, that takes the time of two plain terms.

It rounds as little as plain sums only if `x` and `w` are of one size throughout, so both are scaled by powers of two
(rows.py, weights.py). What is still uneven then, or is not finite, is summed plainly: a row of `x`, or all of `w`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.fast_inner_product.rows import ScaledRows
from rabbet.backends.tvm.cpu.schedules.fast_inner_product.weights import Layout
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem
from rabbet.backends.tvm.cpu.schedules.tiles import Columns, Tile
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, lane
from rabbet.backends.tvm.stack import tirx
from rabbet.graph import NDArray
from rabbet.graph.dims import ceil_divide, estimate, is_open, maximum

# The sums take this share of the plain time. Scaling a row costs what so many columns gain, and so many more weights.
_SUMS_COST = 0.75
_UNPAID_COLUMNS, _UNPAID_WEIGHTS = 64, 8 << 10
_LEAST_DEPTH, _FEWEST_ROWS, _ROWS_A_THREAD = 48, 16, 48
# Weights this many are packed in one way whatever the rows, so that a prompt's plan and a token's share them.
_SHARED_WEIGHTS = 1 << 18
_BLOCK_STEPS, _PREFETCH_DISTANCE = 256, 1024
# By a tile's vectors, its time for a term.
_WIDTHS = {2: 1.02, 3: 1.0, 4: 1.04}

# LLVM would start many rows at once, and spill their sums. Assembly it keeps in order.
_STEPS = r"""
define {v} @rabbet_terms_1({v} %sum, {v} %x, {v} %w) {{
  %new = call {v} asm sideeffect "vfmadd231ps $2, $3, $0", "=v,0,v,v"({v} %sum, {v} %x, {v} %w)
  ret {v} %new
}}
define {v} @rabbet_terms_2({v} %sum, {v} %x1, {v} %x2, {v} %w1, {v} %w2) {{
  %all = call {{{v}, {v}, {v}}} asm sideeffect "vaddps $4, $7, $1\0Avaddps $5, $6, $2\0Avfmadd231ps $1, $2, $0",
    "=v,=&v,=&v,0,v,v,v,v"({v} %sum, {v} %x1, {v} %x2, {v} %w1, {v} %w2)
  %new = extractvalue {{{v}, {v}, {v}}} %all, 0
  ret {v} %new
}}
"""


def fast_cost(writer: Writer, dot: Dot, problem: Problem) -> float:
    """The time that the anchor's product takes here, over the plain one's. It is 1 where that is the better way."""
    is_plain = dot == Dot(*["float32"] * 3) and writer.anchor.inputs[1].is_constant
    if not (is_plain and writer.machine.has_separate_adders) or is_open(
        problem.depth, problem.columns, problem.batches
    ):
        return 1
    terms = prod(problem.taps) * problem.depth
    weights, unpaid = terms * problem.columns, terms * _UNPAID_COLUMNS + _UNPAID_WEIGHTS
    has_rows = weights >= _SHARED_WEIGHTS or estimate(problem.rows) >= _FEWEST_ROWS
    pays = has_rows and problem.depth >= _LEAST_DEPTH and weights > unpaid
    return _SUMS_COST + (1 - _SUMS_COST) * unpaid / weights if pays else 1


def _tile_shapes(rows: int, columns: int, registers: int) -> list[list[int]]:
    """As [rows, vectors], best first. The first one's width does not depend on `rows`."""

    def heights(vectors: int) -> list[int]:
        # A pair needs a register for each of its weights, elements and factors. Fewer than 12 sums wait for each other.
        fitting = range(1, (registers - 2 * vectors - 4) // vectors + 1)
        return sorted(fitting, key=lambda n: -(-rows // n) * (max(n, 12 / vectors) + 0.5))[:2]

    widths = sorted(_WIDTHS, key=lambda n: -(-columns // n) * n * _WIDTHS[n])
    return [[height, vectors] for vectors in widths for height in heights(vectors)]


class FastInnerGemm(Gemm):
    fewest_tiles = 20

    def __init__(self, writer: Writer, dot: Dot, problem: Problem) -> None:
        self.dot, self.problem, self.run, lanes = dot, problem, problem.rows, writer.lanes(dot.total)
        shapes = _tile_shapes(self._fitted_rows, -(-problem.columns // lanes), writer.machine.registers)
        self.height, vectors = writer.knob("fast_tile", shapes)
        self.columns = Columns(problem.columns, lanes, vectors, lanes)
        self.weights = Layout(problem.taps, problem.depth, self.columns)
        self.steps, self.step_size, self.panel_size = problem.depth, vectors * lanes, self.weights.panel_size
        self.blocks = -(-self.weights.steps // _BLOCK_STEPS)
        self.block_steps = -(-self.weights.steps // self.blocks)

    @property
    def layout(self) -> str:
        return f"fast inner product {super().layout}"

    def pack(self, w: NDArray) -> NDArray:
        packed = np.zeros((len(w), self.weights.size), np.float32)
        for matrix, target in zip(w, packed, strict=True):
            self.weights.pack(matrix, target)
        return packed

    def write(self, writer: Writer, operands: Operands) -> None:
        """An item is a panel against a chunk of rows. A thread scales a chunk once, however its items come."""
        problem, panels, threads = self.problem, self.columns.panels, writer.machine.most_threads(writer.threads)
        chunks = ceil_divide(self._tiles, self._chunk(writer, self._tiles))
        # Threads that share a chunk each scale it, so they divide the rows if those are enough.
        if estimate(problem.rows) >= _ROWS_A_THREAD * writer.threads and problem.batches == 1:
            chunks = ceil_divide(chunks, writer.threads) * writer.threads
        tiles = maximum(ceil_divide(self._tiles, maximum(chunks, 1)), 1)
        chunks = ceil_divide(problem.rows, size := tiles * self.height)
        held = writer.scratch("held chunks", "int64", 8 * threads)
        with writer.phase(1, 1) as phase, phase.builder.loop(threads) as thread:
            phase.store(held, thread * held.line, literal(-1, "int64"))
        with writer.phase(problem.batches * chunks * panels, self.work) as phase:
            b, (number, panel), own = phase.builder, divmod(phase.item, panels), phase.thread * held.line
            batch, which = divmod(number, chunks)
            chunk = _Chunk.of(self, phase, operands, batch, tiles)
            with b.when(phase.load(held, own).equals(b.render(number)).negated()):
                phase.store(held, own, b.render(number))
                first = b.variable(b.render(which) * b.size(size), 0, problem.rows - 1)
                end = b.let(b.render(first + size)).at_most(b.size(problem.rows))
                chunk.scale(first, b.variable(end, 0, problem.rows))
            chunk.multiply(panel)

    def write_panels(self, phase: Phase, operands: Operands) -> None:
        with phase.builder.loop(self.problem.batches) as batch:
            chunk = _Chunk.of(self, phase, operands, batch, self._tiles)
            chunk.scale(ZERO, Index(self.problem.rows))
            with phase.builder.loop(self.columns.panels) as panel:
                chunk.multiply(panel)


class _Tile(Tile):
    def take(self, left: Sequence[Callable[[int], Expr]], right: Sequence[Callable[[int], Expr]]) -> None:
        """As `step`, for one term or for a pair. With a pair, the sums also get its crossed products."""
        self.phase.imports.add(_STEPS.format(v=f"<{self.lanes} x float>"))
        weights = [[read(vector) for read in right] for vector in range(self.vectors)]
        for row, sums in enumerate(self._sums):
            xs = [read(row).spread(self.lanes) for read in left]
            for total, ws in zip(sums, weights, strict=True):
                operands = (x.tir for x in (total.get(), *xs, *ws))
                call = tirx.call_extern(f"float32x{self.lanes}", f"rabbet_terms_{len(left)}", *operands)
                total.set(Expr(call, "float32", self.lanes))


@dataclass(frozen=True)
class _Chunk:
    """The rows of one batch that a thread has at a time."""

    gemm: FastInnerGemm
    phase: Phase
    operands: Operands
    batch: Index
    sums: Memory
    rows: ScaledRows

    @staticmethod
    def of(gemm: FastInnerGemm, phase: Phase, operands: Operands, batch: Index, tiles: int) -> "_Chunk":
        waiting = tiles + 1 if gemm.blocks > 1 else 1
        sums = phase.writer.scratch("sums", "float32", waiting * gemm.height * gemm.step_size, per_thread=True)
        return _Chunk(gemm, phase, operands, batch, sums, ScaledRows(phase, gemm.weights, gemm.height, tiles))

    @property
    def _matrix(self) -> Index:
        return self.operands.right_batch(self.batch) * self.gemm.weights.size

    def _weight(self, place: IndexLike) -> Expr:
        return self.phase.load(self.operands.right, self._matrix + place)

    def _slot(self, tile: Index, line: IndexLike, vector: IndexLike, vectors: int = 1) -> Index:
        """Where sums wait for the next block, or for the epilogue."""
        gemm, lanes = self.gemm, self.gemm.columns.lanes
        row = (tile * gemm.height if gemm.blocks > 1 else ZERO) + line
        return row * gemm.step_size + Index.of(vector) * lanes + lane(vectors * lanes)

    def scale(self, first: Index, end: Index) -> None:
        b, layout = self.phase.builder, self.gemm.weights
        # A lone row waits for its weights either way, and a plain tile can be as low as that.
        may_pair = b.let((self._weight(layout.flag) > 0) & (b.size(self.gemm.problem.rows) > 1))
        read = partial(self.operands.left.read, self.phase, self.batch)
        self.rows.fill(first, end, read, lambda term: self._weight(term + layout.term_factors), may_pair)

    def multiply(self, panel: Index) -> None:
        """All the tiles meet one block of the panel's depth, and then the next."""
        b, gemm, height = self.phase.builder, self.gemm, self.gemm.height
        evens, unevens = self.rows.counts()
        paired, plain = ((count + height - 1) // height for count in (evens, unevens))
        with b.loop(gemm.blocks) as block, b.loop(paired + plain) as turn:
            is_even = b.let(b.render(turn) < b.render(paired))
            before = b.variable(select(is_even, b.render(turn), b.render(turn - paired)), 0, self.rows.tiles)
            rest = b.let(select(is_even, b.render(evens), b.render(unevens)) - b.render(before * height))
            tile, count = self.rows.tile(before, is_even), b.variable(rest.at_most(height), 1, height)
            add = partial(self._add_up, panel * gemm.panel_size, block, turn, tile)
            plainly = partial(b.branch, b.less(count, 2), partial(add, 1), partial(add, height))
            b.branch(is_even, partial(add, height, pairs=True), plainly)
            with b.when(b.less(gemm.blocks, block + 2)):
                self._finish(panel, tile, count)

    def _add_up(self, panel: Index, block: Index, turn: Index, number: Index, height: int, pairs: bool = False) -> None:
        phase, b, gemm, rows, lanes = self.phase, self.phase.builder, self.gemm, self.rows, self.gemm.columns.lanes
        tile, first = _Tile(phase, gemm.dot, height, gemm.columns.vectors, lanes), block * gemm.block_steps

        def right(term: IndexLike, vector: int) -> Expr:
            return self._weight(panel + Index.of(term) * gemm.step_size + vector * lanes + lane(lanes))

        def start() -> None:
            if pairs:
                tile.resume(lambda line, vector: right(gemm.weights.crossed, vector) - rows.crossed(number, line))

        def go_on() -> None:
            tile.resume(lambda line, vector: phase.load(self.sums, self._slot(number, line, vector)))

        b.branch(b.less(block, 1), start, go_on)
        weights = self._matrix + panel + first * (3 * gemm.step_size)
        prefetch = gemm._prefetcher(phase, self.operands.right, weights, turn, rows.tiles, 3 * gemm.block_steps)
        with b.loop(b.clamp(gemm.weights.steps - first, 1, gemm.block_steps)) as done:
            step = first + done
            if height > 1:
                rows.prefetch(number, step, _PREFETCH_DISTANCE)
                for term in range(3):
                    prefetch(done * 3 + term)
            for terms in ((0, 1), (2,)) if pairs else ((0,), (1,), (2,)):
                left = [partial(rows.element, number, step, term) for term in terms]
                tile.take(left, [partial(right, step * 3 + term) for term in terms])
        for line, vector, total in tile.sums():
            phase.store(self.sums, self._slot(number, line, vector), total)

    def _finish(self, panel: Index, tile: Index, count: Index) -> None:
        phase, b, gemm, lanes = self.phase, self.phase.builder, self.gemm, self.gemm.columns.lanes
        together = gemm._together(phase.writer, self.operands)
        factors = panel * gemm.panel_size + gemm.weights.column_factors * gemm.step_size
        with b.loop(gemm.columns.vectors // together) as part, b.loop(count) as line:
            first = part * together
            total = phase.load(self.sums, self._slot(tile, line, first, together)) * self.rows.factor(tile, line)
            # The zero keeps a column of zeros from having signs.
            total = b.let(multiply_add(total, self._weight(factors + first * lanes + lane(together * lanes)), 0))
            row = b.variable(self.rows.number(tile, line), 0, gemm.problem.rows - 1)
            self.operands.finish(phase, self.batch, row, gemm._column(phase, panel, first, together), total, None)
