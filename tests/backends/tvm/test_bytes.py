"""The short ways in which `tvm-cpu` makes bytes of sums, and of other bytes."""

import numpy as np
import pytest

from rabbet import xp
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.frontend.nn.quantized import affine, fixed_point, tables
from rabbet.lowering.sketches import Sketch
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


def test_neon_looks_bytes_up_in_registers():
    (kernel,) = kernels_of(looking_up(512))
    (phase,) = write_kernel(Sketch(kernel.graph), NEON, 1, {}).phases
    assert "tbl" in llvm.build_module({"kernel": phase.function}, NEON).inspect_source("asm")


@pytest.mark.parametrize("factor", [0.5, 0.998, -0.998, 3.0])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", -127), ("uint8", 254)])
def test_requantised_sums_round_to_even_and_saturate(factor, dtype, zero, processor):
    x, numbers = (
        np.int32([*ENDS, *range(-600, 600), *ENDS]),
        (xp.asarray([factor], dtype="float32"), xp.asarray([zero], dtype="int32")),
    )
    assert Case("sums", lambda x: affine.requantize(x, *numbers, dtype=np.dtype(dtype)), [x]).check("tvm-cpu")


@pytest.mark.parametrize("floor", [-6, -5, 4], ids=["below the zero point", "at it", "above it"])
@pytest.mark.parametrize("channels", [31, 5, 2])
def test_a_fixed_point_product_before_a_clamp(floor, channels, processor):
    """With a multiplier of one half, the numbers near powers of two are the ties of both roundings."""
    near = [sign * 2**n + step for n in range(31) for sign in (1, -1) for step in range(-3, 4)]
    x = np.repeat(np.int32([*ENDS, *near, *sample(200, dtype="int32")])[:, None], channels, axis=1)
    shifts, multipliers = (
        -1 - np.arange(channels, dtype=np.int32),
        np.resize(np.int32([2**30, 2**31 - 1, 1518500250]), channels),
    )

    def function(x):
        product = fixed_point.fixed_point_multiply(
            x, xp.asarray(multipliers[None]), xp.asarray(shifts[None]), roundings=2
        )
        return xp.maximum(product + -5, floor)

    assert Case("clamped", function, [x]).check("tvm-cpu")
