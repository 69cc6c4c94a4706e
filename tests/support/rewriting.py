"""Rewriting a function's graph, and checking that it still computes the same."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from rabbet.frontend.array import Array
from rabbet.graph import Graph, TensorType, Value, dtypes, weight
from rabbet.lowering.rewrites import Log, optimize


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    rules: set[str]

    @property
    def ops(self):
        return [node.op.name for node in self.graph.nodes]

    @property
    def counts(self):
        return Counter(self.ops)

    def node(self, op):
        (node,) = (node for node in self.graph.nodes if node.op.name == op)
        return node


def stored(data):
    """An array as a model file holds it: work on it is deferred."""
    return Array(weight(data))


def graph_of(function, *inputs):
    values = tuple(Value(TensorType(x.shape, x.dtype)) for x in inputs)
    results = function(*map(Array, values))
    return Graph(values, tuple(x.value for x in (results if isinstance(results, tuple) else [results])))


def rewritten(function, *inputs, by=optimize):
    """The function's graph after rewriting, which must give the same results and leave the original as it was."""
    before, log = graph_of(function, *inputs), Log()
    text = str(before)
    after = by(before, log)
    assert str(Graph(before.inputs, before.outputs)) == text
    for got, want in zip(after.interpret(inputs), before.interpret(inputs), strict=True):
        if dtypes.is_float(want.dtype):
            tolerance = 5e-3 if want.dtype.itemsize == 2 else 1e-5
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
    return Rewritten(after, {step.rule for step in log.steps})
