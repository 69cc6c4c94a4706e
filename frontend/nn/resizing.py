"""Resizing, one axis after another: gathers at constant indices, times constant weights."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from math import ceil
from typing import Any, Literal, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import ModelError, NDArray, dtypes, require
from rabbet.graph.limits import admit_table

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]

ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(
    x: Any,
    size: Sequence[int],
    mode: Interpolation = "linear",
    *,
    axes: Sequence[int] | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    scales: Sequence[float] | None = None,
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    region: Sequence[tuple[float, float]] | None = None,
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
        len(axes) == len(size) and all(n >= 0 for n in size), f"the size {tuple(size)} does not fit the axes {axes}"
    )
    require(mode in ("nearest", "linear", "cubic"), f"unknown interpolation {mode!r}")
    require(rounding in ROUNDINGS, f"unknown rounding {rounding!r}: use one of {list(ROUNDINGS)}")
    y = x if mode == "nearest" else _inexact(x)
    inside = np.ones((1,) * x.ndim, bool)
    for place, (axis, count) in enumerate(zip(axes, map(int, size), strict=True)):
        extent = x.shape[axis]
        require(extent or not count, "an empty axis cannot be enlarged")
        scale = Fraction(count, extent or 1) if scales is None else Fraction(float(scales[place]))
        ends = (0.0, 1.0) if region is None else region[place]
        if count == extent and scale in (0, 1) and tuple(ends) == (0, 1):
            continue
        admit_table(count)
        positions = _positions(coordinates, extent, count, scale, ends) if count else np.zeros(0)
        if mode == "nearest":
            # Scales are stored as float32, so a position is only that accurate: 3 / 0.6 is meant to be 5.
            halves, slack = np.round(2 * positions) / 2, 0 if scales is None else extent * 2.0**-24
            y = _pick(y, axis, ROUNDINGS[rounding](np.where(abs(positions - halves) <= slack, halves, positions)))
        else:
            stretch = float(1 / scale) if antialias and 0 < scale < 1 else 1.0
            y = _blend(y, axis, *_taps(positions, extent, mode, stretch, cubic_coefficient, exclude_outside))
        if coordinates == "tf_crop_and_resize":
            inside = inside & _along((positions >= 0) & (positions <= extent - 1), axis, x)
    y = y if inside.all() else xp.where(inside, y, xp.astype(xp.asarray(fill), y.dtype))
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
    require(len(size) < x.ndim and min(*size, *x.shape[1:]) > 0, f"{x.shape} cannot be resized to {tuple(size)}")
    y = x if mode == "nearest" else _inexact(x)
    for axis, count in enumerate(map(int, size), start=1):
        extent, corners = x.shape[axis], int(align_corners and count > 1)
        offset, step = np.float32(half_pixel_centers / 2), np.float32(extent - corners) / np.float32(count - corners)
        admit_table(count)
        positions = (np.arange(count, dtype=np.float32) + offset) * step
        if mode == "nearest":
            y = _pick(y, axis, np.floor(positions.astype(np.float64) + align_corners / 2))
        else:
            y = _blend(y, axis, *_taps((positions - offset).astype(np.float64), extent, mode))
    return xp.astype(xp.round(y) if dtypes.is_integer(x.dtype) else y, x.dtype)


def _inexact(x: Array) -> Array:
    if dtypes.is_integer(x.dtype):
        return xp.astype(x, dtypes.float32 if x.dtype.itemsize <= 2 else dtypes.float64)
    return widen(x)


def _positions(coordinates: str, extent: int, count: int, scale: Fraction, ends: tuple[float, float]) -> NDArray:
    """Where in the input each output lies."""
    index = np.arange(count, dtype=np.float64)

    def scaled(index: NDArray) -> NDArray:
        return index * float(scale.denominator) / float(scale.numerator)

    match coordinates:
        case "asymmetric":
            return scaled(index)
        case "tf_half_pixel_for_nn":
            return scaled(index + 0.5)
        case "pytorch_half_pixel" if count == 1:
            return index
        case "half_pixel" | "pytorch_half_pixel":
            return scaled(index + 0.5) - 0.5
        case "half_pixel_symmetric":
            return scaled(index + 0.5) - 0.5 + extent / 2 * float(1 - count / (scale * extent))
        case "align_corners":
            return index * (extent - 1) / (count - 1) if count > 1 else index
        case "tf_crop_and_resize":
            start, end = map(float, ends)
            shares = index * (end - start) / (count - 1) if count > 1 else index + (end - start) / 2
            return (start + shares) * (extent - 1)
    raise ModelError(f"unknown coordinates {coordinates!r}")


def cubic_kernel(distance: Any, a: float) -> tuple[Any, Any]:
    """The weight of Keys's cubic kernel at a distance of up to 1, and at one between 1 and 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        ((distance - 5) * distance + 8) * distance - 4
    ) * a


def _taps(
    positions: NDArray, extent: int, mode: str, stretch: float = 1.0, a: float = 0.0, exclude_outside: bool = False
) -> tuple[NDArray, NDArray]:
    """The indices that each output reads and their weights, both `[taps, outputs]`."""
    reach = ceil((2 if mode == "cubic" else 1) * stretch)
    admit_table(2 * reach, len(positions))
    indices = np.floor(positions) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = np.abs(indices - positions) / stretch
    if mode == "cubic":
        weights = np.select([distance <= 1, distance < 2], cubic_kernel(distance, a))
    else:
        weights = np.maximum(1 - distance, 0)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < extent))
    totals = weights.sum(axis=0)
    return indices, weights / np.where(totals == 0, 1, totals)


def _pick(x: Array, axis: int, indices: NDArray) -> Array:
    extent = x.shape[axis]
    indices = np.clip(indices, 0, extent - 1).astype(np.int64)
    times = len(indices) // extent
    if times and np.array_equal(indices, np.arange(extent).repeat(times)):
        return x if times == 1 else xp.repeat(x, times, axis=axis)
    return xp.take(x, indices, axis=axis)


def _blend(x: Array, axis: int, indices: NDArray, weights: NDArray) -> Array:
    taps = [tap for tap in range(len(weights)) if weights[tap].any()] or [0]
    terms = [(_pick(x, axis, indices[tap]), _along(weights[tap].astype(x.dtype), axis, x)) for tap in taps]
    return reduce(xp.add, [term if (weight == 1).all() else term * weight for term, weight in terms])


def _along(vector: NDArray, axis: int, x: Array) -> NDArray:
    return vector.reshape(len(vector), *[1] * (x.ndim - 1 - axis))
