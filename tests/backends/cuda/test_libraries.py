"""Every way that `cupy` has to compute a layer, against `reference`."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.cupy import Cupy
from rabbet.backends.cupy.tactics.capabilities import Capabilities
from tests.runtime import processes
from tests.support import random, relative_error

pytestmark = pytest.mark.gpu

TOLERANCES = {"float32": 1e-5, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2e-2}


def conv(shape, weights, activation=lambda y: y, **options):
    w = random(*weights) / np.float32(np.prod(weights[:-1]) ** 0.5)
    return lambda x: activation(nn.conv(x, w, random(weights[-1]), **options)), [shape]


def linear(shape, columns, activation=lambda y: y):
    w = random(shape[-1], columns) / np.float32(shape[-1] ** 0.5)
    return lambda x: activation(nn.linear(x, w, random(columns))), [shape]


def packed_attention(x, mask):
    q, k, v = (xp.reshape(x @ (random(64, 64, seed=seed) / 8), (2, 37, 2, 32)) for seed in range(3))
    return nn.attention(q, k, v, xp.where(mask > -1, 0, xp.asarray(np.finfo(np.float32).min)))


CASES = {
    "3x3": conv((2, 14, 14, 32), (3, 3, 32, 64), nn.relu, padding=1),
    "1x1 relu6": conv((2, 14, 14, 24), (1, 1, 24, 48), lambda y: nn.relu6(4 * y)),
    "1x1 strided": conv((2, 14, 14, 32), (1, 1, 32, 64), stride=2),
    "uneven padding": conv((1, 10, 10, 16), (3, 3, 16, 16), nn.silu, stride=2, padding="same"),
    "dilated": conv((1, 17, 15, 16), (3, 3, 16, 16), nn.sigmoid, dilation=2),
    "clipped": conv((1, 9, 9, 16), (3, 3, 16, 16), lambda y: xp.clip(y, -0.5, 1.0)),
    "at most": conv((1, 9, 9, 16), (1, 1, 16, 16), lambda y: xp.minimum(y, 0.5)),
    "at least": conv((1, 9, 9, 16), (3, 3, 16, 16), lambda y: xp.maximum(y, -0.5)),
    "odd channels": conv((1, 9, 9, 13), (3, 3, 13, 21), nn.relu),
    "grouped": conv((2, 9, 9, 32), (3, 3, 8, 32), nn.relu, groups=4, padding=1),
    "depthwise": conv((2, 9, 9, 32), (3, 3, 1, 32), nn.relu6, groups=32, padding=1),
    "stem": conv((2, 3, 33, 32), (7, 7, 3, 32), nn.relu, stride=2, padding=3, channels_first=True),
    "relu6 stem": conv((2, 32, 32, 3), (3, 3, 3, 32), nn.relu6, stride=2, padding="same"),
    "grey stem": conv((1, 12, 12, 1), (5, 5, 1, 8), nn.relu, padding=2),
    "patches": conv((2, 32, 32, 3), (16, 16, 3, 48), stride=16),
    "1d": conv((2, 50, 16), (5, 16, 32), nn.gelu, padding=2),
    "3d": conv((1, 5, 6, 7, 8), (3, 3, 3, 8, 16), nn.relu, padding=1),
    "residual": (
        lambda x: nn.relu(nn.conv2d(x, random(3, 3, 16, 16) / 12, random(16), padding=1) + x),
        [(2, 8, 8, 16)],
    ),
    "linear gelu": linear((2, 37, 64), 128, nn.gelu),
    "linear odd": linear((1, 33), 7, nn.relu),
    "linear residual": (lambda x: x + nn.linear(x, random(32, 32) / 6, random(32)), [(2, 5, 32)]),
    "wide residual": (lambda x, y: y + nn.linear(x, random(32, 24) / 6, random(24)), [(2, 50, 32), (2, 50, 24)]),
    "gated": (lambda x: nn.silu(x @ (random(64, 96) / 8)) * nn.relu(x @ (random(64, 96, seed=1) / 8)), [(3, 40, 64)]),
    "gated by an input": (
        lambda x, y: nn.relu(nn.linear(x, random(32, 24) / 6, random(24))) * nn.sigmoid(y),
        [(50, 32), (50, 24)],
    ),
    "scaled": (lambda x, y: nn.relu(x @ y * 0.25), [(40, 32), (32, 24)]),
    "batched": (lambda x, y: nn.relu(x @ y), [(2, 3, 17, 16), (2, 3, 16, 9)]),
    "stretched batches": (lambda x, y: x @ y, [(2, 1, 8, 16), (1, 3, 16, 8)]),
    "one left matrix": (lambda x, y: x @ y, [(1, 8, 16), (3, 16, 8)]),
    "attention": (lambda q, k, v: nn.attention(q, k, v), [(2, 19, 4, 64), (2, 70, 4, 64), (2, 70, 4, 64)]),
    "one query": (lambda q, k, v: nn.attention(q, k, v), [(2, 1, 4, 64), (2, 70, 2, 64), (2, 70, 2, 64)]),
    "causal": (lambda q, k, v: nn.attention(q, k, v, causal=True), [(1, 40, 4, 32), (1, 40, 2, 32), (1, 40, 2, 32)]),
    "masked": (packed_attention, [(2, 37, 64), (2, 1, 1, 37)]),
}


def both(function, inputs, precision):
    network = rb.trace(function)
    model = rb.compile(network, backends=["cupy"], precision=precision)
    return model, model(*inputs), rb.compile(network, backends=["reference"])(*inputs)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_layers_run_in_the_libraries(case, precision):
    function, shapes = CASES[case]
    inputs = {
        name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(zip(names(function), shapes, strict=True))
    }
    model, got, want = both(function, inputs.values(), precision)
    assert relative_error(got, want) < TOLERANCES[precision]
    kernels = [kernel["name"] for kernel in model.explain(inputs).to_dict()["kernels"]]
    assert not [name for name in kernels if "CuPy" in name and name.startswith(("conv", "matmul", "attention"))]


def names(function):
    return [spec.name for spec in rb.trace(function).inputs]


@pytest.mark.parametrize("case", ["3x3", "1x1 relu6", "stem", "relu6 stem", "residual", "linear residual"])
def test_every_tactic_agrees(case, monkeypatch, tmp_path):
    function, shapes = CASES[case]
    tactics, tried = Capabilities.tactics, set()
    for position in range(6):

        def only_one(*arguments, position=position):
            found = list(tactics(*arguments))
            tried.add(found[position % len(found)].name)
            return [found[position % len(found)]]

        monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / str(position)))
        monkeypatch.setattr(Capabilities, "tactics", only_one)
        _, got, want = both(function, [random(*shape) for shape in shapes], "float16")
        assert relative_error(got, want) < TOLERANCES["float16"]
    assert len(tried - {"loop"}) > 1


@pytest.mark.parametrize("case", ["3x3", "1x1 relu6", "stem", "masked"])
def test_everything_runs_without_cudnn(case, monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Cupy, "capabilities", Capabilities("float16", capability=80, cudnn=False))
    function, shapes = CASES[case]
    _, got, want = both(function, [random(*shape) for shape in shapes], "float16")
    assert relative_error(got, want) < TOLERANCES["float16"]


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("activation", [nn.relu, nn.relu6])
@pytest.mark.parametrize(("window", "channels"), [(1, 64), (3, 64), (1, 1), (1, 5), (3, 6)])
def test_fused_activations_pass_nan_on(window, channels, activation, precision):
    function, (shape,) = conv((2, 14, 14, channels), (window, window, channels, channels), activation)
    x = random(*shape)
    x[1, 5, 5, 0] = np.nan
    _, got, want = both(function, [x], precision)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
@pytest.mark.parametrize(("window", "channels", "gap"), [(1, 64, 1), (3, 64, 1), (2, 7, 2), (3, 6, 1)])
def test_infinities_pass_through_a_product(window, channels, gap, precision):
    function, (shape,) = conv((1, 9, 9, channels), (window, window, channels, channels), dilation=gap, padding=1)
    x = random(*shape)
    x[0, 5, 5, 0] = np.inf
    _, got, want = both(function, [x], precision)
    np.testing.assert_array_equal(*(np.where(np.isfinite(y), 0, y) for y in (got, want)))


@pytest.mark.parametrize("window", [None, 1, 3])
def test_float32_is_not_rounded_to_tf32(window):
    identity = np.eye(128, dtype=np.float32)
    weights = identity if window is None else np.pad(identity[None, None], [(window // 2,) * 2] * 2 + [(0, 0)] * 2)
    x = np.full((1, 16, 8, 128), 1024.5, np.float32)
    _, got, _ = both(lambda x: nn.conv2d(x, weights, padding="same") if window else x @ weights, [x], "float32")
    np.testing.assert_array_equal(got, x)


@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -np.inf])
def test_a_query_that_sees_no_key(hidden):
    mask = np.where(np.tri(16, k=-1, dtype=bool), np.float32(0), np.float32(hidden))
    x = random(1, 16, 2, 32)
    _, got, want = both(lambda x, mask: nn.attention(x, x, x, mask, nan_to_zero=True), [x, mask], "float16")
    assert relative_error(got, want) < TOLERANCES["float16"]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("depth", "columns", "activation"), [(768, 256, nn.gelu), (33, 7, nn.relu), (4096, 8, xp.abs)])
def test_one_plan_has_an_algorithm_for_any_number_of_rows(depth, columns, activation, precision):
    function, _ = linear((1, depth), columns, activation)
    model = rb.compile(rb.trace(function), precision=precision, shapes={"x": (range(1, 2**31), depth)})
    x = random(3000, depth)
    want = rb.compile(rb.trace(function), ["reference"])(x)
    for rows in (*range(1, 70), *range(70, 3000, 97)):
        error = np.linalg.norm(model(x[:rows]) - want[:rows])
        assert error < TOLERANCES[precision] * np.linalg.norm(want[: max(rows, 16)]), rows
    (plan,) = model.plans
    assert any("cublaslt" in launch.name for launch in plan.launches)


def test_float64_products_are_summed_in_float64():
    x, w = random(33, 64, dtype="float64"), random(64, 7, dtype="float64")
    model, got, want = both(lambda x: x @ w, [x], "float32")
    assert relative_error(got, want) < 1e-14
    assert [kernel["name"] for kernel in model.explain({"x": x}).to_dict()["kernels"]] == ["matmul (cublaslt)"]


def test_only_generating_a_kernel_imports_tvm(monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    code = """
        import sys
        x = np.linspace(-1, 1, 64, dtype="float32").reshape(8, 8)
        for function in (lambda x: nn.relu(x @ x), lambda x: nn.silu(x @ x)):
            got = rb.compile(rb.trace(function), backends=["cupy"])(x)
            np.testing.assert_allclose(got, np.asarray(function(xp.asarray(x))), atol=1e-6)
            print("tvm" in sys.modules)
    """
    cold, warm = (processes.run(code).split() for _ in range(2))
    assert (cold, warm) == (["False", "True"], ["False", "False"])
