"""Calls: a plan made ready for arrays of one kind, with every choice that does not depend on them already made."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import numpy as np

from rabbet.backends.host import HOST
from rabbet.graph import InputError
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Buffer, Plan
from rabbet.runtime.running.frame import Binding
from rabbet.runtime.running.io_policy import Crossing, Mode, crossings
from rabbet.runtime.running.workspace import Workspace

Handles: TypeAlias = Sequence[Handle]
Runner: TypeAlias = Callable[[Handles, Handles], list[Handle]]
"""Is given the inputs and the state, and the caller's output buffers if any. Gives the outputs and the next state."""


class Call:
    """Runs a plan on arrays of the types and spaces of `inputs` and `outputs`; with `pin`, on those very arrays."""

    def __init__(
        self, plan: Plan, workspace: Workspace, inputs: Handles, outputs: Handles, mode: Mode, *, pin: bool = False
    ) -> None:
        self.plan, self._workspace = plan, workspace
        ports = list(crossings(plan, workspace.spaces, inputs, outputs, mode))
        pinned: dict[Buffer, Handle] = {}
        loose: set[Buffer] = set()
        for crossing in ports:
            tensor = crossing.port.tensor
            if not tensor.type.size:
                continue
            if pin and crossing.given and crossing.mode is not Mode.AUTO and not crossing.is_lent:
                if crossing.decide(inputs, outputs) is None:
                    pinned[tensor.buffer] = crossing.pick(inputs, outputs)
            elif (reason := crossing.copy_reason) is None:
                loose.add(tensor.buffer)
            else:
                crossing.allow_copy(reason)
        self.binding = Binding(plan, workspace, pinned, loose)
        self._filled: dict[Buffer, Handle] = {}
        """During a run, the arrays in which kernels write outputs."""
        self._loans: list[Callable[[], None]] = []
        """During a run, what takes back each host array that a device was lent."""

        moving = dict.fromkeys(x for x in ports if x.port.tensor.type.size and x.port.tensor.buffer not in pinned)
        self._feeds = [(x.position, self._feeder(x)) for x in moving if x.is_input]
        written = [x for x in moving if not x.is_input and not x.is_returned]
        self._offers = [self._offerer(x) for x in written if x.port.tensor.buffer in loose]
        self._takes = [self._taker(x, x in moving) for x in ports if not x.is_input]

        spaces = [*(workspace.spaces[name] for name in plan.arenas), *(x.space for x in ports)]
        self.streams = [workspace.stream(space) for space in dict.fromkeys(spaces) if space is not HOST]
        callers = [x.space for x in ports if x.space is not HOST]
        self._shared = [workspace.stream(space) for space in dict.fromkeys(callers)]
        with self.entered():
            self._launchers = self.binding.launchers()

    @property
    def runner(self) -> Runner:
        if len(self.streams) > 1:
            return self._run_on_devices
        return self._run_on_device if self.streams else self._run

    def entered(self) -> ExitStack:
        """Make the streams current, and order them with the caller's, until the result is closed."""
        with ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(stream)
            for stream in self._shared:
                stream.follow_caller()
                stack.callback(stream.lead_caller)
            return stack.pop_all()

    def feed(self, inputs: Handles) -> None:
        """The first part of a run, for those who then take the steps themselves."""
        for position, feed in self._feeds:
            feed(inputs[position])
        for offer in self._offers:
            offer(inputs, ())

    def release(self) -> None:
        """The last part of a run: let go of the caller's arrays."""
        while self._loans:
            self._loans.pop()()
        self.binding.live.clear()
        self._filled.clear()

    def _run(self, inputs: Handles, outputs: Handles) -> list[Handle]:
        try:
            for position, feed in self._feeds:
                feed(inputs[position])
            for offer in self._offers:
                offer(inputs, outputs)
            for launch in self._launchers:
                launch()
            results = [take(outputs) for take in self._takes]
        finally:
            self.release()
        if checks := self.plan.checks:
            for problem, failed in zip(checks, results[-len(checks) :], strict=True):
                if failed:
                    raise InputError(problem)
            del results[-len(checks) :]
        return results

    def _run_on_device(self, inputs: Handles, outputs: Handles) -> list[Handle]:
        """`_run_on_devices` for the usual case of one, without the microseconds that an `ExitStack` costs."""
        (stream,) = self.streams
        with stream:
            if not self._shared:
                return self._run(inputs, outputs)
            stream.follow_caller()
            try:
                return self._run(inputs, outputs)
            finally:
                stream.lead_caller()

    def _run_on_devices(self, inputs: Handles, outputs: Handles) -> list[Handle]:
        with self.entered():
            return self._run(inputs, outputs)

    def _feeder(self, crossing: Crossing) -> Callable[[Handle], None]:
        """A function that puts an input where kernels look for it."""
        buffer, live = crossing.port.tensor.buffer, self.binding.live
        slot, copy = self.binding.slot(crossing.port.tensor), self._workspace.copier(crossing.home, crossing.space)
        if not self.binding.is_loose(buffer):
            return partial(copy, slot)
        place = self._placer(crossing)

        def feed(array: Handle) -> None:
            if (reason := crossing.obstacle(array, ())) is None:
                place(array)
            else:
                crossing.allow_copy(reason)
                copy(slot, array)
                live[buffer] = slot

        return feed

    def _offerer(self, crossing: Crossing) -> Callable[[Handles, Handles], None]:
        """A function that finds the buffer for kernels to write an output in."""
        buffer, live, filled = crossing.port.tensor.buffer, self.binding.live, self._filled
        slot, place, allocate = self.binding.slot(crossing.port.tensor), self._placer(crossing), _allocator(crossing)

        def offer(inputs: Handles, outputs: Handles) -> None:
            array = outputs[crossing.position] if crossing.given else allocate()
            if crossing.given and (reason := crossing.obstacle(array, inputs)) is not None:
                crossing.allow_copy(reason)
                live[buffer] = slot
            else:
                filled[buffer] = array
                place(array)

        return offer

    def _placer(self, crossing: Crossing) -> Callable[[Handle], None]:
        """A function that has kernels use one of the caller's arrays in place."""
        buffer, live, loans = crossing.port.tensor.buffer, self.binding.live, self._loans
        if not crossing.is_lent:
            return partial(live.__setitem__, buffer)
        stream = self._workspace.stream(crossing.home)

        def lend(array: Handle) -> None:
            live[buffer] = handle = stream.borrow(array)
            loans.append(partial(stream.settle, handle))

        return lend

    def _taker(self, crossing: Crossing, moves: bool) -> Callable[[Handles], Handle]:
        """A function that gives an output, after the kernels have run."""
        tensor, position, handle, filled = crossing.port.tensor, crossing.position, self.binding.handle, self._filled
        allocate = _allocator(crossing)
        if not moves:
            return (lambda outputs: outputs[position]) if crossing.given else (lambda outputs: allocate())
        if not crossing.given and crossing.space is crossing.home:
            if crossing.is_returned:
                return lambda outputs: handle(tensor)
            if crossing.space is HOST and crossing.copy_reason is not None:
                duplicate = handle(tensor).copy
                return lambda outputs: duplicate()
        copy = self._workspace.copier(crossing.space, crossing.home)

        def take(outputs: Handles) -> Handle:
            if (target := filled.get(tensor.buffer)) is None:
                target = outputs[position] if crossing.given else allocate()
                copy(target, handle(tensor))
            return target

        return take


def _allocator(crossing: Crossing) -> Callable[[], Handle]:
    tensor = crossing.port.tensor
    if crossing.space is HOST and (crossing.copy_reason is not None or tensor.buffer.alignment == 1):
        return partial(np.empty, *tensor.type)
    return partial(crossing.space.empty, tensor.type)
