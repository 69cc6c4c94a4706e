"""The attributes of operators: a frozen class for each set of them, which the operators that have that set share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, dataclass_transform

from rabbet.graph.conditions import Guard
from rabbet.graph.dims import Symbol
from rabbet.graph.dtypes import DType
from rabbet.graph.types import Shape

if TYPE_CHECKING:
    from rabbet.graph.ir import Graph

Padding: TypeAlias = tuple[tuple[int, int], ...]
Reducer: TypeAlias = Literal["sum", "prod", "max", "min"]
ScatterMode: TypeAlias = Literal["update", "add", "multiply", "max", "min"]


@dataclass_transform(frozen_default=True)
class Attributes(Mapping[str, Any]):
    """A node's attributes, as fields. They are also a mapping, so `**node.attrs` passes them on as keywords."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


class Plain(Attributes):
    """Of the operators that have none."""


class ToDType(Attributes):
    dtype: DType


class ToShape(Attributes):
    shape: Shape


class Axis(Attributes):
    axis: int


class Transpose(Attributes):
    axes: tuple[int, ...]


class Slice(Attributes):
    starts: Shape
    steps: tuple[int, ...]
    shape: Shape


class Pad(Attributes):
    padding: Padding


class Iota(Attributes):
    shape: Shape
    axis: int
    dtype: DType


class Sizes(Attributes):
    sizes: tuple[int, ...]
    shape: Shape
    dtype: DType


class Bind(Attributes):
    symbols: tuple[Symbol, ...]
    guards: tuple[Guard, ...]


class Count(Attributes):
    count: int


class Suppression(Attributes):
    most: int


class Scatter(Attributes):
    axis: int
    mode: ScatterMode


class Reduce(Attributes):
    reducer: Reducer
    axes: tuple[int, ...]


class ReduceAlong(Attributes):
    reducer: Reducer
    axis: int


class Fft(Attributes):
    axis: int
    inverse: bool


class Conv(Attributes):
    strides: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int


class WindowReduce(Attributes):
    reducer: Reducer
    window: Shape
    strides: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]


class Factorization(Attributes):
    full: bool


class Cond(Attributes):
    then: Graph
    otherwise: Graph


class Loop(Attributes):
    body: Graph


class Gelu(Attributes):
    approximate: bool


class LayerNorm(Attributes):
    epsilon: float


class GroupNorm(Attributes):
    groups: int
    axis: int
    """That of the channels."""
    axes: tuple[int, ...]
    """Those of the pixels."""
    epsilon: float


class Attention(Attributes):
    scale: float
    nan_to_zero: bool


class Blocks(Attributes):
    block: Shape


class BlockwiseMatmul(Attributes):
    bits: int
    block_size: int
    rounds: bool


class TopK(Attributes):
    k: int
    largest: bool


class FixedPoint(Attributes):
    roundings: Literal[1, 2]
