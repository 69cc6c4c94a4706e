"""Queueing many kernels in one native call. A small model waits for the host, so each microsecond here counts."""

from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int, c_void_p
from functools import cache
from typing import Any

import numpy as np

from rabbet.backends.opencl import driver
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


class Commands:
    """Kernels whose arguments are set, queued in order by one native call."""

    def __init__(self, stream: OpenClStream, rows: Sequence[tuple[int, int, int]], alive: object) -> None:
        self._stream, self._rows, self._alive = stream, np.array(rows, np.uintp), alive
        first = self._rows.ctypes.data
        places = map(c_void_p, (stream.queue.int_ptr, first, first + self._rows.nbytes))
        self._loop, self._arguments = _loop(), (driver.library().clEnqueueNDRangeKernel, *places)

    @staticmethod
    def joined(parts: Sequence["Commands"]) -> "Commands":
        return Commands(parts[0]._stream, [row for part in parts for row in part._rows], parts)

    def __call__(self) -> None:
        if code := self._loop(*self._arguments):
            raise driver.failed_call(self._stream.space.device, "clEnqueueNDRangeKernel", code)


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
