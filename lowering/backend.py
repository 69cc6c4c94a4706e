"""What lowering asks of a backend: which nodes it takes, and kernels for a region of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Protocol, TypeAlias

from rabbet.graph import Composite, DType, Graph, Node, Value
from rabbet.graph.dims import Symbol
from rabbet.lowering.views import needs_no_backend

Handle: TypeAlias = Any
"""A dense, row-major tensor in some memory space, as that space's own array type: for the host, a NumPy array."""

Choice: TypeAlias = Mapping[str, Any]
"""One way to build a kernel, as plain JSON data."""


class Fit(IntEnum):
    NO = 0
    CAN = 1
    WELL = 2


@dataclass(frozen=True)
class Claim:
    """A backend's answer about a group. Anything short of `WELL` comes with a reason."""

    fit: Fit
    reason: str = ""
    nodes: int = 0
    """How many of the group's nodes it takes, from the first."""


class Code(ABC):  # noqa: B024
    """What runs a kernel. It is immutable, is shared between threads, and pickles."""

    allocates: ClassVar[bool] = False
    """Whether it allocates its own outputs."""

    def source(self) -> str | None:
        """The generated source, where there is any."""
        return None


class Fills(Code):
    """Code that writes into the handles that it is given. No output overlaps an input."""

    @abstractmethod
    def bind(
        self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: Any
    ) -> Callable[[], object]:
        """A function that launches the kernel on these handles. Binding is cheap, as it may happen on every call."""


class Returns(Code):
    """Code that allocates its own outputs. They are writable, and share memory with nothing else."""

    allocates = True

    @abstractmethod
    def __call__(self, inputs: Sequence[Handle], stream: Any) -> Sequence[Handle]: ...


class Open(Code):
    """Code for a graph with open sizes."""

    @property
    @abstractmethod
    def symbols(self) -> Sequence[Symbol]:
        """Those that it depends on."""

    @abstractmethod
    def at(self, sizes: Mapping[Symbol, int]) -> Fills | Returns:
        """The code for one value of each symbol."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Its handles are those of `graph`'s inputs and outputs; the constants are the code's own affair."""

    name: str
    graph: Graph
    code: Fills | Returns | Open
    scratch: int = 0
    """Bytes of working memory, which hold nothing from one launch to the next."""
    tuning_key: str | None = None
    """Names the computation and the device in tuning records, if the kernel has variants."""
    updates: Value | None = None
    """For a kernel that writes only part of its output: the operand whose elements the output must start with."""


@dataclass(frozen=True, eq=False)
class View:
    """A tensor that needs no kernel: its bytes are those of `graph`'s one input, from `offset` on."""

    graph: Graph
    offset: int = 0

    @property
    def base(self) -> Value:
        return self.graph.inputs[0]

    @property
    def value(self) -> Value:
        return self.graph.outputs[0]


class Trials(Protocol):
    """How the tuning of one kernel stands. It changes as each variant is tried."""

    @property
    def level(self) -> str:
        """How thorough it is: "rapid", "normal" or "exhaustive"."""

    @property
    def best(self) -> Choice:
        """The fastest variant so far. It is empty while none has beaten the backend's own choice."""

    @property
    def latest(self) -> float:
        """The seconds that the latest variant took: infinite if it was wrong, or had been tried by an earlier run."""


class Backend(ABC):
    """A table of operators and a compiler. Making one is cheap: it imports its stack only when it is asked to work."""

    name: ClassVar[str]
    space_name: ClassVar[str] = "host"
    alignment: ClassVar[int] = 1
    """The bytes to which a tensor's address must be aligned for the kernels to use it in place, beyond its dtype's."""
    overhead: ClassVar[float] = 1e-6
    """Roughly, the seconds that it costs to enter a region."""
    throughput: ClassVar[float] = 0.0
    """Roughly, operations a second. A backend that leaves it at 0 is never given a neighbour's island."""
    takes_open_sizes: ClassVar[bool] = False
    """Whether its regions may have symbols in their shapes. Otherwise each is compiled for the sizes of each call."""
    leaves_control_flow: ClassVar[bool] = False
    """Whether a loop or a branch that it takes becomes steps of the plan, with kernels for the nodes inside."""

    updates_in_place: ClassVar[bool] = False
    """Whether its scatters are kernels with `updates`, so that a plan may let them change state where it lies."""

    def takes_whole(self, node: Node) -> bool:
        """Whether it has something better for this layer than the expansion. Such a layer has no run-time indices."""
        return False

    def gains_by(self, product: Node, half: DType) -> bool:
        """Whether a product is faster in a half type than in float32. If not, a reduced precision leaves it alone."""
        return True

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why it cannot run this primitive, or this layer that it takes whole; None if it can."""

    def claim(self, group: Sequence[Node]) -> Claim:
        """Its answer about an anchor with its epilogue, or a lone node. By default it does well all that it can do."""
        for taken, node in enumerate(group):
            if (reason := self.deep_refusal(node)) is not None:
                return Claim(Fit.WELL, nodes=taken) if taken else Claim(Fit.NO, reason)
        return Claim(Fit.WELL, nodes=len(group))

    def prologues(self, node: Node) -> Iterable[Sequence[Node]]:
        """Chains of nodes before an anchor, nearest first, that its kernel does for nothing as it reads."""
        return ()

    def leaves_to_plan(self, node: Node) -> bool:
        """Whether a node is a loop or a branch that becomes steps. One that computes sizes has to."""
        return bool(node.subgraphs) and (self.leaves_control_flow or node.binds_sizes)

    def deep_refusal(self, node: Node) -> str | None:
        """`refusal`, through the expansion of a layer that it does not take whole."""
        if bodies := node.subgraphs.values():
            inner = (x for body in bodies for x in body.nodes if not needs_no_backend(x))
            if not self.leaves_to_plan(node):
                return self.refusal(node)
            # No other backend could compile it whole, so what this one refuses in it is placed like any layer.
            return None if node.has_open_sizes else next(filter(None, map(self.deep_refusal, inner)), None)
        if not isinstance(node.op, Composite) or self.takes_whole(node):
            return self.refusal(node)
        expansion = Graph(node.inputs, tuple(node.op.expand(node)))
        return next(filter(None, map(self.deep_refusal, expansion.nodes)), None)

    @abstractmethod
    def compile(self, region: Graph) -> Sequence[Kernel | View]:
        """Kernels that give the region's outputs, in running order. Their graphs are views of the region's nodes.

        The region holds primitives, and layers that the backend takes whole. Its inputs and outputs are distinct, and
        none is a constant or is empty.
        """

    def compile_all(self, regions: Sequence[Graph]) -> Sequence[Sequence[Kernel | View]]:
        """`compile` for each of a plan's regions. A backend that gains by seeing them together says so here."""
        return [self.compile(region) for region in regions]

    def chain(self, launches: Sequence[Callable[[], object]]) -> Callable[[], object]:
        """One function that launches several of its bound kernels in order."""

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def variants(self, kernel: Kernel, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        """Other ways to build a kernel that has a tuning key, likeliest first, for a tuning run to check and time."""
        return iter(())
