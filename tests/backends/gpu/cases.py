"""Functions that reach each path of the GPU schedules, at sizes that fit no tile."""

import numpy as np

from rabbet import nn, xp
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from tests.support import random


def half(*shape, seed=0):
    return random(*shape, dtype="float16", seed=seed)


def with_nan(x):
    x.flat[[3, x.size // 2, x.size // 2 + 1]] = np.nan
    return x


def quantised_conv(channels, filters, groups):
    weights = random(3, 3, channels // groups, filters, dtype="int8")
    points = np.asarray(131, np.uint8), random(filters, dtype="int8")
    window = {"strides": (2, 1), "padding": ((1, 1), (0, 2)), "dilation": (1, 1), "groups": groups}
    return lambda x: integer_conv(x, weights, *points, **window), random(2, 7, 6, channels, dtype="uint8")


def separable(channels, filters, taps=3, multiplier=1, **window):
    weights, mixed = random(taps, taps, channels, multiplier), channels * multiplier

    def block(x):
        middle = nn.relu6(nn.depthwise_conv2d(x, weights, random(mixed), **window))
        return nn.conv2d(middle, random(1, 1, mixed, filters), random(filters))

    return block


def quantised_separable():
    depthwise, x = quantised_conv(8, 8, 8)
    points = np.int8(-3), random(5, dtype="int8")
    return lambda x: integer_matmul(saturated(depthwise(x) >> 8, "int8"), random(1, 1, 8, 5, dtype="int8"), *points), x


def saturated(x, dtype, low=None, high=None):
    limits = np.iinfo(dtype)
    return xp.astype(xp.clip(x, limits.min if low is None else low, high or limits.max), np.dtype(dtype))


WIDE = np.int32([*range(-300, 302), -(2**31), 2**31 - 1] * 8)

# By schedule; each case is a function and its inputs.
CASES = {
    "maps": [
        (lambda x, y: xp.tanh(x * 1.0000001 + y), random(3, 50, 8), random(1, 50, 1)),
        (lambda x: xp.permute_dims(x, (0, 2, 3, 1)) + 1, random(2, 3, 6, 10)),
        (lambda x: xp.permute_dims(x, (0, 2, 1)), random(2, 44, 76)),
        (lambda x: xp.permute_dims(x, (2, 1, 0)), random(37, 3, 11, dtype="int8")),
        (lambda x, y: xp.concat([x, -y, x[:, ::-1]], axis=1), random(9, 8), random(9, 4)),
        (lambda x, y: xp.concat([x, y], axis=0) * 3, random(5, 3, dtype="int16"), random(2, 3, dtype="int16")),
        (lambda x, i: xp.take(x, i, axis=0) + 1, random(20, 24), np.array([19, 0, -3, 7])),
        (lambda x: x * x * x + (2**31 - 1), random(64, dtype="int32") * 2**20),
        (lambda x: xp.astype(x, xp.float64) * 0.1234567890123456, random(7)),
    ],
    "concatenations": [
        (
            lambda x, y: nn.relu(xp.concat([x, y, -x, y * y, x], axis=2) * random(104)),
            random(5, 9, 24),
            random(5, 9, 16),
        ),
        (lambda x, y: xp.concat([x[..., ::2], y], axis=1), random(70, 3, 6), random(70, 2, 3)),
        (lambda x, y: xp.concat([x, y], axis=1), half(4000, 58), half(4000, 6)),
    ],
    "rows": [
        (lambda x: xp.sum(x, axis=-1), random(5, 3001)),
        (lambda x: xp.mean(x, axis=(1, 2)), random(3, 7, 7, 36)),
        (lambda x: xp.mean(x, axis=(1, 2)), random(2, 50, 61, 12) + 1),
        (lambda x: xp.argmax(x, axis=0), half(4100, 16)),
        (lambda x: xp.max(x, axis=(0, 2)), with_nan(random(9, 13, 6))),
        (lambda x: xp.sum(x), random(70000, dtype="int32")),
        (lambda x: xp.any(x > 2, axis=0), random(40, 12)),
        (lambda x: xp.argmax(x, axis=1), with_nan(random(6, 301))),
        (lambda x: xp.argmin(x // 64, axis=0), random(50, 12, dtype="int8")),
        (lambda x: nn.softmax(x * 30), random(11, 77)),
        (lambda x: nn.softmax(x, axis=1), random(2, 21, 10)),
        (lambda x: nn.softmax(x), random(2, 40004)),
        (lambda x: xp.argmax(x, axis=1), random(3, 300_001)),
        (lambda x: xp.all(x > -4, axis=0), random(50_000, 6)),
        (lambda x, y: nn.layer_norm(x + y + 10, random(200), random(200)), random(7, 200), random(7, 200, seed=1)),
    ],
    "groups": [
        (lambda x: nn.silu(nn.group_norm(x + 10, 4, random(40), random(40))), random(2, 9, 7, 40)),
        (lambda x: nn.group_norm(x, 1), random(2, 40, 91, 36)),
        (lambda x: nn.instance_norm(x), with_nan(random(3, 50, 12))),
        (lambda x: nn.group_norm(x, 3), random(5, 21)),
        (lambda x: xp.moveaxis(nn.group_norm(xp.moveaxis(x, 1, -1), 2), -1, 1), half(2, 6, 5, 8)),
    ],
    "windows": [
        (lambda x: nn.max_pool(x, 3, stride=2, padding=1), with_nan(random(2, 13, 12, 8))),
        (lambda x: nn.max_pool(x, 2, padding="same"), random(1, 5, 7, 3, dtype="int8")),
        (lambda x: nn.avg_pool(x, (5, 11), stride=1, padding="same"), random(1, 9, 12, 4)),
        (lambda x: nn.relu6(nn.depthwise_conv2d(x, random(3, 3, 32, 1), random(32), padding=1)), random(2, 24, 24, 32)),
        (lambda x: nn.depthwise_conv2d(x, random(5, 5, 3, 2), stride=2, dilation=2, padding=4), random(1, 9, 11, 3)),
        (lambda x: nn.depthwise_conv2d(x, random(7, 7, 6, 1), padding=3), with_nan(random(2, 9, 14, 6))),
        (lambda x: nn.conv1d(x, random(15, 1, 4), padding=7, groups=4), random(2, 30, 4)),
        quantised_conv(8, 8, 8),
    ],
    "products": [
        (lambda x: nn.gelu(nn.linear(x, random(72, 100), random(100))), random(2, 35, 72)),
        (lambda x: x @ random(1001, 13), random(1, 1001)),
        (lambda x, y: xp.permute_dims(x @ y.mT, (2, 0, 1, 3)), random(2, 1, 17, 9), random(1, 3, 19, 9)),
        (lambda x, y: x @ y, random(5, 6, dtype="float64"), random(6, 7, dtype="float64")),
        (lambda x: nn.relu(nn.conv2d(x, random(3, 3, 16, 20), random(20), padding=1)), random(1, 7, 9, 16)),
        (lambda x: nn.conv2d(x, random(7, 7, 3, 10), stride=2, padding=3), random(2, 15, 13, 3)),
        (lambda x: nn.conv1d(x, random(3, 4, 15), dilation=3, groups=3), random(2, 21, 12)),
        (lambda x: nn.conv3d(x, random(2, 3, 1, 2, 4), padding="same"), random(1, 4, 5, 3, 2)),
        quantised_conv(12, 10, 2),
        (
            lambda x, point: integer_matmul(x, random(70, 9, dtype="int8"), point, random(9, dtype="int8")),
            random(13, 70, dtype="uint8"),
            random(13, 1, dtype="uint8"),
        ),
    ],
    "separable": [
        (lambda x: separable(12, 12, padding=1)(x) + x, random(2, 7, 9, 12)),
        (separable(7, 70, taps=5, multiplier=2, stride=2, dilation=2, padding=3), random(1, 11, 10, 7)),
        (separable(200, 6, padding="same"), with_nan(random(1, 6, 5, 200))),
        quantised_separable(),
    ],
    "scatters": [
        (
            lambda x, y: nn.scatter_nd(x * 2, xp.argmax(y, axis=1)[:3, None], y[:3], "add") + 1,
            random(9, 6),
            random(4, 6),
        ),
        (
            lambda x, i, y: nn.scatter_nd(nn.softmax(x), i[:4], y[:4]),
            random(5, 8),
            np.array([[1], [4], [1], [0]]),
            random(4, 8),
        ),
    ],
    "bytes": [
        (lambda x: saturated(x, "int8"), WIDE),
        (lambda x: saturated(x, "uint8"), WIDE),
        (lambda x: saturated(x, "int8", low=-5), WIDE),
        (lambda x: saturated(x, "uint8", low=-128, high=127), WIDE),
        (lambda x: xp.astype(saturated(x, "int8"), xp.int32) * 3, WIDE),
        (lambda x: xp.astype(xp.astype(xp.maximum(x, 5), xp.uint8), xp.int64), random(4096, dtype="int8")),
        (lambda x: xp.minimum(x * x, 200) >> 1, random(4096, dtype="uint8")),
        (lambda x: nn.max_pool(x, 3, stride=2, padding=1) + 100, random(2, 14, 14, 32, dtype="int8")),
    ],
    "halves": [
        (lambda x: xp.astype(xp.permute_dims(x, (0, 2, 3, 1)), xp.float16), random(2, 3, 8, 8)),
        (lambda x: nn.max_pool(x, 3, stride=2, padding=1), half(1, 12, 12, 16)),
        (lambda x: xp.mean(x, axis=(1, 2)), half(2, 7, 7, 64)),
        (lambda x, y: nn.layer_norm(x + y, half(768), half(768)), half(5, 768), half(5, 768, seed=1)),
        (lambda x: nn.conv2d(x, half(3, 3, 8, 8), padding=1), half(1, 5, 5, 8)),
    ],
}
