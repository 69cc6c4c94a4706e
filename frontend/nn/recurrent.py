"""Recurrent layers over `[time, batch, features]`. The input's product is formed for all steps before the loop.

Each gives every step's output, and the last state. With `lengths`, a batch item stops at its own length: from there its
outputs are zero and its state stays. With `reverse`, the steps run from that end back to the start.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn import normalization
from rabbet.frontend.nn.activations import sigmoid
from rabbet.frontend.nn.control import scan
from rabbet.frontend.nn.convolution import linear
from rabbet.graph import dims, require

Activation: TypeAlias = Callable[[Array], Array]
Product: TypeAlias = Callable[[Array, Array], Array]
"""What stands for `@` inside the loop: one that quantises its left operand, say."""
State: TypeAlias = tuple[Array, ...]


def rnn(
    x: Any,
    weights: Any,
    recurrent: Any,
    bias: Any = None,
    state: Any = None,
    *,
    activation: Activation = xp.tanh,
    product: Product = xp.matmul,
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """`h = activation(x @ weights + h @ recurrent + bias)`."""
    inputs, recurrent = _input_product(x, weights, bias), as_array(recurrent)

    def step(item: Array, h: Array) -> State:
        return (activation(item + product(h, recurrent)),)

    outputs, (h,) = _recur(step, inputs, (_initial(state, inputs, len(recurrent)),), lengths, reverse)
    return outputs, h


def gru(
    x: Any,
    weights: Any,
    recurrent: Any,
    bias: Any = None,
    state: Any = None,
    *,
    recurrent_bias: Any = None,
    reset_after: bool = True,
    activations: Sequence[Activation] = (sigmoid, xp.tanh),
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """A gated recurrent unit, with the gates' columns in the order update, reset, candidate.

    The reset gate scales the candidate's recurrent product, or without `reset_after` the state that goes into it.
    """
    inputs, recurrent = _input_product(x, weights, bias), as_array(recurrent)
    gate, squash = activations
    width = len(recurrent)
    offsets = xp.zeros(3 * width, dtype=inputs.dtype) if recurrent_bias is None else as_array(recurrent_bias)
    early, late = slice(2 * width), slice(2 * width, None)

    def step(item: Array, h: Array) -> State:
        past = linear(h, recurrent, offsets) if reset_after else linear(h, recurrent[:, early], offsets[early])
        update, reset = _split(gate(item[:, early] + past[:, early]), 2)
        memory = reset * past[:, late] if reset_after else linear(reset * h, recurrent[:, late], offsets[late])
        return ((1 - update) * squash(item[:, late] + memory) + update * h,)

    outputs, (h,) = _recur(step, inputs, (_initial(state, inputs, width),), lengths, reverse)
    return outputs, h


def lstm(
    x: Any,
    weights: Any,
    recurrent: Any,
    bias: Any = None,
    state: tuple[Any, Any] = (None, None),
    *,
    gates: str = "ifgo",
    peephole: Mapping[str, Any] | None = None,
    layer_norm: Mapping[str, Any] | None = None,
    projection: Any = None,
    projection_bias: Any = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
    activations: Sequence[Activation] = (sigmoid, xp.tanh, xp.tanh),
    product: Product = xp.matmul,
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """Long short-term memory, whose state is `(h, c)`.

    `gates` orders the columns of the weights and the bias: input, forget, candidate ("g") and output. If it lacks "i"
    or "f", that gate is one minus the other (CIFG). `peephole` and `layer_norm` hold a vector for each gate that has
    one, by its letter; a normalised gate gets its bias afterwards. `projection` is `[cells, outputs]`. `activations`
    are those of the gates, of the candidate, and of the cell on its way out.
    """
    require("".join(sorted(gates)) in ("fgio", "fgo", "gio"), f"{gates!r} is not an order of the gates 'ifgo'")
    inputs, recurrent = _input_product(x, weights, None if layer_norm else bias), as_array(recurrent)
    biases = (
        dict(zip(gates, _split(as_array(bias), len(gates)), strict=True)) if layer_norm and bias is not None else {}
    )
    gate, squash, emit = activations

    def step(item: Array, h: Array, c: Array) -> State:
        sums = dict(zip(gates, _split(item + product(h, recurrent), len(gates)), strict=True))

        def total(name: str, cell: Array) -> Array:
            y = sums[name] + peephole[name] * cell if peephole and name in peephole else sums[name]
            return normalization.layer_norm(y, layer_norm[name], biases.get(name), epsilon=1e-8) if layer_norm else y

        opened = {name: gate(total(name, c)) for name in "if" if name in gates}
        admit = opened["i"] if "i" in opened else 1 - opened["f"]
        keep = opened["f"] if "f" in opened else 1 - admit
        c = clipped(keep * c + admit * squash(total("g", c)), cell_clip)
        h = gate(total("o", c)) * emit(c)
        if projection is not None:
            h = product(h, as_array(projection))
            h = clipped(h if projection_bias is None else h + projection_bias, projection_clip)
        return h, c

    first = _initial(state[0], inputs, len(recurrent)), _initial(state[1], inputs, inputs.shape[-1] // len(gates))
    outputs, (h, c) = _recur(step, inputs, first, lengths, reverse)
    return outputs, (h, c)


def clipped(x: Array, limit: float | None) -> Array:
    """`x` held between `-limit` and `limit`, unless that is None or 0."""
    return xp.clip(x, -limit, limit) if limit else x


def _input_product(x: Any, weights: Any, bias: Any) -> Array:
    x = as_array(x)
    require(x.ndim == 3, f"a recurrent layer takes [time, batch, features], not the shape {x.shape}")
    return linear(x, weights, bias)


def _initial(given: Any, inputs: Array, width: int) -> Array:
    return xp.broadcast_to(xp.asarray(0 if given is None else given, dtype=inputs.dtype), (inputs.shape[1], width))


def _split(x: Array, count: int) -> list[Array]:
    width, rest = divmod(x.shape[-1], count)
    require(not rest, f"{x.shape[-1]} columns do not divide into {count} gates")
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


def _recur(step: Callable[..., State], inputs: Array, state: State, lengths: Any, reverse: bool) -> tuple[Array, State]:
    def advance(before: State, items: State) -> tuple[State, Array]:
        after = step(items[0], *before)
        if lengths is None:
            return after, after[0]
        kept = tuple(xp.where(items[1], new, old) for new, old in zip(after, before, strict=True))
        return kept, xp.where(items[1], after[0], 0)

    sequences = [inputs]
    if lengths is not None:
        sequences.append(xp.arange(inputs.shape[0])[:, None, None] < as_array(lengths)[:, None])
    if dims.same(inputs.shape[0], 1):
        state, output = advance(state, tuple(x[0] for x in sequences))
        return output[None], state
    state, outputs = scan(advance, state, sequences, reverse=reverse)
    return outputs, state
