"""Open sizes: integers that a kernel gets at run time, so that it serves more shapes than it was written for.

A schedule computes with a `Size` as with an int. Each step goes on a `Tape`, and so does the outcome of each test that
the schedule makes. For other shapes the tape is played again: if every test comes out as before, the kernel is right
for them too, and the tape has its arguments. Where a real int is needed, the test is that the size stays as it is.

So a schedule cannot go wrong by taking a size for an int. It uses the functions here to make fewer tests.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from math import gcd
from typing import Any, TypeAlias, cast

Samples: TypeAlias = tuple[int, ...]
"""An integer's value under each set of shapes that was seen, with the present one first."""
Operation: TypeAlias = Callable[[int, int], int]

_LONG, _SHORT = 64, 8
_SPREAD = 4
_PLAIN = (operator.add, operator.sub, operator.mul)


class Tape:
    """Slots hold the sizes that are given, and after them constants and the result of each step."""

    def __init__(self, given: Sequence[Samples]) -> None:
        self._slots: list[int] = [samples[0] for samples in given]
        self._steps: list[tuple[int, Operation, int, int]] = []
        self._tests: dict[tuple[Operation, int, int], bool] = {}
        self._known: dict[object, Any] = {}
        self._is_recording = True
        self.given: list[int] = [self._distinct(Size(self, slot, samples, True)) for slot, samples in enumerate(given)]

    def finish(self) -> None:
        self._is_recording, self._known = False, {}

    def play(self, given: Sequence[int]) -> Callable[[Any], Any] | None:
        """What the sizes, and anything else, are when these are given. None if a test comes out otherwise."""
        slots = [*given, *self._slots[len(given) :]]
        for slot, operation, left, right in self._steps:
            slots[slot] = operation(slots[left], slots[right])
        if any(test(slots[left], slots[right]) != outcome for (test, left, right), outcome in self._tests.items()):
            return None
        return lambda x: slots[x.slot] if isinstance(x, Size) else x

    def step(self, operation: Operation, left: Any, right: Any) -> Any:
        if not self._is_recording:
            return operation(present(left), present(right))
        key = (operation, self._slot(left), self._slot(right))
        if key not in self._known:
            samples = tuple(map(operation, *_samples(left, right)))
            self._steps.append((len(self._slots), *key))
            is_plain = operation in _PLAIN and all(x.is_plain for x in (left, right) if isinstance(x, Size))
            size = Size(self, len(self._slots), samples, is_plain)
            self._slots.append(samples[0])
            self._known[key] = self._distinct(size) if is_plain else size
        return self._known[key]

    def test(self, test: Operation, left: Any, right: Any) -> bool:
        outcome = bool(test(present(left), present(right)))
        if self._is_recording:
            self._tests[test, self._slot(left), self._slot(right)] = outcome
        return outcome

    def _slot(self, x: Any) -> int:
        if isinstance(x, Size):
            return x.slot
        if (number := operator.index(x)) not in self._known:
            self._known[number] = len(self._slots)
            self._slots.append(number)
        return cast(int, self._known[number])

    def _distinct(self, size: Size) -> int:
        """An int if the size has never varied, and otherwise one object for all that have always been equal."""
        same = self._known.setdefault(("samples", size.samples), size) if _varies(size) else size.samples[0]
        if same is not size:
            self.test(operator.eq, size, same)
        return cast(int, same)


def _quotient(x: int, y: int) -> int:
    return x // y if y else 0


def _remainder(x: int, y: int) -> int:
    return x % y if y else 0


