"""The threads behind `submit`: a bounded number, three priorities, and no starvation."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, Thread, current_thread
from typing import Any, NamedTuple

from rabbet.backends import forks
from rabbet.backends.threads import perform
from rabbet.graph import Error, InputError, QueueFullError

PRIORITIES = ("high", "normal", "low")
PATIENCE = 8
"""How many jobs may overtake the oldest of a priority before its turn comes."""
MOST_WAITING, MOST_WAITING_BYTES = 10_000, 4 << 30


class Job(NamedTuple):
    future: Future[Any]
    work: Callable[[], Any]
    nbytes: int
    """Of the inputs that were copied for it."""


class SubmitQueue:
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
        self._waiting_bytes = 0

    def submit(self, work: Callable[[], Any], priority: str, nbytes: int = 0) -> Future[Any]:
        if priority not in PRIORITIES:
            raise InputError(f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                raise Error("this model was closed")
            if self._is_full(nbytes):
                self._drop_cancelled()
            if self._is_full(nbytes):
                raise QueueFullError(
                    f"{sum(map(len, self._queues.values())):,} calls with {self._waiting_bytes:,} bytes of inputs are "
                    f"waiting, and the queue holds {MOST_WAITING:,} calls or {MOST_WAITING_BYTES >> 30} GiB; "
                    "wait for some results before submitting more"
                )
            self._queues[priority].append(Job(future, work, nbytes))
            self._waiting_bytes += nbytes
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

    def _is_full(self, nbytes: int) -> bool:
        count = sum(map(len, self._queues.values()))
        return count >= MOST_WAITING or (count > 0 and self._waiting_bytes + nbytes > MOST_WAITING_BYTES)

    def _drop_cancelled(self) -> None:
        for queue in self._queues.values():
            for job in [queue.popleft() for _ in range(len(queue))]:
                if job.future.cancelled():
                    job.future.set_running_or_notify_cancel()
                    self._waiting_bytes -= job.nbytes
                else:
                    queue.append(job)

    def _work(self) -> None:
        while (job := self._next()) is not None:
            perform(job.future, job.work)

    def _next(self) -> Job | None:
        with self._lock:
            if not (waiting := [priority for priority in PRIORITIES if self._queues[priority]]):
                self._workers.discard(current_thread())
                return None
            chosen = next((x for x in reversed(waiting) if self._overtaken[x] >= PATIENCE), waiting[0])
            for priority in waiting:
                self._overtaken[priority] += 1
            self._overtaken[chosen] = 0
            job = self._queues[chosen].popleft()
            self._waiting_bytes -= job.nbytes
            return job
