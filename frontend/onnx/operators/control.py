"""Branches and loops. They stay branches and loops in the graph, unless shapes depend on which way they go."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.bodies import Subgraph
from rabbet.frontend.onnx.registry import number, numbers, operator, size
from rabbet.frontend.sizes import size_of
from rabbet.graph import Error, Spec, UnsupportedError, dims, dtypes, require
from rabbet.graph.conditions import assume
from rabbet.graph.limits import MOST_PASSES

MOST_UNROLLED = 10_000


class Iteration(NamedTuple):
    """What one pass through a loop's body gives."""

    again: Array
    state: Sequence[Any]
    items: Sequence[Array]


Advance: TypeAlias = Callable[[Array, Sequence[Any]], Iteration]


def _tensors(results: Sequence[Any]) -> tuple[Array, ...]:
    if not all(isinstance(x, Array) for x in results):
        raise UnsupportedError("a sequence or an optional cannot pass through a branch or a loop of the graph")
    return tuple(results)


@operator("If")
def branch(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if not condition.value.is_constant:
        # Either branch may be meant for other shapes than these, and then fails to build or disagrees with the other.
        with suppress(Error):
            return tuple(nn.cond(condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch())))
    return tuple((then_branch if number(condition) else else_branch)())


@operator("Loop")
def loop(limit: Array | None = None, condition: Array | None = None, *initial: Any, body: Subgraph) -> tuple[Any, ...]:
    # Some exporters declare the counter and the condition as vectors of one element.
    counter, flag = ((1,) * len(spec.shape or ()) for spec in body.declared.inputs[:2])

    def advance(index: Array, state: Sequence[Any]) -> Iteration:
        again, *results = body(xp.reshape(index, counter), xp.full(flag, True), *state, iteration=index)
        return Iteration(xp.reshape(again, ()), results[: len(state)], results[len(state) :])

    most = as_array(np.iinfo(np.int64).max) if limit is None else xp.reshape(limit, ())
    first = as_array(True) if condition is None else xp.reshape(condition, ())
    return _repeat(advance, initial, most, first, body.declared.outputs[1 + len(initial) :])


@operator("Scan", since=9)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    require(0 < num_scan_inputs <= len(inputs), f"{num_scan_inputs} of its {len(inputs)} inputs cannot be scanned")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = [
        _directed(xp.moveaxis(x, axis, 0), backwards)
        for x, axis, backwards in _settings(scanned, scan_input_axes, scan_input_directions)
    ]
    require(assume(*[x.shape[0] == sequences[0].shape[0] for x in sequences]), "the scanned inputs differ in length")

    def advance(index: Array, state: Sequence[Any]) -> Iteration:
        results = body(*state, *[x[index] for x in sequences], iteration=index)
        return Iteration(as_array(True), results[: len(state)], results[len(state) :])

    results = _repeat(
        advance, initial, as_array(sequences[0].shape[0]), as_array(True), body.declared.outputs[len(initial) :]
    )
    stacks = _settings(results[len(initial) :], scan_output_axes, scan_output_directions)
    return *results[: len(initial)], *(xp.moveaxis(_directed(x, backwards), 0, axis) for x, axis, backwards in stacks)


@operator("Scan", since=8)
def batched_scan(
    lengths: Array | None, *inputs: Array, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    carried, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    rows = []
    for row, length in enumerate([longest] * batch if lengths is None else numbers(lengths)):
        operands = [x[row] for x in inputs[:carried]] + [x[row, :length] for x in inputs[carried:]]
        results = scan(*operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = [nn.pad(x, [(0, longest - length), *[(0, 0)] * (x.ndim - 1)]) for x in results[carried:]]
        rows.append([*results[:carried], *padded])
    return tuple(map(xp.stack, zip(*rows, strict=True)))


def _settings(arrays: Sequence[Array], axes: Sequence[int], directions: Sequence[int]) -> list[tuple[Array, int, int]]:
    return list(zip(arrays, axes or [0] * len(arrays), directions or [0] * len(arrays), strict=True))


def _directed(x: Array, backwards: int) -> Array:
    return x[::-1] if backwards else x


def _repeat(
    advance: Advance, initial: Sequence[Any], limit: Array, first: Array, items: Sequence[Spec]
) -> tuple[Any, ...]:
    """The last state of a loop, and the stacks of its `items`."""
    flags = [first]

    def is_counted() -> bool:
        """Whether nothing but the limit can end it."""
        return len(flags) > 1 and all(flag.value.is_constant and flag for flag in flags)

    def check_passes() -> None:
        if is_counted() and limit.value.is_constant and limit > MOST_PASSES:
            raise UnsupportedError(f"it would make {int(limit):,} passes, and the limit is {MOST_PASSES:,}")

    def step(index: Array, _: Array, *state: Array) -> tuple[Array, ...]:
        iteration = advance(index, state)
        flags.append(iteration.again)
        check_passes()
        return _tensors([index + 1, iteration.again, *iteration.state])

    try:
        start = _tensors([as_array(0), first, *initial])
        passes, _, *final = nn.while_loop(lambda index, again, *_: again & (index < limit), step, start)
    except Error:
        check_passes()
        return _unrolled(advance, initial, limit, first, items)
    if not items:
        return tuple(final)
    # The stacks' length is a shape. Unless only the limit ends the loop, a first run without them finds it.
    length = dims.maximum(size(limit), 0) if is_counted() else size_of(passes, 0, MOST_PASSES)
    try:
        state, stacks = nn.scan(lambda state, index: advance(index, state)[1:], initial, xp.arange(length))
    except Error:
        return _unrolled(advance, initial, limit, first, items)
    return *state, *stacks


def _unrolled(
    advance: Advance, state: Sequence[Any], limit: Array, again: Array, items: Sequence[Spec]
) -> tuple[Any, ...]:
    """For a body whose shapes change from one pass to the next, or that carries sequences."""
    rows: list[Sequence[Array]] = []
    for index in count():
        if not number(again & (index < limit)):
            break
        if index == MOST_UNROLLED:
            raise UnsupportedError(
                f"its shapes change as it runs, so it is unrolled, to {MOST_UNROLLED:,} passes at most"
            )
        again, state, row = advance(as_array(index), state)
        rows.append(row)
    return *state, *(map(xp.stack, zip(*rows, strict=True)) if rows else map(_no_items, items))


def _no_items(spec: Spec) -> Array:
    shape = [n if isinstance(n, int) else 0 for n in spec.shape or ()]
    return xp.zeros((0, *shape), dtype=dtypes.float32 if spec.dtype is None else spec.dtype)
