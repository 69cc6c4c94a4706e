"""ONNX Runtime's attention operators."""

from collections.abc import Sequence

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.operators import attention as heads
from rabbet.frontend.onnx.registry import MICROSOFT, operator
from rabbet.frontend.xp.operands import pieces
from rabbet.graph import UnsupportedError, dims, dtypes
from rabbet.graph.conditions import possibly


def refuse(feature: str, *uses: object) -> None:
    if any(isinstance(use, Array) or use for use in uses):
        raise UnsupportedError(f"rabbet lacks its {feature}")


def _visible(mask: Array, batch: int, queries: int, keys: int) -> Array:
    """Which keys may be seen, from a mask of them, or from where each row's keys end and then where they start."""
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim > 1:
        return xp.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])) > 0
    places, bounds = xp.arange(keys), xp.reshape(mask, (-1, 1, 1, 1))
    before_end = places < bounds[:batch]
    return before_end & (places >= bounds[batch:]) if mask.shape[0] == 2 * batch else before_end


def _bias(
    query: Array, key: Array, mask: Array | None, hidden: float, added: Array | None, causal: int, past: int
) -> Array | None:
    (batch, queries), keys, dtype = query.shape[:2], key.shape[1], dtypes.accumulator(query.dtype)
    masks = heads.band(queries, keys, past, -1, 0 if causal else -1) + ([] if added is None else [added])
    if mask is not None:
        masks.append(xp.where(_visible(mask, batch, queries, keys), xp.zeros((), dtype=dtype), hidden))
    return heads.bias_of(masks, dtype)


def _attend(query: Array, key: Array, value: Array, bias: Array | None, scale: float) -> Array:
    return heads.join_heads(nn.attention(query, key, value, bias, scale=scale or None))


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Array, ...]:
    refuse("shared cache buffer", past_present_share_buffer, past_length)
    return self_attention(
        nn.linear(x, weights, bias), mask, past, attention_bias, num_heads=num_heads, do_rotary=do_rotary,
        mask_filter_value=mask_filter_value, qkv_hidden_sizes=qkv_hidden_sizes,
        rotary_embedding_dim=rotary_embedding_dim, scale=scale, unidirectional=unidirectional, outputs=outputs,
    )  # fmt: skip


def self_attention(
    x: Array,
    mask: Array | None,
    past: Array | None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    do_rotary: int,
    mask_filter_value: float,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float,
    unidirectional: int,
    outputs: int,
) -> tuple[Array, ...]:
    """What Attention does after its projection. `x` holds the queries, the keys and the values side by side."""
    parts = pieces(x, qkv_hidden_sizes or [x.shape[-1] // 3] * 3, -1)
    query, key, value = (heads.split_heads(part, num_heads) for part in parts)
    before = 0 if past is None else past.shape[3]
    if do_rotary:
        depth = rotary_embedding_dim or query.shape[3]
        angles = (before + xp.arange(x.shape[1]))[:, None] * 10000.0 ** (-np.arange(0, depth, 2) / depth)
        cos, sin = (xp.astype(function(angles), x.dtype) for function in (xp.cos, xp.sin))
        query, key = nn.rotary(query, cos, sin), nn.rotary(key, cos, sin)
    if past is not None:
        key, value = heads.after(past[0], key), heads.after(past[1], value)
    y = _attend(
        query, key, value, _bias(query, key, mask, mask_filter_value, attention_bias, unidirectional, before), scale
    )
    return (y,) if outputs == 1 else (y, xp.stack([heads.swapped(key), heads.swapped(value)]))


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *sharing: Array | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Array, ...]:
    refuse("shared cache buffer", *sharing)
    refuse("output of scores", outputs > 3)
    # Five axes are several of the three, packed. Four are a cache, which has had its bias.
    given = [x for x in (q, k, v) if x is not None]
    parts = [
        part for x in given for part in (xp.unstack(x, axis=3) if x.ndim == 5 else [heads.split_heads(x, num_heads)])
    ]
    if bias is not None:
        shifts = pieces(bias, [num_heads * part.shape[3] for part in parts], 0)
        for place in range(1 if given[-1].ndim == 4 else 3):
            parts[place] = parts[place] + xp.reshape(shifts[place], (num_heads, -1))
    query, key, value = parts[0], heads.after(past_key, parts[1]), heads.after(past_value, parts[2])
    # A lone query sees every key.
    before = key.shape[1] - parts[1].shape[1] * dims.indicator(query.shape[1] > 1)
    causal = unidirectional and possibly(query.shape[1] > 1)
    y = _attend(query, key, value, _bias(query, key, mask, mask_filter_value, attention_bias, causal, before), scale)
    return y, heads.swapped(key), heads.swapped(value)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    refuse("scale", scale not in (0, 1))
    if positions.ndim < 2:  # The first position, from which the others follow.
        positions = xp.reshape(positions, (1, 1)) + xp.arange(x.shape[-2])
    count = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return heads.rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=count, rotary_embedding_dim=rotary_embedding_dim
    )
