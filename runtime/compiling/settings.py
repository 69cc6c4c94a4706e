"""What `rb.compile` was asked for, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

from rabbet.backends.threads import usable_cores
from rabbet.graph import InputError
from rabbet.lowering.options import Options, Precision
from rabbet.runtime.memory.workspace import Allocator

MOST_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] | None
    """None means the default ones."""
    precision: Precision
    threads: int | None
    device: int | str | None
    float32_layers: tuple[str, ...]
    fusion: bool
    keep: tuple[str, ...]
    allocators: Mapping[str, Allocator]
    optimize: bool

    def __post_init__(self) -> None:
        precisions = get_args(Precision)
        threads, device = self.threads, self.device
        _expect(self.backends != (), "backends", [], "at least one name, or None for the default ones")
        _expect(self.precision in precisions, "precision", self.precision, f"one of {', '.join(precisions)}")
        counts = threads is None or (_is_integer(threads) and 1 <= threads <= MOST_THREADS)
        _expect(counts, "threads", threads, f"a whole number from 1 to {MOST_THREADS}")
        located = device is None or isinstance(device, str) or (_is_integer(device) and device >= 0)
        _expect(located, "device", device, "a CUDA device's number, or 'platform:device' for OpenCL")
        _expect(isinstance(self.fusion, bool), "fusion", self.fusion, "True or False")
        _expect(isinstance(self.optimize, bool), "optimize", self.optimize, "True or False")
        callables = isinstance(self.allocators, Mapping) and all(map(callable, self.allocators.values()))
        _expect(callables, "allocators", self.allocators, "a dict from a memory space's name to a function")

    @property
    def options(self) -> Options:
        """The choices that backends see, with this process's defaults filled in."""
        threads = int(self.threads or usable_cores())
        device = self.device if self.device is None or isinstance(self.device, str) else int(self.device)
        return Options(self.precision, self.float32_layers, threads, device, self.fusion)

    @property
    def workers(self) -> int:
        """How many submitted calls run at once: as many as there are cores for."""
        return max(1, usable_cores() // self.options.threads)


def names(option: str, value: Any) -> tuple[str, ...]:
    """An option that lists names, each once. One name may stand alone."""
    listed = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    _expect(all(isinstance(name, str) for name in listed), option, value, "a list of names")
    return tuple(dict.fromkeys(listed))


def _expect(condition: bool, option: str, value: object, wanted: str) -> None:
    if not condition:
        raise InputError(f"{option} must be {wanted}, not {value!r}")


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
