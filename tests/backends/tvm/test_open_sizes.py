"""Kernels that take their sizes at run time."""

from random import Random

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.support import random, relative_error


def encoder(x):
    heads = xp.reshape(x @ random(16, 64), (x.shape[0], -1, 2, 32))
    return nn.layer_norm(xp.reshape(nn.attention(heads, heads, heads), (x.shape[0], -1, 64)))


def biased(x):
    """A bias for each pair of a query and a key, alone and within a band."""
    heads, bias = xp.reshape(x, (x.shape[0], -1, 2, 8)), (x @ xp.flip(x, axis=2).mT)[:, None]
    return nn.attention(heads, heads, heads, bias), nn.attention(heads, heads, heads, bias, causal=True, window=21)


def skewed(x):
    """Attention by relative position, whose reshapes divide by the length."""
    n = x.shape[1]
    scores = nn.pad(x @ xp.asarray(random(16, 400))[:, : 2 * n - 1], [(0, 0), (0, 0), (0, 1)])
    flat = nn.pad(xp.reshape(scores, (x.shape[0], -1)), [(0, 0), (0, n - 1)])
    return nn.softmax(xp.reshape(flat, (x.shape[0], n + 1, -1))[:, :n, n - 1 :] + x @ x.mT) @ x


def vocoder(x):
    x = nn.conv(x, random(5, 1, 16), groups=16, padding="same", dilation=2)
    x = nn.conv_transpose(nn.leaky_relu(nn.conv(x, random(3, 16, 24), padding="same")), random(8, 24, 8), stride=4)
    return xp.moveaxis(x, 1, 2)


def statistics(x):
    x = xp.moveaxis(x, 1, 2)
    return nn.layer_norm(x + 9 * xp.arange(x.shape[2], dtype=x.dtype)), xp.mean(x, axis=2), xp.argmax(x, axis=2)


def in_order(x):
    places = xp.argmax(x[0, :, :2], axis=1)[:, None] * (x.shape[0] - 1)
    return xp.cumulative_sum(x, axis=1), nn.scatter_nd(x[:, 0], places, x[0], "add") * 2


def joined(x):
    return xp.concat([x, x[:, ::-2] * 2, x[:, :1]], axis=1), xp.reshape(x.mT, (x.shape[0], -1))[:, 1:] + 1


def image(x):
    x = nn.conv2d(nn.relu(nn.conv2d(x, random(3, 3, 16, 32), padding="same")), random(3, 3, 32, 8), padding="same")
    x = nn.conv(x, random(3, 3, 1, 8), groups=8, stride=2, padding="same")
    return nn.max_pool(x, (3, 3), padding="same"), xp.mean(x, axis=(1, 2))


def integers(x):
    options = {"strides": (1, 2), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}
    x, zeros = xp.astype(x * 30, xp.int8), (np.int8(3), np.int8(-1))
    dense = nn.integer_conv(x, random(3, 3, 16, 10, dtype="int8"), *zeros, groups=1, **options)
    return dense, nn.integer_conv(x, random(3, 3, 1, 16, dtype="int8"), *zeros, groups=16, **options)


def opened(function, rank, backend="tvm-cpu", **options):
    shape = (1, "height", "width", 16) if rank == 4 else ("batch", "length", 16)
    return rb.compile(rb.trace(function), [backend], shapes={"x": shape}, **options)


@pytest.mark.parametrize("function", [encoder, biased, skewed, vocoder, statistics, in_order, joined, image, integers])
def test_one_plan_is_right_at_many_shapes(function):
    is_image = function in (image, integers)
    model, reference = opened(function, 3 + is_image, threads=2), rb.compile(rb.trace(function), ["reference"])
    draw = Random(0)
    for length in [24, 16, 48, 9, 33, 8, 63, 12, 64, 130, 97, 3, 17]:
        x = random(*([1, draw.randint(8, 40)] if is_image else [draw.choice([2, 3])]), length, 16) / 4
        for got, want in zip(model.run({"x": x}).values(), reference.run({"x": x}).values(), strict=True):
            assert relative_error(got, want) <= (1e-5 if want.dtype.kind == "f" else 0), x.shape
    assert len(list(model.plans)) == 1


@pytest.mark.parametrize("function", [encoder, vocoder, statistics, image])
def test_the_same_inputs_give_the_same_bits_whatever_ran_before(function, tmp_path, monkeypatch):
    leading = [1, 11] if function is image else [2]
    results = []
    for threads, before in [(1, []), (2, [239, 5]), (3, [1, 64, 63])]:
        monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / str(threads)))
        model = opened(function, len(leading) + 2, threads=threads)
        for length in [*before, 100]:
            outputs = model.run({"x": random(*leading, length, 16) / 4})
        results.append([x.tobytes() for x in outputs.values()])
    assert results[0] == results[1] == results[2]
