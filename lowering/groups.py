"""Groups, the units of placement: an anchor with its epilogue, or any other node alone."""

from rabbet.graph import Graph, Kind, Node, Value
from rabbet.lowering.epilogues import epilogue, is_pointwise

Group = tuple[Node, ...]


def form_groups(graph: Graph) -> list[Group]:
    """Every node in one group, with each group after those that it reads.

    Here an epilogue is a chain of pointwise nodes, each the only reader of the one before. Where two anchors meet, as
    in a residual block, the later one gets the sum.
    """
    groups: dict[Node, Group] = {}

    def follows(readers: list[Node], value: Value) -> bool:
        return len(readers) == 1 and is_pointwise(readers[0], value) and readers[0] not in groups

    for anchor in reversed(graph.nodes):
        if anchor.op.kind is Kind.ANCHOR:
            chain = (anchor, *epilogue(anchor, graph, follows))
            groups.update(dict.fromkeys(chain, chain))
    return [group for node in graph.nodes if (group := groups.get(node, (node,)))[-1] is node]


def subgraph(nodes: Group | list[Node], within: Graph) -> Graph:
    """Some of a graph's nodes, as a graph: it reads what they read from elsewhere, and gives what is read elsewhere."""
    members, returned = set(nodes), set(within.outputs)

    def escapes(value: Value) -> bool:
        return value in returned or any(reader not in members for reader in within.readers.get(value, ()))

    inputs = dict.fromkeys(x for node in nodes for x in node.inputs if not x.is_constant and x.node not in members)
    return Graph(tuple(inputs), tuple(x for node in nodes for x in node.outputs if escapes(x)))


def with_typical_sizes(group: Group) -> Group:
    """A copy of a group with numbers for its symbols, to ask a backend about that knows only fixed sizes."""
    sizes = {symbol: symbol.typical for node in group for symbol in node.symbols}
    copies: dict[Value, Value] = {}
    nodes = []
    for node in group:
        for x in node.inputs:
            if not x.is_constant and x not in copies:
                copies[x] = Value(x.type.with_sizes(sizes))
        types = [x.type.with_sizes(sizes) for x in node.outputs]
        nodes.append(Node(node.op, [copies.get(x, x) for x in node.inputs], node.attrs_at(sizes), types))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return tuple(nodes)
