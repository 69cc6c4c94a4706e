"""The real stacks under one network: what they share, what is copied, and the arrays of other libraries."""

from itertools import permutations

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends import registry
from rabbet.lowering.plan import Copy
from rabbet.runtime.inspecting.stepper import Stepper
from tests.runtime.doubles import launches
from tests.support import CPU_BACKENDS, need_backend, random, relative_error

WEIGHTS, X = random(32, 32) / 8, random(16, 32)


def network(x):
    return xp.cos(xp.exp(xp.sum(xp.reshape(xp.sin(x) @ WEIGHTS, (16, 16, 2)), axis=2)))


def expected(x):
    return np.cos(np.exp((np.sin(x) @ WEIGHTS).reshape(16, 16, 2).sum(2)))


@pytest.fixture
def split(monkeypatch, cache_folder):
    """Compiles a function with each of some backends held to one operator, and the last taking the rest."""

    def compile(function, operators, backends):
        owners = dict(zip(operators, backends, strict=False))
        for name in backends:
            need_backend(name)
            stack = registry.entry(name).stack

            def refusal(self, node, own=stack.refusal):
                return own(self, node) if owners.get(node.op.name, backends[-1]) == self.name else "it is another's"

            monkeypatch.setattr(stack, "refusal", refusal)
            monkeypatch.setattr(stack, "throughput", 0.0)
        return rb.compile(rb.trace(function), backends)

    return compile


def backends_of(model, x):
    return {kernel["backend"] for kernel in model.explain({"x": x}).to_dict()["kernels"]}


@pytest.mark.parametrize(
    "pair",
    [
        *permutations(CPU_BACKENDS, 2),
        *(pytest.param(pair, marks=pytest.mark.gpu) for pair in permutations(["cupy", "tvm-cuda"])),
    ],
    ids=" to ".join,
)
def test_backends_that_share_a_space_copy_nothing_between_them(split, pair):
    model = split(lambda x: xp.sin(x) @ WEIGHTS, ["sin"], pair)
    space, addresses = model.plans.compiler.backends[pair[0]].space, []
    for stop in Stepper(model.context(), {"x": X}):
        assert not isinstance(stop.step, Copy)
        addresses.append((stop.step.backend, space.address(stop.inputs[0]), space.address(stop.outputs[0])))
    (writer, _, written), (reader, read, _) = addresses
    assert (writer, reader, read) == (*pair, written)
    # XLA would silently copy an operand that is not aligned.
    assert read % model.plans.compiler.backends[reader].alignment == 0
    assert relative_error(model(X), np.sin(X) @ WEIGHTS) < 1e-5


def test_one_network_over_opencl_and_every_host_backend(split):
    backends = ["tvm-opencl", "xla", "tvm-cpu", "reference"]
    model = split(network, ["sin", "matmul", "reduce"], backends)
    assert backends_of(model, X) == set(backends)
    for memory in ("auto", "copy"):
        assert relative_error(model.run({"x": X}, memory=memory)["output"], expected(X)) < 1e-5


def test_jax_and_tvm_arrays_are_imported():
    import jax

    from rabbet.backends.tvm.stack import tvm

    model = rb.compile(rb.trace(xp.sin), ["watched"])
    with jax.default_device(jax.devices("cpu")[0]):
        x, y = jax.numpy.asarray(X), tvm.runtime.tensor(X)
    for array in (x, y):
        np.testing.assert_array_equal(model.run({"x": array}, memory="import")["output"], np.sin(X))
    assert launches[0][1] == [x.unsafe_buffer_pointer()]
    model.run({"x": x}, out={"output": y}, memory="import")
    np.testing.assert_array_equal(y.numpy(), np.sin(X))
    with pytest.raises(rb.InputError, match="read-only"):
        model.run({"x": X}, out={"output": x})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.torch
def test_pytorch_tensors_are_imported(dtype):
    torch = pytest.importorskip("torch")
    x, y = (
        torch.ones(4, 3, dtype=getattr(torch, dtype), requires_grad=True),
        torch.empty(3, 4).to(getattr(torch, dtype)),
    )
    model = rb.compile(rb.trace(lambda x: xp.matrix_transpose(x)), ["watched"])
    assert model.run({"x": x}, out={"output": y}, memory="import")["output"] is y
    assert launches[0][1:] == ([x.data_ptr()], [y.data_ptr()]) and (y == 1).all()


@pytest.mark.parametrize("backend", ["tvm-opencl", "reference"])
def test_pyopencl_arrays_stay_on_their_device(backend):
    need_backend("tvm-opencl")
    model, x, y = rb.compile(rb.trace(xp.sin), [backend]), *(rb.empty(X.shape, device="opencl") for _ in range(2))
    x.set(X)
    assert relative_error(model(x).get(), np.sin(X)) < 1e-5
    assert relative_error(model.submit({"x": x.T}).result()["output"].get(), np.sin(X.T)) < 1e-5
    model.run({"x": x}, out={"output": y}, memory="import" if backend == "tvm-opencl" else "auto")
    assert relative_error(y.get(), np.sin(X)) < 1e-5


def test_pyopencl_arrays_of_the_callers_own_context():
    need_backend("tvm-opencl")
    import pyopencl.array

    queue = pyopencl.CommandQueue(pyopencl.Context(rb.empty(1, device="opencl").context.devices))
    model, x = rb.compile(rb.trace(xp.sin), ["tvm-opencl"]), pyopencl.array.to_device(queue, X)
    y = model(x)
    assert y.context == queue.context and relative_error(y.get(), np.sin(X)) < 1e-5
    model.run({"x": y}, out={"output": x})
    assert relative_error(x.get(), np.sin(np.sin(X))) < 1e-5
    with pytest.raises(rb.MemoryImportError, match="another OpenCL context"):
        model.run({"x": x}, memory="import")


@pytest.mark.gpu
def test_one_network_over_cuda_opencl_and_xla_with_pytorch_tensors(split):
    torch = pytest.importorskip("torch")
    backends = ["cupy", "tvm-cuda", "tvm-opencl", "xla"]
    model = split(network, ["matmul", "sin", "reduce"], backends)
    x, y = torch.from_numpy(X).cuda(), torch.empty(16, 16, device="cuda")
    assert backends_of(model, x) == set(backends)
    for _ in range(3):
        assert model.run({"x": x}, out={"output": y.zero_()})["output"] is y
        assert relative_error(y.cpu(), expected(X)) < 1e-5
    assert relative_error(torch.from_dlpack(model(x)).cpu(), expected(X)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["auto", "import", "submit", "bind"])
def test_device_inputs_wait_for_their_producer_whose_stream_stays_current(how):
    import cupy

    model, busy = rb.compile(rb.trace(lambda x: x + 1), ["cupy", "tvm-cuda"]), cupy.ones(1 << 26, "float32")
    x, y = (rb.empty(1024, device="cuda") for _ in range(2))
    call = {
        "submit": lambda: model.submit({"x": x}, out={"output": y}).result(),
        "bind": model.context().bind({"x": x}, {"output": y}).run,
    }.get(how, lambda: model.run({"x": x}, out={"output": y}, memory=how))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for number in range(5):
            for _ in range(20):
                cupy.sin(busy, out=busy)
            x.fill(number)
            call()
            assert cupy.cuda.get_current_stream().ptr == stream.ptr
            assert (y == number + 1).all()
