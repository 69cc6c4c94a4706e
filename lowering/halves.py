"""Graphs that are float16 as written: their arithmetic keeps float32 from one node to the next.

A square or a sum soon passes 65,504, and the writer of a float16 file counts on the engine to get past that, as ONNX
Runtime does. Tensors are rounded where the graph says so with a cast, and where they leave it.
"""

from collections.abc import Callable

from rabbet.graph import Graph, Kind, Node, Value, dtypes, origin
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise

_ON_THE_BITS = (p.bitcast, elementwise.nextafter, p.cond, p.loop)


def widen_halves(graph: Graph, is_product: Callable[[Node], bool], is_tame: Callable[[Node], bool]) -> Graph:
    """The graph with float32 for float16, but in products, and in tame nodes whose operands are all float16 still."""
    if not any(x.dtype == dtypes.float16 for x in graph.operands):
        return graph
    stored: dict[Value, Value] = {x: x for x in graph.inputs}
    wide: dict[Value, Value] = {}

    def as_stored(x: Value) -> Value:
        if not x.is_constant and x not in stored:
            stored[x] = p.cast(wide[x], dtype=x.dtype)
            stored[x].name = x.name
        return stored.get(x, x)

    def widened(x: Value) -> Value:
        if x.dtype != dtypes.float16:
            return as_stored(x)
        return wide[x] if x in wide else p.cast(as_stored(x), dtype=dtypes.float32)

    for node in graph.nodes:
        if _only_narrows_a_result(node):
            wide[node.output] = as_stored(node.inputs[0])
            continue
        is_exact = node.op.kind is Kind.INDEX or node.op is p.cast or is_tame(node)
        stays = node.op in _ON_THE_BITS or is_product(node) or (is_exact and wide.keys().isdisjoint(node.inputs))
        inner = {name: widen_halves(body, is_product, is_tame) for name, body in node.subgraphs.items()}
        with origin(node.layers):
            outputs = node.rebuild([*map(as_stored if stays else widened, node.inputs)], **inner)
        for old, new in zip(node.outputs, outputs, strict=True):
            (stored if new.dtype == old.dtype else wide)[old] = new
            new.name = new.name or old.name
    results = []
    for x in graph.outputs:
        with origin(x.node.layers if x.node else ()):
            results.append(as_stored(x))
    return Graph(graph.inputs, tuple(results))


def _only_narrows_a_result(node: Node) -> bool:
    """Whether it is the cast with which a layer that computes in float32, such as a mean, ends."""
    if node.op is not p.cast or (node.inputs[0].dtype, node.output.dtype) != (dtypes.float32, dtypes.float16):
        return False
    source = node.inputs[0].node
    return source is not None and bool(node.layers) and set(node.layers) <= set(source.layers)
