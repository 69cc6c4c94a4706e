"""Recognising layer norm, RMS norm and softmax where an exporter spelt them out.

Exporters drop and restore the reduced axis of a statistic as they please. That moves no element, so it is looked past.
"""

import math
from collections.abc import Iterator

from rabbet.frontend import nn
from rabbet.frontend.array import Array
from rabbet.graph import Node, Op, Shape, Value, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, scalar, scaling


def _plain(statistic: Value) -> Value:
    reshape = statistic.made_by(p.reshape)
    return reshape.inputs[0] if reshape else statistic


def _step(statistic: Value, op: Op) -> Node | None:
    return _plain(statistic).made_by(op)


def _reduced(statistic: Value, reducer: str, shape: Shape) -> Value | None:
    """The tensor whose reduction to this shape a statistic is."""
    node = _step(statistic, p.reduce)
    return node.inputs[0] if node and node.attrs.reducer == reducer and node.output.shape == shape else None


def _averaged(statistic: Value, shape: Shape) -> Value | None:
    """The tensor whose mean a statistic is. A half-precision mean is taken between casts."""
    if narrowing := _step(statistic, p.cast):
        wide = _averaged_as_is(narrowing.inputs[0], shape)
        widening = wide.made_by(p.cast) if wide and wide.dtype == dtypes.accumulator(statistic.dtype) else None
        return widening.inputs[0] if widening and widening.inputs[0].dtype == statistic.dtype else None
    return _averaged_as_is(statistic, shape)


def _averaged_as_is(statistic: Value, shape: Shape) -> Value | None:
    if (found := scaling(_plain(statistic))) is None or (x := _reduced(found[0], "sum", shape)) is None:
        return None
    tolerance = 1e-7 if x.dtype.itemsize == 4 else 1e-15
    count = dims.exact_quotient(x.size, statistic.size)
    return x if count and math.isclose(found[1] * count, 1, rel_tol=tolerance) else None


def _squared(value: Value | None) -> Value | None:
    node = value and value.made_by(e.multiply)
    return node.inputs[0] if node and node.inputs[0] is node.inputs[1] else None


def _above(statistic: Value, floor: float) -> Value:
    """A statistic without the `maximum` that keeps it from falling below `floor`."""
    return next((x for x, low in either_order(_step(statistic, e.maximum)) if scalar(low) == floor), statistic)


def _is_variance(statistic: Value, centred: Value, x: Value, mean: Value) -> bool:
    """As the mean of the squared deviations, or as the mean of the squares less the square of the mean."""
    if _squared(_averaged(statistic, mean.shape)) is centred:
        return True
    if (difference := _step(_above(statistic, 0), e.subtract)) is None:
        return False
    squares, square = difference.inputs
    root = _squared(_plain(square))
    return _squared(_averaged(squares, mean.shape)) is x and root is not None and _plain(root) is _plain(mean)


def _normalized(centred: Value, deviation: Value, shape: Shape) -> Value | None:
    """`centred / deviation` as a norm, if it is one. `shape` is that in which the deviation is applied."""
    return _layer_normalized(centred, deviation, shape) or _rms_normalized(centred, deviation, shape)


def _rms_normalized(x: Value, deviation: Value, shape: Shape) -> Value | None:
    root = _step(deviation, e.sqrt)
    if root is None or x.dtype.itemsize < 4 or not x.ndim or shape != (*x.shape[:-1], 1) or x.shape == shape:
        return None
    for square, offset in either_order(_step(root.inputs[0], e.add)):
        if (epsilon := scalar(offset)) is not None and _squared(_averaged(square, shape)) is x:
            # The mean may not yet be spelt as `_layer_normalized` knows it.
            centring = x.made_by(e.subtract)
            return (
                None if centring and centring.inputs[1].shape == shape else nn.rms_norm(Array(x), epsilon=epsilon).value
            )
    return None


