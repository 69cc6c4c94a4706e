"""The GPU schedules against `reference`. On a machine without a GPU they run on an OpenCL device that is a CPU."""

import shutil
import subprocess

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.cuda import OPTIONS, cuda_source, cuda_target
from rabbet.backends.tvm.gpu.opencl import TvmOpenCL
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.backends.tvm.gpu.schedules.tilings import Problem, tilings
from rabbet.backends.tvm.gpu.target import Target
from rabbet.graph import Kind
from rabbet.lowering.sketches import Reads, form_sketches
from rabbet.lowering.transform import expand_layers
from tests.backends.gpu.cases import CASES, half, separable
from tests.support import need_backend, random, relative_error
from tests.support.rewriting import graph_of

BACKENDS = ["tvm-opencl", pytest.param("tvm-cuda", marks=pytest.mark.gpu)]
EVERY_CASE = [pytest.param(case, id=f"{name}-{i}") for name, cases in CASES.items() for i, case in enumerate(cases)]


def assert_right(backend, function, *inputs, is_open=False):
    network = rb.trace(function)
    shapes = {spec.name: (range(1, 2**31),) * x.ndim for spec, x in zip(network.inputs, inputs, strict=True) if is_open}
    model = rb.compile(network, backends=[backend], shapes=shapes)
    got, want = model(*inputs), rb.compile(network, backends=["reference"])(*inputs)
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, strict=True)
        return
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert relative_error(np.nan_to_num(got), np.nan_to_num(want)) < {2: 1e-3, 4: 2e-6, 8: 1e-15}[want.itemsize]


@pytest.mark.parametrize("case", EVERY_CASE)
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_schedule(backend, is_open, case):
    need_backend(backend)
    assert_right(backend, *case, is_open=is_open)


@pytest.mark.parametrize(
    "limits",
    [Target("opencl", 1, 16, 4096), Target("opencl", 100, 256, 32768)],
    ids=["a small device", "a large device"],
)
def test_schedules_fit_the_device(limits, monkeypatch):
    need_backend("tvm-opencl")
    monkeypatch.setattr(TvmOpenCL, "target", limits)
    side = 9 + limits.units % 7  # Compiled plans are cached by the real device.
    weights = random(3, 3, 40, 36)
    assert_right("tvm-opencl", lambda x: nn.softmax(nn.conv2d(x, weights, padding=1) / 20), random(1, side, 5, 40))


@pytest.mark.parametrize("backend", BACKENDS)
def test_products_quotients_and_roots_are_rounded_as_numpy_rounds_them(backend):
    need_backend(backend)
    x, y = np.abs(random(4096)), random(4096, seed=1)
    model = rb.compile(rb.trace(lambda x, y, z: xp.stack([x * y - z, x / y, x / 0.3, xp.sqrt(x)])), backends=[backend])
    np.testing.assert_array_equal(model(x, y, x * y), [0 * x, x / y, x / np.float32(0.3), np.sqrt(x)])


@pytest.mark.parametrize("shared_bytes", [4096, 49152])
@pytest.mark.parametrize("problem", [Problem(1, 1, 1, 1, 8), Problem(1, 49, 512, 4608, 4), Problem(9, 10**6, 3, 7, 4)])
def test_every_tiling_is_within_the_limits(problem, shared_bytes):
    found = tilings(problem, Target("opencl", 20, 64, shared_bytes))
    assert found
    assert all(x.threads <= 64 and x.shared_elements * problem.itemsize <= shared_bytes for x in found)


def test_a_small_batch_still_fills_a_large_gpu():
    problem = Problem(1, 49, 512, 4608, 4)
    best, *_ = tilings(problem, cuda_target(132))
    assert best.slices > 1
    assert np.prod(best.blocks(problem)) >= 100


def opencl_launches(function, *inputs, **options):
    need_backend("tvm-opencl")
    model = rb.compile(rb.trace(function), backends=["tvm-opencl"], **options)
    return model.explain(dict(zip("x", inputs, strict=True))).plan.launches


@pytest.mark.parametrize("case", CASES["separable"])
def test_a_small_separable_convolution_is_one_kernel(case):
    assert len(opencl_launches(*case)) == 1
    assert len(opencl_launches(*case, fusion=False)) > 1


@pytest.mark.parametrize(
    "rest",
    [
        lambda x: (x, nn.conv2d(x, random(1, 1, 8, 8))),
        lambda x: x + nn.conv2d(x, random(1, 1, 8, 8)),
        lambda x: nn.conv2d(x, random(3, 3, 8, 8)),
        lambda x: nn.conv2d(x, random(1, 1, 4, 8), groups=2),
    ],
    ids=["an output", "a residual", "a wider window", "groups"],
)
def test_a_depthwise_result_that_is_wanted_again_is_stored(rest):
    assert len(opencl_launches(lambda x: rest(nn.depthwise_conv2d(x, random(3, 3, 8, 1))), random(1, 6, 6, 8))) == 2


def test_a_large_separable_convolution_is_worth_two_kernels():
    assert len(opencl_launches(separable(512, 512), random(64, 30, 30, 512))) == 2


def cuda_functions(function, *inputs):
    graph = expand_layers(graph_of(function, *inputs), keep=lambda node: node.op.kind is Kind.ANCHOR)
    sketches = form_sketches(graph, lambda node, position: Reads.VIEW)
    return [write_function(sketch, cuda_target(132, 90)) for sketch in sketches if not sketch.is_view]


def test_large_tensors_are_read_sixteen_bytes_at_a_time():
    (norm,) = cuda_functions(nn.layer_norm, half(1024, 768))
    assert "((uint4*)tensor0)[" in norm.text
    assert "((uint4*)tensor1)[" in norm.text
    assert "tensor0[" not in norm.text


def test_indices_are_64_bit_only_where_they_must_be():
    def doubled(size):
        (function,) = cuda_functions(lambda x: x + x, np.broadcast_to(np.float32(1), size))
        return function.text

    assert "int64_t" not in doubled(2**20)
    assert "int64_t" in doubled(2**32)
    assert "(int64_t)blockIdx.x" in doubled(2**42)


def test_every_schedule_gives_cuda_source_without_a_gpu(tmp_path):
    cases = [case for cases in CASES.values() for case in cases]
    functions = {function.name: function for case in cases for function in cuda_functions(*case)}
    assert len(functions) >= len(cases)
    # Where CUDA's compiler is installed, it has the last word.
    if shutil.which("nvcc"):
        (tmp_path / "kernels.cu").write_text(cuda_source(list(functions.values())))
        subprocess.run(["nvcc", "-ptx", "-arch=compute_90a", *OPTIONS, "kernels.cu"], cwd=tmp_path, check=True)
