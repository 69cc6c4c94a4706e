"""Object code, loaded into the process without a C compiler and without TVM."""

import zlib
from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import count
from threading import Lock
from typing import Any, Self
from weakref import WeakValueDictionary

from llvmlite import binding

_numbers = count()


@cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # JITLink keeps an object's sections together. The older linker may put them out of a relocation's reach.
    return binding.create_lljit_compiler(use_jit_link=True)


class Library:
    """Object code, linked against the process. It is unloaded when it is dropped."""

    def __init__(self, code: bytes, names: Sequence[str]) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        self._linked = builder.link(_linker(), f"rabbet-{next(_numbers)}")
        self.addresses: list[int] = [self._linked[name] for name in names]


def symbol_of(key: str) -> str:
    """The name of a routine's function. Each has its own, so that any of them can be linked into one library."""
    return f"kernel_{key}"


class Routine:
    """One phase of a kernel: `void kernel(const int64 *arguments, int64 first_item, int64 end_item, int64 thread)`."""

    entry: int
    """Its address, once it is loaded."""

    def __init__(self, key: str, code: bytes, function: bytes) -> None:
        self.key, self.code = key, code
        self.function = function
        """What it was compiled from: TVM's JSON, compressed."""

    def load(self) -> Self:
        self._library = Library(self.code, [symbol_of(self.key)])
        (self.entry,) = self._library.addresses
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return load_routine, (self.key, self.code, self.function)

    def source(self) -> str:
        from rabbet.backends.tvm.stack import ir

        return str(ir.load_json(zlib.decompress(self.function).decode()).script())


_routines: WeakValueDictionary[str, Routine] = WeakValueDictionary()
# Linking a routine again leaks a few kilobytes in LLVM, so the latest stay loaded after their models are gone.
_latest: deque[Routine] = deque(maxlen=2048)
_lock = Lock()


def loaded_routine(key: str) -> Routine | None:
    return _routines.get(key)


def load_routine(key: str, code: bytes, function: bytes) -> Routine:
    with _lock:
        if (routine := _routines.get(key)) is None:
            _routines[key] = routine = Routine(key, code, function).load()
            _latest.append(routine)
        return routine
