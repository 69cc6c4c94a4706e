import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.runtime.networks import named, sines
from tests.support import CPU_BACKENDS, random


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "on-device"])
def test_the_callback_sees_each_layer_though_kernels_fuse_them(backend):
    x, weights, network = random(4, 16), random(16, 8), rb.Network()
    y = named("dense", nn.linear, network.input("x", x.shape), weights, np.ones(8, np.float32))
    network.output("y", named("total", xp.sum, named("activation", nn.relu, y)))
    seen = {}
    rb.compile(network, [backend]).debug({"x": x}, lambda layer, array: seen.update({layer.name: array}))
    assert list(seen) == ["dense", "activation", "total"]
    assert type(seen["dense"]) is np.ndarray
    np.testing.assert_allclose(seen["dense"], x @ weights + 1, atol=1e-5)
    np.testing.assert_allclose(seen["total"], np.maximum(x @ weights + 1, 0).sum(), 1e-5)


def test_it_reads_the_state_and_leaves_it():
    network = rb.Network()
    total = named("sum", xp.add, network.state("total", np.float32([0])), network.input("x", (1,)))
    network.update("total", total)
    network.output("y", total)
    model, x, seen = rb.compile(network, ["reference"]), np.float32([1]), []
    model(x)
    model.debug({"x": x}, lambda layer, array: seen.append((layer.op, array.item())))
    assert seen == [("Add", 2)]
    assert model(x) == 2


def test_keep_returns_a_layers_output_after_the_outputs():
    x = random(8)
    outputs = rb.compile(sines(), keep=["middle"]).run({"x": x})
    assert list(outputs) == ["y", "middle"]
    np.testing.assert_allclose(outputs["middle"], np.exp(np.sin(x)), 1e-5)
