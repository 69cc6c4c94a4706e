"""The kernels around library calls, from the CUDA generator of `tvm-cuda`. Only generating one imports TVM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet.backends.base import CodeCache
from rabbet.backends.cuda.devices import Device
from rabbet.backends.cupy.specs import ElementwiseSpec
from rabbet.backends.tvm.gpu.cuda import CudaModule, compile_functions, cuda_target
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.backends.tvm.gpu.target import Function

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream


@dataclass(frozen=True)
class ElementwiseAlgorithm:
    """A generated kernel, compiled."""

    module: CudaModule
    function: Function
    workspace: int = 0

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], object]:
        return self.module.launcher(self.function, addresses, stream)


def generate(spec: ElementwiseSpec, device: Device, cache: CodeCache) -> ElementwiseAlgorithm:
    function = write_function(spec.sketch, cuda_target(device.multiprocessors, device.capability))
    return ElementwiseAlgorithm(compile_functions([function], device.capability, cache), function)
