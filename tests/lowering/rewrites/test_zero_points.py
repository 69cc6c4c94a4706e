"""The weights' zero point leaves a product of bytes."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.support import BACKENDS, need_backend, random
from tests.support.rewriting import rewritten


def product(shape, zero, dtype="uint8", padding=0):
    w, zeros = random(*shape, dtype=dtype), (np.uint8(7), np.asarray(zero, dtype))
    if len(shape) == 2:
        return lambda x: nn.integer_matmul(xp.reshape(x, (-1, 64)), w, *zeros)
    geometry = {"strides": (1, 1), "padding": ((padding, padding),) * 2, "dilation": (1, 1), "groups": 1}
    return lambda x: nn.integer_conv(x, w, *zeros, **geometry)


X = random(2, 5, 4, 64, dtype="uint8")
TAKEN = {
    "matmul": product((64, 96), 3),
    "signed": product((64, 100), -128, "int8"),
    "for each channel": product((1, 1, 64, 96), np.arange(96) + 100),
}
LEFT = {
    "centred": product((64, 96), 128),
    "narrow": product((64, 32), 3),
    "along the depth": product((64, 96), np.arange(64)[:, None]),
    "a window": product((3, 3, 64, 96), 3, padding=1),
    "padded": product((1, 1, 64, 96), 3, padding=1),
}


@pytest.mark.parametrize("name", [*TAKEN, *LEFT])
def test_only_a_wide_pointwise_product_is_centred(name):
    assert ("centre_weights" in rewritten((TAKEN | LEFT)[name], X).rules) == (name in TAKEN)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_the_same_sums(backend):
    need_backend(backend)
    for function in TAKEN.values():
        got = rb.compile(rb.trace(function), [backend, "reference"])(X)
        np.testing.assert_array_equal(got, rb.compile(rb.trace(function), ["reference"], optimize=False)(X))
