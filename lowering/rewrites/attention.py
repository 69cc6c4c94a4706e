"""Recognising attention: `softmax(scale * query @ key + bias) @ value`, however an exporter spread the scale."""

import math
from collections.abc import Iterator

from rabbet.frontend import composites as c
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.xp.operands import ranked
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, known, scalar, scaling, unstretched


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


@rule(p.matmul)
def recognize_attention(node: Node, editor: Editor) -> Value | None:
    weights, value = node.inputs
    if weights.ndim > 4 or not dtypes.is_float(value.dtype) or (found := _scores(weights, editor)) is None:
        return None
    for scores, bias, hidden in _maskings(found[0], editor):
        scores, scale = _without_scale(scores, editor)
        if (product := editor.private(scores, p.matmul)) is None or scores.shape != weights.shape:
            continue
        (query, query_scale), (key, key_scale) = (_without_scale(x, editor) for x in product.inputs)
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


RULES = (recognize_attention,)
