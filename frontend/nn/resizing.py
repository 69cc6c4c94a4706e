"""Resizing, one axis after another: gathers at tables of indices, times tables of weights."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import ceil
from typing import Any, Literal, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.windows import per_axis
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import ModelError, dims, dtypes, require
from rabbet.graph.conditions import assume, possibly, provably
from rabbet.graph.limits import admit_table

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Number: TypeAlias = float | Array
"""An array is a scalar, which may depend on the call."""

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: xp.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: xp.floor(position + 0.5),
    "floor": xp.floor,
    "ceil": xp.ceil,
}
_WIDEST = 2**30
# Under these, each input element's outputs lie as every other's do.
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")


def resize(
    x: Any,
    size: Sequence[int],
    mode: Interpolation = "linear",
    *,
    axes: Sequence[int] | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    scales: Sequence[Number] | None = None,
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    region: Sequence[tuple[Number, Number]] | None = None,
    fill: float = 0.0,
) -> Array:
    """Resize `axes`, by default those after the first, to `size`. The options mean what they do in ONNX's Resize.

    `coordinates` is "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners"
    or "asymmetric"; or "tf_crop_and_resize", which samples `region` and gives `fill` outside the array. They use
    `scales`, by default the ratio of the sizes. `rounding` picks the "nearest" element.
    """
    x = as_array(x)
    axes = [axis_of(x, axis) for axis in (range(1, len(size) + 1) if axes is None else axes)]
    require(
        len(axes) == len(size) and assume(*[n >= 0 for n in size]),
        f"the size {tuple(size)} does not fit the axes {axes}",
    )
    require(mode in ("nearest", "linear", "cubic"), f"unknown interpolation {mode!r}")
    require(rounding in ROUNDINGS, f"unknown rounding {rounding!r}: use one of {list(ROUNDINGS)}")
    y = x if mode == "nearest" else _inexact(x)
    inside = as_array(True)
    for place, axis, count in _in_order(x, axes, per_axis(size, len(axes), "size")):
        extent, scale = x.shape[axis], None if scales is None else _number(scales[place])
        require(extent >= dims.minimum(count, 1), "an empty axis cannot be enlarged")
        start, end = (0.0, 1.0) if region is None else map(_number, region[place])
        is_known = not any(isinstance(number, Array) for number in (scale, start, end))
        if is_known and dims.same(count, extent) and scale in (None, 0, 1) and (start, end) == (0, 1):
            continue
        positions = _positions(coordinates, extent, count, scale, (start, end))
        if mode != "nearest":
            stretch = _stretch(extent, count, scale) if antialias and possibly(count > 0) else 1.0
            y = _blend(y, axis, *_taps(positions, extent, mode, stretch, cubic_coefficient, exclude_outside))
        elif not isinstance(scale, Array) and (times := _repeats(coordinates, rounding, extent, count, scale)):
            y = xp.repeat(y, times, axis=axis)
        else:
            y = _pick(y, axis, _nearest(positions, rounding, extent, scale))
        if coordinates == "tf_crop_and_resize":
            inside = inside & _along((positions >= 0) & (positions <= extent - 1), axis, x)
    y = y if _is_all(inside) else xp.where(inside, y, xp.astype(xp.asarray(fill), y.dtype))
    return xp.astype(xp.round(y) if dtypes.is_integer(x.dtype) else y, x.dtype)


def resize_image(
    x: Any,
    size: Sequence[int],
    mode: Literal["nearest", "linear"] = "linear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Array:
    """`resize` of the axes after the first with TensorFlow's flags, whose float32 arithmetic decides near-ties."""
    x = as_array(x)
    fits = len(size) < x.ndim and assume(*[n > 0 for n in (*size, *x.shape[1:])])
    require(fits, f"{x.shape} cannot be resized to {tuple(size)}")
    y = x if mode == "nearest" else _inexact(x)
    for axis, count in enumerate(per_axis(size, len(size), "size"), start=1):
        extent, offset = x.shape[axis], np.float32(half_pixel_centers / 2)
        positions = image_positions(extent, count, align_corners, half_pixel_centers)
        if mode == "nearest":
            y = _pick(y, axis, xp.floor(xp.astype(positions, dtypes.float64) + align_corners / 2))
        else:
            y = _blend(y, axis, *_taps(xp.astype(positions - offset, dtypes.float64), extent, mode))
    return xp.astype(xp.round(y) if dtypes.is_integer(x.dtype) else y, x.dtype)


