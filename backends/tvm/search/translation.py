"""Writing the loops that MetaSchedule chose into a kernel."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from rabbet.backends.tvm.builder import Buffer, Builder, both
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import Index, Position, lane, unflatten
from rabbet.backends.tvm.search import Nest
from rabbet.backends.tvm.stack import tirx

_ARITHMETIC: dict[str, Callable[[Index, Any], Index]] = {"Add": operator.add, "Sub": operator.sub}
_BY_A_CONSTANT: dict[str, Callable[[Index, int], Index]] = {
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
}


def _statements(body: Any) -> Iterator[Any]:
    """A statement and all those inside it."""
    yield body
    inner = (
        body.seq if isinstance(body, tirx.SeqStmt) else [getattr(body, name, None) for name in ("body", "then_case")]
    )
    for statement in filter(lambda x: x is not None, inner):
        yield from _statements(statement)


def parallel_extents(body: Any) -> dict[str, int]:
    """The loops that threads share: "parallel" on a processor, and those of a GPU by their tags."""
    extents = {}
    for x in _statements(body):
        if isinstance(x, tirx.For) and x.kind == tirx.ForKind.PARALLEL:
            extents["parallel"] = int(x.extent)
        elif isinstance(x, tirx.AttrStmt) and x.attr_key == "thread_extent":
            extents[str(x.node.thread_tag)] = int(x.value)
    return extents


class Translation(ABC):
    """A backend says what the nest's elements are. Positions are in the nest's own shapes."""

    def __init__(self, nest: Nest, builder: Builder, zero: Expr, threads: dict[str, Index]) -> None:
        self.builder, self.shapes, self._zero, self._threads = builder, nest.shapes, zero, threads
        self._counters: dict[Any, Index] = {}
        self._buffers: dict[str, Buffer] = {}
        self._most_unrolled = 0

    @abstractmethod
    def left(self, position: Position) -> Expr: ...

    @abstractmethod
    def right(self, position: Position) -> Expr: ...

    @abstractmethod
    def step(self, total: Expr, left: Expr, right: Expr) -> Expr: ...

    @abstractmethod
    def finish(self, position: Position, total: Expr) -> None: ...

    def shared(self, size: int) -> Buffer:
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def write(self, x: Any) -> None:
        match x:
            case tirx.SeqStmt():
                for statement in x.seq:
                    self.write(statement)
            case tirx.AttrStmt():
                if x.attr_key == "thread_extent":
                    self._counters[x.node.var] = self._threads[str(x.node.thread_tag)]
                elif x.attr_key == "pragma_auto_unroll_max_step":
                    self._most_unrolled = int(x.value)
                self.write(x.body)
            case tirx.For():
                for counter in self._loop(x):
                    self._counters[x.loop_var] = counter
                    self.write(x.body)
            case tirx.IfThenElse() if x.else_case is None:
                with self.builder.when(self._condition(x.condition)):
                    self.write(x.then_case)
            case tirx.AllocBuffer():
                (size,), zero = map(int, x.buffer.shape), self._zero
                is_shared = x.buffer.name.endswith("shared")
                buffer = self.shared(size) if is_shared else self.builder.allocate(zero.dtype, size * zero.lanes)
                self._buffers[x.buffer.name] = buffer
            case tirx.BufferStore():
                self._store(x.buffer.name, self._index(*x.indices), self._value(x.value))
            case tirx.Evaluate() if x.value.op.name == "tirx.tvm_storage_sync":
                self.barrier()
            case tirx.DeclBuffer():
                pass
            case _:
                raise NotImplementedError(f"MetaSchedule gave a {type(x).__name__}")

    def _loop(self, loop: Any) -> Iterator[Index]:
        first, count = int(loop.min), int(loop.extent)
        if loop.kind == tirx.ForKind.PARALLEL:
            yield self._threads["parallel"] + first
        elif _length(loop) <= self._most_unrolled:
            yield from map(Index, range(first, first + count))
        else:
            with self.builder.loop(first, first + count) as counter:
                yield counter

    def _index(self, x: Any) -> Index:
        name = type(x).__name__
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](self._index(x.a), self._index(x.b))
        if name in _BY_A_CONSTANT:
            return _BY_A_CONSTANT[name](self._index(x.a), int(x.b))
        return Index(int(x)) if name == "IntImm" else self._counters[x]

    def _condition(self, x: Any) -> Expr | bool:
        if isinstance(x, tirx.And):
            return both(self._condition(x.a), self._condition(x.b))
        left, right, less = self._index(x.a), self._index(x.b), self.builder.less
        if isinstance(x, tirx.EQ):
            return both(less(left, right + 1), less(right, left + 1))
        return less(left, right + {"LT": 0, "LE": 1}[type(x).__name__])

    def _value(self, x: Any) -> Expr:
        if isinstance(x, tirx.FloatImm):
            return self._zero
        if isinstance(x, tirx.Add):
            return self.step(self._value(x.a), self._value(x.b.a), self._value(x.b.b))
        name, index = x.source.name, self._index(*x.indices)
        if name in self._buffers:
            return self.builder.load(self._buffers[name], self._slot(index))
        if (name, index) not in self.builder.known:
            read = self.left if name == "left" else self.right
            self.builder.known[name, index] = self.builder.let(read(unflatten(index, self.shapes[name])))
        return self.builder.known[name, index]

    def _store(self, name: str, index: Index, value: Expr) -> None:
        if name in self._buffers:
            self.builder.store(self._buffers[name], self._slot(index), value)
        else:
            self.finish(unflatten(index, self.shapes[name]), value)

    def _slot(self, index: Index) -> Index:
        return index * self._zero.lanes + lane(self._zero.lanes)


def _length(x: Any) -> float:
    """How many statements it would be, unrolled. An epilogue is too long to be."""
    if isinstance(x, tirx.SeqStmt):
        return sum(map(_length, x.seq))
    if isinstance(x, tirx.For):
        return int(x.extent) * _length(x.body)
    if isinstance(x, tirx.IfThenElse):
        return _length(x.then_case)
    return float("inf") if isinstance(x, tirx.BufferStore) and x.buffer.name == "sums" else 1
