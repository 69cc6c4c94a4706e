"""A rule that takes the weights' zero point out of a product of bytes."""

from math import prod

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Node, Value, constant, dtypes
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor

# With this zero point, weights are the signed bytes that dot-product instructions and tensor cores take.
_MIDDLES = {dtypes.int8: 0, dtypes.uint8: 128}
_SHALLOWEST, _FEWEST_COLUMNS = 64, 96


@rule(c.integer_conv, c.integer_matmul)
def centre_weights(node: Node, editor: Editor) -> Value | None:
    """What another zero point takes off is a multiple of each row's sum, which a kernel would find for every panel."""
    (x, w, x_zero, w_zero), product = node.inputs, Contraction.at(node)
    if not (w.is_constant and w_zero.is_constant and x.dtype in _MIDDLES and w.dtype in _MIDDLES and x_zero.size == 1):
        return None
    is_padded = product.conv is not None and any(map(any, product.conv.padding))
    is_pointwise = prod(w.shape[:-2]) == product.batches == 1 and x.shape[:-1] == node.output.shape[:-1]
    if is_padded or not is_pointwise or product.depth < _SHALLOWEST or product.columns < _FEWEST_COLUMNS:
        return None
    offsets = _MIDDLES[w.dtype] - w_zero.data.astype(np.int32)
    if not offsets.any() or prod(offsets.shape[:-1]) > 1:
        return None
    (centred,) = node.rebuild([x, w, x_zero, constant(_MIDDLES[w.dtype], w.dtype)])
    row_sums = xp.sum(xp.astype(Array(x), dtypes.int32), axis=-1, keepdims=True, dtype=dtypes.int32)
    zero = xp.reshape(xp.astype(Array(x_zero), dtypes.int32), ())
    return (Array(centred) + (row_sums - zero * product.depth) * offsets).value
