"""What a TFLite file says, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rabbet.frontend.nn.quantized import Encoding
from rabbet.frontend.tflite.storage import Sparsity
from rabbet.graph import DType, Shape, Value

MAX_ELEMENTS = 2**31 - 1
"""The format counts a tensor's elements in an int32."""


@dataclass(frozen=True)
class Blocks:
    """How a tensor is quantised in blocks. Its scales and zero points are other tensors of its subgraph."""

    scales: int
    zero_points: int | None
    shape: Shape
    is_by_size: bool
    """Whether the file gives only the size of a block along the last axis, which is the older form."""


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
    blocks: Blocks | None
    data: Value | None
    is_variable: bool
    unknown: tuple[str, ...]
    """What the file says of it that rabbet does not know, in words."""
    label: str
    """Its name as the file writes it, which may be empty or another's too."""
    sparsity: Sparsity | None
    """How the file stores `data`, which is dense."""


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
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Options
    options_table: str | None
    """The schema's name for the table that the options come from, such as "Conv2DOptions"."""
    given_options: frozenset[str]
    """The options that differ from their defaults."""
    custom_options: bytes | None
    """None for a builtin operator."""
    unknown: tuple[str, ...]
    """What the file says of it that the reader could not read, in words."""

    @property
    def is_custom(self) -> bool:
        return self.custom_options is not None

    @property
    def subgraphs(self) -> list[int]:
        """The subgraphs that it calls."""
        single = [index for option, index in self.options.items() if option.endswith("subgraph_index")]
        return [*single, *self.options.get("branch_subgraph_indices", ())]


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    unknown: tuple[str, ...]
    """What the file says of it that rabbet does not know, in words."""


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
    metadata: Mapping[str, str | bytes]
    digests: tuple[str, ...]
    """A hash of the file, and of each that holds external buffers."""
    files: tuple[Path, ...]
    """Those that hold external buffers."""
    is_resized: bool = False
    """Whether it is built for inputs of other shapes than it declares."""

    @cached_property
    def has_fixed_shapes(self) -> bool:
        return not (self.is_resized or any(x.open_axes for subgraph in self.subgraphs for x in subgraph.tensors))
