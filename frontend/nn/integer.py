"""The exact int32 sums at the heart of every quantised convolution and matrix product.

Backends with integer dot-product instructions take these layers whole. Biases and requantising are their epilogues.
"""

from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.layers import layer
from rabbet.graph import Kind, Shape, attributes, dtypes, primitives
from rabbet.graph.attributes import Padding


def _centred(x: Array, zero_point: Array) -> Array:
    return xp.astype(x, dtypes.int32) - xp.astype(zero_point, dtypes.int32)


@layer(Kind.ANCHOR, attributes.Conv)
def integer_conv(
    x: Any, w: Any, x_zero: Any, w_zero: Any, *, strides: Shape, padding: Padding, dilation: Shape, groups: int
) -> Array:
    """The `conv` primitive of `x - x_zero` and `w - w_zero`. `x_zero` is a scalar; `w_zero` is one, or is `[out]`."""
    operands = _centred(x, x_zero).value, _centred(w, w_zero).value
    return Array(primitives.conv(*operands, strides=strides, padding=padding, dilation=dilation, groups=groups))


@layer(Kind.ANCHOR)
def integer_matmul(x: Any, w: Any, x_zero: Any, w_zero: Any) -> Array:
    """The `matmul` primitive of `x - x_zero` and `w - w_zero`. Each zero point broadcasts against its operand."""
    return Array(primitives.matmul(_centred(x, x_zero).value, _centred(w, w_zero).value))
