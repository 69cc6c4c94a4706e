"""The arguments that convolution and pooling share."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import ModelError, Shape, dims, require
from rabbet.graph.attributes import Padding

Sizes: TypeAlias = int | Sequence[int]
PaddingLike: TypeAlias = Literal["valid", "same", "same_lower"] | int | Sequence[int | Sequence[int]]
"""A rule; or one amount for all sides; or for each spatial axis an amount, or a pair (before, after).

"same" gives `ceil(size / stride)` positions, and puts an odd element of padding after; "same_lower" puts it before.
"""


def per_axis(sizes: Sizes, rank: int, what: str) -> Shape:
    result = (
        (dims.as_size(sizes),) * rank if isinstance(sizes, int | np.integer | dims.Dim) else tuple(map(_whole, sizes))
    )
    require(len(result) == rank, f"{what} {sizes} does not have {rank} entries")
    return result


def _whole(n: Any) -> int:
    return dims.as_size(n) if dims.is_open(n) else int(n)


def explicit_padding(padding: PaddingLike, shape: Shape, window: Shape, strides: Shape, dilation: Shape) -> Padding:
    """The amounts before and after each spatial axis."""
    require(all(n > 0 for n in strides), f"the strides {strides} are not positive")
    if isinstance(padding, str) and padding in ("same", "same_lower"):
        totals = [
            dims.maximum(0, (dims.ceil_divide(n, stride) - 1) * stride + (size - 1) * gap + 1 - n)
            for n, size, stride, gap in zip(shape, window, strides, dilation, strict=True)
        ]
        return tuple((n // 2, n - n // 2) if padding == "same" else (n - n // 2, n // 2) for n in totals)
    if isinstance(padding, str):
        if padding != "valid":
            raise ModelError(f"unknown padding {padding!r}: use 'valid', 'same', 'same_lower' or amounts")
        padding = 0
    amounts = [padding] * len(shape) if isinstance(padding, int | np.integer | dims.Dim) else padding
    require(len(amounts) == len(shape), f"padding {padding} does not have {len(shape)} entries")
    return tuple((low, high) for low, high in (per_axis(amount, 2, "padding") for amount in amounts))


def to_channels_last(x: Array) -> Array:
    """`[N, C, *spatial]` as `[N, *spatial, C]`."""
    return xp.permute_dims(x, (0, *range(2, x.ndim), 1))


def to_channels_first(x: Array) -> Array:
    """`[N, *spatial, C]` as `[N, C, *spatial]`."""
    return xp.permute_dims(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
