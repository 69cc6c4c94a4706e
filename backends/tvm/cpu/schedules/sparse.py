"""Products that skip the zeros of their left operand, of which a ReLU leaves about half.

A row is taken alone: each element that is not zero multiplies its row of a wide panel, straight from the first-level
cache. So a panel is met one block of its depth at a time, by all the rows of a chunk, whose sums wait in between.
Rows with few zeros in a block make a register tile instead. Both ways add the same terms in the same order, so the
choice changes no bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd, prod

import numpy as np

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.vector_math import intrinsic
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem
from rabbet.backends.tvm.cpu.schedules.tiles import Columns, Tile
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, flatten, lane, unflatten
from rabbet.backends.tvm.stack import tirx
from rabbet.frontend import composites as c
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dims import LARGEST, ceil_divide, estimate, maximum, minimum
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.contraction import Contraction

SPARSE_COST = 0.6
"""The time that a product takes here if half its left operand is zeros, over that of the dense one."""

_KEEP_ZEROS = (p.reshape, p.transpose, p.slice, p.pad, p.concat, p.gather, e.multiply)
_MOST_SEARCHED, _FEWEST_ROWS, _LEAST_DEPTH = 6, 16, 32
_NARROWEST, _WIDEST, _OVERHEAD = 4, 12, 2.4
_TALLEST, _CHUNK_ROWS, _MASK_BITS = 6, 204, 64
# TVM cannot view a vector of conditions as an integer.
_NONZEROS = """
define i64 @{name}(<{lanes} x float> %x) {{
  %conditions = fcmp une <{lanes} x float> %x, zeroinitializer
  %bits = bitcast <{lanes} x i1> %conditions to i{lanes}
  %mask = zext i{lanes} %bits to i64
  ret i64 %mask
}}
"""


def is_sparse(node: Node | None, machine: Machine) -> bool:
    """Whether a node is a product that is likely to gain by skipping zeros, and would give the same results."""
    if (found := Contraction.of(node)) is None or not machine.is_x86 or "avx2" not in machine.features:
        return False
    x, w = found.x, found.w
    if not (x.dtype == w.dtype == dtypes.float32 and w.is_constant and (found.conv or found.batches == 1)):
        return False
    is_large = w.shape[-2] >= _LEAST_DEPTH and estimate(found.rows) >= _FEWEST_ROWS
    is_wide = found.columns >= _NARROWEST * machine.vector_bytes // 4
    return is_large and is_wide and _is_rectified(x, _MOST_SEARCHED) and bool(np.isfinite(w.data).all())


def _is_rectified(x: Value, steps: int) -> bool:
    if (node := x.node) is None or x.is_constant or not steps:
        return False
    if node.op is e.maximum:
        return any(y.is_constant and y.size == 1 and y.data.item() == 0 for y in node.inputs)
    keeps_zeros = node.op in _KEEP_ZEROS or (node.op is e.minimum and any(y.is_constant for y in node.inputs))
    return node.op in (c.relu, c.relu6) or (keeps_zeros and any(_is_rectified(y, steps - 1) for y in node.inputs))


@dataclass(frozen=True)
class _Panel:
    """A panel's width, and what follows from it."""

    vectors: int
    registers: int

    @property
    def loads(self) -> float:
        """What an element that is not zero costs, in loads of a vector. In a register tile, any costs `vectors`."""
        return self.vectors + _OVERHEAD

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of the register tile with the fewest loads, among those that divide the panel."""
        shapes = product(range(1, _TALLEST + 1), range(1, self.vectors + 1))
        fitting = [(h, w) for h, w in shapes if self.vectors % w == 0 and (h + 1) * w < self.registers]
        return max(fitting, key=lambda shape: prod(shape) / sum(shape))


class SparseGemm(Gemm):
    def __init__(self, writer: Writer, dot: Dot, problem: Problem) -> None:
        lanes, registers = writer.lanes(dot.total), writer.machine.registers
        whole = ceil_divide(problem.columns, lanes)
        panels = (_Panel(n, registers) for n in range(_NARROWEST, min(whole, _WIDEST) + 1))
        usable = (x for x in panels if min(x.tile) > 1)
        ranked = sorted(usable, key=lambda x: ceil_divide(whole, x.vectors) * x.loads)
        self.panel = _Panel(vectors := writer.knob("panel", [x.vectors for x in ranked[:3]]), registers)
        self.dot, self.problem, self.height = dot, problem, self.panel.tile[0]
        self.steps, self.run, self.step_size = problem.depth, problem.rows, vectors * lanes
        self.columns = Columns(problem.columns, lanes, vectors, lanes)
        self.panel_size = prod(problem.taps) * self.steps * self.step_size
        room = writer.knob("block_bytes", [n * writer.machine.nearest_cache // 4 for n in (3, 2)])
        self.blocks = ceil_divide(self.steps, min(_MASK_BITS, room // (4 * self.step_size) // lanes * lanes))
        self.length = ceil_divide(self.steps, self.blocks)

    def write(self, writer: Writer, operands: Operands) -> None:
        problem, panels, most = self.problem, self.columns.panels, _CHUNK_ROWS // self.height * self.height
        # Threads that divide the rows keep their own from layer to layer, but each reads all the weights.
        rows = estimate(problem.rows)
        by_rows = 2 * rows >= min(problem.columns, problem.depth) and rows >= 2 * _FEWEST_ROWS * writer.threads
        shares = writer.threads // (1 if by_rows else gcd(problem.batches * panels, writer.threads))
        chunks = ceil_divide(ceil_divide(problem.rows, most), shares) * shares
        size = minimum(maximum(ceil_divide(problem.rows, maximum(chunks, 1) * self.height), 1) * self.height, most)
        extents, sums = (problem.batches, ceil_divide(problem.rows, size), panels), self._sums(writer, most)
        with writer.phase(prod(extents), self.work) as phase:
            b, (batch, chunk, panel) = phase.builder, unflatten(phase.item, extents)
            first = b.variable(b.render(chunk) * b.size(size), 0, problem.rows - 1)
            count = b.variable(b.let(b.render(problem.rows - first)).at_most(b.size(size)), 1, most)
            self._write_rows(phase, operands, sums, (batch, first, panel), count)

    def write_panel(
        self, phase: Phase, operands: Operands, batch: Index, panel: Index, only: tuple[Index, int] | None = None
    ) -> None:
        first, count = only or (ZERO, self.problem.rows)
        self._write_rows(phase, operands, self._sums(phase.writer, count), (batch, first, panel), Index(count))

    def _sums(self, writer: Writer, rows: int) -> Memory:
        return writer.scratch("sums", self.dot.total, (rows + self.height) * self.step_size, per_thread=True)

    def _write_rows(self, phase: Phase, operands: Operands, sums: Memory, place: Position, count: Index) -> None:
        """One panel against `count` rows: at a batch, a first row and a panel."""
        b, (batch, first, panel), extents = phase.builder, place, (*self.problem.taps, self.blocks)
        lines = ceil_divide(self.length * self.step_size, operands.right.line)
        share = b.variable((b.render(count) + (lines - 1)) / b.render(count), 1, lines)
        with b.loop(prod(extents)) as number:
            *tap, block = unflatten(number, extents)
            start = phase.block_start(block, self.length, self.steps)
            skipped = b.clamp(block * self.length - start, 0, self.length - 1) if self.steps % self.length else ZERO
            weights = flatten((*tap, start), (*self.problem.taps, self.steps)) * self.step_size
            weights += self._start(operands, batch, panel)
            with b.loop((count + self.height - 1) // self.height) as tile:
                top = tile * self.height
                rows = _Rows(self, phase, operands, sums, top, b.clamp(count - top, 1, self.height), weights, share)

                def offset_of(line: Index) -> Index:
                    return operands.left.offset(batch, first + b.clamp(top + line, 0, count - 1), (*tap,), start)

                rows.add(offset_of, skipped, b.less(0, number))
                with b.when(b.less(prod(extents), number + 2)):
                    together = self._together(phase.writer, operands)
                    with b.loop(self.columns.vectors // together) as part, b.loop(rows.count) as line:
                        row = b.variable(b.render(first + top + line), 0, self.problem.rows - 1)
                        total = phase.load(sums, rows.slot(line, part * together, together))
                        column = self._column(phase, panel, part * together, together)
                        operands.finish(phase, batch, row, column, total, None)


@dataclass(frozen=True)
class _Rows:
    """As many rows as a register tile has, against one block of a panel."""

    gemm: SparseGemm
    phase: Phase
    operands: Operands
    sums: Memory
    top: Index
    count: Index
    """How many of them exist. The last of those stands in for the others."""
    weights: Index
    share: Index
    """How many cache lines of the next block each row prefetches."""

    def slot(self, line: IndexLike, vector: IndexLike, vectors: int = 1) -> Index:
        lanes = self.gemm.columns.lanes
        return (self.top + line) * self.gemm.step_size + Index.of(vector) * lanes + lane(vectors * lanes)

    def add(self, offset_of: Callable[[Index], Index], skipped: Index, has_sums: Expr | bool) -> None:
        """Add the block's terms. The last block is moved back, and its `skipped` first ones have been added already."""
        b, gemm = self.phase.builder, self.gemm
        masks, offsets = (b.allocate("int64", gemm.height) for _ in range(2))
        nonzeros = b.cell("int64", initial=0)
        with b.loop(gemm.height) as line:
            offset = b.variable(b.render(offset_of(line)), 0, LARGEST)
            mask = b.let(self._mask(offset) & literal(-1, "int64") << b.render(skipped))
            b.store(masks, line, mask)
            b.store(offsets, line, b.render(offset))
            nonzeros.set(nonzeros.get() + intrinsic("ctpop", mask, mask))
        break_even = int(gemm.height * gemm.length * gemm.panel.vectors / gemm.panel.loads)
        b.branch(
            nonzeros.get() < break_even,
            lambda: self._by_rows(masks, offsets, has_sums),
            lambda: self._by_tiles(offsets, skipped, has_sums),
        )

    def _by_rows(self, masks: Buffer, offsets: Buffer, has_sums: Expr | bool) -> None:
        b, gemm = self.phase.builder, self.gemm
        with b.loop(self.count) as line:
            self._prefetch(line, 1)
            tile = Tile(self.phase, gemm.dot, 1, gemm.panel.vectors, gemm.columns.lanes)
            mask, offset = b.cell("int64", 1, b.load(masks, line)), b.variable(b.load(offsets, line), 0, LARGEST)
            with self._summing(tile, line, ZERO, has_sums), b.repeat(mask):
                bits = mask.get()
                k = b.variable(intrinsic("cttz", bits, bits, literal(True, "bool")), 0, gemm.length - 1)
                mask.set(bits & (bits - 1))
                tile.step(lambda _: self._left(offset + k), partial(self._right, k))

    def _by_tiles(self, offsets: Buffer, skipped: Index, has_sums: Expr | bool) -> None:
        b, gemm, (height, width) = self.phase.builder, self.gemm, self.gemm.panel.tile
        rows = [b.variable(b.load(offsets, line), 0, LARGEST) for line in range(height)]
        self._prefetch(ZERO, height)
        with b.loop(gemm.panel.vectors // width) as part:
            tile, corner = Tile(self.phase, gemm.dot, height, width, gemm.columns.lanes), part * width
            with self._summing(tile, ZERO, corner, has_sums), b.loop(skipped, gemm.length) as k:
                tile.step(lambda line: self._left(rows[line] + k), lambda vector: self._right(k, corner + vector))

    @contextmanager
    def _summing(self, tile: Tile, top: Index, corner: Index, has_sums: Expr | bool) -> Iterator[None]:
        """Inside, a tile holds the sums that start at a row and a vector."""
        with self.phase.builder.when(has_sums):
            tile.resume(lambda line, vector: self.phase.load(self.sums, self.slot(top + line, corner + vector)))
        yield
        for line, vector, total in tile.sums():
            self.phase.store(self.sums, self.slot(top + line, corner + vector), total)

    def _left(self, offset: Index) -> Expr:
        return self.phase.load(self.operands.left.memory, offset)

    def _right(self, k: Index, vector: IndexLike) -> Expr:
        lanes = self.gemm.columns.lanes
        place = self.weights + k * self.gemm.step_size + Index.of(vector) * lanes + lane(lanes)
        return self.phase.load(self.operands.right, place)

    def _prefetch(self, line: Index, rows: int) -> None:
        b, gemm = self.phase.builder, self.gemm
        if gemm.has_large_weights:
            right, done = self.operands.right, b.render(self.top + line) * b.render(self.share)
            ahead = b.render(self.weights + gemm.length * gemm.step_size)
            self.phase.prefetch_run(right, ahead + done * right.line, self.share * rows)

    def _mask(self, offset: Index) -> Expr:
        """A bit for each element of a row's block that is not zero."""
        lanes, length = self.gemm.columns.lanes, self.gemm.length
        name, mask = f"rabbet_nonzeros_{lanes}", literal(0, "int64")
        self.phase.imports.add(_NONZEROS.format(name=name, lanes=lanes))
        for start in (min(start, length - lanes) for start in range(0, length, lanes)):
            x = self._left(offset + start + lane(lanes))
            mask = mask | Expr(tirx.call_pure_extern("int64", name, x.tir), "int64") << start
        return mask
