"""Trying the libraries' plans on the device, for what their estimates and their documentation leave open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import RLock
from typing import TYPE_CHECKING

import numpy as np

from rabbet.backends.cupy.calls import Plan, Recipe
from rabbet.graph import Value

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace, CudaStream

ONE_AT_A_TIME = RLock()
"""Held during a trial, so that two do not disturb each other."""

_LAUNCHES, _ROUNDS = 5, 3
_HOPELESS = 1.5
# As every byte of any float type, these make a small normal number, and NaN.
_SMALL, _NAN = 0x2C, 0xFF


@cache
def _stream(space: "CudaSpace") -> "CudaStream":
    return space.stream()


@contextmanager
def _trial(space: "CudaSpace") -> Iterator["CudaStream"]:
    with ONE_AT_A_TIME, (stream := _stream(space)):
        try:
            yield stream
        finally:
            stream.release_memory()


def passes_nan(plan: Plan, operands: Sequence[Value], space: "CudaSpace") -> bool:
    """Whether a call that clips gives NaN for NaN. Most kernels do, and neither library says which."""
    with _trial(space) as stream:
        return _gives_nan(plan, operands, stream)


def _gives_nan(plan: Plan, operands: Sequence[Value], stream: "CudaStream") -> bool:
    space, (*inputs, result) = stream.space, operands
    nans = space.allocate(max(x.type.nbytes for x in inputs))
    output, workspace = space.allocate(result.type.nbytes), space.allocate(plan.workspace)
    stream.fill(nans, _NAN)
    plan.bind([*[nans.data.ptr] * len(inputs), output.data.ptr], workspace.data.ptr, stream)()
    first = np.empty(1, result.dtype)
    stream.download(first, space.view(output, 0, result.type.with_shape((1,))))
    return bool(np.isnan(first[0]))


def fastest(entrants: Sequence[tuple[Recipe, Sequence[Plan]]], space: "CudaSpace") -> int:
    """The position of the winner. The libraries' own first choice is often a tenth slower than their best."""
    with _trial(space) as stream:
        times = _times(entrants, stream)
    return times.index(min(times))


def _times(entrants: Sequence[tuple[Recipe, Sequence[Plan]]], stream: "CudaStream") -> list[float]:
    values = {x for recipe, _ in entrants for _, operands in recipe.steps for x in operands}
    buffers = {x: stream.space.allocate(x.type.nbytes) for x in values}
    for buffer in buffers.values():
        stream.fill(buffer, _SMALL)
    workspace = stream.space.allocate(max(plan.workspace for _, plans in entrants for plan in plans))
    replays = []
    for recipe, plans in entrants:
        launches = [
            plan.bind([buffers[x].data.ptr for x in operands], workspace.data.ptr, stream)
            for plan, (_, operands) in zip(plans, recipe.steps, strict=True)
        ]
        replays.append(stream.record(partial(_launch_all, launches * _LAUNCHES)))
    times = [float("inf")] * len(replays)
    for _ in range(_ROUNDS):
        cut = _HOPELESS * min(times)
        for position, replay in enumerate(replays):
            if times[position] <= cut:
                # The first replay keeps the device busy while the one that is timed is queued.
                replay()
                times[position] = min(times[position], stream.time(replay))
    return times


def _launch_all(launches: Sequence[Callable[[], object]]) -> None:
    for launch in launches:
        launch()
