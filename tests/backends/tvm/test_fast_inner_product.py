"""Products that trade multiplications for additions round as little as plain ones, on any data."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.backends.tvm.cpu.machine import Machine, host_machine
from tests.backends.tvm.test_cpu import lesser_processor  # noqa: F401
from tests.support import random

pytestmark = pytest.mark.skipif("fma" not in host_machine().features, reason="only x86 has the schedule")


@pytest.fixture(autouse=True)
def separate_adders(monkeypatch):
    monkeypatch.setattr(Machine, "has_separate_adders", True)


def compiled(function, x, **options):
    model = rb.compile(rb.trace(function), ["tvm-cpu"], **options)
    assert "rabbet_terms_2" in model.explain({"x": x}).sources()
    return model


def plain(x, w):
    """One running sum in float32, as a multiply-add rounds it."""
    total = np.zeros((len(x), w.shape[1]), "float32")
    for term, weights in zip(x.T.astype("float64"), w, strict=True):
        total = (total + term[:, None] * weights).astype("float32")
    return total


def with_spikes(*shape):
    """Some rows, alone and in a run, have nearly all their size in one element."""
    x = random(*shape)
    rows = x.reshape(-1, shape[-1])
    rows[3::11, 5] = rows[20:31, 7] = 300
    return x


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(16, 48, 256), (49, 100, 161), (211, 230, 320), (700, 128, 144), (31, 1601, 80), (1, 512, 520), (2, 800, 384)],
)
def test_matmuls(rows, depth, columns, threads):
    x, w = with_spikes(rows, depth), random(depth, columns) / 32
    got = compiled(lambda x: x @ w + w[0], x, threads=threads)(x)
    np.testing.assert_allclose(got, x @ w.astype("float64") + w[0], atol=1e-4)


def test_a_matrix_for_each_batch():
    x, w = with_spikes(2, 3, 20, 96), random(3, 96, 160) / 32
    w[1, :60] *= np.arange(160) % 2
    np.testing.assert_allclose(compiled(lambda x: x @ w, x, threads=2)(x), x @ w.astype("float64"), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 15, 13, 70), (1, 1, 70, 200), {"stride": 2}),
        ((1, 57, 55, 20), (3, 3, 20, 130), {"padding": 1, "stride": 3}),
        ((1, 64, 64, 64), (2, 2, 64, 128), {"padding": 1, "stride": 2}),
        ((2, 40, 100), (3, 50, 320), {"padding": 2, "dilation": 2, "groups": 2}),
    ],
)
@pytest.mark.parametrize("lesser", [False, True], ids=["host", "AVX2"])
def test_convolutions(shape, window, options, lesser, request):
    if lesser:
        request.getfixturevalue("lesser_processor")
    x, w = with_spikes(*shape), random(*window) / 32
    want = nn.conv(x.astype("float64"), w.astype("float64"), **options)
    np.testing.assert_allclose(compiled(lambda x: nn.conv(x, w, **options), x, threads=2)(x), want, atol=1e-4)


@pytest.mark.parametrize("depth", [100, 1000])
def test_open_numbers_of_rows(depth):
    w, network = random(depth, 192) / 32, rb.Network()
    network.output("y", network.input("x", ("batch", "length", depth)) @ w)
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    assert "rabbet_terms_2" in model.explain({"x": random(1, 9, depth)}).sources()
    for batch, length in [(1, 1), (0, 4), (1, 2), (3, 7), (2, 205), (5, 300)]:
        x = with_spikes(batch, length, depth)
        np.testing.assert_allclose(model(x), x @ w.astype("float64"), atol=1e-4)


def _decades(rng, shape, most):
    return 10 ** rng.uniform(-most, most, shape)


def _some(rng, shape, share):
    return rng.random(shape) < share


DATA = {
    "normal": lambda rng, x, w: (x, w),
    "with means": lambda rng, x, w: (x + 10, w + 3),
    "with a mean on one side": lambda rng, x, w: (abs(x), w),
    "rows and columns of any size": lambda rng, x, w: (x * _decades(rng, (64, 1), 15), w * _decades(rng, 192, 15)),
    "terms of any size": lambda rng, x, w: (x * (d := _decades(rng, 384, 12)), w / d[:, None]),
    "elements of any size": lambda rng, x, w: (x * _decades(rng, x.shape, 6), w),
    "weights of any size": lambda rng, x, w: (x, w * _decades(rng, w.shape, 6)),
    "heavy tails": lambda rng, x, w: (x**3, w * abs(w) ** 0.3),
    "large neighbours in a pair": lambda rng, x, w: (x * np.where(np.arange(384) % 128 == 9, 60, 1), w),
    "a spectrum and its bands": lambda rng, x, w: (x**2 * 0.9 ** np.arange(384), np.tri(192).repeat(2, 0)),
    "pruned weights": lambda rng, x, w: (x * _decades(rng, 384, 4), w * _some(rng, w.shape, 0.1)),
    "a huge term that nothing reads": lambda rng, x, w: (
        x * np.r_[1e25, np.ones(383)],
        w * (np.arange(384) > 0)[:, None],
    ),
}


@pytest.mark.parametrize("kind", DATA)
def test_errors_are_at_most_twice_those_of_plain_sums(kind):
    rng = np.random.default_rng(0)
    x, w = (np.float32(a) for a in DATA[kind](rng, rng.standard_normal((64, 384)), rng.standard_normal((384, 192))))
    want, size = x.astype("float64") @ w, abs(x).astype("float64") @ abs(w)
    ours, theirs = (np.square((got - want) / size) for got in (compiled(lambda x: x @ w, x)(x), plain(x, w)))
    for axis in (0, 1):
        assert np.sqrt(ours.mean(axis)).max() <= 2 * np.sqrt(theirs.mean(axis)).max()


def test_a_row_has_the_same_bits_among_any_others():
    x, w = with_spikes(60, 200), random(200, 128)
    model = compiled(lambda x: x @ w, x, threads=2)
    for row in (2, 3):
        alone = np.full_like(x, np.nan)
        alone[40] = x[row]
        np.testing.assert_array_equal(model(alone)[40], model(x)[row])


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spreads_as_in_plain_sums(odd):
    x, w = random(20, 96), random(96, 192)
    w[:, 4] = w[50] = 0
    x[3, 0] = x[9, 95] = x[11, 50] = odd
    spoilt = w.copy()
    spoilt[7, 100] = odd
    for weights in (w, spoilt):
        with np.errstate(invalid="ignore"):
            want = plain(x, weights)
        np.testing.assert_allclose(compiled(lambda x, w=weights: x @ w, x)(x), want, atol=1e-4)


def test_the_ends_of_the_range_stay_finite():
    x, w = random(20, 96), random(96, 192) / 100
    x[:10] *= np.float32(5e37)
    x[10:] *= np.float32(1e-30)
    want = x @ w.astype("float64")
    np.testing.assert_allclose(
        compiled(lambda x: x @ w, x)(x) / abs(want).max(1)[:, None], want / abs(want).max(1)[:, None], atol=1e-5
    )


def test_zeros_and_selections_are_exact():
    x, w = np.eye(96, dtype="float32"), random(96, 192)
    x[5] = w[:, 7] = 0
    model = compiled(lambda x: x @ w, x)
    np.testing.assert_array_equal(model(x), x @ w)
    assert not model(random(96, 96))[:, 7].view("int32").any()
    x, selection = (
        random(96, 96) * np.float32(10) ** (np.arange(96, dtype="float32") % 30),
        np.eye(96, dtype="float32").repeat(2, 1),
    )
    np.testing.assert_array_equal(compiled(lambda x: x @ selection, x)(x), x.repeat(2, 1))
