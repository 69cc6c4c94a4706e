"""Cases for moving elements, for reducing them, and for control flow."""

from functools import partial

import numpy as np

from rabbet.backends.testing.case import Case, sample
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.graph import NDArray, dtypes


def _with_nan(*shape: int) -> NDArray:
    x = sample(*shape)
    x.flat[[1, x.size // 2, -1]] = np.nan
    return x


def _reductions(x: Array, axis: int | tuple[int, ...] | None) -> list[Array]:
    return [reduce(x, axis=axis) for reduce in (xp.sum, xp.max, xp.min)]


_MOVEMENT = [
    Case("reshape", lambda x: xp.reshape(x, (6, 35)) + 1, [sample(2, 3, 5, 7)]),
    Case(
        "transpose",
        lambda x: [xp.permute_dims(x, (0, 3, 1, 2)), xp.permute_dims(x, (2, 1, 0, 3))],
        [sample(2, 5, 19, 33)],
    ),
    Case("transpose-int8", lambda x: x.T, [sample(70, 45, dtype="int8")]),
    Case(
        "depth-to-space",
        lambda x: xp.reshape(xp.permute_dims(xp.reshape(x, (5, 7, 2, 2, 6)), (0, 2, 1, 3, 4)), (10, 14, 6)),
        [sample(5, 7, 24)],
    ),
    Case("slice", lambda x: [x[1:, ::2, 3:40], x[::-1, 2, ::-3], x[1]], [sample(4, 5, 41)]),
    Case(
        "stencil",
        lambda x: x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1] - 4 * x[1:-1, 1:-1],
        [sample(20, 37)],
    ),
    Case("broadcast", lambda x: xp.broadcast_to(x, (3, 4, 21)), [sample(4, 1)]),
    Case("tile", lambda x: xp.tile(x, (2, 3)), [sample(3, 7)]),
    *(
        Case(
            f"concat-axis-{axis}",
            lambda x, y, axis=axis: xp.concat([x + 1, y, -x], axis=axis) * 2,
            [sample(3, 5, 19)] * 2,
        )
        for axis in range(3)
    ),
    Case(
        "concat-reshaped", lambda x, y: xp.reshape(xp.concat([x, y], axis=1), (-1,)) + 1, [sample(9, 3), sample(9, 2)]
    ),
    Case("concat-many", lambda x: xp.concat([x * n for n in range(20)], axis=1), [sample(3, 5)]),
    Case("concat-bool", lambda x, y: xp.concat([x, ~y]), [sample(3, 20, dtype=bool)] * 2),
    Case("pad", lambda x: nn.pad(x, ((0, 0), (1, 2), (3, 0), (0, 5))) - 1, [sample(2, 4, 5, 3)]),
    Case("pad-reflect", lambda x: nn.pad(x, ((2, 1), (3, 3)), mode="reflect"), [sample(4, 18)]),
    Case("take-rows", lambda x, i: xp.take(x + 1, i, axis=0), [sample(9, 37), np.array([8, 0, -1, -9])]),
    Case(
        "take-columns",
        lambda x, i: xp.take(x, i, axis=1),
        [sample(3, 9), sample(35, dtype="uint8").astype("int32") % 9],
    ),
    Case(
        "take-along-axis",
        lambda x, i: xp.take_along_axis(x, i, axis=1),
        [sample(4, 9), sample(4, 18, dtype="int64") % 9],
    ),
    Case(
        "look-up-table",
        lambda i: xp.take(xp.asarray(sample(256, dtype="int8")), xp.astype(i, xp.int64)),
        [sample(99, dtype="uint8")],
    ),
    Case(
        "scatter-add-repeats",
        lambda x, i, u: nn.scatter_nd(x * 2, i, u + 1, "add").mT - 1,
        [sample(3, 2, 37, dtype="int32"), np.array([[2, 0], [0, 1], [2, 0]]), sample(3, 37, dtype="int32")],
    ),
    Case("scatter", lambda x, i, u: nn.scatter_nd(x, i, u), [sample(5, 4), np.array([[3], [-5]]), sample(2, 4)]),
    Case("empty", lambda x, y: [xp.sum(x, axis=0) + y, xp.concat([x, y[None]]), x + 1], [sample(0, 3), sample(3)]),
]

_REDUCTIONS = [
    *(
        Case(f"reduce-axis-{axis}", partial(_reductions, axis=axis), [sample(5, 7, 150)])
        for axis in (0, 1, 2, (0, 2), (1, 2), None)
    ),
    Case("reduce-short-rows", partial(_reductions, axis=1), [sample(45, 3)]),
    Case("reduce-nan", lambda x: [*_reductions(x, 0), *_reductions(x, 1)], [_with_nan(6, 37)]),
    Case("reduce-int8", partial(_reductions, axis=1), [sample(4, 77, dtype="int8")]),
    Case("reduce-bool", lambda x: [xp.any(x > 2, axis=1), xp.all(x > -2, axis=0), xp.any(x > 9)], [sample(19, 40)]),
    Case("product", lambda x: xp.prod(1 + x / 8, axis=1), [sample(3, 40)]),
    Case("long-sum", xp.sum, [np.full(1_000_003, 0.1, np.float32)]),
    Case("long-sum-of-short-axes", xp.sum, [np.full((30, 29, 30, 31), 0.0473, np.float32)]),
    Case("long-sum-of-pixels", lambda x: xp.sum(x, axis=(0, 1)), [np.full((500, 500, 4), 0.0473, np.float32)]),
    Case("mean-float16", lambda x: xp.mean(x, axis=1), [np.full((2, 4096), 100, np.float16)]),
    Case(
        "distances", lambda x, y: xp.sqrt(xp.sum((x[:, None] - y[None]) ** 2, axis=2)), [sample(9, 20), sample(17, 20)]
    ),
    Case("arg-reduce", lambda x: [xp.argmax(x, axis=0), xp.argmin(x, axis=1), xp.argmax(x)], [_with_nan(21, 35)]),
    Case(
        "arg-reduce-ties", lambda x: [xp.argmax(x, axis=1), xp.argmin(x, axis=0)], [sample(20, 300, dtype="int8") // 64]
    ),
    *(Case(f"softmax-{n}", lambda x: nn.softmax(x * 9), [sample(19, n)]) for n in (1, 2, 10, 64, 1001)),
    Case("softmax-axis-1", lambda x: nn.softmax(x, axis=1), [sample(2, 5, 23)]),
    Case(
        "softmax-masked",
        lambda x: nn.softmax(xp.where(x > 0, x, -np.inf)),
        [np.vstack([_with_nan(6, 20), -np.ones((1, 20), "f")])],
    ),
    *(
        Case(
            f"layer-norm-{n}",
            lambda x, y, n=n: nn.layer_norm(x + y, sample(n), sample(n, seed=1)),
            [sample(2, 9, n) + 5, sample(n)],
        )
        for n in (3, 100, 384)
    ),
    Case("layer-norm-float16", nn.layer_norm, [np.array([[300, -300, 300, -300]], np.float16)]),
    Case("layer-norm-bfloat16", nn.layer_norm, [sample(3, 40, dtype=dtypes.bfloat16)]),
    Case("top-k", lambda x: nn.top_k(x, 7), [sample(3, 301)]),
    Case(
        "top-k-ties",
        lambda x: (*nn.top_k(x, 40, axis=0), *nn.top_k(x, 3, largest=False)),
        [sample(40, 70, dtype="int8") // 16],
    ),
    Case(
        "top-k-special",
        lambda x: (nn.top_k(x, 9)[1], nn.top_k(x, 9, largest=False)[1]),
        [np.array([0, -np.nan, np.inf, -0.0, np.nan, -np.inf, 0, -1, 2, 1], "float32")],
    ),
    Case("transpose-squares", lambda x, y: x.mT * 2 + y, [sample(2, 37, 50), sample(2, 50, 37)]),
    Case("transpose-squares-of-bytes", lambda x: xp.permute_dims(x, (2, 1, 0)), [sample(70, 3, 33, dtype="uint8")]),
    Case("cumulative-product", lambda x: xp.cumulative_prod(x + 1, axis=0) * 2, [sample(5, 37)]),
    Case("cumulative-sum", lambda x: xp.cumulative_sum(x, axis=1), [sample(3, 20)]),
    Case("sort", lambda x: [xp.sort(x), xp.argsort(x, axis=0)], [_with_nan(5, 9)]),
]

_POOLS = [
    Case("max-pool", lambda x: nn.max_pool(x, 3, stride=2, padding=1), [_with_nan(2, 13, 12, 19)]),
    Case("max-pool-int8", lambda x: nn.max_pool(x, 2, padding="same"), [sample(1, 7, 9, 70, dtype="int8")]),
    Case("max-pool-dilated", lambda x: nn.max_pool(x, 3, stride=1, dilation=2, padding=2), [sample(1, 30, 1)]),
    Case("avg-pool", lambda x: nn.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True), [sample(1, 10, 8, 5)]),
    Case("avg-pool-3d", lambda x: nn.avg_pool(x, 2, padding=1, count_padding=True), [sample(1, 4, 5, 6, 16)]),
    Case("resize", lambda x: nn.resize(x, (11, 14), mode="linear"), [sample(1, 5, 6, 21)]),
]

_CONTROL = [
    Case("cond", lambda x: nn.cond(xp.sum(x) > 0, lambda: x + 1, lambda: x * 2), [sample(7)]),
    Case("while-loop", lambda x: nn.while_loop(lambda y: xp.sum(y) < 99, lambda y: y * 2 + 1, xp.abs(x)), [sample(4)]),
    Case(
        "scan",
        lambda xs: nn.scan(lambda total, x: (total + x, total * x), xp.zeros(3, dtype=xp.float32), xs),
        [sample(5, 3)],
    ),
]

STRUCTURAL = [*_MOVEMENT, *_REDUCTIONS, *_POOLS, *_CONTROL]
