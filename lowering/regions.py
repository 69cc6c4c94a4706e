"""Regions: the runs of nodes that one backend compiles together."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rabbet.graph import Graph, Node, Value
from rabbet.lowering.backend import Backend
from rabbet.lowering.groups import subgraph
from rabbet.lowering.placement import Placement
from rabbet.lowering.transform import expanded, transform_node


@dataclass(frozen=True)
class Region:
    backend: Backend
    graph: Graph


def expand_in_place(graph: Graph, placement: Placement, inputs: Sequence[Value] = ()) -> tuple[Graph, Placement]:
    """Expand each layer that its backend does not take whole, in a graph that may read other inputs."""
    assignments: Placement = {}

    def step(node: Node, inputs: list[Value]) -> Sequence[Value]:
        assignment = placement[node]
        outputs = transform_node(node, inputs, lambda current: expanded(current, assignment.backend.takes_whole))
        assignments.update(dict.fromkeys(Graph(tuple(inputs), outputs).nodes, assignment))
        return outputs

    inputs = tuple(inputs or graph.inputs)
    return Graph(inputs, tuple(graph.interpret(inputs, step, lambda value: value))), assignments


def form_regions(graph: Graph, placement: Placement) -> list[Region]:
    """Few regions, in running order: each goes on for as long as its backend has a node that is ready."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    waiting = {node: len({x for x in node.inputs if x.node in position}) for node in graph.nodes}
    ready: defaultdict[Backend, list[int]] = defaultdict(list)
    for node in graph.nodes:
        if not waiting[node]:
            ready[placement[node].backend].append(position[node])
    regions = []
    while candidates := [backend for backend, queue in ready.items() if queue]:
        backend = min(candidates, key=lambda backend: ready[backend][0])
        nodes = []
        while ready[backend]:
            nodes.append(graph.nodes[heapq.heappop(ready[backend])])
            for reader in (reader for value in nodes[-1].outputs for reader in graph.readers.get(value, ())):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready[placement[reader].backend], position[reader])
        regions.append(Region(backend, subgraph(nodes, graph)))
    return regions
