"""Writing the code of one GPU thread.

Schedules and `Elements` deal in single elements. This builder merges the accesses to neighbouring ones into loads and
stores of up to 16 bytes, wherever the index algebra proves them aligned.
"""

from collections import ChainMap
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import add, mul
from typing import Any, TypeAlias

from rabbet.backends.tvm.builder import Buffer, Builder, both
from rabbet.backends.tvm.expr import Expr, bits, call, literal, select, shuffle, vector_type
from rabbet.backends.tvm.gpu.codegen.bytes import BYTES, Byte
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS
from rabbet.backends.tvm.index import Index, IndexLike, Position, Variable
from rabbet.backends.tvm.stack import ir, tirx, tvm_ffi
from rabbet.graph import dims
from rabbet.graph.conditions import provably

_WORD = "uint32"


@dataclass(frozen=True)
class DeviceBuffer(Buffer):
    """A buffer in global or shared memory, which also can be seen as vectors of 32-bit words."""

    size: int
    words: dict[int, Any]
    """TVM's buffer for each such view, by the number of words in a vector."""

    def __hash__(self) -> int:
        return id(self)

    def widths(self, index: Index) -> list[int]:
        """The numbers of elements, greatest first, in the aligned vectors that can hold the one at an index."""
        itemsize, step = bits(self.dtype) // 8, gcd(dims.known_divisor(self.size), _step(index))
        widths = [4 * count // itemsize for count in self.words] if itemsize <= 4 else []
        return [width for width in widths if width > 1 and step % width == 0]


Stores: TypeAlias = dict[tuple[DeviceBuffer, Index], Expr]


class ThreadBuilder(Builder):
    """A builder with a grid of threads, barriers, shared memory, and vectorised loads and stores."""

    def __init__(self, index_dtype: str) -> None:
        super().__init__(index_dtype)
        self.blocks = self.threads = self.cluster = 1
        self.dynamic_bytes = 0
        """Dynamic shared memory, for helpers that do not declare how much they use."""
        self.sizes: dict[int, Any] = {}
        """The kernel's parameter for each atom of an open size. Sums and products of those are left to the device."""
        self._computed: dict[int, Expr] = {}
        self._axes: list[tuple[Any, int]] = []
        self._guard: Expr | bool = True
        self._barriers = 0
        self._held: Stores | None = None
        self._watched: list[tuple[DeviceBuffer, Index]] | None = None

    def size(self, size: int) -> Expr:
        if not dims.is_open(size):
            return super().size(size)
        if size not in self._computed:
            if dims.sole_atom(size):
                self.sizes[size] = parameter = tirx.Var(f"size{len(self.sizes)}", "int64")
                value = Expr(parameter, "int64").astype(self.index_dtype)
            else:
                terms = ([*(x.dim for x in atoms), *[k] * (k != 1 or not atoms)] for atoms, k in dims.terms_of(size))
                value = reduce(add, [reduce(mul, map(self.size, factors)) for factors in terms])
            with self.at_head():
                self._computed[size] = self.let(value)
        return self._computed[size]

    # Threads

    def grid(self, blocks: int, threads: int, cluster: int = 1) -> tuple[Index, Index]:
        """Set the size of the grid. Gives the number of the block, and that of the thread within it.

        Each `cluster` of neighbouring blocks runs at one time, and its blocks can write to each other's shared memory.
        """
        self.blocks, self.threads, self.cluster = blocks, threads, cluster
        if cluster > 1:
            # A block's memory exists only once it has started.
            self.barrier(of_cluster=True)
        return self._axis("blockIdx.x", blocks), self._axis("threadIdx.x", threads)

    def _axis(self, tag: str, extent: int) -> Index:
        # No device has the memory for a grid that needs 64 bits, and allocating is where the user is told so.
        most = dims.LARGEST if dims.is_open(extent) else extent
        dtype = "int32" if most < 2**31 else "int64"
        number, domain = tirx.Var(tag, dtype), ir.Range(literal(0, dtype).tir, literal(most, dtype).tir)
        self._axes.append((tirx.IterVar(domain, number, tirx.IterVar.ThreadIndex, tag), most))
        return self.variable(Expr(number, dtype), 0, extent - 1)

    def body(self) -> Any:
        body = super().body()
        for axis, extent in self._axes:
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        return body

    @contextmanager
    def below(self, index: Index, extent: int) -> Iterator[Index]:
        """Run statements only where `index < extent`, and give the index with that bound."""
        with self.when(self.less(index, extent)):
            yield index if provably(index.high < extent) else self.variable(self.render(index), index.low, extent - 1)

    def barrier(self, *, of_cluster: bool = False) -> None:
        """Wait for the block's other threads, or the cluster's, and see what they stored to shared memory."""
        if of_cluster:
            self.call("await_cluster")
        else:
            self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))
        self._barriers += 1

    def await_inputs(self) -> None:
        """Wait here for the kernel before, rather than at the start. Until now, only weights may have been read."""
        self.call("await_inputs")

    def prefetch(
        self,
        read: Callable[[Position], object],
        position: Position,
        *,
        among: Container[Buffer] | None = None,
        near: bool = True,
    ) -> None:
        """Ask for what `read` would load for a position, where its address follows from the position alone.

        It comes `near`, into the block's own cache, only if no kernel may still be writing it; else into the device's.
        """
        known = {x for index in position for x in index.variables}
        for buffer, index in self.loads_of(lambda: read(position)):
            if index.variables <= known and (among is None or buffer in among):
                self.call("fetch_near" if near else "fetch_ahead", self.address_of(buffer, index))

    def exchange(self, value: Expr, distance: int) -> Expr:
        """The value in the thread of the same warp whose number differs by the bit `distance`."""
        wide = value if bits(value.dtype) >= 32 else value.astype("int32")
        return self.let(Expr(tirx.call_extern(wide.dtype, "exchange", wide.tir, distance), wide.dtype))

    def call(self, helper: str, *arguments: Buffer | Expr | Any) -> None:
        """Call a function of the prelude for its effects: on buffers, numbers, and the kernel's own pointers."""
        values = [
            self.address_of(x, 0) if isinstance(x, Buffer) else x.tir if isinstance(x, Expr) else x for x in arguments
        ]
        self.emit(tirx.Evaluate(tirx.call_extern("int32", helper, *values)))

    # Conditions

    def less(self, left: IndexLike, right: IndexLike) -> Expr | bool:
        """`left < right`. Neighbouring elements mostly get one condition, and so share the loads that it guards."""
        gap = Index.of(left) - right
        if (is_below := provably(gap.high < 0)) or provably(gap.low >= 0):
            return is_below
        step = _step(gap)
        gap = Index(gap.offset // step, {atom: k // step for atom, k in gap.terms.items()})
        if ("negative", gap) not in self.known:
            self.known["negative", gap] = self.let(self.render(gap - gap.offset) < self.size(-gap.offset))
        return self.known["negative", gap]

    def choose(
        self, condition: Expr | bool, then: Callable[[], Expr], otherwise: Callable[[], Expr], lanes: int
    ) -> Expr:
        """A select, so that many loads can be in flight: both sides are computed, but only one touches memory."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        with self._guarded(condition):
            first = then()
        with self._guarded(condition.negated()):
            second = otherwise()
        return self.let(select(condition, first, second))

    def masked(self, condition: Expr | bool, load: Callable[[], Expr], zero: Expr) -> Expr:
        """`choose` between what is only loaded and `zero`, without the select that would wait for the load."""
        if isinstance(condition, bool):
            return load() if condition else zero
        # Nothing that was loaded without this guard may stand in.
        scope: dict[Hashable, Any] = self.known.maps[0]  # type: ignore[assignment]
        outer = self._guard, self.known
        self._guard = both(self._guard, condition)
        self.known = ChainMap(scope.setdefault(("masked", tvm_ffi.StructuralKey(condition.tir)), {}))
        value = self.let(load())
        self._guard, self.known = outer
        return value

    @contextmanager
    def _guarded(self, condition: Expr) -> Iterator[None]:
        # What is computed under a guard is right only there, and is kept for the next use of the same guard.
        scope: dict[Hashable, Any] = self.known.maps[0]  # type: ignore[assignment]
        outer = self._guard, self.known
        self._guard = both(self._guard, condition)
        self.known = self.known.new_child(scope.setdefault(tvm_ffi.StructuralKey(condition.tir), {}))
        yield
        self._guard, self.known = outer

    # Memory

    def tensor(self, pointer: Any, dtype: str, size: int) -> DeviceBuffer:
        """The global memory at a kernel's parameter."""
        return self._memory(self.declare(pointer, dtype, WIDEST_ACCESS), pointer, size, "global")

    def shared(self, dtype: str, size: int) -> DeviceBuffer:
        with self.at_head():
            buffer = self.allocate(dtype, size, "shared")
            return self._memory(buffer, buffer.tir.data, size, "shared")

    def _memory(self, buffer: Buffer, data: Any, size: int, scope: str) -> DeviceBuffer:
        words = {}
        for count in (4, 2, 1):
            dtype, extent = vector_type(_WORD, count), self._int(2**31 - 1)
            words[count] = tirx.decl_buffer([extent], dtype, "words", scope=scope, layout=None)
            self.emit(tirx.DeclBuffer(words[count], data=data))
        return DeviceBuffer(buffer.tir, buffer.dtype, size, words)

    def load(self, buffer: Buffer, index: IndexLike) -> Expr:
        if not isinstance(buffer, DeviceBuffer):
            return super().load(buffer, index)
        index = Index.of(index)
        if self._watched is not None:
            self._watched.append((buffer, index))
        if not (widths := buffer.widths(index)):
            return self._load_guarded(buffer.tir, index, buffer.dtype, 1)
        size = bits(buffer.dtype)
        count = widths[0] * size // 32
        vector, within = _split(index, widths[0])
        if (key := (buffer, vector, count, self._barriers)) not in self.known:
            self.known[key] = self._load_guarded(buffer.words[count], vector, _WORD, count)
        word, shift = divmod(within * size, 32)
        element = self.known[key].pick([word])
        if buffer.dtype in BYTES:
            wide = call(f"{buffer.dtype}_within", "int32", element, literal(shift // 8, "int32"))
            return Byte.of(self.let(wide), buffer.dtype)
        return self.let((element >> shift if shift else element).astype(f"uint{size}").view(buffer.dtype))

    def _load_guarded(self, buffer: Any, index: Index, dtype: str, lanes: int) -> Expr:
        value = tirx.BufferLoad(buffer, [self.render(index).tir])
        if isinstance(self._guard, Expr):
            value = tirx.if_then_else(self._guard.tir, value, literal(0, dtype).spread(lanes).tir)
        return self.let(Expr(value, dtype, lanes))

    def store(self, buffer: Buffer, index: IndexLike, value: Expr) -> None:
        if isinstance(buffer, DeviceBuffer) and self._held is not None:
            self._held[buffer, Index.of(index)] = self.let(value)
        else:
            super().store(buffer, index, value)

    def store_in_cluster(self, buffer: DeviceBuffer, index: IndexLike, value: Expr) -> None:
        """Store to the shared memory of every block in the cluster."""
        self.call(f"store_in_cluster<{self.cluster}>", self.address_of(buffer, index), value)

    @contextmanager
    def vectorized_stores(self) -> Iterator[None]:
        """Hold back the stores of some straight-line code until its end, and then make them as wide as they can be."""
        with self.held_stores() as held:
            yield
        self.flush(held)

    @contextmanager
    def held_stores(self) -> Iterator[Stores]:
        """Collect stores for `flush`. No compiler moves a load above a store, so those that come between would wait."""
        held = self._held = {}
        yield held
        self._held = None

    def flush(self, held: Stores) -> None:
        while held:
            buffer, index = next(iter(held))
            for width in buffer.widths(index):
                vector, within = _split(index, width)
                lanes = [(buffer, index - within + step) for step in range(width)]
                if all(element in held for element in lanes):
                    self._store_words(buffer, vector, [held.pop(element) for element in lanes])
                    break
            else:
                self.store(buffer, index, held.pop((buffer, index)))

    def _store_words(self, buffer: DeviceBuffer, vector: Index, values: list[Expr]) -> None:
        count = 32 // bits(buffer.dtype)
        words = [self.let(_word(values[first : first + count])) for first in range(0, len(values), count)]
        value = shuffle(words, range(len(words)))
        self.emit(tirx.BufferStore(buffer.words[len(words)], value.tir, [self.render(vector).tir]))

    def loads_of(self, read: Callable[[], object]) -> list[tuple[DeviceBuffer, Index]]:
        """The elements that some code would load. The code is not kept."""
        loads = self._watched = []
        with self.when(False):
            read()
        self._watched = None
        return loads

    def anywhere(self, extent: int) -> Index:
        """An index of which only the range is known, for `loads_of`."""
        return Index.of(Variable(Expr(tirx.Var("any", self.index_dtype), self.index_dtype), 0, extent - 1))


def _word(values: list[Expr]) -> Expr:
    """The elements side by side, the first in the lowest bits."""
    unclamped = [x.unclamped for x in values if isinstance(x, Byte) and x.unclamped is not None]
    if len(unclamped) == len(values):
        return call(f"saturated_{values[0].dtype}s", _WORD, *unclamped)
    size = bits(values[0].dtype)
    return reduce(lambda high, low: (high << size) | low, [x.view(f"uint{size}").astype(_WORD) for x in values[::-1]])


def _step(index: Index) -> int:
    """The greatest number that divides all of an index but its constant."""
    varying = (k for atoms, k in dims.terms_of(index.offset) if atoms)
    return gcd(*varying, *map(dims.known_divisor, index.terms.values()))


def _split(index: Index, width: int) -> tuple[Index, int]:
    """Which vector holds an element, and where in it. The width divides every term of the index."""
    vector, within = divmod(index.offset, width)
    return Index(vector, {atom: k // width for atom, k in index.terms.items()}), within
