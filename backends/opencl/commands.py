"""Queueing commands straight through the driver. A small model waits for the host, so each microsecond here counts.

pyopencl asks for an event with each command, which doubles the time that NVIDIA's driver takes over it.
"""

import sys
from collections.abc import Sequence
from ctypes import CDLL, CFUNCTYPE, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

if TYPE_CHECKING:
    from rabbet.backends.opencl.space import OpenClStream

# A row is a kernel, its number of work-items, and the size of a work-group. The first error ends the loop.
_LOOP = """
define i32 @enqueue_all(ptr %enqueue, ptr %queue, ptr %first, ptr %end) {
start:
  br label %next
next:
  %row = phi ptr [%first, %start], [%after, %next]
  %kernel = load ptr, ptr %row
  %items = getelementptr ptr, ptr %row, i32 1
  %group = getelementptr ptr, ptr %row, i32 2
  %after = getelementptr ptr, ptr %row, i32 3
  %code = call i32 %enqueue(ptr %queue, ptr %kernel, i32 1, ptr null, ptr %items, ptr %group, i32 0, ptr null, ptr null)
  %fine = icmp eq i32 %code, 0
  %more = icmp ne ptr %after, %end
  %again = and i1 %fine, %more
  br i1 %again, label %next, label %done
done:
  ret i32 %code
}
"""


class Launches:
    """Kernels whose arguments are set, queued in order by one native call."""

    def __init__(self, stream: "OpenClStream", rows: Sequence[tuple[int, int, int]], alive: object) -> None:
        self._stream, self._rows, self._alive = stream, np.array(rows, np.uintp), alive
        first = self._rows.ctypes.data
        places = map(c_void_p, (stream.queue.int_ptr, first, first + self._rows.nbytes))
        self._loop, self._arguments = _loop(), (_driver().clEnqueueNDRangeKernel, *places)

    @staticmethod
    def joined(parts: Sequence["Launches"]) -> "Launches":
        return Launches(parts[0]._stream, [row for part in parts for row in part._rows], parts)

    def __call__(self) -> None:
        if code := self._loop(*self._arguments):
            raise _failure(self._stream, "clEnqueueNDRangeKernel", code)


def copy_buffer(stream: "OpenClStream", target: Any, source: Any) -> None:
    """Between two dense arrays."""
    buffers = stream.queue.int_ptr, source.base_data.int_ptr, target.base_data.int_ptr
    if code := _driver().clEnqueueCopyBuffer(*buffers, source.offset, target.offset, source.nbytes, 0, None, None):
        raise _failure(stream, "clEnqueueCopyBuffer", code)


def _failure(stream: "OpenClStream", name: str, code: int) -> Exception:
    return stream.space.failure(code, f"{name} gave {cl.status_code.to_string(code, '%d')}")


@cache
def _driver() -> CDLL:
    """The OpenCL library that pyopencl is linked to."""
    driver = CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)
    driver.clEnqueueCopyBuffer.argtypes = *[c_void_p] * 3, *[c_size_t] * 3, c_uint, c_void_p, c_void_p
    return driver


@cache
def _loop() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(opt=0)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_LOOP), machine)
    engine.finalize_object()
    loop: Any = CFUNCTYPE(c_int, *[c_void_p] * 4)(engine.get_function_address("enqueue_all"))
    loop.engine = engine  # It owns the code.
    return loop
