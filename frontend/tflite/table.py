"""The table of operators, and what their functions are given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Encoding, Quantized
from rabbet.frontend.sizes import sizes_of
from rabbet.frontend.tflite.model import MAX_ELEMENTS, Model, Operator, Options, Subgraph, Tensor
from rabbet.frontend.tflite.variables import Variables
from rabbet.graph import DType, ModelError, dims, require
from rabbet.graph.conditions import assume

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
    prescribed: Mapping[DType, tuple[float, int]] = field(default_factory=dict)
    """For some dtypes, the only scale and zero point that `quantized` can give. Others are computed in float32."""
    blockwise: Function | None = None
    """Serves calls whose weights are quantised in blocks, which it is given as `Blockwise`."""
    is_users: bool = False
    """`plain` stands for a function that a user registered."""


OPERATORS: dict[str, Entry] = {}

Entries: TypeAlias = Mapping[tuple[str, bool], Entry]
"""The entries that serve one file, by an operator's name and whether it is a custom one."""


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


def prescribe(name: str, **encodings: tuple[float, int]) -> None:
    """Say that an operator's integer arithmetic gives a fixed scale and zero point, for the dtypes that are named."""
    OPERATORS[name].prescribed = {np.dtype(dtype): encoding for dtype, encoding in encodings.items()}


def blockwise(name: str) -> Callable[[Decorated], Decorated]:
    """Let the decorated function build this operator where its weights are quantised in blocks."""

    def register(function: Decorated) -> Decorated:
        OPERATORS[name].blockwise = function
        return function

    return register


@dataclass(frozen=True)
class Call:
    """An operator that is being built."""

    operator: Operator
    subgraph: Subgraph
    model: Model
    variables: Variables
    invoke: Callable[[int, Sequence[Array]], list[Array]]
    """Builds the subgraph of this index on some inputs, and gives its outputs."""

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
        self.variables.assign(self.input(position).name, x)

    def plausible(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape`, unless the file must be damaged to ask for such a tensor. Call this before making a large one."""
        require(assume(*[n >= 0 for n in shape]), f"the shape {tuple(shape)} has a negative extent")
        count = prod(max(dims.lower_bound(n), 1) for n in shape)
        require(count <= MAX_ELEMENTS, f"the shape {tuple(shape)} has more elements than a TFLite tensor can")
        if count > _ALWAYS_PLAUSIBLE and self.model.has_fixed_shapes:
            ends = [self.subgraph.tensors[i] for i in (*self.operator.inputs[:1], *self.operator.outputs)]
            declared = max(prod(tensor.shape) if tensor.shape else MAX_ELEMENTS for tensor in ends)
            require(count <= 16 * declared, f"it needs the shape {tuple(shape)}, far beyond what the file declares")
        return tuple(shape)


def in_floats(function: Function, call: Call, *operands: Quantized | Array | None) -> Any:
    """What an operator's plain function gives for the real numbers of its operands, in its output's encoding."""
    result = function(call, *[x.real() if isinstance(x, Quantized) else x for x in operands])
    return result if call.output().encoding is None else call.encoding.quantize(result)


def sizes(x: Array) -> list[int]:
    """The elements of an operand that holds sizes or offsets. Those that depend on the call are open."""
    require(x.dtype.kind in "iu", f"sizes and axes are integers, not {x.dtype}")
    return sizes_of(x)


def size(x: Array) -> int:
    require(x.size == 1, f"a size or an axis is one integer, not of shape {x.shape}")
    return sizes(x)[0]


def integers(x: Array) -> list[int]:
    """As `sizes`, for what has to be numbers, such as axes."""
    return list(map(int, sizes(x)))


def integer(x: Array) -> int:
    return int(size(x))
