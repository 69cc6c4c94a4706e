"""Whether a candidate is right, and whether it is faster."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeAlias

import numpy as np

from rabbet.graph import NDArray, dtypes

Timer: TypeAlias = Callable[[], float]

MARGIN = 0.02
"""The share of its time by which a candidate must beat the best so far."""

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 3e-2}
_FEWEST_SAMPLES, _MOST_SAMPLES, _ENOUGH_SECONDS = 5, 50, 0.02
# A pause outlasts the tick at which the system counts a thread's time.
_PAUSE_SECONDS, _MOST_PAUSES = 0.005, 50


def agrees(got: Sequence[NDArray], want: Sequence[NDArray], precision: str) -> bool:
    """Integers must be equal, and floats as close as their types and the model's precision allow."""
    return all(_agrees(a, b, precision) for a, b in zip(got, want, strict=True))


def _agrees(got: NDArray, want: NDArray, precision: str) -> bool:
    if got.shape != want.shape:
        return False
    if dtypes.category(want.dtype) not in dtypes.Category.INEXACT:
        return got.tobytes() == want.tobytes()
    tolerance = max(_TOLERANCES[precision], _TOLERANCES.get(want.dtype.name, 0.0))
    got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return False
    # `np.linalg.norm` would wake the threads of BLAS, which the race that follows would have to wait out.
    error, size = (np.sqrt(np.sum(np.abs(x) ** 2)) for x in (got[finite] - want[finite], want[finite]))
    return bool(error <= tolerance * size)


def settle() -> None:
    """Wait for the process to be idle. BLAS's and XLA's threads spin after their work, on cores that kernels need."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - used < _PAUSE_SECONDS / 4:
            return


def race(*timers: Timer) -> list[float]:
    """The median time of each. They take turns, so that a busy moment slows them alike."""
    settle()
    for timer in timers:
        timer()
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_SAMPLES or (len(rounds) < _MOST_SAMPLES and sum(map(sum, rounds)) < _ENOUGH_SECONDS):
        rounds.append([timer() for timer in timers])
    return [median(times) for times in zip(*rounds, strict=True)]


def challenge(holder: Timer, challenger: Timer) -> tuple[float, float, bool]:
    """Both times, and whether the challenger wins. It must win twice, or one of many would win by chance."""
    for _ in range(2):
        held, challenged = race(holder, challenger)
        if challenged > held * (1 - MARGIN):
            return held, challenged, False
    return held, challenged, True
