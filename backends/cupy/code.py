"""The code of a kernel: a tactic's algorithms, with a place for each operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet.backends.base import Weight
from rabbet.backends.cupy.algorithms.elementwise import ElementwiseAlgorithm
from rabbet.backends.cupy.specs import Algorithm, Tactic
from rabbet.graph import Graph, Value
from rabbet.lowering.backend import Fills, Handle

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class TacticCode(Fills):
    """Algorithms, each with the positions of its operands among the inputs, outputs, weights and temporaries."""

    steps: Sequence[tuple[Algorithm, Sequence[int]]]
    weights: Sequence[Weight]
    temporaries: Sequence[int]
    """The temporaries' offsets in the scratch memory, and last, that of the libraries' workspace."""

    @classmethod
    def of(
        cls, tactic: Tactic, algorithms: Sequence[Algorithm], graph: Graph, store: Callable[[Value], Weight]
    ) -> "TacticCode":
        operands = dict.fromkeys(x for _, values in tactic.steps for x in values)
        places = [*graph.inputs, *graph.outputs, *(x for x in operands if x.is_constant)]
        temporaries = [x for x in operands if x not in places]
        offsets = [0]
        for x in temporaries:
            offsets.append(offsets[-1] + x.type.nbytes + -x.type.nbytes % _SCRATCH_ALIGNMENT)
        positions = [[[*places, *temporaries].index(x) for x in values] for _, values in tactic.steps]
        return cls(list(zip(algorithms, positions, strict=True)), [store(x) for x in places if x.is_constant], offsets)

    @property
    def scratch(self) -> int:
        return self.temporaries[-1] + max(algorithm.workspace for algorithm, _ in self.steps)

    def source(self) -> str | None:
        return "\n\n".join(x.function.text for x, _ in self.steps if isinstance(x, ElementwiseAlgorithm)) or None

    def bind(
        self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: "CudaStream"
    ) -> Callable[[], object]:
        handles = [*inputs, *outputs, *(weight.handle for weight in self.weights)]
        addresses = [x.data.ptr for x in handles] + [scratch.data.ptr + offset for offset in self.temporaries]
        launches = [x.bind([addresses[i] for i in places], addresses[-1], stream) for x, places in self.steps]

        def launch(_alive: object = (self, handles, scratch)) -> None:
            for step in launches:
                step()

        return launch
