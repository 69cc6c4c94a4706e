"""From TVM functions to object code. Schedules write their own vectors and tails, so no TVM pass has to run."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from rabbet.backends.base import CodeCache
from rabbet.backends.tvm.cpu.machine import Machine, feature_flags
from rabbet.backends.tvm.cpu.native import ENTRY, Routine, load_routine, loaded_routine
from rabbet.backends.tvm.stack import ir, tvm, tvm_ffi
from rabbet.graph import fingerprint


@cache
def _target(machine: Machine) -> Any:
    # LLVM's own unrolling and vectorising, at level 3, only add compile time to loops that are already tiled.
    options = {"mtriple": machine.triple, "mcpu": machine.cpu, "mattr": feature_flags(machine), "opt-level": 2}
    return tvm.target.Target({"kind": "llvm", **options})


def build_module(functions: Mapping[str, Any], machine: Machine) -> Any:
    target = _target(machine)
    named = {
        name: function.with_attr({"global_symbol": name, "target": target}) for name, function in functions.items()
    }
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(named), target)


def object_code(functions: Mapping[str, Any], machine: Machine) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        build_module(functions, machine).write_to_file(str(path))
        return path.read_bytes()


def code_key(functions: Mapping[str, Any], machine: Machine) -> str:
    return fingerprint(tvm.__version__, machine, [(name, ir.save_json(f)) for name, f in functions.items()])


def cached_object_code(key: str, functions: Mapping[str, Any], machine: Machine, cache: CodeCache) -> bytes:
    if (code := cache.get(key)) is None:
        cache.put(key, code := object_code(functions, machine))
    return code


class _Function:
    """A TVM function that is compared by its structure, which is much quicker than making its `code_key`."""

    def __init__(self, function: Any) -> None:
        self.function, self._hash = function, int(tvm_ffi.structural_hash(function))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Function) and tvm_ffi.structural_equal(self.function, other.function)


@lru_cache(maxsize=256)
def _routine_key(function: _Function, machine: Machine) -> str:
    return code_key({ENTRY: function.function}, machine)


def routines(functions: Sequence[Any], machine: Machine, cache: CodeCache, threads: int) -> list[Routine]:
    """Equal functions compile once, and different ones in parallel."""
    keys = [_routine_key(_Function(function), machine) for function in functions]
    found = {key: routine for key in keys if (routine := loaded_routine(key))}
    missing = {key: function for key, function in zip(keys, functions, strict=True) if key not in found}
    with ThreadPoolExecutor(threads) as pool:
        codes = pool.map(lambda key: cached_object_code(key, {ENTRY: missing[key]}, machine, cache), missing)
        found |= {key: load_routine(key, code) for key, code in zip(missing, codes, strict=True)}
    return [found[key] for key in keys]
