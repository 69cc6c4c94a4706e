"""Resize, and the operators that it replaced."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.resizing import Interpolation
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.registry import choose, numbers, operator
from rabbet.frontend.onnx.registry import sizes as sizes_in
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dims, dtypes, require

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
    wanted, factors = _target([x.shape[axis] for axis in along], scales, sizes, keep_aspect_ratio_policy)
    region = None
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size:
        ends = numbers(roi)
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


def _target(extents: list[int], scales: Any, sizes: Array | None, policy: str) -> tuple[list[int], list[Any] | None]:
    """The size of the result, and the scales if they are not simply the ratios of the sizes."""
    if sizes is None or not sizes.size:
        factors = [] if scales is None else numbers(scales)
        require(
            len(factors) == len(extents) and min(factors) > 0, f"the scales {factors} do not fit {len(extents)} axes"
        )
        return list(map(_scaled, extents, factors)), factors
    wanted = sizes_in(sizes)
    if policy == "stretch":
        return wanted, None
    factor = choose(policy, {"not_larger": min, "not_smaller": max})(
        m / n for m, n in zip(wanted, extents, strict=True)
    )
    return [int(factor * n + 0.5) for n in extents], [factor] * len(extents)


def _scaled(extent: int, factor: float) -> int:
    """The product is rounded to float32, which changes nothing for a factor such as 2 or 0.25."""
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
    factors = numbers(scales)
    for rounding, limit in (("ceil", min), ("floor", max)):
        part = [limit(factor, 1) for factor in factors]
        if any(factor != 1 for factor in part):
            x = resize(x, None, part, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x
