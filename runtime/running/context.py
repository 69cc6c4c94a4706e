"""Contexts: one caller's working memory, streams and state."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import Any, Self, TypeVar
from weakref import WeakSet

from numpy import broadcast_to, ndarray

from rabbet.backends import forks
from rabbet.backends.bounded import Bounded
from rabbet.frontend.specializing import Request
from rabbet.graph import Error, InputError, NDArray, TensorType
from rabbet.graph.program import Caution
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Plan
from rabbet.runtime.compiling.plan_cache import PlanCache
from rabbet.runtime.memory.arrays import type_of
from rabbet.runtime.memory.workspace import Workspace
from rabbet.runtime.running.call import Call, Handles
from rabbet.runtime.running.frame import GuardFailure
from rabbet.runtime.running.io_policy import SMALL, Mode, Operands
from rabbet.runtime.running.output_buffers import adopt_buffers
from rabbet.runtime.running.recordings import Recordings

MOST_CALLS = 256
_MOST_GUESSES = 8
"""After so many plans whose guards on computed sizes fail in one call, the next fixes all those sizes."""

Arrays = Mapping[str, Any]
T = TypeVar("T")

_NONE: Handles = {}
_inherited: list[object] = []
"""A parent process's streams and bindings. Freeing them would wait for threads and devices that only it has."""


