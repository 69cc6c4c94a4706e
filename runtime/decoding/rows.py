"""One row's step of a decoder, as a graph of fixed-size caches in which the lengths are inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend import sizes, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.guards import Findings, NeedsValues, Restart, Trace
from rabbet.frontend.network import Network
from rabbet.frontend.xp.operands import pieces
from rabbet.graph import (
    Error,
    Graph,
    ModelError,
    NDArray,
    Node,
    Shape,
    TensorType,
    UnsupportedError,
    Value,
    dims,
    dtypes,
    limits,
)
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Condition, Guard, Relation, answered_by
from rabbet.graph.program import Caution
from rabbet.lowering.padding import evaluated, padded
from rabbet.lowering.rewrites import optimize
from rabbet.runtime.decoding.ports import DERIVED, Kept, Lengths, Ports

MOST_NEW = 256
"""A prompt is taken in chunks of up to this many tokens, which bounds the working memory."""
_LENGTH = TensorType((), dtypes.int64)


class _Solved(Exception):
    """An extent that the file leaves open, such as a head's depth, has shown what it has to be."""


class _Solver(Trace):
    unknown: Sequence[dims.Symbol] = ()

    def assume(self, condition: Condition) -> bool:
        symbol, *others = dims.symbols_in([condition.gap])
        if condition.relation is Relation.ZERO and not others and symbol in self.unknown:
            raise _Solved(symbol.name, dims.substitute(symbol.dim - condition.gap, {symbol: 0}))
        return super().assume(condition)


@dataclass(frozen=True)
class Layout:
    """How a network takes its cache."""

    grows: bool
    """Whether each present is longer than its past. Otherwise they are one buffer, with room to spare."""
    extents: Mapping[str, int]
    """The values of the open dimensions that are not lengths."""

    def shape(self, x: Kept, length: int, unknown: dict[str, dims.Symbol] | None = None) -> Shape:
        def extent(axis: int, n: int | str | None) -> int:
            if isinstance(n, int) or axis == x.axis:
                return n if isinstance(n, int) else length
            name = n or f"{x.name}.shape[{axis}]"
            if name in self.extents or unknown is None:
                return self.extents[name]
            return unknown.setdefault(name, dims.Symbol(name, 1)).dim

        return (1, *(extent(axis, n) for axis, n in enumerate(x.shape) if axis))


def inputs_of(ports: Ports, tokens: Array, lengths: Lengths, kept: Mapping[str, Array]) -> dict[str, Array]:
    """All that the network takes."""
    derived = {x.name: xp.astype(DERIVED[x.name](lengths), x.dtype or dtypes.int64) for x in ports.derived}
    return {ports.tokens.name: xp.astype(tokens, ports.tokens.dtype or dtypes.int64), **derived, **kept}


