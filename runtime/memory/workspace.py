"""A context's working memory and streams."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeAlias
from weakref import WeakSet

import numpy as np

from rabbet.backends.base import Stack
from rabbet.backends.host import HOST
from rabbet.backends.space import Space, Stream
from rabbet.graph import InputError, NDArray, TensorType, dtypes
from rabbet.lowering.backend import Handle
from rabbet.runtime.memory.arrays import Spaces, type_of

Allocator: TypeAlias = Callable[[int, int], Any]
"""Is given a size and an alignment in bytes, and returns a writable buffer, which is dropped when it is done with."""

_MOST_SPARE = 1 << 30


class Tenant(Protocol):
    def forget_arenas(self) -> None:
        """Let go of all that points into the arenas, which are about to be replaced."""


class Workspace:
    """One arena and one stream in each space. An arena holds nothing between calls, so all plans share it."""

    def __init__(self, spaces: Spaces, backends: Mapping[str, Stack], allocators: Mapping[str, Allocator]) -> None:
        self.spaces, self.backends = spaces, backends
        self.arenas: dict[str, list[Handle]] = {}
        """Each in one block, unless it is larger than its space allows."""
        self.tenants: WeakSet[Tenant] = WeakSet()
        self._allocators = allocators
        self._streams: dict[Space, Stream] = {}

    def stream(self, space: Space) -> Stream:
        if space not in self._streams:
            self._streams[space] = space.stream()
        return self._streams[space]

    def room(self, name: str) -> int:
        """The bytes of a space's arena."""
        return sum(int(block.size) for block in self.arenas.get(name, ()))

    def reserve(self, name: str, nbytes: int, growth: float = 1.5) -> None:
        """Make room in a space. An arena grows by more than it must, lest ever longer inputs keep replacing it."""
        space, held = self.spaces[name], self.room(name)
        if held < (size := max(nbytes, space.alignment)):
            size = max(size, min(int(held * growth), size + _MOST_SPARE))
            with self.stream(space):
                self.stream(space).synchronize()
                self._vacate()
                self.arenas.pop(name, None)
                starts = range(0, size, space.largest_block)
                self.arenas[name] = [self._allocate(space, min(size - x, space.largest_block)) for x in starts]

    def view(self, name: str, offset: int, type: TensorType) -> Handle:
        """Some of an arena's bytes, as a tensor."""
        space = self.spaces[name]
        block, within = divmod(offset if type.size else 0, space.largest_block)
        return space.view(self.arenas[name][block], within, type)

    def _vacate(self) -> None:
        for tenant in list(self.tenants):
            tenant.forget_arenas()

    def _allocate(self, space: Space, nbytes: int) -> Handle:
        bytes_ = TensorType((nbytes,), dtypes.uint8)
        if (allocator := self._allocators.get(space.name)) is None:
            return space.empty(bytes_)
        block = self.spaces.adopt(f"the {space.name} allocator's buffer", allocator(nbytes, space.alignment))
        if self.spaces.of(block) is not space:
            problem: str | None = f"it is in {self.spaces.of(block).name} memory"
        elif type_of(block).nbytes < nbytes:
            problem = f"it has {type_of(block).nbytes} bytes, and {nbytes} were asked for"
        else:
            problem = space.obstacle(block, space.alignment, writable=True)
        if problem is not None:
            raise InputError(f"the {space.name} allocator's buffer cannot be used: {problem}")
        return space.view(block, 0, bytes_)

    def copier(self, target: Space, source: Space) -> Callable[[Handle, Handle], None]:
        """A function that copies to its first argument from its second, to be called inside the spaces' streams."""
        if target is source:
            return self.stream(target).copy
        if source is HOST:
            return self.stream(target).upload
        if target is HOST:
            return self.stream(source).download
        return partial(_through_host, self.stream(target), self.stream(source))

    def to_host(self, handle: Handle) -> NDArray:
        """A copy of a handle's elements, once the work that is queued on it is done."""
        space, host = self.spaces.of(handle), np.empty(*type_of(handle))
        if host.size:
            with self.stream(space):
                self.stream(space).follow_caller()
                self.stream(space).download(host, handle)
        return host

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.arenas.clear)
            stack.callback(self._vacate)
            while self._streams:
                _, stream = self._streams.popitem()
                stack.callback(stream.close)
                stack.callback(stream.synchronize)


def _through_host(receiver: Stream, sender: Stream, target: Handle, source: Handle) -> None:
    staging = np.empty(*type_of(source))
    sender.download(staging, source)
    receiver.upload(target, staging)
