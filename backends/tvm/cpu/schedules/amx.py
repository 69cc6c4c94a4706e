"""Products of bfloat16 or of bytes on AMX, whose one instruction multiplies two tiles of up to 16 rows.

Items and chunks are those of `gemm`. A register tile becomes two strips of rows by two vectors of
columns: four tiles of sums, which two tiles of each operand feed. A strip's rows are evenly spaced in memory, so it
lies within one run.
"""

from dataclasses import dataclass
from itertools import product
from math import prod

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.tile_registers import MOST_ROWS, ROW_BYTES, TileRegisters
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.permission import AMX_FEATURES
from rabbet.backends.tvm.cpu.schedules.dots import Bfloat16Dot, ByteDot, Dot
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem
from rabbet.backends.tvm.cpu.schedules.tiles import Columns
from rabbet.backends.tvm.expr import bits
from rabbet.backends.tvm.index import ZERO, Index, flatten, lane
from rabbet.graph import NDArray, Node, dtypes
from rabbet.graph.dims import ceil_divide, divide, estimate, is_open, maximum
from rabbet.lowering.contraction import Contraction

_STRIPS, _LANES = 2, 16
# The first register of the sums, of the left operand, and of the right.
_SUMS, _LEFT, _RIGHT = 0, 4, 6
# A shallow tile takes as long as a full one. With fewer steps than this, vectors are faster.
_FEWEST_STEPS = 4
# Half of the second-level cache, and weights that are cheap to read again for each tile.
_ROOM, _SMALL_WEIGHTS = 1 << 20, 128 << 10
# The time in which a tile multiplies a byte of the weights, over that in which the byte is fetched.
_COMPUTING = 0.25


@dataclass(frozen=True)
class _ByteTiles(ByteDot):
    """AMX takes left bytes of either kind as they are."""

    @property
    def left_shift(self) -> int:
        return 0


def tile_dot(node: Node, machine: Machine, depth: int) -> Dot | None:
    """How AMX holds a product's operands, if it suits the product. `depth` terms are neighbours in memory."""
    if (found := Contraction.of(node)) is None:
        return None
    x, w = found.x, found.w
    dot: Dot
    if x.dtype == dtypes.bfloat16 and depth % 2 == 0:
        dot = Bfloat16Dot("uint16", "uint16", "float32")
    elif found.zero_points and x.dtype.itemsize == w.dtype.itemsize == 1:
        dot = _ByteTiles(x.dtype.name, "int8", "int32", is_vnni=True)
    else:
        return None
    return dot if fills_tiles(found, ceil_divide(depth, dot.depth), machine) else None


def fills_tiles(found: Contraction, steps: int, machine: Machine) -> bool:
    """Whether there is AMX, and a product is large enough for it, with `steps` times four bytes that are neighbours."""
    if not (machine.features >= AMX_FEATURES and found.w.is_constant) or is_open(steps, found.columns):
        return False
    return found.columns >= _LANES and _steps_a_tile(steps) >= _FEWEST_STEPS


def strips_in(run: int) -> int:
    return ceil_divide(run, MOST_ROWS)


def _steps_a_tile(steps: int) -> int:
    return next(n for n in range(MOST_ROWS, 0, -1) if steps % n == 0)


