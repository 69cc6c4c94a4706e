"""Transposed convolution, as one ordinary convolution that never multiplies by zeros between the input's pixels.

Along an axis of stride `s`, output `s * q + r` is the sum of `x[q - t] * w[s * t + r]` over `t`. So each phase `r` is a
small convolution: they run side by side as channels, and are then interleaved.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.convolution import conv
from rabbet.frontend.nn.rearranging import join_blocks, pad
from rabbet.frontend.nn.windows import (
    PaddingLike,
    Sizes,
    explicit_padding,
    per_axis,
    to_channels_first,
    to_channels_last,
)
from rabbet.frontend.xp.operands import Span, windowed
from rabbet.graph import Shape, dims, require
from rabbet.graph.limits import admit_table


def conv_transpose(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: PaddingLike = "valid",
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_first: bool = False,
    convolve: Callable[..., Array] = conv,
) -> Array:
    """Each pixel of `[N, *spatial, C]` adds itself times weights `[*window, C / groups, out]` to its output window.

    `padding` is cropped from the result, and may be negative; "same" leaves `size * stride`. `output_padding` is added
    at the end of each axis. `convolve` stands in for `conv`, as an integer convolution does.
    """
    x, weights = as_array(x), as_array(weights)
    require(x.ndim == weights.ndim >= 3, f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    require(groups > 0 and weights.shape[-1] % groups == 0, f"the filters do not divide into {groups} groups")
    x = to_channels_last(x) if channels_first else x
    rank, window = x.ndim - 2, tuple(map(int, weights.shape[:-2]))
    strides, gaps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    require(min(*strides, *gaps, *window) > 0, "windows, strides and dilations are positive")
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
    extras = per_axis(output_padding, rank, "output padding")
    if padding in ("same", "same_lower"):
        totals = [span + extra - step for span, extra, step in zip(spans, extras, strides, strict=True)]
        crops = tuple((n // 2, n - n // 2) if padding == "same" else (n - n // 2, n // 2) for n in totals)
    else:
        crops = explicit_padding(padding, x.shape[1:-1], window, strides, gaps)

    # Only the blocks of `stride` outputs that the cropped result touches are computed.
    margins, kept = [], []
    for n, step, span, extra, (low, high) in zip(x.shape[1:-1], strides, spans, extras, crops, strict=True):
        end = (n - 1) * step + span + extra - high
        require(end > low, f"the padding {crops} leaves no output")
        first, last = low // step, (end - 1) // step
        margins.append(((span - 1) // step - first, last - (n - 1)))
        kept.append(Span(low - first * step, end - low))
    x = pad(x, [(0, 0), *[(dims.minimum(low, 0), dims.minimum(high, 0)) for low, high in margins], (0, 0)])

    per_group = weights.shape[-1] // groups
    if bias is not None:
        bias = xp.reshape(xp.broadcast_to(bias, weights.shape[-1:]), (groups, 1, per_group))
        bias = xp.reshape(xp.broadcast_to(bias, (groups, prod(strides), per_group)), -1)
    phases = convolve(
        x,
        _by_phase(weights, strides, gaps, spans, groups),
        bias,
        padding=[(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in margins],
        dilation=[gap if step == 1 else 1 for gap, step in zip(gaps, strides, strict=True)],
        groups=groups,
    )
    phases = xp.reshape(phases, (*phases.shape[:-1], groups, *strides, per_group))
    y = join_blocks(phases, range(1, rank + 1), range(-rank - 1, -1), [rank + 1, -1], 0)
    y = Array(windowed(y.value, [Span(0, y.shape[0]), *kept, Span(0, y.shape[-1])]))
    return to_channels_first(y) if channels_first else y


def _by_phase(weights: Array, strides: Shape, gaps: Shape, spans: Sequence[int], groups: int) -> Array:
    """The ordinary convolution's weights, whose filters are ordered `[groups, *strides, out / groups]`."""
    rank, window, (inputs, outputs) = len(strides), list(map(int, weights.shape[:-2])), weights.shape[-2:]
    weights = pad(weights, [*[(0, 1)] * rank, (0, 0), (0, 0)])  # A tap of zeros, for phases that have fewer taps.
    for axis in reversed(range(rank)):
        step, gap, span = (strides[axis], gaps[axis], spans[axis]) if strides[axis] > 1 else (1, 1, window[axis])
        admit_table(span + step)
        taps = np.full(-(-span // step) * step, window[axis])
        taps[:span:gap] = np.arange(window[axis])
        weights = xp.take(weights, taps.reshape(-1, step)[::-1], axis=axis)
    split = xp.reshape(weights, (*weights.shape[:-1], groups, outputs // groups))
    moved = xp.permute_dims(split, (*range(0, 2 * rank, 2), -3, -2, *range(1, 2 * rank, 2), -1))
    return xp.reshape(moved, (*moved.shape[:rank], inputs, prod(strides) * outputs))
