"""Convolutions and matrix products: exact integer sums, and an elementwise epilogue that scales them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from rabbet.frontend.nn.quantized.encoding import Quantized, round_away
from rabbet.frontend.nn.transposed import conv_transpose
from rabbet.graph import DType, dims, dtypes

Product: TypeAlias = Callable[[Array, Array, Array, Array], Array]
"""The int32 sums of `x - x_zero` and `w - w_zero`, such as `integer_matmul`. The weights' last axis is the result's."""


def matmul(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
    """`integer_matmul` of matrices whose stacks may differ in rank. `x` may be a vector, as for `xp.matmul`."""
    rank = max(x.ndim, w.ndim)
    left, right = (xp.reshape(m, (1,) * (rank - m.ndim) + m.shape) for m in (x, w))
    total = integer_matmul(left, right, x_zero, w_zero)
    return xp.squeeze(total, -2) if x.ndim == 1 else total


def transposed_conv(**options: Any) -> Product:
    """The product that `conv_transpose` is, with these options."""

    def product(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        def convolve(x: Array, w: Array, bias: None, *, padding: Any, dilation: Any, groups: int) -> Array:
            geometry = {"strides": (1,) * len(dilation), "padding": tuple(padding), "dilation": tuple(dilation)}
            return integer_conv(x, w, x_zero, xp.zeros((), dtype=w.dtype), groups=groups, **geometry)

        # The weights are padded with zeros on the way, so they have to be centred.
        centred = xp.astype(w, dtypes.int16) - xp.astype(w_zero, dtypes.int16) if xp.any(w_zero) else w
        return conv_transpose(x, centred, convolve=convolve, **options)

    return product


def sums(product: Product, x: Quantized, w: Quantized) -> Array:
    """The exact sums: int32, or int64 if an operand has 16 bits, which is then multiplied a byte at a time."""
    terms = [
        (product(x_byte, w_byte, x_zero, w_zero), x_place * w_place)
        for x_byte, x_zero, x_place in _bytes(x)
        for w_byte, w_zero, w_place in _bytes(w)
    ]
    (first, _), *others = terms
    return sum((xp.astype(term, dtypes.int64) * place for term, place in others), start=first)


def _bytes(x: Quantized) -> list[tuple[Array, Array, int]]:
    """Each byte of the elements and of the zero point, lowest first, with its place value."""
    zero_point = x.zero_point
    if x.dtype.itemsize == 1:
        return [(x.stored, _simplest(as_array(zero_point), x.dtype), 1)]
    high = dtypes.int8 if x.dtype.kind == "i" else dtypes.uint8
    return [
        (xp.astype(x.stored & 255, dtypes.uint8), as_array((zero_point & 255).astype(np.uint8)), 1),
        (xp.astype(x.stored >> 8, high), as_array((zero_point >> 8).astype(high)), 256),
    ]


def with_bias(total: Array, bias: Array | None) -> Array:
    return total if bias is None else total + xp.astype(xp.reshape(bias, -1), total.dtype)


def conv_sums(x: Array, w: Array, x_zero: Array, w_zero: Array, **geometry: Any) -> Array:
    """`integer_conv`, with zero points of any shape and dtype that may be known late."""
    w_zero = xp.reshape(w_zero, () if dims.same(w_zero.size, 1) else -1)
    return _centred_sums(partial(integer_conv, **geometry), x, w, xp.reshape(x_zero, ()), w_zero, range(1, x.ndim))


def matmul_sums(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
    """The same for `integer_matmul`. A zero point may differ by row of `x`, or by column of `w`."""
    return _centred_sums(matmul, x, w, x_zero, w_zero, [x.ndim - 1])


def _centred_sums(product: Product, x: Array, w: Array, x_zero: Array, w_zero: Array, axes: Sequence[int]) -> Array:
    """`product`, with constant scalar zero points if that can be, as backends do those best.

    Any other zero point of `x` leaves the product, as a multiple of what ones give. `axes` are those that are summed or
    padded.
    """
    x_zero, w_zero = _simplest(x_zero, x.dtype), _simplest(w_zero, w.dtype)
    if not x_zero.ndim and (x_zero.value.is_constant or not w.value.is_constant):
        return product(x, w, x_zero, w_zero)
    ones = xp.ones([n if axis in axes else 1 for axis, n in enumerate(x.shape)], dtype=x.dtype)
    nothing = xp.zeros((), dtype=x.dtype)
    return product(x, w, nothing, w_zero) - xp.astype(x_zero, dtypes.int32) * product(ones, w, nothing, w_zero)


def _simplest(zero_point: Array, dtype: DType) -> Array:
    """In its tensor's dtype if it fits, and a scalar if it is the same everywhere."""
    if not zero_point.value.is_constant:
        return xp.reshape(zero_point, ()) if dims.same(zero_point.size, 1) else zero_point
    data = zero_point.value.data
    data = data if np.ptp(data) else data.flat[0]
    return as_array(data.astype(dtype) if np.array_equal(data.astype(dtype), data) else data)


def hybrid(product: Product, x: Array, w: Quantized, axes: tuple[int, ...], *, asymmetric: bool) -> Array:
    """A product of floats and int8 weights. The floats are quantised by their own range along `axes`."""
    # The oldest files label such weights uint8, and store int8 in them.
    weights, nothing = xp.astype(w.stored, dtypes.int8), xp.zeros((), dtype=dtypes.int8)
    if asymmetric:
        stored, scale, zero_point = _quantize_range(x, axes)
        total = _centred_sums(product, stored, weights, zero_point, nothing, axes)
    else:
        stored, scale = _quantize_magnitude(x, axes)
        total = product(stored, weights, nothing, nothing)
    return xp.astype(total, dtypes.float32) * (scale * w.encoding.scale32)


def rounded_rows(x: Array, *, asymmetric: bool) -> Array:
    """The floats that the rows of `x` stand for, once `hybrid` has quantised them."""
    if asymmetric:
        stored, scale, zero_point = _quantize_range(x, (-1,))
        return (xp.astype(stored, dtypes.float32) - xp.astype(zero_point, dtypes.float32)) * scale
    stored, scale = _quantize_magnitude(x, (-1,))
    return xp.astype(stored, dtypes.float32) * scale


def _quantize_magnitude(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    largest = xp.max(xp.abs(x), axis=axes, keepdims=True)
    largest = xp.where(largest == 0, 127, largest)
    return _to_int8(x * (127 / largest), -127), largest / 127


def _quantize_range(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    low = xp.astype(xp.minimum(xp.min(x, axis=axes, keepdims=True), 0), dtypes.float64)
    high = xp.astype(xp.maximum(xp.max(x, axis=axes, keepdims=True), 0), dtypes.float64)
    wide_scale = xp.where(low == high, 1, (high - low) / 255)
    zero_point, scale = _to_int8(-128 - low / wide_scale, -128), xp.astype(wide_scale, dtypes.float32)
    return _to_int8(round_away(x * (1 / scale)) + xp.astype(zero_point, dtypes.float32), -128), scale, zero_point


def _to_int8(x: Any, low: int) -> Array:
    return xp.astype(round_away(xp.clip(x, low, 127)), dtypes.int8)
