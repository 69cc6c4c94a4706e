"""Pooling and resizing of quantised images, which keep their encoding."""

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.pooling import Pooling
from rabbet.frontend.nn.quantized import fixed_point
from rabbet.frontend.nn.resizing import image_positions
from rabbet.graph import dims, dtypes


def average_pool(stored: Array, pooling: Pooling) -> Array:
    """The mean of each window as int32, with halves taken away from zero."""
    sums, counts = (
        pooling.reduce(xp.astype(stored, dtypes.int32), "sum"),
        xp.astype(pooling.counts(False), dtypes.int32),
    )
    means = (xp.abs(sums) + counts // 2) // counts
    return xp.where(sums < 0, -means, means)


def resize_bilinear(stored: Array, size: tuple[int, int], *, align_corners: bool, half_pixel: bool) -> Array:
    """Signed images are weighed with 10 fractional bits, and unsigned ones in float32."""
    samples = _samples if stored.dtype.kind == "u" else _samples_in_fixed_point
    rows, columns = (samples(n, m, align_corners, half_pixel) for n, m in zip(stored.shape[1:3], size, strict=True))
    terms = []
    for column, column_weight in columns:
        for row, row_weight in rows:
            corner = xp.astype(xp.take(xp.take(stored, row, axis=1), column, axis=2), row_weight.dtype)
            terms.append(corner * row_weight[:, None, None] * column_weight[:, None])
    if stored.dtype.kind == "u":
        # No term is this large. The minimum keeps compilers from fusing its multiplication and the sum, unrounded.
        first, *others = (xp.minimum(term, 2.0**20) for term in terms)
        return xp.astype(sum(others, start=first) + 0.5, stored.dtype)
    return xp.astype(fixed_point.shift_right(sum(terms[1:], start=terms[0]), 20), stored.dtype)


def _samples(old: int, new: int, align_corners: bool, half_pixel: bool) -> list[tuple[Array, Array]]:
    """The two neighbours of each new position along an axis, each with its weight."""
    position = image_positions(old, new, align_corners, half_pixel) - np.float32(half_pixel / 2)
    before, after = (xp.clip(xp.astype(y, dtypes.int64), 0, old - 1) for y in (xp.floor(position), xp.ceil(position)))
    share = position - xp.astype(before, dtypes.float32)
    return [(before, 1 - share), (after, share)]


def _samples_in_fixed_point(old: int, new: int, align_corners: bool, half_pixel: bool) -> list[tuple[Array, Array]]:
    gap = dims.indicator(new > 1) * bool(align_corners)
    step = (as_array(old - gap) * 1024 + (new - gap) // 2) // (new - gap)
    position = xp.arange(new) * step + (step // 2 - 512 if half_pixel else 0)
    before, after = xp.clip(position // 1024, 0, old - 1), xp.clip((position + 1023) // 1024, 0, old - 1)
    return [(before, 1024 - (position - 1024 * before)), (after, position - 1024 * before)]
