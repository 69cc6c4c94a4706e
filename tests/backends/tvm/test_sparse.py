"""Products skip the zeros that a ReLU leaves, and give what they would give without."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.cpu.machine import host_machine
from tests.backends.tvm.test_cpu import lesser_processor  # noqa: F401
from tests.support import random

pytestmark = pytest.mark.skipif("avx2" not in host_machine().features, reason="only x86 skips zeros")


def compiled(function, x, skips=True, **options):
    model = rb.compile(rb.trace(function), ["tvm-cpu"], **options)
    assert ("rabbet_nonzeros" in model.explain({"x": x}).sources()) == skips
    return model


def patchy(*shape):
    """Whose pixels have from no positive channel to no other, in runs."""
    pixels = np.prod(shape[:-1])
    return random(*shape) + np.float32(5 * np.sin(np.arange(pixels) / 9) ** 3).reshape(*shape[:-1], 1)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(16, 32, 64), (49, 45, 81), (211, 230, 320), (500, 64, 112), (31, 129, 512)]
)
def test_matmuls(rows, depth, columns, threads):
    x, w = patchy(rows, depth), random(depth, columns) / 8
    got = compiled(lambda x: nn.relu(x) @ w + w[0], x, threads=threads)(x)
    np.testing.assert_allclose(got, np.maximum(x, 0) @ w.astype("float64") + w[0], atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 15, 13, 70), (1, 1, 70, 144), {"stride": 2}),
        ((1, 7, 7, 256), (3, 3, 256, 256), {"padding": 1}),
        ((1, 57, 55, 96), (3, 3, 96, 100), {"padding": 1, "stride": 2}),
        ((2, 40, 96), (3, 48, 160), {"padding": 2, "dilation": 2, "groups": 2}),
        ((1, 4, 6, 6, 40), (3, 1, 1, 40, 64), {"padding": (1, 0, 0)}),
    ],
)
@pytest.mark.parametrize("lesser", [False, True], ids=["host", "AVX2"])
def test_convolutions(shape, window, options, lesser, request):
    if lesser:
        request.getfixturevalue("lesser_processor")
    x, w = patchy(*shape), random(*window) / 32
    want = nn.conv(np.maximum(x, 0).astype("float64"), w.astype("float64"), **options)
    got = compiled(lambda x: nn.conv(nn.relu(x), w, **options), x, threads=2)(x)
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_zeros_are_known_of_across_kernels_and_gates():
    x, first, second = patchy(40, 64), random(64, 64) / 8, random(64, 128) / 8

    def function(x):
        return (nn.relu6(x @ first) * nn.sigmoid(xp.mean(x, axis=0))) @ second

    np.testing.assert_allclose(compiled(function, x)(x), function(x.astype("float64")), atol=1e-4)


def test_a_row_has_the_same_bits_among_any_others():
    x, w = np.abs(random(60, 200)), random(200, 128)
    x[30, ::2] = 0
    model, alone = compiled(lambda x: nn.relu(x) @ w, x), np.zeros_like(x)
    alone[30] = x[30]
    np.testing.assert_array_equal(model(x)[30], model(alone)[30])


def test_open_numbers_of_rows():
    w, network = random(100, 96) / 8, rb.Network()
    network.output("y", nn.relu(network.input("x", ("batch", "length", 100))) @ w)
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    assert "rabbet_nonzeros" in model.explain({"x": patchy(1, 9, 100)}).sources()
    for batch, length in [(1, 1), (0, 4), (1, 5), (3, 7), (2, 205), (5, 300)]:
        x = patchy(batch, length, 100)
        np.testing.assert_allclose(model(x), np.maximum(x, 0) @ w.astype("float64"), atol=1e-4)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e-44])
def test_only_zeros_are_skipped(odd):
    x, w = np.zeros((20, 64), "float32"), np.full((64, 64), 4, "float32")
    x[3, 63] = odd
    np.testing.assert_array_equal(compiled(lambda x: nn.relu(x) @ w, x)(x), x @ w)


def test_an_infinite_weight_still_spoils_its_products_with_zero():
    x, w = np.zeros((20, 64), "float32"), random(64, 64)
    w[5, 7] = np.inf
    assert np.isnan(compiled(lambda x: nn.relu(x) @ w, x, skips=False)(x)[:, 7]).all()


def test_other_inputs_are_taken_to_be_dense():
    x, w = random(20, 64), random(64, 64)
    np.testing.assert_allclose(compiled(lambda x: nn.gelu(x) @ w, x, skips=False)(x), nn.gelu(x) @ w, atol=1e-4)
