"""Activations, and other functions of one quantised tensor."""

import math
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import fixed_point, tables
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.frontend.nn.quantized.fixed_point import Multiplier
from rabbet.frontend.nn.quantized.tables import RealFunction
from rabbet.graph import NDArray, dtypes


def _rounded_once(function: RealFunction) -> RealFunction:
    """A float32 function whose last bit does not depend on the processor, as that of NumPy's own may."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


_exp, _expm1, _log, _tanh = map(_rounded_once, (np.exp, np.expm1, np.log, np.tanh))
_erfc = _rounded_once(np.vectorize(math.erfc))


def relu(x: Quantized, result: Encoding) -> Array:
    """`x`, held within the limits of `result`."""
    if x.encoding.matches(result):
        return result.clamp(x.stored)
    return result.rescale(x.steps(), x.scale / result.scale)


def leaky_relu(x: Quantized, slope: float, result: Encoding) -> Array:
    steps = x.steps()
    leaked = Multiplier.of(x.scale * abs(slope) / result.scale).times(steps)
    passed = Multiplier.of(x.scale / result.scale).times(steps)
    return result.store(xp.where(steps >= 0, passed, -leaked if slope < 0 else leaked))


def prelu(x: Quantized, slope: Quantized, result: Encoding) -> Array:
    steps = x.steps()
    leaked = Multiplier.of(x.scale * slope.scale / result.scale).times(steps * slope.steps())
    return result.store(xp.where(steps >= 0, Multiplier.of(x.scale / result.scale).times(steps), leaked))


def absolute(x: Quantized, result: Encoding) -> Array:
    return result.rescale(xp.abs(x.steps()), x.scale / result.scale)


def logistic(x: Quantized, result: Encoding) -> Array:
    if x.dtype == dtypes.int16:
        return tables.logistic16(x.stored, *_s_curve_steps(x, exact_shifts=(0,)))
    return tables.apply(lambda real: 1 / (1 + _exp(-real)), x, result)


def tanh(x: Quantized, result: Encoding) -> Array:
    if x.dtype == dtypes.int16:
        return tables.tanh16(x.stored, *_s_curve_steps(x, exact_shifts=(0, 1)))
    return tables.apply(_tanh, x, result)


def _s_curve_steps(x: Quantized, exact_shifts: tuple[int, ...]) -> tuple[int, int]:
    """The multiplier and the right shift that give steps of 1 / (3 * 4096)."""
    octaves = math.log2(x.scale) + 12
    if abs(octaves - round(octaves)) < 1e-3 and round(octaves) in exact_shifts:
        return 3 << round(octaves), 0
    # With this multiplier, a single step is already at the end of the curve.
    multiplier, shift = min(float(x.scale) * 3 * 4096, 2**20), 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    return int(multiplier), shift


def elu(x: Quantized, result: Encoding) -> Array:
    return tables.apply(lambda real: np.where(real < 0, _expm1(real), real), x, result)


def gelu(x: Quantized, result: Encoding, *, approximate: bool) -> Array:
    def function(real: NDArray) -> Any:
        if approximate:
            return 0.5 * real * (1 + _tanh(math.sqrt(2 / math.pi) * (real + 0.044715 * real * real * real)))
        return 0.5 * real * _erfc(real * -math.sqrt(0.5))

    return tables.apply(function, x, result)


def exp(x: Quantized, result: Encoding) -> Array:
    return tables.apply(_exp, x, result)


def log(x: Quantized, result: Encoding) -> Array:
    least = np.float32(result.low - result.zero_point) * result.scale32
    return tables.apply(lambda real: np.where(real > 0, _log(real), least), x, result)


def sqrt(x: Quantized, result: Encoding) -> Array:
    """The root, rounded down. That of a negative number is 0."""
    return tables.tabulated(lambda x: result.round(xp.trunc(xp.sqrt(xp.maximum(x.real(), 0)) / result.scale32)), x)


def rsqrt(x: Quantized, result: Encoding) -> Array:
    """`1 / sqrt(x)`, which is greatest where `x` is not positive."""

    def function(x: Quantized) -> Array:
        root = fixed_point.inverse_root(x.steps()).shifted(20).times(xp.ones((), dtype=dtypes.int32))
        stored = result.store(Multiplier.of(1 / (np.sqrt(x.scale) * result.scale)).shifted(-20).times(root))
        return xp.where(x.steps() > 0, stored, result.high)

    if x.dtype == dtypes.int16:
        return tables.apply(lambda real: np.where(real > 0, 1 / np.sqrt(real), result.high * result.scale32), x, result)
    return tables.tabulated(function, x)


def hard_swish(x: Quantized, result: Encoding) -> Array:
    """`x * relu6(x + 3) / 6`, in 16-bit fractions."""

    def narrowed(factor: NDArray) -> tuple[int, int]:
        mantissa, shift = map(int, Multiplier.of(factor))
        return min((mantissa + 2**15) >> 16, 2**15 - 1), shift

    def function(x: Quantized) -> Array:
        fine, scale = x.steps() << 7, x.scale / 128
        (mantissa, shift), (gate_mantissa, gate_shift) = narrowed(scale / result.scale), narrowed(scale / (3 / 32768))
        gate = fixed_point.multiply(
            fixed_point.shift_left(fine, min(max(gate_shift - 1, 0), 16), 16), gate_mantissa, 16
        )
        gate = fixed_point.shift_left(gate, 1, 16) if gate_shift > 0 else fixed_point.shift_right(gate, -gate_shift)
        gated = ((gate + 2**15) >> 1) * fixed_point.multiply(fine, mantissa, 16)
        steps = fixed_point.divide_towards_zero(gated, 2**15)
        return result.store(fixed_point.shift_right(steps, -shift))

    def in_floats(x: Quantized) -> Array:
        return result.quantize(x.real() * xp.clip(x.real() + 3, 0, 6) / 6)

    # Those fractions have steps of 1/128 of the input's, and cannot be scaled up to a finer result.
    fits = x.dtype.itemsize == 1 and Multiplier.of(x.scale / 128 / result.scale).shift <= 0
    return tables.tabulated(function if fits else in_floats, x)
