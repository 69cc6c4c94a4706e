"""If, Loop and Scan. A branch stays one in the graph, unless one side cannot be built or their ranks differ."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.bodies import Subgraph
from rabbet.frontend.onnx.operators.loops import Iteration, Repetition, tensors
from rabbet.frontend.onnx.registry import number, numbers, operator
from rabbet.graph import Error, require
from rabbet.graph.conditions import assume


@operator("If")
def branch(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if not condition.value.is_constant:
        # Either branch may be meant for other shapes than these, and then fails to build or disagrees with the other.
        with suppress(Error):
            return tuple(nn.cond(condition, lambda: tensors(then_branch()), lambda: tensors(else_branch())))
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
    return Repetition(advance, initial, most, first).results(body.declared.outputs[1 + len(initial) :])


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

    repetition = Repetition(advance, initial, as_array(sequences[0].shape[0]), as_array(True))
    results = repetition.results(body.declared.outputs[len(initial) :])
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
