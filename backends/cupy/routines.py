"""The code of a kernel: a recipe's plans, with a place for each operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet.backends.base import Weight
from rabbet.backends.cuda.cubins import Cubin
from rabbet.backends.cupy import loops
from rabbet.backends.cupy.calls import Loop, Plan, Recipe
from rabbet.graph import Graph, Value
from rabbet.lowering.backend import Fills, Handle

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class LoopPlan:
    loop: Loop
    module: Cubin
    workspace: int = 0

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], None]:
        blocks = -(-self.loop.threads // loops.BLOCK)
        return self.module.bind("loop", blocks, loops.BLOCK, addresses, stream, early=True)


@dataclass(frozen=True)
class Routine(Fills):
    """Plans, each with the positions of its operands among the inputs, outputs, weights and temporaries."""

    steps: Sequence[tuple[Plan, Sequence[int]]]
    weights: Sequence[Weight]
    temporaries: Sequence[int]
    """Their offsets in the scratch memory, and last, that of the libraries' workspace."""

    @classmethod
    def of(cls, recipe: Recipe, plans: Sequence[Plan], graph: Graph, store: Callable[[Value], Weight]) -> "Routine":
        operands = dict.fromkeys(x for _, values in recipe.steps for x in values)
        places = [*graph.inputs, *graph.outputs, *(x for x in operands if x.is_constant)]
        temporaries = [x for x in operands if x not in places]
        offsets = [0]
        for x in temporaries:
            offsets.append(offsets[-1] + x.type.nbytes + -x.type.nbytes % _SCRATCH_ALIGNMENT)
        positions = [[[*places, *temporaries].index(x) for x in values] for _, values in recipe.steps]
        return cls(list(zip(plans, positions, strict=True)), [store(x) for x in places if x.is_constant], offsets)

    @property
    def scratch(self) -> int:
        return self.temporaries[-1] + max(plan.workspace for plan, _ in self.steps)

    def source(self) -> str | None:
        return "\n\n".join(plan.loop.source for plan, _ in self.steps if isinstance(plan, LoopPlan)) or None

    def bind(
        self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: "CudaStream"
    ) -> Callable[[], object]:
        handles = [*inputs, *outputs, *(weight.handle for weight in self.weights)]
        addresses = [x.data.ptr for x in handles] + [scratch.data.ptr + offset for offset in self.temporaries]
        launches = [plan.bind([addresses[i] for i in places], addresses[-1], stream) for plan, places in self.steps]

        def launch(_alive: object = (self, handles, scratch)) -> None:
            for step in launches:
                step()

        return launch
