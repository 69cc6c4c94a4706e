"""Products of floats at fixed sizes on tensor cores. Those of float32 are as exact as plain ones."""

import shutil
import subprocess

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.cuda import OPTIONS, cuda_source, cuda_target
from rabbet.backends.tvm.gpu.schedules.mma import packing, tilings
from rabbet.backends.tvm.gpu.schedules.mma.tilings import Gemm, MmaTiling
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.lowering.sketches import Sketch
from tests.support import random, relative_error
from tests.support.rewriting import graph_of


def conv(shape, weights, **options):
    w = random(*weights) / np.float32(np.prod(weights[:-1]) ** 0.5)
    return lambda x: nn.relu(nn.conv(x, w, random(w.shape[-1]), **options)), random(*shape)


def residual(shape):
    w = random(shape[-1], shape[-1]) / 8
    return lambda x: xp.permute_dims(nn.gelu(x @ w) + x, (1, 0, 2)), random(*shape)


CASES = {
    "3x3": conv((2, 7, 6, 32), (3, 3, 32, 40), padding=1),
    "stem": conv((1, 19, 17, 3), (7, 7, 3, 16), stride=2, padding=3),
    "ragged": conv((1, 5, 9, 58), (1, 1, 58, 58)),
    "odd and dilated": conv((1, 9, 8, 7), (3, 2, 7, 13), dilation=2),
    "groups": conv((2, 6, 6, 72), (3, 3, 24, 72), padding=1, stride=2, groups=3),
    "1d": conv((3, 30, 8), (5, 8, 8), padding=4),
    "3d": conv((1, 3, 5, 4, 12), (3, 1, 2, 12, 18), padding=1),
    "residual": residual((3, 11, 96)),
}
TILINGS = {
    "alone": MmaTiling(32, 32, 2, 2),
    "sliced": MmaTiling(16, 24, 1, 2, slices=3, ahead=2),
    "one group": MmaTiling(16, 48, 4, grouped=True),
    "two groups": MmaTiling(16, 128, 8, grouped=True),
}


@pytest.fixture
def force(monkeypatch, tmp_path):
    """A function that makes every product take a tiling of `TILINGS`, or its own for None."""
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    ranked = tilings.tilings

    def only(name):
        def forced(gemm, target):
            if TILINGS[name].grouped and not target.warp_groups:
                pytest.skip("this card has no warp groups")
            return [TILINGS[name]]

        monkeypatch.setattr(tilings, "tilings", forced if name else ranked)

    return only


def run(function, x, **options):
    model = rb.compile(rb.trace(function), ["tvm-cuda"], **options)
    result = model(x)
    assert any("add_floats" in x.source() or "add_halves" in x.source() for plan in model.plans for x in plan.code)
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("precision", "tiling"),
    [*(("float32", x) for x in (None, *TILINGS)), ("float16", None), ("float16", "sliced"), ("bfloat16", "alone")],
)
def test_results_are_right_and_nan_keeps_to_its_windows(precision, tiling, case, force):
    force(tiling)
    function, x = CASES[case]
    x = x.copy()
    x[0, ..., 2, 0] = np.nan
    got, want = run(function, x, precision=precision), rb.compile(rb.trace(function), ["reference"])(x)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    tolerance = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}[precision]
    assert relative_error(np.nan_to_num(got), np.nan_to_num(want)) < tolerance


def powers(low, high, *shape):
    return (10 ** np.random.default_rng(sum(shape)).uniform(low, high, shape)).astype(np.float32)


DATA = {
    "normal": lambda x, w: (x, w),
    "positive": lambda x, w: (abs(x), abs(w)),
    "a large mean": lambda x, w: (x + 1000, w),
    "wide-ranging": lambda x, w: (x * powers(-30, 30, *x.shape), w * powers(-30, 3, *w.shape)),
    "rows of any size": lambda x, w: (x * powers(-36, 35, len(x), 1), w),
    "columns of any size": lambda x, w: (x * 1e10, w * powers(-40, 3, w.shape[1])),
    "channels that cancel": lambda x, w: (x / (scales := powers(-30, 3, len(w))), w * scales[:, None]),
    "subnormal": lambda x, w: (x * np.float32(1e-41), w * 1e4),
    "nearly the greatest": lambda x, w: (np.sign(x) * np.finfo(np.float32).max, w * 1e-4),
}


