"""How many cores this process has, and compiling on several of them."""

import platform
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, Self, TypeVar

from loky import cpu_count

T = TypeVar("T")


def usable_cores() -> int:
    """The physical cores that this process may use, within its affinity and its container's quota."""
    # Few Arm cores have two threads. Linux does not list them where loky looks, which would warn of that.
    return int(cpu_count(only_physical_cores=platform.machine() != "aarch64"))


def perform(future: Future[T], work: Callable[[], T]) -> None:
    """Do the work unless its future was cancelled, and give the future its outcome."""
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Batch:
    """Calls that run on threads of their own. Leaving `with batch:` cancels those that have not started.

    `ThreadPoolExecutor` would refuse them once the main thread has returned, as it has in many servers.
    """

    def __init__(self, function: Callable[[Any], Any], items: Iterable[Any], threads: int | None = None) -> None:
        self._function, self._waiting = function, deque((Future[Any](), item) for item in items)
        self.futures = [future for future, _ in self._waiting]
        count = min(threads or usable_cores(), len(self.futures))
        self._threads = [Thread(target=self._work, name="rabbet-compile") for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                future, item = self._waiting.popleft()
                perform(future, lambda: self._function(item))  # noqa: B023 - it is called at once

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._waiting.clear()
        for thread in self._threads:
            thread.join()


def parallel_map(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    with Batch(function, items) as batch:
        return [future.result() for future in batch.futures]
