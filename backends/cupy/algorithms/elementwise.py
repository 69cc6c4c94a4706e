"""The kernels around library calls, from the CUDA generator of `tvm-cuda`. Only generating one imports TVM."""

from collections.abc import Sequence
from dataclasses import dataclass

from rabbet.backends.base import CodeCache
from rabbet.backends.commands.lists import Address, CommandList
from rabbet.backends.cuda.devices import Device
from rabbet.backends.cupy.specs import ElementwiseSpec
from rabbet.backends.tvm.gpu.code import GpuCode, Version
from rabbet.backends.tvm.gpu.cuda import compile_functions, cuda_target
from rabbet.backends.tvm.gpu.schedules.versions import write_versions
from rabbet.backends.tvm.symbols import generalized


@dataclass(frozen=True)
class ElementwiseAlgorithm:
    """A generated kernel, compiled. Its weights are among its operands."""

    code: GpuCode
    workspace: int = 0

    def enqueue(self, commands: CommandList, operands: Sequence[Address], workspace: Address) -> None:
        self.code.enqueue(commands, operands, None)


def generate(spec: ElementwiseSpec, device: Device, cache: CodeCache) -> ElementwiseAlgorithm:
    sketch, sizes = generalized(spec.sketch)
    functions = write_versions(sketch, cuda_target(device.multiprocessors, device.capability))
    module = compile_functions(functions, device.capability, cache)
    return ElementwiseAlgorithm(
        GpuCode(tuple(Version(module, x).giving(spec.sketch.output.shape, sizes) for x in functions))
    )
