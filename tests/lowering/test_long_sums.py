"""Half a million like terms, whose rounding errors all go one way."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.graph import primitives as p
from tests.support import BACKENDS, need_backend, random

TERM = float(np.float32(0.1)) * float(np.float32(1.1))
# PoCL takes a second to build each of a deep convolution's 128 pieces.
SLOW = pytest.param("tvm-opencl", marks=[pytest.mark.gpu(needed=False), pytest.mark.large])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wide_convolution_keeps_its_digits(backend):
    check_convolution(backend, (256, 256, 1, 4), 4)


@pytest.mark.parametrize("backend", [SLOW if getattr(x, "values", None) == SLOW.values else x for x in BACKENDS])
def test_so_does_a_deep_one(backend):
    check_convolution(backend, (8, 8, 8192, 8), 1)


def check_convolution(backend, weights, groups):
    need_backend(backend)
    w, x = np.full(weights, 0.1, "float32"), np.full((1, *weights[:2], weights[2] * groups), 1.1, "float32")
    model = rb.compile(rb.trace(lambda x: nn.conv(x, w, groups=groups)), [backend], optimize=False)
    np.testing.assert_allclose(model(x), np.prod(weights[:-1]) * TERM, rtol=7e-5)


@pytest.mark.parametrize("backend", ["reference", "xla", "tvm-cpu"])
def test_so_do_a_pool_and_a_running_sum(backend):
    x = np.full((1, 260, 260, 2), 1.1, "float32")
    model = rb.compile(
        rb.trace(lambda x: (nn.avg_pool(x, 256, stride=2), xp.cumulative_sum(xp.reshape(x, -1)))), [backend]
    )
    means, sums = model(x)
    np.testing.assert_allclose(means, 1.1, rtol=7e-5)
    np.testing.assert_allclose(sums[-1], 1.1 * x.size, rtol=7e-5)


def test_the_pieces_add_up_to_the_whole_with_any_geometry():
    x, w = random(2, 99, 70, 14), random(41, 61, 7, 4)
    attrs = {"strides": (3, 2), "padding": ((2, 5), (4, 1)), "dilation": (2, 1), "groups": 2}

    def convolve(x):
        return rb.Array(p.conv(xp.asarray(x).value, xp.asarray(w).value, **attrs))

    model = rb.compile(rb.trace(convolve), ["reference"])
    assert len(model.explain({"x": x}).to_dict()["kernels"]) > 4
    np.testing.assert_allclose(model(x), convolve(x), atol=2e-3)
