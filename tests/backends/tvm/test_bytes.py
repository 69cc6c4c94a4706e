"""The short ways in which `tvm-cpu` makes bytes of sums, and of other bytes."""

import numpy as np
import pytest

from rabbet import xp
from rabbet.backends.testing.case import Case, sample
from rabbet.frontend.nn.quantized import affine, fixed_point, tables
from tests.backends.tvm.test_cpu import NEON, kernels_of, lesser_processor  # noqa: F401

ENDS = [-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 1]


@pytest.fixture(params=["host", "lesser"])
def processor(request):
    if request.param == "lesser":
        request.getfixturevalue("lesser_processor")


def looking_up(count, dtype="int8"):
    table, x = sample(256, dtype="int8"), np.arange(count).astype(dtype)[::-1].copy()
    return Case("table", lambda x: tables.look_up(table, x), [x])


@pytest.mark.parametrize("count", [3, 21, 256 + 64 + 37])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_byte_finds_its_entry(count, dtype, processor):
    assert looking_up(count, dtype).check("tvm-cpu")


def requantizing(factor, dtype, zero):
    x = np.int32([*ENDS, *range(-600, 600), *ENDS])
    numbers = xp.asarray([factor], dtype="float32"), xp.asarray([zero], dtype="int32")
    return Case("sums", lambda x: affine.requantize(x, *numbers, dtype=np.dtype(dtype)), [x])


@pytest.mark.parametrize("factor", [0.5, 0.998, -0.998, 3.0])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", -127), ("uint8", 254)])
def test_requantised_sums_round_to_even_and_saturate(factor, dtype, zero, processor):
    assert requantizing(factor, dtype, zero).check("tvm-cpu")


def clamping(floor, channels):
    """With a multiplier of one half, the numbers near powers of two are the ties of both roundings."""
    near = [sign * 2**n + step for n in range(31) for sign in (1, -1) for step in range(-3, 4)]
    x = np.repeat(np.int32([*ENDS, *near, *sample(200, dtype="int32")])[:, None], channels, axis=1)
    multipliers = xp.asarray(np.resize(np.int32([2**30, 2**31 - 1, 1518500250]), (1, channels)))
    shifts = xp.asarray(-1 - np.arange(channels, dtype=np.int32)[None] % 31)

    def function(x):
        return xp.maximum(fixed_point.fixed_point_multiply(x, multipliers, shifts, roundings=2) + -5, floor)

    return Case(f"clamped at {floor}", function, [x])


@pytest.mark.parametrize("floor", [-6, -5, 4], ids=["below the zero point", "at it", "above it"])
@pytest.mark.parametrize("channels", [160, 31, 2])
def test_a_fixed_point_product_before_a_clamp(floor, channels, processor):
    assert clamping(floor, channels).check("tvm-cpu")
