"""What a forked process may go on using. It has its parent's memory, but none of its threads and no device."""

import os
from typing import Protocol
from weakref import WeakSet

from rabbet.graph import BackendUnavailableError
from rabbet.lowering.backend import Backend


class Survivor(Protocol):
    def after_fork(self) -> None:
        """Replace locks, which a thread that is gone may hold, and all that relies on threads."""


_survivors: WeakSet[Survivor] = WeakSet()
_started: set[str] = set()
_lost: set[str] = set()

watch = _survivors.add


def _owner(backend: type[Backend] | Backend) -> str:
    """Backends on one device stand or fall together."""
    return backend.name if backend.space_name == "host" else backend.space_name


def problem(backend: type[Backend] | Backend) -> str | None:
    if _owner(backend) not in _lost:
        return None
    return (
        "this process was forked from one that had used it, and it cannot work without that process's threads; "
        "start workers with multiprocessing.get_context('spawn')"
    )


def start(backend: Backend, *, survives: bool) -> None:
    """Say that a backend is about to be put to work. Raises where that would hang."""
    if (reason := problem(backend)) is not None:
        raise BackendUnavailableError(f"backend {backend.name!r} cannot be used here: {reason}")
    if not survives:
        _started.add(_owner(backend))


def _in_child() -> None:
    _lost.update(_started)
    for survivor in list(_survivors):
        survivor.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