class Row:
    """A decoder that was traced for one row, with a past of any length up to `capacity`.

    For a `prompt` the number of new tokens is open, and only the cache is wanted. Otherwise there is one.
    """

    def __init__(
        self, network: Network, ports: Ports, layout: Layout, capacity: int, source: int, *, prompt: bool
    ) -> None:
        self.ports, self.layout, self._capacity, self._source_capacity = ports, layout, capacity, source
        self._past = dims.Symbol("past", 0, capacity - 1, min(capacity - 1, 128))
        self._source = dims.Symbol("source", 1, source, min(source, 128))
        self.new = dims.Symbol("tokens", 1, most := min(capacity, MOST_NEW), min(most, 128))
        self._lengths = Lengths(self._past.dim, self.new.dim if prompt else 1, self._source.dim)
        while True:
            try:
                self._graph, guards = self._trace(network, prompt)
                break
            except _Solved as solved:
                self.layout = replace(self.layout, extents={**self.layout.extents, solved.args[0]: solved.args[1]})
            except (NeedsValues, Restart):
                raise UnsupportedError("the decoder's graph depends on its inputs' values, or on its lengths") from None
        for condition, layer in guards:
            if not np.all(condition.relation.holds(self._everywhere(condition.gap))):  # type: ignore[arg-type]
                which = f"layer {layer.name!r} ({layer.op})" if layer else "the decoder"
                raise UnsupportedError(
                    f"{which} needs {dims.describe(condition)}, which does not hold up to max_length={capacity}"
                )

    @classmethod
    def of_token(cls, network: Network, ports: Ports, capacity: int, source: int) -> "Row":
        """With the layout that the network turns out to have."""
        with suppress(Error):
            return cls(network, ports, Layout(False, {}), capacity, source, prompt=False)
        return cls(network, ports, Layout(True, {}), capacity, source, prompt=False)

    def _trace(self, network: Network, prompt: bool) -> tuple[Graph, list[Guard]]:
        ports, lengths, unknown = self.ports, self._lengths, dict[str, dims.Symbol]()
        past = lengths.past if self.layout.grows else self._capacity
        kept = {
            x.name: Value(TensorType(self.layout.shape(x, length, unknown), x.dtype), name=x.name)
            for some, length in ((ports.cache, past), (ports.encoded, lengths.source))
            for x in some
        }
        tokens, findings = Value(TensorType((1, lengths.new), dtypes.int64)), Findings()
        # The call that answers for all has a past and several tokens, where there is room for that.
        hints = {self._past: min(self._capacity // 2, 3), self.new: min(-(-self._capacity // 2), 2)}
        hints |= {self._source: min(self._source_capacity, 5), **dict.fromkeys(unknown.values(), 1)}
        trace = _Solver(hints, findings, {}, None, Caution.NONE)
        trace.unknown = list(unknown.values())
        with answered_by(trace), sizes.within(trace.scope):
            given = inputs_of(ports, Array(tokens), lengths, {name: Array(x) for name, x in kept.items()})
            outputs = network.build(
                {**{name: as_array(x) for name, x in network.defaults.items()}, **given}, {}
            ).outputs
            presents = [outputs[x.present or ""].value for x in ports.cache]
            logits = [] if prompt else [xp.reshape(outputs[ports.logits], -1).value]
        if trace.scope.binds or unknown:
            raise UnsupportedError(
                "the decoder has a size that does not follow from its lengths, such as how many tokens each of its "
                "experts gets; run it with rb.compile and model.run"
            )
        for x, present in zip(ports.cache, presents, strict=True):
            wanted = self.layout.shape(x, past + lengths.new if self.layout.grows else past)
            update = present.node if present.node and present.node.op in (c.update_slice, p.scatter) else None
            is_appended = x.axis is not None if self.layout.grows else update and update.inputs[0] is kept[x.name]
            if not is_appended or not present.type.matches(TensorType(wanted, x.dtype)):
                raise UnsupportedError(f"the decoder's {x.present!r} is not {x.name!r} with the new tokens appended")
        return Graph((tokens, *kept.values()), (*presents, *logits)), list(findings.guards.values())

    def _everywhere(self, size: int) -> NDArray:
        """A size's value in every step that can come."""
        past, new = np.arange(self._capacity)[:, None], np.arange(1, dims.upper_bound(self._lengths.new) + 1)
        sources = np.arange(1, self._source_capacity + 1)[:, None, None]
        values = {self._past: np.minimum(past, self._capacity - new), self.new: new, self._source: sources}
        with answered_by(None), limits.held_to(None):
            return np.asarray(evaluated(size, {symbol: as_array(x) for symbol, x in values.items()}))

    def _room(self, size: int) -> int:
        found = self._everywhere(size)
        if not self._everywhere(size - self._lengths.new).any():
            return self._lengths.new
        if found.min() == found.max():
            return int(found.max())
        unit = self._capacity if self._past in dims.symbols_in([size]) else self._source_capacity
        return -(-int(found.max()) // unit) * unit

    @property
    def vocabulary(self) -> int:
        logits = self._graph.outputs[-1]
        if logits.type.is_open or not dtypes.is_float(logits.dtype):
            raise ModelError(f"the decoder's logits for one token are {logits.type}")
        return logits.size

    @property
    def cache_types(self) -> list[TensorType]:
        types = [TensorType(self.layout.shape(x, self._capacity), x.dtype) for x, *_ in self.ports.groups]
        return [
            x.with_shape((1, len(group) * x.shape[1], *x.shape[2:]))
            for x, group in zip(types, self.ports.groups, strict=True)
        ]

    @property
    def encoded_types(self) -> dict[str, TensorType]:
        """Of what the encoder gave, those that are read."""
        read = {x.name for x in self._graph.operands if x.node is None}
        shapes = {x: self.layout.shape(x, self._source_capacity) for x in self.ports.encoded if x.name in read}
        return {x.name: TensorType(shape, x.dtype) for x, shape in shapes.items()}

    def graph(self, encoded: Mapping[str, TensorType]) -> Graph:
        """From the tokens, the past's length, the source's, the cache and `encoded`; to the cache and any logits."""
        with answered_by(None), limits.held_to(None):
            return self._padded(optimize(self._graph), encoded)

    def _padded(self, graph: Graph, encoded: Mapping[str, TensorType]) -> Graph:
        tokens, past, source = Value(graph.inputs[0].type), Value(_LENGTH), Value(_LENGTH)
        buffers, others = list(map(Value, self.cache_types)), {name: Value(type) for name, type in encoded.items()}
        parts = [y.value for x, group in zip(buffers, self.ports.groups, strict=True) for y in _split(x, len(group))]
        kept = [*parts, *(others.get(x.name, tokens) for x in self.ports.encoded)]
        results = padded(graph, [tokens, *kept], {self._past: Array(past), self._source: Array(source)}, self._room)
        presents, inputs = iter(results), (tokens, past, source, *buffers, *others.values())
        each = [[next(presents) for _ in group] for group in self.ports.groups]
        return _with_joined_updates(Graph(inputs, tuple(presents)), dict(zip(buffers, each, strict=True)), parts)


def _split(x: Value, count: int) -> list[Array]:
    return pieces(Array(x), [x.shape[1] // count] * count, 1) if count > 1 else [Array(x)]


def _with_joined_updates(graph: Graph, presents: Mapping[Value, Sequence[Value]], parts: Sequence[Value]) -> Graph:
    """The graph with each buffer's next value as its first results. Its parts are updated as one where they can be."""
    whole = Graph(graph.inputs, (*(x for some in presents.values() for x in some), *graph.outputs))
    new: dict[Value, Value] = {x: x for x in graph.inputs}

    def copied(*values: Value) -> list[Value]:
        for node in Graph(tuple(new), values).nodes:
            new.update(zip(node.outputs, node.rebuild([new.get(x, x) for x in node.inputs]), strict=True))
        return [new.get(x, x) for x in values]

    results: list[Value] = []
    for buffer, some in presents.items():
        updates = [node for x in some if (node := x.made_by(c.update_slice)) and node.inputs[0] in parts]
        if len(some) == len(updates) == 2 and _start_alike(updates, whole) and some[0] not in new:
            slices, starts = copied(*(x.inputs[1] for x in updates)), copied(updates[0].inputs[2])
            results += updates[0].rebuild([buffer, p.concat(*slices, axis=1), *starts])
            new.update(zip(some, (x.value for x in _split(results[-1], 2)), strict=True))
        else:
            results.append(xp.concat(list(map(Array, copied(*some))), axis=1).value)
    return Graph(graph.inputs, (*results, *copied(*graph.outputs)))


def _start_alike(updates: Sequence[Node], graph: Graph) -> bool:
    first, second = (Graph(graph.inputs, node.inputs[2:]).key for node in updates)
    return (
        first == second
        and updates[0].attrs == updates[1].attrs
        and updates[0].inputs[1].type == updates[1].inputs[1].type
    )
