"""Quantised operators: ONNX's own, and ONNX Runtime's.

Those that are a float operator between DequantizeLinear and QuantizeLinear are built so, and lowering fuses them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.compressed import SMALLEST_BLOCK, Packed, fields
from rabbet.frontend.nn.quantized import Blockwise, products
from rabbet.frontend.nn.quantized.affine import dequantize, quantize, requantize, spread
from rabbet.frontend.nn.windows import explicit_padding, to_channels_first, to_channels_last
from rabbet.frontend.onnx.operators import convolution
from rabbet.frontend.onnx.operators.casts import convert
from rabbet.frontend.onnx.operators.convolution import Ints, filters, window_options
from rabbet.frontend.onnx.registry import MICROSOFT, operator
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dtypes, require

Maybe = Array | None

# What bitsandbytes' 4-bit codes stand for, as shares of their block's greatest magnitude: FP4, and NormalFloat.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
_BNB4_CODES = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Array,
    scale: Array,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtype_of(output_dtype) if output_dtype else dtypes.uint8 if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype if dtypes.is_float(scale.dtype) else dtypes.float32
    x, scale = xp.astype(x, working), xp.astype(scale, working)
    if "int" in dtype.name:
        return quantize(x, scale, _or_zero(zero), dtype, axis=axis, block_size=block_size)
    steps = x / spread(scale, x, axis, block_size)
    if zero is not None:
        # Adding a zero would lose the sign of -0.
        offset = spread(xp.astype(zero, working), x, axis, block_size)
        steps = steps + offset if dtype.name.startswith("float4") else xp.where(offset == 0, steps, steps + offset)
    return convert(steps, dtype, bool(saturate) or not dtype.name.startswith("float8"))


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Array, scale: Array, zero: Maybe = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype if dtypes.is_float(scale.dtype) else dtypes.float32
    if "int" in x.dtype.name and block_size > 0 and x.ndim == 2 and x.value.is_constant and x.dtype.itemsize == 1:
        return xp.astype(
            _blocks(x, xp.astype(scale, dtype), zero, axis, block_size).real(dtypes.accumulator(dtype)), dtype
        )
    if "int" in x.dtype.name:
        return dequantize(x, xp.astype(scale, dtype), _or_zero(zero), axis=axis, block_size=block_size)
    wide_scale, offset = (spread(xp.astype(v, dtypes.float32), x, axis, block_size) for v in (scale, _or_zero(zero)))
    return xp.astype((xp.astype(x, dtypes.float32) - offset) * wide_scale, dtype)


def _blocks(x: Array, scale: Array, zero: Maybe, axis: int, block_size: int) -> Blockwise:
    """Integers of up to 8 bits, in blocks along an axis. Those of fewer than 8 have no arithmetic, and are widened."""
    block = tuple(block_size if i == axis_of(x, axis) else 1 for i in range(x.ndim))
    byte = dtypes.uint8 if x.dtype.name.startswith("u") else dtypes.int8
    scale, zero = (v if v is None or v.size > 1 else xp.reshape(v, (1,) * x.ndim) for v in (scale, zero))  # type: ignore[assignment]
    return Blockwise.of(xp.astype(x, byte), scale, None if zero is None else xp.astype(zero, byte), block)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = xp.minimum(xp.min(x), 0), xp.maximum(xp.max(x), 0)
    scale = xp.where(low == high, 1, (high - low) / 255)
    zero = quantize(-low, scale, 0, dtypes.uint8)
    return quantize(x, scale, zero, dtypes.uint8), scale, zero


@operator("MatMulInteger", since=10)
def matmul_integer(a: Array, b: Array, a_zero: Maybe = None, b_zero: Maybe = None) -> Array:
    if b.ndim == 1:
        return matmul_integer(a, b[:, None], a_zero, b_zero)[..., 0]
    return products.matmul_sums(a, b, _for_rows(_or_zero(a_zero), a), _or_zero(b_zero))


@operator("QLinearMatMul", since=10)
@operator("QLinearMatMul", domain=MICROSOFT)
def linear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    if not dtypes.is_integer(a.dtype):
        real = dequantize_linear(a, a_scale, a_zero, axis=-2) @ dequantize_linear(b, b_scale, b_zero, axis=-1)
        return quantize_linear(real, scale, zero, axis=-1)
    return _requantized(matmul_integer(a, b, a_zero, b_zero), _for_rows(a_scale, a), b_scale, scale, zero)


@operator("ConvInteger", since=10)
def conv_integer(x: Array, w: Array, x_zero: Maybe = None, w_zero: Maybe = None, **window: Any) -> Array:
    return to_channels_first(_conv_sums(to_channels_last(x), w, x_zero, w_zero, **window))


@operator("QLinearConv", since=10)
@operator("QLinearConv", domain=MICROSOFT)
def linear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Maybe = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Array:
    sums = _conv_sums(x if channels_last else to_channels_last(x), w, x_zero, w_zero, **window)
    y = _requantized(products.with_bias(sums, bias), x_scale, w_scale, scale, zero)
    return y if channels_last else to_channels_first(y)


def _conv_sums(
    x: Array,
    w: Array,
    x_zero: Maybe,
    w_zero: Maybe,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    options = window_options(x.ndim - 2, auto_pad, pads, strides, dilations)
    steps, gaps = tuple(options["stride"]), tuple(options["dilation"])
    padding = explicit_padding(options["padding"], x.shape[1:-1], w.shape[2:], steps, gaps)
    geometry = {"strides": steps, "padding": padding, "dilation": gaps, "groups": group}
    return products.conv_sums(x, filters(w), _or_zero(x_zero), _or_zero(w_zero), **geometry)


def _requantized(sums: Array, x_scale: Array, w_scale: Array, scale: Array, zero: Array) -> Array:
    first, second, result = (_squeezed(xp.astype(v, dtypes.float32)) for v in (x_scale, w_scale, scale))
    return requantize(sums, first * second / result, _squeezed(xp.astype(zero, dtypes.int32)), dtype=zero.dtype)


def _squeezed(parameter: Array) -> Array:
    return xp.reshape(parameter, ()) if parameter.size == 1 else parameter


def _for_rows(parameter: Array, matrix: Array) -> Array:
    return parameter[:, None] if parameter.ndim == 1 and matrix.ndim > 1 else parameter


def _or_zero(zero: Maybe) -> Array:
    return xp.zeros((), dtype=dtypes.int32) if zero is None else zero


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Maybe = None, b_zero: Maybe = None, bias: Maybe = None
) -> Array:
    sums = xp.astype(matmul_integer(a, b, a_zero, b_zero), dtypes.float32)
    return products.with_bias(xp.astype(sums * (_squeezed(a_scale) * _squeezed(b_scale)), a_scale.dtype), bias)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(a: Array, b: Array, b_scale: Array, b_zero: Maybe = None, bias: Maybe = None) -> Array:
    stored, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(stored, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Maybe = None,
    scale: Maybe = None,
    zero: Maybe = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums = sums if bias is None else sums + bias
    if scale is None or zero is None:
        return xp.astype(sums, dtypes.float32) * (alpha * a_scale * b_scale)
    return _requantized(sums, alpha * a_scale, b_scale, scale, zero)


def _between(function: Callable[..., Array], *operands: Any) -> Array:
    """`function` of each triple of tensor, scale and zero point, stored by the scale and zero point that follow."""
    count = (len(operands) - 1) // 3
    reals = [dequantize_linear(*operands[3 * i : 3 * i + 3]) for i in range(count)]
    scale, zero = (*operands[3 * count :], None)[:2]
    return quantize(function(*reals), scale, _or_zero(zero), operands[0].dtype)


@operator("QLinearAdd", domain=MICROSOFT)
def linear_add(*operands: Maybe) -> Array:
    return _between(xp.add, *operands)


@operator("QLinearMul", domain=MICROSOFT)
def linear_mul(*operands: Maybe) -> Array:
    return _between(xp.multiply, *operands)


@operator("QLinearSigmoid", domain=MICROSOFT)
def linear_sigmoid(*operands: Maybe) -> Array:
    return _between(nn.sigmoid, *operands)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def linear_leaky_relu(*operands: Maybe, alpha: float = 0.01) -> Array:
    return _between(partial(nn.leaky_relu, slope=alpha), *operands)


@operator("QLinearSoftmax", domain=MICROSOFT)
def linear_softmax(*operands: Maybe, axis: int = -1, opset: int) -> Array:
    def softmax(x: Array) -> Array:
        if opset >= 13:
            return nn.softmax(x, axis)
        return xp.reshape(nn.softmax(xp.reshape(x, (*x.shape[:axis], -1))), x.shape)

    return _between(softmax, *operands)


@operator("QLinearWhere", domain=MICROSOFT)
def linear_where(condition: Array, *operands: Maybe) -> Array:
    return _between(partial(xp.where, condition), *operands)


@operator("QLinearConcat", domain=MICROSOFT)
def linear_concat(scale: Array, zero: Array, *operands: Array, axis: int) -> Array:
    return _between(lambda *parts: xp.concat(parts, axis=axis), *operands, scale, zero)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def linear_global_average_pool(*operands: Maybe, channels_last: int = 0) -> Array:
    return _between(_in_layout(convolution.global_average_pool, channels_last), *operands)


@operator("QLinearAveragePool", domain=MICROSOFT)
def linear_average_pool(*operands: Maybe, channels_last: int = 0, count_include_pad: int = 0, **window: Any) -> Array:
    def pool(x: Array) -> Array:
        pixels = to_channels_last(x)
        pooling = convolution.pooling_of(pixels, **window)
        # Unlike AveragePool, this counts the overhang of ceil mode as padding.
        return to_channels_first(replace(pooling, padding=pooling.reach).mean(pixels, bool(count_include_pad)))

    return _between(_in_layout(pool, channels_last), *operands)


@operator("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(x: Array, **window: Any) -> Array:
    return convolution.pooling_of(x, **window).reduce(x, "max")


def _in_layout(pool: Callable[[Array], Array], channels_last: int) -> Callable[[Array], Array]:
    return lambda x: to_channels_last(pool(to_channels_first(x))) if channels_last else pool(x)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Maybe = None,
    groups: Maybe = None,
    bias: Maybe = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """Each of the N columns is packed by itself. An `accuracy_level` of 4 is leave to round `a` to int8."""
    require(block_size > 0 and b.size * 8 >= K * N * bits, f"its weights are not {K} by {N} in blocks of {block_size}")
    require(not weight_prepacked, "its weights are packed for one of ONNX Runtime's kernels; export it without that")
    stored, scales = xp.reshape(b, (N, -1)), xp.reshape(scales, (N, -1))
    if zeros is not None:
        zeros = xp.reshape(zeros, (N, -1))
        zeros = fields(zeros, bits)[:, : scales.shape[1]] if zeros.dtype == dtypes.uint8 else zeros
    middle = xp.asarray(2 ** (bits - 1), dtype=dtypes.uint8)
    if groups is not None or block_size % SMALLEST_BLOCK or stored.shape[1] * 8 != scales.shape[1] * block_size * bits:
        block = np.arange(K) // block_size if groups is None else groups[:K]
        offsets = xp.astype(middle if zeros is None else xp.take(zeros, block, axis=1), a.dtype)
        steps = xp.astype(fields(stored, bits)[:, :K], a.dtype) - offsets
        return nn.linear(a, (steps * xp.take(scales, block, axis=1)).T, bias)
    if bits == 2:
        packed = Packed.of(fields(stored, bits)[:, :K], scales, middle if zeros is None else zeros, 4, block_size)
    else:
        packed = Packed(stored, scales, zeros, bits, block_size, K)
    y = packed.linear(a, rounds=accuracy_level == 4)
    return y if bias is None else y + bias


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Array,
    b: Array,
    magnitudes: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Array:
    """The blocks run through all of the `[N, K]` weights as one row, and the high half of a byte comes first."""
    require(quant_type in (0, 1), f"quant_type is 0 for FP4 or 1 for NF4, not {quant_type}")
    fits = min(K, N, block_size) > 0 and (b.size, magnitudes.size) == (-(-K * N // 2), -(-K * N // block_size))
    require(fits, f"its weights are not {K} by {N} in blocks of {block_size}")
    codes = xp.reshape(fields(xp.reshape(b, (-1, 1)), 4)[:, ::-1], -1)[: K * N]
    shares = xp.take(_BNB4_CODES[quant_type], codes)
    blocks = xp.reshape(nn.pad(shares, [(0, -K * N % min(block_size, K * N))]), (magnitudes.size, -1))
    real = xp.reshape(blocks * xp.reshape(magnitudes, (-1, 1)), -1)[: K * N]
    weights = xp.astype(xp.reshape(real, (N, K)), a.dtype)
    return a @ (weights.T if transB else weights)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Array,
    indices: Array,
    scales: Array,
    zeros: Maybe = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """A table of uint8 is packed along its last axis, and centred by default."""
    gathered, blocked = (axis_of(table, axis) for axis in (gather_axis, quantize_axis))
    is_packed = table.dtype == dtypes.uint8
    if is_packed:
        zeros = xp.asarray(2 ** (bits - 1)) if zeros is None else fields(zeros, bits)[..., : scales.shape[-1]]
    elif not table.value.is_weight or gathered == blocked:
        return xp.take(
            dequantize_linear(table, scales, zeros, axis=blocked, block_size=block_size), indices, axis=gathered
        )
    else:
        table, zeros = xp.astype(table, dtypes.int8), None if zeros is None else xp.astype(zeros, dtypes.int8)
    require(gathered != blocked and gathered < table.ndim - is_packed, "it gathers along an axis that is packed")
    # Only the rows that are asked for are unpacked.
    table, scales = (xp.take(x, indices, axis=gathered) for x in (table, scales))
    zeros = xp.take(zeros, indices, axis=gathered) if zeros is not None and zeros.ndim else zeros
    axis = blocked + (indices.ndim - 1) * (blocked > gathered)
    return dequantize(
        fields(table, bits) if is_packed else table, scales, _or_zero(zeros), axis=axis, block_size=block_size
    )
