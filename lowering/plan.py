"""Plans: compiled programs as plain data. Running, caching, explaining and drawing one are readers of this schema.

A plan holds no graph. Its sizes and offsets are ints, or expressions over symbols that `Bind` steps give values to.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from rabbet.graph import Layer, NDArray, Shape, TensorType, dims
from rabbet.graph.conditions import Guard
from rabbet.graph.dims import Symbol
from rabbet.graph.program import Caution, Role
from rabbet.lowering.backend import Code

HOST, CALLER = "host", "caller"


class Storage(StrEnum):
    """Where a buffer's bytes come from."""

    ARENA = "arena"
    CONSTANT = "constant"
    KERNEL = "kernel"
    """The kernel that writes it allocates it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes that hold a tensor and the views of it."""

    space: str
    nbytes: int
    storage: Storage = Storage.ARENA
    offset: int = 0
    """Where it starts in the arena of its space."""
    data: NDArray | None = None
    """A constant's elements."""
    alignment: int = 1
    """What the backends that use it ask of its address."""
    is_bound: bool = False
    """Whether some kernel is bound to its address, so that moving it has a cost."""
    is_topmost: bool = False
    """Whether it lies above the rest of its arena, which needs no room for it in a call that brings its own."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: TensorType
    space: str
    buffer: int
    """Its buffer's place in `Plan.buffers`."""
    offset: int = 0
    """Where it starts in that buffer."""


class _Step:
    """What every kind of step tells: the tensors that it reads and writes itself, and the steps that it holds."""

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def bodies(self) -> tuple[tuple["Step", ...], ...]:
        return ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.reads, *self.writes)


@dataclass(frozen=True, eq=False)
class Launch(_Step):
    """A step that runs a kernel."""

    name: str
    backend: str
    space: str
    code: int
    """Its code's place in `Plan.code`."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch: Tensor | None
    layers: tuple[Layer, ...]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return self.outputs

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs, *([self.scratch] if self.scratch else []))


@dataclass(frozen=True, eq=False)
class Copy(_Step):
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
    def reads(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Bind(_Step):
    """A step that gives symbols their values, and ends the run if one of its guards then fails."""

    symbols: tuple[Symbol, ...]
    source: Tensor | None
    """The values, as int64 in host memory. None for the step that binds the inputs' extents."""
    guards: tuple[Guard, ...]
    layers: tuple[Layer, ...] = ()
    space = HOST

    @property
    def name(self) -> str:
        return f"bind {', '.join(symbol.name for symbol in self.symbols)}"

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return () if self.source is None else (self.source,)


@dataclass(frozen=True, eq=False)
class Loop(_Step):
    """A step that repeats others for as long as a bool scalar is set."""

    flag: Tensor
    body: tuple["Step", ...]
    layers: tuple[Layer, ...]
    passes: int | None = None
    """How often that is, if it is known beforehand. A device need not be asked for the flag then."""
    name, space = "loop", HOST

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.flag,)

    @property
    def bodies(self) -> tuple[tuple["Step", ...], ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Branch(_Step):
    """A step that takes one of two lists of steps, by a bool scalar."""

    flag: Tensor
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    layers: tuple[Layer, ...]
    name, space = "branch", HOST

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.flag,)

    @property
    def bodies(self) -> tuple[tuple["Step", ...], ...]:
        return self.then, self.otherwise


