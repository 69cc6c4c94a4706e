"""Scaled dot-product attention."""

import math
from typing import Any, NamedTuple

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.nn.activations import softmax, widen
from rabbet.graph import Kind, Node, Value, attributes, dims, dtypes, opaque, require, require_fit
from rabbet.graph.conditions import assume, assume_equal, provably
from rabbet.graph.masks import MOST_FOLDED


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    offset: Any = 0,
    window: int | None = None,
    sinks: Any = None,
    softcap: float = 0.0,
    nan_to_zero: bool = False,
) -> Array:
    """`softmax(scale * query @ key.T + mask) @ value` for each head, on arrays `[batch, length, heads, depth]`.

    Args:
        key: With `value`, it may have fewer heads, each serving a run of the query's.
        mask: Broadcasts to `[batch, heads, queries, keys]`. It is added to the scores, or is bool and true where a key
            may be seen.
        scale: By default, `depth ** -0.5`.
        causal: Query `i` sees no key after the one at `offset + i`. Whatever the later ones hold makes no difference.
        offset: How many keys come before the first query's own: the length of a cache. One number, or one for each
            item of the batch.
        window: With `causal`, how many keys a query sees at most, its own included.
        sinks: For each head, the score of one more key, whose value is 0.
        softcap: If it is above 0, the scaled scores become `softcap * tanh(scores / softcap)`.
        nan_to_zero: Weights that are NaN, as when a query may see no key, count as 0.
    """
    require(window is None or (causal and window > 0), "a window is a number above 0, and needs causal=True")
    query = as_array(query)
    band = None
    if causal and query.ndim == 4:
        ends = xp.reshape(xp.astype(offset, dtypes.int64), (-1, 1)) + xp.arange(1, query.shape[1] + 1)
        band = band_of(ends - window if window else 0, ends, as_array(key).shape[1])
    return banded_attention(query, key, value, mask, band, sinks, softcap, scale=scale, nan_to_zero=nan_to_zero)


def band_of(firsts: Any, ends: Any, keys: int) -> Array:
    """`[batch, queries, 2]`: for each query, the first key that it sees and the one after the last."""
    return xp.clip(xp.stack(xp.broadcast_arrays(as_array(firsts), as_array(ends)), axis=-1), 0, as_array(keys))


def banded_attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    band: Array | None,
    sinks: Any = None,
    softcap: float = 0.0,
    *,
    scale: float | None,
    nan_to_zero: bool,
) -> Array:
    """`attention`, with what `band_of` gives in place of causality and a window."""
    query, key, value = as_array(query), as_array(key), as_array(value)
    shapes = f"attention of {query.shape}, {key.shape} and {value.shape}"
    require(query.ndim == key.ndim == value.ndim == 4, f"{shapes}: each is [batch, length, heads, depth]")
    require(
        assume_equal((query.shape[0], *key.shape[:3]), (key.shape[0], *value.shape[:3])),
        f"{shapes}: the shapes do not match",
    )
    require(key.shape[2] and query.shape[2] % key.shape[2] == 0, f"{shapes}: the heads do not divide")
    wide, extras = dtypes.accumulator(query.dtype), list[Array]()
    if mask is not None:
        mask = xp.astype(mask, wide) if dtypes.is_integer((mask := as_array(mask)).dtype) else mask
        bias = xp.where(mask, xp.zeros((), dtype=query.dtype), -math.inf) if mask.dtype == dtypes.bool_ else mask
        extras.append(xp.reshape(bias, (1,) * (4 - bias.ndim) + bias.shape))
    extras += [] if band is None else [band]
    extras += [] if sinks is None else [xp.reshape(xp.astype(sinks, wide), -1)]
    extras += [xp.asarray(softcap, dtype=wide)] if softcap > 0 else []
    if scale is None and dims.is_open(query.shape[-1]):
        query, scale = query * xp.astype(as_array(query.shape[-1]) ** -0.5, query.dtype), 1.0
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return _attention(query, key, value, *extras, scale=scale, nan_to_zero=nan_to_zero)


