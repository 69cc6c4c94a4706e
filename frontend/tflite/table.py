"""The table of operators, and what their functions are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Encoding
from rabbet.frontend.stages import concrete
from rabbet.frontend.tflite.model import MAX_ELEMENTS, Operator, Options, Subgraph, Tensor
from rabbet.graph import DType, ModelError, require

if TYPE_CHECKING:
    from rabbet.frontend.tflite.builder import Builder

Function: TypeAlias = Callable[..., Any]
"""Takes a `Call` and the inputs, with None for those left out. Gives an array, or a sequence of them."""

Decorated = TypeVar("Decorated", bound=Function)

# Converters leave stale shapes in files, so a tensor of up to this many elements may differ from its declaration.
_ALWAYS_PLAUSIBLE = 2**24


@dataclass
class Entry:
    """How an operator is built. One with neither `quantized` nor `moves` is computed in float32, between encodings."""

    plain: Function
    moves: bool = False
    """`plain` serves quantised tensors too, as it only moves or picks their elements."""
    quantized: Function | None = None
    """Serves calls with quantised operands, which it is given as `Quantized`."""


OPERATORS: dict[str, Entry] = {}


def operator(*names: str, moves: bool = False) -> Callable[[Decorated], Decorated]:
    """Let the decorated function build these operators."""

    def register(function: Decorated) -> Decorated:
        OPERATORS.update({name: Entry(function, moves) for name in names})
        return function

    return register


def quantized(*names: str) -> Callable[[Decorated], Decorated]:
    """Let the decorated function build these operators where an operand is quantised."""

    def register(function: Decorated) -> Decorated:
        for name in names:
            OPERATORS[name].quantized = function
        return function

    return register


@dataclass(frozen=True)
class Call:
    """An operator that is being built."""

    operator: Operator
    subgraph: Subgraph
    builder: Builder

    @property
    def op(self) -> str:
        return self.operator.op

    @property
    def options(self) -> Options:
        return self.operator.options

    def input(self, position: int) -> Tensor:
        return self.subgraph.tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> Tensor:
        return self.subgraph.tensors[self.operator.outputs[position]]

    @property
    def dtype(self) -> DType:
        """The first output's."""
        dtype = self.output().dtype
        assert dtype is not None
        return dtype

    @property
    def encoding(self) -> Encoding:
        """The first output's."""
        if (encoding := self.output().encoding) is None:
            raise ModelError("its input is quantised, and its output has no scale")
        return encoding

    def assign(self, position: int, x: Array) -> None:
        """Give a new value to the variable that is this input."""
        self.builder.assign(self.input(position).name, x)

    def plausible(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape`, unless the file must be damaged to ask for such a tensor. Call this before making a large one."""
        require(all(n >= 0 for n in shape), f"the shape {tuple(shape)} has a negative extent")
        size = prod(max(n, 1) for n in shape)
        require(size <= MAX_ELEMENTS, f"the shape {tuple(shape)} has more elements than a TFLite tensor can")
        if size > _ALWAYS_PLAUSIBLE and self.builder.shapes_are_declared:
            ends = [self.subgraph.tensors[i] for i in (*self.operator.inputs[:1], *self.operator.outputs)]
            declared = max(prod(tensor.shape) if tensor.shape else MAX_ELEMENTS for tensor in ends)
            require(size <= 16 * declared, f"it needs the shape {tuple(shape)}, far beyond what the file declares")
        return tuple(shape)


def integers(x: Array) -> list[int]:
    """The elements of an operand that decides a shape."""
    require(x.dtype.kind in "iu", f"sizes and axes are integers, not {x.dtype}")
    return list(concrete(x).ravel().tolist())


def integer(x: Array) -> int:
    require(x.size == 1, f"a size or an axis is one integer, not of shape {x.shape}")
    return integers(x)[0]
