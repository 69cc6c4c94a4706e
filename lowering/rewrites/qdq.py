"""Rules that turn float layers between `dequantize` and `quantize` into integer ones.

A dequantisation sinks: a product or a sum of dequantised tensors is the dequantisation of an exact int32 one. A
quantisation rises through what only moves or clamps. Where the two meet, they become one `requantize`, or nothing.
"""

from math import ceil, isfinite, log2, prod
from typing import NamedTuple

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import products, tables
from rabbet.frontend.nn.quantized.affine import DEQUANTIZE, QUANTIZE, centred, requantize
from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import DType, Graph, Kind, Node, Op, Value, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, known, scalar, stretched_to
from rabbet.lowering.rewrites.ranges import value_range
from rabbet.lowering.rewrites.reshapes import blocks, reshaped_operand

_BYTES = (dtypes.int8, dtypes.uint8)
_MOST_TERMS = 2**31 // 255**2
"""How many products of bytes an int32 is sure to hold."""
_LONGEST_FUNCTION = 16
_FLOAT32 = np.finfo(np.float32)
_LIMITS: dict[Op, tuple[float, float]] = {c.relu: (0, np.inf), c.relu6: (0, 6)}


class _Stored(NamedTuple):
    """The operands of a dequantisation to float32."""

    integers: Value
    scale: Value
    zero_point: Value

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == self.zero_point.size == 1

    @property
    def is_per_channel(self) -> bool:
        return all(prod(x.shape[:-1]) == 1 for x in (self.scale, self.zero_point))

    def steps(self) -> Array:
        return centred(Array(self.integers), Array(self.zero_point))


def _stored(value: Value, accepted: tuple[object, ...] = _BYTES) -> _Stored | None:
    """The integers that a value or a weight was dequantised from, moved and padded with zeros as it was since."""
    # A transposed convolution also picks its weights' taps, and repeats its bias.
    moves, followed = [], (p.transpose, p.reshape, p.pad, *((p.gather, p.broadcast) if value.is_constant else ()))
    while value.node is not None and value.node.op in followed:
        moves.append(value.node)
        value = value.node.inputs[0]
    if value.node is None or value.node.op is not DEQUANTIZE or value.dtype != dtypes.float32:
        return None
    operands = list(value.node.inputs)
    if operands[0].dtype not in accepted or not _can_store(operands[0].dtype, operands[2]):
        return None
    for move in reversed(moves):
        others = list(move.inputs[1:])
        if move.op is p.pad:
            if scalar(others[0]) != 0 or (fill := _common(operands[2])) is None:
                return None
            others = [xp.astype(fill, operands[0].dtype).value]
        parameters = [_moved(x, move) for x in operands[1:]]
        if None in parameters:
            return None
        operands = [*move.rebuild([operands[0], *others]), *filter(None, parameters)]
    return _Stored(*operands)


def _common(zero_point: Value) -> Array | None:
    """The one number that a zero point is everywhere."""
    is_even = zero_point.size == 1 or (zero_point.is_constant and len(np.unique(zero_point.data)) == 1)
    return xp.reshape(Array(zero_point), -1)[0] if is_even else None


def _can_store(dtype: DType, zero_point: Value) -> bool:
    """Whether a zero point is sure to be one of a dtype's numbers, as the bounds on the sums of bytes assume."""
    (low, high), (least, greatest) = value_range(zero_point), dtypes.extremes(dtype)
    return bool(least <= low and high <= greatest)


def _rescaled(op: Op, scale: Value, other: Value) -> Value | None:
    """The product or quotient of two scales, unless float32 is known to lose it by overflow or underflow."""
    result = op(scale, other)
    if not result.is_constant:
        return result
    magnitudes, is_exact_zero = np.abs(result.data), (scale.data == 0) | (other.data == 0)
    return result if (np.isfinite(magnitudes) & ((magnitudes >= _FLOAT32.tiny) | is_exact_zero)).all() else None


