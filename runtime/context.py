"""Contexts: one caller's working memory, streams and state."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import combinations
from threading import RLock
from typing import Any, Self, TypeVar

from numpy import ndarray

from rabbet.backends.host import HOST
from rabbet.graph import Error, InputError, MemoryImportError, NDArray, TensorType
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Plan
from rabbet.runtime.arrays import overlap, type_of
from rabbet.runtime.call import Call, Handles, Runner
from rabbet.runtime.crossings import Mode
from rabbet.runtime.plans import Plans, Stage
from rabbet.runtime.workspace import Workspace

MOST_CALLS = 64
MOST_ADDRESS_SETS = 8

Arrays = Mapping[str, Any]
T = TypeVar("T")


class Context:
    """Runs a model with its own working memory and its own state. Calls from several threads take turns."""

    def __init__(self, plans: Plans) -> None:
        self.plans, self._network = plans, plans.network
        self.workspace = Workspace(plans.compiler.spaces, plans.compiler.backends, plans.compiler.settings.allocators)
        self.lock = RLock()
        self._dtypes = {spec.name: spec.dtype for spec in self._network.inputs}
        self._closed = False
        self._shortcuts: dict[Hashable, tuple[Plan, Runner]] = {}
        """By all that a call's checks look at, so that a call like an earlier one is not checked again."""
        self._runners: dict[Hashable, Runner] = {}
        self._pinned: dict[Hashable, Runner | None] = {}
        self._state: Handles = list(self._network.initial_state.values())

    def run(self, inputs: Arrays, *, out: Arrays | None = None, memory: str = "auto") -> dict[str, Any]:
        """As `Model.run`."""
        return self.execute(inputs, out, memory)[1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As calling the model."""
        return arrange(*self.execute(self._network.name_arguments(args, kwargs), None, "auto"))

    def execute(self, inputs: Arrays, out: Arrays | None, memory: str) -> tuple[Plan, dict[str, Any]]:
        """`run`, which also tells the plan."""
        inputs = self.adopt(inputs)
        key: list[Hashable] = [memory]
        for name, x in inputs.items():
            key += (name, type(x), x.shape, x.dtype)
        buffers = self._adopt_buffers(out, memory) if out is not None else None
        if buffers:
            key.append(tuple([(name, type(x), x.shape, x.dtype) for name, x in buffers.items()]))
        with self.lock:
            if self._state:
                key += map(type, self._state)
            plan, runner = self._shortcuts.get(tuple(key)) or self._prepare(tuple(key), inputs, buffers, memory)
            arrays = [inputs[name] for name in plan.input_names]
            outputs = [buffers.get(name) for name in plan.output_names] if buffers else ()
            return plan, self._finish(plan, runner, arrays, outputs, out)

    def bind(self, inputs: Arrays, outputs: Arrays | None = None, *, memory: str = "auto") -> "Bound":
        """Check buffers once, for many runs. Each run reads what the inputs hold then, and fills the outputs."""
        return Bound(self, inputs, outputs or {}, memory)

    def reset(self) -> None:
        """Put the state back to its initial values."""
        with self.lock:
            self._state = list(self._network.initial_state.values())

    @property
    def state(self) -> dict[str, NDArray]:
        """A copy of the state variables."""
        with self.lock:
            return dict(zip(self._network.initial_state, map(self.workspace.to_host, self._state), strict=True))

    def close(self) -> None:
        """Free the working memory, after any call that is running."""
        with self.lock:
            self._closed, self._state = True, []
            self._forget()
            self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        if self._closed:
            raise Error("this model or context was closed")
        types = {name: type_of(inputs[name]) for name in {**self._dtypes, **inputs} if name in inputs}
        self._network.check_inputs(types)
        return types

    def operands(self, inputs: Arrays) -> list[Handle]:
        """What a plan reads: adopted inputs in the network's order, and then the state."""
        return [*(inputs[name] for name in self.types(inputs)), *self._state]

    def observe(self, operands: Handles, stage: Stage) -> NDArray:
        """What a stage gives for a call."""
        if stage.plan is None:
            return self.workspace.to_host(operands[stage.position])
        (result,) = self._runner(stage.plan, operands, (), Mode.AUTO)(operands, ())
        return self.workspace.to_host(result)

    def resolve(self, inputs: Arrays, buffers: Arrays | None) -> tuple[Plan, bool, Handles, Handles]:
        """The plan for adopted arrays, whether their types alone decide it, and the arrays in its order."""
        operands = self.operands(inputs)
        plan, seen = self.plans.find(self.types(inputs), partial(self.observe, operands))
        return plan, not seen, operands, _in_order(plan, buffers) if buffers else ()

    def call(self, plan: Plan, operands: Handles, outputs: Handles, mode: Mode, *, pin: bool = False) -> Call:
        if self.workspace.reserve(plan):
            self._forget()
        return Call(plan, self.workspace, operands, outputs, mode, pin=pin)

    def _finish(
        self, plan: Plan, runner: Runner, arrays: Handles, outputs: Handles, out: Arrays | None
    ) -> dict[str, Any]:
        if self._state:
            results = runner([*arrays, *self._state], outputs)
            self._state = results[len(plan.output_names) :]
        else:
            results = runner(arrays, outputs)
        named = dict(zip(plan.output_names, results))  # noqa: B905
        if out:
            named.update(out)
        return named

    def _prepare(self, key: Hashable, inputs: Arrays, buffers: Arrays | None, memory: str) -> tuple[Plan, Runner]:
        mode = Mode.named(memory)
        plan, settled, operands, outputs = self.resolve(inputs, buffers)
        runner = self._runner(plan, operands, outputs, mode)
        if mode is Mode.IMPORT and buffers and plan.arenas.keys() - {HOST.name}:
            runner = partial(self._run_by_address, plan, runner)
        return _keep(self._shortcuts, key, (plan, runner), MOST_CALLS) if settled else (plan, runner)

    def _runner(self, plan: Plan, operands: Handles, outputs: Handles, mode: Mode) -> Runner:
        key = (plan, mode, *map(type, operands), *map(type, outputs))
        if (runner := self._runners.get(key)) is None:
            runner = self.call(plan, operands, outputs, mode).runner
            _keep(self._runners, key, runner, MOST_CALLS)
        return runner

    def _run_by_address(self, plan: Plan, runner: Runner, operands: Handles, outputs: Handles) -> list[Handle]:
        """On a device, record the whole plan for buffers that come a second time."""
        arrays, space_of = (*operands[: len(plan.input_names)], *outputs), self.workspace.spaces.of
        places = [None if x is None else (space_of(x).address(x), x.strides) for x in arrays]
        key = (runner, *places)
        if key not in self._pinned:
            _keep(self._pinned, key, None, MOST_ADDRESS_SETS)
            return runner(operands, outputs)
        if (pinned := self._pinned[key]) is None:
            pinned = self._pinned[key] = self.call(plan, operands, outputs, Mode.IMPORT, pin=True).runner
        return pinned(operands, outputs)

    def _forget(self) -> None:
        for calls in (self._shortcuts, self._runners, self._pinned):
            calls.clear()

    def _adopt_buffers(self, out: Arrays, memory: str) -> dict[str, Handle]:
        if not isinstance(out, Mapping):
            raise InputError(f"out takes a dict of buffers by output name, not {type(out).__name__}")
        spaces, buffers = self.workspace.spaces, {}
        for name, given in out.items():
            buffers[name] = buffer = spaces.adopt(name, given)
            if type(buffer) is ndarray and not (buffer.flags.writeable and _is_view(buffer, given)):
                error = MemoryImportError if memory == "import" else InputError
                raise error(f"the buffer for output {name!r} is read-only; rb.empty gives one that can be written")
            if 0 in (stride for stride, extent in zip(buffer.strides, buffer.shape, strict=True) if extent > 1):
                if buffer.size:
                    raise InputError(f"the buffer for output {name!r} is broadcast, so its elements overlap")
        for (first, a), (second, b) in combinations(buffers.items(), 2):
            if type(a) is type(b) and overlap(spaces.of(a), a, b):
                raise InputError(f"the buffers for outputs {first!r} and {second!r} overlap")
        return buffers


class Bound:
    """A model, a context and buffers, checked once. It keeps the buffers alive."""

    def __init__(self, context: Context, inputs: Arrays, out: Arrays, memory: str) -> None:
        mode = Mode.BOUND if memory == "auto" else Mode.named(memory)
        self._context, self._inputs, self._out, self._memory = context, context.adopt(inputs), dict(out), memory
        with context.lock:
            buffers = context._adopt_buffers(out, memory)
            plan, settled, operands, outputs = context.resolve(self._inputs, buffers)
            runner = context.call(plan, operands, outputs, mode, pin=True).runner
        # Where the inputs' values decide the plan, or the state may move to a device, each run must look again.
        settled &= not plan.state_names or plan.arenas.keys() <= {HOST.name}
        arrays = operands[: len(plan.input_names)]
        self._run = partial(context._finish, plan, runner, arrays, outputs, self._out) if settled else None

    def run(self) -> dict[str, Any]:
        """Run once. Outputs that were not bound are new arrays."""
        context = self._context
        with context.lock:
            if self._run is None or context._closed:
                return context.run(self._inputs, out=self._out, memory=self._memory)
            return self._run()

    __call__ = run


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
        rebuild = getattr(structure, "_make", type(structure))
        return rebuild(_fill(part, outputs) for part in structure)
    return None if structure is None else outputs[structure]


def _in_order(plan: Plan, buffers: Arrays) -> Sequence[Handle]:
    types = {name: port.tensor.type for name, port in zip(plan.output_names, plan.exits, strict=False)}
    for name, buffer in buffers.items():
        if name not in types:
            raise InputError(f"the model has no output {name!r}; it gives {', '.join(map(repr, types))}")
        if type_of(buffer) != types[name]:
            raise InputError(f"the buffer for output {name!r} is {type_of(buffer)}, and the output is {types[name]}")
    return [buffers.get(name) for name in plan.output_names]


def _is_view(handle: NDArray, given: object) -> bool:
    """False where adopting made a new array, as it does of a list, so that writing it would change nothing."""
    return handle is given or not handle.flags.owndata


def _keep(cache: dict[Hashable, T], key: Hashable, value: T, most: int) -> T:
    """Add to a bounded cache, dropping the oldest entry."""
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
