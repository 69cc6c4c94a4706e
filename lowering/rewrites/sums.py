"""A rule that keeps the digits of very long sums of products."""

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor

_DEEPEST, _PIECE = 2**14, 2**11


@rule(p.matmul)
def split_deep_matmul(node: Node, editor: Editor) -> Value | None:
    """Kernels keep one running sum, which is 1% off after a million like terms. Reductions add up pieces accurately."""
    x, y = map(Array, node.inputs)
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    # With pieces this long, their results take no more room than the larger operand.
    length = max(_PIECE, min(rows, columns))
    pieces, rest = divmod(depth, length)
    if x.dtype != dtypes.float32 or depth <= _DEEPEST or pieces < 2:
        return None
    whole = depth - rest
    left = xp.moveaxis(xp.reshape(x[..., :whole], (*x.shape[:-1], pieces, length)), -2, -3)
    right = xp.reshape(y[..., :whole, :], (*y.shape[:-2], pieces, length, columns))
    total = xp.sum(left @ right, axis=-3)
    return (total + x[..., whole:] @ y[..., whole:, :] if rest else total).value


RULES = (split_deep_matmul,)
