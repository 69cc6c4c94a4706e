"""What a schedule writes a kernel with: its phases, its scratch memory, its packed weights and its knobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rabbet.backends.tvm.arithmetic import stored_as
from rabbet.backends.tvm.builder import Buffer, pointer
from rabbet.backends.tvm.cpu.codegen.avx512_math import Avx512Math
from rabbet.backends.tvm.cpu.codegen.look_ups import looked_up
from rabbet.backends.tvm.cpu.codegen.neon_math import NeonMath
from rabbet.backends.tvm.cpu.codegen.transpose import TransposingBuilder
from rabbet.backends.tvm.cpu.codegen.vector_math import VectorMath
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.code import LOCAL, Pointer
from rabbet.backends.tvm.cpu.native.local_memory import LOCAL_BYTES
from rabbet.backends.tvm.elements import Elements
from rabbet.backends.tvm.expr import Expr, bits, select, shuffle
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Variable, lane
from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.stack import ir, tirx
from rabbet.graph import NDArray, Node, Value, dims
from rabbet.graph.conditions import possibly, provably
from rabbet.graph.dims import is_open
from rabbet.lowering.backend import Choice
from rabbet.lowering.sketches import Sketch

Setting = TypeVar("Setting")

_CACHE_LINE = 64
# TVM cannot name LLVM's bfloat vectors.
_TO_BFLOAT16 = """
define <16 x i16> @rabbet_to_bfloat16(<16 x float> %x) {
  %halves = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %bits = bitcast <16 x bfloat> %halves to <16 x i16>
  ret <16 x i16> %bits
}
"""


@dataclass(frozen=True)
class Memory:
    """Something that a kernel's phases can read or write."""

    name: str
    dtype: str
    pointer: Pointer | None
    """None if it always lies in local memory."""
    thread_stride: int = 0
    """The bytes from one thread's copy to the next, if each has its own."""
    local_offset: int | None = None
    """Where it lies in a thread's local memory instead, in the calls in which it fits."""

    @property
    def line(self) -> int:
        """The elements in a line of the cache."""
        return _CACHE_LINE * 8 // bits(self.dtype)


@dataclass(frozen=True)
class Packing:
    """Weights as a kernel reads them, made from some of a sketch's constants."""

    layout: str
    """Tells all about what `pack` does."""
    sources: Sequence[tuple[int, ...]]
    """Each constant's place in the sketch: the number of a node that reads it, and the position of that operand."""
    pack: Callable[..., NDArray]


@dataclass(frozen=True)
class Written:
    """One phase of a kernel."""

    function: Any
    items: int
    work: int
    arguments: Sequence[int | Pointer]

    def only_if(self, indicator: int) -> "Written":
        return replace(self, items=self.items * indicator)


