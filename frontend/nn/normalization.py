"""Normalisation layers. Half-precision inputs are normalised in float32."""

from math import prod
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.nn.activations import normalize_axis, widen
from rabbet.graph import Kind


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float = 1e-5, axis: int = -1
) -> Array:
    """Normalise by stored statistics, each a vector along `axis`. It is a multiply and an add, which fold."""
    x = as_array(x)
    wide = widen(x)
    shape = (-1,) + (1,) * (x.ndim - 1 - normalize_axis(axis, x))
    scale, bias, mean, variance = (xp.reshape(xp.astype(v, wide.dtype), shape) for v in (scale, bias, mean, variance))
    factor = scale / xp.sqrt(variance + epsilon)
    return xp.astype(wide * factor + (bias - mean * factor), x.dtype)


def layer_norm(x: Any, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5, axis: int = -1) -> Array:
    """Normalise to mean 0 and variance 1 over `axis` and the axes after it, then scale and shift."""
    x = as_array(x)
    axis = normalize_axis(axis, x)
    rows = xp.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    y = xp.reshape(_layer_norm(rows, epsilon=float(epsilon)), x.shape)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@layer(Kind.ANCHOR)
def _layer_norm(x: Array, *, epsilon: float) -> Array:
    """Over the last axis. The scale and the shift are its epilogue."""
    wide = widen(x)
    centred = wide - xp.mean(wide, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return xp.astype(centred * (1 / xp.sqrt(variance + epsilon)), x.dtype)
