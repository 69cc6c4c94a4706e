import math

import numpy as np
import pytest

from rabbet import nn, xp
from tests.support import random
from tests.support.rewriting import rewritten

X = random(2, 5, 8)
SCALE, BIAS = random(8, seed=1), random(8, seed=2)


def mean(x, axis=-1):
    return xp.mean(x, axis=axis, keepdims=True)


def torch_norm(x, axis=-1):
    centred = x - mean(x, axis)
    return centred / xp.sqrt(mean(centred**2, axis) + 1e-5) * SCALE + BIAS


def flax_norm(x):
    average = xp.sum(x, axis=-1) * 0.125
    variance = xp.maximum(0, xp.sum(x * x, axis=-1) * 0.125 - average * average)
    return (x - average[..., None]) * (1 / xp.sqrt(variance[..., None] + 1e-5) * SCALE) + BIAS


def tensorflow_norm(x):
    factor = 1 / xp.sqrt(mean((x - mean(x)) ** 2) + 1e-5) * SCALE
    return x * factor + (BIAS - mean(x) * factor)


def softmax(x, axis=-1):
    powers = xp.exp(x - xp.maximum(-math.inf, xp.max(x, axis=axis, keepdims=True)))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


SPELLINGS = {
    "torch's layer norm": (torch_norm, ["layer_norm", "multiply", "add"]),
    "flax's layer norm": (flax_norm, ["layer_norm", "multiply", "add"]),
    "tensorflow's layer norm": (tensorflow_norm, ["layer_norm", "multiply", "add"]),
    "layer norm of two axes": (
        lambda x: torch_norm(x, (1, 2)),
        ["reshape", "layer_norm", "reshape", "multiply", "add"],
    ),
    "gelu": (lambda x: x * (nn.erf(x / math.sqrt(2)) + 1) * 0.5, ["gelu"]),
    "gelu, halved first": (lambda x: 0.5 * x * (1 + nn.erf(x * math.sqrt(0.5))), ["gelu"]),
    "gelu of a product": (lambda x: (y := x * SCALE) * (0.5 + 0.5 * nn.erf(y * math.sqrt(0.5))), ["multiply", "gelu"]),
    "tanh gelu": (lambda x: 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3))), ["gelu"]),
    "factored tanh gelu": (lambda x: x * (0.5 * (1 + xp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))), ["gelu"]),
    "silu": (lambda x: nn.sigmoid(x) * x, ["silu"]),
    "softmax": (lambda x: softmax(x, 1), ["softmax"]),
}


