"""One run of a network's recipe on open sizes: answering its questions, and keeping the answers as guards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from rabbet.frontend import sizes
from rabbet.frontend.names import Names
from rabbet.graph import Graph, Layer, NDArray, Node, UnsupportedError, Value, dims, limits
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Condition, Guard, Relation, answered_by
from rabbet.graph.dims import Symbol
from rabbet.graph.ir import evaluating_at
from rabbet.graph.narrowing import allowed_range
from rabbet.graph.origin import current_layers
from rabbet.graph.program import Caution

Values: TypeAlias = Callable[[str], NDArray]
"""Gives the elements that an input or a state variable has in the call."""

_LARGEST_REMEMBERED = 2**20


class NeedsValues(Exception):
    """The graph depends on the inputs' values, and only their types are known."""

    def __init__(self, problem: str, symbols: Sequence[Symbol] = ()) -> None:
        super().__init__(problem)
        self.symbols = symbols
        """The computed ones whose values would have done."""


class Restart(Exception):
    """The recipe must run again: with what `aliases` has gained, or else with every computed size fixed."""


class Range(NamedTuple):
    """What the guards on one symbol leave of its range, with the layer behind each end."""

    low: int
    high: int
    low_layer: Layer | None = None
    high_layer: Layer | None = None

    def narrow(self, symbol: Symbol) -> Symbol:
        low, high = max(symbol.low, self.low), dims.minimum(symbol.high, self.high)
        return Symbol(symbol.name, low, high, min(max(symbol.typical, low), self.high))

    def guards(self, wide: Symbol) -> list[Guard]:
        """Those that hold a symbol to this range. Once it has been narrowed, it takes them for granted."""
        size = self.narrow(wide).dim
        ends = [
            (size - self.low, self.low_layer, self.low > wide.low),
            (self.high - size, self.high_layer, self.high < wide.bounds[1]),
        ]
        return [Guard(Condition(gap, Relation.NOT_NEGATIVE), layer) for gap, layer, is_new in ends if is_new]


@dataclass
class Findings:
    """What one run of a recipe leaves for the next, which can then prove more."""

    aliases: dict[Symbol, int] = field(default_factory=dict)
    """What some of the inputs' symbols have turned out to equal."""
    guards: dict[Condition, Guard] = field(default_factory=dict)
    """On the inputs' symbols."""
    ranges: dict[str, Range] = field(default_factory=dict)
    """By the names of symbols, computed ones too."""


