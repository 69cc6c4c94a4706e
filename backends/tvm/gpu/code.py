"""The code of a generated kernel: its compiled versions, of which a call's sizes choose one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from rabbet.backends.base import Weight
from rabbet.backends.commands.lists import Address, CommandList
from rabbet.backends.commands.stack import DeviceCode
from rabbet.backends.tvm.gpu.target import Function
from rabbet.graph import Shape
from rabbet.graph.dims import Symbol, substitute, symbols_in


class Module(Protocol):
    """Functions that were compiled together, as something that pickles."""

    def enqueue(self, commands: Any, function: Function, tensors: Sequence[Address]) -> None: ...


class Version(NamedTuple):
    module: Module
    function: Function

    def giving(self, shape: Shape, sizes: Mapping[Symbol, int]) -> "Version":
        """For an output of a shape, where the function's own symbols stand for `sizes`.

        Those symbols take it for granted that the output has elements, so only its shape can tell whether it does.
        """
        if not sizes:
            return self
        old = self.function
        blocks, arguments, conditions = substitute((old.blocks, old.sizes, old.conditions), sizes)
        conditions = (*(n - 1 for n in shape), *conditions)
        return Version(self.module, replace(old, blocks=blocks, sizes=arguments, conditions=conditions))


@dataclass(frozen=True)
class GpuCode(DeviceCode):
    """The first version whose conditions hold is launched. For an empty output there is none."""

    versions: tuple[Version, ...]
    weights: tuple[Weight, ...] = ()

    @cached_property
    def symbols(self) -> Sequence[Symbol]:
        return list(symbols_in((x.blocks, x.sizes, x.conditions) for _, x in self.versions))

    def source(self) -> str:
        return "\n".join(function.text for _, function in self.versions)

    def enqueue(self, commands: CommandList, operands: Sequence[Address], scratch: Address | None) -> None:
        tensors = [*operands[:-1], *(commands.address([x.handle]) for x in self.weights), operands[-1]]
        commands.first_of(
            [(x.conditions, partial(module.enqueue, commands, x, tensors)) for module, x in self.versions]
        )
