"""A CUDA device's memory, whose handles are CuPy arrays, and streams on it."""

import sys
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import runtime

from rabbet.backends.cuda import driver
from rabbet.backends.space import Space, Stream
from rabbet.graph import Error, InputError, NDArray, TensorType
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Handle
from rabbet.lowering.registers import Registers

T = TypeVar("T")

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory
_STAGING_BYTES = 1 << 20
_MOST_FLAGS = 256
_BUSY = cupy.RawKernel(
    'extern "C" __global__ void busy() { for (auto t = clock64(); clock64() - t < 500000;); }', "busy"
)


class DeviceMemoryError(Error, MemoryError):
    """The device is out of memory. The process can go on."""


class CudaStream(Stream):
    """A non-blocking CUDA stream, which waits for no other unless it is told to."""

    def __init__(self, space: "CudaSpace") -> None:
        self.space = space
        with space.current():
            self._own = self._stream = cupy.cuda.Stream(non_blocking=True)
            self._event = cupy.cuda.Event(disable_timing=True)
        self.pointer: int = self._stream.ptr
        self._joined: Any = None
        """The caller's stream that was joined last, as long as nothing has been queued on any other."""
        self._before: list[tuple[int, Any]] = []
        self._staging: NDArray = np.empty(0, np.uint8)
        self._staged, self._has_waited = 0, False
        self._owned: dict[object, Any] = {}

    def __enter__(self) -> None:
        device = runtime.getDevice()
        runtime.setDevice(self.space.number)
        self._before.append((device, cupy.cuda.get_current_stream()))
        self._stream.use()
        self._joined = None

    def __exit__(self, kind: object = None, error: object = None, *traceback: object) -> None:
        device, stream = self._before.pop()
        stream.use()
        if device != self.space.number:
            runtime.setDevice(device)
        if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
            raise self.space.exhausted(error) from None

    def owned(self, make: Callable[["CudaStream"], T]) -> T:
        """What `make` gives for this stream, made once: a library's handle, say."""
        if make not in self._owned:
            with self.space.current():
                self._owned[make] = make(self)
        made: T = self._owned[make]
        return made

    def upload(self, target: Handle, source: NDArray) -> None:
        staged = self._stage(target)
        staged[...] = source
        runtime.memcpyAsync(target.data.ptr, staged.ctypes.data, staged.nbytes, runtime.memcpyDefault, self.pointer)

    def download(self, target: NDArray, source: Handle) -> None:
        source = source if source.flags.c_contiguous else source.copy()
        staged = self._stage(source)
        runtime.memcpyAsync(staged.ctypes.data, source.data.ptr, staged.nbytes, runtime.memcpyDefault, self.pointer)
        self.synchronize()
        target[...] = staged

    def _stage(self, like: Handle) -> NDArray:
        """Pinned memory, which the device copies without the host. It is used again once the stream has drained."""
        nbytes = -(-like.nbytes // 64) * 64
        if (wanted := self._staged + nbytes) > self._staging.size:
            self.synchronize()
            if self._staging.size < 2 * nbytes:
                size = max(wanted, _STAGING_BYTES)
                self._staging = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        start, self._staged = self._staged, self._staged + nbytes
        return np.ndarray(like.shape, like.dtype, self._staging, start)

    def copy(self, target: Handle, source: Handle) -> None:
        if target.flags.c_contiguous and source.flags.c_contiguous:
            runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, self.pointer)
        else:
            target[...] = source

    def fill(self, target: Handle, element: NDArray) -> None:
        """Repeat an element of up to four bytes."""
        driver.fill(target.data.ptr, target.nbytes, element, self.pointer)

    def commands(self, registers: Registers | None, sizes: Mapping[Symbol, int]) -> driver.CudaCommandList:
        return driver.CudaCommandList(self, registers, sizes)

    def _callers(self, current: Any) -> set[int]:
        """The streams on which the calling thread's CuPy and PyTorch work goes. Usually they are the same one."""
        streams = {current.ptr}
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            # As PyTorch's own generated code asks: `torch.cuda.current_stream` takes microseconds.
            streams.add(torch._C._cuda_getCurrentRawStream(self.space.number))
        return streams

    def _order(self, first: int, *later: int) -> None:
        runtime.eventRecord(self._event.ptr, first)
        for stream in later:
            runtime.streamWaitEvent(stream, self._event.ptr)

    def follow_caller(self) -> None:
        self._has_waited = False
        for caller in self._callers(self._before[0][1]):
            self._order(caller, self.pointer)

    def lead_caller(self) -> None:
        # After a call that read a flag, an event would only send the caller to the idle device and back.
        if not (self._has_waited and self._stream.done):
            self._order(self.pointer, *self._callers(self._before[0][1]))

    def join_caller(self) -> bool:
        caller = cupy.cuda.get_current_stream()
        if runtime.getDevice() != self.space.number or len(self._callers(caller)) > 1:
            return False
        # One object stands for every thread's own default stream.
        if caller is not self._joined or caller.ptr == runtime.streamPerThread:
            self._order(self.pointer, caller.ptr)
        self._stream, self.pointer, self._joined = caller, caller.ptr, None
        return True

    def leave_caller(self) -> None:
        caller, self._stream, self.pointer = self._stream, self._own, self._own.ptr
        self._order(caller.ptr, self.pointer)
        self._joined = caller

    def flag(self, number: int) -> tuple[Handle, memoryview] | None:
        if number >= _MOST_FLAGS:
            return None
        pinned, start = self.owned(_flags), number * self.space.alignment
        memory = cupy.cuda.UnownedMemory(pinned.ptr + start, 1, pinned, self.space.number)
        return cupy.ndarray((), bool, cupy.cuda.MemoryPointer(memory, 0)), np.frombuffer(
            pinned, np.uint8, 1, start
        ).data

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.pointer)
        self._staged, self._has_waited = 0, True

    def record(self, launches: Callable[[], object]) -> Callable[[], object]:
        """Capture the launches as one CUDA graph, and give the function that replays it."""
        self._stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            launches()
        finally:
            graph = self._stream.end_capture()

        def replay(_alive: object = launches) -> None:
            graph.launch(self._stream)

        return replay

    def stall(self) -> None:
        _BUSY((1,), (1,), (), stream=self._stream)

    def time(self, launch: Callable[[], object]) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self._stream)
        launch()
        end.record(self._stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def release_memory(self) -> None:
        """Give the device back the blocks that CuPy's pool keeps for this stream alone."""
        with self.space.current():
            self.synchronize()
            cupy.get_default_memory_pool().free_all_blocks(self._stream)

    def close(self) -> None:
        self.release_memory()
        with self.space.current():
            self._owned.clear()
        self._staging = np.empty(0, np.uint8)


class CudaSpace(Space):
    """A device's memory, which comes from CuPy's allocator, so the host program's pool and its limit apply."""

    name = "cuda"
    alignment = 256
    records = True

    def __init__(self, number: int) -> None:
        self.number = number

    def current(self) -> Any:
        """A context manager inside which this device is the current one."""
        return cupy.cuda.Device(self.number)

    def exhausted(self, error: Exception) -> DeviceMemoryError:
        return DeviceMemoryError(
            f"CUDA device {self.number} is out of memory: {error} Close models or contexts that are not in use, "
            'use a smaller batch, or compile with precision="float16".'
        )

    def allocate(self, nbytes: int) -> Handle:
        return self.empty(TensorType((nbytes,), np.dtype(np.uint8)))

    def empty(self, type: TensorType) -> Handle:
        try:
            with self.current():
                return cupy.ndarray(type.shape, type.dtype)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise self.exhausted(error) from None

    def view(self, handle: Handle, offset: int, type: TensorType) -> Handle:
        return cupy.ndarray(type.shape, type.dtype, handle.data + offset)

    def unowned(self, handle: Handle) -> Handle:
        memory = cupy.cuda.UnownedMemory(handle.data.ptr, handle.nbytes, None, self.number)
        return cupy.ndarray(handle.shape, handle.dtype, cupy.cuda.MemoryPointer(memory, 0), handle.strides)

    def store(self, data: NDArray) -> Handle:
        handle, data = self.empty(TensorType(data.shape, data.dtype)), np.ascontiguousarray(data)
        with self.current():
            stream = cupy.cuda.get_current_stream()
            runtime.memcpyAsync(handle.data.ptr, data.ctypes.data, data.nbytes, runtime.memcpyDefault, stream.ptr)
            stream.synchronize()
        return handle

    def adopt(self, array: Any) -> Handle | None:
        if not isinstance(array, cupy.ndarray):
            if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA:
                array = _shared(array, cupy.from_dlpack)
            elif hasattr(array, "__cuda_array_interface__"):
                array = _shared(array, cupy.asarray)
            else:
                return None
        if array.size and (number := array.data.device_id) != self.number:
            raise InputError(
                f"an array is on CUDA device {number}, and the model on device {self.number}: "
                f"move the array, or compile with device={number}"
            )
        return array

    def obstacle(self, array: Handle, alignment: int, *, writable: bool) -> str | None:
        if not array.flags.c_contiguous:
            return "it is not dense and row-major"
        alignment = max(alignment, array.itemsize)
        return f"it is not aligned to {alignment} bytes" if array.data.ptr % alignment else None

    def address(self, handle: Handle) -> int:
        address: int = handle.data.ptr
        return address

    def stream(self) -> CudaStream:
        return CudaStream(self)


def _flags(stream: CudaStream) -> Any:
    """Pinned memory has the same address on the host and on the device."""
    return cupy.cuda.alloc_pinned_memory(_MOST_FLAGS * stream.space.alignment)


def _shared(array: Any, convert: Callable[[Any], Handle]) -> Handle:
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        return cupy.from_dlpack(array.detach() if array.requires_grad else array)
    # Other libraries do not say which stream they use, and may reuse the memory at once: let go when the work is done.
    adopted = convert(array)
    weakref.finalize(adopted, _release_when_idle, array, adopted.data.device_id).atexit = False
    return adopted


def _release_when_idle(_array: Any, device: int) -> None:
    cupy.cuda.get_current_stream(device).synchronize()


@cache
def cuda_space(device: int = 0) -> CudaSpace:
    return CudaSpace(device)
