"""Having the libraries build plans for recipes, each once, and choosing among them."""

import json
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from rabbet.backends.cuda import CudaStack
from rabbet.backends.cuda.cubins import compile_cubin
from rabbet.backends.cupy import cublaslt, cudnn, trials
from rabbet.backends.cupy.calls import Call, Fusion, Gemm, Loop, Plan, Recipe
from rabbet.backends.cupy.native import LibraryError
from rabbet.backends.cupy.routines import LoopPlan
from rabbet.backends.threads import parallel_map
from rabbet.graph import fingerprint
from rabbet.lowering.backend import Choice

T = TypeVar("T")

# Enough for a large model at one shape. A text model would otherwise keep the plans of every length that it has seen.
_MOST_REMEMBERED = 2048


class Builder:
    """It serves any number of threads."""

    def __init__(self, backend: CudaStack) -> None:
        self._backend, self._cache = backend, backend.resources.cache
        self._made: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def plans(self, recipe: Recipe, rank: int) -> list[Plan] | None:
        """A plan for each step, with the library's of this rank. None if it has no such plan that is right."""
        main, operands = recipe.main
        if (plan := self._plan(main, rank)) is None:
            return None
        if not isinstance(main, Loop) and (special := main.may_lose) is not None:
            passes = partial(trials.passes, special, plan, operands, self._backend.space)
            if not self._once(("passes", main, rank), passes):
                return None
        return [plan if call is main else self._loop(call) for call, _ in recipe.steps]

    def in_order(self, recipes: Sequence[Recipe]) -> Iterator[tuple[Recipe, int]]:
        """Every recipe with every rank."""
        for recipe in recipes:
            # The first is usually taken, and may be in the cache, so the library is not asked before it is tried.
            yield recipe, 0
            yield from ((recipe, rank) for rank in range(1, len(self._candidates(recipe.main[0]))))

    def winner(self, key: str, recipes: Sequence[Recipe]) -> Choice | None:
        """The fastest of the recipes' trials, which the cache remembers. None if there is nothing to choose."""
        entries = [(recipe, rank) for recipe in recipes for rank in range(recipe.trials)]
        return self._once(key, lambda: self._remembered(key) or self._race(key, entries)) if len(entries) > 1 else None

    def _remembered(self, key: str) -> Choice | None:
        stored = self._cache.get(fingerprint("winner", key))
        return None if stored is None else dict(json.loads(stored))

    def _race(self, key: str, entries: Sequence[tuple[Recipe, int]]) -> Choice | None:
        built = parallel_map(lambda entry: self.plans(*entry), entries)
        entrants = [(recipe, rank, plans) for (recipe, rank), plans in zip(entries, built, strict=True) if plans]
        if not entrants:
            return None
        with trials.ONE_AT_A_TIME:
            # Another model may have run the same race meanwhile, and both should round alike.
            if (choice := self._remembered(key)) is None:
                position = trials.fastest([(recipe, plans) for recipe, _, plans in entrants], self._backend.space)
                choice = {"recipe": entrants[position][0].name, "plan": entrants[position][1]}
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

    def _loop(self, call: Call) -> Plan:
        assert isinstance(call, Loop)
        capability = self._backend.device.capability
        return self._once(call, lambda: LoopPlan(call, compile_cubin(call.source, capability, self._cache)))

    def _plan(self, call: Call, rank: int) -> Plan | None:
        return self._loop(call) if isinstance(call, Loop) else self._once((call, rank), lambda: self._build(call, rank))

    def _build(self, call: Call, rank: int) -> Plan | None:
        key = fingerprint(call, rank, self._backend.fingerprint)
        if isinstance(call, Fusion) and (stored := self._cache.get(key)) is not None:
            plan: Plan = pickle.loads(stored)
            return plan
        if rank >= len(candidates := self._candidates(call)):
            return None
        try:
            with self._backend.space.current():
                plan = candidates[rank]()
        except LibraryError:
            return None
        if isinstance(call, Fusion):
            self._cache.put(key, pickle.dumps(plan))
        return plan

    def _candidates(self, call: Call) -> Sequence[Callable[[], Plan]]:
        device = self._backend.device.number

        def ask() -> Sequence[Callable[[], Plan]]:
            try:
                with self._backend.space.current():
                    if isinstance(call, Gemm):
                        return cublaslt.candidates(call, device)
                    return cudnn.candidates(call, device) if isinstance(call, Fusion) else ()
            except LibraryError:
                return ()

        return self._once(("candidates", call), ask)
