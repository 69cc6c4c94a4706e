"""Specs, tactics and algorithms: the terms in which the rest of the backend speaks.

A *spec* says as plain data what one library call or generated kernel computes. A *tactic* is one way to compute a
layer, as a few specs in order. An *algorithm* is one way to run a spec.

A spec names its operands by position, and the last one is its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf, nan
from typing import TYPE_CHECKING, Protocol, TypeAlias

from rabbet.backends.commands.lists import Address
from rabbet.graph import DType, Shape, Value
from rabbet.graph.attributes import Padding
from rabbet.lowering.sketches import Sketch

if TYPE_CHECKING:
    from rabbet.backends.cuda.driver import CudaCommandList

ALIGNMENT = 16
"""Every operand's address is a multiple of this, as the fastest kernels need."""


class OpType(Enum):
    """The operations that cuDNN's graphs are made of. The last five are the libraries' activations."""

    CONV = auto()
    MATMUL = auto()
    SUM = auto()
    MAX = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    EXP = auto()
    LOG = auto()
    CLIP = auto()
    GELU = auto()
    GELU_TANH = auto()
    SIGMOID = auto()
    SILU = auto()


@dataclass(frozen=True)
class Activation:
    """The function that ends a product's epilogue. Only a clip has bounds."""

    type: OpType
    low: float = -inf
    high: float = inf


RELU, GELU, GELU_TANH = Activation(OpType.CLIP, 0.0), Activation(OpType.GELU), Activation(OpType.GELU_TANH)

GEMM_ACTIVATIONS = (None, RELU, GELU_TANH)
"""The activations that a `GemmSpec` can have."""


@dataclass(frozen=True)
class GemmSpec:
    """cuBLASLt's `activation(scale * x @ y + bias + residual)`, on x, y, and whichever of the other two it has."""

    dtype: DType
    rows: int
    """The one size that may be open."""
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
    scale: float = 1.0
    widens: bool = False
    """Whether the addends and the result are float32, though the factors are halves."""

    @property
    def may_lose(self) -> float | None:
        """The special number that some of the library's kernels turn into 0: their ReLU does that to NaN."""
        return nan if self.activation == RELU else None


@dataclass(frozen=True)
class CudnnTensor:
    """A tensor of a cuDNN graph: part of an operand, a scalar, or neither, if it never reaches memory."""

    number: int
    dtype: DType
    shape: Shape
    strides: Shape
    operand: int | None = None
    offset: int = 0
    """Where the tensor starts in its operand. This and the strides count elements."""
    scalar: float | None = None


@dataclass(frozen=True)
class Window:
    """How a convolution's filters move over its input."""

    strides: Shape
    padding: Padding
    dilation: Shape


@dataclass(frozen=True)
class CudnnOperation:
    """A node of a cuDNN graph."""

    type: OpType
    inputs: tuple[CudnnTensor, ...]
    output: CudnnTensor
    detail: Window | Activation | None = None


@dataclass(frozen=True)
class CudnnSpec:
    """A cuDNN graph."""

    operations: tuple[CudnnOperation, ...]
    tensor_cores: bool
    """False for true float32, since tensor cores would round it to TF32."""

    @property
    def may_lose(self) -> float | None:
        """The special number that some kernels turn into 0: NaN in a clip, or -inf in a convolution without one."""
        if any(step.type is OpType.CLIP for step in self.operations):
            return nan
        return -inf if {step.type for step in self.operations} - {OpType.ADD} == {OpType.CONV} else None

    @property
    def tensors(self) -> list[CudnnTensor]:
        return list(dict.fromkeys(x for step in self.operations for x in (*step.inputs, step.output)))


@dataclass(frozen=True)
class ElementwiseSpec:
    """A generated kernel, for what a library call needs done before it or leaves undone."""

    sketch: Sketch
    """Nodes without an anchor. The operands are the sketch's inputs, its weights and its output."""


LibrarySpec: TypeAlias = GemmSpec | CudnnSpec
Spec: TypeAlias = LibrarySpec | ElementwiseSpec


@dataclass(frozen=True)
class Tactic:
    """One way to compute a layer: specs, each with its operands, in order."""

    name: str
    """What tuning records and reports call the tactic."""
    steps: Sequence[tuple[Spec, Sequence[Value]]]
    timed: int
    """How many of the library's algorithms are timed, when no tuning record says which is best."""

    @property
    def library_call(self) -> tuple[LibrarySpec, Sequence[Value]] | None:
        """The step that calls a library. A tactic without one is a single generated kernel."""
        return next(((spec, values) for spec, values in self.steps if not isinstance(spec, ElementwiseSpec)), None)


class Algorithm(Protocol):
    """A spec made ready to run: a cuBLASLt algorithm, a cuDNN execution plan or a compiled kernel. It pickles."""

    @property
    def workspace(self) -> int:
        """The bytes of scratch memory that a launch needs."""

    def enqueue(self, commands: "CudaCommandList", operands: Sequence[Address], workspace: Address) -> None:
        """Write the algorithm's launch on these operands."""
