"""What GPU kernels take over from their neighbours, and the layers that have kernels of their own in halves."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.cuda import cuda_target
from rabbet.backends.tvm.gpu.inlining import inline_cheap
from rabbet.backends.tvm.gpu.schedules.table import schedules
from rabbet.graph import Kind
from rabbet.lowering.sketches import form_sketches
from rabbet.lowering.transform import expand_layers
from tests.backends.gpu.cases import half
from tests.support import need_backend, random, relative_error
from tests.support.rewriting import graph_of


def squeeze_excite(taps=1):
    def block(x):
        gate = nn.sigmoid(nn.conv2d(xp.mean(x, axis=(1, 2), keepdims=True), random(1, 1, 40, 40) / 6))
        return nn.conv2d(x * gate, random(taps, taps, 40, 24) / 6)

    return block


def standardized(x):
    centred = x - xp.mean(x, axis=(1, 2), keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=(1, 2), keepdims=True))


def widened(x):
    wide = xp.astype(x, xp.float32)
    return xp.sum(wide, axis=0) + xp.max(wide, axis=0)


def saved_kernels(function, *inputs):
    graph = expand_layers(graph_of(function, *inputs), keep=lambda node: node.op.kind is Kind.ANCHOR)
    sketches = form_sketches(graph, lambda node, position: schedules()[node.op].reads(node, position))
    return len(sketches) - len(inline_cheap(sketches, graph.outputs, cuda_target(132, 90)))


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (squeeze_excite(), 1),
        (squeeze_excite(taps=3), 0),
        (widened, 1),
        (lambda x: (y := x + 1, xp.sum(y, axis=0)), 0),
        (lambda x: xp.sum(y := xp.exp(x), axis=0) + xp.max(y, axis=0), 0),
        (lambda x: xp.take(x + 1, np.zeros(99, np.int64), axis=0), 0),
    ],
    ids=["a gate", "a gate before a window", "a cast", "an output", "costly", "read many times"],
)
def test_only_a_cheap_tensor_that_is_read_once_for_each_element_is_computed_again(function, saved):
    assert saved_kernels(function, half(2, 6, 6, 40) if function is widened else random(2, 6, 6, 40)) == saved


def assert_close(function, *inputs, tolerance, backends=("tvm-cuda",), **options):
    network = rb.trace(function)
    model = rb.compile(network, backends, **options)
    assert relative_error(model(*inputs), rb.compile(network, ["reference"])(*inputs)) < tolerance
    return model


@pytest.mark.parametrize("function", [squeeze_excite(), standardized])
@pytest.mark.parametrize("backend", ["tvm-opencl", pytest.param("tvm-cuda", marks=pytest.mark.gpu)])
def test_what_is_computed_again_is_right(backend, function):
    need_backend(backend)
    assert_close(function, random(2, 5, 7, 40), tolerance=1e-6, backends=[backend])


@pytest.mark.gpu
def test_a_squeeze_excite_block_in_halves_stores_no_tensor_of_its_input_s_size():
    x = random(2, 5, 7, 40)
    model = assert_close(squeeze_excite(), x, tolerance=2e-3, backends=["cupy", "tvm-cuda"], precision="float16")
    assert all(y.type.size < x.size for launch in model.explain({"x": x}).plan.launches for y in launch.outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [nn.sigmoid, nn.silu, nn.gelu, lambda x: nn.gelu(x, approximate=True)])
def test_activations_are_within_a_step_for_every_half(function):
    x, network = np.arange(2**16, dtype=np.uint16).view(np.float16), rb.trace(lambda x: function(x))
    with np.errstate(all="ignore"):
        want = rb.compile(network, ["reference"])(x.astype(np.float64))
    np.testing.assert_allclose(rb.compile(network, ["tvm-cuda"])(x), want, rtol=2**-10, atol=2**-22)


@pytest.mark.gpu
def test_sigmoid_in_float32_is_within_a_few_steps():
    x = np.float32([*np.linspace(-88.5, 30, 9999), np.inf, -np.inf, np.nan])
    got = rb.compile(rb.trace(lambda x: nn.sigmoid(x)), ["tvm-cuda"])(x)
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-x.astype(np.float64))), rtol=4e-7, atol=2e-45)


@pytest.mark.gpu
@pytest.mark.parametrize("backends", [["cupy"], ["tvm-cuda"]])
def test_a_layer_scale_too_small_for_float16_still_runs_in_it(backends):
    def block(x):
        y = x @ (random(64, 64) / 8)
        return y + nn.linear(nn.relu(y) * 256, random(64, 64, seed=1), random(64)) * np.float32(1e-5)

    assert_close(block, random(40, 64), tolerance=1e-3, backends=backends, precision="float16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: nn.depthwise_conv2d(x, random(7, 7, 8, 1), padding=3), random(1, 8, 14, 8)),
        (lambda x: nn.max_pool(x, 3, stride=2, padding=1), random(1, 8, 12, 8)),
        (lambda x: nn.attention(x, x, x), half(1, 70, 2, 32)),
        (lambda x: nn.conv2d(x, half(3, 3, 16, 24)), half(1, 9, 9, 16)),
        (lambda x: x @ random(96, 40), random(50, 96)),
    ],
    ids=["depthwise", "pool", "attention", "halves", "float32"],
)
def test_tuning_tries_other_kernels_and_all_are_right(function, x, monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    (row,) = rb.tune(rb.compile(rb.trace(function), ["tvm-cuda"]), {"x": x}, level="rapid").kernels
    assert row.tried >= 3
    assert not row.wrong


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: nn.softmax(x).mT, 2),
        (lambda x: nn.softmax(x[:1]).mT, 1),
        (lambda x: x + x.mT, 1),
    ],
    ids=["after a softmax", "a small one", "in a sum"],
)
@pytest.mark.parametrize("backend", ["tvm-opencl", pytest.param("tvm-cuda", marks=pytest.mark.gpu)])
def test_a_large_transpose_is_turned_over_in_squares(backend, function, kernels):
    need_backend(backend)
    x = random(64, 96, 96)
    model = assert_close(function, x, tolerance=1e-6, backends=[backend])
    assert len(model.explain({"x": x}).plan.launches) == kernels or backend == "tvm-opencl"
