"""Values, nodes and graphs.

A value points to the node that made it, and a node to its inputs, so building needs no graph object and what nothing
uses is never seen. A `Graph` is a view of the nodes that lie between some inputs and some outputs.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from rabbet.graph import dims
from rabbet.graph.attributes import Attributes, Bind
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.origin import Layer, current_layers, origin
from rabbet.graph.types import Shape, TensorType

if TYPE_CHECKING:
    from rabbet.graph.ops import Op

# Stored weights with fewer elements are folded at once: deferring them would cost more than it saves.
_DEFER_FROM = 1024

_serials = count()

Sizes: TypeAlias = Mapping[dims.Symbol, int]
_sizes: ContextVar[dict[dims.Symbol, int]] = ContextVar("sizes")
"""The values of the symbols, while NumPy evaluates a graph that has some."""
sizes_now = _sizes.get

A = TypeVar("A", bound=Attributes, default=Any)


class Value:
    """A tensor: a graph's input, a node's output, or a constant.

    A constant either holds its data or is *deferred*: it keeps the node that computes it from stored weights. Its
    `key` is known without computing it, so weights that were folded and packed for one shape are found for the next.
    """

    __slots__ = ("_data", "_key", "is_constant", "is_opaque", "is_weight", "name", "node", "serial", "type")

    def __init__(self, type: TensorType, node: Node | None = None, name: str | None = None) -> None:
        self.type = type
        self.node = node
        self.name = name
        self.serial = next(_serials)
        self.is_constant = False
        self.is_weight = False
        self.is_opaque = False
        self._data: NDArray | None = None
        self._key: str | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def data(self) -> NDArray:
        """A constant's elements, which must not be written. A deferred constant computes them on each call."""
        if self._data is not None:
            return self._data
        assert self.is_constant, "only constants have data"
        known: dict[Value, NDArray] = {}
        for node in _ancestors([self], lambda value: value._data is not None):
            operands = [known[x] if x._data is None else x._data for x in node.inputs]
            known.update(zip(node.outputs, node.evaluate(operands), strict=True))
        return known[self]

    @property
    def key(self) -> str:
        """A constant's fingerprint: equal keys mean equal data."""
        if self._key is None and self._data is not None:
            contents = np.ascontiguousarray(self._data).reshape(-1).view(np.uint8)
            self._key = fingerprint(self.type, hashlib.sha256(contents.data).hexdigest())
        for node in _ancestors([self], lambda value: value._key is not None or value._data is not None):
            for position, output in enumerate(node.outputs):
                output._key = fingerprint(node.signature, [x.key for x in node.inputs], position)
        assert self._key is not None, "only constants have keys"
        return self._key

    def made_by(self, op: Op[A]) -> Node[A] | None:
        """The node that computes this value at run time, if its operator is `op`."""
        return self.node if self.node is not None and self.node.op is op and not self.is_constant else None

    def __repr__(self) -> str:
        return f"<{'constant' if self.is_constant else self.name or 'value'} {self.type}>"


def constant(data: Any, dtype: DType | None = None) -> Value:
    """A constant that holds `data` itself, without a copy: nobody may write to it afterwards."""
    array = np.asarray(data, dtype)
    value = Value(TensorType(array.shape, array.dtype))
    value.is_constant, value._data = True, array
    return value


def weight(data: NDArray) -> Value:
    """A constant that outlives one trace, such as a model file's. Work on it is deferred."""
    value = constant(data)
    value.is_weight = value.size >= _DEFER_FROM
    return value


def unfoldable(x: Value) -> Value:
    """A constant as one that folding stops at. A deferred one stays deferred."""
    value = copy(x)
    value.is_opaque, value._key = True, x.key
    if x.node is not None:
        value.node = Node(x.node.op, x.node.inputs, x.node.attrs, [])
        value.node.outputs = tuple(value if y is x else y for y in x.node.outputs)
    return value


def opaque(data: NDArray) -> Value:
    """A constant that folding stops at: what is computed from it runs in the plan."""
    value = constant(data)
    value.is_opaque = True
    return value


def is_foldable(operands: Iterable[Value]) -> bool:
    """Whether a node that reads these gives constants."""
    return all(x.is_constant and not x.is_opaque for x in operands)


