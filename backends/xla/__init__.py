"""The `xla` backend: a whole region becomes one XLA executable for the CPU, through JAX."""

import os
import platform
from functools import cache
from importlib import metadata

from rabbet.backends.base import Stack, Status
from rabbet.backends.xla.support import refusal
from rabbet.graph import DType, Graph, Node, fingerprint
from rabbet.lowering.backend import Kernel


class Xla(Stack):
    name = "xla"
    alignment = 64
    overhead = 20e-6
    throughput = 100e9
    imports = ("rabbet.backends.xla.executable",)

    @classmethod
    def status(cls) -> Status:
        if (versions := _versions()) is None:
            return Status(False, "JAX is not installed; run `pip install jax`")
        if "cpu" not in (platforms := os.environ.get("JAX_PLATFORMS") or "cpu").split(","):
            return Status(False, f"JAX_PLATFORMS={platforms} hides the CPU from JAX; add `,cpu` to it")
        return Status(True, versions)

    @property
    def fingerprint(self) -> str:
        from llvmlite import binding

        # An executable holds machine code for this very processor, with its loops split for so many threads.
        settings = [os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC")]
        return fingerprint(_versions(), platform.machine(), binding.get_host_cpu_features().flatten(), settings)

    def gains_by(self, product: Node, half: DType) -> bool:
        return False

    def refusal(self, node: Node) -> str | None:
        return refusal(node)

    def compile(self, region: Graph) -> list[Kernel]:
        from rabbet.backends.xla.executable import build

        return [Kernel("xla_region", region, build(region, self))]


@cache
def _versions() -> str | None:
    try:
        return f"JAX {metadata.version('jax')}, jaxlib {metadata.version('jaxlib')}"
    except metadata.PackageNotFoundError:
        return None
