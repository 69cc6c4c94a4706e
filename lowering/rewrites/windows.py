"""Rules that express what surrounds a convolution or a pool by its own padding and dilation."""

from itertools import pairwise
from math import prod

from rabbet.frontend import composites as c
from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import Kind, Node, Shape, Value, attributes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding
from rabbet.graph.primitives.reductions import identity
from rabbet.lowering.contraction import CONVOLUTIONS
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.epilogues import LONGEST_EPILOGUE
from rabbet.lowering.rewrites.matching import scalar
from rabbet.lowering.rewrites.reshapes import inverse

_A_PASS = 8
"""Storing a tensor and reading it back costs about as much as this many steps of a pool."""


def _widened(padding: Padding, more: Padding) -> Padding:
    return tuple((low + before, high + after) for (low, high), (before, after) in zip(padding, more, strict=True))


@rule(*CONVOLUTIONS)
def fold_pad_into_conv(node: Node, editor: Editor) -> Value | None:
    if (pad := node.inputs[0].made_by(p.pad)) is None:
        return None
    (x, fill), (batch, *spatial, channels) = pad.inputs, pad.attrs.padding
    zero = 0 if node.op is p.conv else scalar(node.inputs[2])
    if zero is None or scalar(fill) != zero or any((*batch, *channels)):
        return None
    return node.op(x, *node.inputs[1:], **{**node.attrs, "padding": _widened(node.attrs.padding, tuple(spatial))})


@rule(*CONVOLUTIONS)
def frames_as_batch(node: Node, editor: Editor) -> Value | None:
    """A convolution of video whose window has one frame is a convolution of images, for which there are more ways."""
    (x, w, *zeros), attrs = node.inputs, node.attrs
    if x.ndim != 5 or (w.shape[0], attrs.strides[0], attrs.padding[0]) != (1, 1, (0, 0)) or prod(w.shape[1:3]) == 1:
        return None
    if any(zero.ndim > 1 for zero in zeros):
        return None
    flat = {name: attrs[name][1:] for name in ("strides", "padding", "dilation")}
    images = reshaped(x, (prod(x.shape[:2]), *x.shape[2:]))
    return reshaped(node.rebuild([images, reshaped(w, w.shape[1:]), *zeros], **flat)[0], node.output.shape)


@rule(p.window_reduce)
def fold_pad_into_pool(node: Node[attributes.WindowReduce], editor: Editor) -> Value | None:
    """A pool's own padding takes no part in its result, so a pad folds only if its fill makes no difference."""
    if (pad := node.inputs[0].made_by(p.pad)) is None:
        return None
    (x, fill), reducer = pad.inputs, node.attrs.reducer
    padding = _widened(node.attrs.padding, pad.attrs.padding)
    axes = zip(padding, node.attrs.window, node.attrs.dilation, strict=True)
    always_sees_x = all(max(pair) < size and gap == 1 for pair, size, gap in axes)
    after_relu = x.node is not None and x.node.op in (c.relu, c.relu6)
    if scalar(fill) == identity(reducer, x.dtype) or (
        reducer == "max" and scalar(fill) == 0 and after_relu and always_sees_x
    ):
        return node.op(x, **{**node.attrs, "padding": padding})
    return None


@rule(p.window_reduce)
def pool_axis_by_axis(node: Node[attributes.WindowReduce], editor: Editor) -> Value | None:
    """A large window that overlaps its neighbours is reduced along its first axis, and then along the others."""
    window, strides = node.attrs.window, node.attrs.strides
    first, *others = [axis for axis, size in enumerate(window) if size > 1] or [0]
    apart = window[first] * prod(strides[axis] for axis in others) + prod(window) // window[first] + _A_PASS
    # A half-precision sum would be rounded in between.
    if apart >= prod(window) or (node.attrs.reducer in ("sum", "prod") and node.output.dtype.itemsize < 4):
        return None
    idle = {"window": 1, "strides": 1, "dilation": 1, "padding": (0, 0)}
    y = node.inputs[0]
    for is_first in (True, False):
        along = {
            name: tuple(x if (axis == first) == is_first else rest for axis, x in enumerate(node.attrs[name]))
            for name, rest in idle.items()
        }
        (y,) = node.rebuild([y], **along)
    return y


