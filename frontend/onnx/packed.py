"""DequantizePacked: GGUF's block formats, but for those that index large codebooks and a few rare ones.

A decoder takes the blocks as rows of bytes, and gives a row of float32 for each.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.registry import operator
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.graph import UnsupportedError, dtypes, primitives, require

_NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int32)
_FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _fields(b: Array, bits: int, run: int) -> Array:
    """Narrow unsigned numbers, as int32. Each run of bytes gives all its lowest fields, then the next, and so on."""
    runs = xp.reshape(xp.astype(b, dtypes.int32), (len(b), -1, 1, run))
    return xp.reshape((runs >> np.arange(0, 8, bits, dtype=np.int32)[:, None]) & (2**bits - 1), (len(b), -1))


def _half(b: Array, start: int) -> Array:
    low, high = (xp.astype(b[:, start + i, None], dtypes.uint16) for i in (0, 1))
    return xp.astype(Array(primitives.bitcast((low | high << 8).value, dtype=dtypes.float16)), dtypes.float32)


def _signed(b: Array) -> Array:
    return xp.astype(b, dtypes.int8)


def _scaled(steps: Array, scales: Array, offsets: Array | None = None) -> Array:
    """Each scale, and each offset, serves an equal share of a block."""
    shares = xp.reshape(xp.astype(steps, dtypes.float32), (*scales.shape, -1)) * scales[..., None]
    return xp.reshape(shares if offsets is None else shares + offsets[..., None], steps.shape)


def _five_bits(b: Array) -> Array:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1, 1) << 4


def _q2_k(b: Array) -> Array:
    scales, minima = _scaled(b[:, :16] & 15, _half(b, 80)), _scaled(b[:, :16] >> 4, _half(b, 82))
    return _scaled(_fields(b[:, 16:80], 2, 32), scales, -minima)


def _q3_k(b: Array) -> Array:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    steps = (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4
    return _scaled(steps, _scaled(scales, _half(b, 108)))


def _with_six_bit_scales(b: Array, steps: Array) -> Array:
    """Eight scales and eight minima lie in twelve bytes. The last four of each use the top bits of the first four."""
    scales, minima = (
        _scaled(xp.concat([first & 63, rest | (first >> 6) << 4], axis=1), _half(b, start))
        for start, first, rest in [(0, b[:, 4:8], b[:, 12:16] & 15), (2, b[:, 8:12], b[:, 12:16] >> 4)]
    )
    return _scaled(steps, scales, -minima)


def _q6_k(b: Array) -> Array:
    steps = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(steps, _scaled(_signed(b[:, 192:208]), _half(b, 208)))


def _iq4_xs(b: Array) -> Array:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return _scaled(xp.take(_NON_LINEAR, _fields(b[:, 8:], 4, 16)), _scaled(scales, _half(b, 0)))


def _mxfp4(b: Array) -> Array:
    # The scale is halved and the numbers doubled, so that the greatest exponent stays finite.
    scales = xp.take(np.ldexp(np.float32(1), np.arange(256) - 128), b[:, :1])
    return xp.take(2 * _FLOAT4, _fields(b[:, 1:], 4, 16)) * scales


# The elements and the bytes of a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Array], Array]]] = {
    "gguf:q1_0": (128, 18, lambda b: _scaled(2 * _fields(b[:, 2:], 1, 1) - 1, _half(b, 0))),
    "gguf:q2_0": (64, 18, lambda b: _scaled(_fields(b[:, 2:], 2, 1) - 1, _half(b, 0))),
    "gguf:q4_0": (32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _half(b, 0))),
    "gguf:q4_1": (32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "gguf:q5_0": (32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _half(b, 0))),
    "gguf:q5_1": (32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "gguf:q8_0": (32, 34, lambda b: _scaled(_signed(b[:, 2:]), _half(b, 0))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(_signed(b[:, 4:]), _half(b, 0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:tq2_0": (256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _half(b, 64))),
    "gguf:iq4_nl": (32, 18, lambda b: _scaled(xp.take(_NON_LINEAR, _fields(b[:, 2:], 4, 16)), _half(b, 0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    if format not in FORMATS:
        raise UnsupportedError(f"rabbet lacks the format {format!r}; it has {', '.join(FORMATS)}")
    elements, size, decode = FORMATS[format]
    fits = shape and shape[-1] % elements == 0 and x.shape == (prod(shape) // elements * size,)
    require(fits and x.dtype == dtypes.uint8, f"{x.value.type} is not the shape {shape} in the format {format}")
    real = decode(xp.reshape(x, (-1, size))) if x.size else x
    return xp.reshape(xp.astype(real, dtype_of(output_dtype)), shape)
