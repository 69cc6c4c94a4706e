"""Snapshots of traced functions: copies that go on seeing the arrays that the function sees now."""

import copy
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function, of each array that it can reach, and of all that lies between them.

    The rest stays shared, so the function can still count its calls or take a lock. Arrays are looked for in closures,
    defaults, containers and attributes, and through the global names of code that is not an installed library's.
    """
    search = _Search(function)
    leading = search.leading_to_arrays()
    # `deepcopy` takes what it finds in its memo. It copies no code, so those copies are made here and filled after.
    memo: dict[int, Any] = {key: x for key, x in search.found.items() if key not in leading}
    originals = [x for key, x in search.found.items() if key in leading]
    memo |= {id(x): CellType() for x in originals if isinstance(x, CellType)}
    memo |= {
        id(x): _blank(x, search, leading, memo) for x in originals if isinstance(x, FunctionType | ModuleType | type)
    }
    memo |= {id(x): _detached(x) for x in originals if _is_array(x)}
    for x in originals:
        if isinstance(x, MethodType):
            memo[id(x)] = MethodType(*copy.deepcopy((x.__func__, x.__self__), memo))
    for x in originals:
        if isinstance(x, CellType | FunctionType | ModuleType | type):
            _fill(memo[id(x)], x, search, memo)
        elif id(type(x)) in leading:
            object.__setattr__(copy.deepcopy(x, memo), "__class__", memo[id(type(x))])
    return copy.deepcopy(function, memo)


class _Search:
    """The objects that a function can reach, by their ids."""

    def __init__(self, function: object) -> None:
        self.found: dict[int, Any] = {}
        self._holders: defaultdict[int, set[int]] = defaultdict(set)
        self._names: set[str] = set()
        """All that the code so far mentions. A module is searched under these alone."""
        pending = [function]
        while pending:
            while pending:
                if id(x := pending.pop()) not in self.found:
                    self.found[id(x)] = x
                    pending += self._follow(x)
            modules = [x for x in self.found.values() if isinstance(x, ModuleType)]
            pending = [part for x in modules for part in self._follow(x) if id(part) not in self.found]

    def _follow(self, x: Any) -> list[Any]:
        parts = [part for part in self._parts(x) if not isinstance(part, _ATOMS)]
        for part in parts:
            self._holders[id(part)].add(id(x))
        return parts

    def _parts(self, x: Any) -> Iterable[Any]:
        if _is_array(x) or isinstance(x, _ATOMS):
            return ()
        if isinstance(x, FunctionType):
            self._names.update(_names(x.__code__))
            own = (x.__defaults__, x.__kwdefaults__, vars(x), *(x.__closure__ or ()))
            return *own, *self.namespace(x).values()
        if isinstance(x, ModuleType | type):
            return self.namespace(x).values()
        if isinstance(x, CellType):
            with suppress(ValueError):
                return [x.cell_contents]
            return ()
        if isinstance(x, MethodType):
            return x.__func__, x.__self__
        if isinstance(x, dict | list | tuple):
            items = x.values() if isinstance(x, dict) else x
        elif isinstance(x, partial):
            items = (x.func, x.args, x.keywords)
        elif type(x).__module__.startswith("rabbet") and not hasattr(x, "__wrapped__"):
            # Loaded networks and models hold weights that never change.
            return ()
        else:
            items = ()
        slots = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()) if name[0:2] != "__")
        return *items, type(x), *getattr(x, "__dict__", {}).values(), *(getattr(x, name, None) for name in slots)

    def namespace(self, x: FunctionType | ModuleType | type) -> Mapping[str, Any]:
        """The globals that a function mentions, or the attributes of a module or a class; none of a library's."""
        if isinstance(x, FunctionType):
            return {} if _is_library(x.__globals__) else _among(x.__globals__, set(_names(x.__code__)))
        if isinstance(x, ModuleType):
            return {} if _is_library(vars(x)) else _among(vars(x), self._names)
        own = (kind for kind in reversed(x.__mro__) if not _is_library(vars(sys.modules.get(kind.__module__, sys))))
        return {name: part for kind in own for name, part in vars(kind).items()}

    def leading_to_arrays(self) -> set[int]:
        leading: set[int] = set()
        pending = [key for key, x in self.found.items() if _is_array(x)]
        while pending:
            if (key := pending.pop()) not in leading:
                leading.add(key)
                pending += self._holders[key]
        return leading


def _is_array(x: Any) -> bool:
    is_fixed = isinstance(x, np.generic) or (isinstance(x, np.memmap) and x.mode == "r")
    return hasattr(type(x), "__dlpack__") and not is_fixed


def _detached(array: Any) -> Any:
    """A copy of an array. PyTorch copies no tensor that was computed from one with a gradient."""
    return array.detach().clone() if hasattr(array, "detach") else copy.deepcopy(array)


def _is_library(namespace: Mapping[str, Any]) -> bool:
    name, file = namespace.get("__name__", ""), namespace.get("__file__")
    is_installed = file is not None and any(map(Path(file).is_relative_to, _LIBRARIES))
    return is_installed or name.partition(".")[0] in ("rabbet", *sys.builtin_module_names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _among(namespace: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: x for name, x in list(namespace.items()) if name in names}


def _blank(x: FunctionType | ModuleType | type, search: _Search, leading: set[int], memo: Mapping[int, Any]) -> Any:
    """A copy that still holds the originals."""
    if isinstance(x, type):
        return type(x)(x.__name__, (x,), {"__slots__": (), "__module__": x.__module__})
    if isinstance(x, ModuleType):
        vars(module := ModuleType(x.__name__)).update(vars(x))
        return module
    closure = tuple(memo[id(cell)] for cell in x.__closure__ or ())
    has_globals = not leading.isdisjoint(map(id, search.namespace(x).values()))
    return FunctionType(x.__code__, {**x.__globals__} if has_globals else x.__globals__, closure=closure)


def _fill(new: Any, old: Any, search: _Search, memo: dict[int, Any]) -> None:
    if isinstance(old, CellType):
        new.cell_contents = copy.deepcopy(old.cell_contents, memo)
        return
    if isinstance(old, FunctionType):
        new.__defaults__, new.__kwdefaults__ = copy.deepcopy((old.__defaults__, old.__kwdefaults__), memo)
        vars(new).update(copy.deepcopy(vars(old), memo))
    for name, part in search.namespace(old).items():
        if (copied := copy.deepcopy(part, memo)) is not part:
            (new.__globals__.__setitem__ if isinstance(old, FunctionType) else partial(setattr, new))(name, copied)
