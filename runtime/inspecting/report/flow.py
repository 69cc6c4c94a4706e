"""A plan as pictures show it: which step feeds which, and what lies where in each arena."""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from rabbet.lowering.plan import Buffer, Plan, Port, Step, Tensor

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
    def __init__(self, plan: Plan) -> None:
        self.entries = [port for ports in plan.entries for port in ports]
        self.stations: list[Station] = [*self.entries, *plan.steps, *plan.exits]

    def reads(self, position: int) -> tuple[Tensor, ...]:
        if isinstance(station := self.stations[position], Port):
            return () if position < len(self.entries) else (station.tensor,)
        return station.inputs

    def writes(self, position: int) -> tuple[Tensor, ...]:
        if isinstance(station := self.stations[position], Port):
            return (station.tensor,) if position < len(self.entries) else ()
        return station.outputs

    def arrows(self) -> list[Arrow]:
        """Views have no step of their own, so a tensor comes from whatever wrote any of its bytes."""
        written: defaultdict[Buffer, list[tuple[int, Tensor]]] = defaultdict(list)
        arrows: dict[tuple[int, int], Arrow] = {}
        for position in range(len(self.stations)):
            for tensor in self.reads(position):
                for source, part in written[tensor.buffer]:
                    if part is tensor or _overlap(part, tensor):
                        arrows.setdefault((source, position), Arrow(source, position, part))
            for tensor in self.writes(position):
                written[tensor.buffer].append((position, tensor))
        return list(arrows.values())

    def slots(self) -> list[Slot]:
        slots: dict[Buffer, Slot] = {}
        for position, station in enumerate(self.stations):
            for tensor in (station.tensor,) if isinstance(station, Port) else station.tensors:
                if (buffer := tensor.buffer).slot is not None:
                    new = Slot(tensor.name, buffer.space, buffer.slot, buffer.type.nbytes, position, position)
                    slots[buffer] = slots.get(buffer, new)._replace(last=position)
        return list(slots.values())


def _overlap(a: Tensor, b: Tensor) -> bool:
    return max(a.offset, b.offset) < min(a.offset + a.type.nbytes, b.offset + b.type.nbytes)
