"""Regions with open sizes on backends that compile for fixed ones: each is compiled when a call brings new sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

from rabbet.backends.base import Stack, Weight
from rabbet.backends.bounded import Bounded
from rabbet.backends.space import Space, Stream
from rabbet.graph import Graph, Value
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Fills, Handle, Kernel, Open, Returns, View
from rabbet.lowering.regions import partition
from rabbet.lowering.rewrites import simplify

MOST_SHAPES = 64


class PerShape(Open):
    """`backends` share a space. Those after the first take what it refuses at some sizes."""

    allocates = True

    def __init__(self, graph: Graph, backends: Sequence[Stack]) -> None:
        inputs = tuple(Value(x.type) for x in graph.inputs)
        self.graph, self._backends = Graph(inputs, tuple(graph.inline(inputs))), backends
        self._compiled: Bounded[_Sequence] = Bounded(MOST_SHAPES)
        self._symbols, self._lock = tuple(self.graph.symbols), Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerShape, (self.graph, self._backends)

    @property
    def symbols(self) -> Sequence[Symbol]:
        return self._symbols

    def at(self, sizes: Mapping[Symbol, int]) -> Returns:
        key = tuple([sizes[symbol] for symbol in self._symbols])
        with self._lock:
            return self._compiled.get(key) or self._compiled.add(key, self._compile(sizes))

    def _compile(self, sizes: Mapping[Symbol, int]) -> "_Sequence":
        first = self._backends[0]
        split = partition(simplify(self.graph.with_sizes(sizes)), self._backends)
        items: list[Kernel | View] = []
        for region in split.regions:
            next(x for x in self._backends if x is region.backend).start()
            items += region.backend.compile(region.graph)
        constants = {x: first.plain_weight(x) for x in split.graph.outputs if x.is_constant and x.size}
        alignment = max(backend.alignment for backend in self._backends)
        return _Sequence(split.graph, items, constants, first.space, alignment)


@dataclass(frozen=True)
class _Sequence(Returns):
    """Runs a region's kernels one by one, each on memory that is allocated for it."""

    graph: Graph
    items: Sequence[Kernel | View]
    constants: Mapping[Value, Weight]
    space: Space
    alignment: int

    def __call__(self, inputs: Sequence[Handle], stream: Stream) -> list[Handle]:
        space, fresh = self.space, set[Value]()
        known = dict(zip(self.graph.inputs, inputs, strict=True)) | {x: y.handle for x, y in self.constants.items()}

        def copied(value: Value) -> Handle:
            handle = space.empty(value.type)
            if value.size:
                stream.copy(handle, known[value])
            return handle

        def operand(value: Value) -> Handle:
            return copied(value) if space.obstacle(known[value], self.alignment, writable=False) else known[value]

        for item in self.items:
            if isinstance(item, View):
                known[item.value] = space.view(known[item.base], item.offset, item.value.type)
                continue
            operands, outputs = list(map(operand, item.graph.inputs)), item.graph.outputs
            if isinstance(item.code, Fills):
                results = [copied(item.updates)] if item.updates else [space.empty(x.type) for x in outputs]
                item.code.bind(operands, results, space.allocate(item.scratch + space.alignment), stream)()
            else:
                assert isinstance(item.code, Returns)
                results = list(item.code(operands, stream))
            known.update(zip(outputs, results, strict=True))
            fresh.update(outputs)
        # Results share memory with nothing else.
        outputs = self.graph.outputs
        return [known[x] if x in fresh and x not in outputs[:n] else copied(x) for n, x in enumerate(outputs)]
