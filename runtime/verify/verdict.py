"""What `verify` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from rabbet.frontend.network import Network
from rabbet.runtime.inspecting.report.text import counted, listing, printable, table

_MOST_LAYERS = 8


class Cause(StrEnum):
    REWRITE = "rewrite"
    """A rewrite changed what the graph computes."""
    KERNEL = "kernel"
    """A kernel is wrong on its own inputs."""
    OVERFLOW = "overflow"
    """Some values do not fit float16."""
    PLAN = "plan"
    """Every rewrite and kernel is right by itself, and the outputs are wrong all the same."""


@dataclass(frozen=True)
class Fault:
    cause: Cause
    name: str
    """Of the rule or the kernel; otherwise empty."""
    layers: tuple[str, ...]
    """Those in it. For an overflow, those to keep in float32."""
    error: float
    reproducer: Network
    """The part of the network at fault, with the inputs that show it as its defaults."""
    backend: str | None = None

    def __str__(self) -> str:
        layers, error = listing(self.layers, _MOST_LAYERS), f"a relative error of {self.error:.2g}"
        return {
            Cause.REWRITE: f"Wrong rewrite: {self.name} causes {error}.\nLayers: {layers}\n"
            "optimize=False (--no-optimize) avoids it.",
            Cause.KERNEL: f"Wrong kernel: {printable(self.name)} on {self.backend} has {error} on its own inputs.\n"
            f"Layers: {layers}",
            Cause.OVERFLOW: f"float16 overflows, and causes {error}.\n"
            f"Keep these layers in float32, with float32_layers= (--float32-layer): {listing(self.layers, 1000)}",
            Cause.PLAN: f"The outputs have {error}, which neither rounding nor any one kernel explains.",
        }[self.cause]


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if nothing is wrong."""

    errors: Mapping[str, float]
    """The relative error of each output."""
    tolerance: float
    rewrites: int
    kernels: int
    fault: Fault | None
    """The first one."""
    rounding: bool
    """Whether, with no fault, accumulated rounding takes an output beyond the tolerance."""

    @property
    def ok(self) -> bool:
        return self.fault is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        fault = self.fault and {
            "cause": self.fault.cause.value,
            "name": self.fault.name,
            "backend": self.fault.backend,
            "layers": list(self.fault.layers),
            "error": self.fault.error,
        }
        return {"ok": self.ok, **vars(self), "errors": dict(self.errors), "fault": fault}

    def __str__(self) -> str:
        checked = f"{counted(self.rewrites, 'rewrite')} and {counted(self.kernels, 'kernel')}"
        finding = str(self.fault or f"Nothing is wrong in {checked}, at a tolerance of {self.tolerance:g}.")
        if self.rounding:
            finding += "\nThe outputs differ by more. That is accumulated rounding: the reference moves as far when it"
            finding += " rounds differently."
        errors = table(["output", "relative error"], [(name, f"{error:.2g}") for name, error in self.errors.items()])
        return f"{finding}\n\n{errors}"

    __repr__ = __str__
