"""An OpenCL device's memory, whose handles are pyopencl arrays, and command queues on it."""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from rabbet.backends.opencl import devices, driver
from rabbet.backends.opencl.commands import OpenClCommandList
from rabbet.backends.space import Space, Stream
from rabbet.graph import NDArray, TensorType, UnsupportedError, dtypes
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Handle
from rabbet.lowering.registers import Registers

# Buffers have no addresses. Their identities, spread this far apart, stand in.
_ADDRESS_BITS = 48


class OpenClStream(Stream):
    """An in-order command queue, which one of a model's contexts has to itself."""

    def __init__(self, space: "OpenClSpace") -> None:
        self.space = space
        self.queue = cl.CommandQueue(space.context)

    def __exit__(self, kind: object = None, error: object = None, *traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise driver.failure(self.space.device, error.code, error) from error

    def upload(self, target: Handle, source: NDArray) -> None:
        if not target.flags.c_contiguous:
            span, elements = self._span(target)
            elements[...] = source
            cl.enqueue_copy(self.queue, target.base_data, span, dst_offset=_bounds(target)[0])
        elif target.size:
            data = _bytes_of(np.ascontiguousarray(source, target.dtype))
            cl.enqueue_copy(self.queue, target.base_data, data, dst_offset=target.offset)

    def download(self, target: NDArray, source: Handle) -> None:
        if not (source.flags.c_contiguous and target.flags.c_contiguous and target.dtype == source.dtype):
            target[...] = self._span(source)[1]
        elif source.size:
            cl.enqueue_copy(self.queue, _bytes_of(target), source.base_data, src_offset=source.offset)

    def _span(self, handle: Handle) -> tuple[NDArray, NDArray]:
        """A host copy of all the bytes from an array's lowest to its highest, and the array's elements within it."""
        start, end = _bounds(handle)
        span = np.empty(end - start, np.uint8)
        cl.enqueue_copy(self.queue, span, handle.base_data, src_offset=start)
        return span, np.ndarray(handle.shape, handle.dtype, span, handle.offset - start, handle.strides)

    def copy(self, target: Handle, source: Handle) -> None:
        if not (target.flags.c_contiguous and source.flags.c_contiguous):
            self.upload(target, self._span(source)[1])
        elif self.space.address(target) != self.space.address(source):
            driver.copy_buffer(self.space.device, self.queue, target, source)

    def borrow(self, array: NDArray) -> Handle:
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        buffer = cl.Buffer(self.space.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=_bytes_of(array))
        return self.space.handle(buffer, 0, TensorType(array.shape, array.dtype))

    def settle(self, handle: Handle) -> None:
        # Only mapping a buffer promises that the host's memory holds what kernels wrote.
        mapped, _ = cl.enqueue_map_buffer(self.queue, handle.base_data, cl.map_flags.READ, 0, handle.nbytes, np.uint8)
        mapped.base.release(self.queue).wait()

    def commands(self, registers: Registers | None, sizes: Mapping[Symbol, int]) -> OpenClCommandList:
        return OpenClCommandList(self, registers, sizes)

    def follow_caller(self) -> None:
        self.space.queue.finish()

    def synchronize(self) -> None:
        self.queue.finish()

    def time(self, launch: Callable[[], object]) -> float:
        self.queue.finish()
        start = time.perf_counter()
        launch()
        self.queue.finish()
        return time.perf_counter() - start


class OpenClSpace(Space):
    """A device's memory, in the one OpenCL context that all models share. Callers' arrays come with `queue`."""

    name = "opencl"
    alignment = 128

    def __init__(self, device: devices.Device, context: Any) -> None:
        self.device, self.shares_host = device, device.shares_host
        self.largest_block = device.buffer_bytes // self.alignment * self.alignment
        self.context, self.queue = context, cl.CommandQueue(context)

    def handle(self, buffer: Any, offset: int, type: TensorType) -> Handle:
        handle = Array.__new__(Array)
        vars(handle).update(vars(_blank(self.queue, type)), base_data=buffer, offset=offset, events=[])
        return handle

    def check_size(self, nbytes: int) -> None:
        # Some drivers agree to any size, and fail only when the buffer is used.
        if nbytes > self.device.memory_bytes:
            raise driver.failure(self.device, cl.status_code.INVALID_BUFFER_SIZE, f"{nbytes} bytes were asked for")
        if nbytes > self.largest_block:
            raise UnsupportedError(
                f"{self.device.name} allocates at most {self.largest_block:,} bytes in one buffer, and a tensor needs "
                f"{nbytes:,}; use a smaller batch, or another backend"
            )

    def _buffer(self, nbytes: int, data: NDArray | None = None) -> Any:
        self.check_size(nbytes)
        flags = cl.mem_flags.READ_WRITE | (0 if data is None else cl.mem_flags.COPY_HOST_PTR)
        # Only such a buffer is sure to be mapped without a copy.
        flags |= cl.mem_flags.ALLOC_HOST_PTR if self.device.is_unified else 0
        try:
            return cl.Buffer(self.context, flags, max(nbytes, 1), data)
        except cl.Error as error:
            raise driver.failure(self.device, error.code, error) from None

    def allocate(self, nbytes: int) -> Handle:
        return self.empty(TensorType((nbytes,), dtypes.uint8))

    def empty(self, type: TensorType) -> Handle:
        return self.handle(self._buffer(type.nbytes), 0, type)

    def view(self, handle: Handle, offset: int, type: TensorType) -> Handle:
        return self.handle(handle.base_data, handle.offset + offset, type)

    def store(self, data: NDArray) -> Handle:
        buffer = self._buffer(data.nbytes, _bytes_of(np.ascontiguousarray(data)) if data.size else None)
        return self.handle(buffer, 0, TensorType(data.shape, data.dtype))

    def adopt(self, array: Any) -> Handle | None:
        if not isinstance(array, Array) or array.context != self.context:
            return None
        if array.base_data is not None and not isinstance(array.base_data, cl.MemoryObjectHolder):
            raise TypeError("it is in shared virtual memory, and not in a buffer")
        array.finish()
        return array

    def neighbour(self, array: Any) -> Space | None:
        return _callers_space(array.context) if isinstance(array, Array) else None

    def obstacle(self, array: Handle, alignment: int, *, writable: bool) -> str | None:
        if not array.flags.c_contiguous:
            return "it is not dense and row-major"
        alignment = max(alignment, array.dtype.itemsize)
        return f"it is not aligned to {alignment} bytes" if array.offset % alignment else None

    def address(self, handle: Handle) -> int:
        return int((handle.base_data.int_ptr << _ADDRESS_BITS) + handle.offset) if handle.size else 0

    def base(self, blocks: Sequence[Handle]) -> tuple[int, object]:
        """A table of each block's buffer and its start there. An empty tensor may lie just past the last block."""
        rows = [(0 if x.base_data is None else x.base_data.int_ptr, x.offset) for x in (*blocks, blocks[-1])]
        table = array("q", [word for row in rows for word in row])
        return table.buffer_info()[0], table

    def stream(self) -> OpenClStream:
        return OpenClStream(self)


class _CallersSpace(OpenClSpace):
    """An OpenCL context of the caller's own. Kernels cannot reach its arrays, which are copied through the host."""

    name = "another OpenCL context's"

    def __init__(self, context: Any) -> None:
        super().__init__(devices.describe("", context.devices[0]), context)
        # The runtime tells a handle's space by its class.
        self._array = type("Array", (Array,), {})

    def handle(self, buffer: Any, offset: int, type: TensorType) -> Handle:
        return self._array(self.queue, type.shape, type.dtype, data=buffer, offset=offset)

    def adopt(self, array: Any) -> Handle | None:
        if super().adopt(array) is None:
            return None
        place = {"data": array.base_data, "offset": array.offset, "strides": array.strides}
        return self._array(self.queue, array.shape, array.dtype, **place)


_callers_space = lru_cache(maxsize=8)(_CallersSpace)


@lru_cache(maxsize=1024)
def _blank(queue: Any, type: TensorType) -> Handle:
    """An array without memory. Working out each output's strides and flags would cost as much as five launches."""
    blank = Array(queue, type.shape, type.dtype, allocator=lambda nbytes: None)
    blank.allocator = None
    assert blank.flags.c_contiguous
    return blank


def _bytes_of(dense: NDArray) -> NDArray:
    return dense.reshape(-1).view(np.uint8)


def _bounds(handle: Handle) -> tuple[int, int]:
    """Where in its buffer an array's bytes start and end."""
    reaches = [(extent - 1) * stride for extent, stride in zip(handle.shape, handle.strides, strict=True)]
    low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
    return handle.offset + low, handle.offset + high + handle.dtype.itemsize


_spaces: dict[str, OpenClSpace] = {}
_lock = Lock()


def opencl_space(device: int | str | None = None) -> OpenClSpace:
    """The one space of the device at "platform:device", or of the default device."""
    found = devices.find(device)
    with _lock:
        if found.address not in _spaces:
            _spaces[found.address] = OpenClSpace(found, cl.Context([found.native]))
        return _spaces[found.address]
