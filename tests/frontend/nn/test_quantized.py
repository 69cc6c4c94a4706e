"""Quantising, and the fixed-point multiplication that TFLite's integer layers end with."""

import ml_dtypes
import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend.nn.quantized import arithmetic
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.frontend.nn.quantized.fixed_point import Multiplier, fixed_point_multiply
from tests.support import BACKENDS, need_backend


def test_quantizing_rounds_halves_to_even_and_saturates():
    x = np.float32([0.25, 0.75, -1000, 1000])
    assert np.asarray(nn.quantize(x, 0.5, 1)).tolist() == [1, 3, -128, 127]
    assert np.asarray(nn.quantize(x, 0.5, 128, "uint8")).tolist() == [128, 130, 0, 255]
    assert np.asarray(nn.quantize(x, 0.5, dtype="int16")).tolist() == [0, 2, -2000, 2000]
    assert np.asarray(nn.quantize(x, 0.5, dtype=ml_dtypes.int4)).tolist() == [0, 2, -8, 7]
    assert np.asarray(nn.fake_quantize(x, 0.5, 1)).tolist() == [0, 1, -64.5, 63]


def test_scales_along_an_axis_and_in_blocks():
    x = np.int8([[1, 2, 3], [4, 5, 6]])
    assert np.asarray(nn.dequantize(x, [1, 10], [0, 4], axis=0)).tolist() == [[1, 2, 3], [0, 10, 20]]
    assert np.asarray(nn.dequantize(x, [[1, 10], [2, 0.5]], block_size=2)).tolist() == [[1, 2, 30], [8, 10, 3]]
    with pytest.raises(rb.ModelError, match="not along axis 1"):
        nn.dequantize(x, [1, 10])


def test_a_multiplier_has_31_bits():
    mantissa, shift = Multiplier.of(np.array([0.75, 6.0, 1 - 2.0**-40, 0.0, 2.0**-40]))
    assert mantissa.tolist() == [3 << 29, 3 << 29, 1 << 30, 0, 0]
    assert shift.tolist() == [0, 3, 1, 0, 0]


def step_by_step(x, multiplier, shift, roundings):
    if roundings == 1 or shift >= 0:
        return (x * multiplier + (1 << (30 - shift))) >> (31 - shift)
    high = (x * multiplier + (1 << 30)) >> 31
    magnitude = (abs(high) + (1 << (-shift - 1))) >> -shift
    return magnitude if high >= 0 else -magnitude


@pytest.mark.parametrize("backend", BACKENDS)
def test_fixed_point_multiplication(backend):
    need_backend(backend)
    x = np.int32([*range(-40, 40), 7984, -(2**29), 2**29 - 1])[:, None]
    multipliers, shifts = np.int32([1583594044, 2**30, 2**30, 2**31 - 1, 2**30, 0]), np.int32([-9, -1, 0, -31, 2, 0])
    network = rb.trace(lambda x: tuple(fixed_point_multiply(x, multipliers, shifts, roundings=n) for n in (1, 2)))
    once, twice = rb.compile(network, backends=[backend, "reference"])(x)
    assert (once[80, 0], twice[80, 0]) == (11, 12)
    for roundings, got in [(1, once), (2, twice)]:
        want = np.frompyfunc(step_by_step, 4, 1)(
            x.astype(object), multipliers.astype(object), shifts.astype(object), roundings
        )
        assert got.tolist() == want.tolist()


def test_a_multiplier_that_vanishes_gives_zeros():
    x = xp.asarray(np.int32([[-(2**31)] * 2, [2**31 - 1] * 2, [-7] * 2]))
    assert np.asarray(Multiplier.of(np.array([0.25, 1e-12])).times(x)).tolist() == [[-(2**29), 0], [2**29, 0], [-2, 0]]


@pytest.mark.parametrize("combine", [xp.add, xp.subtract])
@pytest.mark.parametrize(
    "scales", [(0.031, 0.047, 0.052), (0.5, 0.5, 1), (0.9, 1e-4, 0.002), (1, 1, 1e9), (1, 1, 1e-9)]
)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_sum_of_many_bytes_is_that_of_few(dtype, scales, combine):
    first, second, result = (Encoding.of(dtype, scale, zero) for scale, zero in zip(scales, (3, 100, 17), strict=True))

    def add(x, y):
        operands = Quantized(xp.asarray(x), first), Quantized(xp.asarray(y), second)
        return np.asarray(arithmetic.add(*operands, result.within(-1, np.inf), combine))

    x, y = np.mgrid[:256, :256].astype(dtype)
    np.testing.assert_array_equal(add(x, y), add(x[:, :1], y))
