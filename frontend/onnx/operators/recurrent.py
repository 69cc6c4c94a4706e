"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.recurrent import Activation, Product, clipped
from rabbet.frontend.onnx.operators import activations as functions
from rabbet.frontend.onnx.operators import experimental
from rabbet.frontend.onnx.registry import choose, operator
from rabbet.graph import require

# Each with how many of the parameters alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Any, int]] = {
    "relu": (nn.relu, 0),
    "tanh": (xp.tanh, 0),
    "sigmoid": (nn.sigmoid, 0),
    "softsign": (functions.softsign, 0),
    "softplus": (nn.softplus, 0),
    "elu": (nn.elu, 1),
    "leakyrelu": (functions.leaky_relu, 1),
    "thresholdedrelu": (functions.thresholded_relu, 1),
    "hardsigmoid": (functions.hard_sigmoid, 2),
    "affine": (experimental.affine, 2),
    "scaledtanh": (experimental.scaled_tanh, 2),
}


@dataclass(frozen=True)
class _Options:
    """The attributes that the three operators share."""

    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0
    output_sequence: int = 0

    def functions(self, defaults: Sequence[str]) -> Iterator[Activation]:
        """Each direction's activations in turn. Those that have parameters take the next of the lists."""
        alphas, betas = iter(self.activation_alpha), iter(self.activation_beta)
        for name in [*(self.activations or defaults)] * 2:
            function, count = choose(name.lower(), _ACTIVATIONS)
            given = {"alpha": next(alphas, None) if count else None, "beta": next(betas, None) if count > 1 else None}
            yield _configured(function, given)

    def clipping(self, function: Activation) -> Activation:
        return lambda x: function(clipped(x, self.clip))

    def run(
        self, cell: Callable[..., Any], x: Array, weights: Sequence[Array | None], states: Sequence[Array | None]
    ) -> tuple[Array, ...]:
        """Run `cell` for each direction on its own part of the weights and the states, and stack what it gives."""
        directions = choose(self.direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
        require(all(w is None or len(w) == len(directions) for w in weights), f"the weights are not {self.direction}")
        if self.layout:
            x, states = xp.moveaxis(x, 0, 1), [None if h is None else xp.moveaxis(h, 0, 1) for h in states]
        results = [
            cell(x, *[None if part is None else part[place] for part in (*weights, *states)], reverse=reverse)
            for place, reverse in enumerate(directions)
        ]
        outputs, *last = zip(*results, strict=True)
        y = xp.stack(outputs, axis=1)
        return xp.moveaxis(y, 2, 0) if self.layout else y, *(xp.stack(h, axis=self.layout) for h in last)


def _configured(function: Callable[..., Array], given: dict[str, float | None]) -> Activation:
    parameters = {name: value for name, value in given.items() if value is not None}
    return lambda x: function(x, **parameters)


def _biases(b: Array | None) -> tuple[Array, Array] | tuple[None, None]:
    return (None, None) if b is None else (b[: len(b) // 2], b[len(b) // 2 :])


def _bias(b: Array | None) -> Array | None:
    return None if b is None else xp.add(*xp.reshape(b, (2, -1)))


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    options = _Options(**attributes)
    activations = map(options.clipping, options.functions(["Tanh"]))

    def cell(x: Array, w: Array, r: Array, b: Array | None, h: Array | None, reverse: bool) -> tuple[Array, ...]:
        return nn.rnn(x, w.T, r.T, _bias(b), h, activation=next(activations), lengths=lengths, reverse=reverse)

    return options.run(cell, x, [w, r, b], [h])


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    options = _Options(**attributes)
    activations = map(options.clipping, options.functions(["Sigmoid", "Tanh"]))

    def cell(x: Array, w: Array, r: Array, b: Array | None, h: Array | None, reverse: bool) -> tuple[Array, ...]:
        bias, recurrent_bias = _biases(b)
        return nn.gru(
            x, w.T, r.T, bias, h, recurrent_bias=recurrent_bias, reset_after=bool(linear_before_reset),
            activations=list(islice(activations, 2)), lengths=lengths, reverse=reverse,
        )  # fmt: skip

    return options.run(cell, x, [w, r, b], [h])


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    p: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    return lstm_with(xp.matmul, x, [w, r, b, p], [h, c], lengths, **attributes)


def lstm_with(
    product: Product,
    x: Array,
    weights: Sequence[Array | None],
    states: Sequence[Array | None],
    lengths: Array | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    """An LSTM in which `product` multiplies the hidden state by its weights."""
    options = _Options(**attributes)
    activations = options.functions(["Sigmoid", "Tanh", "Tanh"])

    def used(rows: Array) -> Array:
        """The gates' rows, as columns. With `input_forget`, the forget gate's are not read."""
        return (xp.concat([rows[: len(rows) // 2], rows[3 * len(rows) // 4 :]]) if input_forget else rows).T

    def cell(x: Array, w: Array, r: Array, b: Any, p: Any, h: Any, c: Any, reverse: bool) -> tuple[Array, ...]:
        gate, squash, emit = islice(activations, 3)
        bias = _bias(b)
        y, state = nn.lstm(
            x, used(w), used(r), None if bias is None else used(bias), (h, c), gates="iog" if input_forget else "iofg",
            peephole=None if p is None else dict(zip("iof", xp.reshape(p, (3, -1)), strict=True)),
            activations=(options.clipping(gate), options.clipping(squash), emit), product=product,
            lengths=lengths, reverse=reverse,
        )  # fmt: skip
        return y, *state

    return options.run(cell, x, weights, states)
