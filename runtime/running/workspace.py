"""A context's working memory and streams."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rabbet.backends.host import HOST
from rabbet.backends.space import Space, Stream
from rabbet.graph import InputError, NDArray, TensorType, dtypes
from rabbet.lowering.backend import Backend, Handle
from rabbet.lowering.plan import Plan
from rabbet.runtime.arrays import Spaces, type_of

Allocator: TypeAlias = Callable[[int, int], Any]
"""Is given a size and an alignment in bytes, and returns a writable buffer, which is dropped when it is done with."""


class Workspace:
    """One arena and one stream in each space. An arena holds nothing between calls, so all plans share it."""

    def __init__(self, spaces: Spaces, backends: Mapping[str, Backend], allocators: Mapping[str, Allocator]) -> None:
        self.spaces, self.backends = spaces, backends
        self.arenas: dict[str, Handle] = {}
        self._allocators = allocators
        self._streams: dict[Space, Stream] = {}

    def stream(self, space: Space) -> Stream:
        if space not in self._streams:
            self._streams[space] = space.stream()
        return self._streams[space]

    def reserve(self, plan: Plan) -> bool:
        """Make room for a plan. True if an arena was replaced: what is bound to the old one keeps that alive."""
        replaced = False
        for name, arena in plan.arenas.items():
            space = self.spaces[name]
            held = self.arenas[name].size if name in self.arenas else 0
            if held < (size := max(arena.size, space.alignment)):
                # Growing by half keeps a run of ever longer inputs from replacing the arena each time.
                with self.stream(space):
                    self.stream(space).synchronize()
                    self.arenas[name] = self._allocate(space, max(size, held * 3 // 2))
                replaced |= held > 0
        return replaced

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
            while self._streams:
                _, stream = self._streams.popitem()
                stack.callback(stream.close)
                stack.callback(stream.synchronize)


def _through_host(receiver: Stream, sender: Stream, target: Handle, source: Handle) -> None:
    staging = np.empty(*type_of(source))
    sender.download(staging, source)
    receiver.upload(target, staging)
