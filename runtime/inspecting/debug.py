"""Showing each layer's output to a callback."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from rabbet.graph import Error, Graph, Layer, NDArray, Role, Value
from rabbet.graph import primitives as p
from rabbet.runtime.inspecting.stepper import Stepper
from rabbet.runtime.running.call import Call
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import GuardFailure
from rabbet.runtime.running.io_policy import Mode

Callback: TypeAlias = Callable[[Layer, NDArray], object]


def debug(context: Context, inputs: Arrays, callback: Callback) -> None:
    """Run a plan of its own, in which every layer's outputs are the program's, so that none is fused away."""
    stepper = Stepper(context, inputs)
    source, (arrays, state, _) = stepper.compiled.source, stepper.operands
    layers = _layer_outputs(source.graph)
    program = source.with_results(Role.STATE, []).with_results(Role.OUTPUT, [(str(n), x) for n, x in enumerate(layers)])
    with context.lock:
        with context.plans.compiling:
            plan = context.plans.compiler.compile(replace(program, structure=None)).plan
        try:
            results = Call(plan, context.workspace, stepper.operands, Mode.AUTO).run(arrays, dict(state), {})
        except GuardFailure:
            raise Error("without fusion this call computes other sizes, so its layers cannot be shown") from None
    for layer, result in zip(layers.values(), results.values(), strict=True):
        callback(layer, stepper.read(result))


def _layer_outputs(graph: Graph) -> dict[Value, Layer]:
    """The values that leave the layers that make them, in running order."""
    outputs = set(graph.outputs)
    return {
        value: node.layers[-1]
        for node in graph.nodes
        for value in node.outputs
        if node.op is not p.bind
        and (value in outputs or any(reader.layers != node.layers for reader in graph.readers.get(value, ())))
    }
