"""ONNX Runtime's fused operators, which its optimiser writes into files, but for attention."""

from collections.abc import Sequence
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.windows import to_channels_first, to_channels_last
from rabbet.frontend.onnx import registry
from rabbet.frontend.onnx.operators import activations, convolution, normalization, products, shapes
from rabbet.frontend.onnx.registry import MICROSOFT, NEWEST_OPSET, operator
from rabbet.frontend.xp.operands import pieces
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
    value, gate = pieces(x + bias, [x.shape[-1] // 2] * 2, -1)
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
    total = _plus(widen(x), bias) + skip
    y = nn.layer_norm(total, scale, shift, epsilon=epsilon)
    return xp.astype(y, x.dtype), *normalization.moments(total, -1, epsilon), xp.astype(total, x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _plus(widen(x), bias) + skip
    y, inverse = nn.rms_norm(total, scale, epsilon=epsilon), normalization.inverse_rms(total, -1, epsilon)
    return xp.astype(y, x.dtype), xp.zeros_like(inverse), inverse, xp.astype(total, x.dtype)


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
    place = places[xp.arange(tokens.shape[1]) if positions is None else positions]
    kind = None if kinds is None or segments is None else kinds[segments]
    return normalized_embeddings(words[tokens], place, kind, scale, shift, mask, epsilon)


def normalized_embeddings(
    word: Array, place: Array, kind: Array | None, scale: Array, shift: Array, mask: Array | None, epsilon: float
) -> tuple[Array, ...]:
    """The layer norm of the sum of each token's embeddings, the length of each row of the mask, and that sum."""
    total = _plus(widen(word) + place, kind)
    y = nn.layer_norm(total, scale, shift, epsilon=epsilon)
    lengths = xp.zeros(word.shape[0]) if mask is None else xp.count_nonzero(mask == 1, axis=1)
    return xp.astype(y, word.dtype), xp.astype(lengths, dtypes.int32), xp.astype(total, word.dtype)


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Array, scale: Array, shift: Array, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    y = nn.group_norm(widen(x if channels_last else to_channels_last(x)), groups, scale, shift, epsilon=epsilon)
    y = xp.astype(nn.silu(y) if activation else y, x.dtype)
    return y if channels_last else to_channels_first(y)


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Array,
    scale: Array,
    shift: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, Array]:
    """`skip` is like `x`, or is `[N, C]`."""
    pixel = (-1,) + (1,) * (0 if channels_last else x.ndim - 2)
    if skip.ndim == 2:
        skip = xp.reshape(skip, (skip.shape[0], *[1] * (x.ndim - 1 - len(pixel)), *pixel))
    total = _plus(widen(x) + skip, None if bias is None else xp.reshape(bias, pixel))
    y = group_norm(
        total, scale, shift, activation=activation, groups=groups, channels_last=channels_last, epsilon=epsilon
    )
    return xp.astype(y, x.dtype), xp.astype(total, x.dtype)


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