class AttentionOperands(NamedTuple):
    """Those of an attention node. The last four may be left out, and are told apart by their ranks."""

    query: Value
    key: Value
    value: Value
    bias: Value | None = None
    """It may have a wider float type than the rest."""
    band: Value | None = None
    """See `band_of`. Kernels visit no key outside it."""
    sinks: Value | None = None
    softcap: Value | None = None

    @classmethod
    def of(cls, node: Node) -> "AttentionOperands":
        return cls.among(*node.inputs)

    @classmethod
    def among(cls, query: Value, key: Value, value: Value, *extras: Value) -> "AttentionOperands":
        by_rank = {x.ndim: x for x in extras}
        return cls(query, key, value, *map(by_rank.get, _RANKS))

    @property
    def given(self) -> list[Value]:
        return [x for x in self if x is not None]

    @property
    def is_plain(self) -> bool:
        """Whether it has no more than a bias."""
        return self.band is self.sinks is self.softcap is None


_RANKS = (4, 3, 1, 0)


@layer(Kind.ANCHOR, attributes.Attention)
def _attention(query: Array, key: Array, value: Array, *extras: Array, scale: float, nan_to_zero: bool) -> Array:
    bias, band, sinks, softcap = map({x.ndim: x for x in extras}.get, _RANKS)
    require(
        [x.ndim for x in extras] == [x.ndim for x in (bias, band, sinks, softcap) if x is not None],
        "its operands are out of order",
    )
    require(band is None or (band.dtype, band.shape[2]) == (dtypes.int64, 2), "its band is not pairs of int64")

    def by_head(x: Array) -> Array:
        batch, length, heads, depth = x.shape
        x = xp.permute_dims(widen(x), (0, 2, 1, 3))
        if dims.same(heads, query.shape[2]):
            return x
        shared = xp.broadcast_to(x[:, :, None], (batch, heads, query.shape[2] // heads, length, depth))
        return xp.reshape(shared, (batch, query.shape[2], length, depth))

    scores = by_head(query) @ xp.matrix_transpose(by_head(key)) * scale
    scores = scores if softcap is None else xp.tanh(scores / softcap) * softcap
    scores = scores if bias is None else scores + xp.astype(bias, scores.dtype)
    if band is not None:
        places = _places(key.shape[1], query)
        scores = xp.where((places >= band[:, None, :, :1]) & (places < band[:, None, :, 1:]), scores, -math.inf)
        # The part of a cache that is not in use may hold anything, and a weight of 0 does not hide NaN.
        first, end = xp.min(band[..., :1], axis=1), xp.max(band[..., 1:], axis=1)
        value = xp.where(((places >= first) & (places < end))[..., None, None], value, 0)
    if sinks is None:
        weights = softmax(scores)
    else:
        extra = xp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        weights = softmax(xp.concat([scores, extra], axis=-1))[..., :-1]
    if nan_to_zero:
        weights = xp.where(xp.isnan(weights), 0, weights)
    return xp.astype(xp.permute_dims(weights @ by_head(value), (0, 2, 1, 3)), query.dtype)


def _places(keys: int, query: Array) -> Array:
    places = xp.arange(keys)
    if places.value.is_constant and not query.value.is_constant and provably(query.shape[1] * keys > MOST_FOLDED):
        return Array(opaque(places.value.data))
    return places


def rotary(x: Any, cos: Any, sin: Any, *, interleaved: bool = False) -> Array:
    """Rotary position embeddings, for `[batch, length, heads, depth]`. `cos` and `sin` are `[batch, length, pairs]`.

    The first `2 * pairs` elements of each head are turned. Element `i` is paired with `i + pairs`, or with its
    neighbour if they are `interleaved`.
    """
    x, cos, sin = as_array(x), as_array(cos), as_array(sin)
    pairs = cos.shape[-1]
    require_fit(assume(2 * pairs <= x.shape[-1]), f"heads of {x.shape[-1]} elements have no {pairs} pairs")
    if interleaved:
        cos, sin = cos[..., None, :, None], sin[..., None, :, None]
    else:
        cos, sin = cos[..., None, None, :], sin[..., None, None, :]
    leading = x[..., : 2 * pairs]
    paired = xp.reshape(leading, (*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))))
    turned = xp.reshape(paired * cos + quarter_turn(paired, -1 if interleaved else -2) * sin, leading.shape)
    return turned if dims.same(2 * pairs, x.shape[-1]) else xp.concat([turned, x[..., 2 * pairs :]], axis=-1)


def quarter_turn(pairs: Array, axis: int) -> Array:
    """`(-b, a)` for each `(a, b)` along an axis that is counted from the end. Unlike a concatenation, it only reads."""
    return xp.flip(pairs, axis=axis) * xp.reshape(xp.asarray([-1, 1], dtype=pairs.dtype), (2, *[1] * (-1 - axis)))
