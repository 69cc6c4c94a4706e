"""Reduced precision."""

from rabbet.graph import Graph
from rabbet.lowering.options import Options


def apply_precision(graph: Graph, options: Options) -> Graph:
    return graph