class TileGemm(Gemm):
    def __init__(self, dot: Dot, problem: Problem) -> None:
        self.dot, self.problem, self.steps = dot, problem, ceil_divide(problem.depth, dot.depth)
        self.columns = Columns(problem.columns, _LANES, min(2, ceil_divide(problem.columns, _LANES)), _LANES)
        self.step_size = self.columns.vectors * _LANES * dot.depth
        self.panel_size = prod(problem.taps) * self.steps * self.step_size
        self.run, self.height = problem.run or problem.rows, _STRIPS * MOST_ROWS
        # Strips are equally long. The strips of a single run are made to pair up.
        strips = strips_in(self.run) if problem.run else _STRIPS * ceil_divide(self.run, self.height)
        self._strips_a_run = maximum(strips, 1)
        self._length = maximum(ceil_divide(self.run, self._strips_a_run), 1)
        self._strips = divide(problem.rows, self.run) * strips if problem.run else strips
        self._steps_a_tile = _steps_a_tile(self.steps)

    def pack(self, w: NDArray) -> NDArray:
        """Each tile of a panel is made one piece of memory."""
        return (
            super()
            .pack(w)
            .reshape(-1, self._steps_a_tile, self.columns.vectors, _LANES * self.dot.depth)
            .swapaxes(1, 2)
        )

    @property
    def layout(self) -> str:
        return f"tiles {super().layout}"

    def write(self, writer: Writer, operands: Operands) -> None:
        problem, panels, vectors = self.problem, self.columns.panels, self.columns.vectors
        tiles = ceil_divide(self._strips, _STRIPS)
        chunk, prefetches = self._divide(writer, tiles)
        chunks = ceil_divide(tiles, chunk)
        work = problem.batches * tiles * panels * vectors * (4 * prod(problem.taps) * self.steps + 8 * self.height)
        with writer.phase(problem.batches * chunks * panels, work) as phase:
            b, (rest, panel) = phase.builder, divmod(phase.item, panels)
            batch, which = divmod(rest, chunks)
            with phase.part(which, chunk, tiles) as (first, number):
                strips = [self._strip(phase, number * _STRIPS + strip) for strip in range(_STRIPS)]
                sums = self._sum_tiles(
                    phase, operands, (batch, panel), strips, (number - first, chunk) if prefetches else None
                )
                together = self._together(writer, operands)
                with b.loop(_STRIPS) as strip:
                    run, start = self._strip(phase, number * _STRIPS + strip)
                    columns = {n: self._column(phase, panel, Index(n), together) for n in range(0, vectors, together)}
                    with b.loop(self._length) as row:
                        place = run + b.variable(b.render(start + row), 0, self.run - 1)
                        for vector, column in columns.items():
                            total = b.load(sums, self._slot(strip, row, vector) + lane(together * _LANES))
                            operands.finish(phase, batch, place, column, total, None)

    def _divide(self, writer: Writer, tiles: int) -> tuple[int, bool]:
        """How many tiles meet each panel in turn, and whether they prefetch the next.

        Tiles multiply faster than a core gets data from beyond its own caches. So the threads divide the rows among
        them, or the panels, or both, in the way that has each fetch the least.
        """
        problem, threads, panels = self.problem, writer.threads, self.problem.batches * self.columns.panels
        tile_bytes = self.height * problem.depth * bits(self.dot.left) // 8
        left_bytes, weight_bytes = estimate(tiles) * tile_bytes, self._weight_bytes

        def cost(parts: int) -> float:
            rows, turns = -(-estimate(tiles) // parts), -(-parts * panels // threads)
            fetched = rows * tile_bytes + min(turns, panels) * weight_bytes / panels
            return fetched + turns * rows * weight_bytes / panels * _COMPUTING

        best = sorted(range(1, threads + 1), key=cost)[:3]
        is_small = weight_bytes <= _SMALL_WEIGHTS or (best[0] == threads > 1 and weight_bytes <= min(left_bytes, _ROOM))
        # With none, a tile meets all panels in turn, and its rows of the result are written whole.
        if not (parts := writer.knob("parts", [0, *best] if is_small else [*best, 0])):
            return 1, False
        # A thread with one item would fetch its neighbour's panel.
        helps = parts * panels > threads and panels > 1
        chunks = maximum(ceil_divide(tiles * tile_bytes, _ROOM), parts)
        return maximum(ceil_divide(tiles, chunks), 1), writer.knob("prefetch", [helps, not helps])

    def _strip(self, phase: Phase, number: Index) -> tuple[Index, Index]:
        """The first row of a strip's run, and its own within the run. One past the last strip repeats that."""
        number = phase.builder.clamp(number, 0, self._strips - 1)
        run, within = divmod(number, self._strips_a_run) if self.problem.run else (ZERO, number)
        b, last = phase.builder, self.run - self._length
        start = b.let(b.render(within) * b.size(self._length)).at_most(b.size(last))
        return run * self.run, b.variable(start, 0, self.run - 1)

    def _slot(self, strip: Index | int, row: Index, vector: int) -> Index:
        return ((row + strip * MOST_ROWS) * self.columns.vectors + vector) * _LANES

    def _sum_tiles(
        self,
        phase: Phase,
        operands: Operands,
        place: tuple[Index, Index],
        strips: list[tuple[Index, Index]],
        turn: tuple[Index, int] | None,
    ) -> Buffer:
        """The sums of some strips at a batch and a panel, in memory. To prefetch, `turn` is their place in a chunk."""
        b, (batch, panel), rows, taps = phase.builder, place, operands.left, self.problem.taps
        depth, vectors, steps = self.dot.depth, self.columns.vectors, self._steps_a_tile
        shapes = [*[(self._length, ROW_BYTES)] * 4, *[(self._length, 4 * steps)] * 2, *[(steps, ROW_BYTES)] * 2]
        registers, weights = TileRegisters(phase, shapes), self._start(operands, batch, panel)
        pairs, streams = list(product(range(_STRIPS), range(vectors))), phase.writer.knob("streams", [False, True])
        for strip, vector in pairs:
            registers.zero(_SUMS + 2 * strip + vector)
        with b.loops(taps) as tap, b.loop(self.steps // steps) as k:
            number = flatten((*tap, k), (*taps, self.steps // steps))
            for strip, vector in pairs:
                # Each tile is loaded just before its first use, so that loads overlap the products before them.
                if not vector:
                    start = rows.offset(batch, sum(strips[strip], ZERO), tap, k * steps * depth)
                    registers.load(_LEFT + strip, phase.buffer(rows.memory), start, rows.pitch, streams=streams)
                if not strip:
                    start = weights + (number * vectors + vector) * steps * _LANES * depth
                    registers.load(_RIGHT + vector, phase.buffer(operands.right), start, _LANES * depth)
                registers.multiply_add(_SUMS + 2 * strip + vector, _LEFT + strip, _RIGHT + vector, self.dot.left)
            if turn:
                self._prefetch_panel(phase, operands, weights + self.panel_size, number, *turn)
        sums = phase.buffer(
            phase.writer.scratch("sums", self.dot.total, self.height * vectors * _LANES, per_thread=True)
        )
        for strip, vector in pairs:
            registers.store(_SUMS + 2 * strip + vector, sums, self._slot(strip, ZERO, vector), vectors * _LANES)
        return sums

    def _prefetch_panel(
        self, phase: Phase, operands: Operands, panel: Index, number: Index, tile: Index, tiles: int
    ) -> None:
        """What a tile does at each turn of its loop, so that the chunk's tiles together bring in the next panel."""
        b, turns = phase.builder, prod(self.problem.taps) * self.steps // self._steps_a_tile
        lines = ceil_divide(self._steps_a_tile * self.columns.vectors, tiles)
        first = b.variable(b.render(tile * turns + number) * phase.argument(lines), 0, self.panel_size)
        with b.loop(b.variable(phase.argument(lines), 1, 2 * MOST_ROWS)) as line:
            phase.keep_rolled()
            phase.prefetch(operands.right, panel + (first + line) * (ROW_BYTES * 8 // bits(self.dot.right)))
