"""The code of a generated kernel: its compiled versions, of which a call's sizes choose one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from rabbet.backends.base import Weight
from rabbet.backends.commands.lists import Address, CommandList
from rabbet.backends.commands.stack import DeviceCode
from rabbet.backends.tvm.gpu.target import Function
from rabbet.graph.dims import Symbol, symbols_in


class Module(Protocol):
    """Functions that were compiled together, as something that pickles."""

    def enqueue(self, commands: Any, function: Function, tensors: Sequence[Address]) -> None: ...


class Version(NamedTuple):
    module: Module
    function: Function

    def with_sizes(self, sizes: Mapping[Symbol, int]) -> "Version":
        return Version(self.module, self.function.with_sizes(sizes)) if sizes else self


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
