"""Open sizes: integer expressions over symbols, which stand in shapes for what only a call can tell.

A `Dim` is a sum of products of atoms, kept in one canonical form, so that sizes which are equal by algebra are equal as
objects. A result that depends on no symbol is a plain int. A `Dim` is annotated as the int that it stands for.

>>> n = Symbol("n", low=1).dim
>>> (2 * n + 1) // 2, (6 * n * n) // (3 * n), minimum(n, n + 1)
(n, 2 * n, n)

Comparing gives a bool where the symbols' ranges decide, and otherwise a `Condition`: see `conditions.py`.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from math import gcd, prod
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from rabbet.graph.conditions import Condition, Guard, Relation, Undecided, number_of

LARGEST = 2**31 - 1
"""The greatest extent that a symbol stands for, unless it says otherwise."""

MOST_TERMS, MOST_FACTORS = 4096, 10

F = TypeVar("F")


def _remembered(function: F) -> F:
    return cast(F, lru_cache(maxsize=2**14)(cast(Any, function)))


_LONGEST_FACTOR = 12
_PROOF_DEPTH, _PROOF_ATOMS, _PROOF_TERMS = 4, 3, 12


class _Atom:
    """Atoms are compared by their keys, which hold no `Dim`, so that comparing them asks nothing of a call."""

    @cached_property
    def key(self) -> tuple[object, ...]:
        return type(self), *(_key(getattr(self, name)) for name in type(self).__annotations__)

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Atom) and self._hash == other._hash and self.key == other.key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in type(self).__annotations__)

    @property
    def dim(self) -> int:
        return cast(int, Dim((((cast(Atom, self),), 1),)))


@dataclass(frozen=True, eq=False)
class Symbol(_Atom):
    """An extent of an input, or a number that the network computes."""

    name: str
    low: int = 0
    high: int = LARGEST
    """An int, or a size made of earlier symbols."""
    typical: int = 128
    """What costs are estimated with. It never comes from a call, so that no call changes what another computes."""

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return self.low, upper_bound(self.high)

    @property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Quotient(_Atom):
    """Floor division by a size that is not negative. Dividing by 0 gives 0."""

    dividend: int
    divisor: int

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [x // max(y, 1) for x, y in product(bounds(self.dividend), bounds(self.divisor))]
        ends += [0] * (lower_bound(self.divisor) < 1)
        return min(ends), max(ends)

    @cached_property
    def text(self) -> str:
        return f"({_bracketed(self.dividend)} // {_bracketed(self.divisor)})"


@dataclass(frozen=True, eq=False)
class Extreme(_Atom):
    """The lesser or the greater of two sizes."""

    is_max: bool
    first: int
    second: int

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = map(max if self.is_max else min, bounds(self.first), bounds(self.second))
        return low, high

    @cached_property
    def text(self) -> str:
        return f"{'max' if self.is_max else 'min'}({self.first}, {self.second})"


Atom: TypeAlias = Symbol | Quotient | Extreme
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


def _arithmetic(function: Callable[[int, int], int], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. Beside a float, a size has to be a number."""

    def apply(x: Any, y: Any) -> Any:
        if isinstance(x, _SIZES) and isinstance(y, _SIZES):
            return function(as_size(x), as_size(y))
        if isinstance(x, _NUMBERS) and isinstance(y, _NUMBERS):
            return plain(*(int(z) if isinstance(z, Dim) else z for z in (x, y)))
        return NotImplemented

    return apply, lambda x, y: apply(y, x)


def _comparison(relation: Relation, gap: Callable[[int, int], int], plain: Callable[[Any, Any], Any]) -> Any:
    return _arithmetic(lambda x, y: compared(gap(x, y), relation), plain)[0]


