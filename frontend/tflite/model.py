"""What a TFLite file says, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rabbet.frontend.nn.quantized import Encoding
from rabbet.graph import DType, Shape, Value

MAX_ELEMENTS = 2**31 - 1
"""The format counts a tensor's elements in an int32."""


@dataclass(frozen=True)
class Tensor:
    """A tensor's declaration. Names are unique in a file."""

    name: str
    type: str
    """The schema's name for the type, such as "FLOAT32"."""
    dtype: DType | None
    """None for a type that arrays cannot hold."""
    shape: Shape
    open_axes: frozenset[int]
    encoding: Encoding | None
    data: Value | None
    is_variable: bool


class Options(dict[str, Any]):
    """An operator's options, under the schema's names. Those that a file leaves out are 0, as in LiteRT."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name, 0)


@dataclass(frozen=True)
class Operator:
    """One use of an operator. Tensors are indices into the subgraph's, and -1 is an input that is left out."""

    name: str
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Options
    custom_options: bytes | None
    """None for a builtin operator."""

    @property
    def subgraphs(self) -> list[int]:
        """The subgraphs that it calls."""
        return [index for option, index in self.options.items() if option.endswith("subgraph_index")]


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, and its input and output tensors by the names that callers use."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, Signature]
