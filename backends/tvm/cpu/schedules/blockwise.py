"""The schedule for products with weights in 4-bit or 8-bit blocks.

A panel is a few vectors of columns. Each lane has a 32-bit word of its column's steps, so a vector is unpacked by masks
and shifts alone. The steps are multiplied as they are, a group of inputs at a time, and the sum is then corrected for
the zero point and scaled. One row unpacks the weights in registers as they stream in. More rows unpack a panel once,
into memory that stays in the nearest cache, and pass over it in tiles.
"""

from collections.abc import Callable
from itertools import product
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import stored_as
from rabbet.backends.tvm.builder import Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import intrinsic, multiply_add, sum_of_lanes
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.reductions import across_lanes
from rabbet.backends.tvm.cpu.schedules.tiles import Columns, Tile
from rabbet.backends.tvm.expr import Expr, literal, shuffle
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, lane, unflatten
from rabbet.frontend.nn.compressed import LEAST_PEAK, group_size
from rabbet.frontend.nn.quantized.affine import ROUNDER
from rabbet.graph import NDArray, Node, Value, dtypes
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide, is_open, maximum

_CACHE_LINE, _AHEAD_BYTES, _CHUNK_BYTES = 64, 2048, 192 * 1024
_MULTIPLY_BYTES = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_MULTIPLY_WORDS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


def refusal(node: Node) -> str | None:
    x, *weights = node.inputs
    if not all(w.is_constant for w in weights) or is_open(x.shape[-1]):
        return "its weights are not constant"
    return "it has no float64" if any(x.dtype == dtypes.float64 for x in node.inputs) else None


def write_blockwise_matmul(writer: Writer) -> None:
    kind = _Integers if writer.anchor.attrs.rounds and _multiplies_bytes(writer.machine) else _Floats
    kind(writer).write()


def _multiplies_bytes(machine: Machine) -> bool:
    return bool(machine.features & {"ssse3", "dotprod"})


