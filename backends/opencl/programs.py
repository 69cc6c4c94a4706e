"""OpenCL source to cached binaries, and launches of their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyopencl as cl

from rabbet.backends.base import CodeCache
from rabbet.backends.opencl.commands import Launches
from rabbet.backends.opencl.space import OpenClSpace, OpenClStream
from rabbet.graph import Error, fingerprint


@dataclass(frozen=True)
class Program:
    """Kernels as a device's binary. It pickles, and is loaded when it is first bound."""

    binary: bytes
    options: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.binary, self.options)

    @cached_property
    def loaded(self) -> dict[OpenClSpace, Any]:
        return {}

    def bind(self, name: str, groups: int, size: int, arguments: Sequence[Any], stream: OpenClStream) -> Launches:
        """A function that launches a kernel on `groups` work-groups of `size` items."""
        space = stream.space
        if (program := self.loaded.get(space)) is None:
            program = _built(space, self.options, [space.device.native], [self.binary])
            program = self.loaded.setdefault(space, program)
        # Arguments are part of a kernel object, so no two launches share one, and threads cannot mix theirs up.
        kernel = cl.Kernel(program, name)
        for position, argument in enumerate(arguments):
            kernel.set_arg(position, argument)
        return Launches(stream, [(kernel.int_ptr, groups * size, size)], (kernel, arguments))


def build_program(source: str, space: OpenClSpace, cache: CodeCache) -> Program:
    """Compile with the device's driver, which lets other threads run."""
    options = "-w -cl-fp32-correctly-rounded-divide-sqrt" if space.device.rounds_division else "-w"
    key = fingerprint("opencl", source, options, space.device.identity)
    if (binary := cache.get(key)) is not None:
        return Program(binary, options)
    built = _built(space, options, source)
    program = Program(bytes(built.get_info(cl.program_info.BINARIES)[0]), options)
    program.loaded[space] = built
    cache.put(key, program.binary)
    return program


def _built(space: OpenClSpace, options: str, *contents: Any) -> Any:
    """`pyopencl.Program` would warn of whatever the driver logs, and NVIDIA's logs even a clean build."""
    program = cl._cl._Program(space.context, *contents)
    try:
        program._build(options.encode(), [space.device.native])
    except cl.Error as error:
        log = program.get_build_info(space.device.native, cl.program_build_info.LOG)
        raise Error(f"generated OpenCL source did not build on {space.device.name}: {error}\n{log}") from None
    return program
