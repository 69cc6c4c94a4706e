"""The whole layers that ONNX Runtime's dynamic quantiser writes: an LSTM, attention, and BERT's embeddings."""

from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.operators import fused, fused_attention, recurrent
from rabbet.frontend.onnx.quantized import Maybe, dequantize_linear, dynamic_quantize_linear, matmul_integer_to_float
from rabbet.frontend.onnx.registry import MICROSOFT, operator
from rabbet.graph import require
from rabbet.graph.conditions import possibly


def _rounded(x: Array) -> Array:
    """The floats that `x` stands for, once it has been quantised by its own range."""
    return dequantize_linear(*dynamic_quantize_linear(x)) if possibly(x.size > 0) else x


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Maybe,
    lengths: Maybe,
    h: Maybe,
    c: Maybe,
    p: Maybe,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    **attributes: Any,
) -> tuple[Array, ...]:
    """The input, and each step's hidden state, are rounded to bytes. The products are in floats."""

    def real(stored: Array, *parameters: Array) -> Array:
        """`[directions, rows, gates]`, scaled by direction or by gate column, as an LSTM's float weights."""
        require(stored.ndim == 3, f"weights of shape {stored.shape} are not a matrix for each direction")
        scale, zero = (xp.reshape(xp.astype(v, x.dtype), (len(stored), 1, -1)) for v in parameters)
        return ((xp.astype(stored, x.dtype) - zero) * scale).mT

    if lengths is not None:  # The steps that no sequence reaches take no part in the range.
        x = xp.where(xp.arange(x.shape[0])[:, None, None] < xp.max(lengths), x, 0)
    weights = [real(w, w_scale, w_zero), real(r, r_scale, r_zero), b, p]
    return recurrent.lstm_with(lambda h, r: _rounded(h) @ r, _rounded(x), weights, [h, c], lengths, **attributes)


@operator("QAttention", domain=MICROSOFT)
def attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Maybe = None,
    x_zero: Maybe = None,
    w_zero: Maybe = None,
    past: Maybe = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Array, ...]:
    """Attention whose projection is in integers."""
    fused_attention.refuse("shared cache buffer", past_present_share_buffer)
    return fused_attention.self_attention(
        matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias), mask, past, num_heads=num_heads,
        do_rotary=do_rotary, mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
        outputs=outputs,
    )  # fmt: skip


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    tokens: Array,
    segments: Maybe,
    words: Array,
    places: Array,
    kinds: Maybe,
    scale: Array,
    shift: Array,
    mask: Maybe,
    *encodings: Any,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    """`encodings` are the scales of the five stored tensors, and then their zero points. The tables stay bytes."""
    require(len(encodings) == 10, f"it has {len(encodings)} scales and zero points, not 10")

    def real(stored: Array, position: int) -> Array:
        return dequantize_linear(stored, encodings[position], encodings[position + 5])

    word, place = real(words[tokens], 0), real(places[xp.arange(tokens.shape[1])], 1)
    kind = None if kinds is None or segments is None else real(kinds[segments], 2)
    return fused.normalized_embeddings(word, place, kind, real(scale, 3), real(shift, 4), mask, epsilon)[:2]
