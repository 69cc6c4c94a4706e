"""Convolution and pooling. They work channels-last between two transposes, which lowering cancels."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeAlias

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.pooling import Pooling
from rabbet.frontend.nn.selecting import scatter
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.registry import Operator, choose, numbers, operator, sizes
from rabbet.frontend.xp.operands import index_grid
from rabbet.graph import Shape, UnsupportedError, dims, require
from rabbet.graph.attributes import Padding
from rabbet.graph.conditions import assume, assume_equal
from rabbet.graph.limits import admit_table
from rabbet.graph.primitives.products import window_positions

Ints: TypeAlias = Sequence[int] | None

_AUTO_PADS = {"": None, "NOTSET": None, "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def window_options(
    rank: int, auto_pad: str = "NOTSET", pads: Ints = None, strides: Ints = None, dilations: Ints = None
) -> dict[str, Any]:
    """The attributes of a sliding window over `rank` axes, as the keywords that `nn` takes."""
    pads = pads or (0,) * (2 * rank)
    require(len(pads) == 2 * rank, f"the pads {pads} do not fit {rank} spatial axes")
    return {
        "stride": strides or (1,) * rank,
        "padding": choose(auto_pad, _AUTO_PADS) or tuple(zip(pads[:rank], pads[rank:], strict=True)),
        "dilation": dilations or (1,) * rank,
    }


def filters(w: Array) -> Array:
    """`[out, in, *window]` as `[*window, in, out]`."""
    return xp.permute_dims(w, (*range(2, w.ndim), 1, 0))


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    require(
        not kernel_shape or assume_equal(tuple(kernel_shape), w.shape[2:]),
        f"weights of shape {w.shape} have no window {kernel_shape}",
    )
    options = window_options(x.ndim - 2, auto_pad, pads, strides, dilations)
    return nn.conv(x, filters(w), bias, groups=group, channels_first=True, **options)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    rank, (inputs, outputs, *window) = x.ndim - 2, w.shape
    options, extras = window_options(rank, auto_pad, pads, strides, dilations), output_padding or (0,) * rank
    if output_shape:
        axes = zip(
            x.shape[2:], options["stride"], window, options["dilation"], extras, output_shape[-rank:], strict=True
        )
        totals = [(n - 1) * step + (taps - 1) * gap + 1 + extra - wanted for n, step, taps, gap, extra, wanted in axes]
        # An output that is larger than the full result grows at its end.
        lows = [dims.maximum(n // 2 if auto_pad == "SAME_UPPER" else n - n // 2, 0) for n in totals]
        options["padding"] = tuple((low, n - low) for low, n in zip(lows, totals, strict=True))
    by_group = xp.permute_dims(
        xp.reshape(w, (group, inputs // group, outputs, *window)), (*range(3, rank + 3), 1, 0, 2)
    )
    weights = xp.reshape(by_group, (*window, inputs // group, group * outputs))
    return nn.conv_transpose(x, weights, bias, output_padding=extras, groups=group, channels_first=True, **options)


def pooling_of(
    pixels: Array,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Pooling:
    """The windows that a pool's attributes lay over `[N, *spatial, C]`.

    A window that is longer than its padded axis by less than a stride has one position, as in ONNX Runtime. The
    standard's formula gives it none.
    """
    options = window_options(pixels.ndim - 2, auto_pad, pads, strides, dilations)
    pooling = Pooling.of(pixels, kernel_shape, ceil_mode=bool(ceil_mode), **options)
    reach = []
    axes = zip(pooling.shape, pooling.window, pooling.strides, pooling.dilation, pooling.reach, strict=True)
    for n, size, step, gap, (low, high) in axes:
        excess = (size - 1) * gap + 1 - (low + n + high)
        reach.append((low, high if assume(excess <= 0) or not n or excess >= step else high + excess))
    return replace(pooling, reach=tuple(reach))


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> tuple[Array, ...]:
    pixels = to_channels_last(x)
    pooling = pooling_of(pixels, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    y = to_channels_first(pooling.reduce(pixels, "max"))
    if outputs == 1:
        return (y,)
    area = prod(pooling.shape)
    coordinates = window_coordinates(y.shape[2:], pooling.window, pooling.strides, pooling.reach, pooling.dilation)
    places, inside = _flat_places(coordinates, pooling.shape)
    windows = xp.take(xp.reshape(x, (*x.shape[:2], area)), places, axis=2)
    peaks = xp.reshape(y, (*y.shape[:2], 1, places.shape[1]))
    tap = xp.argmax(((windows == peaks) | (windows != windows)) & inside, axis=2)
    if storage_order:
        places, _ = _flat_places(coordinates[::-1], pooling.shape[::-1])
    planes = xp.reshape(xp.arange(prod(x.shape[:2])), (*x.shape[:2], 1)) * area
    return y, xp.reshape(places[tap, xp.arange(places.shape[1])] + planes, y.shape)


def window_coordinates(
    positions: Shape, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> list[Array]:
    """For each axis, where each element of each window is along it, `[taps, windows]`. Some are on the padding."""
    admit_table(*map(dims.lower_bound, (*positions, *window)), len(window))

    def listed(shape: Shape) -> list[Array]:
        return [xp.reshape(xp.broadcast_to(index, shape), prod(shape)) for index in index_grid(shape)]

    axes = zip(listed(positions), strides, padding, listed(window), dilation, strict=True)
    return [start * step - low + tap[:, None] * gap for start, step, (low, _), tap, gap in axes]


def _flat_places(coordinates: Sequence[Array], shape: Shape) -> tuple[Array, Array]:
    """The row-major index of the element that is nearest to each place, and whether the place is inside the shape."""
    places, inside = as_array(0), as_array(True)
    for along, n in zip(coordinates, shape, strict=True):
        places, inside = places * n + xp.clip(along, 0, n - 1), inside & (along >= 0) & (along < n)
    return places, inside


def _average_pool(counts_excess: bool) -> Operator:
    """Before opset 19, ONNX Runtime counts as padding that part of a window by which it is longer than its axis."""

    def average_pool(
        x: Array,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Ints = None,
        pads: Ints = None,
        strides: Ints = None,
    ) -> Array:
        pixels = to_channels_last(x)
        pooling = pooling_of(pixels, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
        if count_include_pad and ceil_mode and max(pooling.dilation) > 1 and pooling.reach != pooling.padding:
            raise UnsupportedError(
                "ONNX and its runtimes disagree on the mean of a dilated window that overhangs the padding; "
                "clear count_include_pad or ceil_mode"
            )
        if counts_excess and not ceil_mode:
            pooling = replace(pooling, padding=pooling.reach)
        return to_channels_first(pooling.mean(pixels, bool(count_include_pad)))

    return average_pool


operator("AveragePool")(_average_pool(counts_excess=True))
operator("AveragePool", since=19)(_average_pool(counts_excess=False))


@operator("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    powers = abs(widen(to_channels_last(x))) ** p
    sums = pooling_of(powers, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations).reduce(powers, "sum")
    return to_channels_first(xp.astype(sums ** (1 / p), x.dtype))


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return to_channels_first(xp.mean(to_channels_last(x), axis=range(1, x.ndim - 1), keepdims=True))


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return to_channels_first(xp.max(to_channels_last(x), axis=range(1, x.ndim - 1), keepdims=True))


@operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return xp.astype(xp.sum(abs(widen(x)) ** p, axis=range(2, x.ndim), keepdims=True) ** (1 / p), x.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    options = window_options(x.ndim - 2, pads=pads, strides=strides)
    axes = zip(x.shape[2:], options["stride"], kernel_shape, options["padding"], strict=True)
    extents = [(n - 1) * step + window - sum(ends) for n, step, window, ends in axes]
    shape = (*x.shape[:2], *extents) if output_shape is None else tuple(sizes(output_shape))
    return xp.reshape(scatter(xp.zeros(prod(shape), dtype=x.dtype), [indices], x, "update"), shape)


@operator("Col2Im")
def columns_to_image(
    x: Array, image_shape: Array, block_shape: Array, *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Array:
    shape, window = tuple(sizes(image_shape)), tuple(numbers(block_shape))
    options = window_options(len(shape), pads=pads, strides=strides, dilations=dilations)
    geometry = window, tuple(options["stride"]), options["padding"], tuple(options["dilation"])
    places, inside = _flat_places(window_coordinates(window_positions(shape, *geometry), *geometry), shape)
    batch, channels = x.shape[0], x.shape[1] // prod(window)
    columns = xp.permute_dims(xp.reshape(x, (batch, channels, *places.shape)), (2, 3, 0, 1))
    # What falls on the padding is summed into one spare pixel.
    image = xp.zeros((prod(shape) + 1, batch, channels), dtype=x.dtype)
    image = scatter(image, [xp.where(inside, places, prod(shape))], columns, "add")
    return xp.reshape(xp.moveaxis(image[:-1], 0, -1), (batch, channels, *shape))
