"""Giving each node to a backend, and remembering why the earlier ones did not get it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from rabbet.graph import Graph, Node, UnsupportedError, dims
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Backend, Claim, Fit
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.cost import operations
from rabbet.lowering.groups import Group, form_groups, with_typical_sizes
from rabbet.lowering.plan import HOST
from rabbet.lowering.views import needs_no_backend

# A copy between memory spaces, roughly: the wait for the device, and the bus.
_COPY_SECONDS = 15e-6
_COPY_BYTES_PER_SECOND = 10e9
# The operations that the host does in the time that a device takes to tell it whether a loop goes on.
_WORK_OF_A_TURN = 1_000_000


@dataclass(frozen=True)
class Assignment:
    """Where a node runs."""

    backend: Backend
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why it does not run on each backend that is preferred to this one."""


Placement = dict[Node, Assignment]


def place(graph: Graph, backends: Sequence[Backend]) -> Placement:
    """Give each group to the first backend that does it well, or else to the first that can."""
    placement: Placement = {}
    homeless: Counter[str] = Counter()
    examples: dict[str, Node] = {}
    for whole in form_groups(graph):
        pending = [] if needs_no_backend(whole[0]) else [whole]
        while pending:
            group = pending.pop()
            backend, claims = _first_taker(group, backends)
            refused = {other.name: claim.reason for other, claim in claims.items() if other is not backend}
            if backend is None:
                reasons = "; ".join(f"{name}: {reason}" for name, reason in refused.items())
                homeless[reasons] += 1
                examples.setdefault(reasons, group[0])
                taken = 1
            else:
                taken = claims[backend].nodes
                placement.update(dict.fromkeys(group[:taken], Assignment(backend, refused)))
            pending += [(node,) for node in group[taken:]]
    if homeless:
        lines = [f"  {_describe(examples[reasons], count)}: {reasons}" for reasons, count in homeless.items()]
        raise UnsupportedError("\n".join(["none of the chosen backends takes these layers; add one that does", *lines]))
    _assign_reshapes(graph, placement, backends)
    _merge_islands(graph, placement, backends)
    _assign_prologues(graph, placement, backends)
    return placement


def _first_taker(group: Group, backends: Sequence[Backend]) -> tuple[Backend | None, dict[Backend, Claim]]:
    """The winner, and its answer after those of the backends before it.

    Doing a group well counts only in the memory space of the first backend that can do it at all: a slow kernel beside
    its neighbours beats a fast one across the bus.
    """
    claims: dict[Backend, Claim] = {}
    fallback: Backend | None = None
    for backend in backends:
        if fallback is not None and backend.space_name != fallback.space_name:
            continue
        if backend.space_name != HOST and _belongs_on_host(group[0], backends):
            claims[backend] = Claim(Fit.NO, "it has too little work to be worth waiting for the device at each turn")
            continue
        claims[backend] = claim = _claim(backend, group)
        if claim.fit is Fit.WELL:
            return backend, claims
        if claim.fit is Fit.CAN and fallback is None:
            fallback = backend
    considered = backends if fallback is None else backends[: backends.index(fallback) + 1]
    return fallback, {backend: claims[backend] for backend in considered}


def _belongs_on_host(node: Node, backends: Sequence[Backend]) -> bool:
    """Whether a node is a loop or a branch of a few small operations, and the host has a driver that runs those."""
    if not (node.subgraphs and any(x.space_name == HOST and x.leaves_control_flow for x in backends)):
        return False
    inner = list(node.nested())
    return not any(map(Contraction.of, inner)) and sum(dims.estimate(operations(x)) for x in inner) < _WORK_OF_A_TURN


def _claim(backend: Backend, group: Group) -> Claim:
    """A backend's answer, which is "can" at best if it would have to compile the group again for each size."""
    if backend.takes_open_sizes or not any(node.has_open_sizes for node in group):
        return backend.claim(group)
    claim = backend.claim(with_typical_sizes(group))
    return claim if claim.fit is not Fit.WELL else Claim(Fit.CAN, "it compiles again for each size", claim.nodes)