@pytest.mark.parametrize(("function", "ops"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_spelt_out_layer_is_recognised(function, ops):
    x = X.copy()
    x[0, 0, 0], x[0, 1, 1], x[0, 2, 2] = np.nan, np.inf, -np.inf
    assert rewritten(function, x).ops == ops


LOOKALIKES = {
    "norm of a middle axis": lambda x: torch_norm(x, 1),
    "unbiased variance": lambda x: (x - mean(x)) / xp.sqrt(xp.var(x, axis=-1, keepdims=True, correction=1) + 1e-5),
    "epsilon outside the root": lambda x: (x - mean(x)) / (xp.sqrt(mean((x - mean(x)) ** 2)) + 1e-5),
    "variance of another axis": lambda x: (x - mean(x)) / xp.sqrt(mean((x - mean(x)) ** 2, 1) + 1e-5),
    "variance about zero": lambda x: (x - mean(x)) / xp.sqrt(mean(x**2) + 1e-5),
    "gelu with another constant": lambda x: 0.5 * x * (1 + nn.erf(x / 1.41)),
    "gelu of another value": lambda x: 0.5 * -x * (1 + nn.erf(x / math.sqrt(2))),
    "gate of another value": lambda x: x * nn.sigmoid(1.702 * x),
    "softmax that overflows": lambda x: xp.exp(x * 99) / xp.sum(xp.exp(x * 99), axis=-1, keepdims=True),
    "softmax of two axes": lambda x: softmax(x, (1, 2)),
}


@pytest.mark.parametrize("function", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_left(function):
    assert not {"layer_norm", "gelu", "silu", "softmax"} & set(rewritten(function, X).ops)


def attend(scores, weigh=nn.softmax):
    """Attention of two heads as exporters write it, around a function from queries and keys to scores."""

    def function(q, k, v, seen):
        q, k, v = (xp.permute_dims(xp.reshape(x, (*x.shape[:2], 2, 4)), (0, 2, 1, 3)) for x in (q, k, v))
        result = weigh(scores(q, k, seen[:, None, None, :])) @ v
        return xp.reshape(xp.permute_dims(result, (0, 2, 1, 3)), (2, -1, 8))

    return function


def additive(seen, fill=-1e4):
    return xp.broadcast_to(xp.where(seen, np.float32(0), np.float32(fill)), (2, 1, 5, 5))


def without_nan(scores):
    weights = nn.softmax(scores)
    return xp.where(xp.isnan(weights), 0, weights)


def folded_heads(k):
    return xp.reshape(xp.reshape(k, (4, 5, 4)).mT, (2, 2, 4, 5))


QKV = [random(2, 5, 8, seed=seed) for seed in range(3)]
SEEN = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
ATTENTIONS = {
    "no scale": attend(lambda q, k, seen: q @ k.mT),
    "scale on scores": attend(lambda q, k, seen: q @ k.mT / 2 + additive(seen, -9)),
    "scale on query": attend(lambda q, k, seen: additive(seen, -9) + (q * 0.5) @ k.mT),
    "scale on key": attend(lambda q, k, seen: q @ (k * 0.5).mT),
    "scale on both": attend(lambda q, k, seen: (q * 0.7) @ (folded_heads(k) * 0.7)),
    "two biases": attend(lambda q, k, seen: q @ k.mT + random(2, 5, 5) + additive(seen, -9)),
    "where": attend(lambda q, k, seen: xp.where(seen, q @ k.mT / 2, -1e9)),
    "masked fill": attend(lambda q, k, seen: xp.where(~seen, -math.inf, q @ k.mT / 2)),
    "NaN to zero": attend(lambda q, k, seen: q @ k.mT + additive(seen, -math.inf), without_nan),
    "spelt-out softmax": attend(lambda q, k, seen: q @ k.mT, softmax),
}


@pytest.mark.parametrize("function", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_is_recognised_and_its_transposes_vanish(function):
    counts = rewritten(function, *QKV, SEEN).counts
    assert (counts["attention"], counts["transpose"], counts["multiply"], counts["broadcast"]) == (1, 0, 0, 0)


def test_a_selecting_mask_still_hides_a_key_that_is_nan():
    q, k, v = (x.copy() for x in QKV)
    k[:, -1] = np.nan
    assert "attention" in rewritten(ATTENTIONS["where"], q, k, v, SEEN).ops


def test_a_stored_mask_that_hides_no_query_leaves_a_bias_for_the_keys_alone():
    def attend(x, seen):
        mask = nn.weight(np.ones((1, 1, 1024, 1), bool)) & seen
        return nn.softmax(x @ x.mT + xp.where(mask, np.float32(0), np.float32(-1e30))) @ x

    graph = rewritten(attend, random(1, 2, 1024, 4), random(1, 1, 1, 1024) > 0).graph
    assert [node.inputs[3].shape for node in graph.nodes if node.op.name == "attention"] == [(1, 1, 1, 1024)]


def test_attention_without_heads():
    assert "attention" in rewritten(lambda q, k, v: nn.softmax(q @ k.mT) @ v, *QKV).ops


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (weights := nn.softmax(q @ k.mT), weights @ v),
        lambda q, k, v: nn.softmax(q @ k.mT, 1) @ v,
        lambda q, k, v: nn.softmax(xp.tanh(q @ k.mT)) @ v,
        lambda q, k, v: nn.softmax(q[:1] @ k.mT) @ v,
    ],
    ids=["weights are an output", "softmax over queries", "capped scores", "one query for every batch"],
)
def test_what_is_not_attention(function):
    assert "attention" not in rewritten(function, *QKV).ops


@pytest.mark.parametrize(("summed", "recognised"), [(-1, True), (1, False)])
def test_log_softmax(summed, recognised):
    def function(x):
        shifted = x - xp.max(x, axis=-1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=summed, keepdims=True))

    assert ("recognize_log_softmax" in rewritten(function, X).rules) == recognised


def test_layer_norm_in_half_precision():
    assert rewritten(lambda x: xp.astype(torch_norm(x), x.dtype), X.astype("float16")).ops[0] == "layer_norm"


@pytest.mark.parametrize("softmax_in_heads", [False, True])
def test_attention_whose_products_take_heads_as_part_of_the_batch(softmax_in_heads):
    def attention(query, key, value, mask):
        scores = xp.reshape(query @ key.mT / 3, (2, 3, 5, 7)) + mask
        if softmax_in_heads:
            return xp.reshape(nn.softmax(scores), (6, 5, 7)) @ value
        return nn.softmax(xp.reshape(scores, (6, 5, 7))) @ value

    result = rewritten(attention, random(6, 5, 8), random(6, 7, 8), random(6, 7, 4), random(2, 1, 5, 7))
    assert result.node("attention").inputs[0].shape == (2, 5, 3, 8)
    assert "matmul" not in result.ops
