"""Questions about values that many rules ask. None of them computes a deferred weight."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rabbet.graph import NDArray, Node, Shape, Value, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e


def known(value: Value) -> NDArray | None:
    """A constant's elements, unless it is one of the model's weights, which no rule looks into. A mask is not one."""
    return value.data if value.is_constant and (not value.is_weight or value.dtype == dtypes.bool_) else None


def unstretched(value: Value) -> Value:
    """The smallest value that broadcasts to this one, as far as that shows without reading any elements."""
    if (data := known(value)) is not None:
        if 0 not in data.strides or all(stride or n <= 1 for stride, n in zip(data.strides, data.shape, strict=True)):
            return value
        return constant(data[tuple(slice(None) if stride else slice(1) for stride in data.strides)].copy())
    while value.node is not None and value.node.op is p.broadcast:
        value = value.node.inputs[0]
    return value


def scalar(value: Value) -> Any:
    """The Python number that a constant holds everywhere, or None."""
    data = known(unstretched(value)) if value.is_constant else None
    return data.item() if data is not None and data.size == 1 else None


def is_finite(value: Value) -> bool:
    """Whether a value is a constant without infinities or NaN. The model's weights are taken to be."""
    return value.is_weight or (value.is_constant and bool(np.isfinite(value.data).all()))


def either_order(node: Node | None) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative node, both ways round. Nothing, if there is no node."""
    if node is not None:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def stretched_to(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else p.broadcast(value, shape=shape)


def scaling(value: Value) -> tuple[Value, float] | None:
    """The tensor and the number whose product a float value is, by a multiplication or a division."""
    if not dtypes.is_float(value.dtype):
        return None
    for x, other in either_order(value.made_by(e.multiply)):
        if (number := scalar(other)) is not None:
            return x, number
    if (node := value.made_by(e.divide)) and (number := scalar(node.inputs[1])):
        return node.inputs[0], 1 / number
    return None
