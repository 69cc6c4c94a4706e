"""Software pipelining of a product: a tile's epilogue runs between the steps of the next tile.

The steps keep only the multipliers busy, and an epilogue mostly converts, adds and narrows.
"""

from math import prod

from rabbet.backends.tvm.cpu.codegen.writer import Block, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm, Strip
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, lane
from rabbet.graph.conditions import possibly, provably
from rabbet.graph.dims import is_open, maximum

_FEWEST_ROWS, _FEWEST_SUMS = 24, 8
# The epilogue of a deeper product of floats is too small a part of it.
_DEEPEST_FLOATS = 64
# For the epilogue's constants. A tile that also sums its rows cannot afford to be so narrow.
_SPARE_REGISTERS, _SPARE_BESIDE_ROW_SUMS = 12, 4


def gains_by_pipelining(writer: Writer, dot: Dot, problem: Problem) -> bool:
    if not writer.machine.has_separate_adders or prod(problem.taps) > 1 or is_open(problem.depth):
        return False
    is_shallow = type(dot) is Dot and problem.depth <= _DEEPEST_FLOATS
    return possibly(problem.rows >= _FEWEST_ROWS) and (dot.total == "int32" or is_shallow)


class PipelinedGemm(Gemm):
    """The loop over the depth is cut into pieces, and after each piece come a few rows of the tile before."""

    def __init__(self, writer: Writer, dot: Dot, problem: Problem) -> None:
        self.spare_registers = _SPARE_BESIDE_ROW_SUMS if problem.sums_rows else _SPARE_REGISTERS
        super().__init__(writer, dot, problem)

    def _write_strip(self, phase: Phase, operands: Operands, strip: Strip) -> None:
        count = self.height * self._vectors
        if count < _FEWEST_SUMS or provably((strip.end - strip.first).high < 2):
            super()._write_strip(phase, operands, strip)
            return
        b, lanes, together = phase.builder, self.columns.lanes, self._together(phase.writer, operands)
        stack, tap = b.allocate(self.dot.total, count * lanes), (ZERO,) * len(self.problem.taps)
        rows = -(-self.height // self.steps)
        pieces = -(-self.height // rows)
        each = self.steps // pieces

        def sums(row: Index, vector: IndexLike) -> Expr:
            return b.load(stack, (row * self._vectors + vector) * lanes + lane(self.columns.used_lanes))

        def located(number: Expr) -> tuple[Position, Block]:
            run, block = strip.locate(b.variable(number, 0, maximum(strip.end.high - 1, 0)))
            return (strip.batch, run, strip.panel), block

        def add_up(first: IndexLike, steps: int) -> None:
            with b.loop(steps) as k:
                step(tile, tap, k + first, 1)
                phase.keep_rolled()

        # Around a branch, LLVM would spill the sums. So the first tile finishes zeros in its own place, and then again.
        with b.loop(count) as slot:
            b.store(stack, slot * lanes + lane(lanes), literal(0, self.dot.total))
        with b.loop(strip.first, strip.end) as number:
            run, block = strip.locate(number)
            place = strip.batch, run, strip.panel
            step = self._stepper(phase, operands, place, block, strip.prefetch(number, run + block.start))
            before, rows_before = located(b.let(b.render(number - 1)).at_least(b.render(strip.first)))
            tile = self._new_tile(phase, operands, place)
            with b.loop(pieces) as piece:
                add_up(piece * each, each)
                for row in (b.clamp(piece * rows + n, 0, Index.of(rows_before.count) - 1) for n in range(rows)):
                    for first in range(0, self.columns.vectors, together):
                        self._finish(phase, operands, before, rows_before, sums, row, Index(first), together)
                phase.keep_rolled()
            if rest := self.steps - pieces * each:
                add_up(pieces * each, rest)
            for down, across, total in tile.sums():
                b.store(stack, (down * self._vectors + across) * lanes + lane(lanes), total)
        with b.when(b.less(strip.first, strip.end)):
            self._finish_rows(phase, operands, *located(b.render(strip.end - 1)), sums)
