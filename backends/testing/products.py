"""Cases for matrix products, convolutions and attention, at sizes that leave every kind of remainder."""

from itertools import product
from typing import Any

import numpy as np

from rabbet.backends.testing.case import Case, sample
from rabbet.frontend import nn, xp
from rabbet.graph import Shape, dtypes


def _matmul(name: str, left: Shape, right: Shape, dtype: Any = "float32", *, constant: bool = True) -> Case:
    x, w = sample(*left, dtype=dtype), sample(*right, dtype=dtype, seed=1)
    if constant:
        return Case(f"matmul-{name}", lambda x: nn.relu(x @ w + sample(right[-1], dtype=dtype)), [x])
    return Case(f"matmul-{name}", xp.matmul, [x, w])


def _conv(name: str, image: Shape, window: Shape, dtype: Any = "float32", **options: Any) -> Case:
    w, bias = sample(*window, dtype=dtype, seed=1), sample(window[-1], dtype=dtype)
    return Case(f"conv-{name}", lambda x: nn.relu(nn.conv(x, w, bias, **options)), [sample(*image, dtype=dtype)])


def _integer_conv(
    name: str, image: Shape, window: Shape, types: tuple[str, str], w_zero: Any = 0, **changes: Any
) -> Case:
    w, zeros = (
        sample(*window, dtype=types[1], seed=1),
        (np.array(3 * (types[0] != "int16"), types[0]), np.array(w_zero, types[1])),
    )
    attrs = {"strides": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1, **changes}
    return Case(
        f"integer-conv-{name}", lambda x: nn.integer_conv(x, w, *zeros, **attrs) + 7, [sample(*image, dtype=types[0])]
    )


def _attention(
    name: str, queries: Shape, keys: Shape, mask: Any = None, dtype: Any = "float32", **options: Any
) -> Case:
    inputs = [sample(*queries, dtype=dtype), sample(*keys, dtype=dtype, seed=1), sample(*keys, dtype=dtype, seed=2)]
    return Case(
        f"attention-{name}", lambda *xs: nn.attention(*xs, **options), inputs if mask is None else [*inputs, mask]
    )


def _cached(name: str, queries: Shape, keys: Shape, offsets: list[int], dtype: Any = "float32", **options: Any) -> Case:
    """Attention over a cache `[batch, heads, places, depth]`, whose places past each row's tokens hold NaN."""
    caches = [sample(*keys, dtype=dtype, seed=seed) for seed in (1, 2)]
    for cache, (row, offset) in product(caches, enumerate(offsets)):
        cache[row, :, offset + queries[1] :] = np.nan

    def attend(query: Any, key: Any, value: Any, offset: Any) -> Any:
        key, value = (xp.permute_dims(x, (0, 2, 1, 3)) for x in (key, value))
        return nn.attention(query, key, value, causal=True, offset=offset, **options)

    return Case(f"attention-{name}", attend, [sample(*queries, dtype=dtype), *caches, np.array(offsets)])


