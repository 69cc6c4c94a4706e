"""A pixel changes no result whose window does not hold it, beyond ordinary rounding."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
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
