"""ONNX Runtime's GroupQueryAttention: attention over a cache `[batch, heads, places, depth]`, which it appends to."""

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.attention import band_of, banded_attention
from rabbet.frontend.onnx.operators.attention import join_heads, split_heads, swapped
from rabbet.frontend.onnx.operators.fused_attention import refuse
from rabbet.frontend.onnx.registry import MICROSOFT, operator, size
from rabbet.frontend.xp.operands import pieces
from rabbet.graph import dims, dtypes, require, require_fit
from rabbet.graph.conditions import assume, possibly, provably

Maybe = Array | None


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Array,
    k: Maybe,
    v: Maybe,
    past_key: Maybe,
    past_value: Maybe,
    last_places: Array,
    total_length: Array,
    cos: Maybe = None,
    sin: Maybe = None,
    positions: Maybe = None,
    bias: Maybe = None,
    sinks: Maybe = None,
    key_scale: Maybe = None,
    value_scale: Maybe = None,
    query_weights: Maybe = None,
    key_weights: Maybe = None,
    query_counts: Maybe = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    refuse("quantised cache", key_scale, value_scale, k_quant_type != "NONE", v_quant_type != "NONE")
    refuse("output of scores", qk_output)
    refuse("padded chunks of a cache that slides", sliding_window_cache and query_counts is not None)
    if k is None or v is None:
        query, key, value = pieces(split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, *[kv_num_heads] * 2], 2)
    else:
        query, key, value = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if query_weights is not None and key_weights is not None:
        query = nn.rms_norm(query, query_weights, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = nn.rms_norm(key, key_weights, epsilon=k_norm_epsilon or qk_norm_epsilon)

    (batch, queries), total, window = q.shape[:2], size(total_length), local_window_size
    require_fit(assume(total >= queries), f"a total length of {total} leaves no room for {queries} new tokens")
    lengths = xp.astype(xp.reshape(last_places, (batch, 1)), dtypes.int64) + 1
    counts = xp.asarray(queries) if query_counts is None else xp.reshape(query_counts, (batch, 1))
    # A prompt that is padded starts at 0 too.
    starts = xp.maximum(lengths - counts, 0)
    places = starts + xp.arange(queries)
    # With no new keys, the queries are those of the last tokens in another layer's cache.
    has_keys = not provably(key.shape[1] == 0)
    if do_rotary and cos is not None and sin is not None:
        at = places if positions is None else positions
        query = nn.rotary(query, cos[at], sin[at], interleaved=bool(rotary_interleaved))
        key = nn.rotary(key, cos[at], sin[at], interleaved=bool(rotary_interleaved)) if has_keys else key

    new = swapped(key), swapped(value)
    caches = [x[:, :, :0] if past is None else past for past, x in zip((past_key, past_value), new, strict=True)]
    capacity = caches[0].shape[2]
    if sliding_window_cache:
        require_fit(
            window > 0 and assume(capacity >= window), f"a cache of {capacity} cannot hold a window of {window}"
        )
    # Past and present may be one buffer, which has room to spare. Where it is too short, it slides or grows.
    is_full = has_keys and not total <= capacity
    dropped = _dropped(starts, capacity, window) if is_full and sliding_window_cache else xp.asarray([[0]])
    if is_full:
        room = queries if sliding_window_cache else total - capacity
        caches = [nn.pad(x, [(0, 0), (0, 0), (0, room), (0, 0)]) for x in caches]
    if has_keys:
        caches = [nn.update_slice(cache, x, starts - dropped, axis=2) for cache, x in zip(caches, new, strict=True)]

    held = caches[0].shape[2]
    ends = xp.minimum(places + 1, lengths) if causal else lengths + 0 * places
    band = band_of((ends - window if window > 0 else 0) - dropped, ends - dropped, held)
    if bias is not None and is_full and sliding_window_cache:
        columns = xp.minimum(xp.arange(held) + dropped, total - 1)[:, None, None]
        bias = xp.take_along_axis(xp.broadcast_to(bias, (batch, *bias.shape[1:])), columns)
    elif bias is not None and possibly(held > total):
        bias = nn.pad(bias, [(0, 0), (0, 0), (0, 0), (0, dims.maximum(held - total, 0))])
    sinks = xp.zeros(num_heads) if sinks is None and smooth_softmax > 0 else sinks
    require(sinks is None or sinks.size == num_heads, "it does not have one sink for each head")
    y = banded_attention(
        query, swapped(caches[0]), swapped(caches[1]), bias, band, sinks, softcap, scale=scale or None, nan_to_zero=True
    )

    if is_full and sliding_window_cache:
        kept = xp.minimum(xp.arange(capacity) + _dropped(lengths, capacity, window) - dropped, held - 1)
        caches = [xp.take_along_axis(x, kept[:, None, :, None], axis=2) for x in caches]
    return join_heads(y), *caches


def _dropped(lengths: Array, capacity: int, window: int) -> Array:
    """How many of the first tokens a sliding cache has let go of. When it is full, it drops all that it can spare."""
    spare = xp.asarray(capacity - window + 1)
    return (xp.maximum(lengths - capacity, 0) + spare - 1) // spare * spare