class Dim:
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(_key_of(terms))
        """Each product of atoms with its factor, the highest degree first, and so the constant last."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.terms,)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*({x} if isinstance(x, Symbol) else symbols_in(operands(x)) for x in self.atoms))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """With each atom as its least value plus an excess, terms cancel that plain intervals would count twice."""
        shifted: defaultdict[Monomial, int] = defaultdict(int)
        for monomial, factor in self.terms:
            for picks in product((False, True), repeat=len(monomial)):
                least = prod(atom.bounds[0] for atom, is_excess in zip(monomial, picks, strict=True) if not is_excess)
                shifted[tuple(atom for atom, pick in zip(monomial, picks, strict=True) if pick)] += factor * least
        base = shifted.pop((), 0)
        reach = [factor * prod(x.bounds[1] - x.bounds[0] for x in monomial) for monomial, factor in shifted.items()]
        return base + sum(min(x, 0) for x in reach), base + sum(max(x, 0) for x in reach)

    __add__, __radd__ = _arithmetic(lambda x, y: _add(x, y), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda x, y: _add(x, _multiply(y, -1)), operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda x, y: _multiply(x, y), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda x, y: _floor_divide(x, y), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda x, y: x - _floor_divide(x, y) * y, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda x, y: cast(int, int(x) / int(y)), operator.truediv)
    __pow__, __rpow__ = _arithmetic(lambda x, y: prod([x] * y) if y >= 0 else int(x) ** int(y), operator.pow)

    __ge__ = _comparison(Relation.NOT_NEGATIVE, lambda x, y: x - y, operator.ge)
    __gt__ = _comparison(Relation.NOT_NEGATIVE, lambda x, y: x - y - 1, operator.gt)
    __le__ = _comparison(Relation.NOT_NEGATIVE, lambda x, y: y - x, operator.le)
    __lt__ = _comparison(Relation.NOT_NEGATIVE, lambda x, y: y - x - 1, operator.lt)
    _equals = _comparison(Relation.ZERO, lambda x, y: x - y, operator.eq)
    __ne__ = _comparison(Relation.NOT_ZERO, lambda x, y: x - y, operator.ne)

    def __eq__(self, other: object) -> Any:
        return same(self, other) or self._equals(other)

    def __hash__(self) -> int:
        return self._hash

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __neg__(self) -> int:
        return cast(int, self * -1)

    def __abs__(self) -> int:
        return maximum(cast(int, self), -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return number_of(cast(int, self))

    def __float__(self) -> float:
        return float(self.__index__())

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            parts = [*([str(abs(factor))] if abs(factor) != 1 or not monomial else []), *(x.text for x in monomial)]
            text += f" {'-' if factor < 0 else '+'} {' * '.join(parts)}"
        if isinstance(only := sole_atom(self), Quotient):
            return only.text[1:-1]
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


_SIZES = (int, Dim, np.integer)
_NUMBERS = (*_SIZES, float, np.floating)


def is_open(*sizes: Any) -> bool:
    """Whether any of the sizes depends on a symbol."""
    return Dim in map(type, sizes)


def as_size(x: Any) -> int:
    """`operator.index`, which leaves an open size open."""
    return cast(int, x) if type(x) is Dim else operator.index(x)


def same(x: Any, y: Any) -> bool:
    """Whether two sizes, or tuples of them, are one expression. Unlike `==`, this never needs a guard."""
    if x is y:
        return True
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(same, x, y))
    if type(x) is Dim or type(y) is Dim:
        return type(x) is type(y) and hash(x) == hash(y) and x.terms == y.terms
    return bool(x == y)


def simplest(*sizes: int) -> int:
    """One of several sizes that guards make equal, whichever comes first."""
    return min(sizes, key=lambda size: (is_open(size), len(str(size)), str(size)))


def sole_atom(x: Any) -> Atom | None:
    """The atom that a size is, if it is no more than that."""
    is_atom = type(x) is Dim and len(x.terms) == 1 and x.terms[0][1] == 1 and len(x.terms[0][0]) == 1
    return x.terms[0][0][0] if is_atom else None


def operands(atom: Quotient | Extreme) -> tuple[int, int]:
    return (atom.dividend, atom.divisor) if isinstance(atom, Quotient) else (atom.first, atom.second)


def terms_of(x: Any) -> Terms:
    return x.terms if type(x) is Dim else (((), x),) if x else ()


def open_sizes_in(items: Iterable[Any]) -> Iterator[Any]:
    """Those in some nested tuples, which may hold other things too."""
    for x in items:
        if type(x) is Dim:
            yield x
        elif isinstance(x, tuple):
            yield from open_sizes_in(x)


def symbols_in(sizes: Iterable[Any]) -> set[Symbol]:
    return set().union(*[x.symbols for x in open_sizes_in(sizes)])


def bounds(x: Any) -> tuple[int, int]:
    return x.bounds if type(x) is Dim else (x, x)


def lower_bound(x: int) -> int:
    return bounds(x)[0]


def upper_bound(x: int) -> int:
    return bounds(x)[1]


def substitute(x: Any, values: Mapping[Symbol, int]) -> Any:
    """A size, or nested tuples with sizes in them, with some symbols replaced by ints or by other sizes."""
    if type(x) is tuple:
        return tuple([substitute(item, values) for item in x])
    if type(x) is not Dim or values.keys().isdisjoint(x.symbols):
        return x

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        first, second = substitute(operands(atom), values)
        return divide(first, second) if isinstance(atom, Quotient) else _extreme(atom.is_max, first, second)

    return total(prod(map(of_atom, monomial), start=factor) for monomial, factor in x.terms)


def substitute_guard(guard: Guard, values: Mapping[Symbol, int]) -> Guard | None:
    """The guard with some symbols replaced; None if it then always holds."""
    condition = compared(gap := substitute(guard.condition.gap, values), guard.condition.relation)
    return None if condition is True else guard._replace(condition=Condition(gap, guard.condition.relation))


def holds(condition: Condition, values: Mapping[Symbol, int]) -> bool:
    """Whether a condition is true, given all its symbols' values."""
    return condition.relation.holds(substitute(condition.gap, values))


