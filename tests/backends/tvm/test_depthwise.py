"""Depthwise convolutions of bytes, and convolutions whose groups fit a vector."""

import numpy as np
import pytest

from rabbet import nn
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm import cpu
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.lowering.sketches import Sketch
from tests.backends.tvm.test_cpu import kernels_of, lesser_processor  # noqa: F401

WINDOWS = {
    "3x3": ((3, 3), {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}),
    "strided": ((5, 3), {"strides": (2, 2), "padding": ((5, 1), (0, 3)), "dilation": (1, 2)}),
    "1-D": ((4,), {"strides": (1,), "padding": ((2, 1),), "dilation": (1,)}),
}


def convolution(dtype, window, groups, inputs, outputs):
    taps, attrs = WINDOWS[window]
    x = sample(2, *(9, 33)[-len(taps) :], groups * inputs, dtype=dtype)
    w = sample(*taps, inputs, groups * outputs, dtype="float32" if dtype == "float32" else "int8", seed=1)
    if dtype != "float32":
        return Case(
            window, lambda x: nn.integer_conv(x, w, np.array(93, dtype), np.int8(0), groups=groups, **attrs), [x]
        )
    x.flat[x.size // 2] = np.nan
    options = {"stride": attrs["strides"], "padding": attrs["padding"], "dilation": attrs["dilation"]}
    return Case(window, lambda x: nn.conv(x, w, groups=groups, **options), [x])


def settings_of(case):
    (kernel,) = kernels_of(case)
    return write_kernel(Sketch(kernel.graph), cpu.host_machine(), 2, {}).settings


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("channels", [8, 40])
def test_padding_holds_the_zero_point(window, dtype, channels):
    assert convolution(dtype, window, channels, 1, 1).check("tvm-cpu")


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (4, 4), (8, 4), (8, 8), (8, 16)])
def test_each_group_keeps_to_its_own_channels(window, dtype, inputs, outputs):
    assert convolution(dtype, window, 5 * 4 // min(outputs, 4) + 1, inputs, outputs).check("tvm-cpu")


@pytest.mark.parametrize(("outputs", "is_narrow"), [(2, True), (3, False), (32, False)])
def test_a_vector_must_hold_whole_groups(outputs, is_narrow, lesser_processor):  # noqa: F811
    case = convolution("float32", "strided", 9, 2, outputs)
    assert settings_of(case).get("as_depthwise", False) == is_narrow
    assert case.check("tvm-cpu")
