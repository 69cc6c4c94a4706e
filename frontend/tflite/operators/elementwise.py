"""Arithmetic, logic, activations and conversions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Blockwise, Quantized, activations, arithmetic, fixed_point, normalization
from rabbet.frontend.nn.quantized.encoding import round_away
from rabbet.frontend.tflite.operators.options import activated, activated_encoding
from rabbet.frontend.tflite.table import Call, blockwise, operator, prescribe, quantized
from rabbet.graph import dtypes, primitives, require
from rabbet.graph.conditions import assume_equal

_COMPARISONS = {
    "EQUAL": xp.equal, "NOT_EQUAL": xp.not_equal, "LESS": xp.less, "LESS_EQUAL": xp.less_equal,
    "GREATER": xp.greater, "GREATER_EQUAL": xp.greater_equal,
}  # fmt: skip

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ABS": xp.abs, "NEG": xp.negative, "SIGN": xp.sign, "SQUARE": xp.square, "SQRT": xp.sqrt,
    "RSQRT": lambda x: 1 / xp.sqrt(x), "EXP": xp.exp, "LOG": xp.log, "SIN": xp.sin, "COS": xp.cos, "ATAN2": xp.atan2,
    "CEIL": xp.ceil, "FLOOR": xp.floor, "ROUND": xp.round, "REAL": xp.real, "IMAG": xp.imag, "COMPLEX_ABS": xp.abs,
    "ADD": xp.add, "SUB": xp.subtract, "MUL": xp.multiply, "POW": xp.pow, "FLOOR_MOD": xp.remainder,
    "ADD_N": lambda *terms: reduce(xp.add, terms), "SQUARED_DIFFERENCE": lambda x, y: xp.square(x - y),
    "DIV": lambda x, y: fixed_point.divide_towards_zero(x, y) if dtypes.is_integer(x.dtype) else x / y,
    "FLOOR_DIV": lambda x, y: x // y if dtypes.is_integer(x.dtype) else xp.floor(x / y),
    "LOGICAL_AND": xp.logical_and, "LOGICAL_OR": xp.logical_or, "LOGICAL_NOT": xp.logical_not,
    "BITWISE_XOR": xp.bitwise_xor, "RIGHT_SHIFT": lambda x, y: x >> xp.clip(y, 0, 8 * x.dtype.itemsize - 1),
    "RELU": nn.relu, "RELU6": nn.relu6, "RELU_N1_TO_1": lambda x: xp.clip(x, -1, 1),
    "RELU_0_TO_1": lambda x: xp.clip(x, 0, 1), "PRELU": nn.prelu, "LOGISTIC": nn.sigmoid, "TANH": xp.tanh,
    "ELU": nn.elu, "HARD_SWISH": nn.hard_swish, "LOG_SOFTMAX": nn.log_softmax,
    **_COMPARISONS,
}  # fmt: skip

_QUANTIZED_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ABS": activations.absolute, "SQRT": activations.sqrt, "RSQRT": activations.rsqrt, "EXP": activations.exp,
    "LOG": activations.log, "MUL": arithmetic.multiply, "DIV": arithmetic.divide,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference, "PRELU": activations.prelu, "LOGISTIC": activations.logistic,
    "TANH": activations.tanh, "ELU": activations.elu, "HARD_SWISH": activations.hard_swish,
    "LOG_SOFTMAX": normalization.log_softmax,
}  # fmt: skip

_RELU_LIMITS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


@operator(*_FUNCTIONS)
def function(call: Call, *operands: Array) -> Array:
    call.plausible(xp.broadcast_shapes(*(x.shape for x in operands)))
    return activated(call, _FUNCTIONS[call.op](*operands))


@quantized(*_QUANTIZED_FUNCTIONS)
def quantized_function(call: Call, *operands: Quantized) -> Array:
    return _QUANTIZED_FUNCTIONS[call.op](*operands, activated_encoding(call))


@quantized(*_COMPARISONS)
def quantized_comparison(call: Call, x: Quantized, y: Quantized) -> Array:
    return _COMPARISONS[call.op](*arithmetic.comparable(x, y))


@quantized(*_RELU_LIMITS)
def quantized_relu(call: Call, x: Quantized) -> Array:
    return activations.relu(x, call.encoding.within(*_RELU_LIMITS[call.op]))


@quantized("ADD", "SUB")
def quantized_add(call: Call, x: Quantized, y: Quantized) -> Array:
    result = activated_encoding(call)
    octaves = np.log2([x.scale, y.scale, result.scale])
    are_shifts = np.abs(octaves - octaves.round()).max() < 1e-3 and result.scale >= max(x.scale, y.scale)
    by_shifts = x.dtype == dtypes.int16 and call.options.pot_scale_int16 and are_shifts
    return (arithmetic.add_by_shifts if by_shifts else arithmetic.add)(x, y, result, _FUNCTIONS[call.op])


@operator("MAXIMUM", "MINIMUM", moves=True)
def extreme(call: Call, x: Array, y: Array) -> Array:
    return xp.maximum(x, y) if call.op == "MAXIMUM" else xp.minimum(x, y)


@operator("SELECT", "SELECT_V2", moves=True)
def select(call: Call, condition: Array, x: Array, y: Array) -> Array:
    picks_rows = call.op == "SELECT" and condition.ndim == 1
    return xp.where(xp.reshape(condition, (-1,) + (1,) * (x.ndim - 1)) if picks_rows else condition, x, y)


@operator("LEAKY_RELU")
def leaky_relu(call: Call, x: Array) -> Array:
    return nn.leaky_relu(x, call.options.alpha)


@quantized("LEAKY_RELU")
def quantized_leaky_relu(call: Call, x: Quantized) -> Array:
    return activations.leaky_relu(x, call.options.alpha, call.encoding)


@operator("GELU")
def gelu(call: Call, x: Array) -> Array:
    return nn.gelu(x, approximate=bool(call.options.approximate))


@quantized("GELU")
def quantized_gelu(call: Call, x: Quantized) -> Array:
    return activations.gelu(x, call.encoding, approximate=bool(call.options.approximate))


@operator("SOFTMAX")
def softmax(call: Call, x: Array) -> Array:
    return nn.softmax(x if call.options.beta == 1 else x * call.options.beta)


@quantized("SOFTMAX")
def quantized_softmax(call: Call, x: Quantized) -> Array:
    return normalization.softmax(x, call.options.beta, call.encoding)


prescribe("LOGISTIC", int16=(2**-15, 0))
prescribe("TANH", int16=(2**-15, 0))
prescribe("SOFTMAX", int8=(2**-8, -128), int16=(2**-15, 0))
prescribe("LOG_SOFTMAX", int8=(2**-4, 127), uint8=(2**-4, 255))


@operator("BUCKETIZE")
def bucketize(call: Call, x: Array) -> Array:
    boundaries = np.array(call.options.boundaries, np.float32)
    return xp.sum(xp.logical_not(x[..., None] < boundaries), axis=-1, dtype=dtypes.int32)


@operator("CAST", "DENSIFY", moves=True)
def cast(call: Call, x: Array) -> Array:
    drops_imaginary = x.dtype.kind == "c" and call.dtype.kind != "c"
    return xp.astype(xp.real(x) if drops_imaginary else x, call.dtype)


@operator("BITCAST", moves=True)
def bitcast(call: Call, x: Array) -> Array:
    """A wide element is a last axis of narrow ones, lowest first."""
    source, target = (np.dtype(f"uint{8 * dtype.itemsize}") for dtype in (x.dtype, call.dtype))
    bits: Any = Array(primitives.bitcast(x.value, dtype=source))
    narrow, wide = sorted((source, target), key=lambda dtype: dtype.itemsize)
    places = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    if source.itemsize > target.itemsize:
        bits = xp.astype(bits[..., None] >> places, target)
    elif source.itemsize < target.itemsize:
        require(assume_equal(x.shape[-1:], places.shape), f"the last axis of {x.value.type} is not one {call.dtype}")
        bits = xp.sum(xp.astype(bits, target) << places, axis=-1, dtype=target)
    return Array(primitives.bitcast(bits.value, dtype=call.dtype))


@blockwise("DEQUANTIZE")
@quantized("DEQUANTIZE")
@operator("DEQUANTIZE", moves=True)
def dequantize(call: Call, x: Quantized | Blockwise | Array) -> Array:
    # ai-edge-quantizer writes this if it is given a model whose weights are float16 or quantised already.
    require(dtypes.is_float(call.dtype), f"its result is declared {call.dtype}; quantise a model of float32 weights")
    return xp.astype(x if isinstance(x, Array) else x.real(), call.dtype)


@operator("QUANTIZE")
def quantize(call: Call, x: Array) -> Array:
    encoding = call.input(0).encoding
    return call.encoding.quantize(x) if encoding is None else requantize(call, Quantized(x, encoding))


@quantized("QUANTIZE")
def requantize(call: Call, x: Quantized) -> Array:
    return x.requantize(call.encoding)


@operator("FAKE_QUANT")
def fake_quant(call: Call, x: Array) -> Array:
    """The range is moved a little, so that 0 is one of its levels."""
    require(2 <= call.options.num_bits <= 16 and call.options.min < call.options.max, "its range has no levels")
    first, last = int(call.options.narrow_range), 2**call.options.num_bits - 1
    low, high = np.float32(call.options.min), np.float32(call.options.max)
    scale = (high - low) / np.float32(last - first)
    zero_point = round_away(np.clip(first - low / scale, first, last))
    least, greatest = (first - zero_point) * scale, (last - zero_point) * scale
    return round_away((xp.clip(x, least, greatest) - least) * (1 / scale)) * scale + least
