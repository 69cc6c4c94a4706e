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
        assert old.type.matches(new.type), f"{node} was rewritten from {old.type} to {new.type}"
        new.name = new.name or old.name
    return outputs


def expand_layers(graph: Graph, keep: Callable[[Node], bool] = lambda node: False, *, inside: bool = False) -> Graph:
    """Replace layers by their expansions, except those to `keep`. Only with `inside` is any kept in a body."""
    return transform(graph, lambda node: expanded(node, keep, inside=inside))


def expanded(node: Node, keep: Callable[[Node], bool], *, inside: bool = False) -> Sequence[Value] | None:
    if isinstance(node.op, Composite) and not keep(node):
        return expand_layers(Graph(node.inputs, tuple(node.op.expand(node))), keep, inside=inside).outputs
    if bodies := node.subgraphs.items():
        inner = {name: expand_layers(x, keep, inside=True) if inside else expand_layers(x) for name, x in bodies}
        return node.rebuild(node.inputs, **inner)
    return None
