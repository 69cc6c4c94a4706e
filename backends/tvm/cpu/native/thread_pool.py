"""The native driver, and the pool of workers with which the calling thread shares a launch.

A launch's items are cut into shares. Any thread may claim any share, so the caller never waits for a worker to wake up,
and finishes alone if none does.
"""

import ctypes
import os
import threading
import weakref
from enum import IntEnum
from typing import Any, Self

import numpy as np

from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.library import Library
from rabbet.graph import NDArray

_LIBC = ctypes.CDLL(None)

# Words that different threads write are this far apart, so that each has a cache line to itself.
LINE = 16
SHARES_A_THREAD, SHARES_BITS = 4, 16
# Handing work to another core takes some tenths of a microsecond, as long as about this many vector operations.
WORK_A_SHARE = 1500
# A job of about 0.1 ms or less is tried so many times with the workers, and as many without them.
BRIEF_WORK, TRIAL_RUNS = 600_000, 16


class State(IntEnum):
    """The words of a pool's state."""

    THREADS = 0
    STOP = 1
    TICKET = LINE
    """For the latest launch that was shared: what `DONE` is when it ends, and in the low bits its number of shares."""
    LAUNCH = LINE + 1
    ITEMS = LINE + 2
    RUNNING = LINE + 3
    """Whether a job is under way, during which no worker goes to sleep."""
    DONE = 2 * LINE
    """How many shares the pool has ever finished."""
    SLEEPERS = 3 * LINE
    SEMAPHORE = 4 * LINE
    """The C library's, on which workers sleep."""
    WORK = 5 * LINE
    """That of all the latest job's launches. Only the calling thread uses the words of this line."""
    RUN = WORK + 1
    """The next run's number in the period of trials; 0 unless a brief job is being repeated."""
    UNSHARED = WORK + 2
    """No launch is shared unless it has more work than this."""
    TIMES = WORK + 3
    """The least nanoseconds of the trials with the workers, and in the next word without them."""
    CLAIMS = 6 * LINE
    """For each share, the value that `DONE` has after the latest launch in which it was claimed."""


def state_words(threads: int) -> int:
    return State.CLAIMS + LINE * SHARES_A_THREAD * threads


class Driver:
    """The native functions that `driver.py` writes."""

    def __init__(self, code: bytes) -> None:
        self.code = code

    def load(self) -> Self:
        self._library = Library(self.code, ["run", "serve"])
        run, serve = self._library.addresses
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(run)
        self.serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(serve)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return load_driver, (self.code,)


_drivers: dict[bytes, Driver] = {}


def load_driver(code: bytes) -> Driver:
    return _drivers.get(code) or _drivers.setdefault(code, Driver(code).load())


class ThreadPool:
    """Workers that spin for a moment after a job, and then sleep. They end when the pool is dropped."""

    def __init__(self, driver: Driver, threads: int) -> None:
        state = HOST.store(np.zeros(state_words(threads), np.int64))
        state[State.THREADS] = threads
        _LIBC.sem_init(_semaphore(state), 0, 0)
        self.address = HOST.address(state)
        workers = [
            threading.Thread(target=driver.serve, args=(self.address, number), name="rabbet-tvm-cpu", daemon=True)
            for number in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _stop, state, workers, os.getpid())


def _stop(state: NDArray, workers: list[threading.Thread], owner: int) -> None:
    # After a fork, the workers are the parent's.
    if os.getpid() == owner:
        state[State.STOP] = 1
        for _ in workers:
            _LIBC.sem_post(_semaphore(state))
        for worker in workers:
            worker.join()


def _semaphore(state: NDArray) -> ctypes.c_void_p:
    return ctypes.c_void_p(HOST.address(state[State.SEMAPHORE :]))


_pools: weakref.WeakKeyDictionary[Any, dict[int, ThreadPool]] = weakref.WeakKeyDictionary()


def pool_of(stream: Any, driver: Driver, threads: int) -> ThreadPool:
    """Each stream has its own, so that contexts never wait for each other."""
    pools = _pools.setdefault(stream, {})
    return pools.get(threads) or pools.setdefault(threads, ThreadPool(driver, threads))
