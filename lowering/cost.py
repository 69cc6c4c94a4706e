"""How much work a node is."""

from collections.abc import Callable
from math import prod

from rabbet.graph import Kind, Node


def _conv(node: Node) -> int:
    return 2 * node.output.size * prod(node.inputs[1].shape[:-1])


def _matmul(node: Node) -> int:
    return 2 * node.output.size * node.inputs[0].shape[-1]


_OPERATIONS: dict[str, Callable[[Node], int]] = {
    "conv": _conv,
    "integer_conv": _conv,
    "matmul": _matmul,
    "integer_matmul": _matmul,
    "attention": lambda node: 2 * (node.inputs[0].size + node.output.size) * node.inputs[1].shape[1],
    "window_reduce": lambda node: node.output.size * prod(node.attrs["window"]),
}


def operations(node: Node) -> int:
    """Arithmetic operations, with a multiply-add as two. Where there is no formula, one for each element."""
    if node.op.name in _OPERATIONS:
        return _OPERATIONS[node.op.name](node)
    return 0 if node.op.kind is Kind.INDEX else max(x.size for x in (*node.inputs, *node.outputs))
