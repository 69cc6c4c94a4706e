"""Writing the statements of one TVM function: loops, branches, loads and stores."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from rabbet.backends.tvm.expr import Expr, bits, literal, select, vector_type
from rabbet.backends.tvm.index import Atom, Division, Index, IndexLike, Lane, Variable, lane
from rabbet.backends.tvm.stack import ir, tirx
from rabbet.graph.conditions import provably
from rabbet.graph.dims import is_open, maximum, minimum, upper_bound


@dataclass(frozen=True)
class Buffer:
    """Flat memory. TVM takes it that two buffers never overlap."""

    tir: Any
    dtype: str


@dataclass(frozen=True)
class Cell:
    """A scalar or a vector that changes, such as an accumulator. It ends up in a register."""

    builder: "Builder"
    buffer: Buffer
    lanes: int

    def get(self) -> Expr:
        return self.builder.load(self.buffer, lane(self.lanes))

    def set(self, value: Expr) -> None:
        self.builder.store(self.buffer, lane(self.lanes), value)


class Builder:
    def __init__(self, index_dtype: str) -> None:
        self.index_dtype = index_dtype
        self.known: ChainMap[Hashable, Expr] = ChainMap()
        """What was computed in the enclosing scopes, and may be used again."""
        self.scattered = 0
        """How many elements have been loaded or stored one by one, for want of a contiguous vector."""
        self._head: list[Any] = []
        self._blocks: list[list[Any]] = [[]]

    def body(self) -> Any:
        """The finished function's statement."""
        (statements,) = self._blocks
        return _sequence([*self._head, *statements])

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    @contextmanager
    def scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Collect statements, and emit what `wrap` makes of them, unless that is None."""
        self._blocks.append([])
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        if (statement := wrap(_sequence(self._blocks.pop()))) is not None:
            self.emit(statement)

    @contextmanager
    def at_head(self) -> Iterator[None]:
        """Emit at the start of the function, where every later statement sees the result."""
        self._blocks.append(self._head)
        inner, self.known = self.known, ChainMap()
        yield
        self.known = inner
        self._blocks.pop()

    # Values

    def let(self, value: Expr) -> Expr:
        """Compute a value here, once."""
        if value.is_literal or value.is_named:
            return value
        name = tirx.Var("v", vector_type(value.dtype, value.lanes))
        self.emit(tirx.Bind(name, value.tir))
        return Expr(name, value.dtype, value.lanes, is_named=True)

    def variable(self, value: Expr, low: int, high: int) -> Index:
        """An integer as an index, on the caller's word that it lies between `low` and `high`."""
        return Index.of(Variable(self.let(value.astype(self.index_dtype)), low, high, value.lanes > 1))

    def clamp(self, index: Index, low: IndexLike, high: IndexLike) -> Index:
        low, high = Index.of(low), Index.of(high)
        above, below = provably(index.low >= low.high), provably(index.high <= high.low)
        if above and below:
            return index
        value = self.let(self.render(index))
        value = value if above else self.let(value.at_least(self.render(low)))
        value = value if below else value.at_most(self.render(high))
        return self.variable(
            value, minimum(maximum(index.low, low.low), high.low), minimum(maximum(index.high, low.high), high.high)
        )

    def less(self, left: IndexLike, right: IndexLike) -> Expr | bool:
        """`left < right`, decided now if their bounds decide it."""
        gap = Index.of(right) - left
        if provably(gap.low > 0):
            return True
        return False if provably(gap.high <= 0) else self.render(left) < self.render(right)

    def inside(self, index: Index, extent: IndexLike) -> Expr | bool:
        return both(self.less(-1, index), self.less(index, extent))

    def render(self, index: IndexLike) -> Expr:
        index = Index.of(index)
        terms = [self._atom(x) if provably(k == 1) else self._atom(x) * self.size(k) for x, k in index.terms.items()]
        if is_open(index.offset) or index.offset or not terms:
            terms.append(self.size(index.offset))
        # Scalars are summed first, so that a vector is touched once.
        first, *others = sorted(terms, key=lambda term: term.lanes)
        return sum(others, first)

    def size(self, size: int) -> Expr:
        """An extent, an offset or a stride."""
        return literal(size, self.index_dtype)

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Lane):
            return Expr(tirx.Ramp(self._int(0), self._int(1), atom.lanes), self.index_dtype, atom.lanes)
        if isinstance(atom, Division):
            if atom not in self.known:
                # Many processors take far longer to divide 64 bits by a number that the compiler does not know.
                is_narrow = is_open(atom.divisor) and max(map(upper_bound, (atom.dividend.high, atom.divisor))) < 2**31
                dtype = "uint32" if is_narrow else f"u{self.index_dtype}"
                dividend, divisor = self.render(atom.dividend).astype(dtype), self.size(maximum(atom.divisor, 1))
                divisor = divisor.astype(dtype) if is_open(atom.divisor) else dividend.like(atom.divisor)
                result = dividend % divisor if atom.remainder else dividend / divisor
                self.known[atom] = self.let(result.astype(self.index_dtype))
            return self.known[atom]
        expr: Expr = atom.expr
        return expr

    def _int(self, number: int) -> Any:
        return literal(number, self.index_dtype).tir

    # Control

    @contextmanager
    def loop(self, start: IndexLike, stop: IndexLike | None = None) -> Iterator[Index]:
        """`for i in range(start, stop)`. A loop that is known to run once is not written."""
        start, stop = map(Index.of, (0, start) if stop is None else (start, stop))
        if not is_open((stop - start).offset) and stop - start == Index(1):
            yield start
            return
        counter = tirx.Var("i", self.index_dtype)
        first, count = self.render(start).tir, self.render(stop - start).tir
        with self.scope(lambda body: tirx.For(counter, first, count, tirx.ForKind.SERIAL, body)):
            low, high = start.low, stop.high - 1
            yield Index.of(
                Variable(Expr(counter, self.index_dtype), low, high if is_open(low, high) else max(low, high))
            )

    @contextmanager
    def loops(self, extents: Sequence[int]) -> Iterator[tuple[Index, ...]]:
        """Nested loops, the first outermost."""
        with ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(extent)) for extent in extents)

    @contextmanager
    def repeat(self, condition: Cell) -> Iterator[None]:
        """`while condition:`, for a cell that holds an integer."""
        test = Expr(tirx.BufferLoad(condition.buffer.tir, [self._int(0)]), condition.buffer.dtype).astype("bool")
        with self.scope(lambda body: tirx.While(test.tir, body)):
            yield

    def when(self, condition: Expr | bool) -> Any:
        """`with builder.when(condition):` runs the statements only if a scalar condition holds."""
        if isinstance(condition, bool):
            return self.scope(lambda body: body if condition else None)
        return self.scope(lambda body: tirx.IfThenElse(condition.tir, body, None))

    def branch(self, condition: Expr | bool, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """`if condition: then() else: otherwise()`, for a scalar condition."""
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        bodies: list[Any] = []
        for write in (then, otherwise):
            with self.scope(bodies.append):
                write()
        self.emit(tirx.IfThenElse(condition.tir, *bodies))

    def choose(
        self, condition: Expr | bool, then: Callable[[], Expr], otherwise: Callable[[], Expr], lanes: int
    ) -> Expr:
        """One of two values. Only a condition that differs from lane to lane computes both."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        if condition.lanes > 1:
            return self.let(select(condition, then(), otherwise()))
        cells: list[tuple[Cell, str]] = []

        def keep(value: Expr) -> None:
            if not cells:
                with self.at_head():
                    cells.append((self.cell("uint8" if value.dtype == "bool" else value.dtype, lanes), value.dtype))
            cells[0][0].set(value.astype(cells[0][0].buffer.dtype))

        self.branch(condition, lambda: keep(then()), lambda: keep(otherwise()))
        return cells[0][0].get().astype(cells[0][1])

    # Memory

    def declare(self, pointer: Any, dtype: str, alignment: int = 1) -> Buffer:
        """The memory at a pointer, which is aligned to `alignment` bytes."""
        extent = self._int(2**31 - 1)
        buffer = tirx.decl_buffer([extent], dtype, pointer.name, pointer, data_alignment=alignment, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=pointer))
        return Buffer(buffer, dtype)

    def at_address(self, address: Expr, dtype: str, name: str) -> Buffer:
        """The memory at an address that is held as an integer."""
        variable = pointer(name, dtype)
        self.emit(tirx.Bind(variable, tirx.reinterpret(variable.ty, address.tir)))
        return self.declare(variable, dtype, bits(dtype) // 8)

    def allocate(self, dtype: str, size: int, scope: str = "local") -> Buffer:
        """Memory that is private to the thread, or, on a GPU, "shared" within its block."""
        buffer = tirx.decl_buffer([self._int(size)], dtype, scope, scope=scope, data_alignment=64, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return Buffer(buffer, dtype)

    def cell(self, dtype: str, lanes: int = 1, initial: Expr | float | None = None) -> Cell:
        cell = Cell(self, self.allocate(dtype, lanes), lanes)
        if initial is not None:
            cell.set(initial if isinstance(initial, Expr) else literal(initial, dtype))
        return cell

    def load(self, buffer: Buffer, index: IndexLike) -> Expr:
        where = self._address(Index.of(index))
        return self.let(Expr(tirx.BufferLoad(buffer.tir, [where.tir]), buffer.dtype, where.lanes))

    def store(self, buffer: Buffer, index: IndexLike, value: Expr) -> None:
        where = self._address(Index.of(index))
        assert value.dtype == buffer.dtype, f"{value.dtype} is stored to {buffer.dtype}"
        self.emit(tirx.BufferStore(buffer.tir, value.spread(where.lanes).tir, [where.tir]))

    def address_of(self, buffer: Buffer, index: IndexLike) -> Any:
        return tirx.address_of(tirx.BufferLoad(buffer.tir, [self.render(index).tir]))

    def _address(self, index: Index) -> Expr:
        if (ramp := index.as_ramp()) is None:
            where = self.render(index)
            self.scattered += 2 * where.lanes
            return where
        base, step, lanes = ramp
        if lanes == 1:
            return self.render(base)
        self.scattered += 0 if provably(step == 1) else lanes
        return Expr(tirx.Ramp(self.render(base).tir, self.size(step).tir, lanes), self.index_dtype, lanes)


def pointer(name: str, dtype: str) -> Any:
    """A variable that points to global memory."""
    return tirx.Var(name, ir.PointerType(ir.PrimType(dtype), "global"))


def both(*conditions: Expr | bool) -> Expr | bool:
    """All of the conditions, of which some may be decided already."""
    if any(condition is False for condition in conditions):
        return False
    result: Expr | bool = True
    for condition in conditions:
        if isinstance(condition, Expr):
            result = condition & result if isinstance(result, Expr) else condition
    return result


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
