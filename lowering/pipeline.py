"""From a program to its regions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rabbet.graph import Program
from rabbet.lowering.backend import Backend
from rabbet.lowering.indices import guard_indices
from rabbet.lowering.options import Options
from rabbet.lowering.placement import Placement, place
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
    graph = apply_precision(optimize(program.graph) if rewrite else program.graph, options)
    graph = expand_layers(graph, keep=lambda node: any(backend.takes_whole(node) for backend in backends))
    program = guard_indices(replace(program, graph=graph))
    graph = simplify(program.graph)
    graph, placement = expand_in_place(graph, place(graph, backends))
    return Lowered(replace(program, graph=graph), placement, form_regions(graph, placement))