class Trace:
    """Each symbol has a *hint*, its value in the call that is being planned. Hints only ever show as guards.

    A computed symbol's hint is one of those that are `known` from a run of another plan, or else is found with NumPy
    when a question needs it.
    """

    def __init__(
        self,
        hints: Mapping[Symbol, int],
        findings: Findings,
        known: Mapping[str, int],
        values: Values | None,
        caution: Caution,
    ) -> None:
        self.caution, self.scope = caution, sizes.Scope(self)
        self._findings, self._narrowed = findings, dict(findings.ranges)
        self._wide: dict[str, Symbol] = {}
        self.specialized: list[Guard] = []
        """The guards that fix an open size, other than a flag, because some code needed it as a number."""
        self.answers: list[Guard] = []
        """The guards that hints decided, in order, but for the equalities that were required and hold."""
        self.reads: dict[Value, str] = {}
        self._hints, self._known, self._values = dict(hints), known, values
        self._order = {symbol: number for number, symbol in enumerate(hints)}
        self._binds: dict[Symbol, tuple[Value, sizes.Scope]] = {}
        self._asked: set[Condition] = set()
        self._evaluated: dict[Value, NDArray] = {}
        self._names = Names()
        for symbol in hints:
            self._names.unique(symbol.name)

    @property
    def has_computed_sizes(self) -> bool:
        return bool(self._binds)

    def close(self) -> None:
        """Let go of the call's arrays, which would otherwise wait for the collector."""
        self._values, self._evaluated = None, {}

    def new_symbol(self, low: int, high: int, typical: int | None) -> Symbol:
        layers = current_layers()
        name = self._names.unique(f"{layers[-1].name}.size" if layers else "size")
        usual = max(low, min(Symbol.typical, dims.estimate(high)) if typical is None else typical)
        self._wide[name] = symbol = Symbol(name, low, high, usual)
        return self._narrowed[name].narrow(symbol) if name in self._narrowed else symbol

    def was_bound(self, bind: Value, scope: sizes.Scope) -> None:
        node = bind.made_by(p.bind)
        for symbol in node.attrs.symbols if node else ():
            self._binds[symbol], self._order[symbol] = (bind, scope), len(self._order)
            if symbol.name in self._known and scope is self.scope:
                self._hints[symbol] = self._known[symbol.name]
            for guard in (
                self._narrowed[symbol.name].guards(self._wide[symbol.name]) if symbol.name in self._narrowed else ()
            ):
                sizes.add_guard(bind, guard)

    def decide(self, condition: Condition) -> bool:
        self._find_hints(condition.gap)
        outcome = dims.holds(condition, self._hints)
        self.answers.append(self._record(condition if outcome else ~condition))
        return outcome

    def assume(self, condition: Condition) -> bool:
        if not dims.symbols_in([condition.gap]) <= self._hints.keys():
            self._record(condition)
            return True
        if (outcome := self.decide(condition)) and condition.relation is Relation.ZERO:
            self._learn(condition.gap)
            self.answers.pop()
        return outcome

    def specialize(self, size: int) -> int:
        self._find_hints(size)
        number: int = dims.substitute(size, self._hints)
        if isinstance(condition := size == number, Condition):
            self.answers.append(guard := self._record(condition))
            self.specialized += [guard] * (dims.upper_bound(size) - dims.lower_bound(size) > 1)
        return number

    def make_one(self, size: int) -> None:
        if (symbols := dims.symbols_in([size])).isdisjoint(self._binds):
            self._findings.aliases.update({symbol: self.specialize(symbol.dim) for symbol in symbols})
        raise Restart

    def _record(self, condition: Condition) -> Guard:
        guard = Guard(condition, next(reversed(current_layers()), None))
        if (last := max(dims.symbols_in([condition.gap]), key=self._position)) not in self._binds:
            self._findings.guards.setdefault(condition, guard)
        elif condition not in self._asked:
            self._asked.add(condition)
            sizes.add_guard(self._binds[last][0], guard)
        self._narrow(last, guard)
        return guard

    def _narrow(self, symbol: Symbol, guard: Guard) -> None:
        if dims.symbols_in([guard.condition.gap]) != {symbol}:
            return
        low, high = allowed_range(symbol, guard.condition)
        known = before = self._findings.ranges.get(symbol.name, Range(*symbol.bounds))
        known = known._replace(low=low, low_layer=guard.layer) if low > known.low else known
        known = known._replace(high=high, high_layer=guard.layer) if high < known.high else known
        if known != before and known.low < known.high:
            self._findings.ranges[symbol.name] = known

    def _position(self, symbol: Symbol) -> int:
        if symbol not in self._order:
            raise UnsupportedError(f"the size {symbol.name!r} belongs to another network")
        return self._order[symbol]

    def _learn(self, gap: int) -> None:
        """If an input's symbol has to equal a number or an earlier one, the next run of the recipe uses that."""
        last = max(dims.symbols_in([gap]), key=self._position)
        for other in (last.dim - gap, last.dim + gap):
            is_plain = not dims.is_open(other) or isinstance(dims.sole_atom(other), Symbol)
            if is_plain and last not in self._binds and last not in dims.symbols_in([other]):
                self._findings.aliases.setdefault(last, other)

    def _find_hints(self, size: int) -> None:
        if not (wanted := dims.symbols_in([size]) - self._hints.keys()):
            return
        last = max(map(self._position, wanted))
        if any(self._binds[symbol][1] is not self.scope for symbol in wanted):
            raise UnsupportedError("a shape inside a loop or a branch depends on values that are computed there")
        # In order, as each may be in the shapes of the nodes that give the next.
        for symbol, (bind, scope) in self._binds.items():
            if self._order[symbol] <= last and scope is self.scope and symbol not in self._hints:
                assert bind.node is not None
                found = self._evaluate(bind.node.inputs[0], bind.node.attrs.symbols).tolist()
                self._hints = dict(zip(bind.node.attrs.symbols, found, strict=True)) | self._hints

    def _evaluate(self, value: Value, symbols: Sequence[Symbol]) -> NDArray:
        def run(node: Node, operands: list[NDArray]) -> Sequence[NDArray]:
            results = node.evaluate(operands)
            self._evaluated.update(
                x for x in zip(node.outputs, results, strict=True) if x[1].size <= _LARGEST_REMEMBERED
            )
            return results

        starts = [x for x in Graph((*self.reads, *self._evaluated), (value,)).operands if x in self.reads]
        if starts and self._values is None:
            layers, names = current_layers(), ", ".join(repr(self.reads[x]) for x in starts)
            subject = f"layer {layers[-1].name!r}" if layers else "it"
            raise NeedsValues(f"{subject} depends on the values of {names}", symbols)
        given = {x: self._values(self.reads[x]) for x in starts if self._values} | self._evaluated
        with answered_by(None), limits.held_to(None), evaluating_at(dict(self._hints)):
            (result,) = Graph(tuple(given), (value,)).interpret(list(given.values()), run)
        return np.asarray(result)
