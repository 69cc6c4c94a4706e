"""Which of a graph's nodes run, and in what order."""

from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from rabbet.graph import ModelError


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {**{x.name: x for x in graph.initializer}, **{x.values.name: x for x in graph.sparse_initializer}}


def reads(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and the names that its subgraphs read from around it."""
    names = set(node.input)
    for graph in subgraphs(node):
        given = {*stored_tensors(graph), *(x.name for x in graph.input)}
        names |= schedule(graph.node, given, [x.name for x in graph.output])[1] - given
    return names - {""}


def schedule(
    nodes: Sequence[onnx.NodeProto], given: Collection[str], outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, each after those that it reads; and the names needed that no node makes."""
    entries = [(node, reads(node)) for node in nodes]
    maker = {name: place for place, node in enumerate(nodes) for name in node.output if name not in given}
    if not _in_order(entries, set(maker)):
        needs = {
            place: [maker[name] for name in sorted(names & maker.keys())] for place, (_, names) in enumerate(entries)
        }
        try:
            entries = [entries[place] for place in TopologicalSorter(needs).static_order()]
        except CycleError as error:
            node = nodes[error.args[1][0]]
            raise ModelError(
                f"the graph has a cycle through {node.name or node.output[0]!r} ({node.op_type})"
            ) from None
    needed, kept = set(outputs), []
    for node, names in reversed(entries):
        if made := needed.intersection(filter(None, node.output)):
            needed -= made
            needed |= names
            kept.append(node)
    return kept[::-1], needed


def _in_order(entries: Sequence[tuple[onnx.NodeProto, set[str]]], pending: set[str]) -> bool:
    """Whether the file's own order will do. If so it is kept, and a name that is used twice means its latest tensor."""
    for node, names in entries:
        if not names.isdisjoint(pending):
            return False
        pending.difference_update(node.output)
    return True
