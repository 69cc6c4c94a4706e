"""Command lists: the calls that queue work on a device, made by native code with no Python between them.

Sizes and addresses are read from registers as a list runs, so one list serves every call of a plan with open sizes.
"""

import ctypes
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from rabbet.backends.commands.interpreter import ARGUMENTS, Op, interpreter
from rabbet.graph import Error, dims
from rabbet.graph.dims import Symbol
from rabbet.lowering.registers import Opcode, Registers

Address: TypeAlias = tuple[int, int]
"""Two registers: what `Space.base` gives for some memory, and an offset into that."""


@dataclass(frozen=True)
class CFunction:
    """A function of a C library that takes integers and pointers, and gives 0 for success."""

    address: int
    failure: Callable[[int], Error]
    """The error for any other status."""

    @staticmethod
    def of(library: ctypes.CDLL, name: str, failure: Callable[[int], Error]) -> "CFunction":
        return CFunction(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0, failure)


class _Instruction(NamedTuple):
    op: int
    registers: Sequence[int] = ()
    detail: Any = None
    """A call's function, the instruction that a jump goes to, or what Python does at a stop."""


class Commands:
    """A finished list. It keeps alive all that its words point to."""

    def __init__(self, words: "array[int]", stops: Mapping[int, Callable[[], object]], held: object) -> None:
        self._words, self._stops, self._held = words + array("q", [Op.STOP, 0, 0, 0]), stops, held
        self._run, self._first, self._end = interpreter(), self._words.buffer_info()[0], len(self._words)

    def __call__(self) -> None:
        at = 0
        while (at := self._run(self._first, at)) != self._end:
            self._stops[at]()

    @staticmethod
    def joined(parts: Sequence["Commands"]) -> "Commands":
        words, stops = array("q"), dict[int, Callable[[], object]]()
        for part in parts:
            stops.update({len(words) + at: stop for at, stop in part._stops.items()})
            words += part._words[:-4]
        return Commands(words, stops, parts)


