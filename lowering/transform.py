"""Making a new graph from an old one, node by node."""

from collections.abc import Callable, Sequence
from functools import partial

from rabbet.graph import Composite, Graph, Node, Value, origin

Visit = Callable[[Node], Sequence[Value] | None]
"""Gives the values that replace a node's outputs, or None to keep the node."""


def transform(graph: Graph, visit: Visit) -> Graph:
    """Visit each node, after its inputs were replaced."""
    outputs = graph.interpret(graph.inputs, partial(transform_node, visit=visit), lambda value: value)
    return Graph(graph.inputs, tuple(outputs))


def transform_node(node: Node, inputs: Sequence[Value], visit: Visit) -> tuple[Value, ...]:
    """What stands for a node that now reads `inputs`. New nodes come from its layers, and new values keep the names."""
    outputs = node.outputs if tuple(inputs) == node.inputs else node.rebuild(inputs)
    if (current := outputs[0].node) is not None and not outputs[0].is_constant:
        with origin(current.layers):
            outputs = tuple(visit(current) or outputs)
    for old, new in zip(node.outputs, outputs, strict=True):
        assert old.type == new.type, f"{node} was rewritten from {old.type} to {new.type}"
        new.name = new.name or old.name
    return outputs


def subgraphs(node: Node) -> dict[str, Graph]:
    """The graphs of a branch or a loop, by attribute."""
    return {name: graph for name, graph in node.attrs.items() if isinstance(graph, Graph)}


def expand_layers(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Replace layers by their expansions, except those to `keep`. Inside branches and loops none is kept."""
    return transform(graph, lambda node: expanded(node, keep))


def expanded(node: Node, keep: Callable[[Node], bool]) -> Sequence[Value] | None:
    if isinstance(node.op, Composite) and not keep(node):
        return expand_layers(Graph(node.inputs, tuple(node.op.expand(node))), keep).outputs
    if inner := subgraphs(node):
        return node.rebuild(node.inputs, **{name: expand_layers(graph) for name, graph in inner.items()})
    return None
