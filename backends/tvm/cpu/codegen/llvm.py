"""From TVM functions to object code. Schedules write their own vectors and tails, so no TVM pass has to run."""

import hashlib
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from rabbet.backends.base import CodeCache
from rabbet.backends.threads import parallel_map
from rabbet.backends.tvm.cpu.machine import Machine, feature_flags
from rabbet.backends.tvm.cpu.native.library import Routine, load_routine, loaded_routine, symbol_of
from rabbet.backends.tvm.stack import ir, tvm, tvm_ffi
from rabbet.graph import fingerprint


@cache
def _target(machine: Machine) -> Any:
    # LLVM's own unrolling, at level 3, only adds compile time to loops that are already tiled.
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


def serialized(function: Any) -> bytes:
    return zlib.compress(ir.save_json(function).encode(), level=1)


def code_key(functions: Iterable[bytes], machine: Machine) -> str:
    """For the object code of serialised functions."""
    return fingerprint(tvm.__version__, machine, [hashlib.sha256(function).digest() for function in functions])


def cached_object_code(key: str, functions: Mapping[str, Any], machine: Machine, cache: CodeCache) -> bytes:
    if (code := cache.get(key)) is None:
        cache.put(key, code := object_code(functions, machine))
    return code


class _Function:
    """A TVM function that is compared by its structure, which is much quicker than serialising it."""

    def __init__(self, function: Any) -> None:
        self.function, self._hash = function, int(tvm_ffi.structural_hash(function))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Function) and tvm_ffi.structural_equal(self.function, other.function)


@lru_cache(maxsize=64)
def _serialized(function: _Function) -> bytes:
    return serialized(function.function)


def routines(functions: Sequence[Any], machine: Machine, cache: CodeCache) -> list[Routine]:
    """Equal functions compile once, and different ones in parallel."""

    def build(key: str) -> Routine:
        function, form = missing[key]
        code = cached_object_code(symbol_of(key), {symbol_of(key): function}, machine, cache)
        return Routine(key, code, form) if machine.is_exported else load_routine(key, code, form)

    forms = [_serialized(_Function(function)) for function in functions]
    keys = [code_key([form], machine) for form in forms]
    found = {key: routine for key in keys if (routine := loaded_routine(key))}
    missing = {key: pair for key, *pair in zip(keys, functions, forms, strict=True) if key not in found}
    found |= dict(zip(missing, parallel_map(build, missing), strict=True))
    return [found[key] for key in keys]
