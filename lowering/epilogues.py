"""An anchor's epilogue: the nodes after it that can be computed on each of its results, as that is made."""

from collections.abc import Callable

from rabbet.graph import Graph, Kind, Node, Value
from rabbet.graph import primitives as p

LAYOUTS = (p.reshape, p.transpose)


def is_pointwise(reader: Node, value: Value) -> bool:
    """Whether each element of the value gives the element of its reader at the same place."""
    return reader.op.kind is Kind.ELEMENTWISE and [x.shape for x in reader.outputs] == [value.shape]


def epilogue(anchor: Node, graph: Graph, follows: Callable[[list[Node], Value], bool]) -> list[Node]:
    """The epilogue's nodes, each after one that it reads. `follows(readers, value)` says if a kernel takes those.

    They are pointwise, or reshapes and transposes. It ends at a value that something else needs stored.
    """
    found = [anchor]
    for node in found:
        if len(node.outputs) == 1 and node.output not in graph.outputs:
            readers = graph.readers[node.output]
            if all(x.op in LAYOUTS or is_pointwise(x, node.output) for x in readers) and follows(readers, node.output):
                found += [reader for reader in readers if reader not in found]
    return found[1:]
