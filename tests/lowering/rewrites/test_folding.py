import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import constant, primitives
from tests.support import random
from tests.support.rewriting import rewritten, stored

IMAGE = random(2, 5, 6, 4)
ROWS = random(2, 3, 32)


def conv(x, **options):
    return nn.conv2d(x, random(3, 3, 4, 4).astype(x.dtype), random(4).astype(x.dtype), **options)


def linear(x, seed=0, bias=True):
    return nn.linear(x, stored(random(32, 32, seed=seed)), random(32, seed=seed) if bias else None)


def norm(x):
    n = x.shape[-1]
    return nn.batch_norm(x, random(n, seed=1), random(n, seed=2), random(n, seed=3), 1 + random(n, seed=4) ** 2)


def pad(x, fill=0, padding=((0, 0), (1, 1), (0, 1), (0, 0))):
    return Array(primitives.pad(x.value, constant(fill, x.dtype), padding=padding))


def test_batch_norm_folds_into_weights_and_one_bias():
    assert rewritten(lambda x: norm(conv(x)), IMAGE).ops == ["conv", "add"]
    assert rewritten(lambda x: norm(nn.depthwise_conv2d(x, random(3, 3, 4, 2))), IMAGE).ops == ["conv", "add"]
    assert rewritten(lambda x: (2 * norm(linear(x)) - 1) / 3, ROWS).ops == ["matmul", "add"]


UNFOLDED = {
    "read by another": lambda x: (y := conv(x), norm(y), nn.relu(y)),
    "not per channel": lambda x: conv(x) * random(4, 1),
    "infinite": lambda x: conv(x) * np.float32([1, np.inf, 2, 3]),
    "division by zero": lambda x: conv(x) / np.float32([1, 0, 2, 3]),
    "division of a constant": lambda x: 2 / conv(x),
    "half precision": lambda x: conv(xp.astype(x, xp.float16)) * 3,
    "after an activation": lambda x: nn.relu(conv(x)) * -2,
    "weights that are an input": lambda x: (x @ x.mT) * 2,
}


@pytest.mark.parametrize("function", UNFOLDED.values(), ids=UNFOLDED)
def test_a_scale_that_must_stay(function):
    assert "fold_scale_into_weights" not in rewritten(function, IMAGE).rules


def test_rounding_by_a_large_shift_survives():
    assert rewritten(lambda x: linear(x, bias=False) + 12582912.0 - 12582912.0, ROWS).ops[-2:] == ["add", "subtract"]


def test_a_pad_folds_into_a_convolution():
    assert rewritten(lambda x: conv(pad(x), padding=1, stride=2), IMAGE).node("conv").attrs["padding"] == (
        (2, 2),
        (1, 2),
    )


@pytest.mark.parametrize(("fill", "folds"), [(3, True), (0, False)])
def test_an_integer_convolution_absorbs_a_pad_of_its_zero_point(fill, folds):
    def function(x):
        options = {"strides": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}
        return nn.integer_conv(pad(x, fill), random(3, 3, 4, 2, dtype="int8"), np.int8(3), np.int8(0), **options)

    assert ("pad" not in rewritten(function, random(1, 4, 4, 4, dtype="int8")).ops) == folds


PADS = {
    "conv, other fill": (lambda x: conv(pad(x, 1)), False),
    "conv, channels": (lambda x: conv(pad(x[..., :3], 0, ((0, 0), (1, 1), (0, 0), (1, 0)))), False),
    "max pool, zeros": (lambda x: nn.max_pool(pad(-abs(x)), 2), False),
    "max pool, -inf": (lambda x: nn.max_pool(pad(x, -np.inf), 2), True),
    "max pool, zeros after relu": (lambda x: nn.max_pool(pad(nn.relu(x)), 2), True),
    "max pool, a window of only zeros": (lambda x: nn.max_pool(pad(nn.relu(x)), 2, padding=1), False),
    "average pool, zeros": (lambda x: nn.avg_pool(pad(x), 2, padding=1), True),
    "average pool, ones": (lambda x: nn.avg_pool(pad(x, 1), 2), False),
}


@pytest.mark.parametrize(("function", "folds"), PADS.values(), ids=PADS)
def test_a_pad_folds_only_where_its_fill_makes_no_difference(function, folds):
    assert ("pad" not in rewritten(function, IMAGE).ops) == folds


@pytest.mark.parametrize(("axes", "folds"), [((0, 3, 1, 2), True), ((3, 0, 1, 2), False)])
def test_flattening_transposed_features_reorders_the_weights(axes, folds):
    result = rewritten(lambda x: xp.reshape(xp.permute_dims(x, axes), (2, 120)) @ stored(random(120, 9)), IMAGE)
    assert ("transpose" not in result.ops) == folds


def test_projections_of_one_input_become_one():
    result = rewritten(lambda x: (linear(x, 1), linear(x, 2, bias=False), linear(x, 3)), ROWS)
    assert result.ops == ["matmul", "add", "slice", "slice", "slice"]
    assert result.node("matmul").inputs[1].is_weight


