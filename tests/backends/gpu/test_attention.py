"""Attention in halves on tensor cores, and attention of few queries on any GPU."""

import shutil
import subprocess

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.cuda import OPTIONS, cuda_source, cuda_target
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.lowering.sketches import Sketch
from tests.backends.gpu.cases import half
from tests.support import need_backend, random, relative_error
from tests.support.rewriting import graph_of

# The batch, the queries, the keys, and the depths of keys and of values.
SIZES = [
    (2, 49, 49, 32, 32), (2, 70, 130, 30, 36), (2, 5, 64, 16, 7), (2, 129, 3, 128, 24), (1, 200, 333, 40, 40),
    (2, 64, 192, 80, 128), (2, 90, 77, 8, 96), (70, 256, 129, 64, 64), (140, 128, 70, 128, 16),
    (1, 70, 520, 64, 64), (1, 30, 1000, 20, 128),
]  # fmt: skip
MASKS = {
    "none": lambda batch, queries, keys: {},
    "a bias": lambda batch, queries, keys: {"mask": random(1, 4, queries, keys)},
    "padding": lambda batch, queries, keys: {"mask": np.arange(keys) <= np.arange(batch)[:, None, None, None] * 7 + 1},
    "a window": lambda batch, queries, keys: {"causal": True, "offset": keys // 2, "window": keys + queries // 2},
    "a narrow window": lambda batch, queries, keys: {"causal": True, "window": 20, "nan_to_zero": True},
}


def operands_of(batch, queries, keys, depth, width):
    shapes = (queries, 4, depth), (keys, 2, depth), (keys, 2, width)
    return [random(batch, *shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_attention_of_fixed_sizes_and_any_depth(sizes, mask):
    precision, tolerance = ("bfloat16", 1e-2) if mask == "padding" else ("float16", 2e-3)
    options, operands = MASKS[mask](*sizes[:3]) | {"nan_to_zero": True}, operands_of(*sizes)
    network = rb.trace(lambda q, k, v: nn.attention(q, k, v, **options))
    model = rb.compile(network, ["tvm-cuda"], precision=precision)
    assert relative_error(model(*operands), rb.compile(network, ["reference"])(*operands)) < tolerance
    assert any("_queries<" in code.source() for plan in model.plans for code in plan.code)


@pytest.mark.parametrize(
    ("backend", "queries", "dtype"),
    [
        ("tvm-opencl", 3, "float32"),
        *(
            pytest.param("tvm-cuda", *case, marks=pytest.mark.gpu)
            for case in [(3, "float32"), (40, "float32"), (40, "float16")]
        ),
    ],
)
@pytest.mark.parametrize("depth", [8, 12])
def test_values_that_are_not_finite_show_as_in_plain_sums(backend, queries, dtype, depth):
    need_backend(backend)
    q, k, v = (x.astype(dtype) for x in operands_of(2, queries, 7, depth, depth))
    seen = np.ones((queries, 7), bool)
    v[0, 6, 1, 5], v[1, 2, 0, 1], q[:, 1, :, 0], seen[2] = np.inf, np.nan, np.nan, False
    network = rb.trace(lambda q, k, v, seen: nn.attention(q, k, v, seen, nan_to_zero=True))
    wanted = rb.compile(network, ["reference"])(q, k, v, seen)
    assert np.isinf(wanted).any() and np.isnan(wanted[0, 1:3, 2:, 5]).all()
    np.testing.assert_allclose(rb.compile(network, [backend])(q, k, v, seen), wanted, atol=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("queries", [1, 40])
def test_keys_that_blocks_share_out_may_be_hidden_or_not_finite(queries, dtype):
    q, k, v = (x.astype(dtype) for x in operands_of(3, queries, 2100, 32, 32))
    seen = np.arange(2100) >= np.array([0, 2000, 2100])[:, None, None, None]
    v[0, 1500, 1, 5], v[2, 2099, 0, 1], k[1, 2050, 0, 0] = np.inf, np.nan, np.nan
    network = rb.trace(lambda q, k, v, seen: nn.attention(q, k, v, seen, nan_to_zero=True))
    wanted = rb.compile(network, ["reference"])(q, k, v, seen)
    tolerance = {"float32": 1e-6, "float16": 1e-3}[dtype]
    np.testing.assert_allclose(rb.compile(network, ["tvm-cuda"])(q, k, v, seen), wanted, atol=tolerance)


@pytest.mark.gpu
def test_a_long_cache_is_read_as_far_as_it_is_in_use():
    (q, k, v), sinks = operands_of(1, 1, 5000, 64, 64), random(4)
    network = rb.trace(lambda q, k, v, n: nn.attention(q, k, v, causal=True, offset=n, window=4000, sinks=sinks))
    model, reference = (rb.compile(network, [backend]) for backend in ("tvm-cuda", "reference"))
    for length in np.array([[0], [130], [1023], [1024], [4999]]):
        np.testing.assert_allclose(model(q, k, v, length), reference(q, k, v, length), atol=1e-6)


def function_of(attend, *inputs, capability=90):
    return write_function(Sketch(graph_of(attend, *inputs)), cuda_target(132, capability))


@pytest.mark.parametrize(
    ("view", "capability", "is_grouped"),
    [
        (lambda x: x, 90, True),
        (lambda x: x[..., 8:48], 90, True),
        (lambda x: x, 80, False),
        (lambda x: x[..., 4:44], 90, False),
        (lambda x: x[..., ::2], 90, False),
        (lambda x: xp.permute_dims(x, (0, 3, 2, 1)), 90, False),
    ],
    ids=["whole", "a slice", "an older card", "not aligned", "strided", "transposed"],
)
def test_warp_groups_take_what_can_be_copied_in_whole_vectors(view, capability, is_grouped):
    function = function_of(lambda x: nn.attention(*[view(x)] * 3), half(2, 64, 3, 64), capability=capability)
    assert ("score_as_group<" in function.text) == is_grouped


def test_the_source_is_written_without_a_gpu(tmp_path):
    halves = ([x.astype(np.float16) for x in operands_of(*sizes)] for sizes in SIZES[1::2])
    functions = [function_of(lambda q, k, v: nn.attention(q, k, v, causal=True, nan_to_zero=True), *x) for x in halves]
    assert all("attend" in function.text for function in functions)
    # Where CUDA's compiler is installed, it has the last word.
    if shutil.which("nvcc"):
        (tmp_path / "kernels.cu").write_text(cuda_source(functions))
        subprocess.run(["nvcc", "-ptx", "-arch=compute_90a", *OPTIONS, "kernels.cu"], cwd=tmp_path, check=True)