def _blockwise(name: str, left: Shape, out: int, zeros: bool = False, dtype: Any = "float32", **options: Any) -> Case:
    bits, blocks = options.get("bits", 4), -(-left[-1] // options.get("block_size", 32))
    steps, points = (sample(out, n, dtype="uint8", seed=1) >> 8 - bits for n in (left[-1], blocks))
    scales = sample(out, blocks, dtype=dtype, seed=2)
    return Case(
        f"blockwise-{name}",
        lambda x: nn.relu(nn.blockwise_linear(x, steps, scales, points if zeros else None, **options)),
        [sample(*left, dtype=dtype)],
    )


def _stored_narrow(name: str, rows: int, half: Any) -> Case:
    weights = sample(192, 200, dtype=half, seed=1).astype("float32")
    return Case(f"matmul-{name}", lambda x: nn.rms_norm(x) @ weights + 1, [sample(rows, 192)])


_ONE = ((1, 1), (1, 1))
_BYTES, _UNSIGNED = ("int8", "int8"), ("uint8", "uint8")

PRODUCTS = [
    _matmul("tiles", (50, 40), (40, 128)),
    _matmul("odd", (2, 13, 7), (7, 83)),
    _matmul("one-row", (1, 300), (300, 200)),
    _matmul("few-columns", (33, 20), (20, 3)),
    _matmul("one-column", (9, 20), (20, 1)),
    _matmul("large", (130, 520), (520, 272)),
    _matmul("batched-weights", (3, 5, 8), (3, 8, 20)),
    _matmul("run-time", (2, 3, 17, 9), (2, 3, 9, 35), constant=False),
    _matmul("run-time-stretched", (2, 1, 5, 9), (1, 3, 9, 6), constant=False),
    _matmul("float64", (9, 20), (20, 21), "float64"),
    _matmul("int32", (9, 20), (20, 21), "int32", constant=False),
    _matmul("float16", (9, 40), (40, 24), "float16"),
    _matmul("bfloat16", (9, 40), (40, 24), dtypes.bfloat16),
    Case("matmul-transposed", lambda x, y: (x.T @ y.T).T, [sample(12, 19), sample(33, 12)]),
    Case("matmul-constant-left", lambda x: sample(7, 12) @ x, [sample(12, 19)]),
    Case(
        "matmul-heads",
        lambda x: xp.permute_dims(xp.reshape(x @ sample(8, 96), (11, 3, 32)), (1, 0, 2)),
        [sample(11, 8)],
    ),
    Case("matmul-is-not-tf32", lambda x: x @ np.eye(128, dtype="f") == 1024.5, [np.full((128, 128), 1024.5, "f")]),
    _conv("1x1", (2, 7, 7, 40), (1, 1, 40, 72)),
    _conv("1x1-strided", (1, 14, 13, 16), (1, 1, 16, 32), stride=2),
    _conv("3x3", (2, 9, 8, 12), (3, 3, 12, 20), padding="same"),
    _conv("3x3-wide", (1, 6, 53, 5), (3, 3, 5, 16), padding="same"),
    _conv("3x3-deep", (2, 14, 15, 64), (3, 3, 64, 72), padding="same"),
    _conv("3x3-deep-valid", (1, 30, 29, 40), (3, 3, 40, 64)),
    _conv("stem", (1, 33, 61, 3), (7, 7, 3, 64), stride=2, padding=3),
    _conv("channels-first", (1, 3, 20, 50), (3, 3, 3, 8), stride=2, padding="same", channels_first=True),
    _conv("dilated", (1, 11, 12, 6), (3, 2, 6, 5), dilation=(2, 3), padding=((2, 1), (0, 3))),
    _conv("grouped", (1, 6, 7, 12), (3, 3, 4, 18), groups=3, padding=1),
    _conv("1d", (2, 100, 6), (5, 6, 17), padding="same", dilation=2),
    _conv("3d", (1, 4, 5, 6, 3), (2, 3, 3, 3, 7), padding="same"),
    _conv("float16", (1, 9, 8, 16), (3, 3, 16, 24), "float16", padding="same"),
    _conv("bfloat16", (1, 9, 8, 16), (3, 3, 16, 24), dtypes.bfloat16, padding="same"),
    _conv("depthwise", (2, 9, 29, 40), (3, 3, 1, 40), groups=40, padding="same"),
    _conv("depthwise-strided", (1, 14, 14, 6), (5, 5, 1, 6), groups=6, stride=2, padding="same"),
    _conv("depthwise-dilated", (1, 9, 9, 32), (3, 3, 1, 32), groups=32, dilation=4, padding="same"),
    _conv("depthwise-1d", (1, 700, 16), (3, 1, 16), groups=16, padding="same"),
    _conv("depthwise-multiplier", (1, 6, 6, 4), (3, 3, 1, 12), groups=4),
    Case(
        "conv-run-time-weights",
        lambda x, w: nn.conv(x, w, groups=2, padding=1),
        [sample(1, 5, 6, 8), sample(3, 3, 4, 10)],
    ),
    Case("conv-residual", lambda x: nn.relu(nn.conv(x, sample(1, 1, 32, 32), sample(32)) + x), [sample(1, 5, 5, 32)]),
    Case(
        "conv-keeps-nan",
        lambda x: nn.relu(nn.conv(x, sample(3, 3, 64, 64), padding=1)),
        [np.where(sample(1, 16, 16, 64) > 3.6, np.nan, 1).astype("f")],
    ),
    Case("conv-transpose", lambda x: nn.conv_transpose(x, sample(4, 4, 6, 5), stride=2), [sample(1, 5, 4, 6)]),
    _integer_conv("1x1", (1, 7, 7, 24), (1, 1, 24, 40), _BYTES),
    _integer_conv("stem", (1, 15, 55, 3), (3, 3, 3, 8), _BYTES, strides=(2, 2), padding=_ONE),
    _integer_conv("uint8", (1, 6, 7, 8), (3, 3, 8, 35), _UNSIGNED, 131, padding=_ONE),
    _integer_conv("zero-points", (2, 4, 4, 5), (1, 1, 5, 3), ("uint8", "int8"), [1, -2, 0]),
    _integer_conv("grouped", (1, 5, 5, 12), (2, 2, 6, 8), _BYTES, groups=2, dilation=(2, 2)),
    _integer_conv("depthwise", (1, 9, 19, 24), (3, 3, 1, 24), _BYTES, groups=24, padding=_ONE),
    _integer_conv("depthwise-uint8", (1, 9, 9, 8), (3, 3, 1, 8), _UNSIGNED, 99, groups=8, strides=(2, 2), padding=_ONE),
    _integer_conv("int16", (1, 5, 5, 7), (3, 3, 7, 16), ("int16", "int8"), padding=_ONE),
    Case(
        "integer-matmul-run-time-zero-point",
        lambda x, zero: nn.integer_matmul(x, sample(70, 50, dtype="int8"), zero, np.int8(0)),
        [sample(13, 70, dtype="uint8"), np.array(77, np.uint8)],
    ),
    Case(
        "integer-matmul-run-time-weights",
        lambda x, w: nn.integer_matmul(x, w, np.int8(-4), np.int8(9)),
        [sample(2, 5, 12, dtype="int8"), sample(2, 12, 7, dtype="int8")],
    ),
    _attention("plain", (2, 70, 3, 32), (2, 45, 3, 32)),
    _attention("long", (1, 330, 4, 28), (1, 301, 2, 28)),
    _attention("deep", (1, 30, 2, 128), (1, 150, 1, 128)),
    _attention("short", (1, 5, 2, 6), (1, 3, 2, 6)),
    _attention("one-query", (1, 1, 4, 16), (1, 20, 2, 16)),
    _attention("key-mask", (2, 33, 2, 24), (2, 33, 2, 24), sample(2, 1, 1, 33) > -1),
    _attention("causal", (1, 20, 2, 8), (1, 20, 2, 8), causal=True),
    _attention("blind-rows", (1, 18, 1, 8), (1, 2, 1, 8), sample(18, 2) > 0, nan_to_zero=True),
    _attention("float16", (1, 32, 2, 32), (1, 32, 2, 32), dtype="float16"),
    _attention("token-mask", (2, 1, 2, 20), (2, 37, 1, 20), sample(2, 2, 1, 37), softcap=2.0),
    _cached("token", (2, 1, 6, 64), (2, 2, 700, 64), [0, 613]),
    _cached("token-window", (1, 1, 5, 24), (1, 1, 90, 24), [70], window=33, sinks=sample(5)),
    _cached("token-bfloat16", (1, 1, 8, 128), (1, 2, 300, 128), [201], dtypes.bfloat16),
    _cached("prompt", (2, 50, 4, 16), (2, 2, 130, 16), [3, 71], window=29, sinks=sample(4), softcap=3.0),
    _cached("prompt-float16", (2, 70, 4, 32), (2, 2, 200, 32), [3, 101], "float16", window=90),
    _blockwise("row", (1, 96), 70),
    _blockwise("row-rounded", (1, 1, 576), 96, round_inputs=True),
    _blockwise("row-bytes", (1, 100), 33, zeros=True, bits=8, block_size=64, round_inputs=True),
    _blockwise("row-bfloat16", (1, 2048), 130, dtype="bfloat16", block_size=128),
    _blockwise("rows", (3, 7, 70), 37, zeros=True, block_size=16),
    _blockwise("rows-rounded", (23, 128), 50, zeros=True, round_inputs=True),
    _blockwise("rows-bytes", (3, 48), 5, bits=8, block_size=16, round_inputs=True),
    _blockwise("rows-by-channel", (9, 45), 40, bits=8, block_size=45),
    _stored_narrow("stored-float16", 1, "float16"),
    _stored_narrow("stored-bfloat16", 3, "bfloat16"),
    Case(
        "update-slice",
        lambda x, new, starts: nn.update_slice(x, new * 2, starts, axis=2),
        [sample(2, 3, 40, 12), sample(2, 3, 19, 12, seed=1), np.array([21, 4])],
    ),
    Case(
        "rotary",
        lambda x, cos, sin: (nn.rotary(x, cos, sin), nn.rotary(x, cos[..., :4], sin[..., :4], interleaved=True)),
        [sample(2, 5, 3, 32), sample(2, 5, 16, seed=1), sample(2, 5, 16, seed=2)],
    ),
    Case("argmax-long", lambda x: xp.argmax(xp.round(x), axis=1), [sample(3, 1003)]),
]
