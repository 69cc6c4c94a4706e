"""Groups, the units of placement: an anchor with its epilogue, or any other node alone."""

from rabbet.graph import Graph, Kind, Node, Value

Group = tuple[Node, ...]


def form_groups(graph: Graph) -> list[Group]:
    """Every node in one group, with each group after those that it reads.

    An epilogue is a chain of elementwise nodes of the anchor's shape, each the only reader of the one before. Where
    two anchors meet, as in a residual block, the later one gets the sum.
    """
    outputs = set(graph.outputs)
    groups: dict[Node, Group] = {}

    def sole_reader(node: Node) -> Node | None:
        if len(node.outputs) > 1 or node.output in outputs or len(readers := graph.readers[node.output]) > 1:
            return None
        fits = readers[0].op.kind is Kind.ELEMENTWISE and [x.shape for x in readers[0].outputs] == [node.output.shape]
        return readers[0] if fits and readers[0] not in groups else None

    for anchor in reversed(graph.nodes):
        if anchor.op.kind is Kind.ANCHOR:
            chain = [anchor]
            while (reader := sole_reader(chain[-1])) is not None:
                chain.append(reader)
            groups.update(dict.fromkeys(chain, tuple(chain)))
    return [group for node in graph.nodes if (group := groups.get(node, (node,)))[-1] is node]


def subgraph(nodes: Group | list[Node], within: Graph) -> Graph:
    """Some of a graph's nodes, as a graph: it reads what they read from elsewhere, and gives what is read elsewhere."""
    members, returned = set(nodes), set(within.outputs)

    def escapes(value: Value) -> bool:
        return value in returned or any(reader not in members for reader in within.readers.get(value, ()))

    inputs = dict.fromkeys(x for node in nodes for x in node.inputs if not x.is_constant and x.node not in members)
    return Graph(tuple(inputs), tuple(x for node in nodes for x in node.outputs if escapes(x)))