def fingerprint(*parts: object) -> str:
    """A digest of objects whose `repr` tells all about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Node(Generic[A]):
    """One use of an operator. Attributes are hashable, and their `repr` tells all about them."""

    __slots__ = ("attrs", "inputs", "layers", "op", "outputs")

    def __init__(self, op: Op[A], inputs: Sequence[Value], attrs: A, types: Iterable[TensorType]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.layers: tuple[Layer, ...] = current_layers()
        self.outputs = tuple([Value(type, self) for type in types])

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def signature(self) -> str:
        """The operator and its attributes, as text that is equal where they are."""
        return f"{self.op.name}{sorted(self.attrs.items())}"

    @property
    def subgraphs(self) -> dict[str, Graph]:
        """The graphs of a branch or a loop, by attribute."""
        return {name: graph for name, graph in vars(self.attrs).items() if type(graph) is Graph}

    @property
    def symbols(self) -> set[dims.Symbol]:
        """Those that must have values before it runs."""
        shapes = [x.type.shape for x in (*self.inputs, *self.outputs)]
        return dims.symbols_in((*shapes, *vars(self.attrs).values())).union(
            *(x.symbols for x in self.subgraphs.values())
        )

    def nested(self) -> Iterator[Node]:
        """The nodes in its bodies, and in theirs."""
        for node in (node for graph in self.subgraphs.values() for node in graph.nodes):
            yield node
            yield from node.nested()

    @property
    def binds_sizes(self) -> bool:
        """Whether it is a `bind` node, or holds one."""
        return any(type(node.attrs) is Bind for node in (self, *self.nested()))

    @property
    def has_open_sizes(self) -> bool:
        return bool(self.symbols) or self.binds_sizes

    @property
    def is_foldable(self) -> bool:
        """Whether its outputs can be computed now. Only a plan checks the guards inside a loop or a branch."""
        if not is_foldable(self.inputs) or type(self.attrs) is Bind or self.symbols:
            return False
        return not any(isinstance(node.attrs, Bind) and node.attrs.guards for node in self.nested())

    def attrs_at(self, sizes: Sizes) -> A:
        """Its attributes with some symbols replaced, also in the graphs that they hold."""
        changed = {name: dims.substitute(x, sizes) for name, x in vars(self.attrs).items()}
        changed |= {name: graph.with_sizes(sizes) for name, graph in self.subgraphs.items()}
        if isinstance(self.attrs, Bind):
            changed["guards"] = tuple(filter(None, (dims.substitute_guard(x, sizes) for x in self.attrs.guards)))
        return self.op.attributes(**changed)

    def evaluate(self, operands: Sequence[NDArray]) -> Sequence[NDArray]:
        """The node's meaning on NumPy arrays. One with open sizes is evaluated as part of a graph."""
        if (sizes := _sizes.get(None)) is None:
            return self.op.evaluate(self, operands)
        if isinstance(self.attrs, Bind):
            sizes.update(zip(self.attrs.symbols, operands[0].tolist(), strict=True))
            return operands
        if not sizes or self.subgraphs:
            return self.op.evaluate(self, operands)
        attrs = self.attrs_at(sizes)
        return self.op.evaluate(Node(self.op, self.inputs, attrs, [x.type for x in self.outputs]), operands)

    def rebuild(self, inputs: Sequence[Value], **changes: Any) -> tuple[Value, ...]:
        """This node's operator applied to other inputs, from the same layers."""
        with origin(self.layers or current_layers()):
            same_types = not changes and dims.same(
                tuple([x.type for x in inputs]), tuple([x.type for x in self.inputs])
            )
            if same_types and not is_foldable(inputs):
                return Node(self.op, inputs, self.attrs, [x.type for x in self.outputs]).outputs
            return self.op.apply(*inputs, **{**self.attrs, **changes})

    def __repr__(self) -> str:
        return f"<{self.op.name} {list(self.inputs)} {dict(self.attrs)}>"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes that compute `outputs` from `inputs` and constants. The inputs may be another graph's inner values."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Each node after those that it reads."""
        inputs = set(self.inputs)
        return _ancestors(self.outputs, lambda value: value.is_constant or value in inputs)

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once each."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    @cached_property
    def operands(self) -> list[Value]:
        """Every value that is read or returned, once each."""
        return list(dict.fromkeys([*(x for node in self.nodes for x in node.inputs), *self.outputs]))

    @property
    def constants(self) -> list[Value]:
        return [x for x in self.operands if x.is_constant]

    @property
    def unbound(self) -> list[Value]:
        """Inputs of some other graph that this one reads. A well-formed graph has none."""
        inputs = set(self.inputs)
        return [x for x in self.operands if x.node is None and not x.is_constant and x not in inputs]

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(dict.fromkeys(layer for node in self.nodes for layer in node.layers))

    @cached_property
    def symbols(self) -> frozenset[dims.Symbol]:
        """Those that it depends on, and does not bind itself."""
        binds = [node.attrs for node in self.nodes if isinstance(node.attrs, Bind)]
        guarded = [guard.condition.gap for bind in binds for guard in bind.guards]
        used = dims.symbols_in([*(x.shape for x in self.inputs), *guarded]).union(*(x.symbols for x in self.nodes))
        return frozenset(used.difference(*(bind.symbols for bind in binds)))

    def with_sizes(self, sizes: Sizes) -> Graph:
        """A copy with some symbols replaced, by ints or by other sizes. Nothing in it is folded or checked."""
        if self.symbols.isdisjoint(sizes):
            return self

        def resized(node: Node, inputs: list[Value]) -> Sequence[Value]:
            new = Node(node.op, inputs, node.attrs_at(sizes), [x.type.with_sizes(sizes) for x in node.outputs])
            new.layers = node.layers
            for old, output in zip(node.outputs, new.outputs, strict=True):
                output.name = old.name
            return new.outputs

        inputs = tuple(Value(x.type.with_sizes(sizes), name=x.name) for x in self.inputs)
        return Graph(inputs, tuple(self.interpret(inputs, resized, lambda value: value)))

    def interpret(
        self,
        inputs: Sequence[Any],
        run: Callable[[Node, list[Any]], Sequence[Any]] = Node.evaluate,
        load: Callable[[Value], Any] = lambda value: value.data,
    ) -> list[Any]:
        """Walk the graph: `load` stands for a constant, and `run` for a node. By default, evaluate it with NumPy."""
        known = dict(zip(self.inputs, inputs, strict=True))
        outputs = set(self.outputs)
        for node in self.nodes:
            results = run(node, [load(x) if x.is_constant else known[x] for x in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if self.readers[value][-1] is node and value not in outputs:
                    known.pop(value, None)
        return [load(x) if x.is_constant else known[x] for x in self.outputs]

    def inline(self, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a copy of this graph that reads `inputs`."""
        return self.interpret(inputs, Node.rebuild, lambda value: value)

    @cached_property
    def key(self) -> str:
        """A fingerprint of what the graph computes, whatever its names."""
        return self.digest(lambda value: value.key)

    def digest(self, stand_in: Callable[[Value], object]) -> str:
        """A fingerprint of the inputs' types and the nodes, with what `stand_in` gives for each constant."""
        numbers = count()

        def describe(node: Node, operands: list[object]) -> list[int]:
            lines.append((node.signature, operands))
            return [next(numbers) for _ in node.outputs]

        lines: list[object] = [x.type for x in self.inputs]
        outputs = self.interpret([next(numbers) for _ in self.inputs], describe, stand_in)
        return fingerprint(lines, outputs)

    def __repr__(self) -> str:
        return f"Graph({self.key})"

    def __str__(self) -> str:
        names: defaultdict[Value, str] = defaultdict(lambda: f"%{len(names)}")

        def show(values: Iterable[Value]) -> str:
            return ", ".join(f"constant {x.type}" if x.is_constant else names[x] for x in values)

        lines = [f"input {names[x]}: {x.type}" for x in self.inputs]
        for node in self.nodes:
            types = ", ".join(str(x.type) for x in node.outputs)
            attrs = "".join(f", {name}={value}" for name, value in node.attrs.items())
            lines.append(f"{show(node.outputs)}: {types} = {node.op.name}({show(node.inputs)}{attrs})")
        return "\n".join([*lines, f"return {show(self.outputs)}"])


@contextmanager
def evaluating_at(sizes: dict[dims.Symbol, int]) -> Iterator[None]:
    """Inside, NumPy evaluates nodes with these values for their symbols. `bind` nodes add to them."""
    token = _sizes.set(sizes)
    try:
        yield
    finally:
        _sizes.reset(token)


def _ancestors(values: Sequence[Value], is_leaf: Callable[[Value], bool]) -> list[Node]:
    """The nodes behind `values`, depth first, so that each follows those that it reads and few results wait."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending: list[Value | Node] = list(reversed(values))
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            order.append(item)
        elif item.node is not None and item.node not in seen and not is_leaf(item):
            seen.add(item.node)
            pending += (item.node, *reversed(item.node.inputs))
    return order
