"""Normalisation."""

from collections.abc import Sequence

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx.registry import operator
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import UnsupportedError, primitives, require
from rabbet.graph.conditions import possibly, provably


@operator("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
    outputs: int,
) -> tuple[Array, ...]:
    if training_mode:
        axes = (0, *range(2, x.ndim))
        current = xp.mean(widen(x), axis=axes), xp.var(widen(x), axis=axes)
        pairs = zip((mean, variance), current, strict=True)
        running = [xp.astype(widen(old) * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
        return nn.batch_norm(x, scale, bias, *current, epsilon=epsilon, axis=1), *running
    if outputs > 1:
        raise UnsupportedError("it is in training mode; export the model for inference")
    if not spatial and scale.ndim > 1:
        rows = xp.reshape(x, (x.shape[0], scale.size))
        return (xp.reshape(nn.batch_norm(rows, scale, bias, mean, variance, epsilon=epsilon), x.shape),)
    return (nn.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon, axis=min(1, x.ndim - 1)),)


def _is_all(x: Array, number: float) -> bool:
    return x.value.is_constant and bool((x.value.data == number).all())


@operator("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    # Exporters spell a group norm as this, on an image that is reshaped to a row for each group.
    if (rows := x.value.made_by(primitives.reshape)) and x.ndim == 3 and possibly(x.size > 0):
        image, groups = Array(rows.inputs[0]), x.shape[1]
        if image.ndim >= 3 and provably(image.shape[0] == x.shape[0]) and provably(image.shape[1] % groups == 0):
            if _is_all(scale, 1) and _is_all(bias, 0):
                normalized = to_channels_first(nn.group_norm(to_channels_last(image), groups, epsilon=epsilon))
            else:
                normalized = group_norm(image, scale, bias, num_groups=groups, epsilon=epsilon)
            return xp.reshape(normalized, x.shape)
    return to_channels_first(nn.instance_norm(to_channels_last(x), scale, bias, epsilon=epsilon))


@operator("GroupNormalization")
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Before opset 21, the scale and the bias have one element for each group."""
    if scale.size != x.shape[1]:
        scale, bias = (xp.repeat(vector, x.shape[1] // num_groups) for vector in (scale, bias))
    return to_channels_first(nn.group_norm(to_channels_last(x), num_groups, scale, bias, epsilon=epsilon))


@operator("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Array, ...]:
    y = nn.layer_norm(x, scale, bias, epsilon=epsilon, axis=axis)
    return (y,) if outputs == 1 else (y, *(xp.astype(v, dtype_of(stash_type)) for v in moments(x, axis, epsilon)))


def moments(x: Array, axis: int, epsilon: float) -> tuple[Array, Array]:
    """The mean over `axis` and the axes after it, and the inverse of the standard deviation."""
    wide, axes = widen(x), range(axis_of(x, axis), x.ndim)
    return xp.mean(wide, axis=axes, keepdims=True), 1 / xp.sqrt(xp.var(wide, axis=axes, keepdims=True) + epsilon)


@operator("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    return xp.astype(nn.rms_norm(widen(x), scale, epsilon=epsilon, axis=axis), scale.dtype)


@operator("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), xp.astype(
        inverse_rms(x, axis, epsilon), dtype_of(stash_type)
    )


def inverse_rms(x: Array, axis: int, epsilon: float) -> Array:
    """The inverse of the root mean square over `axis` and the axes after it."""
    axes = range(axis_of(x, axis), x.ndim)
    return 1 / xp.sqrt(xp.mean(xp.square(widen(x)), axis=axes, keepdims=True) + epsilon)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    wide, along = widen(x), axes or None
    centred = wide - xp.mean(wide, axis=along, keepdims=True)
    return xp.astype(centred / (xp.std(wide, axis=along, keepdims=True) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    require(p in (1, 2), f"p is 1 or 2, not {p}")
    wide = widen(x)
    total = xp.sum(abs(wide) if p == 1 else wide * wide, axis=axis, keepdims=True)
    return xp.astype(xp.where(total == 0, 0, wide / (total if p == 1 else xp.sqrt(total))), x.dtype)


@operator("LRN")
def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    return to_channels_first(
        nn.local_response_norm(to_channels_last(x), size, bias=bias, alpha=alpha / size, beta=beta)
    )
