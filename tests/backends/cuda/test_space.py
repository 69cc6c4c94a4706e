"""Device arrays, streams and memory, as a user meets them."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.support import random, relative_error

pytestmark = pytest.mark.gpu

W = random(64, 64) / 8


def expected(x):
    return np.maximum(x @ W, 0)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def model():
    with rb.compile(rb.trace(lambda x: nn.relu(x @ W)), backends=["cupy"]) as model:
        yield model


def keep_busy(cupy):
    """Queue about 20 ms of work on the current stream."""
    source = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 40000000;); }'
    cupy.RawKernel(source, "spin")((1,), (1,), ())


def test_device_inputs_give_device_outputs_that_later_calls_leave_alone(cupy, model):
    inputs = [random(8, 64, seed=seed) for seed in range(4)]
    outputs = [model(cupy.asarray(x)) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert isinstance(y, cupy.ndarray)
        assert relative_error(y.get(), expected(x)) < 1e-5


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1], lambda x: x[::2], lambda x: x.ravel()[1:513].reshape(8, 64)],
    ids=["transposed", "reversed", "stepped", "misaligned"],
)
def test_any_view_gives_its_logical_values_and_cannot_be_imported(cupy, model, view):
    x = random(64, 64)
    assert relative_error(model(view(cupy.asarray(x))).get(), expected(view(x))) < 1e-5
    with pytest.raises(rb.MemoryImportError):
        model.run({"x": view(cupy.asarray(x))}, memory="import")


def test_a_run_takes_its_place_on_the_callers_stream(cupy, model):
    x = random(8, 64)
    source, late = cupy.asarray(x), cupy.zeros_like(cupy.asarray(x))
    model(late)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        keep_busy(cupy)
        late[...] = source
        copied = model(late).copy()
        assert cupy.cuda.get_current_stream() is stream
        assert relative_error(copied.get(), expected(x)) < 1e-5


def test_a_run_takes_its_place_on_pytorchs_stream(model):
    torch = pytest.importorskip("torch")
    x = random(8, 64)
    source, late = torch.tensor(x, device="cuda"), torch.zeros(8, 64, device="cuda")
    model(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(40_000_000)
        late.copy_(source)
        assert relative_error(torch.from_dlpack(model(late)).cpu().numpy(), expected(x)) < 1e-5


def test_jax_arrays_are_read_where_they_are(cupy, model, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    x = random(8, 64)
    y = model(jax.numpy.asarray(x))
    assert isinstance(y, cupy.ndarray)
    assert relative_error(y.get(), expected(x)) < 1e-5


def test_buffers_may_change_from_call_to_call(cupy, model):
    pairs = [(cupy.empty((8, 64), "float32"), cupy.empty((8, 64), "float32")) for _ in range(3)]
    (name,) = model.run({"x": random(8, 64)})
    for seed, (x, y) in enumerate(pairs * 3):
        x.set(random(8, 64, seed=seed))
        model.run({"x": x}, out={name: y}, memory="import")
        assert relative_error(y.get(), expected(x.get())) < 1e-5


def test_bfloat16_crosses_both_ways():
    x = random(8, 64, dtype=ml_dtypes.bfloat16)
    got = rb.compile(rb.trace(lambda x: x @ W.astype(x.dtype)), backends=["cupy"])(x)
    assert got.dtype == x.dtype
    assert relative_error(got, x.astype(np.float32) @ W) < 1e-2


def test_threads_compile_run_and_close_side_by_side():
    network, x = rb.trace(lambda x: nn.relu(nn.conv2d(x, W.reshape(2, 2, 32, 32)))), random(1, 40, 8, 32)
    want = rb.compile(network, backends=["reference"])(x)

    def error(height):
        with rb.compile(network, backends=["cupy"], precision="float16") as model:
            return relative_error(model(x[:, : height + 1]), want[:, :height])

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(error, range(1, 40))) < 3e-3


def test_contexts_run_side_by_side(model):
    def worst_error(seed):
        x = random(8, 64, seed=seed)
        with model.context() as context:
            return max(relative_error(context(x), expected(x)) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(worst_error, range(8))) < 1e-5


def test_out_of_memory_is_an_error_after_which_the_model_still_runs():
    model = rb.compile(rb.trace(lambda x: x @ x.T @ x), backends=["cupy"], optimize=False)
    with pytest.raises(rb.Error, match="out of memory"):
        model(random(1 << 20, 4))
    x = random(8, 4)
    assert relative_error(model(x), x @ x.T @ x) < 1e-5


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(rb.BackendUnavailableError, match="no CUDA device 99"):
        rb.compile(rb.trace(lambda x: x), backends=["cupy"], device=99)


def test_an_array_with_only_the_cuda_array_interface_is_taken(cupy):
    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    x = random(4, 64)
    model = rb.compile(rb.trace(lambda x: nn.relu(x @ W)))
    assert relative_error(model(Foreign(cupy.asarray(x))).get(), expected(x)) < 1e-5


def test_large_outputs_that_kernels_write_in_place_are_the_callers_to_keep(cupy):
    model, x = rb.compile(rb.trace(lambda x: x + 1), ["tvm-cuda"]), cupy.zeros(2**22, "float32")
    kept = []
    for step in range(40):
        x.fill(step)
        kept += [(step, model(x))][: step % 5 == 4]
    assert all(bool((y == step + 1).all()) for step, y in kept)


def test_calls_on_different_streams_do_not_share_the_working_memory_at_once(cupy):
    w = random(1024, 1024) / 32
    model = rb.compile(rb.trace(lambda x: nn.relu(nn.relu(x @ w) @ w) @ w))
    inputs = [random(1024, 1024, seed=seed) for seed in range(3)]
    wanted, on_device = [model(x) for x in inputs], [cupy.asarray(x) for x in inputs]
    streams = [cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True)]
    cupy.cuda.Device().synchronize()
    results = []
    for number in [0, 1, 2, 2, 0, 0, 1, 1] * 3:
        with streams[number]:
            results.append((model(on_device[number]), wanted[number]))
        if len(results) % 3 == 0:
            np.testing.assert_array_equal(model(inputs[number - 1]), wanted[number - 1])
    cupy.cuda.Device().synchronize()
    for got, want in results:
        np.testing.assert_array_equal(got.get(), want)


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("shapes", [None, {"indices": (None,)}])
def test_each_call_gets_the_verdict_on_its_own_indices(cupy, shapes, is_busy):
    network = rb.trace(lambda indices: xp.take(xp.asarray(W), indices, axis=0) @ W)
    model, indices = rb.compile(network, shapes=shapes), cupy.zeros(5, "int64")
    for index in [1, 2, 64, 3, 99, 99, 4, 5, -70, 6] * 2:
        indices.fill(index)
        if is_busy:
            keep_busy(cupy)
        if 0 <= index < 64:
            assert relative_error(model(indices).get()[4], W[index] @ W) < 1e-5
        else:
            with pytest.raises(rb.InputError, match="range"):
                model(indices)
