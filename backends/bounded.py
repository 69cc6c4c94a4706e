"""A cache whose look-ups are a plain dict's, for the path that every call takes."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class Bounded(dict[Hashable, T]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def add(self, key: Hashable, value: T) -> T:
        """Drops the oldest entry if there is no room."""
        if len(self) >= self._most and key not in self:
            del self[next(iter(self))]
        self[key] = value
        return value
