"""The `tvm-cuda` backend: fused sketches as CUDA source, compiled by NVRTC and launched on `cupy`'s stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import Any

from rabbet.backends.base import CodeCache, Status
from rabbet.backends.commands.lists import Address
from rabbet.backends.cuda import CudaStack
from rabbet.backends.cuda.cubins import AWAIT_INPUTS, Cubin, compile_cubin
from rabbet.backends.tvm.gpu.backend import GpuBackend
from rabbet.backends.tvm.gpu.schedules import tensor_cores
from rabbet.backends.tvm.gpu.schedules.helpers import helpers_for
from rabbet.backends.tvm.gpu.target import Function, Target
from rabbet.frontend import composites as c
from rabbet.graph import Node, dtypes

# All that generated kernels need. It stands in for TVM's preamble and CUDA's headers, which are slow to compile.
PRELUDE = f"""\
#define uint unsigned int
#define ushort unsigned short
#define uchar unsigned char
#define int64_t long long
#define uint64_t unsigned long long
#define float32_from_bits(x) __int_as_float(x)
#define float64_from_bits(x) __longlong_as_double(x)
#define bits_of_float32(x) __float_as_int(x)
#define bits_of_float64(x) __double_as_longlong(x)
#define exchange(x, distance) __shfl_xor_sync(0xffffffffu, x, distance)
#define HELPER static __device__ __forceinline__
HELPER float from_half(ushort x) {{ float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }}
HELPER ushort half_from_float32(float x) {{ ushort y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }}
HELPER ushort half_from_float64(double x) {{ ushort y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y; }}
HELPER void fetch_ahead(const void* address) {{ asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }}
HELPER void fetch_near(const void* address) {{ asm volatile("prefetch.global.L1 [%0];" :: "l"(address)); }}
HELPER void admit_next() {{
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}}
HELPER void await_inputs() {{{AWAIT_INPUTS}}}
"""
_CLUSTERS = """\
HELPER void await_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
template <class T> HELPER T* in_block(T* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
template <int BLOCKS, class T, class Value> HELPER void store_in_cluster(T* place, Value value) {
#pragma unroll
  for (int rank = 0; rank < BLOCKS; ++rank) *in_block(place, rank) = value;
}
"""
# The quick ones are for results that are stored as halves, and take a quarter of the instructions.
_ACTIVATIONS = """\
HELPER float quick_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
HELPER float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
HELPER float quick_sigmoid(float x) { return quick_inverse(1 + quick_exp2(x * -1.442695041f)); }
// For float32. The inverse is within a step, and unlike a division has no branch.
HELPER float exact_sigmoid(float x) { return quick_inverse(fma(exp(-x), 0.25f, 0.25f)) * 0.25f; }
// The normal distribution function, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
HELPER float quick_normal(float x) {
  const float t = quick_inverse(fma(fabsf(x), 0.2316419f, 1.0f));
  const float highest = fma(fma(1.330274429f, t, -1.821255978f), t, 1.781477937f);
  const float series = fma(fma(highest, t, -0.356563782f), t, 0.31938153f);
  const float tail = series * t * quick_exp2(fma(x * x, -0.72134752f, -1.325748065f));
  return x < 0 ? tail : 1 - tail;
}
"""
_BYTE_HELPERS = """\
HELPER int uint8_within(uint word, int place) { return __byte_perm(word, 0, 0x4440 + place); }
HELPER int int8_within(uint word, int place) {
  int y;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(y) : "r"(word), "r"(0x8880 + 0x1111 * place));
  return y;
}
// Two saturated bytes, with the lower half of `rest` above them.
template <int LOW> HELPER uint saturated_pair(int x, int y, uint rest) {
#if __CUDA_ARCH__ >= 720
  if constexpr (LOW) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(rest) : "r"(y), "r"(x));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(rest) : "r"(y), "r"(x));
  return rest;
#else
  return rest << 16 | (min(max(y, LOW), LOW + 255) & 255) << 8 | min(max(x, LOW), LOW + 255) & 255;
#endif
}
#define saturated_int8s(a, b, c, d) saturated_pair<-128>(a, b, saturated_pair<-128>(c, d, 0))
#define saturated_uint8s(a, b, c, d) saturated_pair<0>(a, b, saturated_pair<0>(c, d, 0))
"""

# A product is rounded before it is added to, unless the kernel asks for `fma`.
OPTIONS = ("--fmad=false",)

_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class CudaModule:
    """Generated functions as a cubin."""

    cubin: Cubin

    def enqueue(self, commands: Any, function: Function, tensors: Sequence[Address]) -> None:
        kernel = self.cubin.function(function.name, function.dynamic_bytes, commands.stream.space)
        arguments = [*map(commands.pointer_to, tensors), *map(commands.number, function.sizes)]
        grid = function.blocks, function.threads, function.dynamic_bytes
        commands.launch(kernel, *grid, arguments, early=self.cubin.capability >= 90)


def cuda_target(multiprocessors: int, capability: int = 75) -> Target:
    return Target("cuda", multiprocessors, 1024, _STATIC_SHARED_BYTES, capability >= 80, capability == 90)


def cuda_source(functions: Sequence[Function]) -> str:
    text = "\n".join(function.text for function in functions)
    return "\n".join([PRELUDE, _CLUSTERS, _ACTIVATIONS, _BYTE_HELPERS, *helpers_for(text), text])


def compile_functions(functions: Sequence[Function], capability: int, cache: CodeCache) -> CudaModule:
    return CudaModule(compile_cubin(cuda_source(functions), capability, cache, OPTIONS))


class TvmCuda(GpuBackend, CudaStack):
    name = "tvm-cuda"
    overhead = 3e-6
    throughput = 5e12

    @classmethod
    def status(cls) -> Status:
        found = super().status()
        return Status(True, f"TVM {metadata.version('apache-tvm')}, {found.detail}") if found.usable else found

    def takes_whole(self, node: Node) -> bool:
        if node.op in (c.sigmoid, c.silu, c.gelu):
            dtype = node.output.dtype
            return dtype in dtypes.HALVES or (dtype == dtypes.float32 and node.op is not c.gelu)
        return super().takes_whole(node) or tensor_cores.is_plain_requantization(node)

    @cached_property
    def target(self) -> Target:
        return cuda_target(self.device.multiprocessors, self.device.capability)

    @property
    def device_name(self) -> str:
        return self.device.name

    def build(self, functions: Sequence[Function]) -> CudaModule:
        return compile_functions(functions, self.device.capability, self.resources.cache)
