"""How much work a node is."""

from math import prod

from rabbet.frontend import composites as c
from rabbet.graph import Kind, Node, dims
from rabbet.graph import primitives as p
from rabbet.lowering.contraction import Contraction


def operations(node: Node) -> int:
    """Arithmetic operations, with a multiply-add as two. Where there is no formula, one for each element."""
    if product := Contraction.of(node):
        return 2 * node.output.size * product.depth
    if node.op in (c.blockwise_matmul, c.streamed_matmul):
        return 2 * node.output.size * node.inputs[0].shape[-1]
    if node.op is c.attention:
        return 2 * (node.inputs[0].size + node.output.size) * node.inputs[1].shape[1]
    if node.op is p.window_reduce:
        return node.output.size * prod(node.attrs.window, start=1)
    return 0 if node.op.kind is Kind.INDEX else max((x.size for x in (*node.inputs, *node.outputs)), key=dims.estimate)
