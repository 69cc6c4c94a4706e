"""One plan on a GPU for many shapes."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.gpu.backend import GpuBackend
from rabbet.backends.tvm.gpu.schedules import versions
from rabbet.graph import dims
from rabbet.lowering.plan import Copy, Launch, Loop, flattened
from tests.support import need_backend, random, relative_error

ANY = range(1, 2**31)
CUDA = ["cupy", "tvm-cuda"]
DEVICES = [
    pytest.param(["tvm-opencl"], id="opencl", marks=pytest.mark.gpu(needed=False)),
    pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
]
TOLERANCES = {"float32": 2e-6, "float16": 3e-3, "bfloat16": 2e-2}


def weights(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(np.prod(shape[:-1]) ** 0.5)


def both(function, backends, shapes, **options):
    need_backend(backends[0])
    network = rb.trace(function)
    return rb.compile(network, backends, shapes=shapes, **options), rb.compile(network, ["reference"])


def sources(model):
    return "\n".join(code.source() or "" for plan in model.plans for code in plan.code)


def encoder(x):
    heads = xp.reshape(nn.linear(x, weights(32, 96), random(96)), (x.shape[0], -1, 3, 2, 16))
    mixed = nn.attention(*(heads[:, :, n] for n in range(3)), x[:, None, None, :, 0])
    x = nn.layer_norm(x + xp.reshape(mixed, x.shape))
    return x + nn.relu(nn.gelu(x @ weights(32, 64)) @ weights(64, 32))


def image(x):
    x = nn.max_pool(nn.relu(nn.conv2d(x, weights(5, 5, 3, 16), stride=2, padding=2)), 3, stride=2, padding=1)
    x = nn.depthwise_conv2d(x + nn.conv2d(x, weights(3, 3, 16, 16), padding=1), weights(3, 3, 16, 1), padding=1)
    return xp.mean(x, axis=(1, 2))


TRAFFIC = {
    encoder: (("batch", "length", 32), [(2, 9, 32), (1, 1, 32), (3, 70, 32), (1, 131, 32), (5, 64, 32)]),
    image: (("batch", "height", "width", 3), [(1, 20, 33, 3), (1, 1, 1, 3), (3, 17, 8, 3), (2, 64, 71, 3)]),
}


@pytest.mark.parametrize("function", TRAFFIC, ids=lambda function: function.__name__)
@pytest.mark.parametrize(
    ("backends", "precision"),
    [
        pytest.param(["tvm-opencl"], "float32", marks=pytest.mark.gpu(needed=False)),
        *(pytest.param(x, y, marks=pytest.mark.gpu) for x in (CUDA, CUDA[1:]) for y in TOLERANCES),
    ],
    ids=str,
)
def test_after_warming_a_range_no_call_compiles(function, backends, precision, monkeypatch):
    declared, shapes = TRAFFIC[function]
    model, reference = both(function, backends, {"x": declared}, precision=precision)
    model.warm({name: range(1, 200) for name in declared if isinstance(name, str)})
    monkeypatch.setattr(model.plans.compiler, "compile", None)
    for shape in shapes:
        x = random(*shape)
        assert relative_error(model(x), reference(x)) < TOLERANCES[precision], shape
    assert len(list(model.plans)) == 1


@pytest.mark.parametrize("backends", DEVICES)
def test_the_first_few_shapes_get_their_own_plans_and_so_do_those_that_are_warmed(backends):
    model, _ = both(lambda x: x + x, backends, {"x": ("batch", 8)})

    def is_open(batch):
        plan, outputs = model._execute({"x": (x := random(batch, 8))}, None, "auto", None)
        np.testing.assert_array_equal(*outputs.values(), x + x)
        return plan.domain.is_open

    assert [batch for batch in (1, 2, 3, 4, 20, 21, 2, 22, 1) if is_open(batch)] == [20, 21, 22]
    model.warm({"x": (21, 8)})
    assert [is_open(batch) for batch in (20, 21, 22, 21)] == [True, False, True, False]


@pytest.mark.parametrize("backends", DEVICES)
def test_a_declared_range_gives_one_plan_whose_memory_stays_flat(backends):
    model, _ = both(lambda x: nn.softmax(x) * 2, backends, {"x": (range(1, 400), 8)})
    model(random(399, 8))
    allocated = {space: footprint.allocated for space, footprint in model.memory.items()}
    for rows in range(1, 399):
        assert model(random(rows, 8)).shape == (rows, 8)
    assert {space: footprint.allocated for space, footprint in model.memory.items()} == allocated
    assert len(list(model.plans)) == 1


@pytest.mark.parametrize("backends", DEVICES)
def test_every_version_of_a_kernel_is_right(backends, monkeypatch, tmp_path):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(versions, "NARROW", 200_000)
    monkeypatch.setattr(versions, "_RESULTS_FOR_A_UNIT", ((128, 4), (2048, 64), (65_536, None)))
    model, reference = both(
        lambda x: nn.softmax(xp.matrix_transpose(x @ weights(5, 4))), backends[-1:], {"x": (ANY, 5)}
    )
    for rows in (1, 7, 300, 5000, 30_011):
        x = random(rows, 5)
        assert relative_error(model(x), reference(x)) < TOLERANCES["float32"], rows
    assert all(len(code.versions) > 1 for plan in model.plans for code in plan.code)


@pytest.mark.parametrize("backends", DEVICES)
def test_sizes_that_a_model_computes_need_no_compiling_and_may_be_zero(backends, monkeypatch):
    def selected(x):
        rows = x[x[:, 0] > 0]
        return xp.concat([nn.relu(rows @ weights(8, 8)), xp.sum(rows, axis=0, keepdims=True)])

    model, reference = both(selected, [*backends, "tvm-cpu"], {})
    x = random(50, 8)
    model(x)
    monkeypatch.setattr(GpuBackend, "kernels", None)
    for shift in (0.5, -9, 9, -1):
        assert relative_error(model(x + shift), reference(x + shift)) < TOLERANCES["float32"]


@pytest.mark.parametrize("shapes", [{}, {"x": (ANY, ANY, 8)}], ids=["fixed", "open"])
@pytest.mark.parametrize("backends", DEVICES)
def test_a_recurrent_layer_stays_on_the_device(backends, shapes):
    def tagger(x):
        return nn.lstm(x, weights(8, 64), weights(16, 64), random(64), reverse=True)[0]

    model, reference = both(tagger, [*backends, "tvm-cpu"], shapes)
    for shape in [(7, 2, 8), (30, 5, 8), (2, 1, 8)][: 3 if shapes else 1]:
        x = random(*shape)
        assert relative_error(model(x), reference(x)) < TOLERANCES["float32"]
    (loop,) = (step for plan in model.plans for step in plan.steps if isinstance(step, Loop))
    assert {x.space for step in flattened([loop]) for x in step.tensors} == {
        model.plans.compiler.backends[backends[0]].space_name
    }
    assert loop.passes is not None
    assert all(step.target.type.ndim < 3 for step in loop.body if isinstance(step, Copy))


@pytest.mark.parametrize("backends", DEVICES)
def test_a_loop_of_small_steps_runs_on_the_host(backends):
    model, _ = both(lambda x: nn.while_loop(lambda n: n < 1000, lambda n: n + 1, x), [*backends, "tvm-cpu"], {})
    assert model(np.int64(3)) == 1000
    (loop,) = (step for plan in model.plans for step in plan.steps if isinstance(step, Loop))
    assert {step.backend for step in loop.body if isinstance(step, Launch)} == {"tvm-cpu"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("depth", "width", "heads", "options"),
    [(64, 64, 4, {}), (8, 24, 1, {"causal": True}), (128, 128, 2, {"scale": 0.2}), (40, 16, 4, {"causal": True})],
)
def test_flash_attention(depth, width, heads, options, precision):
    shapes = {"q": ("batch", "queries", 4, depth), "k": ("batch", "keys", heads, depth), "keys": ANY}
    shapes["v"] = ("batch", "keys", heads, width)
    model, reference = both(lambda q, k, v: nn.attention(q, k, v, **options), CUDA, shapes, precision=precision)
    for batch, queries, keys in [(2, 19, 70), (1, 1, 1), (1, 130, 64), (3, 64, 5)]:
        inputs = random(batch, queries, 4, depth), *(random(batch, keys, heads, n, seed=n) for n in (depth, width))
        assert relative_error(model(*inputs), reference(*inputs)) < TOLERANCES[precision]
    assert "_queries<" in sources(model)


@pytest.mark.gpu
@pytest.mark.parametrize("nan_to_zero", [False, True])
@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -np.inf])
def test_flash_attention_where_a_query_sees_no_key_or_only_late_ones(hidden, nan_to_zero):
    def attend(x, mask):
        return nn.attention(x, x, x, mask, nan_to_zero=nan_to_zero)

    shapes = {"x": (1, "length", 2, 32), "mask": ("length", "length"), "length": ANY}
    model, reference = both(attend, CUDA, shapes, precision="float16")
    inputs = random(1, 100, 2, 32), np.where(np.tri(100, dtype=bool), np.float32(hidden), np.float32(0))
    got, want = model(*inputs), reference(*inputs)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert relative_error(np.nan_to_num(got), np.nan_to_num(want)) < TOLERANCES["float16"]


@pytest.mark.parametrize("backends", DEVICES)
def test_a_kernel_whose_one_row_may_be_missing_is_then_not_launched(backends):
    model, _ = both(lambda x: x[x[:, 0] > 0][:1] * 2, [*backends, "tvm-cpu"], {})
    assert model(-np.ones((3, 100_000), np.float32)).shape == (0, 100_000)
    (plan,) = model.plans
    code = plan.code[plan.launches[-1].code]
    assert all(any(dims.lower_bound(n) < 0 for n in function.conditions) for _, function in code.versions)


@pytest.mark.parametrize("backends", DEVICES)
def test_a_loop_that_ends_by_its_values_reads_its_flag_from_the_device(backends):
    def halved(x):
        return nn.while_loop(lambda x: xp.max(xp.abs(x)) > 1, lambda x: x @ (np.eye(8, dtype="float32") / 2), x)

    model, reference = both(halved, backends, {"x": (ANY, 8)})
    for rows, scale in ((3, 100), (9, 0.01), (1, 1e6)):
        x = random(rows, 8) * np.float32(scale)
        np.testing.assert_array_equal(model(x), reference(x))
