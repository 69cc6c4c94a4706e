"""From a recipe to a kernel: a plan for each call, and a place for each operand."""

import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rabbet.backends.base import Weight
from rabbet.backends.cuda import CudaStack
from rabbet.backends.cuda.modules import Module, compile_module
from rabbet.backends.cupy import cublaslt, cudnn, loops
from rabbet.backends.cupy.calls import Call, Fusion, Gemm, Loop, Plan, Recipe
from rabbet.backends.cupy.native import LibraryError
from rabbet.graph import Graph, Value, fingerprint
from rabbet.lowering.backend import Fills, Handle

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class LoopPlan:
    loop: Loop
    module: Module
    workspace: int = 0

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], None]:
        blocks = -(-self.loop.threads // loops.BLOCK)
        return self.module.bind("loop", [blocks], [loops.BLOCK], addresses, stream, early=True)


@dataclass
class Builder:
    """Builds each plan once, for any number of threads."""

    backend: CudaStack
    _plans: dict[tuple[Call, int], Plan | None] = field(default_factory=dict)
    _candidates: dict[Call, Sequence[Callable[[], Plan]]] = field(default_factory=dict)
    _locks: dict[Call, threading.RLock] = field(default_factory=dict)
    _local: threading.local = field(default_factory=threading.local)

    def count(self, call: Call) -> int:
        return len(self._builders(call))

    def plan(self, call: Call, rank: int) -> Plan | None:
        """The plan that the library ranks so; None if it has no such plan, or cannot build it after all."""
        with self._locks.setdefault(call, threading.RLock()):
            if (call, rank) not in self._plans:
                self._plans[call, rank] = self._build(call, rank)
            return self._plans[call, rank]

    def first(self, call: Call) -> Plan | None:
        best = self.plan(call, 0)
        return best or next(filter(None, (self.plan(call, rank) for rank in range(1, self.count(call)))), None)

    def _build(self, call: Call, rank: int) -> Plan | None:
        cache = self.backend.resources.cache
        if isinstance(call, Loop):
            return LoopPlan(call, compile_module(call.source, self.backend.device.capability, cache))
        key = fingerprint(call, rank, self.backend.fingerprint)
        if isinstance(call, Fusion) and (stored := cache.get(key)) is not None:
            plan: Plan = pickle.loads(stored)
            return plan
        if rank >= self.count(call):
            return None
        try:
            with self.backend.space.current():
                plan = self._builders(call)[rank]()
        except LibraryError:
            return None
        if isinstance(call, Fusion):
            cache.put(key, pickle.dumps(plan))
        return plan

    def _builders(self, call: Call) -> Sequence[Callable[[], Plan]]:
        if isinstance(call, Loop):
            return ()
        with self._locks.setdefault(call, threading.RLock()):
            if call not in self._candidates:
                # A library's handle belongs to a stream, and serves one thread at a time.
                if not hasattr(self._local, "stream"):
                    self._local.stream = self.backend.space.stream()
                find: Any = cublaslt.candidates if isinstance(call, Gemm) else cudnn.candidates
                try:
                    with self.backend.space.current():
                        self._candidates[call] = find(call, self._local.stream)
                except LibraryError:
                    self._candidates[call] = ()
            return self._candidates[call]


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
