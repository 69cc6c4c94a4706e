"""Arithmetic on int32 numbers with a binary point. Qn has n integer bits and 31 - n fractional ones.

The roundings and the constants are those that LiteRT's kernels use, since results must agree to the bit.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.layers import layer
from rabbet.graph import Kind, NDArray, attributes, dtypes, primitives, require

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

# Products saturate here, which leaves room to add a 16-bit number such as a zero point.
_LIMIT = INT32_MAX - 2**17


class Multiplier(NamedTuple):
    """The real numbers `mantissa * 2 ** (shift - 31)`, both int32. They are NumPy's, unless they are known late."""

    mantissa: Any
    shift: Any

    @classmethod
    def of(cls, real: Any) -> "Multiplier":
        """The nearest multipliers, however large. As in LiteRT, those below `2 ** -32` are 0."""
        require(np.all(real >= 0), "it scales by a number that is negative or not a number")
        fraction, shift = np.frexp(np.minimum(np.asarray(real, np.float64), 2.0**127))
        mantissa = np.floor(fraction * 2**31 + 0.5)
        carried, vanishes = mantissa == 2**31, shift < -31
        mantissa, shift = np.where(carried, 2**30, mantissa), shift + carried
        return cls(np.where(vanishes, 0, mantissa).astype(np.int32), np.where(vanishes, 0, shift).astype(np.int32))

    def shifted(self, bits: int) -> "Multiplier":
        """These numbers times `2 ** bits`."""
        return Multiplier(self.mantissa, self.shift + bits)

    def times(self, x: Array, roundings: Literal[1, 2] = 2, limit: int = _LIMIT) -> Array:
        """`x` scaled, as int32. What would overflow is `limit` or its negative, unless the multiplier is known late."""
        if isinstance(self.shift, Array):
            return fixed_point_multiply(x, self.mantissa, self.shift, roundings=roundings)
        mantissa, shift = np.where(self.shift < -31, 0, self.mantissa), np.clip(self.shift, -31, 30)
        if x.dtype == dtypes.int64:
            return _scale_wide(x, mantissa, shift, limit)
        if np.ndim(mantissa) and not mantissa.all():
            # Backends are fastest if every mantissa is normalised, so the numbers that vanish are zeroed instead.
            x = x & np.where(mantissa, -1, 0).astype(np.int32)
            mantissa, shift = np.where(mantissa, mantissa, 2**30), np.where(mantissa, shift, -1)
        if np.all(shift <= 0):
            return fixed_point_multiply(x, mantissa, shift, roundings=roundings)
        # The shift stops at 30. One of 31 is made up for here, and beyond that only 0 stays in range.
        product = fixed_point_multiply(x << np.int32(self.shift > 30), mantissa, shift, roundings=roundings)
        most = np.minimum(limit / np.maximum(np.ldexp(mantissa / 2**31, self.shift), 0.5), INT32_MAX).astype(np.int32)
        return xp.where(x > most, limit, xp.where(x < -most, -limit, product))


def _scale_wide(x: Array, mantissa: NDArray, shift: NDArray, limit: int) -> Array:
    """An int64 sum of up to 48 bits is scaled by the mantissa's top 16 bits, so that the product fits."""
    factor = np.minimum((mantissa.astype(np.int64) + 2**15) >> 16, 2**15 - 1) << np.maximum(shift - 14, 0)
    if np.any(shift > 14):
        most = np.where(shift > 14, np.int64(2**31), np.int64(2**47))
        x = xp.clip(x, -most, most)
    right = np.maximum(15 - shift, 1).astype(np.int64)
    return xp.astype(xp.clip((x * factor + (1 << (right - 1))) >> right, -limit, limit), dtypes.int32)


@layer(Kind.ELEMENTWISE, attributes.FixedPoint)
def fixed_point_multiply(x: Array, multiplier: Any, shift: Any, *, roundings: Literal[1, 2]) -> Array:
    """`x * multiplier * 2 ** (shift - 31)`, all int32, for multipliers from 0 and shifts from -31 to 30.

    One rounding takes halves up. With two, the product is rounded to 31 fewer bits, halves up, and what is left of the
    shift then takes halves away from zero.
    """
    wide, factor, shift = (xp.astype(operand, dtypes.int64) for operand in (x, multiplier, shift))
    offset = 1 << (30 - shift)
    if roundings == 2:
        # Two floor divisions in a row are one, and wherever the second rounding has a tie, the sum that it rounds has
        # the sign of `x`. So both roundings are one addend, chosen by that sign.
        nudge = xp.where(shift < 0, 1 << 30, 0)
        offset = xp.where(x < 0, offset - nudge, offset + nudge)
    return xp.astype((wide * factor + offset) >> (31 - shift), dtypes.int32)


def multiply(x: Any, y: Any, bits: int = 32) -> Array:
    """The product of fractions of `bits` bits, halves up. Qm times Qn is Q(m + n)."""
    wide = dtypes.int64 if bits > 16 else dtypes.int32
    product = (xp.astype(x, wide) * xp.astype(y, wide) + (1 << (bits - 2))) >> (bits - 1)
    return xp.astype(xp.minimum(product, (1 << (bits - 1)) - 1), dtypes.int32)


def shift_right(x: Array, amount: Any) -> Array:
    """`x / 2 ** amount`, halves away from zero."""
    wide, amount = xp.astype(x, dtypes.int64), xp.astype(amount, dtypes.int64)
    half = (1 << amount) >> 1
    return xp.astype((wide + xp.where(x < 0, xp.maximum(half - 1, 0), half)) >> amount, dtypes.int32)


