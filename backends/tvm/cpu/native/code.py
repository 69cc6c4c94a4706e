"""A compiled kernel, and binding it to memory."""

from array import array
from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

from rabbet.backends.base import Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.library import Routine
from rabbet.backends.tvm.cpu.native.thread_pool import SHARES_A_THREAD, Driver, Step, Team, team_of
from rabbet.lowering.backend import Fills, Handle

# Handing work to another core takes some tenths of a microsecond, as long as about this many vector operations.
_WORK_A_SHARE = 1500


@dataclass(frozen=True)
class Pointer:
    """An argument that is an address: some bytes into one of the inputs, the output, the scratch, or the weights."""

    operand: int
    offset: int = 0


@dataclass(frozen=True)
class Stage:
    """A routine, to be run on `items` items that are independent of each other."""

    routine: Routine
    items: int
    work: int
    """About how many vector operations all items take together."""
    arguments: Sequence[int | Pointer]

    def shares(self, threads: int) -> int:
        each = min(SHARES_A_THREAD, self.work // (_WORK_A_SHARE * threads * SHARES_A_THREAD) or 1)
        return 1 if threads == 1 else max(1, min(self.items, threads * each, self.work // _WORK_A_SHARE))


class Launch(partial[None]):
    """A job, with the memory that it points to."""

    job: "array[int]"
    driver: Driver
    team: Team | None
    memory: object

    @classmethod
    def of(cls, job: "array[int]", driver: Driver, team: Team | None, memory: object) -> "Launch":
        run, state = (driver.alone, None) if team is None else (driver.lead, c_void_p(team.address))
        launch = cls(run, state, c_void_p(job.buffer_info()[0]))
        launch.job, launch.driver, launch.team, launch.memory = job, driver, team, memory
        return launch

    @classmethod
    def chain(cls, launches: Sequence["Launch"]) -> "Launch":
        job = array("q")
        for launch in launches:
            job += launch.job[:-1]
        job.append(0)
        team = next((launch.team for launch in launches if launch.team), None)
        return cls.of(job, launches[0].driver, team, launches)


class CpuCode(Fills):
    def __init__(self, stages: Sequence[Stage], weights: Sequence[Weight], driver: Driver, threads: int) -> None:
        self.stages, self.weights, self.driver, self.threads = stages, weights, driver, threads
        self._weights = [HOST.address(weight.handle) for weight in weights]
        self._is_shared = any(stage.shares(threads) > 1 for stage in stages)
        # The job, but for the addresses, and the words to which those are added.
        self._job, self._pointers = array("q"), []
        for stage in stages:
            self._job.extend(
                (Step.ARGUMENTS + len(stage.arguments), stage.routine.entry, stage.items, stage.shares(threads))
            )
            for argument in stage.arguments:
                if isinstance(argument, Pointer):
                    self._pointers.append((len(self._job), argument.operand))
                self._job.append(argument.offset if isinstance(argument, Pointer) else argument)
        self._job.append(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuCode, (self.stages, self.weights, self.driver, self.threads)

    def bind(self, inputs: Sequence[Handle], outputs: Sequence[Handle], scratch: Handle, stream: Any) -> Launch:
        handles = (*inputs, *outputs, scratch)
        addresses = [0 if handle is None else HOST.address(handle) for handle in handles] + self._weights
        job = self._job[:]
        for word, operand in self._pointers:
            job[word] += addresses[operand]
        team = team_of(stream, self.driver, self.threads) if self._is_shared else None
        return Launch.of(job, self.driver, team, (self, handles))

    def source(self) -> str:
        return "\n\n".join(stage.routine.source() for stage in self.stages)
