"""Fourier transforms. ONNX keeps a complex number's two parts in a last axis."""

from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.registry import number, operator, size
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.graph import dims, require
from rabbet.graph.limits import admit_table


def _transform(x: Array, length: int | None, axis: int, inverse: int, onesided: int) -> Array:
    require(x.ndim > 1 and x.shape[-1] in (1, 2), f"the last axis of {x.shape} holds no real or complex number")
    require(-x.ndim <= axis < x.ndim - 1 and axis != -1, f"axis {axis} of {x.shape} is not a signal's")
    wide, axis = widen(x), axis % x.ndim
    signal = wide[..., 0] + (wide[..., 1] if x.shape[-1] == 2 else 0) * 1j
    if inverse and onesided:
        return xp.astype(xp.fft.irfft(signal, n=length, axis=axis)[..., None], x.dtype)
    y = (xp.fft.ifft if inverse else xp.fft.fft)(signal, n=length, axis=axis)
    count, imaginary = y.shape[axis], xp.imag(y)
    if x.shape[-1] == 1:
        # A real signal's first and middle bins are real. Left to rounding, their phases would flip between pi and -pi.
        bins = xp.reshape(xp.arange(count), (count, *[1] * (y.ndim - 1 - axis)))
        imaginary = xp.where(2 * bins % count == 0, 0, imaginary)
    parts = xp.astype(xp.stack([xp.real(y), imaginary], axis=-1), x.dtype)
    return parts[*[slice(None)] * axis, : count // 2 + 1] if onesided else parts


@operator("DFT", since=20)
def dft(x: Array, length: Array | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0) -> Array:
    return _transform(
        x, None if length is None else size(length), -2 if axis is None else number(axis), inverse, onesided
    )


@operator("DFT", since=17)
def dft_along_attribute(
    x: Array, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    x = x[..., None] if x.ndim == 2 else x
    width, hop = size(length) if length is not None else x.shape[1] if window is None else window.shape[0], size(step)
    require(hop > 0, f"its step is {hop}")
    count = dims.maximum(dims.divide(x.shape[1] - width, hop) + 1, 0)
    admit_table(max(1, dims.lower_bound(count)), dims.lower_bound(width))
    samples = xp.arange(count)[:, None] * hop + xp.arange(width)
    # In float32 a faint bin can cancel to exactly zero, and vocoders take the phase as atan(imaginary / real).
    frames = xp.take(xp.astype(x, xp.float64), samples, axis=1)
    return xp.astype(_transform(frames if window is None else frames * window[:, None], None, 2, 0, onesided), x.dtype)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Array, length: Array, rate: Array, lowest: Array, highest: Array, *, output_datatype: int = 1
) -> Array:
    """Triangles whose corners are evenly spaced in pitch, and then moved down to whole bins."""
    count, width = number(bands), number(length)
    admit_table(count, width // 2 + 1)
    pitches = np.linspace(np.log1p(number(lowest) / 700), np.log1p(number(highest) / 700), count + 2, endpoint=False)
    corners = (width + 1) * 700 * np.expm1(pitches) // number(rate)
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(width // 2 + 1)[:, None]
    slopes = np.where(
        bins < peak, (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    )
    return xp.astype(as_array(np.where(bins == peak, 1, np.maximum(slopes, 0))), dtype_of(output_datatype))
