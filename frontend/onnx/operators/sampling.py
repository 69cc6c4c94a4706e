"""Operators that read an image between its pixels, at places that are computed."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.resizing import cubic_kernel
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.operators.convolution import Ints, window_coordinates, window_options
from rabbet.frontend.onnx.registry import choose, operator, sizes
from rabbet.frontend.xp.operands import counted
from rabbet.graph import dims, dtypes, require, shape_arithmetic
from rabbet.graph.conditions import assume, assume_equal
from rabbet.graph.limits import admit_table

_MOST_UNROLLED_SAMPLES = 2


class Tap(NamedTuple):
    """Along one axis: an index for each sample, which may be outside the image, and its weight."""

    place: Array
    weight: Any


def _nearest(position: Array) -> list[Tap]:
    return [Tap(xp.astype(xp.round(position), dtypes.int64), None)]


def linear_taps(position: Array) -> list[Tap]:
    first, share = xp.astype(xp.floor(position), dtypes.int64), position - xp.floor(position)
    return [Tap(first, 1 - share), Tap(first + 1, share)]


def _cubic(position: Array) -> list[Tap]:
    first, share = xp.astype(xp.floor(position), dtypes.int64), position - xp.floor(position)
    return [Tap(first + i, cubic_kernel(abs(share - i), -0.75)[i in (-1, 2)]) for i in (-1, 0, 1, 2)]


def corners(image: Array, leading: Sequence[Any], taps: Sequence[Sequence[Tap]]) -> Iterator[Array]:
    """The weighted pixels that sum to each sample of `image[*leading]`, channels last. Outside, the image is zero."""
    extents = image.shape[len(leading) : -1]
    for corner in product(*taps):
        places = [xp.clip(tap.place, 0, n - 1) for tap, n in zip(corner, extents, strict=True)]
        inside = reduce(xp.logical_and, [tap.place == place for tap, place in zip(corner, places, strict=True)])
        pixels = xp.where(inside[..., None], image[*leading, *places], xp.zeros((), dtype=image.dtype))
        weights = [tap.weight for tap in corner if tap.weight is not None]
        yield pixels * reduce(xp.multiply, weights)[..., None] if weights else pixels


@operator("GridSample")
@operator("GridSample", domain="com.microsoft")
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    kernel = choose(mode.removeprefix("bi"), {"nearest": _nearest, "linear": linear_taps, "cubic": _cubic})

    def mirrored(place: Array, extent: int) -> Array:
        place = place % dims.maximum(1, 2 * (extent - align_corners))
        return xp.where(place < extent, place, 2 * extent - 1 - align_corners - place)

    paddings: dict[str, Callable[[Array, int], Array]] = {
        "zeros": lambda place, extent: place,
        "border": lambda place, extent: xp.clip(place, 0, extent - 1),
        "reflection": mirrored,
    }
    taps, padded = [], choose(padding_mode, paddings)
    for share, extent in zip(xp.unstack(widen(grid), axis=-1)[::-1], x.shape[2:], strict=True):
        position = (share + 1) / 2 * (extent - 1) if align_corners else ((share + 1) * extent - 1) / 2
        taps.append([Tap(padded(tap.place, extent), tap.weight) for tap in kernel(position)])
    batch = Array(counted(x.shape[0], x.ndim - 1))
    return to_channels_first(xp.astype(reduce(xp.add, corners(to_channels_last(x), [batch], taps)), x.dtype))


@operator("AffineGrid", since=20)
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    """ONNX's own function fails on a batch of one, and gives NaN for an aligned axis of one pixel, which is at 0."""
    batch, _, *extents = shape = sizes(size)
    rank = len(extents)
    fits = assume_equal(theta.shape, (batch, rank, rank + 1)) and rank in (2, 3) and assume(*[n >= 0 for n in extents])
    require(fits, f"matrices of shape {theta.shape} do not fit images of {tuple(shape)}")
    *columns, grid = xp.unstack(xp.reshape(widen(theta), (batch, *[1] * rank, rank, rank + 1)), axis=-1)
    for place, (column, extent) in enumerate(zip(columns, extents[::-1], strict=True)):
        centres = (2 * xp.arange(extent, dtype=grid.dtype) + (1 - extent)) / dims.maximum(
            1, extent - bool(align_corners)
        )
        grid = grid + column * xp.reshape(centres, (extent, *[1] * (place + 1)))
    return xp.astype(grid, theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Each window's elements are sampled into channels, and a convolution of one tap sums them."""
    (batch, channels, *shape), window, positions = x.shape, w.shape[2:], offsets.shape[2:]
    rank, taps, count = len(shape), prod(window), prod(positions)
    options = window_options(rank, pads=pads, strides=strides, dilations=dilations)
    regular = window_coordinates(positions, window, options["stride"], options["padding"], options["dilation"])
    moves = widen(xp.reshape(offsets, (batch, offset_group, taps, rank, count))).mT
    places = xp.unstack(moves + xp.astype(xp.stack(regular, axis=-1), moves.dtype), axis=-1)

    image = xp.moveaxis(xp.reshape(x, (batch, offset_group, channels // offset_group, *shape)), 2, -1)
    leading = [Array(counted(n, 4, axis)) for axis, n in enumerate((batch, offset_group))]
    samples = reduce(xp.add, corners(image, leading, [linear_taps(place) for place in places]))
    if mask is not None:
        samples = samples * xp.reshape(mask, (batch, offset_group, taps, count, 1))
    columns = xp.reshape(xp.permute_dims(samples, (0, 3, 1, 4, 2)), (batch, count, channels * taps))
    y = nn.conv(xp.astype(columns, x.dtype), xp.reshape(w, (w.shape[0], -1)).T[None], bias, groups=group)
    return xp.reshape(y.mT, (batch, w.shape[0], *positions))


@operator("RoiAlign", since=16)
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """A loop takes one sample of every bin in each pass, since their number may depend on the regions' sizes."""
    shift = choose(coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    combine = choose(mode.lower(), {"avg": xp.add, "max": xp.maximum})
    image, ends = widen(to_channels_last(x)), widen(rois)[:, None, None] * spatial_scale - shift
    starts, spans = ends[..., 1::-1], ends[..., :1:-1] - ends[..., 1::-1]
    bins = (spans if shift else xp.maximum(spans, 1)) / xp.asarray([output_height, output_width], dtype=image.dtype)
    counts = xp.full_like(bins, sampling_ratio) if sampling_ratio > 0 else xp.maximum(xp.ceil(bins), 0)
    admit_table(output_height, output_width)
    grid = np.moveaxis(np.indices((output_height, output_width)), 0, -1).astype(image.dtype)
    extents = Array(shape_arithmetic.from_sizes(x.shape[2:], image.dtype))
    # There may be no regions, and the greatest of no counts is not defined.
    most = xp.max(nn.pad(counts, [(0, 1), (0, 0), (0, 0), (0, 0)]), axis=(0, 1, 2))
    rows, columns = xp.unstack(xp.astype(xp.full(2, sampling_ratio) if sampling_ratio > 0 else most, dtypes.int64))

    def sampled(step: Array) -> tuple[Array, Array]:
        """One sample of every bin, and whether the bin has so many."""
        sample = xp.astype(xp.stack([step // columns, step % columns]), image.dtype)
        place = starts + grid * bins + (sample + 0.5) * bins / counts
        near = xp.all((place >= -1) & (place <= extents), axis=-1, keepdims=True)
        taps = [linear_taps(along) for along in xp.unstack(xp.clip(place, 0, extents - 1), axis=-1)]
        value = xp.where(near, reduce(combine, corners(image, [images[:, None, None]], taps)), 0)
        return value, xp.all(sample < counts, axis=-1, keepdims=True)

    def add_sample(step: Array, total: Array) -> tuple[Array, Array]:
        value, counts_for_bin = sampled(step)
        return step + 1, xp.where(counts_for_bin, xp.where(step == 0, value, combine(total, value)), total)

    total = xp.zeros((rois.shape[0], output_height, output_width, x.shape[1]), dtype=image.dtype)
    if 0 < sampling_ratio <= _MOST_UNROLLED_SAMPLES:
        total = reduce(combine, (sampled(as_array(step))[0] for step in range(sampling_ratio**2)))
    elif not dims.same(rois.shape[0], 0):
        _, total = nn.while_loop(lambda step, _: step < rows * columns, add_sample, (as_array(0), total))
    y = total / xp.maximum(xp.prod(counts, axis=-1, keepdims=True), 1) if combine is xp.add else total
    return to_channels_first(xp.astype(y, x.dtype))


@operator("RoiAlign", since=10)
def roi_align_unshifted(x: Array, rois: Array, images: Array, **attributes: Any) -> Array:
    return roi_align(x, rois, images, **{"coordinate_transformation_mode": "output_half_pixel", **attributes})


@operator("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    require(
        x.ndim == 4 and assume_equal(rois.shape[1:], (5,)),
        f"regions of shape {rois.shape} do not fit images of {x.shape}",
    )

    def pool(nothing: tuple[()], roi: Array) -> tuple[tuple[()], Array]:
        scaled = widen(roi[1:]) * spatial_scale
        left, top, right, bottom = xp.trunc(scaled + xp.copysign(0.5, scaled))
        y = x[xp.astype(roi[0], dtypes.int64)]
        covered = []
        for first, last, count in zip((top, left), (bottom, right), pooled_shape, strict=True):
            edges = xp.arange(count + 1, dtype=first.dtype)[:, None] * (xp.maximum(last - first + 1, 1) / count)
            pixels = xp.arange(y.shape[1], dtype=first.dtype) - first
            within = (pixels >= xp.floor(edges[:-1])) & (pixels < xp.ceil(edges[1:]))
            y = xp.max(xp.where(within[..., None], y[:, None], -xp.inf), axis=2).mT
            covered.append(xp.any(within, axis=1))
        return nothing, xp.where(covered[0][:, None] & covered[1], y, 0)

    pooled: Array = nn.scan(pool, (), rois)[1]
    return pooled
