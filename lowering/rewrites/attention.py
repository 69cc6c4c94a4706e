"""Recognising attention: `softmax(scale * query @ key + bias) @ value`, however an exporter spread the scale."""

import math
from collections.abc import Iterator, Sequence

from rabbet.frontend import composites as c
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.attention import AttentionOperands, band_of, quarter_turn
from rabbet.frontend.xp.operands import ranked, reshaped, without
from rabbet.graph import Node, Shape, Value, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, known, scalar, scaling, unstretched

_SWAP = (0, 2, 1, 3)
_FAR_BELOW = 1e20


def _without_scale(value: Value, editor: Editor) -> tuple[Value, float]:
    """A value without the positive number that it was multiplied by, perhaps before it was moved; and that number."""
    moves, source = [], value
    while move := editor.private_among(source, p.reshape, p.transpose):
        moves.append(move)
        (source,) = move.inputs
    if not editor.is_private(source) or (found := scaling(source)) is None or not 0 < found[1] < math.inf:
        return value, 1.0
    value, scale = found
    for move in reversed(moves):
        (value,) = move.rebuild([value])
    return value, scale


def _scores(weights: Value, editor: Editor) -> tuple[Value, bool] | None:
    """What the attention weights are the softmax of, and whether their NaNs were then zeroed."""
    expected = 1
    if where := editor.private(weights, p.where):
        condition, zero, weights = where.inputs
        test = editor.private(condition, e.isnan)
        if test is None or test.inputs[0] is not weights or scalar(zero) != 0:
            return None
        expected = 2
    softmax = weights.made_by(c.softmax)
    if softmax is None or softmax.attrs.axis != weights.ndim - 1 or len(editor.readers(weights)) != expected:
        return None
    return softmax.inputs[0], where is not None


def _maskings(scores: Value, editor: Editor) -> Iterator[tuple[Value, Array | None, Array | None]]:
    """Each way to read the scores as plain ones and a bias. With a selecting mask, also the keys that it hides."""
    yield scores, None, None
    for plain, bias in either_order(editor.private(scores, e.add)):
        data = known(bias)
        yield plain, None if data is not None and not data.any() else Array(bias), None
        for plainer, more in either_order(editor.private(plain, e.add)):
            yield plainer, Array(bias) + Array(more), None
    # Selecting also hides a score that is NaN, which adding does not. So the hidden keys are zeroed, and that is only
    # possible if all queries hide the same ones.
    if (where := editor.private(scores, p.where)) and where.inputs[0].shape[-2] == 1:
        condition, first, second = map(Array, where.inputs)
        for hidden, fill, kept in ((condition, first, second), (~condition, second, first)):
            if scalar(fill.value) is not None:
                yield kept.value, xp.where(hidden, fill, 0), hidden


def _before_regrouping(x: Value, editor: Editor) -> Value:
    """Matrices before a reshape of their batch alone, as between products of three axes and a mask of four."""
    reshape = editor.private(x, p.reshape)
    return reshape.inputs[0] if reshape and reshape.inputs[0].shape[-2:] == x.shape[-2:] else x


def _regrouped(x: Value, old: Shape, new: Shape) -> Value | None:
    """An operand of a product with one batch, for the same in another shape."""
    if old == new:
        return x
    return reshaped(x, (*new, *x.shape[-2:])) if x.shape[:-2] == old else None


@rule(p.matmul)
def recognize_attention(node: Node, editor: Editor) -> Value | None:
    weights, value = node.inputs
    if not dtypes.is_float(value.dtype) or (found := _scores(_before_regrouping(weights, editor), editor)) is None:
        return None
    masked = _before_regrouping(found[0], editor)
    for scores, bias, hidden in _maskings(masked, editor) if masked.ndim <= 4 else ():
        unscaled, scale = _without_scale(_before_regrouping(scores, editor), editor)
        product = editor.private(_before_regrouping(unscaled, editor), p.matmul)
        if product is None or scores.shape != masked.shape:
            continue
        (query, query_scale), (key, key_scale) = (_without_scale(x, editor) for x in product.inputs)
        operands = (query, product.output), (key, product.output), (value, weights)
        regrouped = [_regrouped(x, beside.shape[:-2], masked.shape[:-2]) for x, beside in operands]
        if None in regrouped:
            continue
        query, key, value = filter(None, regrouped)
        if hidden is not None:
            key = xp.where(hidden, 0, Array(key)).value
        q, k, v = (Array(ranked(x, 4)) for x in (query, key, value))
        # Keys that are constants make a pair of fully connected layers, which run better as such.
        if key.is_constant or k.shape[:2] != v.shape[:2] or k.shape[:2] not in (q.shape[:2], (q.shape[0], 1)):
            return None
        result = nn.attention(
            xp.permute_dims(q, (0, 2, 1, 3)),
            xp.permute_dims(k, (0, 3, 1, 2)),
            xp.permute_dims(v, (0, 2, 1, 3)),
            None if bias is None else Array(unstretched(bias.value)),
            scale=scale * query_scale * key_scale,
            nan_to_zero=found[1],
        )
        return xp.reshape(xp.permute_dims(result, (0, 2, 1, 3)), node.output.shape).value
    return None