@pytest.mark.parametrize(
    "function",
    [lambda x: (linear(x, 1), linear(-x, 2)), lambda x: (linear(x, 1), nn.relu(linear(x, 2)))],
    ids=["other inputs", "an epilogue"],
)
def test_projections_that_stay_apart(function):
    assert rewritten(function, ROWS).counts["matmul"] == 2


def gated(x, bias=True, also=lambda y: ()):
    y = nn.linear(x, stored(random(8, 12)), stored(random(12)) if bias else None)
    return y[..., ::2] * nn.gelu(y[..., 1::2]), *also(y)


@pytest.mark.parametrize("bias", [True, False])
def test_a_product_whose_halves_gate_each_other_becomes_two(bias):
    ops = rewritten(lambda x: gated(x, bias), random(2, 5, 8)).ops
    assert [op for op in ops if op != "add"] == ["matmul", "gelu", "matmul", "multiply"]


@pytest.mark.parametrize(("rows", "also"), [(1, lambda y: ()), (5, lambda y: [y])], ids=["one row", "wanted whole"])
def test_a_gated_product_that_stays_one(rows, also):
    assert rewritten(lambda x: gated(x, also=also), random(rows, 8)).counts["matmul"] == 1


def one_hot(codes, positions):
    return xp.astype(codes[..., None] == np.int32(positions), xp.float32)


CODES = np.int32([[0, 3, -1, 4, 2, 99], [1, 1, 0, 3, 2, -4]])


def test_a_product_with_one_hot_rows_is_a_table_that_absorbs_what_follows():
    result = rewritten(lambda codes: nn.gelu(one_hot(codes, range(4)) @ random(4, 5) + random(5)), CODES)
    assert result.ops[-1] == "gather"
    assert "matmul" not in result.ops


def test_other_positions_are_not_one_hot():
    assert "matmul" in rewritten(lambda codes: one_hot(codes, [0, 1, 1, 3]) @ random(4, 5), CODES).ops


@pytest.mark.parametrize(("rows", "shift"), [(200, random(5)), (4, random(6, 5))], ids=["large table", "by position"])
def test_work_that_stays_out_of_a_table(rows, shift):
    assert rewritten(lambda codes: xp.asarray(random(rows, 5))[codes % 4] + shift, CODES).ops[-1] == "add"


def test_space_to_batch_around_a_convolution_is_a_dilation():
    def function(x):
        y = nn.relu(conv(nn.space_to_batch(x, (2, 3), [(2, 3), (3, 3)])))
        return nn.batch_to_space(y, (2, 3), [(0, 1), (0, 0)])

    result = rewritten(function, IMAGE)
    assert result.ops == ["conv", "add", "relu"]
    assert result.node("conv").attrs["dilation"] == (2, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.batch_to_space(conv(nn.space_to_batch(x, (2, 3)), padding=1), (3, 2)),
        lambda x: nn.batch_to_space(conv(nn.space_to_batch(x, (2, 3)), stride=2), (2, 3)),
        lambda x: nn.batch_to_space(conv(nn.space_to_batch(x, (2, 3))) + random(2, 1), (2, 3)),
    ],
    ids=["other blocks", "a stride", "a shift by position"],
)
def test_what_is_not_a_dilation(function):
    assert rewritten(function, random(1, 12, 12, 4)).node("conv").attrs["dilation"] == (1, 1)


@pytest.mark.parametrize(("crop", "folds"), [(np.s_[:, 1:, :-1], True), (np.s_[:, 2:], False), (np.s_[1:], False)])
def test_a_crop_folds_into_a_convolution_as_far_as_its_padding_goes(crop, folds):
    assert ("slice" not in rewritten(lambda x: nn.relu(conv(x, padding=1))[crop], IMAGE).ops) == folds


def encoder(x):
    q, k, v = (xp.reshape(linear(x, seed), (2, 8, 4, 8)) for seed in range(3))
    x = nn.layer_norm(x + xp.reshape(nn.attention(q, k, v, random(8, 8)), x.shape))
    return x + nn.gelu(linear(x, 4))


def test_only_the_token_that_is_read_is_computed():
    result = rewritten(lambda x: encoder(x)[:, 0], random(2, 8, 32))
    assert result.node("attention").output.shape == (2, 1, 4, 8)
    assert result.node("gelu").output.shape == (2, 1, 32)


@pytest.mark.parametrize(
    "function",
    [lambda x: encoder(x)[:, 1:], lambda x: encoder(x)[..., :4], lambda x: ((y := encoder(x))[:, 0], y)],
    ids=["most rows", "columns", "another reader"],
)
def test_slices_that_stay_last(function):
    assert "slice_before_computing" not in rewritten(function, random(2, 8, 32)).rules


@pytest.mark.parametrize(
    ("window", "options", "folds"),
    [
        ((1, 3, 3), {"stride": (1, 2, 1), "padding": (0, 1, 1)}, True),
        ((3, 3, 3), {}, False),
        ((1, 3, 3), {"stride": 2}, False),
        ((1, 3, 3), {"padding": 1}, False),
    ],
)
def test_frames_that_a_window_keeps_apart_are_a_batch(window, options, folds):
    result = rewritten(lambda x: nn.conv(x, random(*window, 4, 5), **options), random(2, 3, 6, 7, 4))
    assert result.ops == (["reshape", "conv", "reshape"] if folds else ["conv"])
