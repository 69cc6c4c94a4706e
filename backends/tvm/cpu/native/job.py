"""Jobs: a run of a plan's steps as instructions for the native driver, in an array of int64.

An instruction is its opcode and then its operands. Sizes and addresses are in registers, so one job serves every call.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from rabbet.backends.base import Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.library import Routine
from rabbet.backends.tvm.cpu.native.local_memory import local_memory
from rabbet.backends.tvm.cpu.native.thread_pool import Driver, ThreadPool
from rabbet.lowering.registers import Registers

Address = tuple[int, int]
"""Two registers, whose sum it is."""


class InWeight(NamedTuple):
    """An argument that is the address of some bytes into a weight."""

    weight: Weight
    offset: int


class Local(NamedTuple):
    """An argument that is the address of the local memory of so many threads."""

    threads: int


Argument = int | Address | InWeight | Local


class Op(IntEnum):
    """Those of `registers.Opcode` come before these. Operands are registers, but for the words of the job."""

    LOAD = 8
    """A target, and the address of an int64."""
    JUMP = 9
    """A word."""
    JUMP_UNLESS = 10
    """A word, and the address of a bool."""
    HALT_IF = 11
    """A target, the number that it then gets, and a condition."""
    COPY = 12
    """A count of bytes, and the addresses of the target and the source."""
    LAUNCH = 13
    END = 14


class Word(IntEnum):
    """The words of a launch."""

    ROUTINE = 1
    ITEMS = 2
    WORK = 3
    ARGUMENTS_COUNT = 4
    PATCHES_COUNT = 5
    DIRECTION = 6
    """0 for a launch that takes its items in order. In a loop it is 1 and -1 in turn, so that a pass starts with the
    items whose weights the last pass left in the cache."""
    ARGUMENTS = 7
    """After them come the patches: an argument's number, and two registers whose sum it is to be."""


class Job:
    def __init__(self) -> None:
        self.words = array("q")
        self.relocations: dict[int, Routine | Weight] = {}
        """By a word's place, what it is an offset into. `finish` adds the addresses, or else an export's linker."""
        self._locals: dict[int, Local] = {}

    def emit(self, *words: int) -> int:
        """Gives the place of the instruction's first operand."""
        self.words.extend(words)
        return len(self.words) - len(words) + 1

    def land(self, jump: int) -> None:
        """Have an earlier jump go to the next instruction."""
        self.words[jump] = len(self.words)

    def launch(
        self, routine: Routine, items: int, work: int, arguments: Sequence[Argument], zigzags: bool = False
    ) -> None:
        patches = [(number, *x) for number, x in enumerate(arguments) if type(x) is tuple]
        self.relocations[self.emit(Op.LAUNCH, 0, items, work, len(arguments), len(patches), zigzags)] = routine
        for x in arguments:
            if isinstance(x, InWeight):
                self.relocations[len(self.words)] = x.weight
            elif isinstance(x, Local):
                self._locals[len(self.words)] = x
            self.words.append(x.offset if isinstance(x, InWeight) else 0 if isinstance(x, tuple) else x)
        self.words.extend([word for patch in patches for word in patch])

    def finish(
        self, registers: Registers, driver: Driver, stream: Any, pool: ThreadPool | None, held: object
    ) -> Callable[[], object]:
        """`held` is all that the job points to."""
        self.emit(Op.END)
        for place, x in self.relocations.items():
            self.words[place] += x.entry if isinstance(x, Routine) else HOST.address(x.handle)
        memories = {x: local_memory(stream, x.threads) for x in set(self._locals.values())}
        addresses = {x: HOST.address(memory) for x, memory in memories.items()}
        for place, local in self._locals.items():
            self.words[place] = addresses[local]
        # While these live, the arrays cannot grow, and so cannot move.
        job, values = (ctypes.byref(ctypes.c_char.from_buffer(x)) for x in (self.words, registers.values))
        run = partial(driver.run, None if pool is None else ctypes.c_void_p(pool.address), job, values)
        run.held = pool, memories, held  # type: ignore[attr-defined]
        return run
