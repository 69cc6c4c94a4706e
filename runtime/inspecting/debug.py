"""Showing each layer's output to a callback."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from rabbet.graph import Graph, Layer, NDArray, Value
from rabbet.runtime.inspecting.stepper import Stepper
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.io_policy import Mode

Callback: TypeAlias = Callable[[Layer, NDArray], object]


def debug(context: Context, inputs: Arrays, callback: Callback) -> None:
    """Run a plan of its own, in which every layer's outputs are the program's, so that none is fused away."""
    stepper = Stepper(context, inputs)
    source = stepper.compiled.source
    layers = _layer_outputs(source.graph)
    names = tuple(layer.name for layer in layers.values())
    reads = (*source.input_names, *source.state_names)
    graph = Graph(source.graph.inputs, tuple(layers))
    program = replace(source, graph=graph, input_names=reads, output_names=names, state_names=(), structure=None)
    with context.lock:
        with context.plans.compiling:
            plan = context.plans.compiler.compile(program).plan
        results = context.call(plan, stepper.operands, (), Mode.AUTO).runner(stepper.operands, ())
    for layer, result in zip(layers.values(), results, strict=True):
        callback(layer, stepper.read(result))


def _layer_outputs(graph: Graph) -> dict[Value, Layer]:
    """The values that leave the layers that make them, in running order."""
    outputs = set(graph.outputs)
    return {
        value: node.layers[-1]
        for node in graph.nodes
        for value in node.outputs
        if value in outputs or any(reader.layers != node.layers for reader in graph.readers.get(value, ()))
    }
