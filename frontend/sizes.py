"""Sizes that a network computes: reading them out of arrays while its graph is being built.

A size that depends on values becomes a symbol, which a `bind` node gives its value when the graph runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from math import prod
from typing import Any, Protocol

import numpy as np

from rabbet.frontend.array import Array
from rabbet.graph import (
    Error,
    Graph,
    NDArray,
    TensorType,
    UnsupportedError,
    Value,
    dims,
    dtypes,
    require,
    shape_arithmetic,
)
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Guard, Undecided, answered_by, assume, provably
from rabbet.graph.dims import Symbol
from rabbet.graph.ir import evaluating_at
from rabbet.graph.program import Caution

ANY = (-(2**63), 2**63 - 1)
_DEEPEST_ARITHMETIC = 16
_LARGEST_SUBTRAHEND = 2**34
_numbers = count(1)


class Namer(Protocol):
    """What a scope asks of the trace that it is part of."""

    @property
    def caution(self) -> Caution: ...

    def new_symbol(self, low: int, high: int, typical: int | None) -> Symbol: ...

    def was_bound(self, bind: Value, scope: "Scope") -> None: ...


class _Untraced:
    """For a network that is built by hand. Its symbols get their names when it is compiled."""

    caution = Caution.NONE

    def new_symbol(self, low: int, high: int, typical: int | None) -> Symbol:
        return Symbol(f"size {next(_numbers)}", low, high)

    def was_bound(self, bind: Value, scope: "Scope") -> None:
        pass


@dataclass(eq=False)
class Scope:
    """The `bind` nodes of one graph: a network's own, or the body of a loop or a branch."""

    namer: Namer = field(default_factory=_Untraced)
    outer: "Scope | None" = None
    start: int = 0
    """Values whose serial numbers are below this were made outside."""
    binds: list[Value] = field(default_factory=list)
    read: dict[Value, NDArray] = field(default_factory=dict)
    """The elements of the tensors that were bound here."""

    @property
    def symbols(self) -> set[Symbol]:
        return {symbol for x in self.binds if (node := x.made_by(p.bind)) for symbol in node.attrs.symbols}


class Input(Value):
    """An input of a network that is built by hand, which leads to that network's scope."""

    __slots__ = ("scope",)
    scope: Scope


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def within(scope: Scope) -> Iterator[Scope]:
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def binds_so_far() -> list[Value]:
    """The results of the `bind` nodes in the graph that is being traced."""
    return [] if (scope := _scope.get()) is None else list(scope.binds)


def body_scope() -> Scope:
    """For a loop's body or a branch that is about to be built."""
    outer, start = _scope.get(), Value(TensorType((), dtypes.bool_)).serial
    return Scope(_Untraced() if outer is None else outer.namer, outer, start)


def size_of(x: Array, low: int, high: int) -> int:
    """An integer scalar as a size, on the caller's word that it is from `low` to `high`."""
    if (known := shape_arithmetic.to_sizes(x.value)) is not None:
        return dims.as_size(known.item())
    return bind(x.value, [(low, high)])[0]


def sizes_of(x: Array) -> list[int]:
    """The elements of an integer array that decides a shape. Those that depend on the call are open."""
    value = x.value
    if value.is_constant or (count := int(value.size)) > shape_arithmetic.MOST_ELEMENTS:
        return list(concrete(x).ravel().tolist())
    if not shape_arithmetic.is_small(value):
        value = p.reshape(p.cast(value, dtype=dtypes.int64), shape=(count,))
    require_exact(found := list(_elements(value, _DEEPEST_ARITHMETIC).flat))
    return found


def require_exact(sizes: Iterable[int]) -> None:
    """Guard against sizes that are small differences of vast terms, which a plan's saturating arithmetic gets wrong."""
    for size in sizes:
        terms = [prod((atom.dim for atom in atoms), start=k) for atoms, k in dims.terms_of(size)]
        is_sum = sum(dims.is_open(term) or abs(term) > _LARGEST_SUBTRAHEND for term in terms) > 1
        if is_sum and not assume(*[term >= -_LARGEST_SUBTRAHEND for term in terms]):
            raise Undecided(f"the size {size} is a difference of numbers over {_LARGEST_SUBTRAHEND:,}")


