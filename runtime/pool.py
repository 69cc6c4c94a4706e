"""The threads behind `submit`: a bounded number, three priorities, and no starvation."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, Thread, current_thread
from typing import Any, TypeAlias

from rabbet.backends import forks
from rabbet.graph import Error, InputError

PRIORITIES = ("high", "normal", "low")
PATIENCE = 8
"""How many jobs may overtake the oldest of a priority before its turn comes."""

Job: TypeAlias = tuple[Future[Any], Callable[[], Any]]


class Pool:
    """Threads start when there is work and end when there is none, so a model that is dropped leaves none behind."""

    def __init__(self, most_workers: int) -> None:
        self._most_workers, self._closed = most_workers, False
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = Lock()
        self._queues: dict[str, deque[Job]] = {priority: deque() for priority in PRIORITIES}
        self._overtaken = dict.fromkeys(PRIORITIES, 0)
        self._workers: set[Thread] = set()

    def submit(self, work: Callable[[], Any], priority: str) -> Future[Any]:
        if priority not in PRIORITIES:
            raise InputError(f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                raise Error("this model was closed")
            self._queues[priority].append((future, work))
            if len(self._workers) < self._most_workers:
                worker = Thread(target=self._work, name="rabbet-submit", daemon=False)
                worker.start()
                self._workers.add(worker)
        return future

    def close(self) -> None:
        """Cancel the jobs that wait, and let those that run finish."""
        with self._lock:
            self._closed = True
            waiting = [queue.popleft()[0] for queue in self._queues.values() for _ in range(len(queue))]
            workers = self._workers - {current_thread()}
        for future in waiting:
            future.cancel()
            future.set_running_or_notify_cancel()
        for worker in workers:
            worker.join()

    def _work(self) -> None:
        while (job := self._next()) is not None:
            _perform(*job)

    def _next(self) -> Job | None:
        with self._lock:
            if not (waiting := [priority for priority in PRIORITIES if self._queues[priority]]):
                self._workers.discard(current_thread())
                return None
            chosen = next((x for x in reversed(waiting) if self._overtaken[x] >= PATIENCE), waiting[0])
            for priority in waiting:
                self._overtaken[priority] += 1
            self._overtaken[chosen] = 0
            return self._queues[chosen].popleft()


def _perform(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