class Size:
    """It is annotated as the int that it stands in for."""

    __slots__ = ("is_plain", "samples", "slot", "tape")
    __array_ufunc__ = None

    def __init__(self, tape: Tape, slot: int, samples: Samples, is_plain: bool) -> None:
        self.tape, self.slot, self.samples = tape, slot, samples
        self.is_plain = is_plain
        """Whether it is sums and products alone. Those that were always equal are hardly so by chance."""

    def _step(self, operation: Operation, neutral: int | None, other: Any) -> Any:
        if not hasattr(other, "__index__"):
            return NotImplemented
        return self if not is_open(other) and other == neutral else self.tape.step(operation, self, other)

    def _reflected(self, operation: Operation, other: Any) -> Any:
        return self.tape.step(operation, other, self) if hasattr(other, "__index__") else NotImplemented

    def _compare(self, test: Operation, other: Any) -> Any:
        return Truth(self.tape, test, self, other) if hasattr(other, "__index__") else NotImplemented

    __add__ = __radd__ = partialmethod(_step, operator.add, 0)
    __sub__ = partialmethod(_step, operator.sub, 0)
    __floordiv__ = partialmethod(_step, _quotient, 1)
    __mod__ = partialmethod(_step, _remainder, None)
    __rsub__ = partialmethod(_reflected, operator.sub)
    __rfloordiv__ = partialmethod(_reflected, _quotient)
    __rmod__ = partialmethod(_reflected, _remainder)
    __eq__ = partialmethod(_compare, operator.eq)
    __ne__ = partialmethod(_compare, operator.ne)
    __lt__ = partialmethod(_compare, operator.lt)
    __le__ = partialmethod(_compare, operator.le)
    __gt__ = partialmethod(_compare, operator.gt)
    __ge__ = partialmethod(_compare, operator.ge)
    __hash__ = object.__hash__

    def __mul__(self, other: Any) -> Any:
        return 0 if type(other) is int and not other else self._step(operator.mul, 1, other)

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return 0 - self

    def __divmod__(self, other: int) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return self.tape.test(operator.ne, self, 0)

    def __index__(self) -> int:
        self.tape.test(operator.eq, self, self.samples[0])
        return self.samples[0]

    def __repr__(self) -> str:
        return str(int(self))


@dataclass(frozen=True)
class Truth:
    """A comparison of sizes. It becomes a test once something depends on it."""

    tape: Tape
    test: Operation
    left: Any
    right: Any

    def __bool__(self) -> bool:
        return self.tape.test(self.test, self.left, self.right)


def _samples(*numbers: Any) -> list[Samples]:
    count = max(len(x.samples) if isinstance(x, Size) else 1 for x in numbers)
    return [x.samples if isinstance(x, Size) else (int(x),) * count for x in numbers]


def _varies(x: object) -> bool:
    return isinstance(x, Size) and len(set(x.samples)) > 1


def is_open(x: object) -> bool:
    return isinstance(x, Size)


def present(x: Any) -> int:
    """The value now, with no test: only for choosing among ways that are all right for every size."""
    return x.samples[0] if isinstance(x, Size) else cast(int, x)


def surely(condition: Any) -> bool:
    """Whether a comparison may be relied on, for a shortcut. If it has ever failed, it is not, and is not tested."""
    if isinstance(condition, Truth):
        return all(map(condition.test, *_samples(condition.left, condition.right))) and bool(condition)
    return bool(condition)


def settled(x: int) -> int:
    """A size that has never varied as an int, and any other as it is."""
    return x if _varies(x) else int(x)


def smaller(x: Any, y: Any) -> int:
    """`min`, with no test of which it is."""
    return _either(min, x, y)


def larger(x: Any, y: Any) -> int:
    return _either(max, x, y)


def _either(operation: Operation, x: Any, y: Any) -> int:
    size = x if isinstance(x, Size) else y
    return cast(int, size.tape.step(operation, x, y) if isinstance(size, Size) else operation(x, y))


def exact_quotient(x: int, divisor: int) -> int | None:
    """`x / divisor` if that is surely whole."""
    return settled(x // divisor) if surely(x % divisor == 0) else None


def common_factor(x: int, y: int) -> int:
    """A guess at the greatest common divisor, with no test."""
    if not (is_open(x) or is_open(y)):
        return gcd(x, y)
    each = tuple(map(gcd, *_samples(x, y)))
    return x if each == _samples(x, y)[0] else gcd(*each)


def least(x: int) -> int:
    """A fixed size as it is. For an open one, an int that it is not below: tiles are fitted to that."""
    if not is_open(x):
        return x
    return _LONG if x >= _LONG else _SHORT if x >= _SHORT else int(x)


def about(x: int) -> int:
    """A fixed size as it is. For an open one, an int that it stays within a few times of, for estimating costs."""
    now = present(x)
    return now if now // _SPREAD <= x <= now * _SPREAD else int(x)
