"""The processor that kernels are written for."""

from dataclasses import dataclass
from functools import cache

from rabbet.backends.tvm.cpu.permission import AMX_FEATURES, may_use_amx


@dataclass(frozen=True)
class Machine:
    """An LLVM target. Schedules take their vector width and their register count from here."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    def __repr__(self) -> str:
        return f"{self.triple} {self.cpu} {','.join(sorted(self.features))}"


# The features that decide which instructions the schedules, or LLVM, may use.
_X86_FEATURES = frozenset({"ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "avxvnni"}).union(
    f"avx512{name}" for name in ("f", "bw", "dq", "vl", "vbmi", "vnni", "bf16")
)
_ARM_FEATURES = frozenset({"neon", "dotprod", "fullfp16"})


@cache
def host_machine() -> Machine:
    from llvmlite import binding

    present = {name for name, enabled in binding.get_host_cpu_features().items() if enabled}
    amx = AMX_FEATURES if present >= AMX_FEATURES | {"avx512bw"} and may_use_amx() else frozenset()
    features = (_X86_FEATURES | _ARM_FEATURES | amx) & present
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def feature_flags(machine: Machine) -> list[str]:
    """For LLVM. A virtual machine may hide what the processor's name implies, so absent x86 features are turned off."""
    absent = _X86_FEATURES - machine.features if machine.is_x86 else frozenset()
    return [*(f"+{name}" for name in sorted(machine.features)), *(f"-{name}" for name in sorted(absent))]
