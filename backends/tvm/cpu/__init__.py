"""The `tvm-cpu` backend: fused sketches, with register-blocked schedules on packed weights, compiled by TVM's LLVM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rabbet.backends.base import Addresses, Native, Status
from rabbet.backends.space import Stream
from rabbet.backends.tvm.cpu.machine import Machine, host_machine
from rabbet.backends.tvm.fusing import FusingBackend, Schedule
from rabbet.backends.tvm.transposes import split_transposes
from rabbet.frontend import composites as c
from rabbet.graph import DType, Graph, Node, Op
from rabbet.graph.dims import estimate
from rabbet.lowering.backend import Choice, Kernel, Trials
from rabbet.lowering.contraction import CONVOLUTIONS, MATMULS
from rabbet.lowering.plan import Plan, Step
from rabbet.lowering.sketches import Sketch

if TYPE_CHECKING:
    from rabbet.backends.tvm.cpu.compiler import KernelCompiler
    from rabbet.backends.tvm.cpu.native.thread_pool import Driver


_FEWEST_TRANSPOSED = 4096


def _has_large_result(anchor: Node) -> bool:
    """Whether it gives many numbers, row by row, that storing would not round."""
    is_by_rows = anchor.op in (*CONVOLUTIONS, *MATMULS, c.layer_norm, c.rms_norm, c.softmax)
    return is_by_rows and anchor.output.dtype.itemsize == 4 and estimate(anchor.output.size) >= _FEWEST_TRANSPOSED


class TvmCpu(FusingBackend):
    name = "tvm-cpu"
    throughput = 5e10
    survives_fork = takes_open_sizes = leaves_control_flow = updates_in_place = True

    @classmethod
    def status(cls) -> Status:
        machine = host_machine()
        if "linux" not in machine.triple or not machine.triple.startswith(("x86_64", "aarch64")):
            return Status(False, f"it writes kernels for Linux on x86-64 and AArch64, not for {machine.triple}")
        detail = f"TVM {version('apache-tvm')}, {machine.cpu} with {machine.vector_bytes * 8}-bit vectors"
        return Status(True, detail, features=tuple(sorted(machine.features)))

    @property
    def machine(self) -> Machine:
        return host_machine()

    @property
    def fingerprint(self) -> str:
        return f"{version('apache-tvm')} {self.machine}"

    @property
    def schedules(self) -> Mapping[Op, Schedule[Any]]:
        from rabbet.backends.tvm.cpu.schedules.table import SCHEDULES

        return SCHEDULES

    def takes_whole(self, node: Node) -> bool:
        from rabbet.backends.tvm.cpu.codegen.vector_math import computes_whole

        return computes_whole(node) or super().takes_whole(node)

    def gains_by(self, product: Node, half: DType) -> bool:
        from rabbet.backends.tvm.cpu.schedules.halves import is_faster_in

        return is_faster_in(half, product, self.machine)

    def sketches(self, region: Graph) -> list[Sketch]:
        from rabbet.backends.tvm.cpu.schedules.bands import join_expansions

        sketches = super().sketches(region)
        if not self.resources.options.fusion:
            return sketches
        return list(split_transposes(join_expansions(sketches, region.outputs, self.machine), _has_large_result))

    @cached_property
    def _compiler(self) -> "KernelCompiler":
        from rabbet.backends.tvm.cpu.compiler import KernelCompiler

        return KernelCompiler(self.resources, self.machine)

    @property
    def driver(self) -> "Driver":
        return self._compiler.driver

    def kernels(self, sketches: Sequence[Sketch]) -> Sequence[Kernel]:
        return self._compiler.kernels(sketches)

    def variants(self, kernel: Kernel, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        return self._compiler.variants(Sketch(kernel.graph), trials)

    def runs_natively(self, step: Step, plan: Plan) -> bool:
        from rabbet.backends.tvm.cpu.native.code import CpuCode, is_native

        # The driver comes with the kernels.
        return any(isinstance(x, CpuCode) for x in plan.code) and is_native(step, plan.code)

    def assemble(self, steps: Sequence[Step], addresses: Addresses, stream: Stream) -> Callable[[], Native]:
        from rabbet.backends.tvm.cpu.native.code import Assembler

        return partial(Assembler(steps, addresses).finish, stream)
