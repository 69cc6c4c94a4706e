"""OpenCL's C functions, for the few things that pyopencl does too slowly or too loudly, and their errors.

pyopencl asks for an event with each command, which doubles the time that NVIDIA's driver takes over it. It also warns
of whatever a build logs, and NVIDIA's driver logs even a clean one.
"""

import inspect
import sys
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from rabbet.backends.opencl.devices import Device
from rabbet.graph import Error

_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.INVALID_BUFFER_SIZE,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


@cache
def library() -> CDLL:
    """The OpenCL library that pyopencl is linked to. Its wheels bring their own, found through its extension."""
    found = CDLL("OpenCL.dll" if sys.platform == "win32" else inspect.getfile(cl.Kernel))
    found.clEnqueueCopyBuffer.argtypes = *[c_void_p] * 3, *[c_size_t] * 3, c_uint, c_void_p, c_void_p
    found.clCreateProgramWithSource.restype = c_void_p
    return found


def failure(device: Device, code: int, error: object) -> Error:
    """The error that a user sees for an OpenCL status code."""
    if code not in _EXHAUSTED:
        return Error(f"OpenCL failed on {device.name}: {error}")
    return Error(
        f"{device.name} is out of memory ({error}). "
        "Close models or contexts that are not in use, or use a smaller batch."
    )


def failed_call(device: Device, function: str, code: int) -> Error:
    return failure(device, code, f"{function} gave {cl.status_code.to_string(code, '%d')}")


def copy_buffer(device: Device, queue: Any, target: Any, source: Any) -> None:
    """Queue a copy between two dense arrays."""
    buffers = queue.int_ptr, source.base_data.int_ptr, target.base_data.int_ptr
    if code := library().clEnqueueCopyBuffer(*buffers, source.offset, target.offset, source.nbytes, 0, None, None):
        raise failed_call(device, "clEnqueueCopyBuffer", code)


def source_program(device: Device, context: Any, source: str) -> Any:
    """A `pyopencl.Program` that `build` can build. One that pyopencl made from source would only build itself."""
    text, code = c_char_p(source.encode()), c_int()
    pointer = library().clCreateProgramWithSource(c_void_p(context.int_ptr), 1, byref(text), None, byref(code))
    if code.value:
        raise failed_call(device, "clCreateProgramWithSource", code.value)
    return cl.Program.from_int_ptr(pointer, retain=False)


def build(device: Device, program: Any, options: str) -> Any:
    """Build a program, of source or of a binary, and give it back. Other threads run meanwhile."""
    target = c_void_p(device.native.int_ptr)
    if code := library().clBuildProgram(c_void_p(program.int_ptr), 1, byref(target), options.encode(), None, None):
        status = cl.status_code.to_string(code, "%d")
        log = program.get_build_info(device.native, cl.program_build_info.LOG)
        raise Error(f"generated OpenCL source did not build on {device.name}: {status}\n{log}")
    return program
