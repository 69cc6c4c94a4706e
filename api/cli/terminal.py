"""What commands show. Results go to standard output; notes and progress go to standard error."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rabbet.graph import UnsupportedError
from rabbet.runtime.inspecting.report.text import printable


@dataclass(frozen=True)
class Result:
    """A command's answer, for people and for `--json`."""

    text: str
    data: Any
    status: int = 0


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
    note(f"wrote {path}")


@contextmanager
def working(activity: str) -> Iterator[Callable[[float, str], None]]:
    """On a terminal, show that work is going on. Gives a function that says what share is done, and what is next."""
    if not sys.stderr.isatty():
        yield lambda done, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(printable(activity), total=None)
        yield lambda done, text: progress.update(task, total=1, completed=done, description=printable(text))


def optional(module: str, purpose: str) -> ModuleType:
    """A module from the `examples` extra."""
    try:
        return import_module(module)
    except ImportError:
        raise UnsupportedError(f"{purpose} needs {module.partition('.')[0]}; install rabbet[examples]") from None


def without_nans(data: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(data, dict):
        return {key: without_nans(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [without_nans(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
