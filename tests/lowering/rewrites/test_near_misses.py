"""Pairs of graphs that differ in one detail: a rule must fire on the first, and must not on the second."""

import math

import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import constant, primitives
from tests.support import random
from tests.support.rewriting import rewritten

X, BYTES = random(8, 8), random(8, 8, dtype="int8")
COLUMNS = np.linspace(0.01, 0.02, 8, dtype="float32")


def real(q, scale=0.02):
    return nn.dequantize(q, scale, -7)


def stored(x, scale=0.03719):
    return nn.quantize(x, scale, -7)


def weights():
    return real(random(8, 8, dtype="int8", seed=1))


def applied(op, *arrays, **attrs):
    """A primitive itself, without the shortcuts that `xp` takes."""
    return Array(op(*(x.value if isinstance(x, Array) else constant(x) for x in arrays), **attrs))


def gelu(x):
    return 0.5 * x * (1 + nn.erf(x / math.sqrt(2)))


def attention(x, fill):
    shares = nn.softmax(x @ x.mT)
    return xp.where(xp.isnan(shares), fill, shares) @ x


def gram(x):
    return x @ x.mT


def rows_of(x, shape):
    return xp.reshape(xp.exp(x), shape)[:1]


def two_ways(x):
    return xp.reshape(x, (4, 16)) @ random(16, 16)


def scattered(x, count):
    return applied(primitives.scatter, x, -x[:count], np.arange(count), axis=0, mode="add")


# A rule, a function of X and BYTES and of a detail, the detail for which it fires, and that for which it does not.
PAIRS = [
    ("drop_empty_parts", lambda x, q, n: applied(primitives.concat, x, -x[:n], x, axis=0), 0, 1),
    ("sum_of_nothing", lambda x, q, n: nn.conv(x[None, :n], x[None], padding=1), 0, 1),
    ("pad_of_nothing", lambda x, q, n: applied(primitives.pad, x[:n], x[0, 0], padding=((1, 1), (0, 0))), 0, 1),
    ("drop_empty_scatter", lambda x, q, n: scattered(x, n), 0, 1),
    ("drop_idle_cast", lambda x, q, name: applied(primitives.cast, x, dtype=np.dtype(name)), "float32", "float64"),
    ("drop_idle_reduce", lambda x, q, n: applied(primitives.reduce, x[:n], reducer="sum", axes=(0,)), 1, 2),
    ("merge_slices", lambda x, q, between: between(x[1:])[1:], lambda x: x, xp.exp),
    ("merge_reshapes", lambda x, q, between: xp.reshape(between(xp.reshape(x, (4, 16))), (64,)), lambda x: x, xp.flip),
    ("recognize_gelu", lambda x, q, name: gelu(xp.astype(x, np.dtype(name))), "float32", "float64"),
    ("recognize_attention", lambda x, q, fill: attention(x, fill), 0, 1),
    ("slice_before_computing", lambda x, q, shape: rows_of(x, shape), (8, 2, 4), (16, 4)),
    ("hoist_into_epilogue", lambda x, q, other: xp.reshape(x @ x, (4, 16)) + other(x), lambda x: 1, two_ways),
    ("integer_product", lambda x, q, fill: nn.pad(real(q), [(1, 1), (0, 0)], value=fill) @ weights(), 0, 1),
    ("integer_product", lambda x, q, scale: real(q) @ xp.reshape(real(q[:4], scale), (8, 4)), 0.02, COLUMNS),
    ("integer_add", lambda x, q, scale: stored(real(q) + real(q.T, scale)), 0.05, COLUMNS),
    ("integer_add", lambda x, q, scale: stored(real(q) + real(q.T), scale), 0.03719, 1e-5),
    ("integer_multiply", lambda x, q, other: stored(real(q) * other(x, q)), lambda x, q: real(q.T), lambda x, q: x),
    ("pool_axis_by_axis", lambda x, q, step: nn.max_pool(x[None, ..., None], 5, stride=step, padding=2), 1, 3),
    ("pool_axis_by_axis", lambda x, q, size: nn.avg_pool(x[None, ..., None], size, stride=1, padding=1), (7, 5), 3),
    ("split_deep_matmul", lambda x, q, copies: gram(xp.tile(x, (1, copies))), 2049, 2048),
    ("split_deep_matmul", lambda x, q, name: gram(xp.tile(xp.astype(x, np.dtype(name)), (2, 1, 4096))), "f4", "f8"),
    ("integer_sum", lambda x, q, scale: xp.sum(real(q, scale), axis=1), 0.02, COLUMNS),
    ("hoist_quantize", lambda x, q, step: stored(xp.maximum(step(real(q)), 1)), lambda x: x, xp.log),
    ("cancel_round_trip", lambda x, q, scale: stored(real(q), scale), 0.02, 0.021),
    ("tabulate", lambda x, q, shift: stored(xp.sin(real(q) + shift)), 1, COLUMNS),
    ("tabulate", lambda x, q, between: stored(xp.sin(between(xp.sin(real(q))))), xp.cos, nn.softmax),
]  # fmt: skip


@pytest.mark.parametrize(("rule", "function", "hit", "miss"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_a_rule_tells_the_two_apart(rule, function, hit, miss):
    assert rule in rewritten(lambda x, q: function(x, q, hit), X, BYTES).rules
    assert rule not in rewritten(lambda x, q: function(x, q, miss), X, BYTES).rules


def test_a_byte_times_a_function_of_it_is_one_look_up():
    result = rewritten(lambda q: stored(real(q) * real(stored(nn.sigmoid(real(q)), 0.004), 0.004)), BYTES)
    assert set(result.ops) == {"cast", "gather"}
    assert result.counts["gather"] == 1


@pytest.mark.parametrize(("size", "transposed"), [((20, 24), 5 * 24 * 3), ((6, 24), 6 * 24 * 3), ((2, 3), 2 * 3 * 3)])
def test_an_enlarged_image_is_transposed_before_its_last_pass(size, transposed):
    result = rewritten(lambda x: xp.permute_dims(nn.resize(x, size), (0, 3, 1, 2)), random(1, 5, 6, 3))
    assert result.node("transpose").output.size == transposed
