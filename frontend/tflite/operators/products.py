"""Convolutions and matrix products, with float, integer or hybrid operands."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Blockwise, Quantized, products
from rabbet.frontend.nn.windows import explicit_padding
from rabbet.frontend.tflite.operators.options import activated, activated_encoding, padding, per_axis
from rabbet.frontend.tflite.table import Call, blockwise, in_floats, operator, quantized
from rabbet.graph import ModelError, Shape, UnsupportedError, dims, dtypes, require

_INT32 = 2  # The schema's number for it.

# How each operator's weights become `[*window, in, out]`.
_WEIGHT_AXES = {"CONV_2D": (1, 2, 3, 0), "DEPTHWISE_CONV_2D": (1, 2, 0, 3), "CONV_3D": (0, 1, 2, 3, 4)}


@operator(*_WEIGHT_AXES)
def conv(call: Call, x: Array, w: Array, bias: Array | None = None) -> Array:
    w = xp.permute_dims(w, _WEIGHT_AXES[call.op])
    geometry = _geometry(call, x.shape, w.shape)
    return activated(call, nn.conv(x, w, bias, stride=geometry.pop("strides"), **geometry))


@quantized("CONV_2D", "DEPTHWISE_CONV_2D")
def quantized_conv(call: Call, x: Quantized | Array, w: Quantized, bias: Any = None) -> Any:
    if needs_floats(x, w, bias):
        return in_floats(conv, call, x, w, bias)
    w = permuted(w, _WEIGHT_AXES[call.op])
    geometry = _geometry(call, x.shape, w.shape)
    product = partial(nn.integer_conv, **geometry)
    if isinstance(x, Quantized):
        return scaled_sums(call, product, x, w, bias)
    asymmetric = call.op == "DEPTHWISE_CONV_2D" or geometry["groups"] > 1 or bool(np.ptp(w.scale))
    return activated(call, products.with_bias(products.hybrid(product, x, w, (1, 2, 3), asymmetric=asymmetric), bias))


def needs_floats(x: Quantized | Array, w: Quantized | Array, bias: Quantized | Array | None = None) -> bool:
    """Whether a product has no integer form: its weights do not suit its input, or its bias has a scale of its own."""
    return isinstance(w, Array) or (isinstance(x, Array) and w.dtype.itemsize > 1) or isinstance(bias, Quantized)


def scaled_sums(call: Call, product: products.Product, x: Quantized, w: Quantized, bias: Array | None) -> Array:
    """A convolution's integer result."""
    total, result = products.with_bias(products.sums(product, x, w), bias), activated_encoding(call)
    # The sums are as wide as the bias, which decides how they are rounded.
    if call.options.quantized_bias_type == _INT32 or (bias is not None and bias.dtype == dtypes.int32):
        total = xp.astype(total, dtypes.int32)
    return result.rescale(total, x.scale * w.scale / result.scale)


def permuted(w: Quantized, axes: tuple[int, ...]) -> Quantized:
    """Weights with their axes in this order, whose scales then have to lie along the last."""
    encoding = w.encoding
    if encoding.scale.ndim and encoding.scale.ndim != len(axes) - axes[-1]:
        raise UnsupportedError("its weights have a scale for each index of an axis that is not the output channels")
    zero_point = encoding.zero_point.ravel() if encoding.zero_point.ndim else encoding.zero_point
    return Quantized(xp.permute_dims(w.stored, axes), replace(encoding, scale=w.scale.squeeze(), zero_point=zero_point))


