"""Weights that stay in their file until a backend packs them, so that a large model is in memory only once."""

import os
import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
from blake3 import blake3

from rabbet.graph import Kind, ModelError, NDArray, Node, Primitive, TensorType, Value
from rabbet.graph.attributes import Attributes

LARGE_FILE, LARGE_TENSOR = 16 << 20, 64 << 10
"""The bytes from which a file's tensors, and which of them, are left in it."""
_PIECE = 8 << 20


class WeightFile:
    """An open file, which may be renamed or deleted. If its bytes change, reading it is an error."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.size, self._digest = self._stamp[0], Future[str]()
        Thread(target=self._find_digest, name="rabbet-digest", daemon=True).start()

    def _find_digest(self) -> None:
        try:
            self._digest.set_result(self._current_digest())
        except BaseException as error:
            self._digest.set_exception(error)

    @property
    def digest(self) -> str:
        """Of the bytes that it was opened with. They are read while the opener goes on."""
        return self._digest.result()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _current_digest(self) -> str:
        digest, piece, offset = blake3(), memoryview(bytearray(_PIECE)), 0
        while count := os.preadv(self._descriptor, [piece], offset):
            digest.update(piece[:count])
            offset += count
        return digest.hexdigest()

    def read(self, offset: int, count: int) -> NDArray:
        data, done = np.empty(count, np.uint8), 0
        while done < count and (more := os.preadv(self._descriptor, [data.data[done:]], offset + done)):
            done += more
        if (stamp := self._current_stamp()) != self._stamp or done < count:
            if done < count or self._current_digest() != self.digest:
                raise ModelError(
                    f"{self.path} has changed since it was loaded, and its weights were in it; load it again"
                )
            self._stamp = stamp
        return data

    def weight(self, offset: int, type: TensorType) -> Value:
        """The tensor at an offset, as a deferred constant."""
        (value,) = Node(_READ, (), _Place(_Extent(self, self.digest, offset, type)), [type]).outputs
        value.is_constant = value.is_weight = True
        return value


@dataclass(frozen=True, eq=False, repr=False)
class _Extent:
    source: WeightFile | NDArray
    """In a pickle, which may go to another machine, the elements themselves."""
    digest: str
    offset: int
    type: TensorType

    def read(self) -> NDArray:
        if not isinstance(self.source, WeightFile):
            return self.source
        return self.source.read(self.offset, self.type.nbytes).view(self.type.dtype).reshape(self.type.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Extent, (self.read(), self.digest, self.offset, self.type)

    def __repr__(self) -> str:
        return f"{self.type} at {self.offset} of {self.digest}"


class _Place(Attributes):
    extent: _Extent


_READ = Primitive("read", Kind.INDEX, lambda extent: extent.type, lambda extent: extent.read(), _Place)
