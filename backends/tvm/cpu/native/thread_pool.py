"""Running lists of kernels in native code, on the calling thread and its team of workers.

A *job* is an array of int64: steps, each with its arguments, and then a zero. A step's items are cut into shares. Any
thread may claim any share, so the caller never waits for a worker to wake up, and finishes alone if none does.
"""

import ctypes
import os
import threading
import weakref
from enum import IntEnum
from typing import Any

import numpy as np

from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.library import Library
from rabbet.graph import NDArray

_LIBC = ctypes.CDLL(None)

# Words that different threads write are this far apart, so that each has a cache line to itself.
LINE = 16
SHARES_A_THREAD = 4


class Step(IntEnum):
    """The words of a step."""

    LENGTH = 0
    ROUTINE = 1
    ITEMS = 2
    SHARES = 3
    ARGUMENTS = 4


class State(IntEnum):
    """The words of a team's state."""

    THREADS = 0
    STOP = 1
    JOB = LINE
    """The job in progress, or zero."""
    DONE_BEFORE = LINE + 1
    """What `DONE` was when it began."""
    JOBS = LINE + 2
    DONE = 2 * LINE
    """How many shares the team has ever finished."""
    ACTIVE = 3 * LINE
    """How many workers may be reading the job."""
    SLEEPERS = 4 * LINE
    SEMAPHORE = 5 * LINE
    """The C library's, on which workers sleep."""
    CLAIMS = 6 * LINE
    """For each share, the value that `DONE` has after the latest step in which it was claimed."""


class Driver:
    """The native functions that `driver.py` writes."""

    def __init__(self, code: bytes) -> None:
        self._library = Library(code, ["alone", "lead", "serve"])
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self.alone, self.lead, self.serve = map(signature, self._library.addresses)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_driver, (self._library.code,)


_drivers: dict[bytes, Driver] = {}


def load_driver(code: bytes) -> Driver:
    return _drivers.get(code) or _drivers.setdefault(code, Driver(code))


class Team:
    """Workers that spin for a moment after a job, and then sleep. They end when the team is dropped."""

    def __init__(self, driver: Driver, threads: int) -> None:
        state = HOST.store(np.zeros(State.CLAIMS + LINE * SHARES_A_THREAD * threads, np.int64))
        state[State.THREADS] = threads
        _LIBC.sem_init(_semaphore(state), 0, 0)
        self.address = HOST.address(state)
        workers = [
            threading.Thread(target=driver.serve, args=(self.address, number), name="rabbet-tvm-cpu", daemon=True)
            for number in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _disband, state, workers, os.getpid())


def _disband(state: NDArray, workers: list[threading.Thread], owner: int) -> None:
    # After a fork, the workers are the parent's.
    if os.getpid() == owner:
        state[State.STOP] = 1
        for _ in workers:
            _LIBC.sem_post(_semaphore(state))
        for worker in workers:
            worker.join()


def _semaphore(state: NDArray) -> ctypes.c_void_p:
    return ctypes.c_void_p(HOST.address(state[State.SEMAPHORE :]))


_teams: weakref.WeakKeyDictionary[Any, dict[int, Team]] = weakref.WeakKeyDictionary()


def team_of(stream: Any, driver: Driver, threads: int) -> Team:
    """Each stream has its own, so that contexts never wait for each other."""
    teams = _teams.setdefault(stream, {})
    return teams.get(threads) or teams.setdefault(threads, Team(driver, threads))
