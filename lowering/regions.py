"""Regions: the runs of nodes that one backend compiles together, between the nodes that are steps of the plan."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from rabbet.graph import Graph, Kind, Node, Value
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Backend
from rabbet.lowering.groups import form_groups, subgraph
from rabbet.lowering.placement import Placement, place
from rabbet.lowering.transform import expanded, transform_node
from rabbet.lowering.views import needs_no_backend

_VIEWS = (p.slice, p.reshape, p.transpose)


@dataclass(frozen=True, eq=False)
class Region:
    backend: Backend
    graph: Graph


@dataclass(frozen=True)
class Control:
    """A node that the plan carries out itself: a `bind`, an empty tensor, or a loop or a branch with its bodies."""

    node: Node
    bodies: Sequence["Partition"] = ()


Part: TypeAlias = Region | Control


@dataclass(frozen=True)
class Partition:
    """A graph, split over backends."""

    graph: Graph
    parts: Sequence[Part]
    """In running order."""
    placement: Placement
    """Of the nodes in the bodies too."""

    @property
    def regions(self) -> Iterator[Region]:
        for part in self.parts:
            yield from [part] if isinstance(part, Region) else (x for body in part.bodies for x in body.regions)


def partition(graph: Graph, backends: Sequence[Backend]) -> Partition:
    """Place each node, expand the layers that their backends do not take whole, and form the regions."""
    graph, placement = _expand_in_place(graph, place(graph, backends))

    def is_control(node: Node) -> bool:
        return needs_no_backend(node) or placement[node].backend.leaves_to_plan(node)

    parts: list[Part] = []
    awaited = _awaited(graph, placement) if len({x.backend for x in placement.values()}) > 1 else {}
    # Nothing is moved past a step that binds a symbol, as later nodes may have it in their shapes.
    for are_control, nodes in groupby(graph.nodes, is_control):
        if not are_control:
            parts += _form_regions(list(nodes), graph, placement, awaited)
            continue
        for node in nodes:
            # A body stays in its node's memory space, but for what no backend there takes.
            space = placement[node].backend.space_name if node.subgraphs else None
            near = sorted(backends, key=lambda backend: backend.space_name != space)
            parts.append(control := Control(node, [partition(body, near) for body in node.subgraphs.values()]))
            for body in control.bodies:
                placement.update(body.placement)
    return Partition(graph, parts, placement)


def _expand_in_place(graph: Graph, placement: Placement) -> tuple[Graph, Placement]:
    """The nodes of an expansion go where their layer was placed."""
    assignments: Placement = {}

    def step(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if needs_no_backend(node):
            return node.rebuild(inputs)
        assignment, backend = placement[node], placement[node].backend

        def expand(current: Node) -> Sequence[Value] | None:
            return None if backend.leaves_to_plan(current) else expanded(current, backend.takes_whole)

        outputs = transform_node(node, inputs, expand)
        assignments.update(dict.fromkeys(Graph(tuple(inputs), outputs).nodes, assignment))
        return outputs

    return Graph(graph.inputs, tuple(graph.interpret(graph.inputs, step, lambda value: value))), assignments


def _awaited(graph: Graph, placement: Placement) -> dict[Node, list[Value]]:
    """What some nodes wait for, so that no region ends between two nodes of one kernel.

    An anchor waits for all that its epilogue reads. A slice that an anchor can read in place waits for that anchor.
    """
    awaited = {
        group[0]: [x for node in group for x in node.inputs if x.node not in group]
        for group in form_groups(graph)
        if len(group) > 1
    }
    for node in graph.nodes:
        if node.op is p.slice and len(graph.readers[node.inputs[0]]) > 1 and node in placement:
            reader: Node = node
            while reader.op in _VIEWS and len(readers := graph.readers.get(reader.output, [])) == 1:
                reader = readers[0]
            is_anchor = reader.op.kind is Kind.ANCHOR and reader in placement
            if is_anchor and placement[reader].backend is placement[node].backend:
                awaited[node] = [*node.inputs, *map(_viewed, awaited.get(reader, reader.inputs))]
    return awaited


def _viewed(value: Value) -> Value:
    while value.node is not None and not value.is_constant and value.node.op in _VIEWS:
        value = value.node.inputs[0]
    return value


def _form_regions(
    nodes: Sequence[Node], graph: Graph, placement: Placement, awaited: Mapping[Node, Sequence[Value]]
) -> list[Region]:
    """Few regions, in running order: each goes on for as long as its backend has a node that is ready."""
    position = {node: index for index, node in enumerate(nodes)}
    waiting, followers = dict.fromkeys(nodes, 0), defaultdict[Node, list[Node]](list)
    for node in nodes:
        for source in {x.node for x in awaited.get(node, node.inputs) if x.node in position}:
            waiting[node] += 1
            followers[source].append(node)
    ready: defaultdict[Backend, list[int]] = defaultdict(list)
    for node in nodes:
        if not waiting[node]:
            ready[placement[node].backend].append(position[node])
    regions = []
    while candidates := [backend for backend, queue in ready.items() if queue]:
        backend = min(candidates, key=lambda backend: ready[backend][0])
        members = []
        while ready[backend]:
            members.append(nodes[heapq.heappop(ready[backend])])
            for reader in followers[members[-1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready[placement[reader].backend], position[reader])
        regions.append(Region(backend, subgraph(members, graph)))
    return regions