def _unrepeated(x: Value) -> Value | None:
    """Keys or values `[batch, length, heads, depth]` before each head was repeated for a run of the query's."""
    transpose = x.made_by(p.transpose)
    if transpose is not None and transpose.attrs.axes != _SWAP:
        return None
    axis, reshape = 1 if transpose else 2, (transpose.inputs[0] if transpose else x).made_by(p.reshape)
    if reshape is None or (repeat := reshape.inputs[0].made_by(p.broadcast)) is None or repeat.output.ndim != 5:
        return None
    few, many = repeat.inputs[0].shape, repeat.output.shape
    merged = (*many[:axis], many[axis] * many[axis + 1], *many[axis + 2 :])
    if few != replaced(many, axis + 1, 1) or reshape.output.shape != merged:
        return None
    heads = reshaped(repeat.inputs[0], without(few, [axis + 1]))
    return p.transpose(heads, axes=_SWAP) if transpose else heads


@rule(c.attention)
def share_repeated_heads(node: Node, editor: Editor) -> Sequence[Value] | None:
    query, key, value, *others = node.inputs
    if (few_keys := _unrepeated(key)) is None or (few_values := _unrepeated(value)) is None:
        return None
    return node.rebuild([query, few_keys, few_values, *others]) if few_keys.shape[2] == few_values.shape[2] else None


def _is_appended(key: Value) -> bool:
    while key.node is not None and key.node.op in (p.transpose, p.reshape):
        key = key.node.inputs[0]
    return key.made_by(p.concat) is not None and key.type.is_open


@rule(c.attention)
def find_band(node: Node, editor: Editor) -> Sequence[Value] | None:
    """A decoder's mask hides much, however it is spelt. All layers share one search for the keys that are left.

    A key is left out if its bias is so far below its row's greatest that its weight is 0.
    """
    operands = AttentionOperands.of(node)
    if operands.bias is None or not operands.is_plain or not _is_appended(operands.key):
        return None
    bias, keys = xp.astype(Array(operands.bias), dtypes.accumulator(operands.bias.dtype)), operands.key.shape[1]
    if bias.shape[3] != keys:
        return None
    is_hidden, places = bias < xp.max(bias, axis=3, keepdims=True) - _FAR_BELOW, xp.arange(keys, dtype=dtypes.int32)
    firsts = xp.min(xp.where(is_hidden, dims.LARGEST, places), axis=(1, 3))
    ends = xp.max(xp.where(is_hidden, 0, places + 1), axis=(1, 3))
    band = band_of(xp.astype(firsts, dtypes.int64), xp.astype(ends, dtypes.int64), keys)
    return node.rebuild(operands._replace(band=band.value).given)


@rule(p.concat)
def recognize_quarter_turn(node: Node, editor: Editor) -> Value | None:
    """Rotary embeddings' `concat(-second_half, first_half)`."""
    if len(node.inputs) != 2 or (negative := node.inputs[0].made_by(e.negative)) is None:
        return None
    second, first, shape = negative.inputs[0].made_by(p.slice), node.inputs[1].made_by(p.slice), node.output.shape
    if second is None or first is None or (x := first.inputs[0]) is not second.inputs[0] or x.shape != shape:
        return None
    half, origin = first.output.shape[-1], (0,) * x.ndim
    halves = (first.attrs.starts, second.attrs.starts) == (origin, (*origin[1:], half)) and 2 * half == shape[-1]
    if not halves or {*first.attrs.steps, *second.attrs.steps} != {1} or not dtypes.is_float(x.dtype):
        return None
    return reshaped(quarter_turn(Array(reshaped(x, (*shape[:-1], 2, half))), -2).value, shape)


RULES = (recognize_attention, share_repeated_heads)
DECODER_RULES = (find_band, recognize_quarter_turn)
