"""What other engines got wrong about memory, caches and threads, on every backend."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.runtime.compiling.compiler import Compiler
from tests.runtime.networks import HOSTILE, named
from tests.support import BACKENDS, need_backend, random

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture(params=BACKENDS)
def on(request):
    """Compiles a function for the backend under test alone."""
    need_backend(request.param)
    return lambda function, **options: rb.compile(rb.trace(function), [request.param], **options)


def aligned(data, offset=0):
    """A copy that starts some bytes past a 64-byte boundary."""
    raw = rb.empty((data.nbytes + offset,), "uint8")
    copy = raw[offset:].view(data.dtype).reshape(data.shape)
    copy[...] = data
    return copy


def test_float32_is_not_tf32(on):
    x, identity = np.full((1, 16, 8, 128), 1024.5, "float32"), np.eye(128, dtype="float32")
    for y in on(lambda x, w: (x @ identity, x @ w, nn.conv2d(x, identity[None, None])))(x, identity):
        assert (y == 1024.5).all()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 10**6, 1), (5, 90_001, 20)])
def test_a_deep_product_keeps_its_digits(on, rows, depth, columns):
    x, w = np.full((rows, depth), 0.1, "float32"), np.ones((depth, columns), "float32")
    for y in on(lambda x, y: (x @ w, x @ y))(x, w):
        np.testing.assert_allclose(y, depth / 10, rtol=3e-5)


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "int8"), ("int64", "int32")])
def test_masking_what_was_just_narrowed(on, wide, narrow):
    x, mask = np.arange(-400, 400, 77).astype(wide), np.arange(-5, 6).astype(narrow)
    both, either = on(lambda x, y, mask: (xp.astype(x, mask.dtype) & mask, mask | xp.astype(y, mask.dtype)))(x, x, mask)
    np.testing.assert_array_equal([both, either], [x.astype(narrow) & mask, x.astype(narrow) | mask])


@pytest.mark.parametrize(
    "x", [np.int64([2**32, -(2**53) - 1]), np.uint64([2**63 + 1, 1]), np.float64([1 + 2**-40, 1e300])]
)
def test_64_bits_are_kept_by_run_and_by_submit(on, x):
    model, inputs = on(lambda x, y: x + y), {"x": x, "y": np.zeros_like(x)}
    for outputs in (model.run(inputs), model.submit(inputs).result()):
        np.testing.assert_array_equal(outputs["output"], x, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [4, 128])
def test_a_weight_is_no_live_view_of_the_callers_array(backend, size):
    need_backend(backend)
    weights, network = aligned(np.eye(size, dtype="float32")), rb.Network()
    x = network.input("x", (size, size))
    network.output("y", x @ weights + weights)
    weights *= 5
    model = rb.compile(network, [backend])
    weights *= 5
    np.testing.assert_array_equal(model(np.ones((size, size), "float32")), 1 + np.eye(size))


def test_a_traced_weight_keeps_the_values_that_it_was_compiled_with(on):
    weights, x = aligned(np.eye(128, dtype="float32")), np.ones((128, 128), "float32")
    model = on(lambda x: x @ weights + weights)
    model(x)
    weights *= 5
    np.testing.assert_array_equal(model(x), 1 + np.eye(128))


@pytest.mark.parametrize("memory", ["copy", "auto"])
def test_a_submitted_input_may_be_overwritten(on, memory):
    model, x = on(lambda x: x + 1), aligned(np.zeros(2**18, "float32"))
    futures = []
    for number in range(8):
        x[...] = number
        futures.append(model.submit({"x": x}, memory=memory))
    assert [set(future.result()["output"].tolist()) for future in futures] == [{n + 1} for n in range(8)]


STRIDED = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "Fortran": np.asfortranarray,
}


@pytest.mark.parametrize("size", [3, 200])
def test_strides_are_followed_or_refused(on, size):
    model = on(lambda x: x * 2)
    for view in STRIDED.values():
        x = view(aligned(random(size, size)))
        for memory in ("auto", "copy"):
            np.testing.assert_array_equal(model.run({"x": x}, memory=memory)["output"], x * 2)
        with pytest.raises(rb.MemoryImportError, match="'x' cannot be used without a copy"):
            model.run({"x": x}, memory="import")


@pytest.mark.parametrize("size", [4, 2**16])
def test_outputs_that_no_kernel_made_outlast_the_next_run(on, size):
    model, x = on(lambda x: (x, xp.reshape(x, (2, -1)), x[1:])), aligned(np.ones(size, "float32"))
    first = model(x)
    x[...] = 2
    second = model(x)
    assert all((y == 1).all() for y in first) and all((y == 2).all() for y in second)


@pytest.mark.parametrize("size", [2, 200])
def test_a_transpose_into_its_own_input(on, size):
    x = aligned(want := random(size, size))
    on(lambda x: x.T).run({"x": x}, out={"output": x})
    np.testing.assert_array_equal(x, want.T)


def test_an_output_that_overlaps_part_of_an_input(on):
    whole = aligned(before := random(2**16 + 16))
    on(lambda x: x + 1).run({"x": whole[:-16]}, out={"output": whole[16:]})
    np.testing.assert_array_equal(whole[16:], before[:-16] + 1)


@pytest.mark.parametrize("offset", [1, 4])
def test_buffers_that_are_not_aligned(on, offset):
    x, y = (aligned(random(130, 130), offset) for _ in range(2))
    on(lambda x: x * 2).run({"x": x}, out={"output": y})
    np.testing.assert_array_equal(y, x * 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_name_reaches_generated_source_or_a_path(backend, cache_folder):
    need_backend(backend)
    name, network = f"../../marker */ {HOSTILE}", rb.Network()
    x = network.input(f"{name} in", (4, 8))
    network.output(f"{name} out", named(f"{name} 2", xp.sin, named(f"{name} 1", xp.matmul, x, random(8, 8))))
    model = rb.compile(network, [backend])
    assert model(random(4, 8)).shape == (4, 8)
    assert not any("marker" in (code.source() or "") for code in model.explain().plan.code)
    assert not any("marker" in path.name for path in cache_folder.parent.rglob("*"))


def test_the_cache_serves_each_model_and_no_other(on, monkeypatch):
    one, zero = np.float32([1, -1]), np.int8(0)
    cases = [
        (lambda x: x * 2, {}, [2, -2]),
        (lambda x: x * 3, {}, [3, -3]),
        (lambda x: x * 3, {"fusion": False}, [3, -3]),
        (lambda x: x * np.float32([2, 3]), {}, [2, -3]),
        (lambda x: x * np.float32([3, 2]), {}, [3, -2]),
        (lambda x: nn.leaky_relu(x, 0.5), {}, [1, -0.5]),
        (lambda x: nn.leaky_relu(x, 0.25), {}, [1, -0.25]),
        (lambda x: nn.quantize(x, np.float32(0.5), zero), {}, [2, -2]),
        (lambda x: nn.quantize(x, np.float32(0.25), zero), {}, [4, -4]),
    ]
    for _ in range(2):
        for function, options, want in cases:
            assert on(function, **options)(one).tolist() == want
        monkeypatch.setattr(Compiler, "compile", None)


@pytest.mark.parametrize("sharing", ["model", "context", "nothing"])
def test_threads_get_their_serial_results(on, sharing):
    weights = random(16, 16)

    def layers():
        return on(lambda x: xp.tanh(x @ weights) @ weights)

    shared, barrier = layers(), threading.Barrier(8)
    common = {"model": shared, "context": shared.context(), "nothing": None}[sharing]

    def work(seed):
        barrier.wait()
        run, inputs = common or layers(), random(200, 4, 16, seed=seed)
        return inputs, [run(x) for x in inputs]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    for inputs, outputs in results:
        np.testing.assert_array_equal(outputs, [shared(x) for x in inputs])
