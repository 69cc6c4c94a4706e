"""Looking a vector of bytes up in a table of 256, by instructions that permute the table's parts in registers."""

from collections.abc import Callable
from functools import partial

from rabbet.backends.tvm.builder import Buffer, Builder
from rabbet.backends.tvm.cpu.codegen.vector_math import intrinsic
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.expr import Expr, bits, select, shuffle
from rabbet.backends.tvm.index import Index, Variable, lane

_ENTRIES = 256

Permute = Callable[[Callable[[int, int], Expr], Expr], Expr]
"""Is given a reader of a part of the table, by start and length, and a register of places in that part."""


def _avx512(part: Callable[[int, int], Expr], places: Expr) -> Expr:
    return intrinsic("x86.avx512.vpermi2var.qi.512", places, part(0, 64), places, part(64, 64))


def _avx2(part: Callable[[int, int], Expr], places: Expr) -> Expr:
    return intrinsic("x86.avx2.pshuf.b", places, shuffle([part(0, 16)] * 2, range(32)), places & 15)


def _neon(part: Callable[[int, int], Expr], places: Expr) -> Expr:
    return intrinsic("aarch64.neon.tbl4", places, *(part(start, 16) for start in range(0, 64, 16)), places & 63)


def _instruction(machine: Machine, lanes: int) -> tuple[Permute, int, int] | None:
    """With its lanes, and how many entries it reaches. None if loading so many one by one is as fast."""
    if "avx512vbmi" in machine.features and lanes >= 4:
        return _avx512, 64, 128
    if "avx2" in machine.features and lanes >= 16:
        return _avx2, 32, 16
    return (_neon, 16, 64) if "neon" in machine.features and lanes >= 8 else None


def looked_up(b: Builder, machine: Machine, table: Buffer, index: Index) -> Expr | None:
    """What a load would give, if its lanes choose among 256 neighbouring bytes."""
    varying = [atom for atom in index.terms if atom.varies_by_lane]
    if bits(table.dtype) != 8 or len(varying) != 1 or not isinstance(choice := varying[0], Variable):
        return None
    lanes = choice.expr.lanes
    found = _instruction(machine, lanes)
    if found is None or (choice.low, choice.high, index.terms[choice]) != (0, _ENTRIES - 1, 1):
        return None
    (permute, width, reach), first, chosen = found, index - Index.of(choice), b.let(choice.expr.astype("uint8"))

    def part(corner: int, start: int, length: int) -> Expr:
        return b.load(table, first + corner + start + lane(length)).view("uint8")

    def among(places: Expr, corner: int, count: int) -> Expr:
        if count == reach:
            return b.let(permute(partial(part, corner), places))
        half = count // 2
        return b.let(select((places & half).equals(0), among(places, corner, half), among(places, corner + half, half)))

    repeated = [chosen] * (2 + width // lanes)
    registers = (b.let(shuffle(repeated, range(start, start + width))) for start in range(0, lanes, width))
    return b.let(shuffle([among(places, 0, _ENTRIES) for places in registers], range(lanes)).view(table.dtype))