def estimate(x: int) -> int:
    """The size for a typical call: only for choosing among ways that are all right for every size."""
    return cast(int, substitute(x, {symbol: symbol.typical for symbol in symbols_in([x])})) if is_open(x) else x


def ceiling(x: int, symbols: Collection[Symbol]) -> int:
    """A size that is never below `x`, and does not depend on these symbols."""
    if not symbols_in([x]).intersection(symbols):
        return x
    if any(atom.bounds[0] < 0 for monomial, _ in terms_of(x) if len(monomial) > 1 for atom in monomial):
        return upper_bound(x)

    def of_atom(atom: Atom, is_upper: bool) -> int:
        if not symbols_in([atom.dim]).intersection(symbols):
            return atom.dim
        if not is_upper or (isinstance(atom, Quotient) and is_open(atom.divisor)):
            return atom.bounds[is_upper]
        if isinstance(atom, Symbol):
            return ceiling(atom.high, symbols)
        first, second = (ceiling(side, symbols) for side in operands(atom))
        return first // second if isinstance(atom, Quotient) else _extreme(atom.is_max, first, second)

    return total(prod((of_atom(atom, k > 0) for atom in monomial), start=k) for monomial, k in terms_of(x))


def total(sizes: Iterable[int]) -> int:
    """`sum`, which puts many sizes in order once."""
    return _collected(term for x in sizes for term in terms_of(x))


def minimum(*sizes: int) -> int:
    """`min`, which leaves open which it is."""
    return reduce(lambda x, y: _extreme(False, x, y), sizes)


def maximum(*sizes: int) -> int:
    return reduce(lambda x, y: _extreme(True, x, y), sizes)


def clamp(x: int, low: int, high: int) -> int:
    return minimum(maximum(x, low), high)


def divide(x: int, divisor: int) -> int:
    """`x // divisor`, for a divisor that the caller knows is not negative. For one of 0 it is 0."""
    if is_open(divisor):
        return _divide(x, divisor)
    return x // divisor if divisor else 0


def ceil_divide(x: int, divisor: int) -> int:
    return divide(x + divisor - 1, divisor)


def exact_quotient(x: int, divisor: int) -> int | None:
    """`x / divisor`, if that is whole whatever the symbols are."""
    if not is_open(x, divisor):
        return x // divisor if divisor and x % divisor == 0 else None
    for form in dict.fromkeys([divisor, _grouped(divisor)]) if terms_of(divisor) else ():
        quotient, rest = _long_division(x, form)
        if same(rest, 0):
            return _ungrouped(quotient)
    return None


def indicator(condition: Any) -> int:
    """1 where a condition holds, and 0 elsewhere."""
    if not isinstance(condition, Condition):
        return int(condition)
    if condition.relation is Relation.NOT_NEGATIVE:
        return clamp(condition.gap + 1, 0, 1)
    differs = minimum(abs(condition.gap), 1)
    return differs if condition.relation is Relation.NOT_ZERO else 1 - differs


