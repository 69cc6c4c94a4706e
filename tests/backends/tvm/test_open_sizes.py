"""Kernels that take their sizes at run time: the arithmetic that notes what they rely on, and whole programs."""

from random import Random

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.cpu import compiler
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.sizes import Tape, exact_quotient, larger, least, surely
from tests.support import random, relative_error


def test_a_tape_gives_what_was_computed_for_other_sizes():
    tape = Tape([(10, 30), (4, 4)])
    rows, columns = tape.given
    tiles = larger(-(-rows // 6) * columns, 9)
    assert type(columns) is int
    assert [tape.play([n, 4])(tiles) for n in (10, 100, 1)] == [9, 68, 9]
    assert tape.play([10, 5]) is None


@pytest.mark.parametrize(
    ("use", "serves"),
    [
        (lambda n: n + 1, [7, 8, 12, 16, 64]),
        (lambda n: bool(n > 8), [12, 16, 64]),
        (lambda n: [0] * n, [12]),
        (lambda n: f"{n}", [12]),
        (lambda n: np.arange(int(n)), [12]),
        (lambda n: exact_quotient(n * 4, n), [7, 8, 12, 16, 64]),
        (lambda n: surely(n % 4 == 0), [8, 12, 16, 64]),
        (lambda n: surely(n % 3 == 0), [7, 8, 12, 16, 64]),
        (least, [8, 12, 16]),
    ],
)
def test_a_tape_refuses_the_sizes_for_which_a_test_comes_out_otherwise(use, serves):
    tape = Tape([(12, 20)])
    use(*tape.given)
    assert [n for n in (7, 8, 12, 16, 64) if tape.play([n])] == serves


def test_sizes_that_were_always_equal_must_stay_so():
    tape = Tape([(12, 20), (12, 20), (14, 22)])
    first, second, padded = tape.given
    assert first is second and padded - first == 2
    assert [bool(tape.play(x)) for x in ([5, 5, 7], [5, 6, 7], [5, 5, 8])] == [True, False, False]


def encoder(x):
    heads = xp.reshape(x @ random(16, 64), (len(x), -1, 2, 32))
    return nn.layer_norm(xp.reshape(nn.attention(heads, heads, heads), (len(x), -1, 64)))


def skewed(x):
    """Attention by relative position, whose reshapes divide by the length."""
    n = x.shape[1]
    scores = nn.pad(x @ random(16, 2 * n - 1), [(0, 0), (0, 0), (0, 1)])
    flat = nn.pad(xp.reshape(scores, (len(x), -1)), [(0, 0), (0, n - 1)])
    return nn.softmax(xp.reshape(flat, (len(x), n + 1, -1))[:, :n, n - 1 :] + x @ x.mT) @ x


def vocoder(x):
    x = nn.conv(x, random(5, 1, 16), groups=16, padding="same", dilation=2)
    x = nn.conv_transpose(nn.leaky_relu(nn.conv(x, random(3, 16, 24), padding="same")), random(8, 24, 8), stride=4)
    return xp.moveaxis(x, 1, 2)


def statistics(x):
    x = xp.moveaxis(x, 1, 2)
    return nn.layer_norm(x + 9 * xp.arange(x.shape[2], dtype=x.dtype)), xp.mean(x, axis=2), xp.argmax(x, axis=2)


def in_order(x):
    places = xp.argmax(x[0, :, :2], axis=1)[:, None] * (len(x) - 1)
    return xp.cumulative_sum(x, axis=1), nn.scatter_nd(x[:, 0], places, x[0], "add") * 2


def joined(x):
    return xp.concat([x, x[:, ::-2] * 2, x[:, :1]], axis=1), xp.reshape(x.mT, (len(x), -1))[:, 1:] + 1


def image(x):
    x = nn.conv2d(nn.relu(nn.conv2d(x, random(3, 3, 16, 32), padding="same")), random(3, 3, 32, 8), padding="same")
    x = nn.conv(x, random(3, 3, 1, 8), groups=8, stride=2, padding="same")
    return nn.max_pool(x, (3, 3), padding="same"), xp.mean(x, axis=(1, 2))


def integers(x):
    options = {"strides": (1, 2), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}
    x, zeros = xp.astype(x * 30, xp.int8), (np.int8(3), np.int8(-1))
    dense = nn.integer_conv(x, random(3, 3, 16, 10, dtype="int8"), *zeros, groups=1, **options)
    return dense, nn.integer_conv(x, random(3, 3, 1, 16, dtype="int8"), *zeros, groups=16, **options)


@pytest.mark.parametrize("function", [encoder, skewed, vocoder, statistics, in_order, joined, image, integers])
def test_one_model_is_right_at_many_shapes(function):
    model, reference = (rb.compile(rb.trace(function), [name], threads=2) for name in ("tvm-cpu", "reference"))
    draw = Random(0)
    for length in [24, 16, 48, 9, 33, 8, 63, 12, 64, 130, 97, 3, 17]:
        sizes = [draw.randint(8, 40), length] if function in (image, integers) else [draw.choice([2, 3]), length]
        x = random(*[1] * (function in (image, integers)), *sizes, 16) / 4
        for got, want in zip(model.run({"x": x}).values(), reference.run({"x": x}).values(), strict=True):
            assert relative_error(got, want) <= (1e-5 if want.dtype.kind == "f" else 0), x.shape


@pytest.mark.parametrize("function", [encoder, vocoder, statistics])
def test_after_two_lengths_no_kernel_is_written_or_compiled(function, monkeypatch):
    model, reference = (rb.compile(rb.trace(function), [name]) for name in ("tvm-cpu", "reference"))
    for length in (239, 114):
        model(random(1, length, 16))
    monkeypatch.setattr(llvm, "object_code", None)
    monkeypatch.setattr(compiler, "write_kernel", None)
    for length in (100, 173, 256):
        inputs = {"x": random(1, length, 16) / 4}
        assert relative_error(*(next(iter(x.run(inputs).values())) for x in (model, reference))) < 1e-5
