"""Layers against their definitions, written out in NumPy. The importers' tests compare the rest with other engines."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from tests.support import random

IMAGE = random(2, 4, 6, 12)


def assert_close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("size", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 3, 1), (3, 2, 2), (3, 1, 2)])
@pytest.mark.parametrize("crop", [(0, 0), (2, 1), (-1, -2)])
def test_a_transposed_convolution_spreads_each_pixel(size, stride, dilation, crop):
    x, weights = random(1, 5, 2), random(size, 2, 3)
    full = np.zeros((1, 4 + 4 * stride + (size - 1) * dilation + 1, 3))
    for pixel, tap in np.ndindex(5, size):
        full[:, 2 + pixel * stride + tap * dilation] += x[:, pixel] @ weights[tap]
    got = nn.conv_transpose(x, weights, stride=stride, dilation=dilation, padding=[crop])
    assert_close(got, full[:, 2 + crop[0] : full.shape[1] - 2 - crop[1]])


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_padding_is_numpys_however_wide(mode):
    assert_close(nn.pad(IMAGE[0, 0], [(8, 1), (-2, 3)], mode), np.pad(IMAGE[0, 0, :, 2:], [(8, 1), (0, 3)], mode))


def test_blocks_move_between_space_depth_and_batch():
    assert_close(nn.space_to_depth(IMAGE, (2, 3))[..., 48:60], IMAGE[:, 1::2, 1::3])
    assert_close(nn.space_to_depth(IMAGE, (2, 3), blocks_first=False)[..., 4::6], IMAGE[:, 1::2, 1::3])
    assert_close(nn.space_to_batch(IMAGE, (2, 3))[8:10], IMAGE[:, 1::2, 1::3])
    for order in (True, False):
        assert_close(nn.depth_to_space(nn.space_to_depth(IMAGE, 2, blocks_first=order), 2, blocks_first=order), IMAGE)
    assert_close(nn.batch_to_space(nn.space_to_batch(IMAGE, [3], [(2, 0)]), [3], [(2, 0)]), IMAGE)
    assert_close(nn.channel_shuffle(np.arange(6), 2), [0, 3, 1, 4, 2, 5])


@pytest.mark.parametrize(
    ("mode", "want"),
    [("update", 2), ("add", 13), ("subtract", 3), ("multiply", 48), ("max", 8), ("min", 2), ("mean", 4)],
)
def test_scatter_combines_repeated_indices(mode, want):
    assert_close(nn.scatter_nd(np.array([[1, 8]]), [[0, 1], [-1, -1]], [3, 2], mode), [[1, want]])


def test_top_k_and_one_hot():
    assert_close(nn.top_k(np.array([1, 5, 3, 5]), 3), [[5, 5, 3], [1, 3, 2]])
    assert_close(nn.one_hot([2, -1, 0], 3, axis=0), [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def test_local_response_norm_within_a_channel():
    squares = np.pad(IMAGE**2, [(0, 0), (1, 1), (1, 1), (0, 0)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, (3, 3), (1, 2)).sum((-2, -1))
    assert_close(nn.local_response_norm(IMAGE, 3, alpha=0.1, axes=(1, 2)), IMAGE / np.sqrt(1 + 0.1 * sums))


def test_extreme_inputs_do_not_overflow():
    x = np.float32([-200, 0, 200])
    assert_close(nn.softplus(x), [0, np.log(2), 200])
    assert_close(nn.log_softmax(x), [-400, -200, 0])
    assert_close(nn.l2_normalize(np.float16([300, 400, 0])), np.float16([0.6, 0.8, 0]))


def test_an_lstm_with_every_option():
    x, weights, recurrent, bias, projection = random(4, 2, 3), random(3, 15), random(2, 15), random(15), random(5, 2)
    peephole, scales = dict(zip("fo", random(2, 5), strict=True)), dict(zip("fgo", random(3, 5), strict=True))

    def gate(name, sums, c):
        columns = slice(5 * "fgo".index(name), 5 * "fgo".index(name) + 5)
        y = sums[:, columns] + peephole.get(name, 0) * c
        y = (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True) * scales[name] + bias[columns]
        return np.tanh(y) if name == "g" else 1 / (1 + np.exp(-y))

    h, c, want = np.zeros((2, 2)), np.zeros((2, 5)), []
    for item in x:
        sums = item @ weights + h @ recurrent
        c = np.clip(gate("f", sums, c) * c + (1 - gate("f", sums, c)) * gate("g", sums, c), -0.5, 0.5)
        h = np.clip(gate("o", sums, c) * np.tanh(c) @ projection + bias[:2], -0.9, 0.9)
        want.append(h)
    outputs, state = nn.lstm(
        x, weights, recurrent, bias, gates="fgo", peephole=peephole, layer_norm=scales, cell_clip=0.5,
        projection=projection, projection_bias=bias[:2], projection_clip=0.9,
    )  # fmt: skip
    assert_close(outputs, want)
    assert_close(state[1], c)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: nn.resize(x, (2, 2), coordinates="centre"),
        lambda x: nn.pad(x, [(1, 1)]),
        lambda x: nn.depth_to_space(x, 5),
        lambda x: nn.top_k(x, 13),
        lambda x: nn.group_norm(x, 5),
        lambda x: nn.conv_transpose(x, xp.ones((2, 2, 5, 1), dtype=x.dtype)),
        lambda x: nn.lstm(x[0], random(12, 8), random(2, 8), gates="io"),
    ],
)
def test_mistakes_are_model_errors(mistake):
    with pytest.raises(rb.ModelError):
        mistake(xp.asarray(IMAGE))