def shift_left(x: Array, amount: Any, bits: int = 32) -> Array:
    """`x * 2 ** amount`, saturated to `bits` bits."""
    return saturate(xp.astype(x, dtypes.int64) << xp.astype(amount, dtypes.int64), bits)


def saturate(x: Array, bits: int) -> Array:
    """`x` held to the range of a signed integer of `bits` bits, as int32."""
    return xp.astype(xp.clip(x, -(1 << (bits - 1)), (1 << (bits - 1)) - 1), dtypes.int32)


def divide_towards_zero(x: Array, y: Any) -> Array:
    """Integer division as in C."""
    quotient = xp.abs(x) // abs(y)
    return xp.where((x < 0) != (y < 0), -quotient, quotient)


def leading_zeros(x: Array) -> Array:
    """How many of a positive int32's bits lie above its highest set one."""
    # That bit gives a float's exponent. With the bit below it cleared, the conversion cannot round up to the next.
    bits = primitives.bitcast(xp.astype(x & ~(x >> 1), dtypes.float32).value, dtype=dtypes.int32)
    return 127 + 31 - (Array(bits) >> 23)


def constant(real: float, integer_bits: int = 0, bits: int = 32) -> Array:
    """`real` with this many integer bits. Narrower constants are rounded from the int32 one."""
    return shift_right(xp.asarray(min(round(real * 2 ** (31 - integer_bits)), INT32_MAX), dtype=xp.int32), 32 - bits)


def exp_of_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """`exp(x)` in Q0, for `x <= 0`: a series for the part within a quarter, and a factor for each higher bit."""
    fractional_bits, one = bits - 1 - integer_bits, (1 << (bits - 1)) - 1
    quarter = 1 << (fractional_bits - 2)
    within = (x & (quarter - 1)) - quarter
    # The series is taken around -1/8.
    t = (within << integer_bits) + (1 << (bits - 4))
    square = multiply(t, t, bits)
    cube, fourth = multiply(square, t, bits), multiply(square, square, bits)
    tail = shift_right(multiply(shift_right(fourth, 2) + cube, constant(1 / 3, 0, bits), bits) + square, 1)
    centre = constant(math.exp(-1 / 8), 0, bits)
    result = xp.minimum(centre + multiply(centre, t + tail, bits), one)
    whole = within - x
    for exponent in range(-2, min(integer_bits, 5)):
        factor = constant(math.exp(-(2.0**exponent)), 0, bits)
        result = xp.where(whole & (1 << (fractional_bits + exponent)) != 0, multiply(result, factor, bits), result)
    if integer_bits > 5:
        result = xp.where(x < -(1 << (fractional_bits + 5)), 0, result)
    return xp.where(x == 0, one, result)


def two_over_one_plus(x: Array, bits: int = 32) -> Array:
    """`2 / (1 + x)` in Q2, for `x` in Q0 from 0 to 1, by three Newton steps."""
    half = xp.astype((xp.astype(x, dtypes.int64) + (1 << (bits - 1))) >> 1, dtypes.int32)
    result = constant(48 / 17, 2, bits) + multiply(half, constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = (1 << (bits - 3)) - multiply(half, result, bits)
        result = result + shift_left(multiply(result, error, bits), 2, bits)
    return result


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """`1 / x` for a positive `x`, as a fraction in Q0 and the number of bits by which to shift that right."""
    zeros = leading_zeros(x)
    return shift_left(two_over_one_plus((x << zeros) & INT32_MAX), 1), integer_bits - zeros


def inverse_root(x: Array) -> Multiplier:
    """`1 / sqrt(x)` for an integer `x`, by five Newton steps. Up to 1 it is 1."""
    pairs = ((leading_zeros(xp.maximum(x, 1)) - 1) >> 1) - 1
    normal = (x << 2 * xp.maximum(pairs, 0)) >> 2 * xp.maximum(-pairs, 0)
    half, root = shift_right(normal >> 1, 1), constant(1, 3)
    for _ in range(5):
        cube = shift_left(multiply(multiply(root, root), root), 6)
        root = shift_left(multiply(constant(1.5, 3), root) - multiply(half, cube), 3)
    root, shift = multiply(root, constant(math.sqrt(0.5))), pairs - 11
    mantissa = xp.where(x <= 1, INT32_MAX, root << xp.maximum(shift, 0))
    return Multiplier(mantissa, xp.where(x <= 1, 0, xp.minimum(shift, 0)))


def log(x: Array, integer_bits: int, result_bits: int) -> Array:
    """`log(x)` for `x >= 1`: a count of half octaves, and a rational function for what is left."""
    root, quarter = 2**0.25, constant(0.25, result_bits + 1)
    zeros, lowered = leading_zeros(x), leading_zeros(multiply(x, constant(math.sqrt(0.5)))) - 1
    rest = xp.minimum(
        shift_left(multiply(shift_left(x, zeros - 1), constant(math.sqrt(0.5))), 1), shift_left(x, lowered)
    )
    octaves = xp.maximum(
        shift_left(integer_bits - zeros, 30 - result_bits) + quarter,
        shift_left(integer_bits - lowered, 30 - result_bits) - quarter,
    )
    middle = xp.astype((xp.astype(rest, dtypes.int64) + constant(1 / root) + 1) >> 1, dtypes.int32)
    q = 2 * (rest - constant(1 / root))
    square = multiply(q, q)
    numerator = multiply(q, rest) + multiply(multiply(q, square), constant(11 / 240 * root))
    inner = constant(2 / root - root) + q + multiply(constant(root / 20), square)
    inverse = shift_left(two_over_one_plus(multiply(middle, inner) + multiply(constant(root / 4), q)), 1)
    fraction = multiply(shift_right(numerator, result_bits + 1), inverse)
    return shift_left(multiply(octaves, constant(math.log(2))) + fraction, 1)
