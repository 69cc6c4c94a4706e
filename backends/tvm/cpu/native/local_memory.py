"""Scratch memory that each thread has to itself, in the same place for every kernel.

In the arena it would lie where other cores have just read or written tensors, and each store would first have to take
its line out of their caches.
"""

import mmap
import weakref
from typing import Any

import numpy as np

from rabbet.graph import NDArray

LOCAL_BYTES = 4 << 20
"""For each thread. Only the pages that kernels use take memory."""

_memories: weakref.WeakKeyDictionary[Any, dict[int, NDArray]] = weakref.WeakKeyDictionary()


def local_memory(stream: Any, threads: int) -> NDArray:
    """Each stream has its own, as it runs one kernel at a time."""
    memories = _memories.setdefault(stream, {})
    if threads not in memories:
        memories[threads] = np.frombuffer(mmap.mmap(-1, threads * LOCAL_BYTES, mmap.MAP_PRIVATE), np.uint8)
    return memories[threads]