def error(got, x, w):
    """Against float64, with each result held to the size of its own terms."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    return np.sqrt(np.mean((got - x @ w) ** 2 / (x**2 @ w**2)))


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [32, 96, 2304])
@pytest.mark.parametrize("tiling", ["alone", "two groups"])
@pytest.mark.parametrize("data", DATA)
def test_float32_errs_at_most_twice_as_much_as_plain_sums(data, tiling, depth, force):
    force(tiling)
    x, w = DATA[data](random(64, depth), random(depth, 48, seed=1))
    assert error(run(lambda x: x @ w, x), x, w) <= 2 * error(x @ w, x, w)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ["sliced", "two groups"])
def test_infinities_and_nan_come_out_as_from_plain_sums(tiling, force):
    force(tiling)
    x, w = random(32, 80), random(80, 24, seed=1)
    w[3, :4], w[:, 8] = (0, 1, 1e-44, -60000), 4
    x[0, 3], x[1, 3], x[2, 70], x[3, [5, 50]], x[4, [5, 6]], x[5, 9] = np.inf, -np.inf, np.nan, np.inf, -np.inf, 3e38
    x.view(np.uint32)[6, 1] = 0x7F800001
    with np.errstate(all="ignore"):
        want = (x.astype(np.float64)[:, :, None] * w).sum(axis=1).astype(np.float32)
    np.testing.assert_allclose(run(lambda x: x @ w, x), want, rtol=1e-6, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ["alone", "one group"])
def test_float32_times_the_identity_keeps_every_bit(tiling, force):
    force(tiling)
    x = random(40, 64) * powers(-15, 15, 40, 64)
    np.testing.assert_array_equal(run(lambda x: x @ np.eye(64, dtype=np.float32)[::-1], x), x[:, ::-1])
    w = random(64, 64) * powers(-15, 3, 64, 64)
    np.testing.assert_array_equal(run(lambda x: x @ w, np.eye(64, dtype=np.float32)), w)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [16, 96, 576])
@pytest.mark.parametrize("tiling", ["alone", "two groups"])
def test_float32_neither_shrinks_nor_grows_on_average(tiling, depth, force):
    force(tiling)
    x, w = np.maximum(random(256, depth), 0), random(depth, 128, seed=1)
    want = x.astype(np.float64) @ w
    assert abs(np.vdot(run(lambda x: x @ w, x) - want, want) / np.vdot(want, want)) < 1.5e-8


def plain_attention(q, k, v, bias):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) * q.dtype.type(0.125) + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), v, optimize=True)


def attend(*operands):
    model = rb.compile(rb.trace(lambda q, k, v, bias: nn.attention(q, k, v, bias, scale=0.125)), ["tvm-cuda"])
    result = model(*operands)
    assert any("attend_floats<" in code.source() for plan in model.plans for code in plan.code)
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("scales", [(1, 1, 1), (4, 4, 1e30), (1e-34, 1e34, 1e-36)])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(49, 49, 32, 32), (70, 300, 40, 7), (16, 64, 112, 112), (20, 290, 112, 112)]
)
def test_attention_in_float32_errs_at_most_twice_as_much_as_plain_sums(queries, keys, depth, width, scales):
    shapes = (queries, 2, depth), (keys, 2, depth), (keys, 2, width)
    operands = [random(2, *shapes[i], seed=i) * np.float32(scale) for i, scale in enumerate(scales)]
    operands.append(random(1, 2, queries, keys))
    want = plain_attention(*(x.astype(np.float64) for x in operands))
    assert np.linalg.norm(attend(*operands) - want) <= 2 * np.linalg.norm(plain_attention(*operands) - want)


@pytest.mark.gpu
def test_attention_in_float32_has_the_infinities_and_nan_of_plain_sums():
    (q, k, v), bias = (random(3, 40, 1, 32, seed=i) for i in range(3)), random(3, 1, 40, 40)
    q[0, 1, 0, 2], q[0, 2, 0, 2], k[1, 35, 0, 0], v[2, 7, 0, :3] = np.nan, np.inf, np.inf, (np.inf, -np.inf, np.nan)
    bias[0, 0, 5], bias[0, 0, 6, :33] = -np.inf, -np.inf
    with np.errstate(all="ignore"):
        want = plain_attention(*(x.astype(np.float64) for x in (q, k, v, bias)))
    np.testing.assert_allclose(attend(q, k, v, bias), want, atol=2e-6)


def sum_of_parts(w):
    return sum(part.astype(np.float64) for part in packing.split(w)) / packing.WEIGHT_SCALE


def test_three_parts_add_up_to_a_weight_or_half_a_step_more():
    w = random(1000) * powers(-45, 3, 1000)
    steps = (sum_of_parts(w) - w) / np.spacing(w)
    assert steps.min() == 0 and steps.max() == np.median(steps) == 0.5
    np.testing.assert_array_equal(sum_of_parts(integers := np.arange(-65536, 65537, dtype=np.float32)), integers)


@pytest.mark.parametrize(("weight", "taken"), [(65536, True), (7e4, False), (np.inf, False), (np.nan, False)])
def test_weights_whose_parts_could_overflow_are_not_split(weight, taken):
    w = random(32, 32)
    w[5, 6] = weight
    assert tilings.takes(graph_of(lambda x: x @ w, w).nodes[0]) == taken


@pytest.mark.parametrize("gemm", [Gemm(1, 1, 1, 1, 2, 2), Gemm(64, 10**6, 2, 9, 2, 2), Gemm(1, 16, 8, 1, 10**5, 4)])
def test_any_product_has_a_tiling(gemm):
    assert tilings.tilings(gemm, cuda_target(108, 80))


def test_the_source_is_written_without_a_gpu(tmp_path):
    sketch = Sketch(graph_of(lambda x: x @ random(200, 40), random(50, 200)))
    functions = [write_function(sketch, cuda_target(132, 90), vars(tiling)) for tiling in TILINGS.values()]
    assert all(x.text.index("tensor1") < x.text.index("await_inputs") < x.text.rindex("tensor0") for x in functions)
    # Where CUDA's compiler is installed, it has the last word.
    if shutil.which("nvcc"):
        (tmp_path / "kernels.cu").write_text(cuda_source(functions))
        subprocess.run(["nvcc", "-ptx", "-arch=compute_90a", *OPTIONS, "kernels.cu"], cwd=tmp_path, check=True)
