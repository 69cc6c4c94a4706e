"""A sum of two bytes as two products and one shift, where that gives the same result for every pair of bytes.

LiteRT's sum rounds three times, which takes five times the instructions.
"""

from collections.abc import Callable
from itertools import product
from math import ceil, log2

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized
from rabbet.frontend.nn.quantized.tables import every
from rabbet.graph import dims

# Trying every pair takes some milliseconds.
_MANY_ELEMENTS = 1024


def as_plane(
    function: Callable[[Quantized, Quantized], Array], x: Quantized, y: Quantized, result: Encoding, sign: int
) -> Array | None:
    """`function(x, y)`, which stores about `x + sign * y` in the encoding `result`. None if no plane near that fits."""
    encodings = x.encoding, y.encoding, result
    if any(e.dtype.itemsize > 1 or e.scale.ndim or e.zero_point.ndim or not 0 < e.scale < np.inf for e in encodings):
        return None
    slopes = float(x.scale / result.scale), sign * float(y.scale / result.scale)
    bits = 31 - ceil(log2(sum(map(abs, slopes)) * 256 + 257))
    if bits < 1 or dims.estimate(x.stored.size) < _MANY_ELEMENTS:
        return None
    pair = x.holding(xp.expand_dims(every(x.dtype), axis=1)), y.holding(every(y.dtype))
    table, (down, across) = np.asarray(function(*pair), np.int64), (np.asarray(z.steps(), np.int64) for z in pair)
    # An entry at either limit may have been clamped, so it bounds the offset on one side only.
    above, below = table > result.low, table < result.high
    for nudges in product((0, -1, 1), repeat=2) if above.any() and below.any() else ():
        first, second = (round(slope * 2**bits) + nudge for slope, nudge in zip(slopes, nudges, strict=True))
        least = (table << bits) - (down * first + across * second)
        if (offset := int(least[above].max())) < least[below].min() + 2**bits and abs(offset) <= 257 << bits:
            return result.clamp((x.steps() * first + y.steps() * second + offset) >> bits)
    return None
