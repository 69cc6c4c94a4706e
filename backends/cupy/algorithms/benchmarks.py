"""Running the libraries' algorithms on the device, for what their estimates and their documentation leave open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from threading import RLock
from typing import TYPE_CHECKING

import numpy as np

from rabbet.backends.commands.lists import Commands
from rabbet.backends.cupy.specs import Algorithm, Tactic
from rabbet.graph import NDArray, Value
from rabbet.lowering.backend import Handle

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace, CudaStream

ONE_AT_A_TIME = RLock()
"""Held during a benchmark, so that two do not disturb each other."""

_LAUNCHES, _ROUNDS, _MOST_ROUNDS = 5, 3, 12
_HOPELESS, _AGREEING = 1.5, 1.05
# As every byte of any float type, these make a small normal number, and NaN.
_SMALL, _NAN = np.array(0x2C, np.uint8), np.array(0xFF, np.uint8)
_MOST_READ = 2**17
_MOST_OPERANDS = 4


@cache
def _stream(space: "CudaSpace") -> "CudaStream":
    return space.stream()


@contextmanager
def _alone(space: "CudaSpace") -> Iterator["CudaStream"]:
    with ONE_AT_A_TIME, (stream := _stream(space)):
        try:
            yield stream
        finally:
            stream.release_memory()


def _bound(algorithm: Algorithm, operands: Sequence[Handle], workspace: Handle, stream: "CudaStream") -> Commands:
    commands = stream.commands(None, {})
    algorithm.enqueue(commands, [commands.address([x]) for x in operands], commands.address([workspace]))
    return commands.finish()


def rehearse(algorithms: Sequence[Algorithm], operand_bytes: int, result_bytes: int, space: "CudaSpace") -> None:
    """Launch each once, on whatever some new memory holds. That only saves time later, so it can do without."""
    with suppress(MemoryError), _alone(space) as stream:
        _launch_each(algorithms, operand_bytes, result_bytes, stream)


def _launch_each(algorithms: Sequence[Algorithm], operand_bytes: int, result_bytes: int, stream: "CudaStream") -> None:
    most = max((algorithm.workspace for algorithm in algorithms), default=0)
    operand, result, workspace = map(stream.space.allocate, (operand_bytes, result_bytes, most))
    for algorithm in algorithms:
        _bound(algorithm, [*[operand] * _MOST_OPERANDS, result], workspace, stream)()


def keeps(special: float, algorithm: Algorithm, operands: Sequence[Value], space: "CudaSpace") -> bool:
    """Whether NaN or -inf comes out of an algorithm whose first operand is full of it. Neither library says."""
    with _alone(space) as stream:
        results = _first_results(special, algorithm, operands, stream)
    # Windows that lie in the padding give ordinary numbers.
    return bool(np.isclose(results.astype(np.float32), special, equal_nan=True).any())


def _first_results(special: float, algorithm: Algorithm, operands: Sequence[Value], stream: "CudaStream") -> NDArray:
    space, (x, *others, result) = stream.space, operands
    first, rest = space.allocate(x.type.nbytes), space.allocate(max(other.type.nbytes for other in others))
    output, workspace = space.allocate(result.type.nbytes), space.allocate(algorithm.workspace)
    stream.fill(first, np.array(special, x.dtype) if special == special else _NAN)
    stream.fill(rest, _SMALL)
    _bound(algorithm, [first, *[rest] * len(others), output], workspace, stream)()
    found = np.empty(min(result.size, _MOST_READ), result.dtype)
    stream.download(found, space.view(output, 0, result.type.with_shape(found.shape)))
    return found


def fastest(entries: Sequence[tuple[Tactic, Sequence[Algorithm]]], space: "CudaSpace") -> int:
    """The position of the fastest entry. The libraries' own first choice is often a tenth slower than their best."""
    with _alone(space) as stream:
        times = _times(entries, stream)
    return times.index(min(times))


def _times(entries: Sequence[tuple[Tactic, Sequence[Algorithm]]], stream: "CudaStream") -> list[float]:
    values = {x for tactic, _ in entries for _, operands in tactic.steps for x in operands}
    buffers = {x: stream.space.allocate(x.type.nbytes) for x in values}
    for buffer in buffers.values():
        stream.fill(buffer, _SMALL)
    workspace = stream.space.allocate(max(algorithm.workspace for _, algorithms in entries for algorithm in algorithms))
    replays = []
    for tactic, algorithms in entries:
        launches = [
            _bound(algorithm, [buffers[x] for x in operands], workspace, stream)
            for algorithm, (_, operands) in zip(algorithms, tactic.steps, strict=True)
        ]
        replays.append(stream.record(partial(_launch_all, launches * _LAUNCHES)))

    def time(replay: Callable[[], object]) -> float:
        # The first replay keeps the device busy while the one that is timed is queued.
        replay()
        return stream.time(replay)

    return least_times([partial(time, replay) for replay in replays])


def least_times(timers: Sequence[Callable[[], float]]) -> list[float]:
    """The least that each timer gives, as they take turns.

    Another process on the card only ever adds time, and seldom the same twice. So a time is believed once a second
    agrees with it, and only then is a slow entry given up.
    """
    samples = [[timer()] for timer in timers]
    for round_ in range(1, _MOST_ROUNDS):
        cut = _HOPELESS * min(map(min, samples))
        for timer, times in zip(timers, samples, strict=True):
            is_confirmed = sum(x <= _AGREEING * min(times) for x in times) > 1
            if not is_confirmed or (round_ < _ROUNDS and min(times) <= cut):
                times.append(timer())
    return list(map(min, samples))


def _launch_all(launches: Sequence[Callable[[], object]]) -> None:
    for launch in launches:
        launch()
