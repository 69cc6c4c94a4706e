"""Recurrent operators, whose state is in variables: float, hybrid and integer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Quantized, products
from rabbet.frontend.nn.quantized.recurrent import QuantizedGate, quantized_lstm, quantized_lstm_cell
from rabbet.frontend.tflite.operators.options import activated, activation
from rabbet.frontend.tflite.operators.products import permuted
from rabbet.frontend.tflite.table import Call, operator, quantized
from rabbet.graph import UnsupportedError, dtypes

_BASIC_KERNEL = 1
_GATES = "ifgo"


@dataclass(frozen=True)
class _Weights:
    """An LSTM's operands in the order of the file. The first four are for each gate that has one, by its letter."""

    input: dict[str, Any]
    recurrent: dict[str, Any]
    peephole: dict[str, Any]
    bias: dict[str, Any]
    projection: Any
    projection_bias: Any
    norm: dict[str, Any]

    @classmethod
    def of(cls, operands: Sequence[Any], norms: Sequence[Any] = ()) -> "_Weights":
        gates = _by_gate(operands), _by_gate(operands[4:]), _by_gate(operands[8:], "ifo"), _by_gate(operands[11:])
        return cls(*gates, _given(operands[15]), _given(operands[16]), _by_gate(norms))


def _given(operand: Any) -> Any:
    """Some converters leave an operand out by making it empty."""
    return None if operand is None or 0 in operand.shape else operand


def _by_gate(operands: Sequence[Any], gates: str = _GATES) -> dict[str, Any]:
    return {gate: x for gate, x in zip(gates, operands, strict=False) if _given(x) is not None}


@quantized("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: Call, x: Any, *operands: Any) -> Array | list[Array]:
    if call.options.kernel_type == _BASIC_KERNEL:
        return _basic_lstm(call, x, *operands)
    weights, state = _Weights.of(operands[:17], operands[19:]), operands[17:19]
    outputs, *last = (_integer_lstm if isinstance(x, Quantized) else _float_lstm)(call, x, weights, *state)
    call.assign(18, last[0])
    call.assign(19, last[1])
    return outputs


@quantized("BIDIRECTIONAL_SEQUENCE_LSTM")
@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: Call, x: Array, *operands: Any) -> list[Array]:
    """A second input either has weights of its own in both directions, or is the backward direction's only input."""
    second, outputs = operands[38], []
    for side in (0, 1):
        weights, fed = _Weights.of(operands[17 * side :][:17]), x
        if extra := _by_gate(operands[39 + 4 * side :]):
            weights.input.update({gate: _side_by_side(weights.input[gate], w) for gate, w in extra.items()})
            fed = xp.concat([x, second], axis=-1)
        elif side and _given(second) is not None:
            fed = second
        y, *last = _float_lstm(call, fed, weights, *operands[34 + 2 * side :][:2], reverse=bool(side))
        call.assign(35 + 2 * side, last[0])
        call.assign(36 + 2 * side, last[1])
        outputs.append(y)
    return [xp.concat(outputs, axis=-1)] if call.options.merge_outputs else outputs


def _float_lstm(
    call: Call, x: Array, weights: _Weights, output: Array, cell: Array, *, reverse: bool = False
) -> tuple[Array, Array, Array]:
    def columns(matrices: dict[str, Any]) -> Array:
        # A vector stands for a diagonal matrix.
        parts = [_real(matrices[gate]) for gate in weights.input]
        return xp.concat([w * xp.eye(len(w), dtype=w.dtype) if w.ndim == 1 else w for w in parts]).mT

    rounded, sequence = _rounding(call, weights.input["f"]), _by_time(call, x)
    outputs, last = nn.lstm(
        rounded(sequence),
        columns(weights.input),
        columns(weights.recurrent),
        xp.concat([weights.bias[gate] for gate in weights.input]),
        (xp.reshape(output, (sequence.shape[1], -1)), xp.reshape(cell, (sequence.shape[1], -1))),
        gates="".join(weights.input),
        peephole={gate: _real(w) for gate, w in weights.peephole.items()},
        layer_norm=weights.norm,
        projection=None if weights.projection is None else _real(weights.projection).mT,
        projection_bias=weights.projection_bias,
        cell_clip=call.options.cell_clip,
        projection_clip=call.options.proj_clip,
        activations=(nn.sigmoid, activation(call), activation(call)),
        product=lambda h, w: rounded(h) @ w,
        reverse=reverse,
    )
    return _as_given(call, outputs, x.ndim), *last


def _integer_lstm(
    call: Call, x: Quantized, weights: _Weights, output: Quantized, cell: Quantized
) -> tuple[Array, Array, Array]:
    inner: list[Any] = [call.subgraph.tensors[index].encoding for index in call.operator.intermediates]
    if len(inner) != 5:
        raise UnsupportedError("its gates have 8 bits; quantise it with 16-bit gates, as the converter does by default")

    def gate(name: str) -> Any:
        return QuantizedGate(
            input=_columns(weights.input[name]),
            recurrent=_columns(weights.recurrent[name]),
            bias=weights.bias[name],
            peephole=weights.peephole.get(name),
            norm=weights.norm.get(name),
            scale=float(inner[_GATES.index(name)].scale) if weights.norm else 2**-12,
        )

    # Before a projection LiteRT negates this zero point, which moves the limits at which the numbers saturate.
    hidden = inner[4] if weights.projection is None else replace(inner[4], zero_point=-inner[4].zero_point)
    sequence = _by_time(call, x.stored)
    outputs, *last = quantized_lstm(
        x.holding(sequence),
        *(part.holding(xp.reshape(part.stored, (sequence.shape[1], -1))) for part in (output, cell)),
        input_gate=gate("i") if "i" in weights.input else None,
        forget_gate=gate("f"),
        cell_gate=gate("g"),
        output_gate=gate("o"),
        hidden=hidden,
        projection=None if weights.projection is None else _columns(weights.projection),
        projection_bias=weights.projection_bias,
        cell_clip=call.options.cell_clip,
        projection_clip=call.options.proj_clip,
    )
    return _as_given(call, outputs, len(x.shape)), last[0], last[1]


