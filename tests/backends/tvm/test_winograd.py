"""A pixel changes no result whose window does not hold it, beyond ordinary rounding."""

from dataclasses import replace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing.case import Case
from rabbet.backends.tvm import cpu
from rabbet.backends.tvm.cpu.machine import host_machine
from rabbet.backends.tvm.cpu.permission import AMX_FEATURES
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.lowering.sketches import Sketch
from tests.backends.tvm.test_cpu import kernels_of
from tests.support import random

CHANNELS = 64
WEIGHTS = {
    "dense": random(3, 3, CHANNELS, CHANNELS) / 24,
    "channel by channel": np.float32(np.ones((3, 3, 1, 1)) * np.eye(CHANNELS) / 9),
    "one tap": np.float32(np.eye(1, 9, 8).reshape(3, 3, 1, 1) * np.eye(CHANNELS)),
}


def convolved(x, w):
    """By Winograd's algorithm, and in float64."""
    model = rb.compile(rb.trace(lambda x: nn.conv(x, w, padding=1)), ["tvm-cpu"])
    assert "transformed" in model.explain({"x": x}).sources()
    return model(x), np.asarray(nn.conv(x.astype("float64"), w.astype("float64"), padding=1))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("outlier", [1e4, 1e6, -1e30])
@pytest.mark.parametrize("channels", [3, slice(None)], ids=["one channel", "all channels"])
def test_an_outlier_stays_in_its_windows(weights, outlier, channels):
    x, is_far = 1 + random(1, 56, 56, CHANNELS) / 4, np.ones((56, 56), bool)
    x[0, 5::7, 5::9, channels] = outlier
    for i, j in np.ndindex(3, 3):
        is_far[4 + i :: 7, 4 + j :: 9] = False
    got, want = convolved(x, WEIGHTS[weights])
    np.testing.assert_allclose(got[0, is_far], want[0, is_far], atol=2e-5)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("channels", [1, CHANNELS], ids=["one mask", "a mask for each channel"])
def test_a_dilated_mask_keeps_its_zeros(weights, channels):
    mask = np.float32(np.broadcast_to(random(1, 56, 56, channels) > 1.8, (1, 56, 56, CHANNELS)))
    got, want = convolved(mask, np.abs(WEIGHTS[weights]))
    np.testing.assert_array_equal(got != 0, want != 0)


@pytest.mark.parametrize("outlier", [1, 1e6, np.nan])
def test_groups_keep_to_their_own_channels(outlier):
    x, w = 1 + random(1, 29, 30, 96) / 4, random(3, 3, 32, 144) / 16
    x[0, 10, 10, 40] = outlier
    model = rb.compile(rb.trace(lambda x: nn.conv(x, w, padding=1, groups=3)), ["tvm-cpu"])
    assert "transformed" in model.explain({"x": x}).sources()
    want = np.asarray(nn.conv(x.astype("float64"), w.astype("float64"), padding=1, groups=3))
    is_far = np.ones(want.shape, bool)
    is_far[0, 9:12, 9:12, 48:96] = False
    np.testing.assert_allclose(model(x)[is_far], want[is_far], atol=2e-5)


def in_lines(x, w, function=lambda x: x, **options):
    """By tiles along one axis, and in float64."""
    model = rb.compile(rb.trace(lambda x: nn.conv(function(x), w, **options)), ["tvm-cpu"], threads=2)
    assert "transformed" in model.explain({"x": x}).sources()
    return model(x), np.asarray(nn.conv(function(x.astype("float64")), w.astype("float64"), **options))


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 301, 64), (3,), {"padding": 1}),
        ((1, 4001, 70), (5,), {}),
        ((3, 333, 64), (7,), {"padding": 9, "dilation": 3}),
        ((1, 500, 64), (11,), {"padding": ((50, 0),), "dilation": 5}),
        ((1, 700, 128), (2,), {"padding": 1}),
        ((2, 1001, 96), (8,), {"padding": 2, "stride": 4}),
        ((1, 999, 128), (5,), {"stride": 2}),
        ((1, 21, 23, 64), (5, 5), {"padding": 2}),
        ((2, 17, 17, 64), (7, 1), {"padding": (3, 0)}),
        ((1, 33, 33, 96), (3, 3), {"padding": 4, "dilation": 4}),
        ((1, 30, 41, 64), (3, 5), {"padding": 1, "stride": (2, 1)}),
        ((1, 8, 9, 9, 96), (3, 1, 1), {"padding": (1, 0, 0)}),
    ],
)
def test_other_windows_are_tiled_along_one_axis(shape, window, options):
    w = random(*window, shape[-1], 88) / np.float32(np.sqrt(np.prod(window) * shape[-1]))
    np.testing.assert_allclose(*in_lines(random(*shape), w, **options), atol=2e-5)


