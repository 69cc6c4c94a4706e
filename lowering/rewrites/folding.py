"""Rules that move work into a convolution's or a matrix product's weights."""

from math import prod

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend.xp.operands import Span, reshaped, windowed
from rabbet.graph import Kind, Node, Value, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.graph.primitives import elementwise as e
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, is_finite, stretched_to

_GATING = (c.silu, c.gelu, c.relu)


def _is_per_channel(value: Value) -> bool:
    return value.is_constant and prod(value.shape[:-1]) == 1 and is_finite(value)


def _product(value: Value, editor: Editor) -> Node | None:
    """The convolution or matrix product with constant weights that gives a private value.

    Half-precision weights are left alone, as scaling them could leave their narrow range.
    """
    node = editor.private(value, p.conv) or editor.private(value, p.matmul)
    return node if node and node.inputs[1].is_constant and value.dtype in (dtypes.float32, dtypes.float64) else None


def _biased_product(value: Value, editor: Editor) -> tuple[Node, Value | None] | None:
    """The product that gives a private value, and the bias that is added on the way, if any."""
    for y, bias in either_order(editor.private(value, e.add)):
        if y.shape == value.shape and _is_per_channel(bias) and (product := _product(y, editor)):
            return product, bias
    product = _product(value, editor)
    return (product, None) if product else None


def _operands(node: Node) -> tuple[Value, Value] | None:
    """The tensor and the per-channel constant that an arithmetic node applies to it."""
    commutes = node.op in (e.add, e.multiply)
    for x, other in either_order(node) if commutes else [(node.inputs[0], node.inputs[1])]:
        if x.shape == node.output.shape and _is_per_channel(other):
            return x, other
    return None


@rule(e.multiply, e.divide)
def fold_scale_into_weights(node: Node, editor: Editor) -> Value | None:
    if (operands := _operands(node)) is None or (found := _biased_product(operands[0], editor)) is None:
        return None
    (product, bias), scale = found, operands[1]
    if node.op is e.divide and not is_finite(e.divide(constant(np.ones(scale.shape, scale.dtype)), scale)):
        return None
    y = product.op(product.inputs[0], node.op(product.inputs[1], scale), **product.attrs)
    return y if bias is None else e.add(y, node.op(bias, scale))


@rule(e.add, e.subtract)
def fold_shift_into_bias(node: Node, editor: Editor) -> Value | None:
    if (operands := _operands(node)) is None or (found := _biased_product(operands[0], editor)) is None:
        return None
    (product, bias), shift = found, operands[1]
    if bias is None:
        return e.add(product.output, e.negative(shift)) if node.op is e.subtract else None
    # Adding a large number and taking it away again is a way to round, which merging the two would undo.
    return None if bias.size == shift.size == 1 else e.add(product.output, node.op(bias, shift))


@rule(p.matmul)
def fold_transpose_into_weights(node: Node, editor: Editor) -> Value | None:
    """Where features are transposed only to be flattened, the weights' rows are reordered instead."""
    flat, weights = node.inputs
    if not weights.is_constant or (reshape := editor.private(flat, p.reshape)) is None:
        return None
    if (transpose := editor.private(reshape.inputs[0], p.transpose)) is None:
        return None
    (x,), axes, shape = transpose.inputs, transpose.attrs.axes, transpose.output.shape
    # The leading axes that are not features must stay where they are.
    kept = next((start for start in range(x.ndim) if prod(shape[start:]) == flat.shape[-1]), None)
    if kept is None or axes[:kept] != tuple(range(kept)):
        return None
    rows = reshaped(weights, (prod(weights.shape[:-2]), *shape[kept:], weights.shape[-1]))
    order = (0, *(1 + axes.index(axis) - kept for axis in range(kept, x.ndim)), rows.ndim - 1)
    return p.matmul(reshaped(x, flat.shape), reshaped(p.transpose(rows, axes=order), weights.shape))