class Context:
    """Runs a model with its own working memory and its own state. Calls from several threads take turns."""

    def __init__(self, plans: PlanCache) -> None:
        self.plans, self._network = plans, plans.network
        self.handles: dict[str, Handle] = _read_only(self._network.initial_state)
        """The state variables, in whichever space the last call left them."""
        self._closed = False
        self._bound: WeakSet[Bound] = WeakSet()
        self._start()
        forks.watch(self)

    def _start(self) -> None:
        self.workspace, self.lock = self.plans.compiler.workspace(), RLock()
        self._calls: Bounded[Call] = Bounded(MOST_CALLS)
        """By `_key`, so that a call like an earlier one is not checked again; and by that with the plan."""
        self._is_open = False
        """Whether the latest plan had open sizes, which tells how the next call is looked for."""

    def after_fork(self) -> None:
        _inherited.append((self.workspace, self._calls, [bound.call for bound in self._bound]))
        self._start()
        self.forget()

    def run(
        self, inputs: Arrays, *, out: Arrays | None = None, memory: str = "auto", signature: str | None = None
    ) -> dict[str, Any]:
        """As `Model.run`."""
        return self.execute(inputs, out, memory, signature)[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As calling the model."""
        return arrange(*self.execute(self._network.name_arguments(args, kwargs), None, "auto", None))

    def bind(
        self, inputs: Arrays, outputs: Arrays | None = None, *, memory: str = "auto", signature: str | None = None
    ) -> "Bound":
        """Check buffers once, for many runs. Each run reads what the inputs hold then, and fills the outputs."""
        bound = Bound(self, inputs, {} if outputs is None else outputs, memory, signature)
        self._bound.add(bound)
        return bound

    def reset(self, state: Arrays | None = None) -> None:
        """Put the state back to its initial values, or to those that `state` gave earlier."""
        values = dict(self._network.initial_state)
        for name, x in (state or {}).items():
            value = self.workspace.to_host(self.workspace.spaces.adopt(name, x))
            if name not in values or type_of(value) != type_of(values[name]):
                raise InputError(f"the model has no state variable {name!r} of type {type_of(value)}")
            values[name] = value
        with self.lock:
            self.handles = _read_only(values)

    @property
    def state(self) -> dict[str, NDArray]:
        """A copy of the state variables."""
        with self.lock:
            self._check_open()
            return {name: self.workspace.to_host(x) for name, x in self.handles.items()}

    def snapshot(self) -> dict[str, Handle]:
        """The state as it is now, which a run on a copy of this dict does not change."""
        return _read_only(
            {name: x.copy() if type(x) is ndarray and x.flags.writeable else x for name, x in self.handles.items()}
        )

    def close(self) -> None:
        """Free the working memory, after any call that is running."""
        with self.lock:
            self._closed, self.handles = True, {}
            self.forget()
            self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def execute(
        self, inputs: Arrays, out: Arrays | None, memory: str, signature: str | None
    ) -> tuple[Plan, dict[str, Any]]:
        """`run`, which also tells the plan. Every call comes through here, so each statement counts."""
        plans = self.plans if signature is None else self.plans.of(signature)
        inputs = self.adopt(inputs, plans)
        buffers = _NONE if out is None else adopt_buffers(self.workspace.spaces, out, memory)
        with self.lock:
            state = self.handles
            by_rank = self._is_open and not (plans.fixed and plans.fixed.has(inputs))
            if (call := self._calls.get(_key(memory, signature, inputs, state, buffers, by_rank))) is None:
                call, outputs = self._first_run(Operands(inputs, state, buffers), memory, signature)
            else:
                filled = buffers
                if call.recordings is not None:
                    call, filled = call.recorded(inputs, buffers)
                try:
                    outputs = call.run(inputs, state, filled)
                except GuardFailure as failure:
                    call, outputs = self._first_run(Operands(inputs, state, buffers), memory, signature, failure)
        if out:
            outputs.update(out)
        return call.plan, outputs

    def adopt(self, inputs: Arrays, plans: PlanCache | None = None) -> Handles:
        """A call's inputs as handles, with defaults for those that are left out."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict of arrays by input name, not {type(inputs).__name__}; or call model(x)")
        network = self._network if plans is None else plans.network
        if network.defaults:
            inputs = {**network.defaults, **inputs}
        for x in inputs.values():
            if type(x) is not ndarray:
                adopt, dtypes = self.workspace.spaces.adopt, (plans or self.plans).dtypes
                return {name: adopt(name, x, dtypes.get(name)) for name, x in inputs.items()}
        return inputs

    def types(self, inputs: Handles, plans: PlanCache | None = None) -> dict[str, TensorType]:
        """The types of adopted inputs, checked, and in the network's order."""
        self._check_open()
        return (plans or self.plans).checked({name: type_of(x) for name, x in inputs.items()})

    def request(self, operands: Operands, plans: PlanCache | None = None) -> Request:
        """What is known of a call before it runs."""
        handles = {**operands.state, **operands.inputs}
        return Request(self.types(operands.inputs, plans), values=lambda name: self.workspace.to_host(handles[name]))

    def search(
        self, request: Request, attempt: Callable[[Request, list[Plan]], T], failure: GuardFailure | None = None
    ) -> T:
        """What the first `attempt` gives whose plan's guards hold. Each is told what those before it found."""
        tried: list[Plan] = []
        while len(tried) < 2 * _MOST_GUESSES:
            if failure is not None:
                tried.append(failure.plan)
                caution = Caution.EXACT if len(tried) >= _MOST_GUESSES else failure.caution
                request = replace(
                    request, known=failure.computed if caution is request.caution else {}, caution=caution
                )
            try:
                return attempt(request, tried)
            except GuardFailure as error:
                failure = error.with_traceback(None)
        raise Error("no plan fits this call: the sizes that the model computes differ from one plan to the next")

    def forget(self) -> None:
        """Drop all that is bound, because the plans have changed."""
        with self.lock:
            self._calls.clear()
            for bound in self._bound:
                bound.call = None

    def _first_run(
        self, operands: Operands, memory: str, signature: str | None, failure: GuardFailure | None = None
    ) -> tuple[Call, dict[str, Handle]]:
        """Check the arrays, find or compile their plan, and keep its call for the next like them."""
        plans, mode = self.plans.of(signature), Mode.named(memory)

        def attempt(request: Request, tried: list[Plan]) -> tuple[Call, dict[str, Handle]]:
            plan = plans.find(request, tried)
            self._is_open = plan.domain.is_open
            kinds = _key(memory, signature, *operands, self._is_open)
            # The call for large inputs serves small ones too. Binding another takes as long as thousands would save.
            known = self._calls.get((plan, kinds)) or self._calls.get((plan, (True, *kinds[1:])))
            call = known or _new_call(plan, self.workspace, operands, mode)
            self._calls.add((plan, kinds), call)
            # Were a more cautious plan tried first, the bits of a result would depend on the calls before it.
            if plan.caution is Caution.NONE:
                self._calls.add(kinds, call)
            return call, call.run(*operands)

        return self.search(self.request(operands, plans), attempt, failure)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this model or context was closed")


def _read_only(handles: Handles) -> dict[str, Handle]:
    return {name: broadcast_to(x, x.shape) if type(x) is ndarray else x for name, x in handles.items()}


def _key(
    memory: str, signature: str | None, inputs: Handles, state: Handles, buffers: Handles, by_rank: bool
) -> tuple[Hashable, ...]:
    """All that a call's checks look at. A plan with open sizes checks the shapes itself, so its key only begins with
    whether any input is large.
    """
    key: list[Any] = [False, memory, signature]
    for name, x in inputs.items():
        key += name, type(x), x.dtype, x.ndim if by_rank else x.shape
        if by_rank and x.nbytes > SMALL:
            key[0] = True
    if buffers:
        key.append(tuple([(name, type(x), x.dtype, x.ndim if by_rank else x.shape) for name, x in buffers.items()]))
    if state:
        key += map(type, state.values())
    return tuple(key)


def _new_call(plan: Plan, workspace: Workspace, operands: Operands, mode: Mode) -> Call:
    call = Call(plan, workspace, operands, mode)
    spaces = {workspace.spaces.of(x) for x in (*operands.inputs.values(), *operands.buffers.values())}
    may_record = len(spaces) == 1 and mode is not Mode.COPY and not plan.domain.is_open
    if may_record and (space := spaces.pop()).records and space.name in plan.arenas:
        pinning = Mode.BOUND if mode is Mode.AUTO else mode
        call.recordings = Recordings(space, partial(_pinned_call, plan, workspace, dict(operands.state), pinning))
    return call


def _pinned_call(
    plan: Plan, workspace: Workspace, state: dict[str, Handle], mode: Mode, inputs: Handles, buffers: Handles
) -> Call:
    return Call(plan, workspace, Operands(inputs, state, buffers), mode, pin=True)


class Bound:
    """Buffers that were checked once, for many runs in one context. It keeps them alive."""

    def __init__(self, context: Context, inputs: Arrays, out: Arrays, memory: str, signature: str | None) -> None:
        self._context, self._memory, self._signature = context, memory, signature
        self._inputs = dict(context.adopt(inputs, context.plans.of(signature)))
        self._buffers, self._out = adopt_buffers(context.workspace.spaces, out, memory), dict(out)
        with context.lock:
            self.call: Call | None = self._pin()
            """None once the context has dropped it."""

    def run(self) -> dict[str, Any]:
        """Run once. Outputs that were not bound are new arrays."""
        context = self._context
        with context.lock:
            state, call = context.handles, self.call
            if call is None or (state and self._state_kinds != [*map(type, state.values())]):
                self.call = call = self._pin()
            if call.repeats and call.frame.is_ready:
                call.frame.run()
                return self._in_order.copy()
            try:
                return call.run(self._inputs, state, self._buffers) | self._out
            except GuardFailure:
                return context.run(self._inputs, out=self._out, memory=self._memory, signature=self._signature)

    __call__ = run

    def _pin(self) -> Call:
        context, mode = self._context, Mode.BOUND if self._memory == "auto" else Mode.named(self._memory)
        plans, operands = context.plans.of(self._signature), Operands(self._inputs, context.handles, self._buffers)
        call = Call(plans.find(context.request(operands, plans)), context.workspace, operands, mode, pin=True)
        with call.entered():
            call.frame.begin(self._inputs)
            call.frame.bind_steps()
        self._in_order = {port.name: self._out.get(port.name) for port in call.plan.exits}
        self._state_kinds = [*map(type, context.handles.values())]
        return call


def arrange(plan: Plan, outputs: dict[str, Any]) -> Any:
    """Outputs as a positional call returns them."""
    if plan.structure is not None:
        return _fill(plan.structure, outputs)
    values = tuple(outputs.values())
    return values[0] if len(values) == 1 else values


def _fill(structure: Any, outputs: Arrays) -> Any:
    if isinstance(structure, dict):
        return {key: _fill(part, outputs) for key, part in structure.items()}
    if isinstance(structure, tuple | list):
        return type(structure)(_fill(part, outputs) for part in structure)
    return outputs[structure]
