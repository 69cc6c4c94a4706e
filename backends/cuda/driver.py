"""The few calls of NVIDIA's driver that CuPy lacks, or that are needed before importing it."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from rabbet.graph import Error

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY = 16, 75, 76, 97
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


@dataclass(frozen=True)
class Device:
    number: int
    name: str
    capability: int
    """90 for compute capability 9.0."""
    multiprocessors: int
    shared_memory: int
    """The most bytes that one block can have."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(code, byref(text))
        raise Error(f"CUDA's {name} failed: {(text.value or b'unknown error').decode()}")


def _integer(name: str, *arguments: int) -> int:
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


def version() -> int:
    """The newest CUDA that the driver runs: 13000 for 13.0."""
    return _integer("cuDriverGetVersion")


@cache
def devices() -> tuple[Device, ...]:
    try:
        call("cuInit", 0)
    except (OSError, Error):
        return ()
    return tuple(map(_device, range(_integer("cuDeviceGetCount"))))


def _device(number: int) -> Device:
    handle, name = _integer("cuDeviceGet", number), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), handle)
    major, minor, multiprocessors, shared_memory = (
        _integer("cuDeviceGetAttribute", attribute, handle)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_MEMORY)
    )
    return Device(number, name.value.decode(), 10 * major + minor, multiprocessors, shared_memory)


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_START_EARLY = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


def launcher(
    function: int,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    stream: int,
    arguments: Sequence[int],
    *,
    early: bool,
) -> Callable[[], None]:
    """A launch of a kernel whose parameters are pointers and integers. An `early` one may overlap the one before."""
    config = _LaunchConfig((*grid, 1, 1)[:3], (*block, 1, 1)[:3], shared_bytes, stream, _START_EARLY, early)
    # On a little-endian machine a narrower parameter is the start of its 64-bit slot.
    slots = (ctypes.c_int64 * len(arguments))(*arguments)
    first = ctypes.addressof(slots)
    pointers = (c_void_p * len(arguments))(*range(first, first + ctypes.sizeof(slots), 8))

    def launch(_alive: object = slots) -> None:
        call("cuLaunchKernelEx", byref(config), c_void_p(function), pointers, None)

    return launch
