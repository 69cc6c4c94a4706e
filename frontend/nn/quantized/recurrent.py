"""Integer LSTMs, with 8-bit inputs and weights and a 16-bit cell. Weights are `[in, out]`."""

from dataclasses import dataclass
from functools import cache
from math import log2
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.control import scan
from rabbet.frontend.nn.quantized import fixed_point, products, tables
from rabbet.frontend.nn.quantized.encoding import Encoding, Quantized, to_float32_precision
from rabbet.frontend.nn.quantized.fixed_point import Multiplier, saturate, shift_right
from rabbet.graph import Value, dtypes, require, weight

_ONE = 2**15 - 1


@dataclass(frozen=True)
class QuantizedGate:
    """One gate of `quantized_lstm`."""

    input: Quantized
    recurrent: Quantized
    bias: Array
    """int32. It is added to the input's sums, or with `norm` to the normalised gate."""
    peephole: Quantized | None = None
    norm: Quantized | None = None
    """The int16 gains of a layer normalisation."""
    scale: float = 2**-12
    """Of the gate's 16-bit sum. It may differ from this only if the sum is normalised."""


def quantized_lstm(
    x: Quantized,
    output: Quantized,
    cell: Quantized,
    *,
    input_gate: QuantizedGate | None,
    forget_gate: QuantizedGate,
    cell_gate: QuantizedGate,
    output_gate: QuantizedGate,
    hidden: Encoding | None = None,
    projection: Quantized | None = None,
    projection_bias: Array | None = None,
    cell_clip: float = 0.0,
    projection_clip: float = 0.0,
) -> tuple[Array, Array, Array]:
    """Run over int8 `x`, `[time, batch, in]`. Gives the outputs, and the last output and cell, as stored integers.

    The cell is int16, with a scale that is a power of two. Without `input_gate`, that gate is one less the forget gate.
    `hidden` is the encoding of what is projected, and by default the output's. A clip of 0 is none.
    """
    cell_bits, encoding = 15 + round(log2(cell.scale)), hidden or output.encoding
    require(0 <= cell_bits <= 6, f"the cell's scale is {cell.scale}, and has to lie from 2 ** -15 to 2 ** -9")
    gates = [gate for gate in (forget_gate, cell_gate, output_gate, input_gate) if gate is not None]

    def step(state: tuple[Array, Array], fed: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        last, memory = output.holding(state[0]), xp.astype(state[1], dtypes.int32)

        def opening(position: int, memory: Array) -> Array:
            return _gate_sum(gates[position], fed[position], last, memory, 2.0 ** (cell_bits - 15))

        forget = logistic(opening(0, memory))
        admitted = (_ONE - forget if input_gate is None else logistic(opening(3, memory))) * tanh(opening(1, memory), 3)
        memory = saturate(shift_right(forget * memory, 15) + shift_right(admitted, 15 + cell_bits), 16)
        memory = _clipped(memory, cell_clip, cell.encoding)
        shown = encoding.rescale(
            logistic(opening(2, memory)) * tanh(memory, cell_bits), _ratio(2.0**-30, encoding.scale)
        )
        if projection is not None:
            sums = _scaled_sums(Quantized(shown, encoding), projection, projection_bias, float(output.scale))
            shown = _clipped(output.encoding.store(sums), projection_clip, output.encoding)
        return (shown, xp.astype(memory, dtypes.int16)), shown

    fed = tuple(saturate(_scaled_sums(x, g.input, None if g.norm else g.bias, g.scale), 16) for g in gates)
    (last, memory), outputs = scan(step, (output.stored, cell.stored), fed)
    return outputs, last, memory


def _scaled_sums(x: Quantized, w: Quantized, bias: Array | None, scale: float) -> Array:
    sums = products.with_bias(products.sums(products.matmul, x, w), bias)
    return Multiplier.of(_ratio(w.scale * x.scale, scale)).times(sums)


def _ratio(scale: Any, result_scale: Any) -> Any:
    """Unlike other layers, an LSTM works out its multipliers in float32."""
    return to_float32_precision(to_float32_precision(scale) / to_float32_precision(result_scale))


def _gate_sum(gate: QuantizedGate, fed: Array, last: Quantized, memory: Array, memory_scale: float) -> Array:
    total = saturate(fed + _scaled_sums(last, gate.recurrent, None, gate.scale), 16)
    if gate.peephole is not None:
        peeped = Multiplier.of(_ratio(memory_scale * gate.peephole.scale, gate.scale))
        total = saturate(total + peeped.times(gate.peephole.steps() * memory), 16)
    return total if gate.norm is None else _normalized(total, gate.norm, gate.bias)


def _normalized(x: Array, gain: Quantized, bias: Array) -> Array:
    """Layer normalisation with 10 fractional bits, giving Q3."""
    wide, count = xp.astype(x, dtypes.int64), x.shape[-1]
    mean = fixed_point.divide_towards_zero(xp.sum(wide, axis=-1, keepdims=True) * 1024, count)
    variance = xp.astype((xp.sum(wide * wide, axis=-1, keepdims=True) * (2**20 // count) - mean * mean) >> 20, xp.int32)
    inverse = fixed_point.inverse_root(xp.where(variance < 1, max(1, int(10000 * gain.scale)), variance))
    normal = inverse.times(1024 * x - xp.astype(mean, dtypes.int32))
    return saturate(Multiplier.of(gain.scale * 4096).times(shift_right(normal * gain.steps() + bias, 10)), 16)


def _clipped(stored: Array, clip: float, encoding: Encoding) -> Array:
    bound = int(min(float(_ratio(clip, encoding.scale)), encoding.high))
    return xp.clip(stored, -bound, bound) if bound > 0 else stored


def quantized_lstm_cell(
    x: Array, output: Array, cell: Array, weights: Quantized, bias: Array
) -> tuple[Array, Array, Array]:
    """One step of the plain LSTM with fixed scales. Gives the output, the cell, and the gates' int16 sums.

    `x` and `output` are uint8 from -1 to 1, and the cell is int16 from -16 to 16. The weights take `x` and `output`
    side by side, and give the input, cell, forget and output gates.
    """
    joined = Quantized(xp.concat([x, output], axis=-1), Encoding.of(dtypes.uint8, 2**-7, 128))
    sums = saturate(_scaled_sums(joined, weights, bias, 2**-12), 16)
    admit, new, forget, show = xp.unstack(xp.reshape(sums, (*sums.shape[:-1], 4, -1)), axis=-2)
    admitted = shift_right(fixed_point.multiply(logistic(admit), tanh(new, 3), 16), 4)
    memory = saturate(admitted + fixed_point.multiply(logistic(forget), cell, 16), 16)
    shown = fixed_point.multiply(logistic(show), tanh(fixed_point.shift_left(memory, 1, 16), 3), 16)
    return joined.encoding.store(shift_right(shown, 8)), xp.astype(memory, xp.int16), xp.astype(sums, xp.int16)


def logistic(x: Array) -> Array:
    """From 16-bit Q3 to Q0, both held in int32."""
    return xp.astype(tables.look_up(Array(_logistic_table()), xp.astype(x, dtypes.int16)), dtypes.int32)


def tanh(x: Array, integer_bits: int) -> Array:
    """From 16 bits to Q0, both held in int32."""
    return xp.astype(tables.look_up(Array(_tanh_table(integer_bits)), xp.astype(x, dtypes.int16)), dtypes.int32)


@cache
def _logistic_table() -> Value:
    x, twice = _twice_the_logistic_of_magnitudes(3)
    upper = fixed_point.shift_left(twice, 1, 16)
    return weight(np.asarray(xp.where(x == 0, 2**14, xp.where(x > 0, upper, _ONE - upper)), np.int16))


@cache
def _tanh_table(integer_bits: int) -> Value:
    x, twice = _twice_the_logistic_of_magnitudes(integer_bits + 1)
    return weight(np.asarray(xp.sign(x) * fixed_point.shift_left(twice - 2**13, 2, 16), np.int16))


def _twice_the_logistic_of_magnitudes(integer_bits: int) -> tuple[Array, Array]:
    """Every int16 `x`, and `2 / (1 + exp(-abs(x)))` in Q2."""
    x = xp.astype(tables.every(dtypes.int16), dtypes.int32)
    return x, fixed_point.two_over_one_plus(fixed_point.exp_of_negative(-xp.abs(x), integer_bits, 16), 16)
