"""Scaled dot-product attention."""

import math
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.nn.activations import softmax, widen
from rabbet.graph import Kind, attributes, dims, dtypes, opaque, require
from rabbet.graph.conditions import assume_equal, provably
from rabbet.graph.masks import MOST_FOLDED


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    nan_to_zero: bool = False,
) -> Array:
    """`softmax(scale * query @ key.T + mask) @ value` for each head, on arrays `[batch, length, heads, depth]`.

    `key` and `value` may have fewer heads, each serving a run of the query's. `mask` broadcasts to
    `[batch, heads, queries, keys]`, and is added to the scores, or is bool and true where a key may be seen. `scale`
    defaults to `depth ** -0.5`. With `nan_to_zero`, weights that are NaN, as when a query may see no key, count as 0.
    """
    query, key, value = as_array(query), as_array(key), as_array(value)
    shapes = f"attention of {query.shape}, {key.shape} and {value.shape}"
    require(query.ndim == key.ndim == value.ndim == 4, f"{shapes}: each is [batch, length, heads, depth]")
    require(
        assume_equal((query.shape[0], *key.shape[:3]), (key.shape[0], *value.shape[:3])),
        f"{shapes}: the shapes do not match",
    )
    require(key.shape[2] and query.shape[2] % key.shape[2] == 0, f"{shapes}: the heads do not divide")
    masks = [] if mask is None else [as_array(mask)]
    masks = [xp.astype(m, dtypes.accumulator(query.dtype)) if dtypes.is_integer(m.dtype) else m for m in masks]
    if causal:
        masks.append(_causal_mask(query, key.shape[1]))
    zero = xp.zeros((1, 1, 1, 1), dtype=query.dtype)
    biases = [xp.where(m, zero, -math.inf) if m.dtype == dtypes.bool_ else m for m in masks]
    bias = [sum(biases[1:], xp.reshape(b, (1,) * (4 - b.ndim) + b.shape)) for b in biases[:1]]
    if scale is None and dims.is_open(query.shape[-1]):
        query, scale = query * xp.astype(as_array(query.shape[-1]) ** -0.5, query.dtype), 1.0
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return _attention(query, key, value, *bias, scale=scale, nan_to_zero=nan_to_zero)


def _causal_mask(query: Array, keys: int) -> Array:
    places = xp.arange(keys)
    if places.value.is_constant and not query.value.is_constant and provably(query.shape[1] * keys > MOST_FOLDED):
        places = Array(opaque(places.value.data))
    return places <= xp.arange(query.shape[1])[:, None]


@layer(Kind.ANCHOR, attributes.Attention)
def _attention(query: Array, key: Array, value: Array, *bias: Array, scale: float, nan_to_zero: bool) -> Array:
    """The bias, if any, has rank 4, and may have a wider float type than the rest."""

    def by_head(x: Array) -> Array:
        batch, length, heads, depth = x.shape
        x = xp.permute_dims(widen(x), (0, 2, 1, 3))
        if dims.same(heads, query.shape[2]):
            return x
        shared = xp.broadcast_to(x[:, :, None], (batch, heads, query.shape[2] // heads, length, depth))
        return xp.reshape(shared, (batch, query.shape[2], length, depth))

    scores = by_head(query) @ xp.matrix_transpose(by_head(key)) * scale
    weights = softmax(scores + xp.astype(bias[0], scores.dtype) if bias else scores)
    if nan_to_zero:
        weights = xp.where(xp.isnan(weights), 0, weights)
    return xp.astype(xp.permute_dims(weights @ by_head(value), (0, 2, 1, 3)), query.dtype)
