"""Frames: a plan's steps bound to one context's memory, so that running it is a loop over ready functions."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from rabbet.backends.base import Stack
from rabbet.backends.space import Stream
from rabbet.graph import Role, dims
from rabbet.graph.program import Caution
from rabbet.lowering.backend import Fills, Handle, Open, Returns
from rabbet.lowering.plan import HOST, Bind, Branch, Copy, Launch, Loop, Plan, Step, Storage, Tensor, flattened
from rabbet.runtime.memory.workspace import Workspace
from rabbet.runtime.running.addresses import Addresses

Launcher: TypeAlias = Callable[[], object]

_FIXED: list[tuple[int, ...]] = []


class GuardFailure(Exception):
    """A call is not one that its plan is right for."""

    def __init__(self, plan: Plan, computed: Mapping[str, int], caution: Caution) -> None:
        self.plan = plan
        self.computed = computed
        """The sizes that the run had computed, by name."""
        self.caution = caution
        """The least that the next plan needs."""


class ArenaGrew(Exception):
    """A computed size did not fit, and the run has to start again."""


class Frame:
    """Runs of steps go to a backend's native driver where there is one, and the others are taken in Python.

    Of those, a step whose tensors stay where they are is bound once, and any other each time that it runs.
    """

    def __init__(
        self,
        plan: Plan,
        workspace: Workspace,
        pinned: Mapping[int, Handle],
        loose: Collection[int],
        *,
        stepwise: bool = False,
    ) -> None:
        self.plan, self._workspace = plan, workspace
        self.addresses = addresses = Addresses(plan, workspace, pinned, loose)
        self._backends = [] if stepwise else [workspace.backends[name] for name in sorted(plan.backends)]
        undoing = {port.tensor.buffer for port in plan.exits if port.role in (Role.SAVED, Role.PLACES)}
        steps = [step for step in plan.steps if not self._is_idle(step, pinned)]
        saving = [
            n for n, step in enumerate(steps, 1) for x in flattened([step]) if undoing & {y.buffer for y in x.writes}
        ]
        self._halves = [steps[: max(saving)], steps[max(saving) :]] if saving else [steps]
        self.has_saved = False
        """Whether the run has got past the steps that save what it overwrites in the state."""
        parts: list[Sequence[Step]] = [[plan.start], *self._halves]
        drafts = [draft for part in parts for draft in self._prepare(part)]
        for port in (*plan.entries, *plan.exits):
            addresses.measure(port.tensor)
        self._names = list(plan.extents) if plan.domain.is_open else []
        self._axes = [
            (position, axis, addresses.registers.of(extent), *dims.bounds(extent))
            for position, name in enumerate(self._names)
            for axis, extent in enumerate(plan.extents[name])
        ]
        self._assembled = {run[0]: (len(run), finish()) for run, finish in drafts}
        """By the first step of a native run: its length, and its code."""
        in_python = 1, partial(addresses.registers.compute, plan.start)
        self._compute_start: Launcher = self._assembled.get(plan.start, in_python)[1]
        self._shapes: list[tuple[int, ...]] | None = None
        self._launchers: list[Launcher] | None = None
        self.is_ready = False
        """Whether it can run again for inputs of the same shapes."""
        workspace.tenants.add(self)

    @property
    def is_one_recording(self) -> bool:
        """Whether all its steps are bound once, in one space."""
        spaces = {self._resting_space(step) for step in self._halves[0]}
        return len(self._halves) == len(spaces) == 1 and None not in spaces and not self.plan.domain.is_open

    def _is_idle(self, step: Step, pinned: Mapping[int, Handle]) -> bool:
        """Whether it copies one of the caller's arrays onto itself."""
        if not isinstance(step, Copy) or not all(x.buffer in pinned for x in step.tensors):
            return False
        source, target = (self._workspace.spaces[x.space].address(pinned[x.buffer]) for x in step.tensors)
        return source == target and step.target.buffer in self.plan.in_place

    def _prepare(self, steps: Sequence[Step]) -> Iterator[tuple[Sequence[Step], Callable[[], Launcher]]]:
        """Ask for every register that the steps need. Gives the native runs, each with what finishes its code."""
        addresses, workspace = self.addresses, self._workspace

        def driver(step: Step) -> Stack | None:
            return next((x for x in self._backends if x.runs_natively(step, self.plan)), None)

        for backend, group in groupby(steps, driver):
            run = list(group)
            if backend is not None:
                yield run, backend.assemble(run, addresses, workspace.stream(backend.space))
                continue
            for step in run:
                for tensor in step.tensors:
                    addresses.measure(tensor)
                for body in step.bodies:
                    yield from self._prepare(body)

    def forget_arenas(self) -> None:
        self._shapes = self._launchers = None
        self.is_ready = False
        self.addresses.forget_arenas()

    def begin(self, inputs: Mapping[str, Handle]) -> None:
        """Work out the sizes for a call's inputs, and make room for them."""
        shapes = [inputs[name].shape for name in self._names] if self._names else _FIXED
        if shapes == self._shapes:
            return
        is_new, self._shapes, addresses, start = self._shapes is None, None, self.addresses, self.plan.start
        values = addresses.registers.values
        for position, axis, register, low, high in self._axes:
            if not low <= (n := shapes[position][axis]) <= high:
                raise GuardFailure(self.plan, {}, Caution.NONE)
            values[register] = n
        self._compute_start()
        addresses.forget_sizes()
        if not addresses.guards_hold(start):
            raise GuardFailure(self.plan, {}, Caution.NONE)
        if is_new or not addresses.has_room(start):
            addresses.make_room(start)
        self._shapes = shapes

    def bind_steps(self) -> list[Launcher]:
        """Inside the streams, after `begin`."""
        self._launchers, self.is_ready = self._launch_and_release(), True
        return self._launchers

    def run(self) -> None:
        for launch in self._launchers or self.bind_steps():
            launch()

    def walk(self, steps: Sequence[Step], on_bind: Callable[[Bind], object]) -> Iterator[Launch | Copy]:
        """The launches and copies in the order of this call, each of which is run before the next is asked for."""
        for step in steps:
            if isinstance(step, Bind):
                self._bind_sizes(step)
                on_bind(step)
            elif isinstance(step, Branch):
                yield from self.walk(step.then if self.is_set(step.flag) else step.otherwise, on_bind)
            elif isinstance(step, Loop):
                while self.is_set(step.flag):
                    yield from self.walk(step.body, on_bind)
            else:
                yield step

    def is_bound_once(self, step: Launch | Copy) -> bool:
        """Whether a step has the same code and the same handles whenever it runs."""
        is_open = isinstance(step, Launch) and isinstance(code := self.plan.code[step.code], Open) and code.symbols
        return not is_open and not any(map(self.addresses.moves, step.tensors))

    def code(self, launch: Launch) -> Fills | Returns:
        """A launch's code for the sizes of this call."""
        code, registers = self.plan.code[launch.code], self.addresses.registers
        if isinstance(code, Open) and (symbols := code.symbols):
            return code.at({symbol: registers.values[registers.of(symbol.dim)] for symbol in symbols})
        assert isinstance(code, Fills | Returns)
        return code

    def bind(self, step: Launch | Copy) -> Launcher:
        """A function that runs a step on the handles that its tensors have now."""
        workspace, handle = self._workspace, self.addresses.handle
        if isinstance(step, Copy):
            copy = workspace.copier(workspace.spaces[step.target.space], workspace.spaces[step.source.space])
            target = handle(step.target)
            return partial(copy, target, handle(step.source)) if target.size else _nothing
        inputs, stream = [handle(x) for x in step.inputs], workspace.stream(workspace.spaces[step.space])
        if isinstance(code := self.code(step), Returns):
            return partial(self._place_results, step, code, inputs, stream)
        scratch = workspace.arenas[step.space][0] if step.scratch is None else handle(step.scratch)
        return code.bind(inputs, [handle(x) for x in step.outputs], scratch, stream)

    def _place_results(self, step: Launch, code: Returns, inputs: Sequence[Handle], stream: Stream) -> None:
        for tensor, result in zip(step.outputs, code(inputs, stream), strict=True):
            self.addresses.place(tensor.buffer, result)

    def _launch_and_release(self) -> list[Launcher]:
        """The whole plan. What a kernel allocated is let go of after the last step that needs it."""
        parts = list(self._parts(self._halves[0]))
        for steps in self._halves[1:]:
            parts += [((), partial(setattr, self, "has_saved", True)), *self._parts(steps)]
        last = {x.buffer: n for n, (steps, _) in enumerate(parts) for step in flattened(steps) for x in step.tensors}
        for port in self.plan.exits:
            last.pop(port.tensor.buffer, None)
        launchers = [[launcher] for _, launcher in parts]
        for buffer, number in last.items():
            if self.plan.buffers[buffer].storage is Storage.KERNEL:
                launchers[number].append(partial(self.addresses.live.pop, buffer, None))
        return [launcher for some in launchers for launcher in some]

    def _parts(self, steps: Sequence[Step]) -> Iterator[tuple[Sequence[Step], Launcher]]:
        """The steps in runs, each with its launcher."""
        position = 0
        while position < len(steps):
            if (first := steps[position]) in self._assembled:
                length, native = self._assembled[first]
                run = steps[position : position + length]
                may_halt = any(isinstance(step, Bind) for step in flattened(run))
                yield run, partial(self._run_native, native) if may_halt else native
            elif (space := self._resting_space(first)) is not None:
                run = list(takewhile(lambda step: self._resting_space(step) == space, steps[position:]))
                yield run, self._bind_once(run, space)
            else:
                yield (run := [first]), self._launcher(first)
            position += len(run)

    def _resting_space(self, step: Step) -> str | None:
        """The one space of a step that can be bound once; None for any other step."""
        stays = isinstance(step, Launch | Copy) and step not in self._assembled and self.is_bound_once(step)
        return step.space if stays and all(x.space == step.space for x in step.tensors) else None

    def _bind_once(self, steps: Sequence[Any], space: str) -> Launcher:
        """Launches are chained by their backends, and on a device all is recorded as one."""
        workspace, launchers = self._workspace, list[Launcher]()
        for backend, some in groupby(steps, lambda step: step.backend if isinstance(step, Launch) else None):
            bound = [self.bind(step) for step in some]
            launchers += bound if backend is None else [workspace.backends[backend].chain(bound)]
        if space == HOST and len(launchers) == 1:
            return launchers[0]
        return workspace.stream(workspace.spaces[space]).record(partial(_run_all, launchers))

    def _launcher(self, step: Step) -> Launcher:
        if isinstance(step, Bind):
            return partial(self._bind_sizes, step)
        if isinstance(step, Launch | Copy):
            return self.bind(step) if self.is_bound_once(step) else lambda: self.bind(step)()
        bodies = [[launcher for _, launcher in self._parts(body)] for body in step.bodies]

        def repeat() -> None:
            while self.is_set(step.flag):
                _run_all(bodies[0])

        return repeat if isinstance(step, Loop) else lambda: _run_all(bodies[not self.is_set(step.flag)])

    def is_set(self, flag: Tensor) -> bool:
        handle = self.addresses.handle(flag)
        return bool(handle if flag.space == HOST else self._workspace.to_host(handle))

    def _run_native(self, native: Launcher) -> None:
        values, register = self.addresses.registers.values, self.addresses.halted
        values[register] = 0
        native()
        if halted := values[register]:
            self._go_on_after(self.plan.binds[halted - 1])

    def _bind_sizes(self, bind: Bind) -> None:
        assert bind.source is not None
        registers = self.addresses.registers
        for symbol, n in zip(bind.symbols, self.addresses.handle(bind.source).tolist(), strict=True):
            registers.values[registers.of(symbol.dim)] = n
        registers.compute(bind)
        self._go_on_after(bind)

    def _go_on_after(self, bind: Bind) -> None:
        """Raise unless the step's guards hold and its sizes fit."""
        addresses, plan = self.addresses, self.plan
        if not addresses.guards_hold(bind):
            if bind not in (outermost := [step for step in plan.steps if isinstance(step, Bind)]):
                raise GuardFailure(plan, {}, Caution(plan.caution + 1))
            sizes = addresses.sizes(outermost[: outermost.index(bind) + 1])
            raise GuardFailure(plan, {symbol.name: n for symbol, n in sizes.items()}, plan.caution)
        if not addresses.has_room(bind):
            addresses.make_room(bind)
            raise ArenaGrew


def _run_all(launchers: Sequence[Launcher]) -> None:
    for launch in launchers:
        launch()


def _nothing() -> None:
    pass