Step: TypeAlias = Launch | Copy | Bind | Loop | Branch


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those that it holds."""
    for step in steps:
        yield step
        for body in step.bodies:
            yield from flattened(body)


class Port(NamedTuple):
    """Where a tensor enters or leaves a plan. The caller's fill their buffers, and share them with no other port.

    A state variable that is updated in place has one buffer for both of its ports.
    """

    role: Role
    name: str
    tensor: Tensor
    backend: str


class Offset(NamedTuple):
    """A buffer's place in an arena, where that depends on symbols: just above the highest of some others' ends."""

    symbol: Symbol
    ends: tuple[int, ...]


class Arena(NamedTuple):
    """The working memory that a plan needs in one space. With open sizes, for a typical call."""

    size: int
    peak: int
    """The most bytes that are live at once, which no packing can go below."""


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


class Domain(NamedTuple):
    """The calls that a plan is right for. A network's plans that are equally cautious share no call."""

    extents: Mapping[str, Shape]
    guards: tuple[Guard, ...]
    caution: Caution

    @property
    def is_open(self) -> bool:
        return any(dims.is_open(*shape) for shape in self.extents.values())

    def sizes(self, shapes: Mapping[str, Shape]) -> dict[Symbol, int] | None:
        """The values of the inputs' symbols in a call; None if its shapes do not fit."""
        sizes: dict[Symbol, int] = {}
        for name, extents in self.extents.items():
            for extent, n in zip(extents, shapes[name], strict=True):
                if not dims.lower_bound(extent) <= n <= dims.upper_bound(extent):
                    return None
                if isinstance(symbol := dims.sole_atom(extent), Symbol):
                    sizes[symbol] = n
        return sizes

    def admits(self, shapes: Mapping[str, Shape], computed: Mapping[str, int]) -> bool:
        """Whether no guard fails, as far as a call's shapes and some of its computed sizes, by name, can tell."""
        if (sizes := self.sizes(shapes)) is None:
            return False
        for condition, _ in self.guards:
            symbols = dims.symbols_in([condition.gap])
            sizes.update({x: computed[x.name] for x in symbols if x.name in computed})
            if symbols <= sizes.keys() and not dims.holds(condition, sizes):
                return False
        return True


@dataclass(frozen=True, eq=False)
class Plan:
    extents: Mapping[str, Shape]
    """By input name: for each axis, its fixed extent or a symbol of its own."""
    start: Bind
    """Binds those symbols, before anything else is done."""
    entries: tuple[Port, ...]
    """An input or a state variable has one in each space that reads it."""
    steps: tuple[Step, ...]
    exits: tuple[Port, ...]
    buffers: tuple[Buffer, ...]
    offsets: tuple[Offset, ...]
    """Each after those that it depends on."""
    arenas: Mapping[str, Arena]
    code: tuple[Code, ...]
    """The backends' own objects: the one part that is not plain data."""
    structure: Any
    """Output names nested in the tuples, lists and dicts that a positional call returns; None if flat."""
    caution: Caution
    layers: tuple[PlacedLayer, ...]
    edges: tuple[Edge, ...]
    notes: tuple[str, ...]
    """Why sizes that could have been open are fixed."""
    warnings: tuple[str, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in flattened(self.steps) if isinstance(step, Launch)]

    @cached_property
    def binds(self) -> list[Bind]:
        """`start`, and then those that bind computed sizes."""
        return [self.start, *(step for step in flattened(self.steps) if isinstance(step, Bind))]

    @property
    def backends(self) -> set[str]:
        return {launch.backend for launch in self.launches}

    @cached_property
    def domain(self) -> Domain:
        return Domain(self.extents, tuple(guard for bind in self.binds for guard in bind.guards), self.caution)

    @cached_property
    def in_place(self) -> Mapping[int, Port]:
        """By the buffer of an output: the input that it starts as a copy of, and that nothing reads afterwards.

        A caller may give one array for both. The copy is then idle, and only what changes is written.
        """
        inputs = {port.tensor.buffer: port for port in self.entries if port.role is Role.INPUT}
        names = Counter(port.name for port in inputs.values())
        unwritten = {port.tensor.buffer for port in self.exits if port.role is Role.OUTPUT}
        targets: dict[int, int] = {}
        # A run that computes sizes may have to start again.
        for step in self.steps if len(self.binds) == 1 else ():
            for inner in flattened([step]):
                for tensor in inner.reads:
                    targets.pop(tensor.buffer, None)
                if inner is step and isinstance(step, Copy) and step.target.buffer in unwritten:
                    port, is_whole = inputs.get(step.source.buffer), not (step.source.offset or step.target.offset)
                    if port and is_whole and names[port.name] == 1 and step.source.space == step.target.space:
                        targets[step.source.buffer] = step.target.buffer
                unwritten -= {tensor.buffer for tensor in inner.writes}
        return {target: inputs[source] for source, target in targets.items()}

    def values(self, sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """A value for each symbol, those of the offsets too: as `sizes` has it, or else a typical one."""
        values = {symbol: sizes.get(symbol, symbol.typical) for bind in self.binds for symbol in bind.symbols}
        for symbol, ends in self.offsets:
            values[symbol] = max(dims.substitute(ends, values))
        return values
