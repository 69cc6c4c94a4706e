import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import constant, primitives
from rabbet.lowering.rewrites import simplify
from tests.support import random
from tests.support.rewriting import graph_of, rewritten

X = random(2, 3, 4)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, -2.5, 3], "float32")


def cast(x, *names):
    for name in names:
        x = xp.astype(x, np.dtype(name))
    return x


def take(x, indices):
    return xp.take(x, xp.asarray(indices), axis=2)


# A function of X, and the operators that are left of it.
CASES = {
    "empty value": (lambda x: xp.exp(x[:0]), []),
    "reduction of nothing": (lambda x: xp.sum(xp.exp(x[:0]), axis=0), []),
    "product over nothing": (lambda x: x[..., :0] @ x[:, :0], []),
    "empty part": (lambda x: xp.concat([x[:0], x]), []),
    "empty part among others": (lambda x: xp.concat([x, xp.exp(x[:0]), x]), ["concat"]),
    "common nodes": (lambda x: xp.exp(x + 2) * xp.exp(x + 2), ["add", "exp", "multiply"]),
    "unequal constants": (lambda x: (x + 2) * (x + 3), ["add", "add", "multiply"]),
    "zeros of either sign": (lambda x: xp.copysign(x, 0.0) * xp.copysign(x, -0.0), ["copysign"] * 2 + ["multiply"]),
    "unequal attributes": (lambda x: nn.softmax(x, 0) * nn.softmax(x, 1), ["softmax", "softmax", "multiply"]),
    "reshapes": (lambda x: xp.reshape(xp.reshape(x, (6, 4)), (24,)), ["reshape"]),
    "reshapes that cancel": (lambda x: xp.reshape(xp.reshape(x, (6, 4)), x.shape), []),
    "transposes": (lambda x: x.T.mT, ["transpose"]),
    "transposes that cancel": (lambda x: x.T.T, []),
    "transpose of extents of 1": (lambda x: xp.permute_dims(x[:1], (1, 0, 2)), ["slice", "reshape"]),
    "slices": (lambda x: x[:, ::-1, 1:][:, 1:, ::2], ["slice"]),
    "slice of one part": (lambda x: xp.concat([x, -x], axis=1)[:, 5:2:-2], ["negative", "slice"]),
    "slice of two parts": (lambda x: xp.concat([x, -x], axis=1)[:, 2:4], ["negative", "concat", "slice"]),
    "reversal": (lambda x: x[::-1], ["slice"]),
    "reversals that cancel": (lambda x: x[::-1][::-1], []),
    "broadcasts": (lambda x: xp.broadcast_to(xp.broadcast_to(x[:1, :1], (2, 1, 4)), x.shape), ["slice", "broadcast"]),
    "broadcast operand": (lambda x: x + xp.broadcast_to(x[:1], x.shape), ["slice", "add"]),
    "broadcast only operand": (lambda x: xp.exp(xp.broadcast_to(x[:1], x.shape)), ["slice", "exp", "broadcast"]),
    "evenly spaced indices": (lambda x: take(x, [3, 1]), ["slice"]),
    "negative indices": (lambda x: take(x, [-3, -2, 3]), ["slice"]),
    "uneven indices": (lambda x: take(x, [0, 1, 3]), ["gather"]),
    "repeated indices": (lambda x: take(x, [1, 1]), ["gather"]),
    "two indices": (lambda x: x[np.arange(2)[:, None], np.arange(3)], []),
    "two uneven indices": (lambda x: x[np.arange(2)[:, None], np.arange(2)], ["gather"]),
    "and with true": (lambda x: xp.isnan(x) & np.ones(4, bool), ["isnan"]),
    "and with one": (lambda x: cast(x, "int8") & 1, ["cast", "bitwise_and"]),
    "neutral operands": (lambda x: (1 * x - 0) / 1 + -0.0, []),
    "operands that only look neutral": (lambda x: 1 / (0 - (x + 0)), ["add", "subtract", "divide"]),
    "integer zero": (lambda x: cast(x, "int8") + 0, ["cast"]),
    "decided where": (lambda x: xp.where(np.ones(4, bool), x, -x), []),
    "undecided where": (lambda x: xp.where(np.arange(4) > 1, x, -x), ["negative", "where"]),
    "widening cast": (lambda x: cast(x, "float64", "float32"), []),
    "narrowing cast": (lambda x: cast(x, "float16", "float32"), ["cast", "cast"]),
    "cast that saturates": (lambda x: cast(x, "int8", "float32", "uint8"), ["cast"] * 3),
    "reduction of one": (lambda x: xp.max(x[:1], axis=0, keepdims=True), ["slice"]),
    "other power": (lambda x: x**5, ["pow"]),
    "negative power of integers": (lambda x: cast(x, "int32") ** -1, ["cast", "pow"]),
}


@pytest.mark.parametrize(("function", "left"), CASES.values(), ids=CASES)
def test_what_is_left(function, left):
    assert rewritten(function, X, by=simplify).ops == left


def test_a_stretched_constant_shrinks():
    result = rewritten(lambda x: x * xp.broadcast_to(xp.asarray(random(4)), x.shape), X, by=simplify)
    assert result.node("multiply").inputs[1].shape == (1, 1, 4)


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, 0.5, -0.5, -1, -2])
def test_small_powers_keep_special_values(exponent):
    assert "pow" not in rewritten(lambda x: x**exponent, SPECIAL, by=simplify).ops


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_power_of_a_half_is_no_plain_square_root(dtype):
    x = np.array([-np.inf, -0.0, 4], dtype)
    graph = graph_of(lambda x: x**0.5, x)
    for (y,) in (graph.interpret([x]), simplify(graph).interpret([x])):
        assert y.tobytes() == np.array([np.inf, 0, 2], dtype).tobytes()


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_the_root_of_a_variance_is_plain(exponent):
    assert "where" not in rewritten(lambda x: (xp.mean(x**2, axis=-1) + 1e-5) ** exponent, X, by=simplify).ops


def test_indices_out_of_range_stay_to_be_reported():
    graph = graph_of(lambda x: Array(primitives.gather(x.value, constant([3, 4]), axis=2)), X)
    assert [node.op.name for node in simplify(graph).nodes] == ["gather"]


def test_branches_and_loops_neither_take_nor_give_empty_tensors():
    def function(x, empty):
        x, empty = nn.cond(xp.sum(x) > 0, lambda: (x + 1, empty + 1), lambda: (x, empty))
        return nn.while_loop(lambda x, empty: xp.sum(x) < 99, lambda x, empty: (x + 1, -empty), (x, empty))

    nodes = rewritten(function, X, X[:0], by=simplify).graph.nodes
    assert {"cond", "loop"} <= {node.op.name for node in nodes}
    assert all(x.size for node in nodes for x in (*node.inputs, *node.outputs))