def _describe(node: Node, count: int) -> str:
    name, op = node.layers[0] if node.layers else (node.op.name, node.op.name)
    return f"layer {name!r} ({op})" + (f" and {count - 1} more" if count > 1 else "")


def _move(node: Node, target: Backend, reason: str, placement: Placement, backends: Sequence[Backend]) -> None:
    refused = placement[node].refused
    preferred = backends[: backends.index(target)]
    placement[node] = Assignment(target, {other.name: refused.get(other.name, reason) for other in preferred})


def _assign_reshapes(graph: Graph, placement: Placement, backends: Sequence[Backend]) -> None:
    """A reshape is free wherever its operand already is."""
    for node in graph.nodes:
        if node.op is p.reshape and node in placement and (source := node.inputs[0].node) in placement:
            target = placement[source].backend
            if target is not placement[node].backend and target.throughput and _can_take(target, node):
                _move(node, target, f"a reshape stays with its operand, on {target.name}", placement, backends)


def _assign_prologues(graph: Graph, placement: Placement, backends: Sequence[Backend]) -> None:
    """A node that only an anchor reads goes with it, where the anchor's kernel does that work for nothing."""
    outputs = set(graph.outputs)

    def is_private(node: Node) -> bool:
        return node in placement and len(graph.readers[node.output]) == 1 and node.output not in outputs

    for anchor in placement:
        backend = placement[anchor].backend
        for chain in () if anchor.has_open_sizes else backend.prologues(anchor):
            for node in takewhile(is_private, chain):
                _move(node, backend, f"{backend.name} does it as part of the layer that reads it", placement, backends)


def _merge_islands(graph: Graph, placement: Placement, backends: Sequence[Backend]) -> None:
    """Hand an island that lies between parts of one other backend to it, if its crossings cost more than it saves."""
    for island in list(_islands(graph, placement)):
        own, members = placement[island[0]].backend, set(island)
        entering: defaultdict[Backend, int] = defaultdict(int)
        leaving: defaultdict[Backend, int] = defaultdict(int)
        for node in island:
            for value in node.inputs:
                if value.node in placement and value.node not in members:
                    entering[placement[value.node].backend] += dims.estimate(value.type.nbytes)
            for value in node.outputs:
                for other in {
                    placement[x].backend for x in graph.readers.get(value, ()) if x in placement and x not in members
                }:
                    leaving[other] += dims.estimate(value.type.nbytes)
        for other in backends:
            if (
                other is own
                or other not in entering
                or other not in leaving
                or not (other.throughput and own.throughput)
            ):
                continue
            crossings = own.overhead + other.overhead
            if own.space_name != other.space_name:
                crossings += 2 * _COPY_SECONDS + (entering[other] + leaving[other]) / _COPY_BYTES_PER_SECOND
            work = sum(dims.estimate(operations(node) + node.outputs[0].size) for node in island)
            # An island that was preferred to its neighbour is taken to run at least twice as fast where it is.
            saving = work * max(1 / other.throughput - 1 / own.throughput, 1 / own.throughput)
            # What a loop or a branch costs is not known here, and was weighed when it was placed.
            stays = own.space_name != other.space_name and any(node.subgraphs for node in island)
            if saving < crossings and not stays and all(_can_take(other, node) for node in island):
                for node in island:
                    _move(node, other, f"it would save less than leaving {other.name} costs", placement, backends)
                break


def _can_take(backend: Backend, node: Node) -> bool:
    return _claim(backend, (node,)).fit is not Fit.NO and (backend.takes_open_sizes or not node.has_open_sizes)


def _islands(graph: Graph, placement: Placement) -> Iterator[list[Node]]:
    """The connected sets of nodes that share a backend."""
    seen: set[Node] = set()
    for start in graph.nodes:
        if start in seen or start not in placement:
            continue
        seen.add(start)
        island = [start]
        for node in island:
            readers = [reader for value in node.outputs for reader in graph.readers.get(value, ())]
            for other in (*(x.node for x in node.inputs), *readers):
                if other in placement and other not in seen and placement[other].backend is placement[start].backend:
                    seen.add(other)
                    island.append(other)
        yield island
