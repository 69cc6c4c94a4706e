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
