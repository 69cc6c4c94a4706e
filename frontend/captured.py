"""Recognising the weights that a traced function closes over, to fold and pack them once for all shapes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rabbet.graph import Graph, NDArray, Node, TensorType, Value, weight

_LEAST_ELEMENTS = 4096

_Glimpse: TypeAlias = tuple[TensorType, bytes]


class CapturedWeights:
    """The large constants of a function's latest trace. The next trace gets the same values for equal data."""

    def __init__(self) -> None:
        self._latest: dict[_Glimpse, list[Value]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedWeights, ()

    def substitute(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """The same outputs, computed from weights in place of the large constants."""
        graph = Graph((), tuple(outputs))
        current: defaultdict[_Glimpse, list[Value]] = defaultdict(list)
        weights: dict[Value, Value] = {}
        for x in graph.constants:
            if not x.is_weight and x.size >= _LEAST_ELEMENTS and x.dtype.kind != "c":
                glimpse = x.type, x.data.flat[:: x.size // 64].tobytes()
                known = next((w for w in self._latest.get(glimpse, ()) if _same_bits(w.data, x.data)), None)
                # Rewrites take weights to be finite, which a mask need not be.
                if known is not None or np.isfinite(x.data).all():
                    weights[x] = known or weight(x.data)
                    current[glimpse].append(weights[x])
        self._latest = dict(current)
        if not weights:
            return outputs
        inputs = tuple(graph.unbound)
        return Graph(inputs, graph.outputs).interpret(inputs, Node.rebuild, lambda x: weights.get(x, x))


def _same_bits(x: NDArray, y: NDArray) -> bool:
    bits = f"u{x.itemsize}"
    return x.__array_interface__ == y.__array_interface__ or np.array_equal(x.view(bits), y.view(bits))