def _moved(parameter: Value, move: Node) -> Value | None:
    """A scale or a zero point after a move, unless that would pad it, pick from it or make it large."""
    source, target = move.inputs[0].shape, move.output.shape
    if move.op is p.transpose:
        return move.rebuild([parameter])[0]
    if parameter.size == 1:
        return reshaped(parameter, (1,) * len(target))
    if move.op is p.broadcast:
        return parameter
    if move.op is p.pad:
        is_untouched = all(
            n == 1 or ends == (0, 0) for n, ends in zip(parameter.shape, move.attrs.padding, strict=True)
        )
        return parameter if is_untouched else None
    if move.op is p.gather:
        end = move.attrs.axis + len(move.inputs) - 1
        after = parameter.shape[end:]
        return reshaped(parameter, (1,) * (len(target) - len(after)) + after) if prod(after) == parameter.size else None
    if move.output.is_constant:
        # It is repeated along the axes that are merged with its own.
        merged = {
            axis for old, _ in blocks(source, target) if any(parameter.shape[i] != 1 for i in old) for axis in old
        }
        shape = tuple(n if axis in merged else 1 for axis, n in enumerate(source))
        parameter = stretched_to(parameter, shape) if prod(shape) <= target[-1] else parameter
    return reshaped_operand(parameter, source, target)


def _real(sums: Array, scale: Value) -> Value:
    return DEQUANTIZE(sums.value, scale, constant(np.zeros((1,) * sums.ndim, np.int32)))


def _sums(value: Value) -> tuple[Value, Value] | None:
    """The int32 sums and the scale that a value is the product of."""
    node = value.made_by(DEQUANTIZE)
    is_sum = node and node.inputs[0].dtype == dtypes.int32 and value.dtype == dtypes.float32
    return (node.inputs[0], node.inputs[1]) if node and is_sum and scalar(node.inputs[2]) == 0 else None


@rule(p.conv, p.matmul)
def integer_product(node: Node, editor: Editor) -> Value | None:
    if (x := _stored(node.inputs[0])) is None or (w := _stored(node.inputs[1])) is None:
        return None
    terms = prod(w.integers.shape[:-1]) if node.op is p.conv else w.integers.shape[-2]
    if not x.is_per_tensor or not w.is_per_channel or terms > _MOST_TERMS:
        return None
    if (scale := _rescaled(e.multiply, x.scale, w.scale)) is None:
        return None
    operands = map(Array, (x.integers, w.integers, x.zero_point, w.zero_point))
    sums = products.conv_sums(*operands, **node.attrs) if node.op is p.conv else products.matmul_sums(*operands)
    return _real(sums, scale)


@rule(p.reduce, p.window_reduce)
def integer_sum(node: Node, editor: Editor) -> Value | None:
    if node.attrs.reducer != "sum" or (x := _stored(node.inputs[0])) is None or not x.is_per_tensor:
        return None
    terms = prod(node.attrs.window) if node.op is p.window_reduce else x.integers.size // node.output.size
    return _real(Array(node.rebuild([x.steps().value])[0]), x.scale) if terms * 255 < 2**31 else None


@rule(e.multiply)
def integer_multiply(node: Node, editor: Editor) -> Value | None:
    if (x := _stored(node.inputs[0])) is None or (y := _stored(node.inputs[1])) is None:
        return None
    if not (x.is_per_tensor and y.is_per_tensor) or (scale := _rescaled(e.multiply, x.scale, y.scale)) is None:
        return None
    return _real(x.steps() * y.steps(), scale)