def _layer_normalized(centred: Value, deviation: Value, shape: Shape) -> Value | None:
    if (subtract := centred.made_by(e.subtract)) is None or (root := _step(deviation, e.sqrt)) is None:
        return None
    x, mean = subtract.inputs
    if mean.shape != shape or deviation.size != mean.size or _averaged(mean, shape) is not x:
        return None
    axis = max((axis + 1 for axis, n in enumerate(shape) if n != 1), default=0)
    if shape[:axis] != x.shape[:axis] or axis == x.ndim:
        return None
    for variance, offset in either_order(_step(root.inputs[0], e.add)):
        if (epsilon := scalar(offset)) is not None and _is_variance(variance, centred, x, mean):
            axis = next((axis for axis in range(axis, x.ndim) if x.shape[axis] != 1), axis)
            return nn.layer_norm(Array(x), epsilon=epsilon, axis=axis).value
    return None


def _inverses(factor: Value) -> Iterator[tuple[Value, Shape, Value | None]]:
    """Each way to read a factor as `scale / deviation`: the deviation, the shape of its inverse, and any scale."""
    for inverse, scale in ((factor, None), *either_order(factor.made_by(e.multiply))):
        if (divide := _step(inverse, e.divide)) and scalar(divide.inputs[0]) == 1:
            yield divide.inputs[1], inverse.shape, scale


@rule(e.divide, e.multiply)
def recognize_layer_norm(node: Node, editor: Editor) -> Value | None:
    if not dtypes.is_float(node.output.dtype):
        return None
    if node.op is e.divide:
        centred, deviation = node.inputs
        return _normalized(centred, deviation, deviation.shape)
    for centred, factor in either_order(node):
        for deviation, shape, scale in _inverses(factor):
            if y := _normalized(centred, deviation, shape):
                return y if scale is None else e.multiply(y, scale)
    return None


@rule(e.add)
def recognize_folded_layer_norm(node: Node, editor: Editor) -> Value | None:
    """TensorFlow's spelling: `x * factor + (bias - mean * factor)`."""
    for scaled, shift in either_order(node):
        if (subtract := shift.made_by(e.subtract)) is None:
            continue
        for x, factor in either_order(scaled.made_by(e.multiply)):
            for mean, same in either_order(subtract.inputs[1].made_by(e.multiply)):
                deviations = [r.output for r in editor.readers(mean) if r.op is e.subtract and r.inputs == (x, mean)]
                for deviation, shape, scale in _inverses(factor) if same is factor and deviations else ():
                    if y := _normalized(deviations[0], deviation, shape):
                        return e.add(y if scale is None else e.multiply(y, scale), subtract.inputs[0])
    return None


def _softmax_of(powers: Value, total: Value, shape: Shape) -> tuple[Array, int] | None:
    """The tensor and the axis whose softmax `powers / total` is, with the total in this shape.

    Only with the maximum taken away first: without that, large inputs give NaN, as the layer does not.
    """
    if (exp := powers.made_by(e.exp)) is None or (subtract := exp.inputs[0].made_by(e.subtract)) is None:
        return None
    x, peak = subtract.inputs
    axes = [axis for axis, n in enumerate(shape) if n != x.shape[axis]]
    if len(axes) != 1 or peak.shape != shape or _reduced(total, "sum", shape) is not powers:
        return None
    return (Array(x), axes[0]) if _reduced(_above(peak, -math.inf), "max", shape) is x else None


@rule(e.divide)
def recognize_softmax(node: Node, editor: Editor) -> Value | None:
    powers, total = node.inputs
    return nn.softmax(*found).value if (found := _softmax_of(powers, total, total.shape)) else None


@rule(e.subtract)
def recognize_log_softmax(node: Node, editor: Editor) -> Value | None:
    """The layer keeps the digits of a probability near 1, which the logarithm of a sum rounds away."""
    shifted, logarithm = node.inputs
    if (log := _step(logarithm, e.log)) is None:
        return None
    for exp in editor.readers(shifted):
        if exp.op is e.exp and (found := _softmax_of(exp.output, log.inputs[0], logarithm.shape)):
            return nn.log_softmax(*found).value
    return None


RULES = (recognize_layer_norm, recognize_folded_layer_norm, recognize_softmax, recognize_log_softmax)
