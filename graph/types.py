"""What is known about a tensor: exactly, inside a graph, and as declared, at a network's edge."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

from rabbet.graph import dims
from rabbet.graph.conditions import assume
from rabbet.graph.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
"""An extent is an int, or an open size: a `dims.Dim`."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> "TensorType":
        return TensorType(shape, self.dtype)

    def with_dtype(self, dtype: DType) -> "TensorType":
        return TensorType(self.shape, dtype)

    def with_sizes(self, sizes: Mapping[dims.Symbol, int]) -> "TensorType":
        return TensorType(dims.substitute(self.shape, sizes), self.dtype)

    @property
    def is_open(self) -> bool:
        return dims.is_open(*self.shape)

    def matches(self, other: "TensorType") -> bool:
        """Whether they are equal, taking it that open sizes which are written differently are so by some guard."""
        pairs = zip(self.shape, other.shape, strict=False)
        alike = self.dtype == other.dtype and self.ndim == other.ndim
        return alike and all(dims.is_open(m, n) or m == n for m, n in pairs)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, with one scale, or one for each index along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class Spec:
    """An input or output as a network declares it.

    An open dimension is its name, or None. `shape` and `dtype` are None where the network does not say.
    """

    name: str
    shape: tuple[int | str | None, ...] | None = None
    dtype: DType | None = None
    quantization: Quantization | None = None

    @property
    def is_fixed(self) -> bool:
        return self.dtype is not None and self.shape is not None and all(isinstance(n, int) for n in self.shape)

    def admits(self, shape: Shape) -> bool:
        """Whether a tensor of this shape fits."""
        if self.shape is None:
            return True
        pairs = zip(shape, self.shape, strict=False)
        return len(shape) == len(self.shape) and assume(*[got == want for got, want in pairs if isinstance(want, int)])

    def __str__(self) -> str:
        extents = "..." if self.shape is None else ", ".join("?" if n is None else str(n) for n in self.shape)
        return f"{'any' if self.dtype is None else self.dtype.name}[{extents}]"
