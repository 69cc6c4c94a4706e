"""Rules that keep the digits of very long sums of products."""

from math import prod

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Node, Shape, Value, attributes, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding
from rabbet.graph.dims import estimate, is_open
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor

_DEEPEST, _PIECE, _LONGEST_WINDOW = 2**14, 2**11, 2**12


@rule(p.matmul)
def split_deep_matmul(node: Node, editor: Editor) -> Value | None:
    """Kernels keep one running sum, which is 1% off after a million like terms. Reductions add up pieces accurately.

    A kernel for an open depth takes pieces itself.
    """
    x, y = map(Array, node.inputs)
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    # With pieces this long, their results take no more room than the larger operand.
    length = max(_PIECE, min(estimate(rows), estimate(columns)))
    pieces, rest = divmod(depth, length)
    if x.dtype != dtypes.float32 or is_open(depth) or depth <= _DEEPEST or pieces < 2:
        return None
    whole = depth - rest
    left = xp.moveaxis(xp.reshape(x[..., :whole], (*x.shape[:-1], pieces, length)), -2, -3)
    right = xp.reshape(y[..., :whole, :], (*y.shape[:-2], pieces, length, columns))
    total = xp.sum(left @ right, axis=-3)
    return (total + x[..., whole:] @ y[..., whole:, :] if rest else total).value


@rule(p.conv)
def split_deep_conv(node: Node[attributes.Conv], editor: Editor) -> Value | None:
    """The weights are halved along their longest axis, until each part's sum is short. The halves add up in pairs."""
    x, w = map(Array, node.inputs)
    if x.dtype != dtypes.float32 or prod(w.shape[:-1]) <= _DEEPEST:
        return None
    attrs = {**node.attrs, "padding": ((0, 0),) * (x.ndim - 2)}

    def convolve(x: Array, w: Array) -> Array:
        if prod(w.shape[:-1]) <= _LONGEST_WINDOW:
            return Array(p.conv(x.value, w.value, **attrs))
        axis = max(range(w.ndim - 1), key=w.shape.__getitem__)
        half, before = w.shape[axis] // 2, (slice(None),) * axis
        if axis < w.ndim - 2:
            first, second = _halves(x, axis + 1, w.shape[axis], node.attrs.dilation[axis])
        else:
            by_group = xp.reshape(x, (*x.shape[:-1], node.attrs.groups, w.shape[axis]))
            first, second = (xp.reshape(y, (*x.shape[:-1], -1)) for y in (by_group[..., :half], by_group[..., half:]))
        return convolve(first, w[*before, :half]) + convolve(second, w[*before, half:])

    return convolve(_padded(x, ((0, 0), *node.attrs.padding, (0, 0))), w).value


@rule(p.window_reduce)
def split_wide_pool(node: Node[attributes.WindowReduce], editor: Editor) -> Value | None:
    """As `split_deep_conv`, for the sums of an average pool."""
    (x,), attrs = map(Array, node.inputs), {**node.attrs, "padding": ((0, 0),) * node.output.ndim}
    if x.dtype != dtypes.float32 or node.attrs.reducer != "sum" or prod(node.attrs.window) <= _DEEPEST:
        return None

    def add_up(x: Array, window: Shape) -> Array:
        if prod(window) <= _LONGEST_WINDOW:
            return Array(p.window_reduce(x.value, **{**attrs, "window": window}))
        axis, half = window.index(max(window)), max(window) // 2
        first, second = _halves(x, axis, window[axis], node.attrs.dilation[axis])
        return add_up(first, replaced(window, axis, half)) + add_up(second, replaced(window, axis, window[axis] - half))

    return add_up(_padded(x, node.attrs.padding), node.attrs.window).value


def _padded(x: Array, padding: Padding) -> Array:
    return Array(p.pad(x.value, constant(0, x.dtype), padding=padding))


def _halves(x: Array, axis: int, taps: int, gap: int) -> tuple[Array, Array]:
    """What the first half of a window's taps slide over along an axis, and what the others do."""
    before, half = (slice(None),) * axis, taps // 2
    return x[*before, : x.shape[axis] - (taps - half) * gap], x[*before, half * gap :]


RULES = (split_deep_matmul, split_deep_conv, split_wide_pool)
