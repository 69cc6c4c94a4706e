"""What is particular to XLA: where it would differ from NumPy, and the unofficial ways in which memory is shared."""

import gc
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.host import HOST
from rabbet.backends.xla.emit import EMITTERS
from rabbet.graph import Op, Primitive


def on_xla(function):
    return rb.compile(rb.trace(function), backends=["xla"])


def assert_same_as_eager(function, *inputs):
    for got, want in zip(on_xla(function)(*inputs), function(*map(xp.asarray, inputs)), strict=True):
        want = np.asarray(want)
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(*(x if x.dtype.kind != "V" else x.astype("float32") for x in (got, want)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def test_every_primitive_has_an_emitter():
    primitives = {name for name, op in Op.by_name.items() if isinstance(op, Primitive)}
    built_in = {name for name in primitives if Op.by_name[name].rule.__module__.startswith("rabbet.graph")}
    assert built_in == {*map(str, EMITTERS), "cast", "cond", "loop", "bind", "sizes"}


def test_float_arithmetic_rounds_where_numpy_does():
    def arithmetic(x, y, scale):
        through_half = xp.astype(xp.astype(x, xp.float16), xp.float32)
        return x / 0.3, x / scale, x / y[0], x * y + x, 1 / xp.sqrt(xp.abs(x)), through_half

    assert_same_as_eager(arithmetic, normal(64, 64), normal(64, 64, seed=1), np.float32(0.3))


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_integer_edge_cases_follow_numpy(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 7, 64, 65, *([-1, -3] if limits.min else [])], dtype)
    assert_same_as_eager(lambda x, y: (x // y, x % y, x << y, x >> y, x**y), edges[:, None], edges)


def test_casts_saturate():
    x = np.array([np.nan, np.inf, -np.inf, 300, -300, 3e9, 1e19, -1.9], "float32")
    assert_same_as_eager(lambda x: [xp.astype(x, dtype) for dtype in ("int8", "uint8", "int32", "uint64", "bool")], x)


def test_a_large_maximum_keeps_nan():
    x = normal(64, 1024)
    x[::2, 500], x[1, 3], x[1, 4] = np.nan, np.inf, -np.inf
    assert_same_as_eager(lambda x: (xp.max(x, axis=1), xp.min(x, axis=0), xp.max(x), nn.relu(x)), x)


def test_a_large_sum_reads_broadcast_operands_rightly():
    def pooled(x):
        return xp.sum(x + bias, axis=(1, 2)), xp.sum(nn.relu(nn.conv2d(x, w, bias) + x), axis=(1, 2))

    x, w, bias = (np.rint(normal(*shape)) for shape in [(1, 7, 7, 256), (1, 1, 256, 256), (256,)])
    assert_same_as_eager(pooled, x)


def test_the_last_of_repeated_indices_wins():
    def assign(x, indices, updates):
        x[indices] = updates
        return (x,)

    assert_same_as_eager(assign, normal(10), np.random.default_rng(0).integers(0, 10, 100_000), normal(100_000))


def test_storage_types_are_moved_and_cast():
    def convert(nibbles, x):
        eighths = xp.astype(x, "float8_e4m3fn")
        return xp.astype(nibbles, xp.float32), xp.flip(nibbles), eighths, xp.astype(xp.astype(x, xp.int8), "int4")

    assert_same_as_eager(convert, np.arange(-8, 8).astype(ml_dtypes.int4), normal(50) * 3)


@pytest.mark.parametrize(("channels", "groups", "filters"), [(6, 1, 4), (6, 2, 4), (6, 6, 6), (3, 3, 6)])
def test_integer_convolutions_are_exact(channels, groups, filters):
    random = np.random.default_rng(0)
    x = random.integers(-(2**14), 2**14, (2, 7, 8, channels), "int32")
    w = random.integers(-(2**11), 2**11, (3, 2, channels // groups, filters), "int32")
    options = {"stride": (2, 1), "dilation": (1, 2), "padding": "same", "groups": groups}
    assert_same_as_eager(lambda x: (nn.conv2d(x, w, **options),), x)


def test_loops_and_branches_read_weights():
    weights = np.eye(8, k=1, dtype="float32")

    def shift(x):
        _, y = nn.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y @ weights), (xp.asarray(0), x))
        return (nn.cond(xp.sum(x) > 0, lambda y: y + weights[0], lambda y: -y, y),)

    for sign in 1, -1:
        assert_same_as_eager(shift, sign * np.arange(8, dtype="float32"))


def test_outputs_are_the_callers_own():
    """The canary for handing on XLA's buffers writable."""
    model = on_xla(lambda x: (xp.reshape(x, (2, -1)), xp.reshape(x, (-1, 2)), x + 1, xp.reshape(x + 1, (2, -1))))
    x = HOST.store(np.arange(4096, dtype="float32"))
    first = model(x)
    for position, output in enumerate(first):
        output[...] = -position
    second = model(x)
    x[...] = 7
    del model
    gc.collect()
    assert [set(output.flat) for output in first] == [{0}, {-1}, {-2}, {-3}]
    np.testing.assert_array_equal([output.ravel() for output in second], np.arange(4096) + np.c_[[0, 0, 1, 1]])


def test_the_host_programs_settings_neither_matter_nor_change():
    x = np.array([[2**40, 1]])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        np.testing.assert_array_equal(on_xla(lambda x: x // 2 + np.arange(2))(x), [[2**39, 1]])
    assert jax.numpy.arange(1).dtype == "int32"


def test_a_cached_decomposition_runs_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    script = (
        "import numpy, rabbet\n"
        "print(rabbet.compile(rabbet.trace(rabbet.xp.linalg.svdvals), backends=['xla'])(numpy.diag([2.0, 3.0])))"
    )
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3. 2.]\n"


def test_a_gather_before_many_elementwise_steps_does_not_pile_up_transposes():
    def function(x):
        picked = xp.astype(x[:, np.arange(18).reshape(2, 9) % 8], xp.float32)
        return [nn.quantize(xp.reshape(picked, (2, 2, 6, 3)), np.float32(0.3), np.int8(1))]

    x = np.arange(32, dtype=np.int8).reshape(1, 8, 2, 2)
    assert_same_as_eager(function, x)
    (code,) = on_xla(function).explain({"x": x}).plan.code
    assert code._compiled.as_text().count(" transpose(") < 10
