"""Convolutions and fully connected layers. Tensors are channels-last, and weights are `[*window, in, out]`."""

from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.windows import (
    PaddingLike,
    Sizes,
    explicit_padding,
    per_axis,
    to_channels_first,
    to_channels_last,
)
from rabbet.graph import primitives, require


def linear(x: Any, weights: Any, bias: Any = None) -> Array:
    """`x @ weights + bias`, with weights `[in, out]`."""
    y = xp.matmul(x, weights)
    return y if bias is None else y + bias


def conv(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    channels_first: bool = False,
) -> Array:
    """Correlate `[N, *spatial, C]` with weights `[*window, C / groups, out]`, over any number of spatial axes.

    With `channels_first`, `x` and the result are `[N, C, *spatial]`; the weights' layout stays.
    """
    x, weights = as_array(x), as_array(weights)
    require(x.ndim == weights.ndim >= 3, f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    x = to_channels_last(x) if channels_first else x
    strides, gaps = per_axis(stride, x.ndim - 2, "stride"), per_axis(dilation, x.ndim - 2, "dilation")
    amounts = explicit_padding(padding, x.shape[1:-1], weights.shape[:-2], strides, gaps)
    y = Array(primitives.conv(x.value, weights.value, strides=strides, padding=amounts, dilation=gaps, groups=groups))
    y = y if bias is None else y + bias
    return to_channels_first(y) if channels_first else y


def _conv_of_rank(rank: int, x: Any, weights: Any, bias: Any, options: dict[str, Any]) -> Array:
    x = as_array(x)
    require(x.ndim == rank + 2, f"conv{rank}d takes an input of rank {rank + 2}, not of shape {x.shape}")
    return conv(x, weights, bias, **options)


def conv1d(x: Any, weights: Any, bias: Any = None, **options: Any) -> Array:
    """`conv` of `[N, W, C]`."""
    return _conv_of_rank(1, x, weights, bias, options)


def conv2d(x: Any, weights: Any, bias: Any = None, **options: Any) -> Array:
    """`conv` of `[N, H, W, C]`, with weights `[height, width, C / groups, out]`."""
    return _conv_of_rank(2, x, weights, bias, options)


def conv3d(x: Any, weights: Any, bias: Any = None, **options: Any) -> Array:
    """`conv` of `[N, D, H, W, C]`."""
    return _conv_of_rank(3, x, weights, bias, options)


def depthwise_conv2d(x: Any, weights: Any, bias: Any = None, **options: Any) -> Array:
    """`conv2d` of each channel by itself, with weights `[height, width, C, multiplier]`."""
    weights = as_array(weights)
    require(weights.ndim == 4, f"depthwise weights have rank 4, not the shape {weights.shape}")
    height, width, channels, multiplier = weights.shape
    return conv2d(x, xp.reshape(weights, (height, width, 1, channels * multiplier)), bias, groups=channels, **options)
