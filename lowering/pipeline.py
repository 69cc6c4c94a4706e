"""From a program to its regions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rabbet.graph import Graph, Program, Value
from rabbet.lowering.backend import Backend
from rabbet.lowering.checks import add_checks, distinct_checks
from rabbet.lowering.options import Options
from rabbet.lowering.placement import Placement, place
from rabbet.lowering.plan import HOST
from rabbet.lowering.precision import apply_precision
from rabbet.lowering.regions import Region, expand_in_place, form_regions
from rabbet.lowering.rewrites import optimize, simplify
from rabbet.lowering.transform import expand_layers


@dataclass(frozen=True)
class Lowered:
    """A rewritten program, split over backends. An output may be a constant, an input, or another output again."""

    program: Program
    placement: Placement
    regions: Sequence[Region]


def lower(program: Program, backends: Sequence[Backend], options: Options, *, rewrite: bool = True) -> Lowered:
    """Rewrite a program and split it. Without `rewrite`, only what backends rely on is done."""
    graph = optimize(program.graph) if rewrite else program.graph
    graph = apply_precision(graph, options, halves_are_faster=backends[0].space_name != HOST)
    graph = expand_layers(graph, keep=lambda node: any(backend.takes_whole(node) for backend in backends))
    program = add_checks(replace(program, graph=graph))
    program = distinct_checks(replace(program, graph=simplify(program.graph)))
    graph, placement = expand_in_place(program.graph, place(program.graph, backends))
    return Lowered(replace(program, graph=graph), placement, form_regions(graph, placement))


def join(parts: Sequence[Lowered]) -> Lowered:
    """Stages and the program that follows them as one, which has the regions of them all."""
    reads = parts[-1].program.reads
    handed: list[Value] = []
    checks: list[tuple[str, Value]] = []
    placement: Placement = {}
    regions: list[Region] = []
    for part in parts:
        program = part.program
        graph, assignments = expand_in_place(
            program.graph, part.placement, (*reads, *(handed[i] for i in program.handed))
        )
        results = graph.outputs[: len(graph.outputs) - len(program.checks)]
        handed += results[1:]
        checks += zip(program.checks, graph.outputs[len(results) :], strict=True)
        placement |= {node: assignments[node] for node in graph.nodes}
        regions += form_regions(graph, assignments)
    graph = Graph(reads, (*results, *(flag for _, flag in checks)))
    return Lowered(replace(program, graph=graph, checks=tuple(x for x, _ in checks), handed=()), placement, regions)
