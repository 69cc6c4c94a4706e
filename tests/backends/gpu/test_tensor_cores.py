"""Products on tensor cores: those of integers give the bits that `reference` gives."""

import shutil
import subprocess

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.cuda import OPTIONS, TvmCuda, cuda_source, cuda_target
from rabbet.backends.tvm.gpu.schedules import tensor_cores, versions
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.frontend.nn.quantized.affine import requantize
from rabbet.lowering.sketches import Sketch
from tests.support import random, relative_error
from tests.support.rewriting import graph_of


def conv(shape, weights, dtype="int8", zero=-128, stride=1, padding=(0, 0), gap=1, w_dtype="int8"):
    w, rank = random(*weights, dtype=w_dtype), len(shape) - 2
    zeros = np.array(zero, dtype), np.array(128 * (w_dtype == "uint8"), w_dtype)
    geometry = {"strides": (stride,) * rank, "padding": (padding,) * rank, "dilation": (gap,) * rank, "groups": 1}
    return lambda x: nn.integer_conv(x, w, *zeros, **geometry), random(*shape, dtype=dtype)


def matmul(shape, columns, dtype="uint8", zero=3):
    w = random(*[1] * (len(shape) - 2), shape[-1], columns, dtype="int8")
    return lambda x: nn.integer_matmul(x, w, np.array(zero, dtype), np.int8(0)), random(*shape, dtype=dtype)


def requantized(function, x):
    def layer(x):
        sums = function(x) + random(x.shape[-1], dtype="int8").astype(np.int32)
        factors = np.abs(random(x.shape[-1])) / 2048
        return xp.maximum(requantize(sums, factors, np.int32(-5), dtype=x.dtype), x)

    return layer, x


def with_residual(function, x):
    def layer(x):
        other = xp.max(xp.stack([x, -x]), axis=0)
        return xp.astype(xp.clip((function(x) >> 10) + other, -128, 127), xp.int8)

    return layer, x


CASES = {
    "3x3": conv((2, 14, 14, 128), (3, 3, 128, 192), padding=(1, 1)),
    "1x1": conv((4, 8, 8, 64), (1, 1, 64, 64)),
    "stem": conv((2, 33, 31, 3), (7, 7, 3, 32), stride=2, padding=(3, 3)),
    "24 channels": conv((1, 9, 9, 24), (1, 1, 24, 40), "uint8", 7),
    "dilated": conv((1, 12, 13, 12), (3, 3, 12, 21), "uint8", 200, padding=(0, 2), gap=2, w_dtype="uint8"),
    "odd and dilated": conv((2, 12, 13, 19), (3, 2, 19, 8), zero=77, padding=(3, 1), gap=2),
    "1d": conv((3, 50, 6), (5, 6, 16), zero=0, stride=3, padding=(2, 1)),
    "matmul": matmul((2, 37, 384), 100),
    "one row": matmul((1, 77), 5, "int8", 0),
    "epilogue": requantized(*conv((2, 16, 16, 32), (3, 3, 32, 32), padding=(1, 1))),
    "residual": with_residual(*conv((3, 9, 7, 128), (1, 1, 128, 128))),
    "deep": matmul((70, 5000), 130),
}


def assert_exact(function, x):
    model, reference = (rb.compile(rb.trace(function), backends=[name]) for name in ("tvm-cuda", "reference"))
    np.testing.assert_array_equal(model(x), reference(x), strict=True)
    assert_on_tensor_cores(model)


def assert_on_tensor_cores(model):
    assert any("sum_tile" in code.source() for plan in model.plans for code in plan.code)


def open_runs(function, x, **options):
    """What one plan and `reference` give, for an input and for others that differ in all but their channels."""
    network, shapes = rb.trace(function), {"x": (*[range(1, 2**31)] * (x.ndim - 1), x.shape[-1])}
    model, reference = rb.compile(network, ["tvm-cuda"], shapes=shapes, **options), rb.compile(network, ["reference"])
    for y in (x, x[:1, ..., 1:, :], np.pad(x, [(1, 0), *[(3, 8)] * (x.ndim - 2), (0, 0)], "wrap")):
        yield model(y), reference(y)
    assert_on_tensor_cores(model)


