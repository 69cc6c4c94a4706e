"""Which calls get plans for exactly their shapes, where those are faster than the one plan for all: on a GPU."""

from collections.abc import Hashable, Mapping
from typing import Any


class FixedShapes(set[Hashable]):
    """The input shapes that have such plans: those that were asked for, and the first few that calls bring.

    A caller with one batch size, or a few, so never meets the plan for open sizes. One who has given a range of sizes
    expects many, and none of those calls waits for a plan of its own.
    """

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def has(self, inputs: Mapping[str, Any]) -> bool:
        """For arrays or types by input name, as are the others."""
        return _key(inputs) in self

    def admits(self, inputs: Mapping[str, Any]) -> bool:
        """`has`, after taking them in if there is still room."""
        if len(self) < self._room:
            self.keep(inputs)
        return self.has(inputs)

    def keep(self, inputs: Mapping[str, Any]) -> None:
        self.add(_key(inputs))

    def expect_many(self) -> None:
        self._room = 0


def _key(inputs: Mapping[str, Any]) -> Hashable:
    return frozenset([(name, x.shape) for name, x in inputs.items()])
