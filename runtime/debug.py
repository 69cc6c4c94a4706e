"""Showing each layer's output to a callback."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from rabbet.graph import Graph, Layer, NDArray, Value
from rabbet.runtime.context import Arrays, Context
from rabbet.runtime.crossings import Mode
from rabbet.runtime.steps import Walk

Callback: TypeAlias = Callable[[Layer, NDArray], object]


def debug(context: Context, inputs: Arrays, callback: Callback) -> None:
    """Run a plan of its own, in which every layer's outputs are the program's, so that none is fused away."""
    walk = Walk(context, inputs)
    source = walk.compiled.source
    layers = _layer_outputs(source.graph)
    names = tuple(layer.name for layer in layers.values())
    reads = (*source.input_names, *source.state_names)
    graph = Graph(source.graph.inputs, tuple(layers))
    program = replace(source, graph=graph, input_names=reads, output_names=names, state_names=(), structure=None)
    with context.lock:
        with context.plans.compiling:
            plan = context.plans.compiler.compile(program).plan
        results = context.call(plan, walk.operands, (), Mode.AUTO).runner(walk.operands, ())
    for layer, result in zip(layers.values(), results, strict=True):
        callback(layer, walk.read(result))


def _layer_outputs(graph: Graph) -> dict[Value, Layer]:
    """The values that leave the layers that make them, in running order."""
    outputs = set(graph.outputs)
    return {
        value: node.layers[-1]
        for node in graph.nodes
        for value in node.outputs
        if value in outputs or any(reader.layers != node.layers for reader in graph.readers.get(value, ()))
    }
