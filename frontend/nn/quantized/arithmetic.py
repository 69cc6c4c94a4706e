"""Arithmetic, comparisons and reductions of quantised tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log2, prod

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.control import scan
from rabbet.frontend.nn.quantized import fixed_point
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.frontend.nn.quantized.fixed_point import Multiplier
from rabbet.frontend.nn.quantized.planes import as_plane
from rabbet.graph import dims, dtypes

Combine = Callable[[Array, Array], Array]


def add(x: Quantized, y: Quantized, result: Encoding, combine: Combine = xp.add) -> Array:
    """`x + y`, or `x - y`."""
    exact = partial(_add, result=result, combine=combine)
    plane = as_plane(exact, x, y, result, -1 if combine is xp.subtract else 1)
    return exact(x, y) if plane is None else plane


def _add(x: Quantized, y: Quantized, result: Encoding, combine: Combine) -> Array:
    """On a common scale that has bits to spare."""
    first, second, scale = _on_common_scale(x, y, 20 if x.dtype.itemsize == 1 else 15)
    if scale >= result.scale:
        # The result's steps are finer than the common ones, and LiteRT has no answer.
        return result.quantize_exactly(combine(x.real(dtypes.float64), y.real(dtypes.float64)))
    return result.rescale(combine(first, second), scale / result.scale)


def add_by_shifts(x: Quantized, y: Quantized, result: Encoding, combine: Combine = xp.add) -> Array:
    """The same, where all scales are powers of two and the result's is the greatest: each operand is rounded."""
    first, second = (fixed_point.shift_right(t.steps(), min(round(log2(result.scale / t.scale)), 31)) for t in (x, y))
    return result.store(combine(first, second))


def squared_difference(x: Quantized, y: Quantized, result: Encoding) -> Array:
    first, second, scale = _on_common_scale(x, y, 7 if x.dtype.itemsize == 1 else 0)
    if scale * scale >= result.scale:
        return result.quantize_exactly(xp.square(x.real(dtypes.float64) - y.real(dtypes.float64)))
    return result.rescale(xp.square(first - second), scale * scale / result.scale)


def _on_common_scale(x: Quantized, y: Quantized, spare_bits: int) -> tuple[Array, Array, float]:
    twice = 2 * float(max(x.scale, y.scale))

    def rescaled(t: Quantized) -> Array:
        if (factor := t.scale / twice) == 0.5 and spare_bits:
            return t.steps() << (spare_bits - 1)
        return Multiplier.of(factor).times(t.steps() << spare_bits)

    return rescaled(x), rescaled(y), twice / 2**spare_bits


def multiply(x: Quantized, y: Quantized, result: Encoding) -> Array:
    return result.rescale(x.steps() * y.steps(), x.scale * y.scale / result.scale)


def divide(x: Quantized, y: Quantized, result: Encoding) -> Array:
    """`x / y`. A divisor of zero counts as one step."""
    numerator = xp.where(y.steps() < 0, -x.steps(), x.steps())
    inverse, inverse_shift = fixed_point.reciprocal(xp.maximum(xp.abs(y.steps()), 1), 31)
    headroom = fixed_point.leading_zeros(2 * xp.maximum(numerator, ~numerator) + 1)
    multiplier = Multiplier.of(x.scale / (y.scale * result.scale))
    quotient = fixed_point.multiply(fixed_point.multiply(numerator << headroom, inverse), multiplier.mantissa)
    steps = fixed_point.shift_right(quotient, xp.clip(inverse_shift + headroom - multiplier.shift, 0, 62))
    return result.store(fixed_point.saturate(steps, 24))


def comparable(*operands: Quantized) -> list[Array]:
    """The real numbers in units of 1/256, which is how finely LiteRT compares tensors, unless they overflow there."""
    if any(np.any(x.scale * 256**x.dtype.itemsize >= 2**23) for x in operands):
        return [x.real(dtypes.float64) for x in operands]
    return [Multiplier.of(x.scale).times(x.steps() << 8) for x in operands]


def total(x: Quantized, axes: Sequence[int], result: Encoding, *, mean: bool = False) -> Array:
    """The sum or the mean. The reduced axes stay."""
    count = prod(x.shape[axis] for axis in axes)
    steps = xp.sum(xp.astype(x.stored, dtypes.int32), axis=axes, dtype=dtypes.int32, keepdims=True)
    multiplier = Multiplier.of(x.scale / result.scale)
    centred = steps - xp.astype(count, dtypes.int32) * x.zero_point
    return result.store((_divided(multiplier, dims.maximum(count, 1)) if mean else multiplier).times(centred))


def _divided(multiplier: Multiplier, count: int) -> Multiplier:
    """The mantissa first gains the bits that dividing takes away."""
    if multiplier.shift > 13:
        count = int(count)  # The mean of 16-bit numbers could overflow, and only a multiplier that is known saturates.
    mantissa, shift = map(int, multiplier)
    extra = xp.minimum(xp.count_nonzero((as_array(count) >> np.arange(1, 63)) > 0), 31 + shift)
    parts = [xp.astype(part, dtypes.int32) for part in ((mantissa << extra) // count, shift - extra)]
    return Multiplier(*(part.value.data if part.value.is_constant else part for part in parts))


def product(x: Quantized, axes: Sequence[int], result: Encoding) -> Array:
    """The product, with a share of the scaling after each factor so that it stays small. The reduced axes stay."""
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    factors = xp.reshape(xp.moveaxis(x.steps(), axes, range(len(axes))), (-1, *kept))
    share = Multiplier.of(x.scale / result.scale ** (1 / len(factors)))
    running, _ = scan(lambda so_far, factor: (share.times(_wide(so_far) * factor), ()), factors[0], factors[1:])
    return result.store(share.times(_wide(running)))


def _wide(x: Array) -> Array:
    return xp.astype(x, dtypes.int64)