def _basic_lstm(call: Call, x: Any, output: Any, w: Any, bias: Array, cell: Any) -> list[Array]:
    """One step. It also gives its scratch tensors: the joined inputs, and the gates' sums."""
    if isinstance(x, Quantized):
        joined = xp.concat([x.stored, output.stored], axis=-1)
        output, cell, sums = quantized_lstm_cell(x.stored, output.stored, cell.stored, _columns(w), bias)
    else:
        joined = xp.concat([x, output], axis=-1)
        sums = joined @ w.mT + bias
        admit, new, forget, show = xp.unstack(xp.reshape(sums, (*sums.shape[:-1], 4, -1)), axis=-2)
        cell = nn.sigmoid(admit) * xp.tanh(new) + nn.sigmoid(forget) * cell
        output = nn.sigmoid(show) * xp.tanh(cell)
    for position, value in ((1, output), (4, cell)):
        if call.input(position).is_variable:
            call.assign(position, value)
    return [output, cell, joined, sums]


@quantized("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(call: Call, x: Array, *operands: Any) -> Array:
    return _rnn(call, x, 4, *operands)


@quantized("BIDIRECTIONAL_SEQUENCE_RNN")
@operator("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: Call, x: Array, *operands: Any) -> list[Array]:
    """A second input is used as in `bidirectional_lstm`."""
    second, outputs = operands[8], []
    for side in (0, 1):
        (w, recurrent, bias, h), extra, fed = operands[4 * side :][:4], operands[9 + side], x
        if extra is not None:
            w, fed = _side_by_side(w, extra), xp.concat([x, second], axis=-1)
        elif side and second is not None:
            fed = second
        outputs.append(_rnn(call, fed, 4 + 4 * side, w, recurrent, bias, h, reverse=bool(side)))
    return [xp.concat(outputs, axis=-1)] if call.options.merge_outputs else outputs


def _rnn(
    call: Call, x: Array, variable: int, w: Any, recurrent: Any, bias: Array, h: Array, reverse: bool = False
) -> Array:
    rounded = _rounding(call, recurrent)
    outputs, last = nn.rnn(
        rounded(_by_time(call, x)),
        _real(w).mT,
        _real(recurrent).mT,
        bias,
        h,
        activation=activation(call),
        product=lambda h, w: rounded(h) @ w,
        reverse=reverse,
    )
    call.assign(variable, last)
    return _as_given(call, outputs, x.ndim)


@quantized("SVDF")
@operator("SVDF")
def svdf(call: Call, x: Any, features: Any, times: Any, bias: Array | None, state: Any) -> Array:
    """Each filter weighs the last few values of one feature, and `rank` filters add up to an output."""

    def filtered(newest: Array, held: Array, weights: Array, centred: Callable[[Array], Array]) -> Array:
        history = xp.concat([xp.reshape(held, (newest.shape[0], *weights.shape))[..., 1:], newest[..., None]], axis=-1)
        call.assign(4, history)
        terms = xp.reshape(centred(history) * weights, (newest.shape[0], len(weights) // call.options.rank, -1))
        return products.with_bias(xp.sum(terms, axis=-1, dtype=weights.dtype), bias)

    if not isinstance(x, Quantized):
        newest = _rounding(call, features)(x) @ _real(features).mT
        return activated(call, filtered(newest, state, _real(times), lambda history: history))
    sums = products.sums(products.matmul, x, _columns(features))
    newest = state.encoding.rescale(sums, x.scale * features.scale / state.scale)
    total = filtered(newest, state.stored, times.steps(), lambda history: state.holding(history).steps())
    return call.encoding.rescale(total, state.scale * times.scale / call.encoding.scale)


def _by_time(call: Call, x: Array) -> Array:
    """`[time, batch, features]`."""
    if x.ndim == 2:
        return x[None]
    return x if call.options.get("time_major", True) else xp.permute_dims(x, (1, 0, 2))


def _as_given(call: Call, outputs: Array, rank: int) -> Array:
    return outputs[0] if rank == 2 else _by_time(call, outputs)


def _columns(w: Quantized) -> Quantized:
    return permuted(w, (1, 0))


def _real(w: Quantized | Array) -> Array:
    """Hybrid weights as floats. The oldest files label them uint8, and store int8 in them."""
    if isinstance(w, Array):
        return w
    return xp.astype(xp.astype(w.stored, dtypes.int8), dtypes.float32) * w.encoding.scale32


def _side_by_side(first: Any, second: Any) -> Array:
    return xp.concat([_real(first), _real(second)], axis=1)


def _rounding(call: Call, w: Quantized | Array) -> Callable[[Array], Array]:
    """What happens to rows before they meet `w`: if that is quantised, they are rounded to 8 bits."""
    asymmetric = call.options.asymmetric_quantize_inputs
    return lambda x: products.rounded_rows(x, asymmetric=asymmetric) if isinstance(w, Quantized) else x
