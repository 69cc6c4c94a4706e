"""Object code, loaded into the process without a C compiler and without TVM."""

from functools import cache
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from llvmlite import binding

ENTRY = "kernel"


@cache
def _target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple())


class Library:
    """Object code, linked against the process. It is unloaded when it is dropped."""

    def __init__(self, code: bytes) -> None:
        self.code = code
        # With llvmlite's memory manager the sections lie together. Apart, they may be out of a relocation's reach.
        module, machine = binding.parse_assembly(""), _target().create_target_machine()
        self._engine = binding.create_mcjit_compiler(module, machine, use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


class Routine(Library):
    """One phase of a kernel: `void kernel(const int64 *arguments, int64 first_item, int64 end_item, int64 thread)`."""

    def __init__(self, key: str, code: bytes) -> None:
        super().__init__(code)
        self.key, self.entry = key, self.address(ENTRY)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_routine, (self.key, self.code)


_routines: WeakValueDictionary[str, Routine] = WeakValueDictionary()
_lock = Lock()


def loaded_routine(key: str) -> Routine | None:
    return _routines.get(key)


def load_routine(key: str, code: bytes) -> Routine:
    with _lock:
        if (routine := _routines.get(key)) is None:
            _routines[key] = routine = Routine(key, code)
        return routine