def test_the_same_weights_are_packed_for_each_stride():
    x, w = random(1, 2000, 128), random(8, 128, 128) / 32
    model = rb.compile(rb.trace(lambda x: [nn.conv(x, w, stride=n) for n in (1, 2)]), ["tvm-cpu"])
    for stride, got in enumerate(model(x), 1):
        np.testing.assert_allclose(got, nn.conv(x.astype("float64"), w.astype("float64"), stride=stride), atol=2e-5)


def test_a_long_prologue_is_computed_before_the_tiles():
    def snake(x):
        return x + xp.sin(2 * x) ** 2 / 3 + xp.tanh(x)

    np.testing.assert_allclose(*in_lines(random(1, 200, 64), random(7, 64, 64) / 32, snake, padding=3), atol=2e-5)


@pytest.mark.parametrize("taps", [3, 5, 7])
@pytest.mark.parametrize("outlier", [1e4, 1e6, -1e30, np.inf, np.nan])
def test_an_outlier_stays_in_its_windows_along_a_line(taps, outlier):
    x, is_far = 1 + random(1, 600, CHANNELS) / 4, np.ones(600, bool)
    x[0, 10:590:23, 3] = outlier
    for tap in range(taps):
        is_far[10 - taps // 2 + tap : 590 - taps // 2 + tap : 23] = False
    got, want = in_lines(x, random(taps, CHANNELS, CHANNELS) / 24, padding=taps // 2)
    np.testing.assert_allclose(got[0, is_far], want[0, is_far], atol=2e-5)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


def test_silence_stays_silent():
    x = random(1, 600, CHANNELS) * (np.arange(600) % 37 < 9)[:, None]
    got, want = in_lines(x, random(7, CHANNELS, CHANNELS), padding=3)
    np.testing.assert_array_equal(got != 0, want != 0)


def test_lines_of_any_length():
    w, network = random(5, CHANNELS, CHANNELS) / 16, rb.Network()
    network.output("y", nn.conv(network.input("x", ("batch", "length", CHANNELS)), w, padding=4, dilation=2))
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    assert "transformed" in model.explain({"x": random(1, 99, CHANNELS)}).sources()
    for batch, length in [(1, 1), (0, 9), (2, 2), (1, 7), (3, 8), (1, 9), (2, 1001)]:
        x = random(batch, length, CHANNELS)
        want = nn.conv(x.astype("float64"), w.astype("float64"), padding=4, dilation=2)
        np.testing.assert_allclose(model(x), want, atol=2e-5)


@pytest.mark.skipif(not host_machine().is_x86, reason="only x86 multiplies bytes so")
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tiles_of_four_take_only_the_weights_whose_sums_fit(dtype, monkeypatch):
    """The two layers are alike but for their weights, and with the second's, 64 times a sum would pass int32."""
    machine = replace(host_machine(), features=host_machine().features - AMX_FEATURES)
    monkeypatch.setattr(cpu, "host_machine", lambda: machine)
    limits, x = np.iinfo(dtype), random(2, 30, 29, 128, dtype=dtype)
    x[0], zero = limits.max, np.array(limits.min, dtype)
    weights = [random(3, 3, 128, 48, dtype="int8", seed=seed) for seed in (1, 2)]
    for w, size in zip(weights, (114, 115), strict=True):
        w[..., :2] = size, -size
    attrs = {"strides": (1, 1), "padding": ((1, 1), (0, 2)), "dilation": (1, 1), "groups": 1}
    case = Case("both", lambda x: tuple(nn.integer_conv(x, w, zero, np.int8(0), **attrs) for w in weights), [x])
    tiles = [write_kernel(Sketch(kernel.graph), machine, 2, {}).settings["winograd"] for kernel in kernels_of(case)]
    assert [tile == 4 for tile in tiles] == [True, False]
    assert case.check("tvm-cpu")
