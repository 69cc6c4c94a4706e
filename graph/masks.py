"""Keeping attention masks out of constant folding.

A mask follows from shapes alone, and grows with the square of a length. Folded, a long one is gigabytes of data for
each set of shapes. Left as comparisons of two ranges, it is a kernel in the plan.
"""

import numpy as np

from rabbet.graph import limits
from rabbet.graph import primitives as p
from rabbet.graph.dtypes import NDArray
from rabbet.graph.ir import Node, Value, constant, opaque
from rabbet.graph.ops import Kind
from rabbet.graph.primitives import elementwise as e
from rabbet.graph.types import Shape

MOST_FOLDED = 2**22
"""The elements of the largest mask that is data."""

# A table of positions by frequencies grows less than this, and is worth folding.
_LEAST_GROWTH = 1024

# What exporters make masks with.
_OPERATORS = frozenset({
    e.less, e.less_equal, e.equal, e.not_equal, e.bitwise_and, e.bitwise_or, e.bitwise_xor, e.bitwise_invert,
    e.add, e.subtract, e.multiply, e.negative, e.maximum, e.minimum, p.where, p.cast, p.reshape, p.concat,
})  # fmt: skip


def unfolded(node: Node) -> Value | None:
    """The result of a node that reads only constants, without its data. None if it is no step towards a long mask."""
    if node.op not in _OPERATORS or node.output.size <= MOST_FOLDED:
        return None
    # An exporter may have stored the range. Work on any larger weight stays deferred.
    if any(x.is_weight and x.size * _LEAST_GROWTH > node.output.size for x in node.inputs):
        return None
    parts, shape = [_unstretched(x.data) for x in node.inputs], node.output.shape
    is_repetitive = any(part.size < x.size for part, x in zip(parts, node.inputs, strict=True))
    if is_repetitive and node.op.kind is Kind.ELEMENTWISE:
        return p.broadcast(node.op(*map(constant, parts), **node.attrs), shape=shape)
    if is_repetitive and node.op is p.reshape and (inner := _reshaped(parts[0], node.inputs[0].shape, shape)):
        return p.broadcast(constant(parts[0].reshape(inner)), shape=shape)
    growth = node.output.size // max(1, sum(part.size for part in parts))
    if growth < (2 if node.output.size > limits.MOST_FOLDED_ELEMENTS else _LEAST_GROWTH):
        return None
    operands = [
        opaque(part) if part.shape == x.shape else p.broadcast(opaque(part), shape=x.shape)
        for part, x in zip(parts, node.inputs, strict=True)
    ]
    return node.op(*operands, **node.attrs)


def _unstretched(data: NDArray) -> NDArray:
    """The smallest view that broadcasts to an array."""
    return np.asarray(data[tuple(slice(None) if stride else slice(1) for stride in data.strides)])


def _reshaped(part: NDArray, source: Shape, target: Shape) -> Shape | None:
    """The shape in which a part that broadcasts to `source` does so to `target`, if only extents of 1 come and go."""
    if part.size == 1:
        return (1,) * len(target)
    if [n for n in source if n != 1] != [n for n in target if n != 1]:
        return None
    extents = (m for m, n in zip(part.shape, source, strict=True) if n != 1)
    return tuple(1 if n == 1 else next(extents) for n in target)
