"""A compiled kernel, and assembling a plan's steps into a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from rabbet.backends.base import Addresses, Native, Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.job import Address, Argument, InWeight, Job, Local, Op
from rabbet.backends.tvm.cpu.native.library import Routine
from rabbet.backends.tvm.cpu.native.thread_pool import WORK_A_SHARE, Driver, ThreadPool, pool_of
from rabbet.graph import dims
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Fills, Handle, Open
from rabbet.lowering.plan import Bind, Copy, Launch, Loop, Step
from rabbet.lowering.registers import Registers

_LARGE_WEIGHT_BYTES = 32 << 10

_Launch = tuple[Routine, int, int, list[Argument]]


class Pointer(NamedTuple):
    """An argument that is an address: some bytes into one of the inputs, the output, the scratch, or the weights."""

    operand: int
    offset: int = 0


LOCAL = Pointer(-1)
"""To the threads' local memory."""


class Invocation(NamedTuple):
    """A routine, to be run on `items` items that are independent of each other. With none, it is skipped."""

    routine: Routine
    items: int
    work: int
    """About how many vector operations all items take together."""
    arguments: tuple[int | Pointer, ...]

    def with_sizes(self, sizes: Mapping[Symbol, int]) -> "Invocation":
        def argument(x: int | Pointer) -> Any:
            return (
                Pointer(x.operand, dims.substitute(x.offset, sizes))
                if isinstance(x, Pointer)
                else dims.substitute(x, sizes)
            )

        items, work = dims.substitute((self.items, self.work), sizes)
        return Invocation(self.routine, items, work, tuple(map(argument, self.arguments)))


@dataclass(frozen=True)
class CpuCode(Fills, Open):
    invocations: Sequence[Invocation]
    weights: Sequence[Weight]
    driver: Driver
    threads: int

    @cached_property
    def symbols(self) -> Sequence[Symbol]:
        return list(dims.symbols_in(x[1:] for x in self.invocations))

    def at(self, sizes: Mapping[Symbol, int]) -> "CpuCode":
        return replace(self, invocations=[x.with_sizes(sizes) for x in self.invocations])

    @property
    def may_share(self) -> bool:
        """Whether it ever has work enough for two threads."""
        return any(dims.upper_bound(x.work) >= 2 * WORK_A_SHARE for x in self.invocations)

    def pool(self, stream: Any) -> ThreadPool | None:
        return pool_of(stream, self.driver, self.threads) if self.threads > 1 and self.may_share else None

    def bind(self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: Any) -> Native:
        handles, registers, job = (*inputs, *outputs, scratch), Registers(), Job()

        def address(operand: int, offset: int) -> Address:
            return registers.new(HOST.address(handles[operand])), registers.of(offset)

        for launch in self.launches(registers, address, len(handles)):
            job.launch(*launch)
        return job.finish(registers, self.driver, stream, self.pool(stream), (self, handles))

    def launches(self, registers: Registers, address: Callable[[int, int], Address], count: int) -> list[_Launch]:
        """What `Job.launch` takes, for each invocation. `address` knows the first `count` operands."""

        def argument(x: int | Pointer) -> Argument:
            if not isinstance(x, Pointer):
                return (registers.of(x), registers.of(0)) if dims.is_open(x) else x
            if x == LOCAL:
                return Local(self.threads)
            if x.operand < count:
                return address(*x)
            return InWeight(self.weights[x.operand - count], x.offset)

        return [
            (routine, registers.of(items), registers.of(work), list(map(argument, arguments)))
            for routine, items, work, arguments in self.invocations
        ]

    def source(self) -> str:
        return "\n\n".join(x.routine.source() for x in self.invocations)


class Assembler:
    """Asks for all the registers of some steps at once, and writes their job when no other will be added."""

    def __init__(self, steps: Sequence[Step], addresses: Addresses) -> None:
        self._addresses, self._job, self._code = addresses, Job(), list[CpuCode]()
        self._writers = self._prepare(False, steps)

    def job(self) -> Job:
        _call_all(self._writers)
        self._writers.clear()
        return self._job

    def finish(self, stream: Any) -> Native:
        plan, pool = self._addresses.plan, next(filter(None, (code.pool(stream) for code in self._code)), None)
        driver = next(code.driver for code in plan.code if isinstance(code, CpuCode))
        return self.job().finish(self._addresses.registers, driver, stream, pool, plan)

    def _prepare(self, in_loop: bool, steps: Sequence[Step]) -> list[Callable[[], object]]:
        addresses, writers = self._addresses, list[Callable[[], object]]()
        for step in steps:
            if isinstance(step, Launch):
                zigzags = in_loop and _has_large_weights(addresses.plan.code[step.code])
                writers += [partial(self._job.launch, *launch, zigzags) for launch in self._launches(step)]
            elif isinstance(step, Copy):
                ends = *addresses.address(step.target), *addresses.address(step.source)
                writers.append(partial(self._job.emit, Op.COPY, addresses.registers.of(step.target.type.nbytes), *ends))
            elif isinstance(step, Bind):
                sources = (
                    [addresses.address(step.source, 8 * n) for n in range(len(step.symbols))] if step.source else []
                )
                writers.append(partial(self._write_bind, step, sources, addresses.halt(step)))
            else:
                write = self._write_loop if isinstance(step, Loop) else self._write_branch
                writers.append(
                    partial(
                        write,
                        addresses.address(step.flag),
                        *(self._prepare(in_loop or isinstance(step, Loop), x) for x in step.bodies),
                    )
                )
        return writers

    def _launches(self, step: Launch) -> list[_Launch]:
        addresses, tensors = self._addresses, (*step.inputs, *step.outputs, step.scratch or step.outputs[0])
        code = addresses.plan.code[step.code]
        assert isinstance(code, CpuCode)
        self._code.append(code)
        return code.launches(addresses.registers, lambda n, offset: addresses.address(tensors[n], offset), len(tensors))

    def _write_bind(self, bind: Bind, sources: Sequence[Address], halt: int) -> None:
        job, registers = self._job, self._addresses.registers
        for symbol, source in zip(bind.symbols, sources, strict=False):
            job.emit(Op.LOAD, registers.of(symbol.dim), *source)
        for instruction in registers.instructions[bind]:
            job.emit(*instruction)
        job.emit(Op.HALT_IF, self._addresses.halted, self._addresses.plan.binds.index(bind) + 1, halt)

    def _write_loop(self, flag: Address, body: Sequence[Callable[[], object]]) -> None:
        leave = self._job.emit(Op.JUMP_UNLESS, 0, *flag)
        _call_all(body)
        self._job.emit(Op.JUMP, leave - 1)
        self._job.land(leave)

    def _write_branch(self, flag: Address, *sides: Sequence[Callable[[], object]]) -> None:
        skip = self._job.emit(Op.JUMP_UNLESS, 0, *flag)
        _call_all(sides[0])
        leave = self._job.emit(Op.JUMP, 0)
        self._job.land(skip)
        _call_all(sides[1])
        self._job.land(leave)


def is_native(step: Step, code: Sequence[object]) -> bool:
    """Whether a job can hold a step."""
    if isinstance(step, Launch):
        return isinstance(code[step.code], CpuCode)
    inner = (x for body in step.bodies for x in body)
    return all(x.space == HOST.name for x in step.tensors) and all(is_native(x, code) for x in inner)


def _has_large_weights(code: object) -> bool:
    return isinstance(code, CpuCode) and sum(x.handle.nbytes for x in code.weights) > _LARGE_WEIGHT_BYTES


def _call_all(functions: Sequence[Callable[[], object]]) -> None:
    for function in functions:
        function()
