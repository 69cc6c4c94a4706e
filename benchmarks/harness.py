"""Timing engines against each other: each in a process of its own, taking turns while the others are suspended.

So no engine's idle threads spin while another is timed, each keeps its own settings, and each starts cold.
"""

import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import psutil

_one_at_a_time = Lock()


@dataclass(frozen=True)
class Ready:
    """An engine that has loaded its model."""

    run: Callable[..., Any]
    """One call, which returns when its outputs are there. Under traffic, it is given a request."""
    outputs: Callable[[Any], Sequence[Any]] = list
    """What `run` gave, as a list of host arrays. It is not timed."""
    details: Callable[[], Mapping[str, Any]] = dict
    retune: Callable[[], None] | None = None
    """Makes again, with the machine to itself, the choices that it made by timing while others compiled."""


@dataclass(frozen=True)
class Engine:
    prepare: Callable[[], Ready]
    """It is pickled, so it is a module's function or a `partial` of one."""
    imports: Sequence[str] = ()
    """Modules whose loading counts neither as compile time nor as memory."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """Times are in seconds."""

    median: float
    spread: float
    """The range of the rounds' medians between their quartiles, as a share of the median."""
    compile_time: float
    """From the model's file to the end of the first call."""
    peak_bytes: int
    """The process's peak resident memory, beyond what it held after the imports."""
    rounds: Sequence[float]
    details: Mapping[str, Any]


class Disagreement(Exception):
    """An engine's outputs are wrong, so its time would mean nothing."""


class _Worker:
    """An engine in its own process, where these methods are called."""

    current: "_Worker"

    def __init__(self, engine: Engine, cores: int | None) -> None:
        if cores is not None:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        faulthandler.enable()
        os.environ.update(engine.environment)
        self.engine, _Worker.current = engine, self

    def start(self) -> list[np.ndarray]:
        for module in self.engine.imports:
            importlib.import_module(module)
        self.baseline, start = memory("VmRSS"), time.perf_counter()
        self.ready = self.engine.prepare()
        first = self.ready.run()
        self.compile_time = time.perf_counter() - start
        gc.collect()
        return [np.array(x) for x in self.ready.outputs(first)]

    def retune(self) -> None:
        if self.ready.retune:
            self.ready.retune()

    def turn(self, seconds: float) -> float:
        """The median call, after a quarter as long again to wake threads and refill caches."""
        _time(self.ready.run, seconds / 4, calls=1)
        return statistics.median(_time(self.ready.run, seconds, calls=3))

    def serve(self, requests: Sequence[Any]) -> list[float]:
        """The time of each request."""
        return [_time(partial(self.ready.run, request), 0, calls=1)[0] for request in requests]

    def answer(self, request: Any) -> list[np.ndarray]:
        return [np.array(x) for x in self.ready.outputs(self.ready.run(request))]

    def finish(self, rounds: Sequence[float]) -> Result:
        low, median, high = map(float, np.percentile(rounds, [25, 50, 75]))
        peak = memory("VmHWM") - self.baseline
        return Result(median, (high - low) / median, self.compile_time, peak, rounds, self.ready.details())


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_Worker.current, method)(*arguments)


def _time(run: Callable[[], Any], seconds: float, calls: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < calls:
        run()
        times.append(time.perf_counter() - start)
    return times


def memory(kind: str) -> int:
    (kibibytes,) = re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


@contextmanager
def process(engine: Engine, cores: int | None) -> Iterator[Callable[..., Any]]:
    """A function that calls a worker's methods. Between calls, the worker's process is suspended."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _Worker, (engine, cores)) as pool:
        child = psutil.Process(pool.submit(os.getpid).result())

        def call(method: str, *arguments: Any) -> Any:
            child.resume()
            result = pool.submit(_call, method, *arguments).result()
            child.suspend()
            return result

        try:
            yield call
        finally:
            if child.is_running():
                child.resume()


@contextmanager
def alone() -> Iterator[None]:
    """Suspend the processes of this run that are still compiling, so that a case has the machine to itself."""
    with _one_at_a_time:
        paused = []
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_STOPPED:
                    child.suspend()
                    paused.append(child)
        try:
            yield
        finally:
            for child in paused:
                with suppress(psutil.NoSuchProcess):
                    child.resume()


def outputs_of(engine: Engine) -> list[np.ndarray]:
    with process(engine, None) as call:
        return list(call("start"))


def compare(
    engines: Mapping[str, Engine],
    check: Callable[[str, Sequence[np.ndarray]], str | None],
    *,
    rounds: int = 10,
    seconds: float = 0.2,
    cores: int | None = None,
) -> dict[str, Result]:
    """Time the engines in interleaved rounds of so many seconds each, on so many cores.

    First `check` gets each engine's name and outputs. If it says what is wrong, `Disagreement` is raised.
    Several threads may call this at once: the rounds run `alone`.
    """
    with ExitStack() as stack:
        calls = {}
        for name, engine in engines.items():
            calls[name] = stack.enter_context(process(engine, cores))
            if problem := check(name, calls[name]("start")):
                raise Disagreement(f"{name}: {problem}")
        names = list(engines)
        times: dict[str, list[float]] = {name: [] for name in names}
        with alone():
            for call in calls.values():
                call("retune")
            for _ in range(rounds):
                for name in names:
                    times[name].append(calls[name]("turn", seconds))
                names.append(names.pop(0))
        return {name: call("finish", times[name]) for name, call in calls.items()}


def save(path: Path, rows: Sequence[Any], packages: Sequence[str], **summary: Any) -> None:
    """Write results as JSON, with the processor and the versions that they came from."""
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    versions = {name: found.version for name in packages for found in metadata.distributions(name=name)}
    report = {"processor": processors[0], "versions": versions, **summary, "results": rows}
    path.write_text(json.dumps(report, indent=1, default=vars) + "\n")
