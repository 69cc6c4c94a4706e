"""Library calls as plain data. Planning makes them without a GPU, and the libraries' bindings build plans for them.

A call names its operands by position. The last one is its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import TYPE_CHECKING, Protocol, TypeAlias

from rabbet.graph import DType, Shape, Value
from rabbet.graph.attributes import Padding

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

ALIGNMENT = 16
"""Every operand's address is a multiple of this, as the fastest kernels need."""


@dataclass(frozen=True)
class Activation:
    name: str
    """One of clip, gelu, gelu_tanh, sigmoid and silu."""
    low: float = -inf
    high: float = inf


RELU = Activation("clip", 0.0)


@dataclass(frozen=True)
class Gemm:
    """cuBLASLt's `activation(x @ y + bias + residual)`, on x, y, and whichever of the other two it has."""

    dtype: DType
    rows: int
    depth: int
    columns: int
    batches: tuple[int, int] = (1, 1)
    """How many matrices x and y hold: as many, or one."""
    transposed: bool = False
    """Whether y is stored as `[columns, depth]`."""
    bias: bool = False
    residual: bool = False
    activation: Activation | None = None
    tf32: bool = False

    @property
    def may_lose(self) -> float | None:
        """The number that some of the library's kernels turn into another."""
        return nan if self.activation == RELU else None


@dataclass(frozen=True)
class Tensor:
    """A tensor of a cuDNN graph: part of an operand, a scalar, or neither, if it never reaches memory."""

    number: int
    dtype: DType
    shape: Shape
    strides: Shape
    operand: int | None = None
    offset: int = 0
    """Like the strides, in elements."""
    scalar: float | None = None


@dataclass(frozen=True)
class Window:
    strides: Shape
    padding: Padding
    dilation: Shape


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    detail: Window | Activation | None = None


@dataclass(frozen=True)
class Fusion:
    """A cuDNN graph."""

    operations: tuple[Operation, ...]
    tensor_cores: bool
    """False for true float32, since tensor cores would round it to TF32."""

    @property
    def may_lose(self) -> float | None:
        """Some kernels clip NaN. Some convolutions that have no activation clip at -inf instead, and give 0 for it."""
        if self.operations[-1].name == "clip":
            return nan
        return -inf if {step.name for step in self.operations} - {"add"} == {"conv"} else None

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(x for step in self.operations for x in (*step.inputs, step.output)))


@dataclass(frozen=True)
class Loop:
    """A generated kernel called `loop`, for what a library call needs done before it or leaves undone."""

    source: str
    threads: int


Call: TypeAlias = Gemm | Fusion | Loop


@dataclass(frozen=True)
class Recipe:
    """One way to compute a group: calls, each with its operands, in order."""

    name: str
    steps: Sequence[tuple[Call, Sequence[Value]]]
    trials: int
    """How many of the library's plans for it are timed, when no tuning record says which is best."""

    @property
    def main(self) -> tuple[Call, Sequence[Value]]:
        """The step that calls a library. A recipe that has none is one loop."""
        return next((step for step in self.steps if not isinstance(step[0], Loop)), self.steps[0])


class Plan(Protocol):
    """A call that is ready to be launched. It pickles."""

    @property
    def workspace(self) -> int: ...

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], object]: ...
