"""A product whose epilogue runs a tile late gives what any other does."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm.cpu.machine import Machine, host_machine
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.frontend.nn.quantized.affine import requantize
from rabbet.lowering.sketches import Sketch
from tests.backends.tvm.test_cpu import kernels_of, lesser_processor  # noqa: F401
from tests.support import random

pytestmark = pytest.mark.skipif(not host_machine().is_x86, reason="only x86 has the schedule")


@pytest.fixture(autouse=True)
def separate_adders(monkeypatch):
    monkeypatch.setattr(Machine, "has_separate_adders", True)


def layer(depth, columns, dtype="int8", zero=-128, w_zero=0):
    w, bias = sample(depth, columns, dtype="int8"), sample(1, columns, dtype="int8").astype("int32") * 90
    factors = np.linspace(0.004, 0.008, columns, dtype="float32")[None] / np.float32(depth**0.5)

    def function(x):
        sums = nn.integer_matmul(x, w, np.array(3, x.dtype), np.int8(w_zero)) + bias
        return requantize(sums, xp.asarray(factors), xp.asarray([[zero]], dtype="int32"), dtype=np.dtype(dtype))

    return function


def test_an_integer_product_is_pipelined(lesser_processor):  # noqa: F811
    (kernel,) = kernels_of(Case("layer", layer(16, 32, w_zero=5), [sample(50, 16, dtype="int8")]))
    assert write_kernel(Sketch(kernel.graph), lesser_processor, 2, {}).settings["pipeline"]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "w_zero"),
    [(24, 4, 64, 0), (101, 16, 96, 0), (197, 70, 50, 0), (49, 300, 32, 0), (333, 24, 48, 9), (64, 9, 7, 0)],
)
def test_bytes(rows, depth, columns, w_zero, threads):
    network, x = rb.trace(layer(depth, columns, w_zero=w_zero)), sample(rows, depth, dtype="int8")
    got = rb.compile(network, ["tvm-cpu"], threads=threads)(x)
    np.testing.assert_array_equal(got, rb.compile(network, ["reference"])(x))


@pytest.mark.parametrize(
    ("dtype", "zero"), [("int8", -128), ("int8", 127), ("uint8", 0), ("uint8", 200), ("uint8", 300)]
)
def test_neighbouring_vectors_saturate_together(dtype, zero):
    assert Case("layer", layer(8, 64, dtype, zero), [sample(40, 8, dtype="uint8")]).check("tvm-cpu")


@pytest.mark.parametrize("lesser", [False, True], ids=["host", "AVX2"])
def test_floats_with_an_open_number_of_rows(lesser, request):
    if lesser:
        request.getfixturevalue("lesser_processor")
    w, network = random(24, 40), rb.Network()
    x, residual = network.input("x", ("rows", 24)), network.input("residual", ("rows", 40))
    network.output("y", nn.relu(x @ w) + residual)
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    for rows in (1, 0, 5, 8, 9, 31, 1000, 2):
        x, residual = random(rows, 24, seed=rows), random(rows, 40)
        np.testing.assert_allclose(model(x, residual), np.maximum(x @ w, 0) + residual, atol=1e-5)