def _conv_and_epilogue(value: Value, editor: Editor) -> list[Node] | None:
    """The convolution of stride 1, and the nodes after it that treat every pixel alike, which give a private value."""
    chain: list[Node] = []
    while len(chain) < LONGEST_EPILOGUE and (node := value.node) and not value.is_constant and editor.is_private(value):
        chain.insert(0, node)
        if node.op in CONVOLUTIONS:
            return chain if set(node.attrs.strides) == {1} else None
        varying = {x for x in node.inputs if not x.is_constant or prod(x.shape[:-1]) > 1}
        if node.op.kind is not Kind.ELEMENTWISE or len(node.outputs) > 1 or len(varying) > 1:
            break
        value = varying.pop()
    return None


def _redone(chain: list[Node], x: Value, **changes: Shape | Padding) -> Value:
    conv = chain[0]
    (y,) = conv.rebuild([x, *conv.inputs[1:]], **changes)
    for before, node in pairwise(chain):
        (y,) = node.rebuild([y if operand is before.output else operand for operand in node.inputs])
    return y


@rule(p.slice)
def fold_crop_into_conv(node: Node[attributes.Slice], editor: Editor) -> Value | None:
    """Borders that are cut off afterwards need not be padded for."""
    (y,), starts, shape = node.inputs, node.attrs.starts, node.output.shape
    if set(node.attrs.steps) != {1} or (chain := _conv_and_epilogue(y, editor)) is None:
        return None
    batch, *crops, channels = (
        (-start, start + n - whole) for start, n, whole in zip(starts, shape, y.shape, strict=True)
    )
    padding = _widened(chain[0].attrs.padding, tuple(crops))
    if any((*batch, *channels)) or min(map(min, padding)) < 0:
        return None
    return _redone(chain, chain[0].inputs[0], padding=padding)


@rule(p.transpose)
def space_to_batch_as_dilation(node: Node[attributes.Transpose], editor: Editor) -> Value | None:
    """TensorFlow dilates by dealing the pixels out to batch items, convolving those, and putting them back."""
    rank = node.output.ndim // 2 - 1
    dealing = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    if node.attrs.axes != inverse(dealing) or (split := editor.private(node.inputs[0], p.reshape)) is None:
        return None
    if (chain := _conv_and_epilogue(split.inputs[0], editor)) is None:
        return None
    conv = chain[0]
    if (merge := conv.inputs[0].made_by(p.reshape)) is None or (deal := merge.inputs[0].made_by(p.transpose)) is None:
        return None
    items, dealt, convolved = slice(rank + 1), deal.output.shape, split.output.shape
    if deal.attrs.axes != dealing or dealt[items] != convolved[items]:
        return None
    if dealt[items.stop :] != merge.output.shape[1:] or convolved[items.stop :] != split.inputs[0].shape[1:]:
        return None
    *block, batch = dealt[items]
    extents = (n * size for n, size in zip(merge.output.shape[1:-1], block, strict=True))
    x = reshaped(deal.inputs[0], (batch, *extents, dealt[-1]))
    dilation = tuple(gap * size for gap, size in zip(conv.attrs.dilation, block, strict=True))
    padding = tuple((low * size, high * size) for (low, high), size in zip(conv.attrs.padding, block, strict=True))
    return reshaped(_redone(chain, x, dilation=dilation, padding=padding), node.output.shape)


RULES = (fold_pad_into_conv, frames_as_batch, fold_pad_into_pool, pool_axis_by_axis, fold_crop_into_conv)