@rule(e.add)
def integer_bias(node: Node, editor: Editor) -> Value | None:
    """A bias that was quantised with the scale of the sums is added to them, if int32 is sure to hold the total."""
    for x, other in either_order(node):
        if (found := _sums(x)) and other.is_constant and (bias := _stored(other, (dtypes.int32,))):
            sums, scale = found
            if scale.is_constant and np.allclose(bias.scale.data, scale.data, rtol=1e-6, atol=0):
                steps = bias.integers.data.astype(np.int64) - bias.zero_point.data
                low, high = value_range(sums)
                if low + steps.min() >= -(2**31) and high + steps.max() < 2**31:
                    return _real(Array(sums) + bias.steps(), scale)
    return None


@rule(e.multiply, e.divide)
def fold_into_scale(node: Node, editor: Editor) -> Value | None:
    for x, other in either_order(node) if node.op is e.multiply else [(node.inputs[0], node.inputs[1])]:
        if (found := _sums(x)) and other.is_constant and x.shape == node.output.shape and other.size < estimate(x.size):
            scale = _rescaled(node.op, found[1], other)
            return None if scale is None else _real(Array(found[0]), scale)
    return None


@rule(QUANTIZE)
def requantize_sums(node: Node, editor: Editor) -> Value | None:
    x, scale, zero_point = node.inputs
    if (found := _sums(x)) is None or (factor := _rescaled(e.divide, found[1], scale)) is None:
        return None
    return requantize(Array(found[0]), Array(factor), Array(zero_point), **node.attrs).value


@rule(QUANTIZE)
def cancel_round_trip(node: Node, editor: Editor) -> Value | None:
    x, *parameters = node.inputs
    if (inner := x.made_by(DEQUANTIZE)) is None or inner.inputs[0].type != node.output.type:
        return None
    is_exact = x.dtype == dtypes.float32 and node.output.dtype.itemsize <= 2 and _is_increasing(node)
    are_same = list(map(scalar, inner.inputs[1:])) == list(map(scalar, parameters))
    # A scale near either end of float32's range does not give every number back.
    is_tame = is_exact and _FLOAT32.tiny <= scalar(parameters[0]) <= _FLOAT32.max / 2**17
    return inner.inputs[0] if is_tame and are_same else None


def _is_increasing(quantization: Node) -> bool:
    """Whether it has one known scale, which is positive, and one known zero point."""
    scale, zero_point = map(scalar, quantization.inputs[1:])
    return scale is not None and zero_point is not None and 0 < scale < np.inf


@rule(QUANTIZE)
def integer_add(node: Node, editor: Editor) -> Value | None:
    """Each operand is scaled to the result's steps with 21 bits, and the sum is rounded once, halves to even."""
    total = node.inputs[0].node
    if total is None or total.op not in (e.add, e.subtract) or node.output.dtype not in _BYTES:
        return None
    x, y = map(_stored, total.inputs)
    if x is None or y is None or not _is_increasing(node) or None in (scalar(x.scale), scalar(y.scale)):
        return None
    scale, zero_point = map(scalar, node.inputs[1:])
    first, second = scalar(x.scale) / scale, scalar(y.scale) / scale * (1 if total.op is e.add else -1)
    if not isfinite(first + second) or not 2**-9 < (larger := max(abs(first), abs(second))) < 2**10:
        return None
    bits = 21 - ceil(log2(larger))
    factors = round(first * 2**bits), round(second * 2**bits)
    fine = x.steps() * factors[0] + y.steps() * factors[1]
    # With most scales no sum lies halfway, and halves may as well go upwards.
    every = np.arange(-255, 256)
    can_tie = np.isin((2 ** (bits - 1) - every * factors[0]) % 2**bits, every * factors[1] % 2**bits).any()
    half = ((fine >> bits) & 1) + (2 ** (bits - 1) - 1) if can_tie else 2 ** (bits - 1)
    # The zero point goes into the same constant, where there is room.
    early = zero_point if abs(zero_point) << bits <= 2**29 else 0
    steps = (fine + (half + (early << bits))) >> bits
    return xp.astype(
        xp.clip(steps + (zero_point - early), *dtypes.extremes(node.output.dtype)), node.output.dtype
    ).value


