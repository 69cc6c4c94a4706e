"""Normalisation layers. Half-precision inputs are normalised, scaled and shifted in float32, and rounded once."""

from collections.abc import Sequence
from math import prod
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.xp.operands import SCALARS, axis_of
from rabbet.graph import Kind, attributes, primitives, require
from rabbet.graph.conditions import assume


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float = 1e-5, axis: int = -1
) -> Array:
    """Normalise by stored statistics, each a vector along `axis`. It is a multiply and an add, which fold."""
    x = as_array(x)
    wide = widen(x)
    shape = (-1,) + (1,) * (x.ndim - 1 - axis_of(x, axis))
    scale, bias, mean, variance = (xp.reshape(xp.astype(v, wide.dtype), shape) for v in (scale, bias, mean, variance))
    factor = scale / xp.sqrt(variance + epsilon)
    return xp.astype(wide * factor + (bias - mean * factor), x.dtype)


def layer_norm(x: Any, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5, axis: int = -1) -> Array:
    """Normalise to mean 0 and variance 1 over `axis` and the axes after it, then scale and shift."""
    x = as_array(x)
    axis = axis_of(x, axis)
    # With nothing after it, the layer itself rounds the result.
    source = x if scale is None and bias is None else widen(x)
    rows = xp.reshape(source, (*x.shape[:axis], prod(x.shape[axis:])))
    return _affine(xp.reshape(_layer_norm(rows, epsilon=float(epsilon)), x.shape), scale, bias, x)


def _affine(normalized: Array, scale: Any, bias: Any, x: Array) -> Array:
    """`normalized * scale + bias`, in the dtype that `x * scale + bias` has."""
    given = [v if type(v) in SCALARS else as_array(v) for v in (scale, bias) if v is not None]
    y = normalized if scale is None else normalized * scale
    return xp.astype(y if bias is None else y + bias, xp.result_type(x, *given))


@layer(Kind.ANCHOR, attributes.LayerNorm)
def _layer_norm(x: Array, *, epsilon: float) -> Array:
    """Over the last axis. The scale and the shift are its epilogue."""
    wide = widen(x)
    centred = wide - xp.mean(wide, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return xp.astype(centred * (1 / xp.sqrt(variance + epsilon)), x.dtype)


def rms_norm(x: Any, scale: Any = None, *, epsilon: float = 1e-5, axis: int = -1) -> Array:
    """Normalise to a mean square of 1 over `axis` and the axes after it, then scale."""
    x = as_array(x)
    axis = axis_of(x, axis)
    rows = xp.reshape(widen(x), (*x.shape[:axis], prod(x.shape[axis:])))
    return _affine(xp.reshape(_rms_norm(rows, epsilon=float(epsilon)), x.shape), scale, None, x)


@layer(Kind.ANCHOR, attributes.LayerNorm)
def _rms_norm(x: Array, *, epsilon: float) -> Array:
    """Over the last axis. The scale is its epilogue."""
    wide = widen(x)
    return xp.astype(wide * (1 / xp.sqrt(xp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)), x.dtype)


def group_norm(x: Any, groups: int, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Array:
    """Normalise each group of channels of each item of `[N, *spatial, C]`, then scale and shift each channel."""
    x = as_array(x)
    require(
        x.ndim >= 2 and assume(groups > 0) and x.shape[-1] % groups == 0,
        f"{x.shape} has no {groups} groups of channels",
    )
    source, axes = x if scale is None and bias is None else widen(x), tuple(range(1, x.ndim - 1))
    return _affine(
        _group_norm(source, groups=groups, axis=x.ndim - 1, axes=axes, epsilon=float(epsilon)), scale, bias, x
    )


@layer(Kind.ANCHOR, attributes.GroupNorm)
def _group_norm(x: Array, *, groups: int, axis: int, axes: tuple[int, ...], epsilon: float) -> Array:
    """The scale and the shift are its epilogue."""

    def group_mean(y: Array) -> Array:
        """Channel by channel first, so that the large tensor keeps its shape."""
        each = xp.mean(y, axis=axes, keepdims=True)
        grouped = xp.reshape(each, (*each.shape[:axis], groups, y.shape[axis] // groups, *each.shape[axis + 1 :]))
        return xp.reshape(xp.broadcast_to(xp.mean(grouped, axis=axis + 1, keepdims=True), grouped.shape), each.shape)

    centred = widen(x) - group_mean(widen(x))
    return xp.astype(centred * (1 / xp.sqrt(group_mean(centred * centred) + epsilon)), x.dtype)


def instance_norm(x: Any, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Array:
    """`group_norm` with each channel in a group of its own."""
    return group_norm(x, as_array(x).shape[-1], scale, bias, epsilon=epsilon)


def l2_normalize(x: Any, *, axis: int = -1, epsilon: float = 1e-12) -> Array:
    """Each vector along `axis` divided by its length, or by `epsilon` if that is greater."""
    x = as_array(x)
    wide = widen(x)
    return xp.astype(wide / xp.maximum(xp.sqrt(xp.sum(wide * wide, axis=axis, keepdims=True)), epsilon), x.dtype)


def local_response_norm(
    x: Any, size: int, *, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5, axes: Sequence[int] = (-1,)
) -> Array:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares in a window of `size` around each element.

    The window lies across channels by default, and within a channel with `axes=(1, 2)`.
    """
    x = as_array(x)
    along = {axis_of(x, axis) for axis in axes}
    window = tuple(size if axis in along else 1 for axis in range(x.ndim))
    ones, padding = (1,) * x.ndim, tuple(((n - 1) // 2, n // 2) for n in window)
    squares = xp.square(widen(x)).value
    sums = primitives.window_reduce(squares, reducer="sum", window=window, strides=ones, padding=padding, dilation=ones)
    return xp.astype(widen(x) * (bias + alpha * Array(sums)) ** -beta, x.dtype)
