"""The calls of NVIDIA's driver that CuPy lacks, through cuda-bindings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from rabbet.graph import Error, NDArray

_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}

_START_EARLY = cu.CUlaunchAttribute()
_START_EARLY.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_START_EARLY.value.programmaticStreamSerializationAllowed = 1


def _call(function: Any, *arguments: object) -> None:
    (status,) = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        _, text = cu.cuGetErrorString(status)
        raise Error(f"CUDA's {function.__name__} failed: {(text or b'unknown error').decode()}")


def fill(address: int, nbytes: int, element: NDArray, stream: int) -> None:
    """Queue the filling of device memory with an element of one, two or four bytes."""
    pattern = int.from_bytes(element.tobytes(), "little")
    _call(_MEMSETS[element.itemsize], address, pattern, nbytes // element.itemsize, stream)


def launcher(
    function: int, blocks: int, threads: int, shared_bytes: int, stream: int, arguments: Sequence[int], *, early: bool
) -> Callable[[], None]:
    """A function that launches a kernel on pointers and integers. An `early` kernel may overlap the one before."""
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    config.attrs, config.numAttrs = [_START_EARLY], int(early)
    # On a little-endian machine a narrower parameter is the start of its 64-bit slot.
    slots = np.array(arguments, np.int64)
    first, kernel = slots.ctypes.data, cu.CUfunction(function)
    pointers = np.arange(first, first + slots.nbytes, slots.itemsize, dtype=np.uintp)

    def launch(_alive: object = slots) -> None:
        _call(cu.cuLaunchKernelEx, config, kernel, pointers, 0)

    return launch
