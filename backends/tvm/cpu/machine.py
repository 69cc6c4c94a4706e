"""The processor that kernels are written for."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from rabbet.backends.tvm.cpu.permission import AMX_FEATURES, may_use_amx

MOST_EXPORTED_THREADS = 64


@dataclass(frozen=True)
class Machine:
    """An LLVM target. Schedules take their vector width and their register count from here."""

    triple: str
    cpu: str
    features: frozenset[str]
    is_exported: bool = False
    """Whether the kernels go into a library. They are then not loaded here, and any number of threads may run them."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_vnni(self) -> bool:
        return bool(self.features & {"avx512vnni", "avxvnni"})

    @property
    def has_separate_adders(self) -> bool:
        """Whether it starts two vector additions beside two multiply-adds, and has the registers to feed them."""
        return self.cpu == "znver5" and self.registers == 32

    @property
    def nearest_cache(self) -> int:
        """The bytes in an x86 core's first-level cache for data."""
        return (48 if "avx512vbmi" in self.features and self.cpu != "znver4" else 32) << 10

    @property
    def is_in_order(self) -> bool:
        """Whether it is one of Arm's small cores, on which a load of two vectors holds up all that follows."""
        return self.cpu in ("cortex-a35", "cortex-a53", "cortex-a55")

    def most_threads(self, planned: int) -> int:
        """How many may run a kernel whose work was divided for `planned`."""
        return MOST_EXPORTED_THREADS if self.is_exported else planned

    def __repr__(self) -> str:
        return f"{self.triple} {self.cpu} {','.join(sorted(self.features))}"


# The features that decide which instructions the schedules, or LLVM, may use.
_X86_FEATURES = frozenset({"ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "avxvnni"}).union(
    f"avx512{name}" for name in ("f", "bw", "dq", "vl", "vbmi", "vnni", "bf16")
)
ARM_FEATURES = {
    "neon": (16, 1),
    "lse": (16, 8),
    "fullfp16": (16, 10),
    "rdm": (16, 12),
    "dotprod": (16, 20),
    "fp16fml": (16, 23),
    "i8mm": (26, 13),
}
"""Each with where Linux tells of it: an entry of the auxiliary vector (`AT_HWCAP` or `AT_HWCAP2`), and a bit there."""

# LLVM would use these unasked on a core that is known to have them, though a kernel or a hypervisor may turn them off.
_ARM_UNUSED = frozenset(
    {"sve", "sme", "sha3", "bf16", "complxnum", "fptoint", "faminmax", "cssc", "mops", "rcpc", "lse2", "flagm", "pauth"}
)


def usable_features(triple: str) -> frozenset[str]:
    return _X86_FEATURES if triple.startswith("x86_64") else frozenset(ARM_FEATURES)


@cache
def host_machine() -> Machine:
    from llvmlite import binding

    triple = binding.get_process_triple()
    if triple.startswith("aarch64") and "linux" in triple:
        # LLVM reads /proc/cpuinfo there, and knows few of its words.
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        present = arm_features(getauxval)
    else:
        present = frozenset(name for name, enabled in binding.get_host_cpu_features().items() if enabled)
    amx = AMX_FEATURES if present >= AMX_FEATURES | {"avx512bw"} and may_use_amx() else frozenset()
    return Machine(triple, binding.get_host_cpu_name(), usable_features(triple) & present | amx)


def arm_features(getauxval: Callable[[int], int]) -> frozenset[str]:
    return frozenset(name for name, (entry, bit) in ARM_FEATURES.items() if getauxval(entry) >> bit & 1)


def feature_flags(machine: Machine) -> list[str]:
    """For LLVM. A virtual machine may hide what the processor's name implies, so absent features are turned off."""
    absent = (usable_features(machine.triple) - machine.features) | (frozenset() if machine.is_x86 else _ARM_UNUSED)
    present = machine.features | ({"disable-ldp"} if machine.is_in_order else set())
    return [*(f"+{name}" for name in sorted(present)), *(f"-{name}" for name in sorted(absent))]
