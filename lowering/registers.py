"""A plan's sizes as straight-line arithmetic on 64-bit registers, which takes a call microseconds."""

import operator
from array import array
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from rabbet.graph import dims
from rabbet.graph.conditions import Condition, Relation
from rabbet.lowering.plan import Bind, Offset

SATURATION = 2**62
"""Sums and products stop here. Such a size is refused long before."""


class Opcode(IntEnum):
    ADD = 0
    MULTIPLY = 1
    DIVIDE = 2
    """Rounding down. A divisor that is not above 0 gives 0."""
    MINIMUM = 3
    MAXIMUM = 4
    EQUAL = 5
    LESS = 6


class Instruction(NamedTuple):
    opcode: int
    target: int
    left: int
    right: int


def _saturated(number: int) -> int:
    return max(-SATURATION, min(number, SATURATION))


_MEANINGS: dict[int, Callable[[int, int], int]] = {
    Opcode.ADD: lambda x, y: _saturated(x + y),
    Opcode.MULTIPLY: lambda x, y: _saturated(x * y),
    Opcode.DIVIDE: lambda x, y: x // y if y > 0 else 0,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.EQUAL: operator.eq,
    Opcode.LESS: operator.lt,
}


class Registers:
    """Each size gets a register. It is computed after the step that binds the last of its symbols, and only then.

    All registers must have been asked for before the first is computed: `values` moves as it grows.
    """

    def __init__(self, binds: Iterable[Bind] = (), offsets: Iterable[Offset] = ()) -> None:
        self.values = array("q")
        self.instructions: dict[Bind, list[Instruction]] = {bind: [] for bind in binds}
        self._binds = list(self.instructions)
        self._epochs: list[int] = []
        self._known: dict[object, int] = {}
        self.of(0), self.of(1)
        for epoch, bind in enumerate(self._binds):
            self._known.update({symbol: self.new(0, epoch) for symbol in bind.symbols})
        for symbol, ends in offsets:
            self._known[symbol] = self.fold(Opcode.MAXIMUM, map(self.of, ends))

    def new(self, value: int, epoch: int = 0) -> int:
        """A register that no instruction writes."""
        self.values.append(value)
        self._epochs.append(epoch)
        return len(self.values) - 1

    def of(self, size: int) -> int:
        """The register of a size."""
        if size not in self._known:
            self._known[size] = self._sum(size) if dims.is_open(size) else self.new(max(-(2**63), min(size, 2**63 - 1)))
        return self._known[size]

    def bind_of(self, register: int) -> Bind:
        """The step after which a register has its value."""
        return self._binds[self._epochs[register]]

    def violation(self, condition: Condition) -> int:
        """A register that is 1 if the condition fails, and 0 if it holds."""
        constant = dict(dims.terms_of(condition.gap)).get((), 0)
        sides = self.of(condition.gap - constant), self.of(-constant)
        if condition.relation is Relation.NOT_NEGATIVE:
            return self.apply(Opcode.LESS, *sides)
        equal = self.apply(Opcode.EQUAL, *sides)
        return equal if condition.relation is Relation.NOT_ZERO else self.apply(Opcode.EQUAL, equal, self.of(0))

    def apply(self, opcode: Opcode, left: int, right: int) -> int:
        if (key := (opcode, left, right)) not in self._known:
            self._known[key] = target = self.new(0, max(self._epochs[left], self._epochs[right]))
            self.instructions[self.bind_of(target)].append(Instruction(opcode, target, left, right))
        return self._known[key]

    def fold(self, opcode: Opcode, registers: Iterable[int]) -> int:
        in_order = sorted(registers, key=self._epochs.__getitem__)
        return reduce(lambda left, right: self.apply(opcode, left, right), in_order)

    def compute(self, bind: Bind) -> None:
        """What a step's symbols make known, in Python. A backend with a native driver does the same there."""
        values = self.values
        for opcode, target, left, right in self.instructions[bind]:
            values[target] = _MEANINGS[opcode](values[left], values[right])

    def _sum(self, size: int) -> int:
        terms = [[*map(self._atom, atoms), *[self.of(k)] * (k != 1 or not atoms)] for atoms, k in dims.terms_of(size)]
        return self.fold(Opcode.ADD, [self.fold(Opcode.MULTIPLY, factors) for factors in terms])

    def _atom(self, atom: dims.Atom) -> int:
        if isinstance(atom, dims.Symbol):
            return self._known[atom]
        opcode = Opcode.DIVIDE if isinstance(atom, dims.Quotient) else Opcode.MAXIMUM if atom.is_max else Opcode.MINIMUM
        return self.apply(opcode, *map(self.of, dims.operands(atom)))
