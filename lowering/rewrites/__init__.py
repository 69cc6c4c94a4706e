"""Rewrites."""

from rabbet.graph import Graph


def optimize(graph: Graph) -> Graph:
    return graph


def simplify(graph: Graph) -> Graph:
    return graph
