"""Compiling CUDA source to cubins, which are cached, and loading their kernels. Compiling needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rabbet.backends.base import CodeCache
from rabbet.graph import Error, fingerprint

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace

AWAIT_INPUTS = """
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
"""
"""The first statement of a kernel that is launched `early`, which hides the gap between two kernels: it waits for the
kernel before, and lets in the next."""


@dataclass(frozen=True)
class Cubin:
    """Kernels in machine code. A cubin pickles, and is loaded on a device when it is first launched there."""

    image: bytes
    capability: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Cubin, (self.image, self.capability)

    @cached_property
    def _loaded(self) -> dict[int, Any]:
        return {}

    def function(self, name: str, shared_bytes: int, space: "CudaSpace") -> int:
        """The driver's handle of an `extern "C"` kernel, which lasts as long as the cubin."""
        import cupy

        with space.current():
            if (module := self._loaded.get(space.number)) is None:
                module = cupy.cuda.Module()
                module.load(self.image)
                module = self._loaded.setdefault(space.number, module)
            function: int = module.get_function(name).ptr
            if shared_bytes:
                limit = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cupy.cuda.driver.funcSetAttribute(function, limit, shared_bytes)
        return function


def compile_cubin(source: str, capability: int, cache: CodeCache, options: Sequence[str]) -> Cubin:
    """Find the source's cubin in the cache, or compile it with NVRTC, which lets other threads run."""
    from cupy.cuda import nvrtc

    # Only the target with an "a" has the instructions of Hopper's warp groups.
    flags = [f"-arch=sm_{capability}{'a' * (capability == 90)}", "--std=c++17", *options]
    key = fingerprint("cubin", source, flags, nvrtc.getVersion())
    if (image := cache.get(key)) is not None:
        return Cubin(image, capability)
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, flags)
        image = bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError:
        raise Error(f"generated CUDA source did not compile:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    cache.put(key, image)
    return Cubin(image, capability)
