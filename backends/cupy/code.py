"""The code of a kernel: a tactic's algorithms, with a place for each operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.backends.base import Weight
from rabbet.backends.commands.lists import Address
from rabbet.backends.commands.stack import DeviceCode
from rabbet.backends.cupy.algorithms.elementwise import ElementwiseAlgorithm
from rabbet.backends.cupy.specs import Algorithm, Tactic
from rabbet.graph import Graph, Value
from rabbet.graph.dims import Symbol
from rabbet.lowering.registers import Opcode

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class TacticCode(DeviceCode):
    """Algorithms, each with the positions of its operands among the inputs, outputs, weights and temporaries."""

    steps: Sequence[tuple[Algorithm, Sequence[int]]]
    weights: Sequence[Weight]
    temporaries: Sequence[int]
    """The temporaries' offsets in the scratch memory, and last, that of the libraries' workspace."""
    symbols: Sequence[Symbol] = ()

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
        weights = [store(x) for x in places if x.is_constant]
        return cls(list(zip(algorithms, positions, strict=True)), weights, offsets, tuple(graph.symbols))

    @property
    def scratch(self) -> int:
        return self.temporaries[-1] + max(algorithm.workspace for algorithm, _ in self.steps)

    def source(self) -> str | None:
        return "\n\n".join(x.code.source() for x, _ in self.steps if isinstance(x, ElementwiseAlgorithm)) or None

    def enqueue(self, commands: Any, operands: Sequence[Address], scratch: Address | None) -> None:
        base, start = scratch or (commands.number(0),) * 2
        parts = [(base, commands.compute(Opcode.ADD, start, commands.number(x))) for x in self.temporaries]
        addresses = [*operands, *(commands.address([x.handle]) for x in self.weights), *parts]
        for algorithm, places in self.steps:
            algorithm.enqueue(commands, [addresses[i] for i in places], addresses[-1])
