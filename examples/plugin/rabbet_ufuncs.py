"""An example backend: a few elementwise operators, as NumPy ufuncs that write straight into the plan's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet.backends.base import Stack, Status, Weight
from rabbet.graph import Graph, NDArray, Node, dtypes
from rabbet.lowering.backend import Fills, Kernel
from rabbet.lowering.groups import subgraph

UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "exp": np.exp, "tanh": np.tanh}


@dataclass(frozen=True)
class UfuncCode(Fills):
    ufunc: np.ufunc
    operands: Sequence[int | Weight]
    """Each is the position of one of the kernel's inputs, or a constant."""

    def bind(
        self, inputs: Sequence[NDArray], outputs: Sequence[NDArray], scratch: NDArray, stream: Any
    ) -> Callable[[], object]:
        arrays = [x.handle if isinstance(x, Weight) else inputs[x] for x in self.operands]

        def launch() -> None:
            with np.errstate(all="ignore"):
                self.ufunc(*arrays, out=outputs[0])

        return launch


class Ufuncs(Stack):
    name = "ufuncs"
    contract = 1
    survives_fork = True

    @classmethod
    def status(cls) -> Status:
        return Status(True, f"rabbet-ufuncs 1.0, NumPy {np.__version__}")

    def refusal(self, node: Node) -> str | None:
        if node.op.name not in UFUNCS:
            return f"it has no {node.op.name}"
        return None if node.output.dtype == dtypes.float32 else "it has only float32"

    def compile(self, region: Graph) -> list[Kernel]:
        return [self._kernel(node, subgraph([node], region)) for node in region.nodes]

    def _kernel(self, node: Node, graph: Graph) -> Kernel:
        operands = [self.plain_weight(x) if x.is_constant else graph.inputs.index(x) for x in node.inputs]
        return Kernel(node.op.name, graph, UfuncCode(UFUNCS[node.op.name], operands))