def _has_no_nan(value: Value, depth: int = _LONGEST_FUNCTION // 2) -> bool:
    """Whether it is sums, products and picks of dequantised integers and constant numbers."""
    if value.is_constant:
        return value.is_weight or not np.isnan(value.data).any()
    if (node := value.node) is None or node.op is DEQUANTIZE or not depth:
        return value.made_by(DEQUANTIZE) is not None
    is_safe = node.op.kind is Kind.INDEX or node.op in (*_LIMITS, e.add, e.subtract, e.multiply, e.maximum, e.minimum)
    return is_safe and all(_has_no_nan(x, depth - 1) for x in node.inputs if dtypes.is_float(x.dtype))


@rule(QUANTIZE)
def hoist_quantize(node: Node, editor: Editor) -> Value | None:
    """Quantising keeps the order of numbers, so it can be done before whatever only picks among them."""
    x = node.inputs[0]
    if x.node is None or not editor.is_private(x) or not _is_increasing(node) or node.output.dtype not in _BYTES:
        return None

    def quantized(value: Value) -> Value:
        return node.rebuild([value, *(reshaped(v, (1,) * value.ndim) for v in node.inputs[1:])])[0]

    inner, (first, *others) = x.node, x.node.inputs
    # NaN wins every comparison, and what it is quantised to does not.
    if (inner.op in _LIMITS or inner.op in (e.maximum, e.minimum)) and not _has_no_nan(x):
        return None
    if inner.op in _LIMITS:
        low, high = (quantized(constant(limit, x.dtype)) for limit in _LIMITS[inner.op])
        return xp.clip(Array(quantized(first)), Array(low), Array(high)).value
    picks = inner.op in (p.reduce, p.window_reduce) and inner.attrs.reducer in ("max", "min")
    if picks or inner.op in (p.slice, p.gather):
        # These drop elements, which it would be a waste to quantise unless they are few, or were integers already.
        is_crop = inner.op is p.slice and 2 * estimate(x.size) > estimate(first.size)
        return inner.rebuild([quantized(first), *others])[0] if is_crop or _stored(first) else None
    if inner.op in (p.reshape, p.transpose, p.pad, p.concat, e.maximum, e.minimum):
        return inner.rebuild([quantized(operand) for operand in inner.inputs])[0]
    return None


def _scaled_input(quantization: Node, editor: Editor) -> tuple[Node, Value] | None:
    """For `quantize(x * factor, 1)` with positive factors: the node that gives `x` to nothing else, and the factors."""
    for x, factor in either_order(editor.private(quantization.inputs[0], e.multiply)):
        data, is_whole = known(factor), x.shape == quantization.output.shape
        if data is not None and is_whole and x.node is not None and not x.is_constant and editor.is_private(x):
            is_plain = scalar(quantization.inputs[1]) == 1 and ((data > 0) & (data < np.inf)).all()
            return (x.node, factor) if is_plain and quantization.output.dtype == dtypes.uint8 else None
    return None


@rule(QUANTIZE)
def hoist_scaling(node: Node, editor: Editor) -> Value | None:
    """A factor for each channel rises with its quantisation, through a ReLU, a sum or a pool, into the scales."""
    if (found := _scaled_input(node, editor)) is None or (zero_point := known(node.inputs[2])) is None:
        return None
    (inner, factor), x = found, found[0].inputs[0]
    if inner.op in _LIMITS and not zero_point.any():
        # Bytes end at 0 by themselves.
        scaled, top = Array(x) * Array(factor), _LIMITS[inner.op][1]
        return node.rebuild(
            [(scaled if top == np.inf else xp.minimum(scaled, Array(factor) * top)).value, *node.inputs[1:]]
        )[0]
    if inner.op is e.add and all(terms := [_with_factor(term, factor) for term in inner.inputs]):
        return node.rebuild([e.add(*filter(None, terms)), *node.inputs[1:]])[0]
    if _pools_maxima(inner, factor, node.inputs[2]) and editor.is_private(x) and _has_no_nan(x):
        return inner.rebuild(node.rebuild([e.multiply(x, factor), *node.inputs[1:]]))[0]
    return None


def _with_factor(value: Value, factor: Value) -> Value | None:
    """A dequantisation with its known scale times a factor."""
    if (node := value.made_by(DEQUANTIZE)) is None or known(node.inputs[1]) is None or value.dtype != dtypes.float32:
        return None
    scale = _rescaled(e.multiply, node.inputs[1], factor)
    return None if scale is None else DEQUANTIZE(node.inputs[0], scale, node.inputs[2])


def _pools_maxima(node: Node, *parameters: Value) -> bool:
    """Whether it is a max pool that leaves alone each axis along which the parameters differ."""
    if node.op is not p.window_reduce or node.attrs.reducer != "max":
        return False
    geometry = list(zip(node.attrs.window, node.attrs.strides, node.attrs.padding, strict=True))
    return all(
        n == 1 or along == (1, 1, (0, 0)) for x in parameters for n, along in zip(x.shape, geometry, strict=True)
    )


@rule(p.window_reduce)
def pool_bytes(node: Node, editor: Editor) -> Value | None:
    """The greatest of dequantised bytes is the greatest byte, dequantised. Padding would be another matter."""
    if (inner := node.inputs[0].made_by(DEQUANTIZE)) is None or inner.inputs[0].dtype not in _BYTES:
        return None
    (x, *parameters), scale = inner.inputs, known(inner.inputs[1])
    is_increasing = scale is not None and x.shape == inner.output.shape and ((scale > 0) & (scale < np.inf)).all()
    if is_increasing and _pools_maxima(node, *parameters) and all(pair == (0, 0) for pair in node.attrs.padding):
        return inner.rebuild([*node.rebuild([x]), *parameters])[0]
    return None


def _is_look_up(node: Node) -> bool:
    return node.op is p.gather and node.inputs[0].is_constant and node.inputs[0].shape == (256,)


def _maps_bytes(node: Node) -> bool:
    return _is_look_up(node) or (node.op is p.cast and node.inputs[0].dtype in _BYTES)


def _argument(node: Node) -> Value | None:
    """The one tensor of bytes that a value is a short function of, if a look-up would take less than that function."""
    arguments, steps = set[Value](), [node]
    for step in steps:
        is_look_up = _is_look_up(step)
        if not (is_look_up or step.op.kind is Kind.ELEMENTWISE) or len(steps) > _LONGEST_FUNCTION:
            return None
        for x in step.inputs[is_look_up:]:
            if x.is_constant:
                if x.size > 1:
                    return None
            elif x.node is None or (x.dtype in _BYTES and not _maps_bytes(x.node)):
                arguments.add(x)
            elif x.node not in steps:
                steps.append(x.node)
    ops = [step.op for step in steps]
    return arguments.pop() if len(arguments) == 1 and (p.gather in ops or DEQUANTIZE in ops[2:]) else None


@rule(QUANTIZE, c.requantize)
def tabulate(node: Node, editor: Editor) -> Value | None:
    """A function of one byte is worked out for all 256, and looked up."""
    if (x := _argument(node)) is None or x.dtype not in _BYTES or not x.ndim:
        return None
    every = xp.reshape(tables.every(x.dtype), (256,) + (1,) * (x.ndim - 1))
    (table,) = Graph((x,), node.outputs).inline([every.value])
    return tables.look_up(table.data.reshape(256), Array(x)).value


RULES = (
    integer_product, integer_sum, integer_multiply, integer_bias, fold_into_scale, requantize_sums, cancel_round_trip,
    hoist_quantize, hoist_scaling, pool_bytes, integer_add, tabulate,
)  # fmt: skip
