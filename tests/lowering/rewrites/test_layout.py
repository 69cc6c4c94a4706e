import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.graph import constant, primitives
from tests.support import random
from tests.support.rewriting import rewritten


def conv(x, seed=0, channels=8):
    weights = random(3, 3, x.shape[1], channels, seed=seed) / 8
    return nn.conv2d(x, weights, random(channels, seed=seed), padding=1, channels_first=True)


def pad(x):
    return Array(primitives.pad(x.value, constant(1, x.dtype), padding=((0, 0), (1, 0), (0, 2), (1, 1))))


def squeeze_and_excite(x):
    return x * nn.sigmoid(conv(nn.relu(conv(xp.mean(x, axis=(2, 3), keepdims=True), 1)), 2))


def regroup(x, split, axes, shape):
    return xp.reshape(xp.permute_dims(xp.reshape(x, split), axes), shape)


def shuffle(x):
    return regroup(x, (2, 2, 4, 4, 6), (0, 2, 1, 3, 4), x.shape)


def depth_to_space(x):
    return regroup(x, (2, 2, 2, 2, 4, 6), (0, 1, 4, 2, 5, 3), (2, 2, 8, 12))


def shuffle_block(x):
    x = shuffle(x)
    return shuffle(xp.concat([x[:, :4], nn.relu(conv(x[:, 4:], 1, channels=4))], axis=1))


# What lies between two channels-first convolutions, and how many transposes it needs in any layout.
BETWEEN = {
    "activation": (lambda x: nn.prelu(x, random(8, 1, 1)), 0),
    "residual": (lambda x: nn.relu(x + conv(nn.relu(x), 1)), 0),
    "several readers": (lambda x: xp.concat([conv(x, 1), xp.tanh(x), conv(-x, 2)], axis=1), 0),
    "reduction": (lambda x: x - xp.max(x, axis=(1, 3), keepdims=True), 0),
    "squeeze and excite": (squeeze_and_excite, 0),
    "slice": (lambda x: x[:, 1:, ::2, ::-1], 0),
    "pad": (pad, 0),
    "resize": (lambda x: xp.take(x, xp.asarray([0, 0, 1, 3]), axis=2), 0),
    "softmax": (lambda x: nn.softmax(x, 1), 0),
    "running sum": (lambda x: xp.cumulative_sum(x, axis=2), 0),
    "pool": (lambda x: to_channels_first(nn.max_pool(to_channels_last(nn.relu(x)), 2)) + 1, 0),
    "rows as one axis": (lambda x: xp.reshape(nn.softmax(xp.reshape(x, (2, 8, 24))), x.shape), 0),
    "channel shuffle": (lambda x: nn.relu(shuffle(nn.relu(x))), 1),
    "depth to space": (lambda x: nn.relu(depth_to_space(nn.relu(x))), 1),
    "shuffle block": (shuffle_block, 2),
    "its own transpose": (lambda x: x[..., :4] + x[..., :4].mT, 1),
}


@pytest.mark.parametrize(("between", "needed"), BETWEEN.values(), ids=BETWEEN)
def test_a_channels_first_model_is_transposed_only_at_its_ends(between, needed):
    result = rewritten(lambda x: conv(between(conv(x)), 3), random(2, 3, 4, 6))
    assert result.counts["transpose"] == 2 + needed


def test_an_inner_tensor_that_is_an_output_keeps_its_layout():
    def function(x):
        inner = nn.relu(conv(x))
        return inner, conv(inner, 1)

    assert rewritten(function, random(2, 3, 4, 6)).counts["transpose"] == 3


def test_a_transpose_stays_where_moving_it_would_make_more():
    assert rewritten(lambda x, y: x.T + y, random(3, 4), random(4, 3)).ops == ["transpose", "add"]


def test_a_transpose_stays_above_a_reshape_that_merges_what_it_brought_together():
    assert rewritten(lambda x: xp.reshape(x.T, (12,)), random(3, 4)).ops == ["transpose", "reshape"]


def test_elementwise_nodes_join_the_product_before_a_reshape_or_a_transpose():
    def function(x, other):
        heads = xp.reshape(x @ random(4, 6), (5, 2, 3))
        return nn.relu(xp.permute_dims(heads + other, (1, 0, 2)) * random(2, 1, 3))

    ops = rewritten(function, random(5, 4), random(5, 2, 3)).ops
    assert [op for op in ops if op != "reshape"] == ["matmul", "add", "multiply", "relu", "transpose"]
    assert ops[-2:] == ["reshape", "transpose"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.relu(xp.reshape(x, (10, 2))),
        lambda x: (nn.relu(xp.reshape(y := x @ random(4, 4), (10, 2))), y),
        lambda x: xp.reshape(x @ random(4, 4), (10, 2)) + np.float32([1, 2]),
    ],
    ids=["no anchor", "another reader", "an operand that does not fit"],
)
def test_elementwise_nodes_stay_after_a_reshape(function):
    assert "hoist_into_epilogue" not in rewritten(function, random(5, 4)).rules


@pytest.mark.parametrize(("shift", "left"), [(1, ["add"]), (random(2), ["reshape", "add", "reshape"])])
def test_reshapes_around_an_elementwise_node_cancel(shift, left):
    assert rewritten(lambda x: xp.reshape(xp.reshape(x, (10, 2)) + shift, x.shape), random(5, 4)).ops == left


@pytest.mark.parametrize(("shape", "stays"), [((6, 4), False), ((2, 12), True)])
def test_a_broadcast_passes_a_reshape_that_keeps_its_axes_apart(shape, stays):
    result = rewritten(
        lambda x, y: xp.reshape(xp.broadcast_to(x, (2, 3, 4)), shape) + y, random(1, 1, 4), random(*shape)
    )
    assert ("broadcast" in result.ops) == stays
