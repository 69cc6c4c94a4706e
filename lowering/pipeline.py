"""From a program to its regions."""

from collections.abc import Sequence
from dataclasses import replace

from rabbet.graph import Node, Program
from rabbet.lowering.backend import Backend
from rabbet.lowering.checks import add_checks, distinct_checks
from rabbet.lowering.options import Options
from rabbet.lowering.plan import HOST
from rabbet.lowering.precision import apply_precision
from rabbet.lowering.reductions import split_long_reductions
from rabbet.lowering.regions import Partition, partition
from rabbet.lowering.rewrites import optimize, simplify
from rabbet.lowering.storage import COMPRESSED, narrow_weights
from rabbet.lowering.transform import expand_layers
from rabbet.lowering.undo import add_undo


def lower(
    program: Program, backends: Sequence[Backend], options: Options, *, rewrite: bool = True
) -> tuple[Program, Partition]:
    """Rewrite a program and split it. Without `rewrite`, only what backends rely on is done.

    An output of the result may be a constant, an input, or another output again.
    """
    graph = optimize(program.graph) if rewrite else program.graph
    first = backends[0]
    graph = apply_precision(graph, options, halves_are_faster=first.space_name != HOST, gains=first.gains_by)

    def is_taken(node: Node) -> bool:
        # Unpacking weights for a device's own product beats crossing to another space that has the layer.
        near = (x for x in backends if node.op not in COMPRESSED or x.space_name == backends[0].space_name)
        return any(backend.takes_whole(node) for backend in near)

    graph = narrow_weights(graph, is_taken) if rewrite else graph
    graph = expand_layers(graph, is_taken, inside=True)
    program = add_checks(replace(program, graph=graph))
    program = distinct_checks(replace(program, graph=simplify(program.graph)))
    if rewrite and first.space_name != HOST:
        program = replace(program, graph=split_long_reductions(program.graph))
    program = add_undo(program) if backends[0].updates_in_place else program
    split = partition(program.graph, backends)
    return replace(program, graph=split.graph), split