class _Product:
    """What is the same whether the inputs are multiplied as floats or as bytes."""

    height: int
    """The rows of a tile."""
    staged_dtype: str
    flip = 0
    """The bits that are inverted in each stored byte."""

    def __init__(self, writer: Writer) -> None:
        self.writer, (self.x, _, *parameters) = writer, writer.anchor.inputs
        self.bits, self.block_size = writer.anchor.attrs.bits, writer.anchor.attrs.block_size
        self.rows, self.group = prod(self.x.shape[:-1]), group_size(self.block_size)
        count, self.blocks = parameters[0].shape
        self.depth = self.blocks * self.block_size
        self.groups, self.words = self.depth // self.group, self.group * self.bits // 32
        self.lanes = writer.lanes("float32")
        self.vectors = 4 if self.lanes == 4 and not writer.machine.is_x86 else 2
        self.columns = Columns(count, self.lanes, self.vectors, min(count, self.lanes))
        self.width = self.vectors * self.lanes

    def write(self) -> None:
        writer, (_, stored, *parameters) = self.writer, self.writer.anchor.inputs
        columns, flip = self.columns, self.flip

        def by_panel(matrix: NDArray) -> NDArray:
            return columns.arrange(matrix.T).transpose(1, 0, 2)

        def words(data: NDArray) -> NDArray:
            return by_panel(np.ascontiguousarray(data ^ flip if flip else data).view(np.int32))

        def parameter(x: Value) -> tuple[Memory, Value]:
            dtype = stored_as(x.dtype)
            return writer.packed(f"by panel {columns}", dtype, lambda data: by_panel(data.view(dtype)), x), x

        self.stored = writer.packed(f"words by panel {columns} {flip}", "int32", words, stored)
        self.scales, *self.zero_points = map(parameter, parameters)
        rows = ceil_divide(self.rows, self.height) * self.height
        self.staged = writer.scratch("staged", self.staged_dtype, rows * self.depth)
        # For each group of each row: its scale, and its sum.
        self.statistics = writer.scratch("statistics", "float32", rows * self.groups * 2)
        self._stage()
        if possibly(self.rows == 1):
            with writer.only_if(self.rows == 1):
                self._write_row()
        if possibly(self.rows > 1):
            with writer.only_if(self.rows > 1):
                self._write_tiles()

    def _stage(self) -> None:
        x, lanes = self.x, self.lanes
        padding = (*[(0, 0)] * (x.ndim - 1), (0, self.depth - x.shape[-1]))
        # A launch that is shared costs more than one row takes.
        with self.writer.phase(self.rows, self.rows * self.depth // lanes * 16) as phase:
            row = unflatten(phase.item, x.shape[:-1])
            with phase.builder.loop(self.groups) as group:
                starts = (group * self.group + first + lane(lanes) for first in range(0, self.group, lanes))
                found = [
                    phase.elements.read_padded(x, (*row, k), padding, lambda: literal(0, "float32")) for k in starts
                ]
                self.stage_group(phase, phase.item * self.groups + group, [y.spread(lanes) for y in found])

    def round_group(self, phase: Phase, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        """The steps as int32, and their scale. Magnitudes are compared as integers, among which NaN is the greatest."""
        let, peak = phase.builder.let, literal(LEAST_PEAK, "float32").view("int32")
        for vector in vectors:
            peak = let(let(vector.view("int32") & 0x7FFFFFFF).at_least(peak))
        peak = let(intrinsic("vector.reduce.smax", literal(0, "int32"), peak).view("float32"))
        inverse = let(127.0 / peak)
        steps = [let(((phase.math.rounded_product(y, inverse) + ROUNDER).view("int32") << 24) >> 24) for y in vectors]
        return steps, let(peak / 127.0)

    def stage_group(self, phase: Phase, number: Index, vectors: list[Expr]) -> None:
        raise NotImplementedError

    def row_sums(self, phase: Phase, panel: Index, group: Index) -> list[Expr]:
        """For each vector of a panel, the first row's products with one group of steps."""
        raise NotImplementedError

    def unpacked(self) -> Memory:
        """Room for one panel."""
        raise NotImplementedError

    def unpack(self, phase: Phase, target: Memory, panel: Index, group: Index) -> None:
        raise NotImplementedError

    def tile(self, phase: Phase, source: Memory, panel: Index, top: Index, each: Callable[[Index], None]) -> "_Sums":
        """The sums of some rows with an unpacked panel. `each` is called once for each group."""
        raise NotImplementedError

    def word(self, phase: Phase, panel: Index, group: Index, word: IndexLike, vector: int) -> Expr:
        start = ((panel * self.groups + group) * self.words + word) * self.width + vector * self.lanes
        return phase.load(self.stored, start + lane(self.lanes))

    def parameters(self, phase: Phase, panel: Index, group: Index, vector: int) -> tuple[Expr, Expr]:
        """The scales and the zero points."""
        start = (panel * self.blocks + group // (self.block_size // self.group)) * self.width + vector * self.lanes
        scale, *zero = (
            phase.math.loaded(phase.load(memory, start + lane(self.lanes)), x.dtype).astype("float32")
            for memory, x in (self.scales, *self.zero_points)
        )
        return scale, zero[0] - self.flip if zero else literal(2 ** (self.bits - 1) - self.flip, "float32")

    def add_group(self, phase: Phase, total: Cell, sums: Expr, number: Index, scale: Expr, zero: Expr) -> None:
        """Add the raw sums of one group, which `number` counts through all rows."""
        offset = phase.load(self.statistics, number * 2 + 1)
        # Where all zero points are the same, staging has multiplied by that.
        offset = offset * zero if self.zero_points else offset
        if sums.is_float:
            centred = sums + offset
        else:
            centred = multiply_add(sums.astype("float32"), phase.load(self.statistics, number * 2), offset)
        total.set(multiply_add(centred, scale, total.get()))

    def store_sum(self, phase: Phase, number: Index, total: Expr) -> None:
        factor = -1.0 if self.zero_points else float(self.flip - 2 ** (self.bits - 1))
        phase.store(self.statistics, number * 2 + 1, total * factor)

    def _prefetch(self, phase: Phase, panel: Index, group: Index, ahead: int) -> None:
        """A group's steps and scales, so many groups before they are used."""
        size, number = self.words * self.width, panel * self.groups + group + ahead
        for start in range(0, size, _CACHE_LINE // 4):
            phase.prefetch(self.stored, number * size + start)
        phase.prefetch(self.scales[0], number // (self.block_size // self.group) * self.width)

    def _finish(self, phase: Phase, row: Index, vector: Index, total: Expr) -> None:
        column = self.columns.column(phase, vector)
        phase.elements.write((*unflatten(row, self.x.shape[:-1]), column), total.pick(range(self.columns.used_lanes)))

    def _write_row(self) -> None:
        panels = self.columns.panels
        with self.writer.phase(panels, panels * self.groups * self.vectors * self.words * 12) as phase:
            b, panel = phase.builder, phase.item
            totals = [b.cell("float32", self.lanes, 0) for _ in range(self.vectors)]
            with b.loop(self.groups) as group:
                self._prefetch(phase, panel, group, -(-_AHEAD_BYTES // (4 * self.words * self.width)))
                for vector, sums in enumerate(self.row_sums(phase, panel, group)):
                    self.add_group(phase, totals[vector], sums, group, *self.parameters(phase, panel, group, vector))
            for vector, total in enumerate(totals):
                self._finish(phase, ZERO, panel * self.vectors + vector, total.get())

    def _write_tiles(self) -> None:
        """An item is one panel against a chunk of rows, which stays in the second-level cache."""
        panels, tiles, unpacked = self.columns.panels, ceil_divide(self.rows, self.height), self.unpacked()
        tile_bytes = self.height * self.depth * np.dtype(self.staged_dtype).itemsize
        chunks = ceil_divide(tiles, max(_CHUNK_BYTES // tile_bytes, 12))
        chunk = maximum(ceil_divide(tiles, chunks), 1)
        work = tiles * self.height * panels * self.vectors * self.depth // 2
        with self.writer.phase(chunks * panels, work) as phase:
            b, (which, panel) = phase.builder, divmod(phase.item, panels)
            with b.loop(self.groups) as group:
                self.unpack(phase, unpacked, panel, group)
            with phase.part(which, chunk, tiles) as (first, number):
                is_first = b.let(b.render(number).equals(b.render(first)))

                def prefetch(group: Index) -> None:
                    with b.when(is_first):
                        self._prefetch(phase, panel, group, self.groups)

                sums = self.tile(phase, unpacked, panel, number * self.height, prefetch)
                count = b.let(b.render(self.rows - number * self.height)).at_most(self.height)
                with b.loop(self.vectors) as vector, b.loop(b.variable(count, 1, self.height)) as row:
                    own = b.variable(b.render(number * self.height + row), 0, self.rows - 1)
                    self._finish(phase, own, panel * self.vectors + vector, sums(row, vector))


_Sums = Callable[[Index, Index], Expr]
"""By row and vector."""


class _Floats(_Product):
    staged_dtype = "float32"

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.height = min((writer.machine.registers - 2) // self.vectors - 1, 12)

    def stage_group(self, phase: Phase, number: Index, vectors: list[Expr]) -> None:
        if self.writer.anchor.attrs.rounds:
            steps, scale = self.round_group(phase, vectors)
            vectors = [phase.builder.let(y.astype("float32") * scale) for y in steps]
        for place, vector in enumerate(vectors):
            phase.store(self.staged, number * self.group + place * self.lanes + lane(self.lanes), vector)
        self.store_sum(phase, number, across_lanes(phase, "sum", phase.builder.let(sum(vectors[1:], vectors[0]))))

    def _fields(self, word: Expr) -> list[Expr]:
        return [((word >> shift) & 2**self.bits - 1).astype("float32") for shift in range(0, 32, self.bits)]

    def row_sums(self, phase: Phase, panel: Index, group: Index) -> list[Expr]:
        b, ways = phase.builder, 2
        cells = [[b.cell("float32", self.lanes, 0) for _ in range(ways)] for _ in range(self.vectors)]
        with b.loop(self.words) as word:
            for vector in range(self.vectors):
                for place, field in enumerate(self._fields(self.word(phase, panel, group, word, vector))):
                    x = phase.load(self.staged, group * self.group + word * (32 // self.bits) + place)
                    cells[vector][place % ways].set(multiply_add(field, x, cells[vector][place % ways].get()))
        return [first.get() + second.get() for first, second in cells]

    def unpacked(self) -> Memory:
        return self.writer.scratch("panel", "float32", self.depth * self.width, per_thread=True)

    def unpack(self, phase: Phase, target: Memory, panel: Index, group: Index) -> None:
        for vector in range(self.vectors):
            scale, zero = self.parameters(phase, panel, group, vector)
            with phase.builder.loop(self.words) as word:
                for place, field in enumerate(self._fields(self.word(phase, panel, group, word, vector))):
                    k = group * self.group + word * (32 // self.bits) + place
                    phase.store(target, k * self.width + vector * self.lanes + lane(self.lanes), (field - zero) * scale)

    def tile(self, phase: Phase, source: Memory, panel: Index, top: Index, each: Callable[[Index], None]) -> _Sums:
        tile = Tile(phase, Dot(*["float32"] * 3), self.height, self.vectors, self.lanes)
        with phase.builder.loop(self.groups) as group:
            each(group)
            with phase.builder.loop(group * self.group, group * self.group + self.group) as k:
                phase.keep_rolled()
                tile.step(
                    lambda row: phase.load(self.staged, (top + row) * self.depth + k),
                    lambda vector: phase.load(source, k * self.width + vector * self.lanes + lane(self.lanes)),
                )
        return tile.spill(self.lanes)


class _Integers(_Product):
    """A step multiplies four bytes in each lane. With 4 bits, a word's low halves are one step and its high halves the
    next, and the inputs are staged in that order.

    Without VNNI, x86 adds pairs of products in 16 bits. A group of 4-bit steps cannot overflow those, so 8-bit steps
    are taken in two passes of 4 bits.
    """

    staged_dtype = "int8"

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        machine = writer.machine
        self.in_words = machine.is_x86 and not machine.features & {"avx512vnni", "avxvnni"}
        self.passes, self.steps = 2 if self.in_words and self.bits == 8 else 1, self.group // 4
        self.flip = 0x80 if self.bits == 8 and not machine.is_x86 else 0
        self.height = 4 if machine.registers == 16 else 12 // self.vectors

    def stage_group(self, phase: Phase, number: Index, vectors: list[Expr]) -> None:
        steps, scale = self.round_group(phase, vectors)
        order = np.arange(self.group).reshape(-1, 4, 2).swapaxes(1, 2) if self.bits == 4 else np.arange(self.group)
        narrow = shuffle([phase.builder.let(y.astype("int8")) for y in steps], order.ravel().tolist())
        phase.store(self.staged, number * self.group + lane(self.group), narrow)
        phase.store(self.statistics, number * 2, scale)
        self.store_sum(phase, number, sum_of_lanes(sum(steps[1:], steps[0])).astype("float32") * scale)

    def _bytes(self, phase: Phase, panel: Index, group: Index, which: int, step: int, vector: int) -> Expr:
        word, is_high = divmod(step, 2) if self.bits == 4 else (step, which)
        found = self.word(phase, panel, group, word, vector)
        return found if self.bits == 8 and self.passes == 1 else (found >> 4 if is_high else found) & 0x0F0F0F0F

    def _start(self, phase: Phase) -> Cell:
        return phase.builder.cell(*(("int16", 2 * self.lanes) if self.in_words else ("int32", self.lanes)), 0)

    def _inputs(self, phase: Phase, start: Index) -> Expr:
        return phase.builder.let(phase.load(self.staged, start + lane(4)).view("int32").spread(self.lanes))

    def _step(self, total: Cell, weights: Expr, inputs: Expr) -> None:
        before, operands = total.get(), (weights.view("int8"), inputs.view("int8"))
        if self.in_words:
            total.set(before + intrinsic(_MULTIPLY_BYTES[self.lanes], before, *operands))
        else:
            name = f"x86.avx512.vpdpbusd.{self.lanes * 32}" if self.writer.machine.is_x86 else "aarch64.neon.sdot"
            total.set(intrinsic(name, before, before, *operands))

    def _total(self, cell: Cell, which: int) -> Expr:
        if not self.in_words:
            return cell.get()
        factor = literal(16**which, "int16").spread(2 * self.lanes)
        return intrinsic(_MULTIPLY_WORDS[self.lanes], literal(0, "int32").spread(self.lanes), cell.get(), factor)

    def row_sums(self, phase: Phase, panel: Index, group: Index) -> list[Expr]:
        cells = {key: self._start(phase) for key in product(range(self.vectors), range(self.passes))}
        for step in range(self.steps):
            inputs = self._inputs(phase, group * self.group + step * 4)
            for (vector, which), cell in cells.items():
                self._step(cell, self._bytes(phase, panel, group, which, step, vector), inputs)
        totals = [[self._total(cells[v, which], which) for which in range(self.passes)] for v in range(self.vectors)]
        return [sum(others, first) for first, *others in totals]

    def unpacked(self) -> Memory:
        return self.writer.scratch("panel", "int32", self.passes * self.depth // 4 * self.width, per_thread=True)

    def _slot(self, group: Index, which: int, step: IndexLike, vector: int) -> Index:
        return ((group * self.passes + which) * self.steps + step) * self.width + vector * self.lanes + lane(self.lanes)

    def unpack(self, phase: Phase, target: Memory, panel: Index, group: Index) -> None:
        for place in product(range(self.passes), range(self.steps), range(self.vectors)):
            phase.store(target, self._slot(group, *place), self._bytes(phase, panel, group, *place))

    def tile(self, phase: Phase, source: Memory, panel: Index, top: Index, each: Callable[[Index], None]) -> _Sums:
        b, places = phase.builder, list(product(range(self.height), range(self.vectors)))
        totals = {place: b.cell("float32", self.lanes, 0) for place in places}
        with b.loop(self.groups) as group:
            each(group)
            sums: dict[tuple[int, int], Expr] = {}
            for which in range(self.passes):
                cells = {place: self._start(phase) for place in places}
                if self.in_words:
                    phase.free_registers()
                with b.loop(self.steps) as step:
                    # Unrolled, the sums would be added up in another order, which needs more registers than there are.
                    phase.keep_rolled()
                    weights = [phase.load(source, self._slot(group, which, step, v)) for v in range(self.vectors)]
                    for row in range(self.height):
                        inputs = self._inputs(phase, (top + row) * self.depth + group * self.group + step * 4)
                        for vector in range(self.vectors):
                            self._step(cells[row, vector], weights[vector], inputs)
                for place, cell in cells.items():
                    sums[place] = b.let(self._total(cell, which) + sums[place] if which else self._total(cell, which))
            parameters = [self.parameters(phase, panel, group, vector) for vector in range(self.vectors)]
            for (row, vector), total in totals.items():
                self.add_group(phase, total, sums[row, vector], (top + row) * self.groups + group, *parameters[vector])
        stack = b.allocate("float32", self.height * self.width)
        for (row, vector), total in totals.items():
            b.store(stack, row * self.width + vector * self.lanes + lane(self.lanes), total.get())
        return lambda row, vector: b.load(stack, row * self.width + vector * self.lanes + lane(self.lanes))