def describe(condition: Condition) -> str:
    """A condition as people write it, with no negative term on either side."""
    left, right = (_collected((x, k * sign) for x, k in terms_of(condition.gap) if k * sign > 0) for sign in (1, -1))
    if not is_open(left) and condition.relation is Relation.NOT_NEGATIVE:
        return f"{right} <= {left}"
    return f"{left} {condition.relation.value} {right}"


def known_divisor(x: int) -> int:
    """The greatest int that the size is always a multiple of."""
    return gcd(*(factor for _, factor in terms_of(x)))


def is_not_negative(x: int) -> bool:
    """True only if that can be proved."""
    return _prove(x, _PROOF_DEPTH) if is_open(x) else x >= 0


def _key(x: Any) -> object:
    return _key_of(x.terms) if type(x) is Dim else str(x)


def _key_of(terms: Terms) -> object:
    # Sizes with one hash would be compared by `==`. Python gives one to -1 and -2, and to ints 2**61 - 1 apart.
    return tuple([(monomial, 2 * factor, abs(factor) >> 58) for monomial, factor in terms])


def _bracketed(x: int) -> str:
    return str(x) if not is_open(x) or isinstance(sole_atom(x), Symbol | Extreme) else f"({x})"


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.text for atom in monomial]


def _collected(terms: Iterable[tuple[Monomial, int]]) -> int:
    factors: defaultdict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        factors[monomial] += factor
    kept = [term for term in factors.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return factors[()]
    return cast(int, Dim(tuple(sorted(kept, key=lambda term: _order(term[0])))))


@_remembered
def _add(x: int, y: int) -> int:
    return _collected((*terms_of(x), *terms_of(y)))


@_remembered
def _multiply(x: int, y: int) -> int:
    first, second = map(terms_of, (_grouped(x), _grouped(y)) if is_open(x) and is_open(y) else (x, y))
    if len(first) * len(second) > MOST_TERMS or (first and second and len(first[0][0] + second[0][0]) > MOST_FACTORS):
        raise Undecided(f"a size has over {MOST_TERMS:,} terms, or a term of over {MOST_FACTORS} open factors")
    pairs = product(first, second)
    return _collected((tuple(sorted(a + b, key=lambda atom: atom.text)), m * n) for (a, m), (b, n) in pairs)


def _grouped(x: int) -> int:
    """A long sum as one atom, so that products are not multiplied out: the greater of the sum and its bound."""
    if len(terms_of(x)) <= _LONGEST_FACTOR:
        return x
    factor = known_divisor(x) * (1 if terms_of(x)[0][1] > 0 else -1)
    inner = _collected((monomial, k // factor) for monomial, k in terms_of(x))
    return Extreme(True, inner, lower_bound(inner)).dim * factor


def _ungrouped(x: int) -> int:
    """A multiple of a long sum as the sum that it is."""
    (monomial, factor), *others = terms_of(x) or [((), 0)]
    if not others and len(monomial) == 1 and isinstance(atom := monomial[0], Extreme) and atom.is_max:
        return _extreme(True, atom.first, atom.second) * factor
    return x


def _long_division(x: int, divisor: int) -> tuple[int, int]:
    """A quotient and a rest, in which no term is a multiple of the divisor's first."""
    (leading, factor), quotient, rest = terms_of(divisor)[0], 0, 0
    while terms := terms_of(x):
        monomial, k = terms[0]
        if k % factor == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
            remaining = list(monomial)
            for atom in leading:
                remaining.remove(atom)
            part = _collected([(tuple(remaining), k // factor)])
            quotient, x = quotient + part, x - total(part * _collected([term]) for term in terms_of(divisor))
        else:
            rest, x = rest + _collected(terms[:1]), _collected(terms[1:])
    return quotient, rest


def _floor_divide(x: int, divisor: int) -> int:
    if is_open(divisor) and not is_not_negative(divisor):
        return _divide(x, maximum(divisor, 0)) if divisor >= 0 else _divide(-x, maximum(-divisor, 0))
    return _divide(x, divisor)


@_remembered
def _divide(x: int, divisor: int) -> int:
    if not is_open(divisor):
        return _divide_by_number(x, divisor) if divisor >= 0 else _divide_by_number(-x, -divisor)
    quotient, rest = _long_division(x, divisor)
    if same(rest, 0) or (is_not_negative(rest) and is_not_negative(divisor - 1 - rest)):
        return quotient
    return Quotient(x, divisor).dim


def _divide_by_number(x: int, divisor: int) -> int:
    terms = dict(terms_of(x))
    carry, constant = divmod(terms.pop((), 0), divisor)
    whole = _collected((monomial, k // divisor) for monomial, k in terms.items() if k % divisor == 0) + carry
    if not (rest := [(monomial, k) for monomial, k in terms.items() if k % divisor]):
        return whole
    if rest[0][1] < 0:
        return whole - _divide(divisor - 1 - constant - _collected(rest), divisor)
    common = gcd(divisor, *(k for _, k in rest))
    varying = _collected((monomial, k // common) for monomial, k in rest)
    constant, divisor = constant // common, divisor // common
    if isinstance(inner := sole_atom(varying), Quotient) and not is_open(inner.divisor):
        return whole + _divide(inner.dividend + constant * inner.divisor, inner.divisor * divisor)
    low, high = (end // divisor for end in bounds(varying + constant))
    return whole + (low if low == high else Quotient(varying + constant, divisor).dim)


@_remembered
def _extreme(is_max: bool, x: int, y: int) -> int:
    for greater, lesser in ((x, y), (y, x)):
        if is_not_negative(greater - lesser):
            return greater if is_max else lesser
    x, y = sorted((x, y), key=lambda size: (not is_open(size), str(size)))
    # The first one's constant is taken outside, so that max(n + 1, 1) and max(n, 0) + 1 are the same.
    shift = dict(terms_of(x)).get((), 0)
    return Extreme(is_max, x - shift, y - shift).dim + shift


@_remembered
def compared(gap: int, relation: Relation) -> Any:
    """How a size stands to zero: a bool if that can be proved, and otherwise a condition."""
    if not is_open(gap):
        return relation.holds(gap)
    above, below = is_not_negative(gap), is_not_negative(-gap - 1)
    if relation is Relation.NOT_NEGATIVE:
        return above or (not below and Condition(gap, relation))
    terms = dict(terms_of(gap))
    if below or (above and is_not_negative(gap - 1)) or terms.pop((), 0) % gcd(*terms.values()):
        return relation is Relation.NOT_ZERO
    return Condition(gap if terms_of(gap)[0][1] > 0 else -gap, relation)


@_remembered
def _prove(x: Any, depth: int) -> bool:
    """Where intervals cannot tell, atoms are replaced by the sizes that bound them."""
    low, high = bounds(x)
    if low >= 0 or high < 0 or not depth or len(x.terms) > _PROOF_TERMS:
        return low >= 0
    related = [atom for atom in x.atoms if not isinstance(atom, Symbol) or is_open(atom.high)]
    related.sort(key=lambda atom: -len(atom.text))
    return any(_prove_by(atom, x, depth - 1) for atom in related[:_PROOF_ATOMS])


def _prove_by(atom: Atom, x: int, depth: int) -> bool:
    factor, rest = _long_division(x, atom.dim)
    if isinstance(atom, Extreme) and all(_prove(factor * side + rest, depth) for side in operands(atom)):
        return True
    rises, falls = lower_bound(factor) >= 0, upper_bound(factor) <= 0
    if isinstance(atom, Extreme):
        helps = rises if atom.is_max else falls
        return helps and any(_prove(factor * side + rest, depth) for side in operands(atom))
    if isinstance(atom, Symbol):
        return falls and _prove(factor * atom.high + rest, depth)
    if is_open(atom.divisor):
        return falls and lower_bound(atom.dividend) >= 0 and _prove(factor * atom.dividend + rest, depth)
    # The size times the divisor is a multiple of it, and so is not negative if it is above minus the divisor.
    slack = atom.divisor - 1
    scaled = factor * (atom.dividend - slack * rises) + rest * atom.divisor
    return (rises or falls) and _prove(scaled + slack, depth)
