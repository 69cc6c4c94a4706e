"""What is known about the bytes and halves in a thread's registers.

A GPU computes in 32 bits. Getting bytes out of words and back into them can take longer than a convolution's sums do,
so these expressions remember where they came from.
"""

from dataclasses import dataclass, field
from typing import Self

from rabbet.backends.tvm.expr import Expr
from rabbet.graph import DType

BYTES = ("int8", "uint8")


@dataclass(frozen=True, eq=False)
class Byte(Expr):
    """An int8 or a uint8, with the int32 of the same value."""

    wide: Expr = field(kw_only=True)
    unclamped: Expr | None = field(default=None, kw_only=True)
    """The int32 that was saturated to give the byte, if any. One instruction saturates and packs two of those."""

    @classmethod
    def of(cls, wide: Expr, dtype: str, unclamped: Expr | None = None) -> Self:
        """The byte for a named int32 that the type can hold."""
        return cls(wide.astype(dtype).tir, dtype, is_named=True, wide=wide, unclamped=unclamped)

    def astype(self, dtype: str) -> Expr:
        return self if dtype == self.dtype else self.wide.astype(dtype)


@dataclass(frozen=True, eq=False)
class Half(Expr):
    """A float32 that was widened from a half, whose bits can be stored again as they are."""

    stored: Expr = field(kw_only=True)
    source: DType = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Clamped(Expr):
    """An int32 that is `source`, kept between two numbers."""

    source: Expr = field(kw_only=True)
    low: int = field(kw_only=True)
    high: int = field(kw_only=True)
