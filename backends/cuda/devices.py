"""Finding NVIDIA's GPUs, by asking the driver itself.

cuda-bindings cannot do this job: the answer says which extra to install, so it is needed before any CUDA package is
there. Every default compile asks, too, and without a GPU that takes 2 ms, where importing the bindings takes 27.
"""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rabbet.backends.commands.lists import CFunction
from rabbet.graph import Error

# Members of cuda.h's CUdevice_attribute.
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76


@dataclass(frozen=True)
class Device:
    """A CUDA device, with what kernels are fitted to."""

    number: int
    name: str
    capability: int
    """90 for compute capability 9.0."""
    multiprocessors: int


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def failure(name: str, status: int) -> Error:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(text))
    return Error(f"CUDA's {name} failed: {(text.value or b'unknown error').decode()}")


@cache
def function(name: str) -> CFunction:
    """One of the driver's functions, for a command list to call."""
    return CFunction.of(_library(), name, partial(failure, name))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise failure(name, status)


def _integer(name: str, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(name, ctypes.byref(result), *arguments)
    return result.value


def driver_version() -> int:
    """The newest CUDA that the driver runs: 13000 for 13.0."""
    return _integer("cuDriverGetVersion")


@cache
def devices() -> tuple[Device, ...]:
    try:
        _call("cuInit", 0)
    except (OSError, Error):
        return ()
    return tuple(map(_device, range(_integer("cuDeviceGetCount"))))


def _device(number: int) -> Device:
    handle, name = _integer("cuDeviceGet", number), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), handle)
    major, minor, multiprocessors = (
        _integer("cuDeviceGetAttribute", attribute, handle) for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS)
    )
    return Device(number, name.value.decode(), 10 * major + minor, multiprocessors)