class Writer:
    """Collects the kernel for one sketch. Its phases run one after another, each shared among the threads."""

    def __init__(self, sketch: Sketch, machine: Machine, threads: int, choice: Choice) -> None:
        self.sketch, self.machine, self.threads, self._choice = sketch, machine, threads, choice
        self._nodes = sketch.graph.nodes
        self.phases: list[Written] = []
        self.packings: list[Packing] = []
        self.scratch_bytes = self._local_bytes = 0
        self.wanted: dict[int, int] = {}
        """The open sizes that `least` took to be large, each with how large."""
        self.is_narrow = False
        self.knobs: dict[str, Sequence[Any]] = {}
        self.settings: dict[str, Any] = {}
        self.nest: Nest | None = None
        """What MetaSchedule could schedule in this kernel."""
        operands = (*sketch.graph.inputs, sketch.output)
        names = [*["input"] * len(sketch.graph.inputs), "output"]
        self._scratch = len(operands)
        self._stored = {x: Memory(names[i], stored_as(x.dtype), Pointer(i)) for i, x in enumerate(operands)}

    @property
    def anchor(self) -> Node:
        assert self.sketch.anchor is not None
        return self.sketch.anchor

    def lanes(self, dtype: str) -> int:
        return self.machine.vector_bytes * 8 // bits(dtype)

    def least(self, size: int, enough: int) -> int:
        """What to fit tiles to: a fixed size as it is, and for an open one `enough`.

        If a call could make that size smaller, the kernel is written again for such calls, with its lower bound.
        """
        if not is_open(size):
            return size
        if provably(size >= enough) or dims.upper_bound(size) < enough or self.is_narrow:
            return max(1, min(enough, dims.lower_bound(size))) if not provably(size >= enough) else enough
        self.wanted[size] = max(enough, self.wanted.get(size, 0))
        return enough

    def write(self, schedule: Callable[["Writer"], None]) -> None:
        """The kernel, with a second set of phases for small sizes if it needs one. A call runs one of the two."""
        schedule(self)
        if self.wanted:
            wide, scratch = self.phases, self.scratch_bytes
            self.phases, self.scratch_bytes, self._local_bytes, self.is_narrow = [], 0, 0, True
            schedule(self)
            fits = dims.minimum(*(dims.indicator(size >= enough) for size, enough in self.wanted.items()))
            self.phases = [*(x.only_if(fits) for x in wide), *(x.only_if(1 - fits) for x in self.phases)]
            self.scratch_bytes = dims.maximum(scratch, self.scratch_bytes)

    @contextmanager
    def only_if(self, condition: object) -> Iterator[None]:
        """The phases that are written inside run in the calls whose sizes meet a condition."""
        count = len(self.phases)
        yield
        self.phases[count:] = [x.only_if(dims.indicator(condition)) for x in self.phases[count:]]

    @contextmanager
    def within(self, part: Sketch) -> Iterator[None]:
        """Inside, schedules see only the part of the sketch that leads to one value, with that part's anchor."""
        whole, self.sketch = self.sketch, part
        yield
        self.sketch = whole

    def knob(self, name: str, settings: Sequence[Setting]) -> Setting:
        """A choice that tuning may make among settings, which are JSON data. Untuned, it is the first."""
        if self.is_narrow:
            return settings[0]
        self.knobs[name] = settings
        self.settings[name] = chosen = next((x for x in settings if x == self._choice.get(name)), settings[0])
        return chosen

    def searched(self, nest: Nest) -> Any | None:
        """The loops that a search found for a nest, if tuning chose any."""
        if is_open(*vars(nest).values()):
            return None
        self.nest = nest
        if (decisions := self._choice.get("search")) is None:
            return None
        from rabbet.backends.tvm.search.space import scheduled

        if (loops := scheduled(nest, decisions)) is not None:
            self.settings["search"] = decisions
        return loops

    def scratch(self, name: str, dtype: str, size: int, *, per_thread: bool = False) -> Memory:
        nbytes = dims.ceil_divide(size * (bits(dtype) // 8), _CACHE_LINE) * _CACHE_LINE
        start, end = self._local_bytes, self._local_bytes + nbytes
        is_local = per_thread and self.threads > 1 and not self.machine.is_exported and possibly(end <= LOCAL_BYTES)
        self._local_bytes = end if is_local else start
        if is_local and provably(end <= LOCAL_BYTES):
            return Memory(name, dtype, None, nbytes, start)
        place = Pointer(self._scratch, self.scratch_bytes)
        memory = Memory(name, dtype, place, nbytes if per_thread else 0, start if is_local else None)
        self.scratch_bytes += nbytes * (self.machine.most_threads(self.threads) if per_thread else 1)
        return memory

    def packed(self, layout: str, dtype: str, pack: Callable[..., NDArray], *constants: Value) -> Memory:
        nodes = self._nodes
        sources = [next((i, n.inputs.index(x)) for i, n in enumerate(nodes) if x in n.inputs) for x in constants]
        self.packings.append(Packing(layout, sources, pack))
        return Memory("weights", dtype, Pointer(self._scratch + len(self.packings)))

    def stored(self, value: Value) -> Memory:
        """An input, the output, or a constant as it is."""
        if value not in self._stored:
            self._stored[value] = self.packed("", stored_as(value.dtype), lambda data: data, value)
        return self._stored[value]

    @contextmanager
    def phase(self, items: int, work: int) -> Iterator["Phase"]:
        """Write what is done for one of `items` items. `work` is about how many vector operations they all take."""
        phase = Phase(self)
        with phase.items(items):
            yield phase
        self.phases.append(Written(phase.function(), items, work, phase.arguments))


class CellBuilder(TransposingBuilder):
    def let(self, value: Expr) -> Expr:
        # TVM's LLVM generator analyses whatever is bound to a name, which fails on vectors and takes exponential time
        # on long chains. It does not look into memory, which LLVM turns back into registers.
        if value.is_literal or value.is_named:
            return value
        if value.dtype == "bool":
            return self.let(value.astype("uint8")).astype("bool")
        cell, where = self.allocate(value.dtype, value.lanes).tir, [self.render(lane(value.lanes)).tir]
        self.emit(tirx.BufferStore(cell, value.tir, where))
        return Expr(tirx.BufferLoad(cell, where), value.dtype, value.lanes, is_named=True)


class _PhaseBuilder(CellBuilder):
    def __init__(self, argument: Callable[[int], Expr], machine: Machine) -> None:
        super().__init__("int64")
        self._argument, self._sizes, self._machine = argument, dict[int, Expr](), machine

    def load(self, buffer: Buffer, index: IndexLike) -> Expr:
        return looked_up(self, self._machine, buffer, Index.of(index)) or super().load(buffer, index)

    def store(self, buffer: Buffer, index: IndexLike, value: Expr) -> None:
        """For AArch64, LLVM 22 stores three bytes in the wrong places if they come from 64 bits. So one goes alone."""
        first, step, lanes = Index.of(index).as_ramp() or (ZERO, 0, 1)
        if self._machine.is_x86 or lanes % 4 != 3 or bits(buffer.dtype) != 8:
            super().store(buffer, index, value)
            return
        value, last = self.let(value.spread(lanes)), lanes - 1
        super().store(buffer, first + lane(last) * step, value.pick(range(last)))
        super().store(buffer, first + last * step, value.pick([last]))

    def size(self, size: int) -> Expr:
        if not is_open(size):
            return super().size(size)
        if size not in self._sizes:
            self._sizes[size] = self._argument(size)
        return self._sizes[size]

    def less(self, left: IndexLike, right: IndexLike) -> Expr | bool:
        """Where the bound can only fall between two vectors, the first lane answers for all."""
        first, step, lanes = Index.of(left).as_ramp() or (ZERO, 0, 1)
        gap = Index.of(right) - first
        is_whole = step == 1 and all(dims.known_divisor(k) % lanes == 0 for k in (gap.offset, *gap.terms.values()))
        return super().less(first if is_whole and not gap.varies_by_lane else left, right)


class Phase:
    """One function of a kernel."""

    item: Index

    def __init__(self, writer: Writer) -> None:
        self.writer, self.builder = writer, _PhaseBuilder(self.argument, writer.machine)
        kind = Avx512Math if writer.machine.vector_bytes == 64 else VectorMath if writer.machine.is_x86 else NeonMath
        self.math = kind(self.builder, writer.sketch.graph, self._to_bfloat16)
        self.arguments: list[int | Pointer] = []
        self.imports: set[str] = set()
        """Modules of LLVM's IR whose functions it calls."""
        self._ending = ExitStack()
        self._hidden: dict[str, Expr] = {}
        self._buffers: dict[Memory, Buffer] = {}
        self._table_pointer = pointer("arguments", "int64")
        self._first, self._end, self._thread = (Expr(tirx.Var(n, "int64"), "int64") for n in ("first", "end", "thread"))
        with self.builder.at_head():
            self._table = self.builder.declare(self._table_pointer, "int64", 8)
            self._forbid_vectorising()

    @property
    def elements(self) -> Elements:
        return Elements(self.writer.sketch, self.builder, self.math, lambda x: self.buffer(self.writer.stored(x)))

    @property
    def thread(self) -> Index:
        """The number of the thread that runs the item."""
        return self.builder.variable(self._thread, 0, self.writer.machine.most_threads(self.writer.threads) - 1)

    def function(self) -> Any:
        parameters = [self._table_pointer, self._first.tir, self._end.tir, self._thread.tir]
        function = tirx.PrimFunc(parameters, importing(sorted(self.imports), self.builder.body()))
        return function.with_attr("tirx.noalias", True)

    @contextmanager
    def items(self, count: int) -> Iterator[None]:
        first, end = (Index(0, {Variable(bound, 0, count): 1}) for bound in (self._first, self._end))
        with self._ending, self.builder.loop(first, end) as self.item:
            yield

    def at_end(self, write: Callable[[], None]) -> None:
        """Have something written after the loop over the items."""
        self._ending.callback(write)

    def argument(self, value: int | Pointer) -> Expr:
        self.arguments.append(value)
        with self.builder.at_head():
            return self.builder.load(self._table, len(self.arguments) - 1)

    def buffer(self, memory: Memory) -> Buffer:
        if memory not in self._buffers:
            address = self._address(memory)
            with self.builder.at_head():
                self._buffers[memory] = self.builder.at_address(address, memory.dtype, memory.name)
        return self._buffers[memory]

    def _address(self, memory: Memory) -> Expr:
        if memory.local_offset is None:
            return self._address_in_operand(memory)
        local = self.argument(LOCAL) + self._thread * LOCAL_BYTES + self.argument(memory.local_offset)
        if memory.pointer is None:
            return local
        in_arena = self._address_in_operand(memory)
        return select(self.argument(memory.local_offset + memory.thread_stride) <= LOCAL_BYTES, local, in_arena)

    def _address_in_operand(self, memory: Memory) -> Expr:
        assert memory.pointer is not None
        first = self.argument(memory.pointer)
        return first + self._thread * self.argument(memory.thread_stride) if memory.thread_stride else first

    def load(self, memory: Memory, index: IndexLike) -> Expr:
        return self.builder.load(self.buffer(memory), index)

    def store(self, memory: Memory, index: IndexLike, value: Expr) -> None:
        self.builder.store(self.buffer(memory), index, value)

    def hidden(self, vector: NDArray) -> Expr:
        """A constant vector whose elements the compiler cannot see."""
        if (layout := f"{vector.dtype}{vector.tolist()}") not in self._hidden:
            buffer = self.buffer(self.writer.packed(layout, vector.dtype.name, lambda: vector))
            with self.builder.at_head():
                self._hidden[layout] = self.builder.load(buffer, lane(len(vector)))
        return self._hidden[layout]

    def _to_bfloat16(self, x: Expr) -> Expr | None:
        """The instruction takes subnormal numbers for zero, as those for products do. A plain cast does not use it."""
        if not (x.lanes % 16 == 0 and "avx512bf16" in self.writer.machine.features and self.writer.sketch.anchor):
            return None
        self.imports.add(_TO_BFLOAT16)
        x = self.builder.let(x)
        parts = (x.pick(range(start, start + 16)).tir for start in range(0, x.lanes, 16))
        halves = [Expr(tirx.call_pure_extern("uint16x16", "rabbet_to_bfloat16", part), "uint16", 16) for part in parts]
        return shuffle(halves, range(x.lanes))

    def free_registers(self) -> None:
        """Have the compiler keep no vector in a register past this point.

        It otherwise holds on to an epilogue's constants, and spills the sums of the loop before it to make room.
        """
        machine = self.writer.machine
        names = ",".join(f"~{{{'xmm' if machine.is_x86 else 'v'}{n}}}" for n in range(machine.registers))
        self._empty_assembly("rabbet_clobber", names)

    def keep_rolled(self) -> None:
        """Keep the compiler from unrolling the loop that this is in, as it unrolls none that calls something."""
        self._empty_assembly("rabbet_nothing", "")

    def _forbid_vectorising(self) -> None:
        """Keep LLVM's vectorisers out of the function, by an attribute that it inherits from what it inlines.

        Under a condition, LLVM 22 divides by a run-time number only if the first lane meets that condition, and then
        reads all the lanes through the quotient.
        """
        self._empty_assembly("rabbet_as_written", "", "noimplicitfloat")

    def _empty_assembly(self, name: str, clobbers: str, attribute: str = "") -> None:
        # It touches no memory that the kernel sees, so loads may be moved out of a loop that holds it.
        effects = "nounwind willreturn memory(inaccessiblemem: readwrite)"
        body = f'call void asm sideeffect "", "{clobbers}"() {effects} ret void'
        self.imports.add(f"define void @{name}() {attribute} {{ {body} }}")
        self.builder.emit(tirx.Evaluate(tirx.call_extern("void", name)))

    def prefetch(self, memory: Memory, index: IndexLike) -> None:
        """Ask for a line to be brought into the second-level cache. Any address will do."""
        address = self.builder.address_of(self.buffer(memory), index)
        self.builder.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))

    def prefetch_run(self, memory: Memory, start: Expr, lines: IndexLike) -> None:
        """`prefetch` so many neighbouring lines."""
        first = self.builder.variable(start, 0, dims.LARGEST)
        with self.builder.loop(lines) as number:
            self.prefetch(memory, first + number * memory.line)

    def block_start(self, block: Index, size: int, extent: int) -> Index:
        """Where a block of `size` starts. The last is moved back to end with the extent, and repeats a little work.

        The extent is no less than `size`.
        """
        if not is_open(extent) and extent % size == 0:
            return self.builder.clamp(block, 0, extent // size - 1) * size
        b = self.builder
        if is_open(extent):
            return b.variable(b.let(b.render(block * size)).at_most(b.size(extent - size)), 0, extent - size)
        return b.clamp(block * size, 0, extent - size)

    def block(self, number: Index, size: int, extent: int) -> "Block":
        """One of the blocks that cover an extent, however short that is."""
        if provably(extent >= size):
            return Block(self, self.block_start(number, size, extent), size)
        start = self.builder.variable(self.builder.render(number * size), 0, extent - 1)
        count = self.builder.let(self.builder.render(extent - start)).at_most(size)
        return Block(self, start, self.builder.variable(count, 1, size), extent)

    def part_bounds(self, number: Index, size: int, total: int) -> tuple[Index, Index]:
        """Where one part of `range(total)` starts and ends, for parts of `size`."""
        b, length = self.builder, self.argument(size)
        first = b.variable(b.render(number) * length, 0, total)
        return first, b.variable(b.let(b.render(first) + length).at_most(self.argument(total)), 0, total)

    @contextmanager
    def part(self, number: Index, size: int, total: int) -> Iterator[tuple[Index, Index]]:
        """A loop over such a part. Gives the part's start, and the counter."""
        first, end = self.part_bounds(number, size, total)
        with self.builder.loop(first, end) as counter:
            yield first, counter

    def vectors(self, extent: int, lanes: int) -> Iterator[Index]:
        """A loop of whole vectors over an extent, and then its tail."""
        if is_open(extent) or extent >= lanes:
            with self.builder.loop(extent // lanes) as vector:
                yield vector * lanes + lane(lanes)
        yield from self.tail(extent - extent % lanes, extent % lanes)

    def tail(self, start: int, count: int) -> Iterator[Index]:
        """What whole vectors leave: one narrower vector, or a loop of single elements if their number is open."""
        if is_open(count):
            with self.builder.loop(start, start + count) as element:
                yield element
        elif count:
            yield lane(count) + start


@dataclass(frozen=True)
class Block:
    """Some neighbours along an axis. Where the block overhangs the extent, the last stands in for the missing."""

    phase: Phase
    start: Index
    count: IndexLike
    """How many of them there are."""
    extent: int | None = None
    """None if it never overhangs."""

    def __getitem__(self, number: IndexLike) -> Index:
        """For reading, with any number within the block's size."""
        if self.extent is None or Index.of(number) == ZERO:
            return self.start + number
        b = self.phase.builder
        return b.variable(b.let(b.render(self.start + number)).at_most(b.size(self.extent - 1)), 0, self.extent - 1)

    def existing(self, number: Index) -> Index:
        """For a number below `count`."""
        b = self.phase.builder
        return (
            self.start + number
            if self.extent is None
            else b.variable(b.render(self.start + number), 0, self.extent - 1)
        )


def importing(modules: Sequence[str], body: Any) -> Any:
    """A function's body that may call, and inline, the functions of some modules of LLVM's IR."""
    for module in modules:
        body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(module), body)
    return body
