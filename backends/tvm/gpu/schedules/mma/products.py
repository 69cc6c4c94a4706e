"""The kernel, from the view of one warp. What tensor cores do with each chunk is in products.cuh.

Weights do not depend on the kernel before, so the first are fetched while that still runs.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product, takewhile
from math import gcd, prod
from typing import NamedTuple

from rabbet.backends.tvm.builder import Buffer, both
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.codegen.operands import under_tap
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules.mma.packing import dealt
from rabbet.backends.tvm.gpu.schedules.mma.tilings import CHUNK, STAGES, Gemm, MmaTiling
from rabbet.backends.tvm.index import Index, IndexLike, Position, unflatten
from rabbet.graph import Kind
from rabbet.graph import primitives as p

# How many elements of each of its epilogue's operands a thread has registers to spare for, while it sums.
_MOST_EARLY = 16


class _Run(NamedTuple):
    """Neighbouring results of one thread. If they do not exist, their positions are those of some that do."""

    exists: Expr | bool
    first: Index
    """Its place among the thread's sums."""
    positions: list[Position]


def write(writer: Writer) -> None:
    _Warp(writer).write()


class _Warp:
    def __init__(self, writer: Writer) -> None:
        assert writer.choice is not None
        self.writer, self.builder, self.node = writer, writer.builder, writer.anchor
        self.gemm, self.tiling = gemm, tiling = Gemm.of(writer.anchor), MmaTiling(**writer.choice)
        self.rounds, spans = tiling.rounds(gemm), tiling.spans(gemm)
        block, thread = self.builder.grid(prod(tiling.blocks(gemm)), 32 * tiling.warps)
        top, side = unflatten(block, tiling.blocks(gemm))
        self.slice, self.seat = divmod(thread, 32 * tiling.down * tiling.across)
        down, across, line, self.quarter = unflatten(self.seat, (tiling.down, tiling.across, 8, 4))
        self.first_row = (top * tiling.down + down) * tiling.warp_rows + line
        # Warps past the last column, like rows past the last, repeat it and store nothing.
        self.is_real = self.builder.less(span := side * tiling.across + across, gemm.groups * spans)
        span = self.builder.clamp(span, 0, gemm.groups * spans - 1)
        self.group, self.span = unflatten(span, (gemm.groups, spans))
        self.pixels = [self._pixel(self.first_row + row) for row in range(0, tiling.warp_rows, 8)]
        self.tiles = tiling.ahead * gemm.parts * tiling.warp_columns // 8
        """The tiles of 8 columns by one chunk, in which packed weights are counted, that a round takes."""
        self.first_tile = (span * tiling.slices + self.slice) * self.rounds * self.tiles
        self.weights = writer.parameters[writer.operands.index(self.node.inputs[1])]
        self.count = tiling.warp_rows * tiling.warp_columns // 32
        self.sums = self.builder.allocate("int32", self.count)
        self.left_words = tiling.ahead * tiling.warp_rows * gemm.itemsize // 4

    def _pixel(self, row: Index) -> Position:
        return unflatten(self.builder.clamp(row, 0, self.gemm.rows - 1), self.node.output.shape[:-1])

    def write(self) -> None:
        builder = self.builder
        for place in range(self.count):
            builder.store(self.sums, place, literal(0, "int32"))
        results = list(self._results())
        (self._sum_as_group if self.tiling.grouped else self._sum_as_warp)(results)
        total = self._totals_of_slices() if self.tiling.slices > 1 else None
        stores = []
        for _, first, positions in results:
            with builder.held_stores() as held:
                for step, position in enumerate(positions):
                    self.writer.write(position, self._total(total, first + step))
            stores.append(held)
        for run, held in zip(results, stores, strict=True):
            with builder.when(run.exists):
                builder.flush(held)

    def _sum_as_warp(self, results: list[_Run]) -> None:
        builder, tiling, sizes = self.builder, self.tiling, (self.left_words, 4 * self.tiles)
        left, right, next_left, next_right = (builder.allocate("uint32", size) for size in sizes * 2)
        builder.call(f"fetch_weights<{self.tiles}>", next_right, self.weights, builder.render(self.first_tile))
        if self.rounds > 1 and builder.blocks <= 2 * self.writer.target.units:
            rest = builder.render(self.first_tile + self.tiles)
            builder.call(f"prefetch_weights<{(self.rounds - 1) * self.tiles}>", self.weights, rest)
        self._start(next_left, results)
        shape = f"{tiling.warp_rows}, {tiling.warp_columns}"
        halves = f"add_halves<{self.node.output.dtype.name.upper()}, {shape}>"
        with builder.loop(self.rounds) as round_:
            for size, into, source in zip(sizes, (left, right), (next_left, next_right), strict=True):
                builder.call(f"copy_words<{size}>", into, source)
            with builder.below(round_, self.rounds - 1) as before:
                self._fetch_left(next_left, before + 1)
                place = builder.render(self.first_tile + (before + 1) * self.tiles)
                builder.call(f"fetch_weights<{self.tiles}>", next_right, self.weights, place)
            for chunk in range(tiling.ahead):
                operands = (
                    builder.address_of(x, chunk * size // tiling.ahead)
                    for x, size in zip((left, right), sizes, strict=True)
                )
                builder.call(f"add_floats<{shape}>" if self.gemm.parts > 1 else halves, self.sums, *operands)

    def _sum_as_group(self, results: list[_Run]) -> None:
        builder, stages, place = self.builder, min(STAGES, self.rounds), self.builder.render(self.first_tile)
        builder.dynamic_bytes = stages * (self.tiles * 8 * CHUNK * 2 + 8)
        shape = f"{self.tiling.warp_columns}, {stages}, {self.rounds}, {self.tiling.down // 4}"
        left, next_left = (builder.allocate("uint32", self.left_words) for _ in range(2))
        builder.call(f"start_groups<{shape}>", self.weights, place)
        self._start(next_left, results)
        with builder.loop(self.rounds) as round_:
            builder.call(f"copy_words<{self.left_words}>", left, next_left)
            with builder.below(round_, self.rounds - 1) as before:
                self._fetch_left(next_left, before + 1)
            builder.call(f"add_floats_as_group<{shape}>", self.sums, left, self.weights, place, builder.render(round_))

    def _start(self, left: Buffer, results: list[_Run]) -> None:
        """Wait for the inputs, and ask for the first round's. A small epilogue's operands arrive during the sums."""
        sketch, early = self.writer.sketch, [position for _, _, positions in results for position in positions]
        is_narrow, is_small = self.tiling.warp_columns // 4 <= _MOST_EARLY, len(early) <= _MOST_EARLY
        pointwise = takewhile(lambda node: node.op.kind is Kind.ELEMENTWISE, sketch.epilogue)
        operands = [x for node in pointwise for x in node.inputs]
        for x, position in product([x for x in operands if x.is_constant], early if is_narrow else []):
            self.writer.read(x, position)
        self.builder.await_inputs()
        self._fetch_left(left, Index(0))
        for x, position in product([x for x in operands if x in sketch.graph.inputs], early if is_small else []):
            self.writer.read(x, position)

    def _fetch_left(self, into: Buffer, round_: Index) -> None:
        """For each chunk and each of the thread's rows, 8 steps. Those in any padding are zeros."""
        gemm, ahead, words = self.gemm, self.tiling.ahead, []
        # Two halves that are inside or outside together are never taken out of their word.
        together = 2 if gemm.itemsize == 2 and gemm.channels % 2 == 0 else 1
        for chunk, pixel, place in product(range(ahead), self.pixels, range(0, 8, together)):
            start = ((self.slice * self.rounds + round_) * ahead + chunk) * CHUNK
            inside, position = self._source(pixel, start + self.quarter * gemm.vector + dealt(place, gemm.vector))
            bits = partial(self._bits, position, together)
            words.append(self.writer.zero_unless(inside, self.node.inputs[0], bits, literal(0, "uint32")))
        if len(words) > self.left_words:
            words = [low | high << 16 for low, high in zip(words[::2], words[1::2], strict=True)]
        for place, word in enumerate(words):
            self.builder.store(into, place, word)

    def _source(self, pixel: Position, step: Index) -> tuple[Expr | bool, Position]:
        """Whether a step of a row is an element of the left operand, and which."""
        gemm, less, (x, w) = self.gemm, self.builder.less, self.node.inputs
        number, channel = divmod(step, gemm.pitch) if gemm.taps > 1 else (Index(0), step)
        inside = both(less(number, gemm.taps), less(channel, gemm.channels))
        if self.node.op is p.conv:
            spatial = under_tap(self.node, pixel[1:], unflatten(number, w.shape[:-2]))
            inside, pixel = both(inside, *map(self.builder.inside, spatial, x.shape[1:-1])), (pixel[0], *spatial)
        return inside, (*pixel, self.group * gemm.channels + channel)

    def _bits(self, position: Position, count: int) -> Expr:
        """One element of the left operand, or two neighbours, in a word."""
        x = self.node.inputs[0]
        first, *rest = (self.writer.bits(x, (*position[:-1], position[-1] + step)) for step in range(count))
        return self.builder.let(first | rest[0] << 16 if rest else first)

    def _results(self) -> Iterator[_Run]:
        """What this thread stores. The warps that have summed slices of one tile share it out."""
        builder, gemm, tiling = self.builder, self.gemm, self.tiling
        run, clamp = tiling.neighbours(gemm), cache(builder.clamp)
        width = gcd(run, gemm.columns)
        while width > 2 and self.count // width < tiling.slices:
            width //= 2
        for turn in range(0, self.count // width, tiling.slices):
            is_own = builder.less(self.slice + turn, self.count // width)
            first = builder.clamp(self.slice + turn, 0, self.count // width - 1) * width
            line, vector, within = unflatten(first, (tiling.warp_rows // 8, tiling.warp_columns // 4 // run, run))
            row = self.first_row + line * 8
            column = self.span * tiling.warp_columns + (vector * 4 + self.quarter) * run + within
            inside = both(self.is_real, is_own, builder.less(row, gemm.rows), builder.less(column, gemm.columns))
            column = clamp(column // width, 0, gemm.columns // width - 1) * width + self.group * gemm.columns
            pixel = self._pixel(row) if line.terms else self.pixels[line.offset]
            yield _Run(inside, first, [(*pixel, column + step) for step in range(width)])

    def _totals_of_slices(self) -> Buffer:
        """Shared memory with every slice's sums."""
        builder = self.builder
        table = builder.shared("float32", builder.threads * self.count)
        with builder.vectorized_stores():
            for place in range(self.count):
                builder.store(table, self._in_table(self.slice, Index(place)), self._total(None, Index(place)))
        builder.barrier()
        return table

    def _in_table(self, slice_: IndexLike, place: Index) -> Index:
        pair, second = divmod(place, 2)
        seats = 32 * self.tiling.down * self.tiling.across
        return ((pair + slice_ * (self.count // 2)) * seats + self.seat) * 2 + second

    def _total(self, table: Buffer | None, place: Index) -> Expr:
        if table is None:
            return self.builder.load(self.sums, place).view("float32")
        first, *others = (self.builder.load(table, self._in_table(i, place)) for i in range(self.tiling.slices))
        return sum(others, first)
