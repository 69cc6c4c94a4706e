"""Calling NVIDIA's C libraries. ctypes lets go of the interpreter's lock, so that plans are built side by side."""

import ctypes
import weakref
from ctypes import byref, c_void_p
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from rabbet.graph import Error


class LibraryError(Error):
    """A library refused a call, or failed in it."""


@dataclass(frozen=True)
class Library:
    """A library in which every function's name starts with the library's, and 0 stands for success."""

    name: str
    describe: str
    """The function that gives the text of a status."""

    @cached_property
    def functions(self) -> ctypes.CDLL | None:
        """None if it is not installed."""
        if find_spec("cuda") is None or find_spec("cuda.pathfinder") is None:
            return None
        from cuda import pathfinder

        try:
            return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(self.name).abs_path)
        except pathfinder.DynamicLibNotFoundError:
            return None

    @property
    def version(self) -> int:
        """0 if it is not installed."""
        return 0 if self.functions is None else int(self.functions[f"{self.name}GetVersion"]())

    def __call__(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.functions, self.name + function)(*arguments):
            describe = getattr(self.functions, self.name + self.describe)
            describe.restype = ctypes.c_char_p
            raise LibraryError(f"{self.name}{function} failed: {describe(status).decode()}")


class Owned(c_void_p):
    """A pointer to an object of a library's, which is destroyed with it."""

    def destroyed_by(self, library: Library, function: str) -> None:
        weakref.finalize(self, library, function, c_void_p(self.value)).atexit = False

    @classmethod
    def create(cls, library: Library, kind: str, *arguments: Any) -> "Owned":
        """An object that is made by `<kind>Create` and destroyed by `<kind>Destroy`."""
        pointer = cls()
        library(f"{kind}Create", byref(pointer), *arguments)
        pointer.destroyed_by(library, f"{kind}Destroy")
        return pointer