def concrete(x: Array) -> NDArray:
    """The elements of an array that must be known now, such as axes.

    If they depend on the network's inputs, what is built from here on holds only for calls that give the same ones, and
    other calls get another plan. So reveal as little as will do, and prefer `sizes_of`.
    """
    value = x.value
    if value.is_constant:
        return value.data
    if shape_arithmetic.is_small(value):
        return np.array(list(map(int, sizes_of(x))), value.dtype).reshape(value.shape)
    flat, bits = p.reshape(value, shape=(int(value.size),)), np.dtype(f"int{8 * value.dtype.itemsize}")
    found = bind(p.bitcast(flat, dtype=bits) if dtypes.is_float(value.dtype) else flat, [ANY] * int(value.size))
    numbers = np.array(list(map(int, found)), np.int64).reshape(tuple(map(int, value.shape)))
    return numbers.astype(bits).view(value.dtype) if dtypes.is_float(value.dtype) else numbers.astype(value.dtype)


def hope(*conditions: Any) -> bool:
    """`assume`, for what would make a loop's body simpler. A call that proves it wrong gets a plan without it."""
    if all(map(provably, conditions)):
        return True
    scope = _scope.get()
    is_traced_body = scope is not None and scope.outer is not None and not isinstance(scope.namer, _Untraced)
    return is_traced_body and scope is not None and scope.namer.caution is Caution.NONE and assume(*conditions)


def bind(value: Value, ranges: Sequence[tuple[int, int]]) -> list[int]:
    """A new symbol for each element of an integer tensor, on the caller's word that it is within its range."""
    scope = _scope_of(value)
    if scope.namer.caution is Caution.EXACT and scope.outer is not None:
        raise UnsupportedError("a shape inside a loop or a branch depends on values that are computed there")
    flat = p.reshape(p.cast(value, dtype=dtypes.int64), shape=(len(ranges),))
    symbols = tuple(scope.namer.new_symbol(*ends, usual) for ends, usual in zip(ranges, _typical(flat), strict=True))
    scope.binds.append(result := p.bind(flat, symbols=symbols, guards=()))
    scope.namer.was_bound(result, scope)
    return [int(x.dim) if scope.namer.caution is Caution.EXACT else x.dim for x in symbols]


def add_guard(bound: Value, guard: Guard) -> None:
    """Have a `bind` node check a guard."""
    node = bound.made_by(p.bind)
    assert node is not None
    node.attrs = replace(node.attrs, guards=(*node.attrs.guards, guard))


def _typical(value: Value) -> Sequence[int | None]:
    """A vector's elements in a typical call, if they are arithmetic on sizes alone, as an image's scaled size is."""
    seen, pending = {value}, [value]
    while pending:
        if (
            (x := pending.pop()).type.is_open
            or x.size > shape_arithmetic.MOST_ELEMENTS
            or (x.node and x.node.subgraphs)
        ):
            return [None] * value.size
        if not x.is_constant:
            if x.node is None:
                return [None] * value.size
            pending += [y for y in x.node.inputs if y not in seen]
            seen.update(x.node.inputs)
    graph = Graph((), (value,))
    with suppress(Error), answered_by(None), evaluating_at({x: x.typical for x in graph.symbols}):
        return list(graph.interpret([])[0].tolist())
    return [None] * value.size


def _scope_of(value: Value) -> Scope:
    """The scope in which a value was made, so that its size is known to all that can see it."""
    if (scope := _scope.get()) is None:
        scope = next((x.scope for x in Graph((), (value,)).unbound if isinstance(x, Input)), None)
        require(scope is not None, "a size depends on the values of a network's inputs, outside that network")
    assert scope is not None
    while value.serial < scope.start and scope.outer is not None:
        scope = scope.outer
    return scope


def _elements(value: Value, depth: int) -> NDArray:
    """Arithmetic on computed numbers is followed, so that `i` and `i + 4` are known to be 4 apart."""
    if (known := shape_arithmetic.to_sizes(value)) is not None:
        return known
    if value not in (read := _scope_of(value).read):
        node, found = value.node, None
        if depth and node is not None and shape_arithmetic.can_evaluate(node):
            found = shape_arithmetic.evaluate(node, [_elements(x, depth - 1) for x in node.inputs])
        if found is None:
            low, high = map(int, dtypes.extremes(value.dtype))
            found = np.array(bind(value, [(low, high)] * value.size) if value.size else [], object)
        read[value] = found.reshape(value.shape)
    return read[value]
