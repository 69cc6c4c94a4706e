"""Comparisons of open sizes that their ranges do not decide, and what code may do with one.

| Code that has | Writes | While a network is traced | Otherwise |
|---|---|---|---|
| a shortcut | `if provably(c)` | False | False |
| a requirement | `if assume(c)` | The call's answer, or True if that is not known yet; and a guard | True |
| a choice | `if c`, `int(size)` | The call's answer, and a guard | `==` is False, and the rest is `Undecided` |

A *guard* is a condition that a plan relies on. A call that fails one gets another plan.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from rabbet.graph.errors import ModelError
from rabbet.graph.origin import Layer


class Undecided(ModelError):
    """Code needs to know something about an open size where no call can tell it."""


class Relation(Enum):
    """To zero."""

    NOT_NEGATIVE = ">="
    ZERO = "=="
    NOT_ZERO = "!="

    def holds(self, number: int) -> bool:
        return number >= 0 if self is Relation.NOT_NEGATIVE else (number == 0) == (self is Relation.ZERO)


@dataclass(frozen=True)
class Condition:
    gap: int
    """An open size."""
    relation: Relation

    def __invert__(self) -> "Condition":
        if self.relation is Relation.NOT_NEGATIVE:
            return Condition(-self.gap - 1, self.relation)
        return Condition(self.gap, Relation.ZERO if self.relation is Relation.NOT_ZERO else Relation.NOT_ZERO)

    def __bool__(self) -> bool:
        if (oracle := _oracle.get()) is not None:
            return oracle.decide(self)
        if self.relation is Relation.NOT_NEGATIVE:
            raise Undecided(f"whether {self.gap} >= 0 depends on the call; fix the dimension, or keep to xp and nn")
        return self.relation is Relation.NOT_ZERO


class Guard(NamedTuple):
    condition: Condition
    layer: Layer | None
    """The layer that relies on it; None where it follows from what the network declares."""


class Oracle(Protocol):
    """What answers for open sizes while a network is traced."""

    def decide(self, condition: Condition) -> bool: ...

    def assume(self, condition: Condition) -> bool: ...

    def specialize(self, size: int) -> int: ...

    def make_one(self, size: int) -> None:
        """Have an extent that is 1 in this call be a plain 1, so that it stretches. The trace starts again."""


_oracle: ContextVar[Oracle | None] = ContextVar("oracle", default=None)
oracle = _oracle.get


@contextmanager
def answered_by(oracle: Oracle | None) -> Iterator[None]:
    token = _oracle.set(oracle)
    try:
        yield
    finally:
        _oracle.reset(token)


def provably(condition: Any) -> bool:
    return not isinstance(condition, Condition) and bool(condition)


def possibly(condition: Any) -> bool:
    return isinstance(condition, Condition) or bool(condition)


def assume(*conditions: Any) -> bool:
    oracle = _oracle.get()
    return all((oracle is None or oracle.assume(x)) if isinstance(x, Condition) else x for x in conditions)


def assume_equal(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """`assume`, for two shapes."""
    return len(first) == len(second) and assume(*[m == n for m, n in zip(first, second, strict=True)])


def number_of(size: int) -> int:
    if (oracle := _oracle.get()) is None:
        raise Undecided(f"the size {size} depends on the call, so it cannot be a number here; fix the dimension")
    return oracle.specialize(size)
