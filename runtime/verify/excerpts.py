"""Parts of a graph, cut out with the data that they read, so that they can be run and saved by themselves."""

from collections.abc import Sequence
from typing import NamedTuple

from rabbet.frontend.array import Array
from rabbet.frontend.network import Network
from rabbet.frontend.replay import replay
from rabbet.graph import Graph, NDArray, Node
from rabbet.graph import primitives as p
from rabbet.graph.ir import sizes_now
from rabbet.graph.primitives.control import compute
from rabbet.lowering.groups import subgraph


class Excerpt(NamedTuple):
    graph: Graph
    inputs: Sequence[NDArray]

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.graph.layers)

    def cut(self, nodes: Sequence[Node]) -> "Excerpt":
        """Some of the nodes, on what the reference gives them."""
        part = subgraph([node for node in nodes if node.op is not p.bind], self.graph)
        binds = [x for x in self.graph.outputs if x.made_by(p.bind)]
        return Excerpt(part, compute(Graph(self.graph.inputs, (*binds, *part.inputs)), self.inputs))

    def network(self) -> Network:
        """A network that needs no inputs, as these are its defaults."""
        network = Network()
        network.defaults = {f"input_{position}": x for position, x in enumerate(self.inputs)}
        reads = [network.input(name, x.shape, x.dtype).value for name, x in network.defaults.items()]
        for position, value in enumerate(replay(self.graph, reads, {x: sizes_now()[x] for x in self.graph.symbols})):
            network.output(f"output_{position}", Array(value))
        return network
