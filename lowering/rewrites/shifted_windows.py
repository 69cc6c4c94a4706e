"""Attention in shifted windows, whose mask differs from window to window but not from image to image.

Exporters add that mask between two reshapes of the scores, which hide the attention around them.
"""

from rabbet.frontend import composites as c
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import Node, Value
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order


@rule(p.matmul)
def windows_as_heads(node: Node, editor: Editor) -> Value | None:
    """`[images * windows, heads]` becomes `[images, windows * heads]`, where the mask is one that all images share."""
    weights, value = node.inputs
    softmax = editor.private(weights, c.softmax)
    if softmax is None or weights.ndim != 4 or softmax.attrs.axis != 3 or value.shape[:2] != weights.shape[:2]:
        return None
    merge = editor.private(softmax.inputs[0], p.reshape)
    for split, mask in either_order(merge and editor.private(merge.inputs[0], e.add)):
        reshape = editor.private(split, p.reshape)
        if reshape is None or split.ndim != 5 or split.shape[2:] != weights.shape[1:]:
            continue
        scores, bias = reshape.inputs[0], Array(mask)
        for plain, more in either_order(editor.private(scores, e.add)):
            if more.is_constant and more.shape[0] == 1:
                scores, bias = plain, bias + Array(more)
        product = editor.private(scores, p.matmul)
        if product is None or bias.shape[0] != 1 or any(x.shape[:-2] != weights.shape[:2] for x in product.inputs):
            continue
        images, windows, heads, *square = split.shape
        q, k, v = (xp.reshape(Array(x), (images, windows * heads, *x.shape[2:])) for x in (*product.inputs, value))
        bias = xp.reshape(xp.broadcast_to(bias, (1, windows, heads, *square)), (1, windows * heads, *square))
        return xp.reshape(nn.softmax(q @ k + bias) @ v, node.output.shape).value
    return None


RULES = (windows_as_heads,)
