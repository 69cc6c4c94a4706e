"""Compiling OpenCL source to binaries, which are cached, and loading their kernels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyopencl as cl

from rabbet.backends.base import CodeCache
from rabbet.backends.opencl import driver
from rabbet.backends.opencl.space import OpenClSpace
from rabbet.graph import fingerprint


@dataclass(frozen=True)
class Binary:
    """Kernels compiled for one device. A binary pickles, and is loaded when it is first bound."""

    image: bytes
    options: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, (self.image, self.options)

    @cached_property
    def loaded(self) -> dict[OpenClSpace, Any]:
        """pyopencl's program in each space."""
        return {}

    def kernel(self, name: str, space: OpenClSpace) -> Any:
        """A new kernel object. Arguments are part of one, so no two launches share it, lest threads mix theirs."""
        if (program := self.loaded.get(space)) is None:
            program = cl.Program(space.context, [space.device.native], [self.image])
            program = self.loaded.setdefault(space, driver.build(space.device, program, self.options))
        return cl.Kernel(program, name)


def compile_binary(source: str, space: OpenClSpace, cache: CodeCache) -> Binary:
    """Find the source's binary in the cache, or compile it with the device's driver, which lets other threads run."""
    options = "-w -cl-fp32-correctly-rounded-divide-sqrt" if space.device.rounds_division else "-w"
    key = fingerprint("opencl", source, options, space.device.identity)
    if (image := cache.get(key)) is not None:
        return Binary(image, options)
    program = driver.build(space.device, driver.source_program(space.device, space.context, source), options)
    binary = Binary(bytes(program.get_info(cl.program_info.BINARIES)[0]), options)
    binary.loaded[space] = program
    cache.put(key, binary.image)
    return binary
