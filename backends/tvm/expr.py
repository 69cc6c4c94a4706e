"""Scalar and vector expressions of TVM's IR, with Python's operators.

TVM's own operators fold `x * 0` and the like, which loses NaN, so the nodes are made directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rabbet.backends.tvm.stack import tirx


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def bits(dtype: str) -> int:
    return int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz"))


@dataclass(frozen=True, eq=False)
class Expr:
    """A Python number beside an expression takes its dtype, and a scalar beside a vector is repeated."""

    tir: Any
    dtype: str
    lanes: int = 1
    is_literal: bool = False
    is_named: bool = False
    """Whether it is computed already, so that using it twice costs nothing."""

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_signed(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def number(self) -> float | None:
        """The value of a scalar literal."""
        return self.tir.value if isinstance(self.tir, tirx.IntImm | tirx.FloatImm) else None

    def like(self, other: Operand) -> Expr:
        return other if isinstance(other, Expr) else literal(other, self.dtype)

    def spread(self, lanes: int) -> Expr:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"a vector of {self.lanes} lanes meets one of {lanes}"
        return Expr(tirx.Broadcast(self.tir, lanes), self.dtype, lanes, self.is_literal)

    def astype(self, dtype: str) -> Expr:
        """C's conversion: a float that the integer type cannot hold gives anything."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.equals(0).negated()
        if self.dtype == "bool":
            return select(self, literal(1, dtype), literal(0, dtype))
        return Expr(tirx.Cast(vector_type(dtype, self.lanes), self.tir), dtype, self.lanes)

    def view(self, dtype: str) -> Expr:
        """The same bits as another dtype, in as many lanes as they fill."""
        if dtype == self.dtype:
            return self
        if self.is_literal and not self.is_float and dtype.removeprefix("u") == self.dtype.removeprefix("u"):
            return self.astype(dtype)
        lanes = self.lanes * bits(self.dtype) // bits(dtype)
        return Expr(tirx.reinterpret(vector_type(dtype, lanes), self.tir), dtype, lanes)

    def pick(self, lanes: Sequence[int]) -> Expr:
        """A vector of some of the lanes, or a scalar of one."""
        return shuffle([self], lanes)

    def _binary(self, node: Any, other: Operand, dtype: str | None = None) -> Expr:
        left, right = aligned(self, self.like(other))
        if _would_be_folded(node, left.tir, right.tir):
            right = Expr(tirx.Cast(right.dtype, right.tir), right.dtype)
        return Expr(node(left.tir, right.tir), dtype or self.dtype, left.lanes)

    def __add__(self, other: Operand) -> Expr:
        return self._binary(tirx.Add, other)

    def __sub__(self, other: Operand) -> Expr:
        return self._binary(tirx.Sub, other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self._binary(tirx.Mul, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Expr:
        """On integers it rounds towards zero."""
        return self._binary(tirx.Div, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Expr:
        """What `/` leaves of an integer."""
        return self._binary(tirx.Mod, other)

    def __lshift__(self, other: Operand) -> Expr:
        return self._binary(tirx.LShift, other)

    def __rshift__(self, other: Operand) -> Expr:
        return self._binary(tirx.RShift, other)

    def __and__(self, other: Operand) -> Expr:
        return self._binary(tirx.And if self.dtype == "bool" else tirx.BitwiseAnd, other)

    def __or__(self, other: Operand) -> Expr:
        return self._binary(tirx.Or if self.dtype == "bool" else tirx.BitwiseOr, other)

    def __xor__(self, other: Operand) -> Expr:
        if self.dtype == "bool":
            return (self | other) & (self & other).negated()
        return self._binary(tirx.BitwiseXor, other)

    def negated(self) -> Expr:
        """Every bit inverted."""
        return Expr((tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)(self.tir), self.dtype, self.lanes)

    def equals(self, other: Operand) -> Expr:
        return self._binary(tirx.EQ, other, "bool")

    def __lt__(self, other: Operand) -> Expr:
        return self._binary(tirx.LT, other, "bool")

    def __le__(self, other: Operand) -> Expr:
        return self._binary(tirx.LE, other, "bool")

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other)._binary(tirx.LT, self, "bool")

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other)._binary(tirx.LE, self, "bool")

    def at_least(self, bound: Operand) -> Expr:
        """The greater of the two. A NaN here stays; one in `bound` is lost."""
        return select(self < bound, self.like(bound), self)

    def at_most(self, bound: Operand) -> Expr:
        """The lesser of the two. A NaN here stays; one in `bound` is lost."""
        return select(self > bound, self.like(bound), self)


Operand: TypeAlias = Expr | int | float


def _would_be_folded(node: Any, left: Any, right: Any) -> bool:
    """Whether TVM's printer would work out an operation on numbers that it raises on: one that wraps, or `x / 0`."""
    if node in (tirx.Div, tirx.Mod):
        return isinstance(right, tirx.IntImm | tirx.FloatImm) and not right.value
    return node in (tirx.LShift, tirx.RShift) and isinstance(left, tirx.IntImm) and isinstance(right, tirx.IntImm)


def literal(number: float, dtype: str) -> Expr:
    if dtype == "uint64" and number >= 2**63:
        return literal(int(number) - 2**64, "int64").view(dtype)
    tir = tirx.FloatImm(dtype, float(number)) if dtype.startswith("float") else tirx.IntImm(dtype, int(number))
    return Expr(tir, dtype, is_literal=number == number)


def aligned(*operands: Expr) -> list[Expr]:
    """The operands, all with the same number of lanes."""
    lanes = max(x.lanes for x in operands)
    return [x.spread(lanes) for x in operands]


def select(condition: Expr, then: Expr, otherwise: Operand) -> Expr:
    """Both alternatives are computed."""
    condition, then, other = aligned(condition, then, then.like(otherwise))
    return Expr(tirx.Select(condition.tir, then.tir, other.tir), then.dtype, then.lanes)


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Some lanes of the vectors, laid end to end."""
    if len(vectors) == 1 and list(lanes) == list(range(vectors[0].lanes)):
        return vectors[0]
    indices = [tirx.IntImm("int32", lane) for lane in lanes]
    return Expr(tirx.Shuffle([x.tir for x in vectors], indices), vectors[0].dtype, len(lanes))


def call(name: str, dtype: str, *arguments: Expr) -> Expr:
    """Call a scalar function of the target's library that has no side effects."""
    return Expr(tirx.call_pure_extern(dtype, name, *(x.tir for x in arguments)), dtype)
