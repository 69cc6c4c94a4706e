"""The `reference` backend: each primitive's NumPy meaning, node by node. It defines the right answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rabbet.backends.base import Stack, Status, Weight
from rabbet.backends.host import HOST
from rabbet.graph import Graph, NDArray, Node, Value, constant
from rabbet.graph.dims import Symbol
from rabbet.graph.ir import evaluating_at
from rabbet.lowering.backend import Kernel, Open, Returns
from rabbet.lowering.groups import subgraph


@dataclass(frozen=True)
class Interpreter(Returns, Open):
    graph: Graph
    weights: Sequence[Weight]
    """For the graph's last inputs."""
    sizes: Mapping[Symbol, int] = field(default_factory=dict)

    @property
    def symbols(self) -> Sequence[Symbol]:
        return [x for x in self.graph.symbols if x not in self.sizes]

    def at(self, sizes: Mapping[Symbol, int]) -> "Interpreter":
        return replace(self, sizes=sizes)

    def __call__(self, inputs: Sequence[NDArray], stream: Any) -> list[NDArray]:
        with evaluating_at(dict(self.sizes)):
            results = self.graph.interpret([*inputs, *(weight.handle for weight in self.weights)])
        return [HOST.store(result) for result in results]


class Reference(Stack):
    name = "reference"
    survives_fork = takes_open_sizes = True

    @classmethod
    def status(cls) -> Status:
        return Status(True, f"NumPy {np.__version__}")

    def refusal(self, node: Node) -> None:
        return None

    def compile(self, region: Graph) -> list[Kernel]:
        return [self._kernel(subgraph([node], region)) for node in region.nodes]

    def _kernel(self, graph: Graph) -> Kernel:
        # The code gets a copy of the node, so that it keeps no other part of the network alive.
        (node,) = graph.nodes
        stand_ins = {x: Value(x.type) for x in (*graph.inputs, *graph.constants)}
        results = dict(
            zip(node.outputs, node.rebuild([stand_ins[x] for x in node.inputs], **_decoded(node)), strict=True)
        )
        copy = Graph(tuple(stand_ins.values()), tuple(results[x] for x in graph.outputs))
        weights = [self.plain_weight(x) for x in graph.constants]
        return Kernel(node.op.name, graph, Interpreter(copy, weights))


def _decoded(node: Node) -> Mapping[str, Graph]:
    """The graphs of a branch or a loop with their deferred constants computed, lest each trip compute them again."""

    def dense(value: Value) -> Value:
        return constant(np.asarray(value.data, order="C"))

    def decode(graph: Graph) -> Graph:
        outputs = graph.interpret(graph.inputs, lambda n, xs: n.rebuild(xs, **_decoded(n)), dense)
        return Graph(graph.inputs, tuple(outputs))

    return {name: decode(graph) for name, graph in node.subgraphs.items()}
