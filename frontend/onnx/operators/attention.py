"""Attention and rotary embeddings. Inside, heads are laid out as `nn` has them: `[batch, length, heads, depth]`."""

from collections.abc import Sequence
from functools import reduce, wraps
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.registry import operator
from rabbet.graph import DType, dims, dtypes, require
from rabbet.graph.conditions import assume


def swapped(x: Array) -> Array:
    """`[batch, heads, length, depth]` as `[batch, length, heads, depth]`, and back."""
    return xp.permute_dims(x, (0, 2, 1, 3))


def split_heads(x: Array, heads: int) -> Array:
    """From `[batch, length, heads * depth]`, or from `[batch, heads, length, depth]`."""
    if x.ndim == 4:
        return swapped(x)
    require(
        x.ndim == 3 and heads > 0 and assume(x.shape[2] % heads == 0), f"{x.shape} does not divide into {heads} heads"
    )
    return xp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def join_heads(x: Array, rank: int = 3) -> Array:
    return swapped(x) if rank == 4 else xp.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def after(past: Array | None, x: Array) -> Array:
    """The cached keys or values, followed by the new ones."""
    return x if past is None or dims.same(past.size, 0) else xp.concat([swapped(past), x], axis=1)


def band(queries: int, keys: int, offset: Any, behind: int, ahead: int) -> list[Array]:
    """The masks that let query `i` see the keys so far around `offset + i`. A negative distance is no limit."""
    places, own = xp.arange(keys), xp.arange(queries)[:, None] + offset
    return [*([places >= own - behind] if behind >= 0 else []), *([places - ahead <= own] if ahead >= 0 else [])]


def bias_of(masks: Sequence[Array], dtype: DType) -> Array | None:
    """What the masks add to the scores. A bool mask is true where a key may be seen."""
    zero = xp.zeros((), dtype=dtype)
    terms = [xp.where(mask, zero, -xp.inf) if mask.dtype == dtypes.bool_ else xp.astype(mask, dtype) for mask in masks]
    return reduce(xp.add, terms) if terms else None


def attend(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    scale: float | None,
    softcap: float = 0.0,
    stage: int | None = None,
) -> tuple[Array, ...]:
    """The result, 0 where a query sees no key; and the scores at a `stage`: scaled, capped, biased or normalised."""
    blind = None if bias is None else xp.max(bias, axis=-1, keepdims=True) == -xp.inf
    if blind is not None and blind.value.is_constant and not xp.any(blind):
        blind = None
    if stage is None:
        y = nn.attention(query, key, xp.astype(value, query.dtype), bias, scale=scale, softcap=softcap)
        return (
            y if blind is None else xp.where(swapped(xp.reshape(blind, (1,) * (4 - blind.ndim) + blind.shape)), 0, y),
        )
    keys, values = (swapped(xp.repeat(widen(x), query.shape[2] // x.shape[2], axis=2)) for x in (key, value))
    scaled = (
        swapped(widen(query))
        @ keys.mT
        * (xp.astype(as_array(query.shape[3]) ** -0.5, keys.dtype) if scale is None else scale)
    )
    capped = xp.tanh(scaled / softcap) * softcap if softcap > 0 else scaled
    biased = capped if bias is None else capped + bias
    weights = nn.softmax(biased) if blind is None else xp.where(blind, 0, nn.softmax(biased))
    return tuple(
        xp.astype(x, query.dtype) for x in (swapped(weights @ values), (scaled, capped, biased, weights)[stage])
    )


@operator("Attention", since=24)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> tuple[Array, ...]:
    query = split_heads(q, q_num_heads)
    key, value = after(past_key, split_heads(k, kv_num_heads)), after(past_value, split_heads(v, kv_num_heads))
    queries, keys = query.shape[1], key.shape[1]
    offset: Any = 0 if past_key is None else past_key.shape[2]
    masks = []
    if mask is not None:
        mask = xp.astype(mask, q.dtype) if dtypes.is_integer(mask.dtype) else mask
        hidden = False if mask.dtype == dtypes.bool_ else -xp.inf
        masks.append(nn.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])], value=hidden))
    if lengths is not None:
        ends = xp.reshape(lengths, (-1, 1, 1, 1))
        masks.append(xp.arange(keys) < ends)
        offset = ends - queries
    masks += band(queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    stage = qk_matmul_output_mode if outputs > 3 else None
    y, *scores = attend(query, key, value, bias_of(masks, q.dtype), scale, softcap, stage)
    return join_heads(y, q.ndim), swapped(key), swapped(value), *scores


@operator("Attention", since=23)
@wraps(attention)
def attention_with_stretched_mask(*inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    # Before opset 24, a mask of one column is broadcast over the keys, and not padded.
    operands: list[Any] = [*inputs, *[None] * (5 - len(inputs))]
    q, k, v, mask, past_key, *rest = operands
    keys = k.shape[-2] + (0 if past_key is None else past_key.shape[2])
    if mask is not None and (not mask.ndim or (not assume(mask.shape[-1] == keys) and mask.shape[-1] == 1)):
        mask = xp.broadcast_to(mask, (*mask.shape[:-1], keys))
    return attention(q, k, v, mask, past_key, *rest, **attributes)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (cos, sin) if positions is None else (cos[positions], sin[positions])
    return join_heads(nn.rotary(heads, cos[..., :pairs], sin[..., :pairs], interleaved=bool(interleaved)), x.ndim)
