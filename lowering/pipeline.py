"""From a program to its regions."""

from collections.abc import Sequence
from dataclasses import replace

from rabbet.graph import Program
from rabbet.lowering.backend import Backend
from rabbet.lowering.checks import add_checks, distinct_checks
from rabbet.lowering.options import Options
from rabbet.lowering.plan import HOST
from rabbet.lowering.precision import apply_precision
from rabbet.lowering.regions import Partition, partition
from rabbet.lowering.rewrites import optimize, simplify
from rabbet.lowering.transform import expand_layers
from rabbet.lowering.undo import add_undo


def lower(
    program: Program, backends: Sequence[Backend], options: Options, *, rewrite: bool = True
) -> tuple[Program, Partition]:
    """Rewrite a program and split it. Without `rewrite`, only what backends rely on is done.

    An output of the result may be a constant, an input, or another output again.
    """
    graph = optimize(program.graph) if rewrite else program.graph
    graph = apply_precision(graph, options, halves_are_faster=backends[0].space_name != HOST)
    graph = expand_layers(graph, lambda node: any(backend.takes_whole(node) for backend in backends), inside=True)
    program = add_checks(replace(program, graph=graph))
    program = distinct_checks(replace(program, graph=simplify(program.graph)))
    program = add_undo(program) if backends[0].updates_in_place else program
    split = partition(program.graph, backends)
    return replace(program, graph=split.graph), split
