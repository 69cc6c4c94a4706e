"""Contexts: one caller's working memory, streams and state."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from threading import RLock
from typing import Any, NamedTuple, Self, cast
from weakref import proxy

from numpy import ndarray

from rabbet.backends import forks
from rabbet.backends.bounded import Bounded
from rabbet.backends.host import HOST
from rabbet.graph import Error, InputError, NDArray, TensorType
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Plan
from rabbet.runtime.arrays import type_of
from rabbet.runtime.compiling.plan_cache import PlanCache, Stage
from rabbet.runtime.recordings import Recordings
from rabbet.runtime.running.call import Call, Handles, Runner
from rabbet.runtime.running.io_policy import Mode
from rabbet.runtime.running.output_buffers import adopt_buffers, in_order

MOST_CALLS = 64

Arrays = Mapping[str, Any]

_inherited: list[object] = []
"""A parent process's streams and bindings. Freeing them would wait for threads and devices that only it has."""


class Resolved(NamedTuple):
    """A call's plan, and its arrays in the plan's order."""

    plan: Plan
    operands: Handles
    """The inputs, the state, and then what stages handed on."""
    outputs: Handles
    settled: bool
    """Whether the arrays' types alone decide the plan."""


class Context:
    """Runs a model with its own working memory and its own state. Calls from several threads take turns."""

    def __init__(self, plans: PlanCache) -> None:
        self.plans, self._network = plans, plans.network
        self._dtypes = {spec.name: spec.dtype for spec in self._network.inputs}
        self._state: Handles = list(self._network.initial_state.values())
        self._closed = False
        self._weak = cast(Context, proxy(self))
        """For the functions that it holds. In a cycle, it would keep its memory until the next collection."""
        self._start()
        forks.watch(self)

    def _start(self) -> None:
        self.workspace, self.lock = self.plans.compiler.workspace(), RLock()
        self._shortcuts: Bounded[tuple[Plan, Runner]] = Bounded(MOST_CALLS)
        """By all that a call's checks look at, so that a call like an earlier one is not checked again."""
        self._runners: Bounded[Runner] = Bounded(MOST_CALLS)
        self._bound: dict[Hashable, Callable[[], dict[str, Any]]] = {}

    def after_fork(self) -> None:
        _inherited.append((self.workspace, self._shortcuts, self._runners, self._bound))
        self._start()

    def run(self, inputs: Arrays, *, out: Arrays | None = None, memory: str = "auto") -> dict[str, Any]:
        """As `Model.run`."""
        return self.execute(inputs, out, memory)[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As calling the model."""
        return arrange(*self.execute(self._network.name_arguments(args, kwargs), None, "auto"))

    def bind(self, inputs: Arrays, outputs: Arrays | None = None, *, memory: str = "auto") -> "Bound":
        """Check buffers once, for many runs. Each run reads what the inputs hold then, and fills the outputs."""
        return Bound(self, self.adopt(inputs), {} if outputs is None else outputs, memory)

    def reset(self, state: Arrays | None = None) -> None:
        """Put the state back to its initial values, or to those that `state` gave earlier."""
        values = dict(self._network.initial_state)
        for name, x in (state or {}).items():
            value = self.workspace.to_host(self.workspace.spaces.adopt(name, x))
            if name not in values or type_of(value) != type_of(values[name]):
                raise InputError(f"the model has no state variable {name!r} of type {type_of(value)}")
            values[name] = value
        with self.lock:
            self._state = list(values.values())

    @property
    def state(self) -> dict[str, NDArray]:
        """A copy of the state variables."""
        with self.lock:
            self._check_open()
            return dict(zip(self._network.initial_state, map(self.workspace.to_host, self._state), strict=True))

    def close(self) -> None:
        """Free the working memory, after any call that is running."""
        with self.lock:
            self._closed, self._state = True, []
            self.forget()
            self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def execute(self, inputs: Arrays, out: Arrays | None, memory: str) -> tuple[Plan, dict[str, Any]]:
        """`run`, which also tells the plan. Every call comes through here, so each statement counts."""
        inputs = self.adopt(inputs)
        key: list[Any] = [memory]
        for name, x in inputs.items():
            key += (name, type(x), x.shape, x.dtype)
        buffers = None if out is None else adopt_buffers(self.workspace.spaces, out, memory)
        if buffers:
            key.append(tuple([(name, type(x), x.shape, x.dtype) for name, x in buffers.items()]))
        with self.lock:
            if self._state:
                key += map(type, self._state)
            plan, runner = self._shortcuts.get(tuple(key)) or self._prepare(tuple(key), inputs, buffers, memory)
            outputs = [buffers.get(name) for name in plan.output_names] if buffers else ()
            return plan, self._finish(plan, runner, [inputs[name] for name in plan.input_names], outputs, out)

    def adopt(self, inputs: Arrays) -> Arrays:
        """A call's inputs as handles, with defaults for those that are left out."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict of arrays by input name, not {type(inputs).__name__}; or call model(x)")
        if self._network.defaults:
            inputs = {**self._network.defaults, **inputs}
        for x in inputs.values():
            if type(x) is not ndarray:
                adopt = self.workspace.spaces.adopt
                return {name: adopt(name, x, self._dtypes.get(name)) for name, x in inputs.items()}
        return inputs

    def types(self, inputs: Arrays) -> dict[str, TensorType]:
        """The types of adopted inputs, checked, and in the network's order."""
        self._check_open()
        return self.plans.checked({name: type_of(x) for name, x in inputs.items()})

    def operands(self, inputs: Arrays) -> list[Handle]:
        """What a plan reads: adopted inputs in the network's order, and then the state."""
        return [*(inputs[name] for name in self.types(inputs)), *self._state]

    def observe(self, operands: Handles, handed: list[Handle], stage: Stage, mode: Mode = Mode.AUTO) -> NDArray:
        """What a stage gives for a call. `handed` has what those before it handed on, and gains what it does."""
        if stage.plan is None:
            return self.workspace.to_host(operands[stage.position])
        operands = [*operands, *(handed[number] for number in stage.plan.handed)]
        result, *more = self._runner(stage.plan, operands, (), mode if mode is Mode.COPY else Mode.AUTO)(operands, ())
        handed += more
        return self.workspace.to_host(result)

    def resolve(self, inputs: Arrays, buffers: Arrays | None = None, mode: Mode = Mode.AUTO) -> Resolved:
        """Find or compile the plan for adopted arrays, running its stages if it has any."""
        with self.lock:
            types = self.types(inputs)
            operands = [*(inputs[name] for name in types), *self._state]
            handed: list[Handle] = []
            plan, seen = self.plans.find(types, partial(self.observe, operands, handed, mode=mode))
        operands += (handed[number] for number in plan.handed)
        return Resolved(plan, operands, in_order(plan, buffers) if buffers else (), not seen)

    def call(self, plan: Plan, operands: Handles, outputs: Handles, mode: Mode, *, pin: bool = False) -> Call:
        for name in plan.backends:
            self.plans.compiler.backends[name].start()
        if self.workspace.reserve(plan):
            self.forget()
        return Call(plan, self.workspace, operands, outputs, mode, pin=pin)

    def forget(self) -> None:
        """Drop all that is bound, because the plans or the arenas have changed."""
        with self.lock:
            for calls in (self._shortcuts, self._runners, self._bound):
                calls.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this model or context was closed")

    def _finish(
        self, plan: Plan, runner: Runner, arrays: Handles, outputs: Handles, out: Arrays | None
    ) -> dict[str, Any]:
        if self._state:
            results = runner([*arrays, *self._state], outputs)
            self._state = results[len(plan.output_names) :]
        else:
            results = runner(arrays, outputs)
        named = dict(zip(plan.output_names, results))  # noqa: B905 - the keyword would cost more than the rest
        if out:
            named.update(out)
        return named

    def _prepare(self, key: Hashable, inputs: Arrays, buffers: Arrays | None, memory: str) -> tuple[Plan, Runner]:
        mode = Mode.named(memory)
        plan, operands, outputs, settled = self.resolve(inputs, buffers, mode)
        runner = self._runner(plan, operands, outputs, mode)
        if not settled:
            return plan, lambda _, outputs: runner(operands, outputs)
        spaces = {self.workspace.spaces.of(x) for x in (*inputs.values(), *(buffers or {}).values())}
        if len(spaces) == 1 and (space := spaces.pop()).records and space.name in plan.arenas and mode is not Mode.COPY:
            record = partial(Context._record, self._weak, plan, Mode.BOUND if mode is Mode.AUTO else mode)
            runner = Recordings(space, len(plan.input_names), runner, record)
        return self._shortcuts.add(key, (plan, runner))

    def _runner(self, plan: Plan, operands: Handles, outputs: Handles, mode: Mode) -> Runner:
        key = (plan, mode, *map(type, operands), *map(type, outputs))
        return self._runners.get(key) or self._runners.add(key, self.call(plan, operands, outputs, mode).runner)

    def _record(self, plan: Plan, mode: Mode, operands: Handles, outputs: Handles) -> Runner:
        return self.call(plan, operands, outputs, mode, pin=True).runner

    def _pin(self, inputs: Arrays, out: Arrays, memory: str) -> Callable[[], dict[str, Any]]:
        """A function that runs on these very arrays."""
        mode = Mode.BOUND if memory == "auto" else Mode.named(memory)
        buffers = adopt_buffers(self.workspace.spaces, out, memory)
        plan, operands, outputs, settled = self.resolve(inputs, buffers, mode)
        runner = self._record(plan, mode, operands, outputs)
        if not settled or (plan.state_names and plan.arenas.keys() != {HOST.name}):
            # The inputs' values decide the plan, or the state moves to a device: each run must look again.
            return partial(Context.run, self._weak, inputs, out=out, memory=memory)
        if not plan.state_names and out.keys() == set(plan.output_names):
            named = {name: out[name] for name in plan.output_names}
            return partial(_run_into, runner, operands, outputs, named)
        return partial(Context._finish, self._weak, plan, runner, operands[: len(plan.input_names)], outputs, out)


class Bound:
    """Buffers that were checked once, for many runs in one context. It keeps them alive."""

    def __init__(self, context: Context, inputs: Arrays, out: Arrays, memory: str) -> None:
        # The context holds the binding, so that it can drop it when it is closed or its memory moves.
        self._context, self._ticket = context, object()
        self._pin = partial(context._pin, dict(inputs), dict(out) if isinstance(out, Mapping) else out, memory)
        with context.lock:
            context._bound[self._ticket] = self._pin()

    def run(self) -> dict[str, Any]:
        """Run once. Outputs that were not bound are new arrays."""
        context = self._context
        with context.lock:
            if (run := context._bound.get(self._ticket)) is None:
                run = context._bound[self._ticket] = self._pin()
            return run()

    __call__ = run

    def __del__(self) -> None:
        self._context._bound.pop(self._ticket, None)


def _run_into(runner: Runner, inputs: Handles, outputs: Handles, named: dict[str, Any]) -> dict[str, Any]:
    runner(inputs, outputs)
    return named.copy()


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
