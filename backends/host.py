"""Host memory, whose handles are NumPy arrays."""

import sys
import time
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any, cast

import numpy as np

from rabbet.backends.space import Space, Stream
from rabbet.graph import NDArray, TensorType, dtypes


class HostStream(Stream):
    """Host kernels have finished when they return, so there is nothing to order."""

    def copy(self, target: NDArray, source: NDArray) -> None:
        target[...] = source

    upload = download = copy

    def time(self, launch: Callable[[], object]) -> float:
        start = time.perf_counter()
        launch()
        return time.perf_counter() - start


class HostSpace(Space):
    name = "host"

    def allocate(self, nbytes: int) -> NDArray:
        block = np.empty(nbytes + self.alignment, np.uint8)
        start = -self.address(block) % self.alignment
        return block[start : start + nbytes]

    def view(self, handle: NDArray, offset: int, type: TensorType) -> NDArray:
        data = handle if handle.ndim == 1 and handle.dtype == np.uint8 else handle.reshape(-1).view(np.uint8)
        return np.ndarray(type.shape, type.dtype, data, offset)

    def store(self, data: NDArray) -> NDArray:
        handle: NDArray = self.empty(TensorType(data.shape, data.dtype))
        handle[...] = data
        return handle

    def adopt(self, array: Any) -> NDArray | None:
        if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
            # PyTorch exports neither a tensor that has a gradient nor, to NumPy, bfloat16.
            if array.dtype == torch.bfloat16:
                return np.asarray(array.detach().view(torch.int16)).view(dtypes.bfloat16)
            return np.asarray(array.detach())
        if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
            return np.from_dlpack(array)
        return np.asarray(memoryview(array) if isinstance(array, bytes) else array)

    def obstacle(self, array: NDArray, alignment: int, *, writable: bool) -> str | None:
        flags = array.flags
        if not flags.c_contiguous:
            return "it is not dense and row-major"
        if not array.dtype.isnative:
            return "its byte order is not this machine's"
        if not flags.aligned or (alignment > 1 and self.address(array) % alignment):
            return f"it is not aligned to {max(alignment, array.dtype.alignment)} bytes"
        return "it is read-only" if writable and not flags.writeable else None

    def address(self, handle: NDArray) -> int:
        try:
            return addressof(c_char.from_buffer(cast(Any, handle)))
        except (TypeError, ValueError):
            # It is read-only, empty or strided. This way takes three times as long.
            return handle.ctypes.data

    def stream(self) -> Stream:
        return HostStream()


HOST = HostSpace()