def _geometry(call: Call, x: Shape, w: Shape) -> dict[str, Any]:
    """The attributes of the `conv` primitive."""
    require(len(x) == len(w), f"weights of rank {len(w)} do not fit an input of shape {x}")
    strides, dilation = (per_axis(call, option, len(x) - 2) for option in ("stride_{}", "dilation_{}_factor"))
    amounts = explicit_padding(padding(call), x[1:-1], w[:-2], strides, dilation)
    call.plausible([x[0], *(n + sum(pair) for n, pair in zip(x[1:-1], amounts, strict=True)), x[-1]])
    return {"strides": strides, "padding": amounts, "dilation": dilation, "groups": int(x[-1] // max(w[-2], 1))}


@operator("FULLY_CONNECTED")
def fully_connected(call: Call, x: Array, w: Array, bias: Array | None = None) -> Array:
    return activated(call, products.with_bias(_rows(call, x, w.shape) @ w.mT, bias))


@quantized("FULLY_CONNECTED")
def quantized_fully_connected(call: Call, x: Quantized | Array, w: Quantized, bias: Any = None) -> Any:
    if needs_floats(x, w, bias):
        return in_floats(fully_connected, call, x, w, bias)
    shape, w = w.shape, permuted(w, (1, 0))
    if isinstance(x, Array):
        return activated(call, products.with_bias(hybrid_matmul(call, _rows(call, x, shape), w), bias))
    total = products.with_bias(products.sums(products.matmul, x.holding(_rows(call, x.stored, shape)), w), bias)
    result = activated_encoding(call)
    if w.dtype == dtypes.int16:
        return result.rescale(total, x.scale * w.scale / result.scale)
    # With narrower weights, and unlike a convolution, this layer is scaled in floating point.
    return result.round(xp.astype(total, dtypes.float64) * (x.scale * w.scale / result.scale))


@blockwise("FULLY_CONNECTED")
def blockwise_fully_connected(call: Call, x: Quantized | Array, w: Blockwise, bias: Array | None = None) -> Array:
    """Floats are rounded to 8 bits by row, as for any hybrid layer. Integers are summed in float64."""
    if isinstance(x, Quantized):
        total = _rows(call, xp.astype(x.steps(), dtypes.float64), w.shape) @ w.real(dtypes.float64).mT * x.scale
        if bias is not None:
            if (encoding := call.input(2).encoding) is None:
                raise ModelError("its bias has no scale")
            total = total + Quantized(bias, encoding).real(dtypes.float64)
        return activated_encoding(call).quantize_exactly(total)
    blocks = call.input(1).blocks
    # LiteRT's kernel for the older form always gives the rows a zero point.
    asymmetric = call.options.asymmetric_quantize_inputs or (blocks is not None and blocks.is_by_size)
    rows = products.rounded_rows(_rows(call, xp.astype(x, dtypes.float32), w.shape), asymmetric=asymmetric)
    return xp.astype(activated(call, products.with_bias(rows @ w.real().mT, bias)), x.dtype)


def _rows(call: Call, x: Array, weights: Shape) -> Array:
    if call.options.weights_format:
        raise UnsupportedError("its weights are shuffled for one processor; convert the model without that option")
    _, depth = weights
    return x if call.options.keep_num_dims else xp.reshape(x, (dims.divide(x.size, depth), depth))


def hybrid_matmul(call: Call, x: Array, w: Quantized) -> Array:
    return products.hybrid(products.matmul, x, w, (x.ndim - 1,), asymmetric=call.options.asymmetric_quantize_inputs)


@operator("BATCH_MATMUL")
def batch_matmul(call: Call, x: Array, y: Array) -> Array:
    if call.output().encoding is None:
        x, y = (xp.astype(matrix, call.dtype) for matrix in (x, y))
    return (x.mT if call.options.adj_x else x) @ (y.mT if call.options.adj_y else y)


@quantized("BATCH_MATMUL")
def quantized_batch_matmul(call: Call, x: Quantized | Array, y: Quantized) -> Any:
    if needs_floats(x, y):
        return in_floats(batch_matmul, call, x, y)
    *stack, row, column = range(len(y.shape))
    y = permuted(y, (*stack, column, row) if call.options.adj_y else (*stack, row, column))
    if isinstance(x, Array):
        return hybrid_matmul(call, x.mT if call.options.adj_x else x, y)
    total = products.sums(products.matmul, x.holding(x.stored.mT) if call.options.adj_x else x, y)
    if call.dtype == dtypes.int32:
        return xp.astype(total, dtypes.int32)
    return call.encoding.rescale(total, x.scale * y.scale / call.encoding.scale)


@blockwise("BATCH_MATMUL")
def blockwise_batch_matmul(call: Call, x: Quantized | Blockwise | Array, y: Blockwise) -> Array:
    if not isinstance(x, Quantized) or not isinstance(y, Blockwise):
        raise UnsupportedError("weights in blocks have to be its second operand, with quantised integers as the first")
    left, right = xp.astype(x.steps(), dtypes.float64), y.real(dtypes.float64)
    total = (left.mT if call.options.adj_x else left) @ (right.mT if call.options.adj_y else right)
    return call.encoding.quantize_exactly(total * x.scale)
