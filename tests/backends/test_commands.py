"""Command lists, with Python's functions in the place of a driver's."""

import ctypes
from itertools import product

import pytest

import rabbet as rb
from rabbet.backends.commands.lists import CFunction, CommandList, Commands
from rabbet.graph import dims
from rabbet.lowering.plan import Bind
from rabbet.lowering.registers import SATURATION, Opcode, Registers

N = dims.Symbol("n")


class Recorder(CommandList):
    """Its one function notes its first argument, and fails if that is negative."""

    copy = read_byte = None

    def __init__(self, notes, registers=None, sizes=()):
        super().__init__(None, registers, dict(sizes))
        callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda x: notes.append(x) or min(x, 0))
        self.held.append(callback)
        self.note = CFunction(ctypes.cast(callback, ctypes.c_void_p).value, lambda status: rb.Error(f"status {status}"))


@pytest.mark.parametrize("opcode", Opcode)
def test_native_arithmetic_is_that_of_the_registers(opcode):
    registers = Registers([bind := Bind((), None, ())])
    numbers = [-SATURATION, -7, -1, 0, 1, 2, 7, SATURATION]
    pairs = list(product(map(registers.of, numbers), repeat=2))
    commands = Recorder([], registers)
    got, want = ([compute(opcode, *pair) for pair in pairs] for compute in (commands.compute, registers.apply))
    registers.compute(bind)
    commands.finish()()
    assert [registers.values[x] for x in got] == [registers.values[x] for x in want]


def test_sizes_choose_a_case_and_a_bucket_alike_in_a_bound_list_and_in_one_for_all():
    def written(commands):
        cases = [([4 - N.dim, N.dim - 1], N.dim * 10), ([N.dim - 1], 7)]
        commands.first_of([(x, lambda y=y: commands.call(commands.note, commands.number(y))) for x, y in cases])
        commands.call(commands.note, commands.bucket(N.dim, [1, 4]))
        return commands.finish()

    registers, bound, live = Registers([bind := Bind((N,), None, ())]), [], []
    for_all = written(Recorder(live, registers))
    for n in (0, 1, 4, 5):
        written(Recorder(bound, sizes={N: n}))()
        registers.values[registers.of(N.dim)] = n
        registers.compute(bind)
        for_all()
    assert bound == live == [0, 10, 0, 40, 1, 7, 2]


def test_a_bound_list_prepares_once_and_ends_at_the_first_failure():
    notes = []
    first, second = Recorder(notes), Recorder(notes)
    first.prepare(first.note, first.number(1))
    first.call(first.note, first.number(2))
    second.call_python(lambda: notes.append(3))
    for number in (-4, 5):
        second.call(second.note, second.number(number))
    joined = Commands.joined([first.finish(), second.finish()])
    for _ in range(2):
        with pytest.raises(rb.Error, match="status -4"):
            joined()
    assert notes == [1, 2, 3, -4, 2, 3, -4]
