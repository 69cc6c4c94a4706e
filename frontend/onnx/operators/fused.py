"""ONNX Runtime's fused operators, which its optimiser writes into files, but for attention."""

from collections.abc import Sequence
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx import registry
from rabbet.frontend.onnx.operators import activations, convolution, normalization, products, shapes
from rabbet.frontend.onnx.registry import MICROSOFT, NEWEST_OPSET, operator
from rabbet.graph import UnsupportedError, dtypes

operator("Gelu", domain=MICROSOFT)(activations.gelu)
operator("Trilu", domain=MICROSOFT)(shapes.trilu)


def _plus(x: Array, term: Array | None) -> Array:
    return x if term is None else x + term


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Array, bias: Array) -> Array:
    return nn.gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(_plus(x, bias), approximate=True)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = shapes.pieces(x + bias, [x.shape[-1] // 2] * 2, -1)
    return value * nn.gelu(gate)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return x + bias + skip


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _plus(x, bias) + skip
    return nn.layer_norm(total, scale, shift, epsilon=epsilon), *normalization.moments(total, -1, epsilon), total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _plus(x, bias) + skip
    inverse = 1 / xp.sqrt(xp.mean(xp.square(xp.astype(total, dtypes.float32)), axis=-1, keepdims=True) + epsilon)
    return nn.rms_norm(total, scale, epsilon=epsilon), xp.zeros_like(inverse), inverse, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    tokens: Array,
    segments: Array | None,
    words: Array,
    places: Array,
    kinds: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    total = words[tokens] + places[xp.arange(tokens.shape[1]) if positions is None else positions]
    total = total if kinds is None or segments is None else total + kinds[segments]
    lengths = xp.zeros(len(tokens)) if mask is None else xp.count_nonzero(mask == 1, axis=1)
    return nn.layer_norm(total, scale, shift, epsilon=epsilon), xp.astype(lengths, dtypes.int32), total


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Array, scale: Array, shift: Array, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    y = nn.group_norm(x if channels_last else to_channels_last(x), groups, scale, shift, epsilon=epsilon)
    y = xp.astype(nn.silu(y) if activation else y, x.dtype)
    return y if channels_last else to_channels_first(y)


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, transposed: int, rows_first: int) -> Array:
        x = xp.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    y = arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


def _activated(x: Array, name: str | None, *parameters: float, **attributes: float) -> Array:
    if name is None:
        return x
    if (function := registry.find("", name, NEWEST_OPSET)) is None:
        raise UnsupportedError(f"rabbet lacks its activation, {name}")
    y: Array = function(x, *parameters, **attributes)
    return y


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    return _activated(_plus(convolution.conv(x, w, bias, **window), residual), activation, *activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Array, b: Array, c: Array | None = None, *, activation: str | None = None, **attributes: Any
) -> Array:
    own = {key.removeprefix("activation_"): attributes.pop(key) for key in list(attributes) if "activation_" in key}
    return _activated(products.gemm(a, b, c, **attributes), activation, **own)
