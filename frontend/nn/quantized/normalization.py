"""Softmax, log-softmax and L2 normalisation along the last axis. Their results have fixed scales."""

from functools import cache

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import fixed_point, tables
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.frontend.nn.quantized.fixed_point import INT32_MIN, Multiplier
from rabbet.graph import Value, dtypes, weight

# The integer bits of an exponent, and of a sum of powers.
_EXPONENT_BITS, _SUM_BITS = 5, 12


def softmax(x: Quantized, beta: float, result: Encoding) -> Array:
    if x.dtype == dtypes.int16:
        return _softmax16(x, beta)
    powers = tables.look_up(_powers(_exponent_step(x, beta)), _below_top(x))
    inverse, shift = fixed_point.reciprocal(_sum_of(powers), _SUM_BITS)
    shares = fixed_point.shift_right(fixed_point.multiply(inverse, powers), shift + 31 - 8 * result.dtype.itemsize)
    return result.clamp(shares + result.low)


def log_softmax(x: Quantized, result: Encoding) -> Array:
    # Finer steps than this make no difference to the result, and would have no inverse.
    step = _exponent_step(x, max(1, 2.0 ** (_EXPONENT_BITS - 31) / float(x.scale)))
    below = _below_top(x)
    log_sum = fixed_point.log(_sum_of(tables.look_up(_powers(step), below)), _SUM_BITS, _EXPONENT_BITS)
    # Further below the top than this, the result would leave its fixed-point range.
    inverse = Multiplier.of(2.0 ** (31 - step.shift) / step.mantissa)
    lowest = xp.maximum(inverse.times(log_sum + INT32_MIN), -_reach(step) - 1)
    steps = -xp.astype(below, dtypes.int32)
    logs = fixed_point.shift_right(step.times(steps, roundings=1) - log_sum, 31 - _EXPONENT_BITS - 4)
    return result.clamp(xp.where(steps > lowest, logs + result.high, result.low))


def l2_normalize(x: Quantized, result: Encoding) -> Array:
    steps = x.steps()
    inverse = fixed_point.inverse_root(xp.sum(steps * steps, axis=-1, dtype=dtypes.int32, keepdims=True))
    if x.dtype == dtypes.uint8:
        return result.clamp(inverse.times(steps << 7) + 128)
    return result.clamp(inverse.shifted(7).times(steps))


def _below_top(x: Quantized) -> Array:
    """How many steps each element is below the greatest in its row, as unsigned numbers of the same width."""
    top = xp.astype(xp.max(x.stored, axis=-1, keepdims=True), dtypes.int32)
    return xp.astype(top - xp.astype(x.stored, dtypes.int32), np.dtype(f"uint{8 * x.dtype.itemsize}"))


def _exponent_step(x: Quantized, beta: float) -> Multiplier:
    """The multiplier that turns steps of `x` into exponents."""
    return Multiplier.of(min(beta * float(x.scale) * 2 ** (31 - _EXPONENT_BITS), 2**30 - 1))


def _reach(step: Multiplier) -> int:
    """How many steps below the top still have an exponent that fits."""
    return int((2**_EXPONENT_BITS - 1) * 2.0 ** (31 - _EXPONENT_BITS - step.shift))


def _powers(step: Multiplier) -> Array:
    """The power, in Q0, of an element that is 0 to 255 steps below the top."""
    below = xp.arange(256, dtype=dtypes.int32)
    exponents = step.times(-below, roundings=1)
    return xp.where(below <= min(_reach(step), 255), fixed_point.exp_of_negative(exponents, _EXPONENT_BITS), 0)


def _sum_of(powers: Array) -> Array:
    terms = (xp.astype(powers, dtypes.int64) + (1 << (_SUM_BITS - 1))) >> _SUM_BITS
    return fixed_point.saturate(xp.sum(terms, axis=-1, keepdims=True), 32)


def _softmax16(x: Quantized, beta: float) -> Array:
    exp, inverse = map(Array, _tables16())
    exponents = Multiplier.of(x.scale * beta / (10 / 65535)).times(-xp.astype(_below_top(x), xp.int32))
    powers = xp.astype(tables.look_up(exp, _int16(exponents + 32767)), dtypes.int32)
    total = xp.sum(powers, axis=-1, dtype=dtypes.int32, keepdims=True)
    zeros = fixed_point.leading_zeros(total)
    normal = (((total << (zeros - 1)) >> 13) + 1) >> 1
    share = xp.astype(tables.look_up(inverse, _int16(normal - 3 * 2**15)), dtypes.int32)
    return _int16(xp.maximum(fixed_point.shift_right(powers * share, 31 - zeros), 0))


@cache
def _tables16() -> tuple[Value, Value]:
    """`exp(x)` from -10 to 0, and `1 / (1 + x)` from 0 to 1."""
    steps, image = np.arange(2) * 65535.0, np.array([-32768, 32767]) * (2 / 65535)
    exp, _ = tables.segments(np.exp, (steps - 65535) * (10 / 65535), image)
    inverse, _ = tables.segments(lambda x: 1 / (1 + x), steps * (1 / 65535), image)
    return weight(exp), weight(inverse)


def _int16(x: Array) -> Array:
    return xp.astype(fixed_point.saturate(x, 16), dtypes.int16)
