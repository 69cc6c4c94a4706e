"""Recording a plan for the device buffers that a caller passes again and again, so that none is copied or rebound."""

from collections.abc import Callable, Hashable

from rabbet.backends.bounded import Bounded
from rabbet.backends.space import Space
from rabbet.lowering.backend import Handle
from rabbet.runtime.running.call import Handles, Runner

MOST_RECORDINGS = 8


class Recordings:
    """A runner that looks at its arrays' addresses. It keeps none of the caller's memory alive.

    `general` runs on any arrays. `record` gives a runner for those at some addresses: the first `count` of its inputs,
    and its outputs.
    """

    def __init__(self, space: Space, count: int, general: Runner, record: Callable[[Handles, Handles], Runner]) -> None:
        self._space, self._count, self._general, self._record = space, count, general, record
        self._recorded: Bounded[Runner] = Bounded(MOST_RECORDINGS)
        self._sightings: Bounded[int] = Bounded(4 * MOST_RECORDINGS)
        self._patience = 1

    def __call__(self, inputs: Handles, outputs: Handles) -> list[Handle]:
        address = self._space.address
        key = tuple([x is not None and (address(x), x.strides) for x in (*inputs[: self._count], *outputs)])
        return (self._recorded.get(key) or self._choose(key, inputs, outputs))(inputs, outputs)

    def _choose(self, key: Hashable, inputs: Handles, outputs: Handles) -> Runner:
        if (sightings := self._sightings.pop(key, 0)) < self._patience:
            self._sightings.add(key, sightings + 1)
            return self._general
        if len(self._recorded) == MOST_RECORDINGS:
            # A recording costs many calls' time, so a caller whose addresses keep changing gets ever fewer.
            self._patience *= 2
        unowned = [None if x is None else self._space.unowned(x) for x in (*inputs[: self._count], *outputs)]
        runner = self._record([*unowned[: self._count], *inputs[self._count :]], unowned[self._count :])
        return self._recorded.add(key, runner)
