"""A private copy of a graph that is edited in place, and always knows who reads each value."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rabbet.graph import Graph, Kind, Node, Op, Value, constant
from rabbet.graph.attributes import Plain
from rabbet.graph.ir import A

_RETURN: Op = Op("return", Kind.ANCHOR)

_MERGE_UP_TO = 256
"""Constants of this many elements are compared by content, and larger ones by identity."""


class Editor:
    """Rules ask it questions; only the driver calls `replace`. The graph that it was made from is never changed."""

    def __init__(self, graph: Graph) -> None:
        self.pending: list[Node] = []
        """Nodes that are new, or whose surroundings changed, for the driver to look at."""
        self._live: set[Node] = set()
        self._readers: dict[Value, dict[Node, None]] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._computations: dict[tuple[Any, ...], Node] = {}
        # Inputs that are another graph's inner values are cut loose, so that no rule looks behind them.
        self._inputs = tuple(x if x.node is None else Value(x.type, name=x.name) for x in graph.inputs)
        copies = dict(zip(graph.inputs, self._inputs, strict=True))
        for node in graph.nodes:
            copy = Node(node.op, [copies.get(x, x) for x in node.inputs], node.attrs, [x.type for x in node.outputs])
            copy.layers = node.layers
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                copies[old], new.name = new, old.name
            self._add(copy)
        # The outputs are the operands of a node that no rule sees, so being returned counts as being read.
        self._return = Node(_RETURN, [copies.get(x, x) for x in graph.outputs], Plain(), [])
        self._add(self._return)
        for node in reversed(list(self.pending)):
            self._remove_if_unread([node])

    def graph(self) -> Graph:
        """The graph as it is now. It is good until the next `replace`."""
        return Graph(self._inputs, self._return.inputs)

    def __contains__(self, node: Node) -> bool:
        return node in self._live

    def readers(self, value: Value) -> list[Node]:
        """The nodes that read a value. Being an output counts as being read by a node whose operator is "return"."""
        return list(self._readers.get(value, ()))

    def is_private(self, value: Value) -> bool:
        """Whether just one node reads a value, which may therefore be fused away."""
        return len(self._readers.get(value, ())) == 1

    def private(self, value: Value, op: Op[A]) -> Node[A] | None:
        """The node that computes a value, if its operator is `op` and the value is private."""
        return value.made_by(op) if self.is_private(value) else None

    def private_among(self, value: Value, *ops: Op) -> Node | None:
        """As `private`, for any of several operators."""
        return next(filter(None, (self.private(value, op) for op in ops)), None)

    def twin(self, node: Node) -> Node | None:
        """Another node that computes the same, among those that were asked about before."""
        key = (node.op, node.inputs, node.attrs)
        other = self._computations.get(key)
        if other is not None and other is not node and other in self._live and other.inputs == node.inputs:
            return other
        self._computations[key] = node
        return None

    def replace(self, replacements: Mapping[Value, Value]) -> tuple[list[Node], list[Node]]:
        """Make the readers of each value read another. Gives the nodes that went and those that came, in order."""
        moves = [(old, new, self.readers(old)) for old, new in replacements.items() if old is not new]
        added = self._adopt(new for _, new, _ in moves)
        for old, new, readers in moves:
            assert old.type == new.type, f"{old.node} was rewritten from {old.type} to {new.type}"
            if new.node is not None and not new.is_constant:
                new.name = new.name or old.name
            new = self._canonical(new)
            for reader in readers:
                reader.inputs = tuple(new if x is old else x for x in reader.inputs)
                del self._readers[old][reader]
                self._readers.setdefault(new, {})[reader] = None
            self.pending += readers
        removed = self._remove_if_unread([x.node for pair in replacements.items() for x in pair if x.node is not None])
        return sorted(removed, key=lambda node: node.outputs[0].serial), added

    def _canonical(self, value: Value) -> Value:
        """The one constant that stands for all that equal this one. An empty value of a fixed shape is one."""
        if 0 in value.shape and not value.type.is_open:
            return self._constants.setdefault(value.type, constant(np.empty(value.shape, value.dtype)))
        is_plain = value.is_constant and not value.is_weight and not value.is_opaque
        if is_plain and value not in self._readers and value.size <= _MERGE_UP_TO:
            return self._constants.setdefault((value.type, value.data.tobytes()), value)
        return value

    def _add(self, node: Node) -> None:
        node.inputs = tuple(map(self._canonical, node.inputs))
        for value in node.inputs:
            self._readers.setdefault(value, {})[node] = None
        if node.op is not _RETURN:
            self._live.add(node)
            self.pending.append(node)

    def _adopt(self, values: Iterable[Value]) -> list[Node]:
        """Add the nodes that a rule made on its way to these values."""
        found: set[Node] = set()
        stack = list(values)
        while stack:
            value = stack.pop()
            if not (value.is_constant or value.node is None or value.node in self._live or value.node in found):
                found.add(value.node)
                stack += value.node.inputs
        added = sorted(found, key=lambda node: node.outputs[0].serial)
        for node in added:
            self._add(node)
        return added

    def _remove_if_unread(self, suspects: list[Node]) -> list[Node]:
        removed = []
        while suspects:
            node = suspects.pop()
            if node in self._live and not any(self._readers.get(x) for x in node.outputs):
                self._live.remove(node)
                removed.append(node)
                for value in dict.fromkeys(node.inputs):
                    readers = self._readers[value]
                    del readers[node]
                    if len(readers) == 1 and not value.is_constant:
                        self.pending += readers  # The value has become private, so its reader may now fuse with it.
                    elif not readers and value.node is not None:
                        suspects.append(value.node)
        return removed
