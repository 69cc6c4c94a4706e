"""Finding backends: the built-in ones, and those that other packages add. None is imported before it is wanted."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pkgutil import resolve_name

from rabbet.backends import forks
from rabbet.backends.base import CONTRACT, Stack, Status
from rabbet.graph import BackendUnavailableError
from rabbet.graph.interrupts import uninterrupted

_BUILT_IN = {
    "cupy": "rabbet.backends.cupy:Cupy",
    "tvm-cuda": "rabbet.backends.tvm.gpu.cuda:TvmCuda",
    "tvm-opencl": "rabbet.backends.tvm.gpu.opencl:TvmOpenCL",
    "tvm-cpu": "rabbet.backends.tvm.cpu:TvmCpu",
    "xla": "rabbet.backends.xla:Xla",
    "reference": "rabbet.backends.reference:Reference",
}
_NEED_CUPY = ("cupy", "tvm-cuda")
_COMPILERS = ("tvm-cpu", "xla")
"""Those that come with rabbet, and need no device."""


@dataclass(frozen=True)
class Entry:
    """What is known of a backend on this machine. `stack` is None if it could not be loaded."""

    name: str
    stack: type[Stack] | None
    status: Status


@cache
def _locations() -> dict[str, str]:
    """Plugins come after the built-in backends, and cannot replace one."""
    plugins = {point.name: point.value for point in metadata.entry_points(group="rabbet.backends")}
    return _BUILT_IN | {name: plugins[name] for name in sorted(plugins) if name not in _BUILT_IN}


def entry(name: str) -> Entry:
    found = _load(name)
    if found.stack is not None and (problem := forks.problem(found.stack)) is not None:
        return Entry(name, found.stack, Status(False, problem))
    return found


@cache
def _load(name: str) -> Entry:
    if (location := _BUILT_IN.get(name) or _locations().get(name)) is None:
        raise BackendUnavailableError(f"there is no backend {name!r}; the backends are {', '.join(_locations())}")
    try:
        with uninterrupted():
            stack = resolve_name(location)
            if (problem := _breach(name, stack)) is not None:
                return Entry(name, None, Status(False, f"{location} {problem}"))
            return Entry(name, stack, stack.status())
    except Exception as error:
        return Entry(name, None, Status(False, f"{location} failed to load: {type(error).__name__}: {error}"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_load.cache_clear)


def _breach(name: str, stack: object) -> str | None:
    if not (isinstance(stack, type) and issubclass(stack, Stack)):
        return "is not a subclass of rabbet.backends.base.Stack"
    if stack.name != name:
        return f"calls itself {stack.name!r}"
    if name not in _BUILT_IN and stack.contract != CONTRACT:
        return f"declares `contract = {stack.contract}`, and this rabbet needs {CONTRACT}; update the plugin"
    return None


def entries() -> list[Entry]:
    """Every backend, usable or not."""
    return [entry(name) for name in _locations()]


def available_backends() -> list[str]:
    """The names of the backends that can be used on this machine, in default order."""
    return [found.name for found in entries() if found.status.usable]


def missing_compilers() -> list[str]:
    """What to tell a user of the default backends about each compiler that should be there, and is not."""
    return [
        f"backend {x.name!r} cannot be used here, so its layers may run hundreds of times slower: {x.status.detail}"
        for x in map(entry, filter(_BUILT_IN.__contains__, _COMPILERS))
        if not x.status.usable
    ]


def select(names: Sequence[str] | None) -> list[type[Stack]]:
    """The backends of these names, or the default ones. A plugin is used only when it is asked for."""
    if names is None:
        # Importing these takes much longer than seeing that they cannot run.
        hopeless = _NEED_CUPY if find_spec("cupy") is None else ()
        found = (entry(name) for name in _BUILT_IN if name not in hopeless)
        return [x.stack for x in found if x.stack is not None and x.status.usable and x.status.default]
    stacks = []
    for chosen in map(entry, names):
        if chosen.stack is None or not chosen.status.usable:
            raise BackendUnavailableError(f"backend {chosen.name!r} cannot be used here: {chosen.status.detail}")
        stacks.append(chosen.stack)
    return stacks
