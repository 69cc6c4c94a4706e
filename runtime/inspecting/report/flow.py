"""A plan as pictures show it: which step feeds which, and what lies where in each arena."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple, TypeAlias, cast

from rabbet.graph import dims
from rabbet.graph.ir import Sizes
from rabbet.lowering.plan import Arena, Plan, Port, Step, Storage, Tensor, flattened

Station: TypeAlias = Port | Step
"""An input, a step or an output."""


class Arrow(NamedTuple):
    """A tensor on its way between two stations, which are given by position."""

    source: int
    target: int
    tensor: Tensor


class Slot(NamedTuple):
    """A buffer's place in an arena, from one station to another."""

    tensor: str
    space: str
    offset: int
    bytes: int
    first: int
    last: int


class Flow:
    """The steps that a loop or a branch holds follow it. Bytes are counted for one value of each symbol."""

    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self.plan, self._values = plan, plan.values(sizes)
        self.stations: list[Station] = [*plan.entries, *flattened(plan.steps), *plan.exits]

    def number(self, size: int) -> int:
        return cast(int, dims.substitute(size, self._values))

    def arena(self, space: str) -> Arena:
        if not self.plan.offsets and not self.plan.domain.is_open:
            return self.plan.arenas[space]
        slots = [x for x in self.slots() if x.space == space]
        changes = sorted([*((x.first, x.bytes) for x in slots), *((x.last + 1, -x.bytes) for x in slots)])
        peak = max(accumulate(change for _, change in changes), default=0)
        return Arena(max((x.offset + x.bytes for x in slots), default=0), peak)

    def reads(self, position: int) -> tuple[Tensor, ...]:
        if isinstance(station := self.stations[position], Port):
            return () if position < len(self.plan.entries) else (station.tensor,)
        return station.reads

    def writes(self, position: int) -> tuple[Tensor, ...]:
        if isinstance(station := self.stations[position], Port):
            return (station.tensor,) if position < len(self.plan.entries) else ()
        return station.writes

    def arrows(self) -> list[Arrow]:
        """Views have no step of their own, so a tensor comes from whatever wrote any of its bytes."""
        written: defaultdict[int, list[tuple[int, Tensor]]] = defaultdict(list)
        arrows: dict[tuple[int, int], Arrow] = {}
        for position in range(len(self.stations)):
            for tensor in self.reads(position):
                for source, part in written[tensor.buffer]:
                    if (part.type, part.offset) == (tensor.type, tensor.offset) or self._overlap(part, tensor):
                        arrows.setdefault((source, position), Arrow(source, position, part))
            for tensor in self.writes(position):
                written[tensor.buffer].append((position, tensor))
        return list(arrows.values())

    def slots(self) -> list[Slot]:
        slots: dict[int, Slot] = {}
        for position, station in enumerate(self.stations):
            for tensor in (station.tensor,) if isinstance(station, Port) else station.tensors:
                if (buffer := self.plan.buffers[tensor.buffer]).storage is Storage.ARENA and not buffer.is_topmost:
                    place = self.number(buffer.offset), self.number(buffer.nbytes)
                    first = slots.get(tensor.buffer) or Slot(tensor.name, buffer.space, *place, position, position)
                    slots[tensor.buffer] = first._replace(last=position)
        return list(slots.values())

    def _overlap(self, *tensors: Tensor) -> bool:
        return max(self.number(x.offset) for x in tensors) < min(self.number(x.offset + x.type.nbytes) for x in tensors)
