"""Calls: a plan made ready for arrays of one kind, with every choice that does not depend on them already made."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from rabbet.backends.host import HOST
from rabbet.graph import Role, TensorType
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Plan, Tensor
from rabbet.runtime.memory.arrays import FEW_ARRAYS
from rabbet.runtime.memory.workspace import Workspace
from rabbet.runtime.running.checks import Checks
from rabbet.runtime.running.frame import ArenaGrew, Frame
from rabbet.runtime.running.io_policy import Mode, Operands, Policy, Route, policies
from rabbet.runtime.running.output_buffers import check_buffers, check_fit, inputs_near
from rabbet.runtime.running.recordings import Recordings

Handles = Mapping[str, Handle]

# From this many bytes, copying an output takes a device longer than the host takes to allocate it beforehand.
_LARGE = 8 << 20


class _Port(NamedTuple):
    """A policy, with what a run needs of it at hand."""

    name: str
    tensor: Tensor
    role: Role
    is_loose: bool
    """Whether kernels use the array itself, unless there is an obstacle."""
    copy: Callable[[Handle, Handle], None]
    policy: Policy


class Call:
    """Runs a plan on arrays of the types and spaces of `operands`; with `pin`, on those very inputs and buffers."""

    recordings: "Recordings[Call] | None" = None

    def __init__(
        self,
        plan: Plan,
        workspace: Workspace,
        operands: Operands,
        mode: Mode,
        *,
        pin: bool = False,
        stepwise: bool = False,
    ) -> None:
        self.plan, self._workspace = plan, workspace
        check_buffers(plan, operands.buffers)
        for name in plan.backends:
            workspace.backends[name].start()
        self.policies = list(policies(plan, workspace.spaces, operands, mode))
        checks = Checks(plan, workspace)
        self._checks, self._pinned = checks if checks.ports else None, dict(checks.pinned)
        for policy in self.policies:
            if policy.reason:
                policy.allow_copy(policy.reason)
            may_pin = pin and policy.given and policy.route is Route.IMPORT and policy.port.role is not Role.STATE
            if may_pin and policy.copy_reason(operands.of(policy), operands.inputs) is None:
                self._pinned[policy.port.tensor.buffer] = operands.of(policy)
        ports = [self._port(policy) for policy in self.policies]
        self.frame = Frame(
            plan, workspace, self._pinned, [x.tensor.buffer for x in ports if x.is_loose], stepwise=stepwise
        )
        self._kept = [x for x in ports if x.policy.is_input and x.policy.route is Route.KEEP]
        ports = [x for x in ports if x.policy.route is not Route.KEEP]
        self._addresses, self._is_open = self.frame.addresses, plan.domain.is_open
        self._entries = [x for x in ports if x.policy.is_input and x.tensor.type.size != 0 and not self._is_pinned(x)]
        exits = [x for x in ports if not x.policy.is_input]
        self._offered = [x for x in exits if x.is_loose or (self._is_pinned(x) and x.tensor.type.is_open)]
        self._outputs, self._updates = ([x for x in exits if x.role is role] for role in (Role.OUTPUT, Role.STATE))
        new = (x for x in self._outputs if not x.policy.given and x.policy.space is x.policy.home is not HOST)
        self._large_outputs = [x for x in new if not x.tensor.type.is_open and x.tensor.type.nbytes >= _LARGE]
        self._filled: dict[int, Handle] = {}
        """During a run, the arrays in which kernels write results."""
        self._loans: list[Callable[[], None]] = []
        """During a run, what takes back each host array that a device was lent."""

        callers = dict.fromkeys(x.space for x in self.policies if x.space is not HOST)
        spaces = dict.fromkeys([*(workspace.spaces[name] for name in plan.arenas), *callers])
        self._streams = [workspace.stream(space) for space in spaces if space is not HOST]
        self._shared = [workspace.stream(space) for space in callers]
        stays = all(x.policy.space is x.policy.home is not HOST or self._is_pinned(x) for x in ports)
        self._is_replay = stays and len(self._streams) == len(self._shared) == 1 and self.frame.is_one_recording
        """Whether all that a run queues is a recording, and copies within its device."""
        self.repeats = all(map(self._is_pinned, (*ports, *self._kept))) and not self._streams and len(plan.binds) == 1
        """Whether all its arrays are pinned, so that running its frame again is a whole call."""

    def __del__(self) -> None:
        # The frame's launchers refer to it, and would keep its memory until the next collection.
        if hasattr(self, "frame"):
            self.frame.forget_arenas()

    def _is_pinned(self, port: _Port) -> bool:
        return port.tensor.buffer in self._pinned

    def _port(self, policy: Policy) -> _Port:
        role, name, tensor, _ = policy.port
        is_loose = policy.route in (Route.IMPORT, Route.LEND, Route.KEEP) and tensor.buffer not in self._pinned
        ends = (policy.home, policy.space) if policy.is_input else (policy.space, policy.home)
        return _Port(name, tensor, role, is_loose, self._workspace.copier(*ends), policy)

    def run(self, inputs: Handles, state: dict[str, Handle], buffers: Handles) -> dict[str, Handle]:
        """The outputs by name. `state` changes only if the call succeeds."""
        if not self._streams:
            return self._run(inputs, state, buffers)
        if len(self._streams) > 1:
            with self.entered():
                return self._run(inputs, state, buffers)
        # One device is the usual case, and an `ExitStack` costs microseconds. So do the events that order two streams.
        stream = self._streams[0]
        if self._is_replay and self.frame.is_ready and stream.join_caller():
            try:
                return self._run(inputs, state, buffers)
            finally:
                stream.leave_caller()
        with stream:
            if not self._shared:
                return self._run(inputs, state, buffers)
            stream.follow_caller()
            try:
                return self._run(inputs, state, buffers)
            finally:
                stream.lead_caller()

    def _run(self, inputs: Handles, state: dict[str, Handle], buffers: Handles) -> dict[str, Handle]:
        while True:
            try:
                self.feed(inputs, state, buffers)
                self.frame.run()
                # A check waits for the device, so copies are queued first, unless they fill the caller's buffers.
                if self._checks and buffers:
                    self.raise_failed_checks()
                outputs = {}
                for port in self._outputs:
                    outputs[port.name] = self._take(port, buffers)
                if self._checks and not buffers:
                    self.raise_failed_checks()
                if self._updates:
                    state.update({port.name: self._take(port, buffers) for port in self._updates})
                return outputs
            except BaseException as error:
                if self._checks:
                    self._checks.settle()
                if isinstance(error, ArenaGrew):
                    continue
                if self._kept and self.frame.has_saved:
                    self._undo(state)
                raise
            finally:
                self.release()

    def recorded(self, inputs: Handles, buffers: Handles) -> tuple["Call", Handles]:
        """The call that is recorded for these addresses, or this one; and the buffers to run it with.

        Large outputs are allocated first. A pool gives the same few addresses again, so kernels can write to them.
        """
        assert self.recordings is not None
        if self._large_outputs:
            with self._streams[0]:
                new = {x.name: _allocate(x.policy, x.tensor.type) for x in self._large_outputs}
            if call := self.recordings.find(inputs, both := {**buffers, **new}):
                return call, both
        return self.recordings.find(inputs, buffers) or self, buffers

    def entered(self) -> ExitStack:
        """Make the streams current, and order them with the caller's, until the result is closed."""
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(stream)
            for stream in self._shared:
                stream.follow_caller()
                stack.callback(stream.lead_caller)
            return stack.pop_all()

    def feed(self, inputs: Handles, state: dict[str, Handle], buffers: Handles) -> None:
        """Put each input where kernels look for it, and find the arrays for them to write results in."""
        addresses = self._addresses
        if self._is_open or not self.frame.is_ready:
            self.frame.begin(inputs)
        if self._checks:
            self._checks.clear()
        for name, tensor, *_, policy in self._kept:
            # A value that the context shares with others is read-only.
            if type(array := state[name]) is not np.ndarray or HOST.obstacle(array, policy.alignment, writable=True):
                state[name] = HOST.store(self._workspace.to_host(array))
            addresses.place(tensor.buffer, state[name])
        for name, tensor, role, is_loose, copy, policy in self._entries:
            array = state[name] if role is Role.STATE else inputs[name]
            if not (is_loose and self._import(policy, array, inputs)):
                copy(addresses.handle(tensor), array)
        near = inputs_near(self._workspace.spaces, inputs, buffers) if len(buffers) > FEW_ARRAYS else None
        for name, tensor, _, is_loose, _, policy in self._offered:
            if not policy.given:
                self._filled[tensor.buffer] = array = _allocate(policy, addresses.type_of(tensor))
                self._place(policy, array)
                continue
            if tensor.type.is_open:
                check_fit(name, buffers[name], addresses.type_of(tensor))
            if is_loose and self._import(policy, buffers[name], inputs if near is None else near[name]):
                self._filled[tensor.buffer] = buffers[name]

    def raise_failed_checks(self) -> None:
        if self._checks:
            self._checks.raise_failed(self.frame.is_set)

    def release(self) -> None:
        """Let go of the caller's arrays."""
        while self._loans:
            self._loans.pop()()
        self.frame.has_saved = False
        self._addresses.live.clear()
        self._filled.clear()

    def _undo(self, state: Handles) -> None:
        """Put back the rows that the run may have overwritten."""
        found = {port[:2]: port.tensor for port in self.plan.exits}
        for name in (port.name for port in self._kept):
            rows, places = (self._addresses.handle(found[role, name]) for role in (Role.SAVED, Role.PLACES))
            state[name].reshape(len(rows), -1, rows.shape[2])[:, places] = rows

    def _import(self, policy: Policy, array: Handle, inputs: Handles) -> bool:
        """Have kernels use one of the caller's arrays if they can, and else its place in the arena."""
        if (reason := policy.obstacle(array, inputs)) is None:
            self._place(policy, array)
            return True
        policy.allow_copy(reason)
        self._addresses.place(policy.port.tensor.buffer, self._addresses.slot(policy.port.tensor))
        return False

    def _place(self, policy: Policy, array: Handle) -> None:
        if policy.route is Route.LEND:
            stream = self._workspace.stream(policy.home)
            array = stream.borrow(array)
            self._loans.append(partial(stream.settle, array))
        self._addresses.place(policy.port.tensor.buffer, array)

    def _take(self, port: _Port, buffers: Handles) -> Handle:
        """A result, after the kernels have run."""
        name, tensor, _, _, copy, policy = port
        if (target := self._filled.get(tensor.buffer)) is not None:
            return target
        if tensor.buffer in self._pinned:
            return buffers[name]
        source = self._addresses.handle(tensor)
        if policy.route is Route.RETURN:
            return source
        if not policy.given:
            if policy.space is HOST is policy.home:
                return source.copy()
            target = _allocate(policy, self._addresses.type_of(tensor))
        elif (target := buffers[name]).shape != source.shape:
            check_fit(name, target, self._addresses.type_of(tensor))
        if source.size:
            copy(target, source)
        return target


def _allocate(policy: Policy, type: TensorType) -> Handle:
    if policy.space is HOST and (policy.route is Route.COPY or policy.alignment == 1):
        return np.empty(*type)
    return policy.space.empty(type)
