"""Convolutions and matrix products: exact integer sums, and an elementwise epilogue that scales them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from rabbet.frontend.nn.quantized.encoding import Quantized, round_away
from rabbet.frontend.nn.transposed import conv_transpose
from rabbet.graph import dtypes

Product: TypeAlias = Callable[[Array, Array, Array, Array], Array]
"""The int32 sums of `x - x_zero` and `w - w_zero`, such as `integer_matmul`. The weights' last axis is the result's."""


def matmul(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
    """`integer_matmul` of matrices whose stacks may differ in rank."""
    rank = max(x.ndim, w.ndim)
    x, w = (xp.reshape(m, (1,) * (rank - m.ndim) + m.shape) for m in (x, w))
    return integer_matmul(x, w, x_zero, w_zero)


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
        return [(x.stored, as_array(zero_point.astype(x.dtype)), 1)]
    high = dtypes.int8 if x.dtype.kind == "i" else dtypes.uint8
    return [
        (xp.astype(x.stored & 255, dtypes.uint8), as_array((zero_point & 255).astype(np.uint8)), 1),
        (xp.astype(x.stored >> 8, high), as_array((zero_point >> 8).astype(high)), 256),
    ]


def with_bias(total: Array, bias: Array | None) -> Array:
    return total if bias is None else total + xp.astype(xp.reshape(bias, -1), total.dtype)


def sums_with_run_time_zero(product: Product, x: Array, w: Array, x_zero: Array, w_zero: Array, ones: Array) -> Array:
    """`product`, with a zero point that is known late taken out as a term of the epilogue.

    That leaves a product with constant zero points, which backends do best. `ones` is the least part of an `x` full of
    ones whose product broadcasts to that of the whole.
    """
    nothing = xp.zeros((), dtype=x.dtype)
    return product(x, w, nothing, w_zero) - xp.astype(x_zero, dtypes.int32) * product(ones, w, nothing, w_zero)


def hybrid(product: Product, x: Array, w: Quantized, axes: tuple[int, ...], *, asymmetric: bool) -> Array:
    """A product of floats and int8 weights. The floats are quantised by their own range along `axes`."""
    # The oldest files label such weights uint8, and store int8 in them.
    weights, nothing = xp.astype(w.stored, dtypes.int8), xp.zeros((), dtype=dtypes.int8)
    if asymmetric:
        stored, scale, zero_point = _quantize_range(x, axes)
        ones = xp.ones([n if axis in axes else 1 for axis, n in enumerate(x.shape)], dtype=dtypes.int8)
        total = sums_with_run_time_zero(product, stored, weights, zero_point, nothing, ones)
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
    return _to_int8(x * (1 / scale) + xp.astype(zero_point, dtypes.float32), -128), scale, zero_point


def _to_int8(x: Any, low: int) -> Array:
    return xp.astype(round_away(xp.clip(x, low, 127)), dtypes.int8)
