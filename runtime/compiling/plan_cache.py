"""A model's plans. Most networks need one; another is made for a call that the guards of all the others rule out."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from random import randrange
from threading import Lock, RLock
from typing import TypeAlias

from rabbet.backends import forks
from rabbet.frontend.network import Network
from rabbet.frontend.specializing import Request, specialize
from rabbet.graph import InputError, Program, TensorType
from rabbet.lowering.plan import Domain, Plan
from rabbet.runtime.compiling.compiler import Compiled, Compiler
from rabbet.runtime.compiling.fixed_shapes import FixedShapes
from rabbet.runtime.compiling.per_shape import PerShape
from rabbet.runtime.compiling.pickling import save_plan, stored_plan

MOST_PLANS = 256
_MOST_STORED_OF_A_FAMILY = 32
_MOST_UNPACKED_BYTES = 16 << 20

Types: TypeAlias = Mapping[str, TensorType]


class PlanCache:
    """Plans are found by *family*: the inputs' types or, where sizes are open, their dtypes and ranks.

    The most recently used are in memory, and the rest in the cache on disk. There, a network with a key has them by
    family, so that it need not be traced; any other has them by graph.
    """

    def __init__(self, network: Network, compiler: Compiler, *, is_main: bool = True) -> None:
        self.network, self.compiler, self._is_main = network, compiler, is_main
        self.dtypes = {spec.name: spec.dtype for spec in (*network.inputs, *network.overridable)}
        self._plans: OrderedDict[Plan, Hashable] = OrderedDict()
        """Each with its family."""
        self._signatures: dict[str, PlanCache] = {}
        self.fixed = FixedShapes(compiler.fixed_plans)
        if any(len(allowed) > 1 for allowed in network.ranges.values()):
            self.fixed.expect_many()
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock, self.compiling = Lock(), RLock()

    def __iter__(self) -> Iterator[Plan]:
        """Those in memory, of every signature."""
        with self._lock:
            return iter([*self._plans, *(plan for plans in self._signatures.values() for plan in plans)])

    def of(self, signature: str | None) -> "PlanCache":
        """The plans of one of the network's entry points."""
        if signature is None:
            return self
        with self._lock:
            if signature not in self._signatures:
                if signature not in (signatures := self.network.signatures):
                    listing = ", ".join(map(repr, signatures)) or "none"
                    raise InputError(f"the model has no signature {signature!r}; it has {listing}")
                self._signatures[signature] = plans = PlanCache(signatures[signature], self.compiler, is_main=False)
                plans.compiling = self.compiling
            return self._signatures[signature]

    def checked(self, types: Types) -> dict[str, TensorType]:
        """Input types that fit the network, in its order."""
        self.network.check_inputs(types)
        return {spec.name: types[spec.name] for spec in self.network.inputs if spec.name in types} | dict(types)

    def find(self, request: Request, tried: Collection[Plan] = ()) -> Plan:
        """A plan that may be right for a call, other than those that have turned out not to be."""
        request = self._opened(request)
        if (plan := self._recall(request, tried)) is None:
            with self.compiling:
                plan = self._recall(request, tried) or self._load(request, tried) or self._make(request)
        return plan

    def recompile(self, request: Request) -> Compiled:
        """A call's plan, made afresh so that it comes with its graphs."""
        with self.compiling:
            return self.compiler.compile(self._program(self._opened(request)))

    def specialize(self, types: Types) -> None:
        """Give inputs of these shapes a plan of their own, where that is faster."""
        if self.compiler.fixed_plans:
            self.fixed.keep(types)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._signatures.clear()

    def _opened(self, request: Request) -> Request:
        """With whether its sizes stay open. One that asks for that has it, if the backends allow."""
        keeps_open = self.compiler.keeps_sizes_open and (request.keeps_open or not self.fixed.admits(request.types))
        return replace(request, keeps_open=keeps_open)

    def _program(self, request: Request) -> Program:
        settings = self.compiler.settings
        keep = settings.keep if self._is_main else ()
        program = specialize(self.network, replace(request, keep=keep))
        if self._is_main and (unknown := set(settings.float32_layers) - {x.name for x in program.graph.layers}):
            raise InputError(f"float32_layers names {min(unknown)!r}, and the network runs no such layer")
        return program

    def _make(self, request: Request) -> Plan:
        program, plan = self._program(request), None
        if self.network.key is None:
            names = [(node.layers, [x.name for x in node.outputs]) for node in program.graph.nodes]
            ports = (program.reads, program.gives, program.structure, program.extents, program.guards, program.caution)
            key = self.compiler.key(program.graph.key, sorted(map(repr, program.graph.symbols)), ports, names)
            plan = None if (stored := stored_plan(self.compiler, key)) is None else stored.load()
        if plan is None:
            plan = self.compiler.compile(program).plan
            if _is_worth_storing(plan):
                save_plan(self.compiler, key if self.network.key is None else self._free_key(request, plan), plan)
        return self._remember(plan, request)

    def _keys(self, family: Hashable) -> Iterator[str]:
        return (
            self.compiler.key(self.network.key, self._is_main, family, number)
            for number in range(_MOST_STORED_OF_A_FAMILY)
        )

    def _free_key(self, request: Request, plan: Plan) -> str:
        """The first of the family's that is not taken by another plan, or else any."""
        keys = list(self._keys(_family(request, plan.domain.is_open)))
        free = (x for x in keys if (stored := stored_plan(self.compiler, x)) is None or stored.domain == plan.domain)
        return next(free, keys[randrange(len(keys))])

    def _load(self, request: Request, tried: Collection[Plan]) -> Plan | None:
        for is_open in () if self.network.key is None else (True, False):
            for key in self._keys(_family(request, is_open)):
                if (stored := stored_plan(self.compiler, key)) is None:
                    break
                is_new = all(stored.domain != x.domain for x in tried)
                if is_new and _admits(stored.domain, request) and (plan := stored.load()) is not None:
                    return self._remember(plan, request)
        return None

    def _recall(self, request: Request, tried: Collection[Plan]) -> Plan | None:
        families = _family(request, True), _family(request, False)
        with self._lock:
            for plan, family in reversed(self._plans.items()):
                if family in families and plan not in tried and _admits(plan.domain, request):
                    self._plans.move_to_end(plan)
                    return plan
        return None

    def _remember(self, plan: Plan, request: Request) -> Plan:
        with self._lock:
            self._plans[plan] = _family(request, plan.domain.is_open)
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        return plan


def _family(request: Request, is_open: bool) -> Hashable:
    kinds = [(name, x.dtype.name, x.ndim if is_open else x.shape) for name, x in request.types.items()]
    return request.caution.value, request.keeps_open, *kinds


def _admits(domain: Domain, request: Request) -> bool:
    return domain.admits({name: x.shape for name, x in request.types.items()}, request.known)


def _is_worth_storing(plan: Plan) -> bool:
    """What made a backend fail may be gone next time, and a region that waits for its sizes holds its weights."""
    waiting = [x for code in plan.code if isinstance(code, PerShape) for x in code.graph.constants]
    return not plan.warnings and sum(x.type.nbytes for x in waiting) <= _MOST_UNPACKED_BYTES