def _projection(node: Node, editor: Editor) -> tuple[Value, Value | None] | None:
    """The result and the bias of a matrix product with constant weights, if it has no other epilogue to lose."""
    if node.op is not p.matmul or not node.inputs[1].is_constant or prod(node.inputs[1].shape[:-2]) != 1:
        return None
    result, bias = node.output, None
    if editor.is_private(result) and (reader := editor.readers(result)[0]).op is e.add and (found := _operands(reader)):
        result, bias = reader.output, found[1]
    has_epilogue = editor.is_private(result) and editor.readers(result)[0].op.kind is Kind.ELEMENTWISE
    return None if has_epilogue and not _is_gated(result, editor) else (result, bias)


def _is_gated(result: Value, editor: Editor) -> bool:
    """Whether it is half of a gated unit that may have one row, where a kernel costs more than an epilogue saves."""
    (reader,) = editor.readers(result)
    if reader.op in _GATING and editor.is_private(reader.output):
        (reader,) = editor.readers(reader.output)
    are_alike = all(x.shape == result.shape and not x.is_constant for x in reader.inputs)
    return reader.op is e.multiply and are_alike and possibly(prod(result.shape[:-1]) == 1)


@rule(p.matmul)
def merge_sibling_matmuls(node: Node, editor: Editor) -> dict[Value, Value] | None:
    """Projections of one input, such as an attention layer's three, become one product that is sliced."""
    x = node.inputs[0]
    if editor.is_private(x) or _projection(node, editor) is None:
        return None
    siblings = {other: found for other in editor.readers(x) if (found := _projection(other, editor))}
    if len(siblings) < 2:
        return None
    last, ones = x.ndim - 1, (1,) * x.ndim
    whole = p.matmul(x, p.concat(*(sibling.inputs[1] for sibling in siblings), axis=last))
    if any(bias is not None for _, bias in siblings.values()):
        nothing = constant(np.full(ones, -0.0).astype(x.dtype))
        biases = [stretched_to(bias or nothing, replaced(ones, last, y.shape[-1])) for y, bias in siblings.values()]
        whole = e.add(whole, p.concat(*biases, axis=last))
    parts, start = {}, 0
    for y, _ in siblings.values():
        parts[y] = p.slice(whole, starts=replaced((0,) * x.ndim, last, start), steps=ones, shape=y.shape)
        start += y.shape[-1]
    return parts


def _columns(part: Node, editor: Editor) -> Value | None:
    """A slice of a projection's columns, as a projection of its own."""
    (whole,), shape = part.inputs, part.output.shape
    biased = whole.made_by(e.add)
    product = (found[0] if biased and (found := _operands(biased)) else whole).made_by(p.matmul)
    if product is None or (projection := _projection(product, editor)) is None or projection[0] is not whole:
        return None
    if shape[:-1] != whole.shape[:-1] or any(step != 1 for step in part.attrs.steps[:-1]):
        return None

    def cut(w: Value) -> Value:
        kept = Span(part.attrs.starts[-1], shape[-1], part.attrs.steps[-1])
        return windowed(stretched_to(w, (*w.shape[:-1], whole.shape[-1])), [*(Span(0, n) for n in w.shape[:-1]), kept])

    result, bias = p.matmul(product.inputs[0], cut(product.inputs[1])), projection[1]
    return result if bias is None else e.add(result, cut(bias))


@rule(e.multiply)
def split_gated_matmul(node: Node, editor: Editor) -> Value | None:
    """A product whose two halves gate each other becomes two, so that the activation and the gate are epilogues."""
    for activated, plain in either_order(node):
        activation = editor.private_among(activated, *_GATING)
        first, second = activation and editor.private(activation.inputs[0], p.slice), editor.private(plain, p.slice)
        if not (activation and first and second) or {*editor.readers(first.inputs[0])} != {first, second}:
            continue
        if (
            not possibly(prod(plain.shape[:-1]) == 1)
            and (x := _columns(first, editor))
            and (y := _columns(second, editor))
        ):
            return e.multiply(*activation.rebuild([x]), y)
    return None


RULES = (
    fold_scale_into_weights,
    fold_shift_into_bias,
    fold_transpose_into_weights,
)
