"""Recording a plan for the device buffers that a caller passes again and again, so that none is copied or rebound."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from rabbet.backends.bounded import Bounded
from rabbet.backends.space import Space
from rabbet.lowering.backend import Handle

MOST_RECORDINGS = 8

Recorded = TypeVar("Recorded")
Handles = Mapping[str, Handle]


class Recordings(Generic[Recorded]):
    """What `record` made of some inputs and buffers, by their addresses. It keeps none of the caller's memory alive."""

    def __init__(self, space: Space, record: Callable[[Handles, Handles], Recorded]) -> None:
        self._space, self._record = space, record
        self._recorded: Bounded[Recorded] = Bounded(MOST_RECORDINGS)
        self._sightings: Bounded[int] = Bounded(4 * MOST_RECORDINGS)
        self._patience = 1

    def find(self, inputs: Handles, buffers: Handles) -> Recorded | None:
        """None until the same addresses have come often enough."""
        address = self._space.address
        key = tuple([(address(x), x.strides) for x in (*inputs.values(), *buffers.values())])
        return self._recorded.get(key) or self._sight(key, inputs, buffers)

    def _sight(self, key: Hashable, *sides: Handles) -> Recorded | None:
        if (sightings := self._sightings.pop(key, 0)) < self._patience:
            self._sightings.add(key, sightings + 1)
            return None
        if len(self._recorded) == MOST_RECORDINGS:
            # A recording costs many calls' time, so a caller whose addresses keep changing gets ever fewer.
            self._patience *= 2
        unowned = [{name: self._space.unowned(x) for name, x in side.items()} for side in sides]
        return self._recorded.add(key, self._record(*unowned))
