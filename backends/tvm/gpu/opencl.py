"""The `tvm-opencl` backend: fused sketches as OpenCL source, compiled by the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING, Any

from rabbet.backends.base import Status
from rabbet.backends.commands.lists import Address
from rabbet.backends.opencl import devices
from rabbet.backends.tvm.gpu.backend import GpuBackend
from rabbet.backends.tvm.gpu.target import Function, Target
from rabbet.graph import Node, UnsupportedError, dtypes
from rabbet.lowering.backend import Kernel
from rabbet.lowering.sketches import Sketch

if TYPE_CHECKING:
    from rabbet.backends.opencl.binaries import Binary
    from rabbet.backends.opencl.space import OpenClSpace

# A product is rounded before it is added to, unless the kernel asks for `multiply_add`. float16 is only loaded and
# stored, which needs no extension.
PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#define uint2(x, y) (uint2)(x, y)
#define uint4(x, y, z, w) (uint4)(x, y, z, w)
#define await_inputs()
#define fetch_ahead(address)
#define fetch_near(address)
#define pick(condition, x, y) ((condition) ? (x) : (y))
#define float32_from_bits(x) as_float((int)(x))
#define bits_of_float32(x) as_int(x)
#define int8_within(word, place) (int)as_char((uchar)((word) >> 8 * (place)))
#define uint8_within(word, place) (int)(uchar)((word) >> 8 * (place))
#define saturated_int8s(a, b, c, d) as_uint(convert_char4_sat((int4)(a, b, c, d)))
#define saturated_uint8s(a, b, c, d) as_uint(convert_uchar4_sat((int4)(a, b, c, d)))
float from_half(ushort x) { return vload_half(0, (half*)&x); }
ushort half_from_float32(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define float64_from_bits(x) as_double((long)(x))
#define bits_of_float64(x) as_long(x)
ushort half_from_float64(double x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }
#endif
"""

# Drivers allow a kernel that needs many registers fewer threads than the device's limit, but hardly fewer than these.
_MOST_THREADS = 256
_MOST_SHARED_BYTES = 40 * 1024
_BYTES_PER_TENSOR, _BYTES_FOR_SIZES = 12, 128


@dataclass(frozen=True)
class OpenClModule:
    """Generated functions as a device's binary."""

    binary: "Binary"

    def enqueue(self, commands: Any, function: Function, tensors: Sequence[Address]) -> None:
        kernel = self.binary.kernel(function.name, commands.stream.space)
        commands.launch(kernel, function.blocks, function.threads, tensors, function.sizes)


class TvmOpenCL(GpuBackend):
    name = "tvm-opencl"
    space_name = "opencl"
    overhead = 2e-5

    @classmethod
    def status(cls) -> Status:
        if (problem := devices.problem()) is not None:
            return Status(False, problem)
        found = ", ".join(f"{device.name} ({device.address})" for device in devices.devices())
        return Status(True, f"TVM {metadata.version('apache-tvm')}, {found}", default=not devices.find(None).is_cpu)

    @cached_property
    def device(self) -> devices.Device:
        # A number is a CUDA device's.
        choice = self.resources.options.device
        return devices.find(choice if isinstance(choice, str) else None)

    @property
    def space(self) -> "OpenClSpace":
        from rabbet.backends.opencl.space import opencl_space

        return opencl_space(self.device.address)

    @property
    def fingerprint(self) -> str:
        return f"TVM {metadata.version('apache-tvm')}; {self.device.identity}"

    @property
    def device_name(self) -> str:
        return self.device.name

    @cached_property
    def target(self) -> Target:
        device = self.device
        threads = min(1 << device.threads.bit_length() - 1, _MOST_THREADS)
        return Target("opencl", device.units, threads, min(device.local_bytes, _MOST_SHARED_BYTES))

    def refusal(self, node: Node) -> str | None:
        is_double = any(value.dtype == dtypes.float64 for value in (*node.inputs, *node.outputs))
        if is_double and "cl_khr_fp64" not in self.device.extensions:
            return f"{self.device.name} has no float64 (cl_khr_fp64)"
        return super().refusal(node)

    def kernels(self, sketches: Sequence[Sketch]) -> list[Kernel]:
        for sketch in sketches:
            most = (self.device.parameter_bytes - _BYTES_FOR_SIZES * bool(sketch.graph.symbols)) // _BYTES_PER_TENSOR
            if (count := len(sketch.graph.inputs) + len(sketch.weights) + 1) > most:
                raise UnsupportedError(
                    f"a fused kernel has {count} tensors, and {self.device.name} takes {most}; "
                    "compile with fusion=False"
                )
        return super().kernels(sketches)

    def build(self, functions: Sequence[Function]) -> OpenClModule:
        from rabbet.backends.opencl.binaries import compile_binary

        # A device that cannot fuse has to emulate `fma`, slowly. `mad` leaves the choice to it.
        fusing = f"#define multiply_add {'fma' if self.device.vendor == devices.NVIDIA else 'mad'}"
        source = "\n".join([PRELUDE, fusing, *(function.text for function in functions)])
        return OpenClModule(compile_binary(source, self.space, self.resources.cache))
