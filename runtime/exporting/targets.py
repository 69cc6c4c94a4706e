"""The processors that a model can be exported for, and how its library tells that it runs on one."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from rabbet.backends.tvm.cpu import TvmCpu
from rabbet.backends.tvm.cpu.machine import ARM_FEATURES, Machine, host_machine, usable_features
from rabbet.graph import BackendUnavailableError, InputError

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
X86_LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")


class Feature(NamedTuple):
    """Where a processor tells of an instruction set, as `tables.h` describes it."""

    leaf: int
    subleaf: int
    word: int
    bit: int
    saved: int = 0


_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES, _APX = 0x6, 0xE6, 0x60000, 0x80000

# All that LLVM may use in a kernel, asked or not: by cpuid's leaf, subleaf and word, and the registers that it needs.
_CPUID = {
    (1, 0, _ECX, 0): {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23},
    (1, 0, _ECX, _YMM): {"avx": 28, "fma": 12, "f16c": 29},
    (0x80000001, 0, _ECX, 0): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "tbm": 21},
    (0x80000001, 0, _ECX, _YMM): {"xop": 11, "fma4": 16},
    (7, 0, _EBX, 0): {"bmi": 3, "bmi2": 8},
    (7, 0, _EBX, _YMM): {"avx2": 5},
    (7, 0, _ECX, 0): {"gfni": 8},
    (7, 1, _EAX, _YMM): {"avxvnni": 4, "avxifma": 23},
    (7, 1, _EDX, _YMM): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
    (7, 0, _EBX, _ZMM): {
        "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31
    },
    (7, 0, _ECX, _ZMM): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14
    },
    (7, 0, _EDX, _ZMM): {"avx512fp16": 23},
    (7, 1, _EAX, _ZMM): {"avx512bf16": 5},
    (7, 1, _EDX, _ZMM): {"avx10.1": 19},
    (7, 1, _EDX, _APX): {"egpr": 21},
    (7, 0, _EDX, _TILES): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
}  # fmt: skip
_X86_FEATURES = {
    name: Feature(leaf, subleaf, word, bit, saved)
    for (leaf, subleaf, word, saved), bits in _CPUID.items()
    for name, bit in bits.items()
}


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    needs: dict[str, Feature]
    """The instruction sets that its code may use, by LLVM's names."""

    @classmethod
    def named(cls, name: str) -> "Target":
        if name == "host":
            return _host()
        known = [*X86_LEVELS, *_llvm("archlist", _ARM, "generic")]
        if name not in known:
            near = get_close_matches(str(name).lower(), known, 3) or ["cortex-a53", "cortex-a76", "neoverse-v1"]
            raise InputError(
                f"there is no target {name!r}; the targets are host, {', '.join(X86_LEVELS)}, and 64-bit Arm cores by "
                f"LLVM's names; did you mean {' or '.join(near)}?"
            )
        triple = _X86 if name in X86_LEVELS else _ARM
        features = frozenset(_llvm("features", triple, name))
        return _target(name, Machine(triple, name, features & usable_features(triple)), features)


def _host() -> Target:
    from llvmlite import binding

    if not (status := TvmCpu.status()).usable:
        raise BackendUnavailableError(f"tvm-cpu cannot export for this machine, as {status.detail}; name a target")
    machine = host_machine()
    if not machine.is_x86:
        return _target("host", machine, machine.features)
    present = {name for name, enabled in binding.get_host_cpu_features().items() if enabled}
    implied = present.intersection(_llvm("features", machine.triple, machine.cpu))
    return _target("host", machine, machine.features | {x for x in implied if not x.startswith("amx")})


def _target(name: str, machine: Machine, features: frozenset[str]) -> Target:
    arm = {name: Feature(entry, 0, 0, bit) for name, (entry, bit) in ARM_FEATURES.items()}
    needs = {name: x for name, x in (_X86_FEATURES if machine.is_x86 else arm).items() if name in features}
    return Target(name, replace(machine, is_exported=True), needs)


def _llvm(question: str, triple: str, cpu: str) -> list[str]:
    from rabbet.backends.tvm.stack import tvm

    target: Any = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})
    return list(map(str, tvm.get_global_func(f"target.llvm_get_cpu_{question}")(target)))
