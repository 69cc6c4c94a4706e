"""Resize, and the operators that it replaced."""

from collections.abc import Sequence
from functools import reduce
from math import ceil
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.resizing import Interpolation, Number
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.registry import choose, number, numbers, operator, size
from rabbet.frontend.onnx.registry import sizes as sizes_in
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dims, dtypes, primitives, require

_PLAIN_FACTOR = 1024
_MODES: dict[str, Interpolation] = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Any = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    along = [axis_of(x, axis) for axis in axes or range(x.ndim)]
    extents = [x.shape[axis] for axis in along]
    if sizes is not None and sizes.size:
        wanted, factors = _fitted(extents, sizes_in(sizes), keep_aspect_ratio_policy)
    else:
        factors = _scales(x, along, [] if scales is None else scales)
        wanted = list(map(_scaled, extents, factors))
    region = None
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size:
        ends = _scalars(roi)
        region = list(zip(ends[: len(along)], ends[len(along) :], strict=True))
    # An image's neighbours are convolutions, so it is resized in their layout.
    is_image = x.ndim >= 3
    y = nn.resize(
        to_channels_last(x) if is_image else x,
        wanted,
        choose(mode, _MODES),
        axes=[(0, -1, *range(1, x.ndim - 1))[axis] for axis in along] if is_image else along,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        scales=factors,
        antialias=bool(antialias),
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        region=region,
        fill=extrapolation_value,
    )
    return to_channels_first(y) if is_image else y


def _scalars(vector: Any) -> list[Number]:
    """The elements of an input or an attribute: numbers, but for those that depend on the call."""
    if not isinstance(vector, Array):
        return list(vector)
    if joined := vector.value.made_by(primitives.concat):
        return [x for part in joined.inputs for x in _scalars(Array(part))]
    return numbers(vector) if vector.value.is_constant else list(xp.reshape(vector, -1))


def _scales(x: Array, axes: Sequence[int], given: Any) -> list[Number]:
    """Those of an image's batch and channels are numbers, as they are nearly always 1 and later layers rely on it."""
    factors = _scalars(given)
    fits = len(factors) == len(axes) and all(isinstance(factor, Array) or factor > 0 for factor in factors)
    require(fits, f"the scales {factors} do not fit {len(axes)} axes")
    return [number(factor) if axis < 2 < x.ndim else factor for axis, factor in zip(axes, factors, strict=True)]


def _fitted(extents: list[int], wanted: list[int], policy: str) -> tuple[list[int], list[Number] | None]:
    """The size of the result, and the scales if they are not simply the ratios of the sizes."""
    if policy == "stretch":
        return wanted, None
    ratios = [as_array(m) / n for m, n in zip(wanted, extents, strict=True)]
    factor = reduce(choose(policy, {"not_larger": xp.minimum, "not_smaller": xp.maximum}), ratios)
    return sizes_in(xp.astype(factor * as_array(extents) + 0.5, dtypes.int64)), [factor] * len(extents)


def _scaled(extent: int, factor: Number) -> int:
    """The product is rounded to float32, which changes nothing for a factor such as 2 or 0.25."""
    if isinstance(factor, Array):
        count: int = size(xp.astype(xp.where(factor > 0, xp.astype(extent, dtypes.float32) * factor, -1), dtypes.int64))
        require(count >= 0, "a scale is not positive")
        return count
    if not dims.is_open(extent):
        return int(np.float32(factor) * np.float32(extent))
    numerator, denominator = float(factor).as_integer_ratio()
    if numerator <= _PLAIN_FACTOR:
        return extent * numerator // denominator
    product = xp.astype(extent, dtypes.float32) * np.float32(factor)
    return size_of(xp.astype(product, dtypes.int64), 0, extent * (ceil(factor) + 1))


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    """The nearest element is the one before when an axis grows, and the one after when it shrinks."""
    factors = _scales(x, range(x.ndim), scales)
    for rounding, limit in (("ceil", xp.minimum), ("floor", xp.maximum)):
        part = [limit(factor, 1) if isinstance(factor, Array) else float(limit(factor, 1.0)) for factor in factors]
        if any(isinstance(factor, Array) or factor != 1 for factor in part):
            x = resize(x, None, part, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x
