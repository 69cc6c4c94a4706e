"""Index arithmetic that knows its bounds.

An index is a sum of atoms times integers. Because bounds are known, the divisions that reshapes bring cancel or shrink,
conditions on padding are decided while the kernel is written, and a vector access is seen to be contiguous.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import gcd, prod
from operator import and_
from typing import Any, TypeAlias

from rabbet.graph import Shape, dims
from rabbet.graph.conditions import provably
from rabbet.graph.dims import estimate, exact_quotient, is_open


@dataclass(frozen=True, eq=False)
class Variable:
    """An integer that is known at run time: a loop counter, an extent, or an index read from a tensor."""

    expr: Any
    low: int
    high: int
    varies_by_lane: bool = False


@dataclass(frozen=True)
class Lane:
    """The position within a vector. An index that holds it stands for a vector of indices."""

    lanes: int
    low = 0
    varies_by_lane = True

    @property
    def high(self) -> int:
        return self.lanes - 1


@dataclass(frozen=True)
class Division:
    """The quotient or the remainder of an index that is never negative."""

    dividend: Index
    divisor: int
    remainder: bool

    @property
    def low(self) -> int:
        return (
            0
            if self.remainder
            else max(dims.lower_bound(self.dividend.low), 0) // max(dims.upper_bound(self.divisor), 1)
        )

    @property
    def high(self) -> int:
        return self.divisor - 1 if self.remainder else dims.divide(self.dividend.high, self.divisor)

    @property
    def varies_by_lane(self) -> bool:
        return self.dividend.varies_by_lane


Atom: TypeAlias = Variable | Lane | Division


class Index:
    def __init__(self, offset: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.offset, self.terms = offset, terms or {}

    @staticmethod
    def of(x: IndexLike | Atom) -> Index:
        if isinstance(x, Index):
            return x
        if isinstance(x, Variable | Lane | Division):
            is_fixed = not (is_open(x.low) or is_open(x.high)) and x.low == x.high
            return Index(x.low) if is_fixed else Index(0, {x: 1})
        return Index(x if is_open(x) else int(x))

    @cached_property
    def low(self) -> int:
        return self.offset + sum(_end(atom, k, dims.minimum) for atom, k in self.terms.items())

    @cached_property
    def high(self) -> int:
        return self.offset + sum(_end(atom, k, dims.maximum) for atom, k in self.terms.items())

    @cached_property
    def varies_by_lane(self) -> bool:
        return any(atom.varies_by_lane for atom in self.terms)

    @property
    def variables(self) -> set[Atom]:
        return {x for atom in self.terms for x in (atom.dividend.variables if isinstance(atom, Division) else [atom])}

    def as_ramp(self) -> tuple[Index, int, int] | None:
        """The first lane's index, the step from lane to lane, and the number of lanes; None if the steps are uneven."""
        varying = [atom for atom in self.terms if atom.varies_by_lane]
        if not varying:
            return self, 0, 1
        if len(varying) > 1 or not isinstance(lane := varying[0], Lane):
            return None
        return self - Index.of(lane) * self.terms[lane], self.terms[lane], lane.lanes

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for atom, k in other.terms.items():
            if total := terms.pop(atom, 0) + k:
                terms[atom] = total
        for atom, k in terms.items():
            # x // d * d + x % d is x.
            if isinstance(atom, Division) and atom.remainder:
                quotient = Division(atom.dividend, atom.divisor, remainder=False)
                if quotient in terms and provably(terms[quotient] == k * atom.divisor):
                    del terms[atom], terms[quotient]
                    return Index(self.offset + other.offset, terms) + atom.dividend * k
        return Index(self.offset + other.offset, terms)

    def __mul__(self, factor: int) -> Index:
        return Index(self.offset * factor, {atom: k * factor for atom, k in self.terms.items() if factor})

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if provably(rest.high < divisor):
            return whole, rest
        # If rest is g * coarse + fine with fine < g, for a g that divides the divisor, only coarse has to be divided.
        factors = dict.fromkeys(_common_factor(k, divisor) for k in rest.terms.values())
        for g in sorted((g for g in factors if estimate(g) > 1), key=estimate, reverse=True):
            coarse, fine = rest._split(g)
            if provably(fine.high < g) and (remaining := exact_quotient(divisor, g)):
                quotient, remainder = divmod(coarse, remaining)
                return whole + quotient, remainder * g + fine
        return whole + Index.of(Division(rest, divisor, False)), Index.of(Division(rest, divisor, True))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that this is `whole * divisor + rest`, and rest's least value is in [0, divisor)."""
        whole = {atom: times for atom, k in self.terms.items() if (times := exact_quotient(k, divisor))}
        rest = Index(self.offset, {atom: k for atom, k in self.terms.items() if atom not in whole})
        carry = dims.divide(rest.low, divisor)
        if is_open(carry) and provably(rest.low >= 0):
            carry = exact_quotient(rest.low, divisor) or 0
        return Index(carry, whole), rest - carry * divisor

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and provably(self.offset == other.offset) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.offset, frozenset(self.terms.items())))


def _end(atom: Atom, factor: int, pick: Callable[[int, int], int]) -> int:
    """The least or the greatest value of a term. An atom's bounds may cross where its code does not run."""
    if (rises := provably(factor >= 0)) or provably(factor <= 0):
        return factor * (atom.high if rises is (pick is dims.maximum) else atom.low)
    return pick(factor * atom.low, factor * atom.high)


def _common_factor(x: int, y: int) -> int:
    """The atoms and the number that divide every term of both."""
    terms = [*dims.terms_of(x), *dims.terms_of(y)]
    if is_open(x) and provably(x >= 0) and exact_quotient(y, x):
        return x
    shared = reduce(and_, (Counter(monomial) for monomial, _ in terms))
    return prod((atom.dim for atom in shared.elements() if atom.bounds[0] >= 0), start=gcd(*(k for _, k in terms)))


IndexLike: TypeAlias = Index | int
Position: TypeAlias = tuple[Index, ...]
"""An element of a tensor, or a vector of them: an index for each axis."""

ZERO = Index(0)


def lane(lanes: int) -> Index:
    return Index.of(Lane(lanes))


def flatten(position: Iterable[IndexLike], shape: Sequence[int]) -> Index:
    """The row-major offset of a position."""
    offset = ZERO
    for index, extent in zip(position, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten(offset: Index, shape: Sequence[int]) -> Position:
    """The position at a row-major offset. The first extent above 1 is not used, so it may differ from call to call."""
    position = [ZERO] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1 and extent != 0]
    for axis in reversed(axes[1:]):
        offset, position[axis] = divmod(offset, shape[axis])
    if axes:
        position[axes[0]] = offset
    return tuple(position)


def stretch(position: Position, shape: Shape) -> Position:
    """The position in an operand whose extents of 1 stretch."""
    return tuple(ZERO if extent == 1 else index for index, extent in zip(position, shape, strict=True))
