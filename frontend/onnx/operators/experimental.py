"""The experimental operators of the first opsets. ONNX has dropped them, and ONNX Runtime still runs them."""

from collections.abc import Sequence

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.operators import normalization, shapes
from rabbet.frontend.onnx.registry import operator
from rabbet.graph import require


@operator("Affine")
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@operator("Scale")
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * xp.tanh(beta * x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * nn.softplus(beta * x)


@operator("ImageScaler")
def image_scaler(x: Array, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Array:
    require(x.ndim == 4 and len(bias) in (0, x.shape[1]), f"{x.shape} is not images with a channel for each bias")
    return x * scale + xp.asarray(bias, dtype=x.dtype)[:, None, None] if bias else x * scale


@operator("Crop")
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    """`border` is left, top, right and bottom. `scale` is the height and width to keep, in place of the last two."""
    require(x.ndim == 4 and len(border) == 4 and len(scale) in (0, 2), "it takes images, 4 borders and 2 sizes or none")
    (left, top, right, bottom), (rows, columns) = border, x.shape[2:]
    height, width = scale or (rows - top - bottom, columns - left - right)
    fits = min(*border, height, width) >= 0 and top + height <= rows and left + width <= columns
    require(fits, f"{height} by {width} pixels from row {top} and column {left} do not fit the shape {x.shape}")
    return x[:, :, top : top + height, left : left + width]


@operator("DynamicSlice")
def dynamic_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None) -> Array:
    return shapes.slice_(x, starts, ends, axes)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Array, *, across_channels: int = 0, normalize_variance: int = 1) -> Array:
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    if normalize_variance:
        return normalization.mean_variance_norm(x, axes=axes)
    return xp.astype(widen(x) - xp.mean(widen(x), axis=axes, keepdims=True), x.dtype)
