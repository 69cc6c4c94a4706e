"""Timing a few of the libraries' plans for a layer. Their own first choice is often a tenth slower than their best."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from rabbet.backends.cupy.calls import Plan, Recipe

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace, CudaStream

ONE_AT_A_TIME = Lock()
"""Held during a race, so that two do not disturb each other."""

_LAUNCHES, _ROUNDS = 5, 3
_HOPELESS = 1.5
_FILLER = 0x2C  # as a byte of any float type, it makes a small normal number


def fastest(entrants: Sequence[tuple[Recipe, Sequence[Plan]]], space: "CudaSpace") -> int:
    """The position of the winner. They all run on the same made-up operands."""
    with closing(stream := space.stream()), stream:
        times = _times(entrants, stream)
    return times.index(min(times))


def _times(entrants: Sequence[tuple[Recipe, Sequence[Plan]]], stream: "CudaStream") -> list[float]:
    values = {x for recipe, _ in entrants for _, operands in recipe.steps for x in operands}
    buffers = {x: stream.space.allocate(x.type.nbytes) for x in values}
    for buffer in buffers.values():
        stream.fill(buffer, _FILLER)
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
