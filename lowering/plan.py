"""Plans: the launches and copies that run a program, and where each tensor's bytes lie. A plan holds no graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from rabbet.graph import Layer, NDArray, TensorType
from rabbet.lowering.backend import Fills, Returns
from rabbet.lowering.memory import Arena

HOST = "host"


@dataclass(eq=False)
class Buffer:
    """Bytes that hold a tensor and the views of it."""

    space: str
    type: TensorType
    slot: int | None = None
    """Its offset in the space's arena. A constant has none, nor has a buffer that a kernel allocates."""
    data: NDArray | None = None
    """A constant's elements."""
    alignment: int = 1
    """What the backends that use it ask of its address."""
    bound: bool = False
    """Whether some kernel is bound to its address, so that moving it has a cost."""


@dataclass(eq=False)
class Tensor:
    name: str
    type: TensorType
    buffer: Buffer
    offset: int = 0

    @property
    def space(self) -> str:
        return self.buffer.space


@dataclass(frozen=True, eq=False)
class Launch:
    """A step that runs a kernel."""

    name: str
    backend: str
    space: str
    code: Fills | Returns
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch: Tensor | None
    layers: tuple[Layer, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs, *([self.scratch] if self.scratch else []))


@dataclass(frozen=True, eq=False)
class Copy:
    """A step that copies a tensor: within one space, or between the host and a device."""

    source: Tensor
    target: Tensor
    reason: str

    @property
    def name(self) -> str:
        return f"copy {self.source.name}"

    @property
    def space(self) -> str:
        """The space whose stream does the work."""
        return self.source.space if self.target.space == HOST else self.target.space

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.target,)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.source, self.target


Step: TypeAlias = Launch | Copy


class Strategy(StrEnum):
    DIRECT = "direct"
    """The handle that was written is the one that is read."""
    IMPORT = "import"
    """The same bytes, seen by another stack."""
    COPY = "copy"


class Edge(NamedTuple):
    """How a tensor gets from the backend that writes it to one that reads it. Either may be the caller."""

    tensor: str
    source: str
    target: str
    strategy: Strategy
    bytes: int
    reason: str


class PlacedLayer(NamedTuple):
    """A layer that still runs. One that is split over backends is listed with the least preferred of them."""

    name: str
    op: str
    backend: str
    refused: Mapping[str, str]


class Port(NamedTuple):
    """Where a tensor enters or leaves a plan. It fills its buffer, which no other port has."""

    name: str
    tensor: Tensor
    backend: str


@dataclass(frozen=True, eq=False)
class Plan:
    """It reads and gives what its program does, in the same order."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    state_names: tuple[str, ...]
    checks: tuple[str, ...]
    structure: Any
    handed: tuple[int, ...]
    entries: tuple[tuple[Port, ...], ...]
    """For each tensor that it reads, a port in every space that needs it."""
    exits: tuple[Port, ...]
    steps: tuple[Step, ...]
    arenas: Mapping[str, Arena]
    layers: tuple[PlacedLayer, ...]
    edges: tuple[Edge, ...]
    warnings: tuple[str, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def backends(self) -> set[str]:
        return {launch.backend for launch in self.launches}
