"""The algorithm of an elementwise spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet.backends.base import CodeCache
from rabbet.backends.cuda.cubins import Cubin, compile_cubin
from rabbet.backends.cuda.devices import Device
from rabbet.backends.cupy.specs import ElementwiseSpec
from rabbet.backends.cupy.tactics.loops import BLOCK

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream


@dataclass(frozen=True)
class ElementwiseAlgorithm:
    source: str
    threads: int
    cubin: Cubin
    workspace: int = 0

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], object]:
        return self.cubin.bind("loop", -(-self.threads // BLOCK), BLOCK, addresses, stream, early=True)


def generate(spec: ElementwiseSpec, device: Device, cache: CodeCache) -> ElementwiseAlgorithm:
    return ElementwiseAlgorithm(spec.source, spec.threads, compile_cubin(spec.source, device.capability, cache))
