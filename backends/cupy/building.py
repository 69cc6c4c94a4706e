"""Having the libraries build plans for recipes, each once, and choosing among them."""

import json
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rabbet.backends.cuda import CudaStack
from rabbet.backends.cuda.modules import compile_module
from rabbet.backends.cupy import cublaslt, cudnn, racing
from rabbet.backends.cupy.calls import Call, Fusion, Gemm, Loop, Plan, Recipe
from rabbet.backends.cupy.native import LibraryError
from rabbet.backends.cupy.routines import LoopPlan
from rabbet.graph import fingerprint
from rabbet.lowering.backend import Choice

T = TypeVar("T")


class Builder:
    """It serves any number of threads."""

    def __init__(self, backend: CudaStack) -> None:
        self._backend, self._cache = backend, backend.resources.cache
        self._made: dict[Hashable, Any] = {}
        self._locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._guard = threading.Lock()

    def plans(self, recipe: Recipe, rank: int | None) -> list[Plan] | None:
        """A plan for each step: the library's of this rank, or its first that builds. None if it has no such plan."""
        calls = [call for call, _ in recipe.steps]
        found: dict[Call, Plan] = {}
        # Loops always build, so they come last, when it is known that they are needed.
        for call in sorted(calls, key=lambda call: isinstance(call, Loop)):
            if (
                plan := self._first(call) if rank is None or isinstance(call, Loop) else self._plan(call, rank)
            ) is None:
                return None
            found[call] = plan
        return [found[call] for call in calls]

    def winner(self, key: str, recipes: Sequence[Recipe]) -> Choice | None:
        """The fastest of the recipes' trials, which the cache remembers. None if there is nothing to choose."""
        trials = [(recipe, rank) for recipe in recipes for rank in range(recipe.trials)]
        return self._once(key, lambda: self._remembered(key) or self._race(key, trials)) if len(trials) > 1 else None

    def _remembered(self, key: str) -> Choice | None:
        stored = self._cache.get(fingerprint("winner", key))
        return None if stored is None else dict(json.loads(stored))

    def _race(self, key: str, trials: Sequence[tuple[Recipe, int]]) -> Choice | None:
        with ThreadPoolExecutor() as pool:
            built = list(pool.map(lambda trial: self.plans(*trial), trials))
        entrants = [(recipe, rank, plans) for (recipe, rank), plans in zip(trials, built, strict=True) if plans]
        if not entrants:
            return None
        with racing.ONE_AT_A_TIME:
            # Another model may have run the same race meanwhile, and both should round alike.
            if (choice := self._remembered(key)) is None:
                position = racing.fastest([(recipe, plans) for recipe, _, plans in entrants], self._backend.space)
                choice = {"recipe": entrants[position][0].name, "plan": entrants[position][1]}
                self._cache.put(fingerprint("winner", key), json.dumps(choice).encode())
        return choice

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._guard:
            lock = self._locks[key]
        with lock:
            if key not in self._made:
                self._made[key] = make()
            made: T = self._made[key]
            return made

    def _first(self, call: Call) -> Plan | None:
        if (best := self._plan(call, 0)) is not None:
            return best
        return next(filter(None, (self._plan(call, rank) for rank in range(len(self._candidates(call))))), None)

    def _plan(self, call: Call, rank: int) -> Plan | None:
        return self._once((call, rank), lambda: self._build(call, rank))

    def _build(self, call: Call, rank: int) -> Plan | None:
        if isinstance(call, Loop):
            return LoopPlan(call, compile_module(call.source, self._backend.device.capability, self._cache))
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

        return self._once(call, ask)
