"""Storing a product's weights in half the bytes where that loses nothing.

With few rows, a product takes as long as reading its weights. Many float32 files were made from checkpoints in float16
or bfloat16, so all their weights are numbers of that type, and the results are the same to the bit.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from rabbet.frontend import composites as c
from rabbet.graph import Graph, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.lowering.rewrites.compressed import LEAST_ELEMENTS
from rabbet.lowering.transform import transform

COMPRESSED = (c.blockwise_matmul, c.streamed_matmul)
_FEW_ROWS, _PIECE = 16, 2**18


def narrow_weights(graph: Graph, is_taken: Callable[[Node], bool]) -> Graph:
    """`is_taken` says whether a backend would unpack a layer's weights as it reads them."""

    def visit(node: Node) -> Sequence[Value] | None:
        if bodies := node.subgraphs.items():
            return node.rebuild(node.inputs, **{name: narrow_weights(body, is_taken) for name, body in bodies})
        if node.op is c.blockwise_matmul and (scales := _narrowed(node.inputs[2])) is not None:
            return node.rebuild([*node.inputs[:2], scales, *node.inputs[3:]])
        if node.op is p.gather and _is_widened(table := node.inputs[0]) and table.size >= LEAST_ELEMENTS:
            return [p.cast(*node.rebuild([_narrowed(table) or table, *node.inputs[1:]]), dtype=table.dtype)]
        if node.op is not p.matmul:
            return None
        x, weights = node.inputs
        is_large = weights.is_constant and weights.size >= LEAST_ELEMENTS and prod(weights.shape[:-2]) == 1
        if not is_large or not (possibly(prod(x.shape[:-1]) <= _FEW_ROWS) or _is_widened(weights)):
            return None
        product = c.streamed_matmul(x, _narrowed(weights) or weights)
        return [product] if product.node is not None and is_taken(product.node) else None

    return transform(graph, visit)


def _is_widened(weights: Value) -> bool:
    """Whether the file itself holds them as halves."""
    while weights.is_weight and weights.node is not None and weights.node.op in (p.reshape, p.transpose, p.concat):
        weights = weights.node.inputs[0]
    is_cast = weights.is_weight and weights.node is not None and weights.node.op is p.cast
    return is_cast and weights.node is not None and weights.node.inputs[0].dtype in dtypes.HALVES


def _narrowed(weights: Value) -> Value | None:
    if not weights.is_constant or weights.dtype != dtypes.float32:
        return None
    data = np.ravel(weights.data, order="K")
    for half in (dtypes.bfloat16, dtypes.float16):
        parts = (data[start : start + _PIECE] for start in range(0, data.size, _PIECE))
        with np.errstate(over="ignore"):
            if all(np.array_equal(part.astype(half).astype(dtypes.float32), part) for part in parts):
                return p.cast(weights, dtype=half)
    return None
