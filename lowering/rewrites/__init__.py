"""Rewrites: small rules that make a graph cheaper, and change its results by rounding at most."""

from rabbet.graph import Graph
from rabbet.lowering.rewrites import arithmetic, movement
from rabbet.lowering.rewrites.driver import Log, Phase, Rule, Step, run

__all__ = ["Log", "Step", "optimize", "simplify"]

_TIDY = (*movement.RULES, *arithmetic.RULES)
_QUANTIZED: tuple[Rule, ...] = ()

_SIMPLIFY = [Phase(*_TIDY)]
_OPTIMIZE = [Phase(*_TIDY), Phase(*_TIDY, *_QUANTIZED)]


def simplify(graph: Graph, log: Log | None = None) -> Graph:
    """Remove what is empty, idle or repeated. Backends rely on this."""
    return run(graph, _SIMPLIFY, log)


def optimize(graph: Graph, log: Log | None = None) -> Graph:
    """Simplify, recognise layers that were spelt out, cancel transposes, and fold constants into weights."""
    return run(graph, _OPTIMIZE, log)
