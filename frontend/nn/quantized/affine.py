"""Quantising as ONNX defines it: scales are operands, which may be known late, and halves go to the even integer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer, operator_of
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import (
    Composite,
    DType,
    Kind,
    NDArray,
    Node,
    Value,
    attributes,
    constant,
    dims,
    dtypes,
    primitives,
    require,
)
from rabbet.graph.conditions import assume_equal, provably

ROUNDER = 1.5 * 2**23
"""Adding it to a small float32 rounds that to an integer, which is then the sum's last bits."""
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def quantize(
    x: Any, scale: Any, zero_point: Any = 0, dtype: Any = "int8", *, axis: int = -1, block_size: int = 0
) -> Array:
    """`round(x / scale) + zero_point`, held to the range of an integer `dtype`.

    The scale and the zero point are scalars, or vectors along `axis`. With `block_size` they have the shape of `x`, but
    for one entry for each block along `axis`.
    """
    x, dtype = as_array(x), np.dtype(dtype)
    require("int" in dtype.name and dtypes.is_float(x.dtype), f"{x.dtype} cannot be quantised to {dtype}")
    scale, zero_point = (spread(v, x, axis, block_size) for v in (xp.astype(scale, x.dtype), _int32(zero_point)))
    return _quantize(x, scale, zero_point, dtype=dtype)


def dequantize(x: Any, scale: Any, zero_point: Any = 0, *, axis: int = -1, block_size: int = 0) -> Array:
    """`(x - zero_point) * scale`, in the scale's dtype, or in float32 for Python's numbers. See `quantize`."""
    x, scale = as_array(x), xp.asarray(scale, dtype=getattr(scale, "dtype", dtypes.float32))
    require("int" in x.dtype.name and dtypes.is_float(scale.dtype), f"{x.dtype} cannot be dequantised by {scale.dtype}")
    operands = x, spread(scale, x, axis, block_size), spread(_int32(zero_point), x, axis, block_size)
    return Array(DEQUANTIZE(*(operand.value for operand in operands)))


def fake_quantize(x: Any, scale: Any, zero_point: Any = 0, dtype: Any = "int8", **layout: int) -> Array:
    """`x`, rounded to the numbers that `quantize` can store. It stays a float."""
    scale = xp.astype(scale, as_array(x).dtype)
    return dequantize(quantize(x, scale, zero_point, dtype, **layout), scale, zero_point, **layout)


def spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, with the rank of `x` and extents that stretch to its shape."""
    if parameter.size == 1:
        return xp.reshape(parameter, (1,) * x.ndim)
    axis = axis_of(x, axis) if x.ndim > 1 else 0
    if block_size <= 0:
        require(
            assume_equal(parameter.shape, x.shape[axis:][:1]),
            f"{parameter.shape} is not along axis {axis} of {x.shape}",
        )
        return xp.reshape(parameter, [n if i == axis else 1 for i, n in enumerate(x.shape)])
    blocks = tuple(-(-n // block_size) if i == axis else n for i, n in enumerate(x.shape))
    require(
        assume_equal(parameter.shape, blocks),
        f"{parameter.shape} is not one for each block of {block_size} in {x.shape}",
    )
    # As a broadcast, a kernel reads it once for a whole vector.
    before, after = blocks[: axis + 1], blocks[axis + 1 :]
    size = dims.minimum(block_size, x.shape[axis]) if provably(blocks[axis] == 1) else block_size
    repeated = xp.broadcast_to(xp.expand_dims(parameter, axis=axis + 1), (*before, size, *after))
    whole = xp.reshape(repeated, (*before[:-1], blocks[axis] * size, *after))
    return whole[*[slice(None)] * axis, : x.shape[axis]]


def _int32(x: Any) -> Array:
    return xp.astype(x, dtypes.int32)


@layer(Kind.ELEMENTWISE, attributes.ToDType)
def _quantize(x: Array, scale: Array, zero_point: Array, *, dtype: DType) -> Array:
    return _store(widen(x / scale), zero_point, dtype)


def _dequantize(*operands: Value) -> list[Value]:
    x, scale, zero_point = map(Array, operands)
    steps = xp.astype(centred(x, zero_point), dtypes.accumulator(scale.dtype))
    return [xp.astype(steps * widen(scale), scale.dtype).value]


class Remembered(Composite):
    """A layer whose constant results are deferred, however small, so that lowering can go back to its operands."""

    def apply(self, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        if not all(x.is_constant for x in inputs):
            return super().apply(*inputs, **attrs)
        first = inputs[0] if inputs[0].is_weight else constant(inputs[0].data)
        first.is_weight = True
        types = [x.type for x in super().apply(first, *inputs[1:], **attrs)]
        node = Node(self, (first, *inputs[1:]), self.attributes(**attrs), types)
        for output in node.outputs:
            output.is_constant = output.is_weight = True
        return node.outputs


@layer(Kind.ELEMENTWISE, attributes.ToDType)
def requantize(sums: Array, factor: Array, zero_point: Array, *, dtype: DType) -> Array:
    """`round(float32(sums) * factor) + zero_point`, held to the range of `dtype`."""
    return _store(xp.astype(sums, dtypes.float32) * factor, zero_point, dtype)


QUANTIZE, DEQUANTIZE = operator_of(_quantize), Remembered("dequantize", Kind.ELEMENTWISE, _dequantize)


def centred(x: Array, zero_point: Array) -> Array:
    """`x - zero_point`, as int32."""
    return _unless_zero(xp.subtract, _int32(x), zero_point)


def _store(steps: Array, zero_point: Array, dtype: DType) -> Array:
    limits, zero = xp.iinfo(dtype), zero_point.value
    is_known = (
        zero.is_constant
        and zero.size
        and not zero.is_weight
        and limits.min <= zero.data.min() <= zero.data.max() <= limits.max
    )
    if is_known and steps.dtype == dtypes.float32 and dtype.itemsize <= 2:
        return xp.astype(_rounded_within(steps, zero_point, limits.min, limits.max), dtype)
    held = xp.clip(_unless_zero(xp.add, xp.round(steps), xp.astype(zero_point, steps.dtype)), limits.min, limits.max)
    return xp.astype(_int32(held), dtype)


def _rounded_within(steps: Array, zero_point: Array, least: int, greatest: int) -> Array:
    """`round(steps) + zero_point` within limits, and 0 for NaN. It takes a third of the instructions of a cast."""
    low, high = (_as_bound(end - zero_point.value.data) for end in (least, greatest))
    if least < 0:
        steps = xp.where(xp.isnan(steps), _as_bound(-zero_point.value.data), steps)
    raised = xp.where(steps > low, steps, low)
    held = xp.where(raised < high, raised, high)
    return Array(primitives.bitcast((held + ROUNDER).value, dtype=dtypes.int32)) + (zero_point - ROUNDER_BITS)


def _as_bound(numbers: NDArray) -> NDArray:
    return np.asarray(numbers, np.float32)


def _unless_zero(combine: Callable[[Array, Array], Array], x: Array, zero_point: Array) -> Array:
    is_zero = zero_point.value.is_constant and not zero_point.value.is_weight and not zero_point.value.data.any()
    return x if is_zero else combine(x, zero_point)