class CommandList(ABC):
    """A list that is being written, for one stream. Its methods take and give the numbers of registers.

    On a plan's `registers` it serves all sizes and addresses. Without them it is *bound*: it has numbers for `sizes`,
    and what only prepares a launch is done once, as the list is finished.
    """

    def __init__(self, stream: Any, registers: Registers | None, sizes: Mapping[Symbol, int]) -> None:
        self.stream, self.registers, self._sizes = stream, registers or Registers(), sizes
        self.held: list[object] = [stream]
        """What must last as long as the list."""
        self._body: list[_Instruction] = []
        self._setup = [] if registers is None else self._body
        self._pointers: dict[int, int] = {}
        """For a register that is to hold the address of another, that other."""

    @abstractmethod
    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        """Queue a copy within the device. It has at least one byte."""

    @abstractmethod
    def read_byte(self, source: Address, target: int) -> None:
        """Wait for the device, and bring a byte to the low end of a register."""

    def number(self, size: int) -> int:
        """The register of a number, or of an open size."""
        return self.registers.of(dims.substitute(size, self._sizes))

    def address(self, handles: Sequence[Any]) -> Address:
        """That of memory which stays where it is."""
        base, table = self.stream.space.base(handles)
        self.held += handles, table
        return self.number(base), self.number(0)

    def pointer(self, register: int) -> int:
        """A register that holds another's address."""
        self._pointers[pointer := self.registers.new(0)] = register
        return pointer

    def struct(self, *words: int) -> int:
        """The first of some new registers that lie side by side, and start with these numbers."""
        first, *_ = [self.registers.new(word) for word in words]
        return first

    def compute(self, opcode: int, left: int, right: int, target: int | None = None) -> int:
        target = self.registers.new(0) if target is None else target
        self._setup.append(_Instruction(opcode, (target, left, right)))
        return target

    def load(self, address: int) -> int:
        self._setup.append(_Instruction(Op.LOAD, (target := self.registers.new(0), address)))
        return target

    def prepare(self, function: CFunction, *arguments: int) -> None:
        """Call a function that queues nothing, and whose effect lasts."""
        self._setup.append(_Instruction(Op.CALL, arguments, function))

    def call(self, function: CFunction, *arguments: int) -> None:
        self._body.append(_Instruction(Op.CALL, arguments, function))

    def call_python(self, function: Callable[[], object]) -> None:
        self._body.append(_Instruction(Op.STOP, (), function))

    def bucket(self, size: int, limits: Sequence[int]) -> int:
        """The register of how many of some numbers a size is above."""
        if not dims.is_open(size := dims.substitute(size, self._sizes)):
            return self.number(sum(limit < size for limit in limits))
        above = [self.registers.apply(Opcode.LESS, self.number(limit), self.number(size)) for limit in limits]
        return self.registers.fold(Opcode.ADD, [self.number(0), *above])

    def first_of(self, cases: Sequence[tuple[Sequence[int], Callable[[], object]]]) -> None:
        """Do the first case none of whose sizes is negative, if there is one. Its function writes its commands."""
        ends = []
        for sizes, write in cases:
            undecided = [x for x in dims.substitute(tuple(sizes), self._sizes) if dims.lower_bound(x) < 0]
            if any(dims.upper_bound(x) < 0 for x in undecided):
                continue
            skip = None
            if undecided:
                least = self.registers.fold(Opcode.MINIMUM, map(self.number, undecided))
                skip = self._jump_unless(self.registers.apply(Opcode.LESS, self.number(-1), least))
            write()
            if skip is None:
                break
            ends.append(self._jump_unless(self.number(0)))
            self._land(skip)
        for end in ends:
            self._land(end)

    @contextmanager
    def unless_equal(self, first: int, second: int) -> Iterator[None]:
        """The commands that are written inside are left out of a run in which two registers are equal."""
        is_equal = self.compute(Opcode.EQUAL, first, second)
        skip = self._jump_unless(self.compute(Opcode.EQUAL, is_equal, self.number(0)))
        yield
        self._land(skip)

    @contextmanager
    def repeat(self, flag: Address, passes: int | None) -> Iterator[None]:
        """`while flag:`, for a bool on the device. Where the passes are known, the host does not wait to read it."""
        left = self.compute(Opcode.ADD, self.number(passes or 0), self.number(0))
        first = len(self._body)
        if passes is None:
            self.read_byte(flag, left)
        leave = self._jump_unless(left)
        if passes is not None:
            self.compute(Opcode.ADD, left, self.number(-1), left)
        yield
        # Python gets its turn after each pass, and so sees Ctrl-C.
        self.call_python(lambda: None)
        self._body.append(_Instruction(Op.JUMP_UNLESS, (self.number(0),), first))
        self._land(leave)

    def _jump_unless(self, condition: int) -> int:
        self._body.append(_Instruction(Op.JUMP_UNLESS, (condition,)))
        return len(self._body) - 1

    def _land(self, jump: int) -> None:
        self._body[jump] = self._body[jump]._replace(detail=len(self._body))

    def finish(self) -> Commands:
        """No register may be added afterwards."""
        values = self.registers.values
        # While this lives, the array cannot grow, and so cannot move.
        self.held.append(ctypes.c_char.from_buffer(values))
        for pointer, register in self._pointers.items():
            values[pointer] = values.buffer_info()[0] + 8 * register
        if self._setup is not self._body:
            self._encoded(self._setup)()
        return self._encoded(self._body)

    def _encoded(self, instructions: Sequence[_Instruction]) -> Commands:
        words, stops, status = array("q"), dict[int, Callable[[], object]](), array("q", [0])
        first, starts, jumps = self.registers.values.buffer_info()[0], [], []
        for op, registers, detail in instructions:
            starts.append(len(words))
            operands = [first + 8 * register for register in registers]
            if op == Op.CALL:
                words.extend([op, status.buffer_info()[0], detail.address, 0, *operands])
                words.extend([first] * (ARGUMENTS - len(operands)))
                stops[len(words)] = partial(_fail, detail, status)
            elif op == Op.JUMP_UNLESS:
                jumps.append((len(words), detail))
                words.extend([op, 0, *operands, 0])
            else:
                words.extend([op, *operands, 0, 0, 0][:4])
                stops.update({len(words): detail} if op == Op.STOP else {})
        for at, instruction in jumps:
            words[at + 1] = (starts[instruction] if instruction < len(starts) else len(words)) - at
        return Commands(words, stops, self.held)


def _fail(function: CFunction, status: "array[int]") -> None:
    raise function.failure(status[0])
