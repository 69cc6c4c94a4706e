"""Kernels that write themselves into command lists, and the backends that run a plan's steps that way."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rabbet.backends.base import Addresses, Native, Stack
from rabbet.backends.commands.lists import Address, CommandList, Commands
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Fills, Handle, Open
from rabbet.lowering.plan import Bind, Copy, Launch, Loop, Plan, Step


class DeviceCode(Fills, Open):
    """The code of a kernel on a GPU, for fixed sizes or open ones."""

    @abstractmethod
    def enqueue(self, commands: CommandList, operands: Sequence[Address], scratch: Address | None) -> None:
        """Write its launches. The operands are the inputs and then the outputs."""

    def at(self, sizes: Mapping[Symbol, int]) -> Fills:
        return _Sized(self, sizes)

    def bind(self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: Any) -> Native:
        return self.at({}).bind(inputs, outputs, scratch, stream)


@dataclass(frozen=True)
class _Sized(Fills):
    code: DeviceCode
    sizes: Mapping[Symbol, int]

    def bind(self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: Any) -> Native:
        commands: CommandList = stream.commands(None, self.sizes)
        commands.held.append(self.code)
        operands = [commands.address([x]) for x in (*inputs, *outputs)]
        self.code.enqueue(commands, operands, None if scratch is None else commands.address([scratch]))
        return commands.finish()


class DeviceStack(Stack):
    """A backend whose kernels are `DeviceCode`, and whose streams have `commands(registers, sizes)`."""

    takes_open_sizes = True

    def chain(self, launches: Sequence[Any]) -> Native:
        return Commands.joined(launches)

    def runs_natively(self, step: Step, plan: Plan) -> bool:
        """Steps whose sizes are the same in every call are left to be recorded, which is cheaper still."""
        if isinstance(step, Bind):
            return step is plan.start and plan.domain.is_open
        changes = plan.domain.is_open or isinstance(step, Loop) or any(x.type.is_open for x in step.tensors)
        return changes and self._can_enqueue(step, plan)

    def _can_enqueue(self, step: Step, plan: Plan) -> bool:
        if any(x.space != self.space_name for x in step.tensors) or not isinstance(step, Launch | Copy | Loop):
            return False
        if isinstance(step, Launch):
            return isinstance(plan.code[step.code], DeviceCode)
        return all(self._can_enqueue(x, plan) for body in step.bodies for x in body)

    def assemble(self, steps: Sequence[Step], addresses: Addresses, stream: Any) -> Callable[[], Native]:
        commands: CommandList = stream.commands(addresses.registers, {})
        commands.held.append(addresses.plan)
        if isinstance(start := steps[0], Bind):
            return partial(_computing, start, commands)
        _enqueue(steps, addresses, commands)
        return commands.finish


def _computing(bind: Bind, commands: CommandList) -> Native:
    """The sizes that follow from the inputs'. Which are needed is known only when all else has been assembled."""
    for opcode, target, left, right in commands.registers.instructions[bind]:
        commands.compute(opcode, left, right, target)
    return commands.finish()


def _enqueue(steps: Sequence[Step], addresses: Addresses, commands: CommandList) -> None:
    for step in steps:
        if isinstance(step, Loop):
            with commands.repeat(addresses.address(step.flag), step.passes):
                _enqueue(step.body, addresses, commands)
        elif isinstance(step, Copy):
            (target, source), nbytes = map(addresses.address, (step.target, step.source)), step.target.type.nbytes
            commands.first_of([([nbytes - 1], partial(commands.copy, target, source, commands.number(nbytes)))])
        else:
            assert isinstance(step, Launch)
            code = addresses.plan.code[step.code]
            assert isinstance(code, DeviceCode)
            scratch = None if step.scratch is None else addresses.address(step.scratch)
            code.enqueue(commands, [addresses.address(x) for x in (*step.inputs, *step.outputs)], scratch)
