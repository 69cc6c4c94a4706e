"""Making each spec's algorithms once, and picking the tactic and the algorithm for a layer."""

import json
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from rabbet.backends.cuda import CudaStack
from rabbet.backends.cupy.algorithms import benchmarks, cudnn, elementwise
from rabbet.backends.cupy.specs import Algorithm, CudnnSpec, ElementwiseSpec, GemmSpec, LibrarySpec, Tactic
from rabbet.backends.threads import parallel_map
from rabbet.graph import fingerprint
from rabbet.lowering.backend import Choice

T = TypeVar("T")

# Enough for a large model at one shape. A text model would otherwise keep those of every length that it has seen.
_MOST_REMEMBERED = 2048


def choice_of(tactic: Tactic, rank: int) -> Choice:
    """A tactic and the rank of its library's algorithm, under the keys that tuning records have for them."""
    return {"recipe": tactic.name, "plan": rank}


def chosen_by(choice: Choice | None, tactics: Sequence[Tactic]) -> list[tuple[Tactic, int]]:
    """The tactic and the rank that a choice names, if it names one of these."""
    return [(x, choice.get("plan", 0)) for x in tactics if choice and x.name == choice.get("recipe")]


class AlgorithmPicker:
    """A backend's algorithms, in a bounded cache that any number of threads share.

    An algorithm's *rank* is its place in the order of its library's estimates.
    """

    def __init__(self, backend: CudaStack) -> None:
        self._backend, self._cache = backend, backend.resources.cache
        self._made: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def algorithms(self, tactic: Tactic, rank: int) -> list[Algorithm] | None:
        """An algorithm for each step. None if the library has none of this rank, or that one loses NaN or -inf."""
        ranked: dict[LibrarySpec, Algorithm] = {}
        if tactic.library_call is not None:
            spec, operands = tactic.library_call
            if (algorithm := self._once((spec, rank), partial(self._ranked, spec, rank))) is None:
                return None
            if (special := spec.may_lose) is not None:
                keeps = partial(benchmarks.keeps, special, algorithm, operands, self._backend.space)
                if not self._once(("keeps", spec, rank), keeps):
                    return None
            ranked[spec] = algorithm
        return [self._generated(x) if isinstance(x, ElementwiseSpec) else ranked[x] for x, _ in tactic.steps]

    def in_order(self, tactics: Sequence[Tactic]) -> Iterator[tuple[Tactic, int]]:
        """Every tactic with every rank."""
        for tactic in tactics:
            # The first is usually taken, and may be in the cache, so the library is not asked before it is tried.
            yield tactic, 0
            if tactic.library_call is not None:
                yield from ((tactic, rank) for rank in range(1, len(self._candidates(tactic.library_call[0]))))

    def fastest(self, key: str, tactics: Sequence[Tactic]) -> Choice | None:
        """The fastest of the algorithms that the tactics want timed, which is cached. None if there is no choice."""
        entries = [(tactic, rank) for tactic in tactics for rank in range(tactic.timed)]
        return self._once(key, lambda: self._remembered(key) or self._time(key, entries)) if len(entries) > 1 else None

    def _remembered(self, key: str) -> Choice | None:
        stored = self._cache.get(fingerprint("winner", key))
        return None if stored is None else dict(json.loads(stored))

    def _time(self, key: str, entries: Sequence[tuple[Tactic, int]]) -> Choice | None:
        built = parallel_map(lambda entry: self.algorithms(*entry), entries)
        usable = [(tactic, rank, found) for (tactic, rank), found in zip(entries, built, strict=True) if found]
        if not usable:
            return None
        with benchmarks.ONE_AT_A_TIME:
            # Another model may have timed the same layer meanwhile, and both should round alike.
            if (choice := self._remembered(key)) is None:
                position = benchmarks.fastest([(tactic, found) for tactic, _, found in usable], self._backend.space)
                choice = choice_of(*usable[position][:2])
                self._cache.put(fingerprint("winner", key), json.dumps(choice).encode())
        return choice

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives. A thread that wants it while another is making it waits for that one."""
        mine = Future[T]()
        with self._lock:
            future: Future[T] = self._made.setdefault(key, mine)
            if len(self._made) > _MOST_REMEMBERED:
                del self._made[next(iter(self._made))]
        if future is mine:
            try:
                mine.set_result(make())
            except BaseException as error:
                mine.set_exception(error)
                with self._lock:
                    self._made.pop(key, None)
        return future.result()

    def _generated(self, spec: ElementwiseSpec) -> Algorithm:
        # The key is a digest, so that the cache keeps no graph alive.
        return self._once(spec.sketch.key, lambda: elementwise.generate(spec, self._backend.device, self._cache))

    def _ranked(self, spec: LibrarySpec, rank: int) -> Algorithm | None:
        """The library's algorithm of this rank. cuDNN's are kept on disk, as it may have to compile them."""
        if isinstance(spec, GemmSpec):
            return self._build(spec, rank)
        key = fingerprint(spec, rank, self._backend.fingerprint)
        if (stored := self._cache.get(key)) is not None:
            loaded: Algorithm = pickle.loads(stored)
            return loaded
        if (algorithm := self._build(spec, rank)) is not None:
            self._cache.put(key, pickle.dumps(algorithm))
        return algorithm

    def _build(self, spec: LibrarySpec, rank: int) -> Algorithm | None:
        if rank >= len(candidates := self._candidates(spec)):
            return None
        with self._backend.space.current():
            return candidates[rank]()

    def _candidates(self, spec: LibrarySpec) -> Sequence[Callable[[], Algorithm | None]]:
        from rabbet.backends.cupy.algorithms import cublaslt

        def ask() -> Sequence[Callable[[], Algorithm | None]]:
            with self._backend.space.current():
                if isinstance(spec, CudnnSpec):
                    return cudnn.candidates(spec, self._backend.device.number)
                return cublaslt.candidates(spec, self._backend.device.number)

        return self._once(("candidates", spec), ask)
