"""Recognising the weights that a traced function closes over, to fold and pack them once for all shapes."""

from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from rabbet.graph import Graph, NDArray, Node, TensorType, Value, weight

_LEAST_ELEMENTS = 4096

_Weights: TypeAlias = defaultdict[tuple[TensorType, bytes], list[Value]]
"""By their type and a few of their elements."""


class CapturedWeights:
    """The large constants of a function's latest trace. The next trace gets the same values for equal data."""

    def __init__(self) -> None:
        self._latest: _Weights = defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedWeights, ()

    def substituted(self, graph: Graph) -> Graph:
        """A new trace's graph, with weights in place of its large constants."""
        earlier, self._latest = self._latest, defaultdict(list)
        return _substitute(earlier, self._latest, graph)


def _substitute(earlier: _Weights, current: _Weights, graph: Graph) -> Graph:
    weights: dict[Value, Value] = {}
    for x in graph.constants:
        if not x.is_weight and not x.is_opaque and x.size >= _LEAST_ELEMENTS and x.dtype.kind != "c":
            glimpse = x.type, x.data.flat[:: x.size // 64].tobytes()
            known = next((w for w in earlier[glimpse] if _same_bits(w.data, x.data)), None)
            # Rewrites take weights to be finite, which a mask need not be.
            if known is not None or np.isfinite(x.data).all():
                weights[x] = known or weight(x.data)
                current[glimpse].append(weights[x])
    if not weights:
        return graph
    return Graph(graph.inputs, tuple(graph.interpret(graph.inputs, Node.rebuild, lambda x: weights.get(x, x))))


def _same_bits(x: NDArray, y: NDArray) -> bool:
    bits = f"u{x.itemsize}"
    return x.__array_interface__ == y.__array_interface__ or np.array_equal(x.view(bits), y.view(bits))