def image_positions(extent: int, count: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where TensorFlow puts each output along an axis, in float32. With half-pixel centres, 0 is the image's edge."""
    corners = dims.indicator(count > 1) * bool(align_corners)
    step = xp.astype(extent - corners, dtypes.float32) / xp.astype(count - corners, dtypes.float32)
    return (xp.arange(count, dtype=dtypes.float32) + np.float32(half_pixel_centers / 2)) * step


def _in_order(x: Array, axes: Sequence[int], size: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each axis, after its place and before its new extent. The pass over the most elements moves the longest runs."""
    grows = all(dims.estimate(count) >= dims.estimate(x.shape[axis]) for axis, count in zip(axes, size, strict=True))
    return sorted(zip(range(len(axes)), axes, size, strict=True), key=lambda found: found[1], reverse=grows)


def _inexact(x: Array) -> Array:
    if dtypes.is_integer(x.dtype):
        return xp.astype(x, dtypes.float32 if x.dtype.itemsize <= 2 else dtypes.float64)
    return widen(x)


def _number(x: Number) -> Number:
    """A float, unless it depends on the call."""
    return xp.astype(x, dtypes.float64) if isinstance(x, Array) and not x.value.is_constant else float(x)


def _stretch(extent: int, count: int, scale: Number | None) -> Number:
    """How much wider the kernel is where an axis shrinks, so that every input takes part."""
    ratio = as_array(dims.maximum(count, 1)) / extent if scale is None else scale
    return _number(xp.maximum(1 / as_array(ratio), 1.0))


def _positions(coordinates: str, extent: int, count: int, scale: Number | None, ends: tuple[Number, Number]) -> Array:
    """Where in the input each output lies. Without a scale, it is the ratio of the sizes."""
    index, gaps = xp.arange(count, dtype=dtypes.float64), dims.maximum(count - 1, 1)

    def scaled(index: Array) -> Array:
        return index * extent / count if scale is None else index / scale

    def unless_single(several: Array, single: Array) -> Array:
        return several if provably(count > 1) else xp.where(as_array(count) > 1, several, single)

    match coordinates:
        case "asymmetric":
            return scaled(index)
        case "tf_half_pixel_for_nn":
            return scaled(index + 0.5)
        case "half_pixel":
            return scaled(index + 0.5) - 0.5
        case "pytorch_half_pixel":
            return unless_single(scaled(index + 0.5) - 0.5, index)
        case "half_pixel_symmetric":
            return scaled(index + 0.5) - 0.5 + (extent - scaled(xp.astype(count, dtypes.float64))) / 2
        case "align_corners":
            return index * (extent - 1) / gaps
        case "tf_crop_and_resize":
            start, end = ends
            return (start + unless_single(index * (end - start) / gaps, index + (end - start) / 2)) * (extent - 1)
    raise ModelError(f"unknown coordinates {coordinates!r}")


def _nearest(positions: Array, rounding: str, extent: int, scale: Number | None) -> Array:
    if scale is not None:
        # Scales are stored as float32, so a position is only that accurate: 3 / 0.6 is meant to be 5.
        halves = xp.round(2 * positions) / 2
        positions = xp.where(abs(positions - halves) <= xp.astype(extent, dtypes.float64) * 2.0**-24, halves, positions)
    return ROUNDINGS[rounding](positions)


def _repeats(coordinates: str, rounding: str, extent: int, count: int, scale: float | None) -> int | None:
    """How often each element is repeated, if resizing an open axis comes to that. A short one tells."""
    times = dims.exact_quotient(count, extent) if dims.is_open(extent) and coordinates in _PERIODIC else None
    if times is None or dims.is_open(times) or times < 2 or scale not in (None, times):
        return None
    sample = _nearest(_positions(coordinates, 3, 3 * times, scale, (0, 1)), rounding, 3, scale)
    return times if _is_all(sample == xp.arange(3 * times) // times) else None


def cubic_kernel(distance: Any, a: float) -> tuple[Any, Any]:
    """The weight of Keys's cubic kernel at a distance of up to 1, and at one between 1 and 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        ((distance - 5) * distance + 8) * distance - 4
    ) * a


def _taps(
    positions: Array, extent: int, mode: str, stretch: Number = 1.0, a: float = 0.0, exclude_outside: bool = False
) -> tuple[Array, Array]:
    """The index that each output reads, and its weight, in a row for each tap."""
    width = (2 if mode == "cubic" else 1) * stretch
    reach = (
        size_of(xp.astype(xp.clip(xp.ceil(width), 1, _WIDEST), dtypes.int64), 1, _WIDEST)
        if isinstance(width, Array)
        else ceil(width)
    )
    admit_table(2 * dims.lower_bound(reach), dims.lower_bound(positions.size))
    indices = xp.floor(positions) + xp.arange(1 - reach, 1 + reach, dtype=dtypes.float64)[:, None]
    distance = abs(indices - positions) / stretch
    if mode == "cubic":
        near, far = cubic_kernel(distance, a)
        weights = xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))
    else:
        weights = xp.maximum(1 - distance, 0)
    if exclude_outside:
        weights = xp.where((indices >= 0) & (indices < extent), weights, 0)
    totals = xp.sum(weights, axis=0)
    return indices, weights / xp.where(totals == 0, 1, totals)


def _is_all(condition: Array) -> bool:
    """Whether it is known to hold everywhere."""
    return condition.value.is_constant and bool(condition.value.data.all())


def _pick(x: Array, axis: int, indices: Array) -> Array:
    extent = x.shape[axis]
    indices = xp.clip(xp.astype(indices, dtypes.int64), 0, dims.maximum(extent - 1, 0))
    times = indices.size // extent if indices.value.is_constant and not dims.is_open(extent) and extent else 0
    if times and indices.size == times * extent and _is_all(indices == xp.arange(indices.size) // times):
        return x if times == 1 else xp.repeat(x, times, axis=axis)
    return xp.take(x, indices, axis=axis)


def _blend(x: Array, axis: int, places: Array, shares: Array) -> Array:
    if dims.is_open(places.shape[0]):
        spaced = xp.reshape(xp.astype(shares, x.dtype), (*shares.shape, *[1] * (x.ndim - 1 - axis)))
        return xp.sum(_pick(x, axis, places) * spaced, axis=axis)
    taps = list(zip(xp.unstack(places), xp.unstack(shares), strict=True))
    used = [tap for tap in taps if not _is_all(tap[1] == 0)] or taps[:1]
    terms = [(_pick(x, axis, indices), _along(xp.astype(weights, x.dtype), axis, x)) for indices, weights in used]
    return reduce(xp.add, [term if _is_all(weight == 1) else term * weight for term, weight in terms])


def _along(vector: Array, axis: int, x: Array) -> Array:
    return xp.reshape(vector, (vector.size, *[1] * (x.ndim - 1 - axis)))