@pytest.fixture(params=["as the card is", "without warp groups"])
def cores(request, monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    if request.param == "without warp groups":
        monkeypatch.setattr(TvmCuda, "target", cuda_target(108, 80))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_sums_are_exact(case, cores):
    assert_exact(*CASES[case])


@pytest.fixture(params=["narrow", "wide"])
def indices(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(versions, "NARROW", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["3x3", "stem", "dilated", "odd and dilated", "1d", "matmul", "epilogue"])
def test_sums_of_open_sizes_are_exact(case, cores, indices):
    for got, want in open_runs(*CASES[case]):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "shape", "weights", "options"),
    [
        ("float16", (2, 9, 8, 64), (3, 3, 64, 136), {"padding": 1}),
        ("bfloat16", (2, 9, 8, 24), (1, 1, 24, 40), {}),
        ("float16", (2, 19, 17, 3), (7, 7, 3, 32), {"stride": 2, "padding": 3}),
        ("bfloat16", (2, 9, 12, 5), (3, 2, 5, 7), {"stride": 2, "padding": "same"}),
        ("float16", (2, 12, 13, 6), (3, 3, 6, 21), {"dilation": 2}),
        ("float16", (3, 30, 7), (5, 7, 16), {"dilation": 3, "padding": 4}),
    ],
)
def test_halves_of_open_sizes_are_right_and_keep_nan_to_its_windows(precision, shape, weights, options, cores, indices):
    x, w = random(*shape), random(*weights) / np.float32(np.prod(weights[:-1]) ** 0.5)
    x[0, ..., 6, 0] = np.nan
    for got, want in open_runs(
        lambda x: nn.relu(nn.conv(x, w, random(w.shape[-1]), **options)), x, precision=precision
    ):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
        assert relative_error(np.nan_to_num(got), np.nan_to_num(want)) < {"float16": 1e-3, "bfloat16": 1e-2}[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(1, 6))
@pytest.mark.parametrize("case", ["3x3", "stem", "residual"])
def test_every_arrangement_is_exact(case, rank, cores, monkeypatch):
    ranked = tensor_cores.warp_tilings
    monkeypatch.setattr(tensor_cores, "warp_tilings", lambda problem, target: [ranked(problem, target)[rank]])
    assert_exact(*CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "zero"), [("int8", -5), ("int8", 0), ("uint8", 131)])
def test_requantizing_rounds_halves_to_even_and_saturates(dtype, zero):
    sums = np.int32([*range(-600, 600), -(2**31), 2**31 - 1])
    network = rb.trace(lambda x: requantize(x, np.float32(0.25), np.int32(zero), dtype=np.dtype(dtype)))
    want = np.clip(np.rint(sums / 4) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    np.testing.assert_array_equal(rb.compile(network, backends=["tvm-cuda"])(sums), want, strict=True)


@pytest.mark.parametrize(("capability", "architecture"), [(80, "compute_80"), (90, "compute_90a")])
def test_the_source_is_written_without_a_gpu(capability, architecture, tmp_path):
    graphs = [graph_of(*CASES[case]) for case in ("3x3", "stem", "matmul")]
    functions = [write_function(Sketch(graph), cuda_target(132, capability)) for graph in graphs]
    assert all("sum_tile<" in x.text and 0 < x.dynamic_bytes <= 99 * 1024 for x in functions)
    # Where CUDA's compiler is installed, it has the last word.
    if shutil.which("nvcc"):
        (tmp_path / "kernels.cu").write_text(cuda_source(functions))
        subprocess.run(["nvcc", "-ptx", f"-arch={architecture}", *OPTIONS, "kernels.cu"], cwd=tmp_path, check=True)


def test_the_zero_point_is_taken_off_before_the_sums_start():
    function, x = matmul((2, 70), 3, zero=9)
    (node,) = graph_of(function, x).nodes
    starts = tensor_cores.packed(node, cuda_target(132, 90))[128 * 128 :].view(np.int32)
    np.testing.assert_array_equal(x.astype(np.int32) @ node.inputs[1].data + starts[:3], np.asarray(function(x)))


def test_weights_with_another_zero_point_are_left_to_the_general_schedule():
    w = random(8, 8, dtype="uint8")
    graph = graph_of(lambda x: nn.integer_matmul(x, w, np.uint8(0), np.uint8(131)), w)
    assert not tensor_cores.takes(graph.nodes[0])
