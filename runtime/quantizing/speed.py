"""Timing a quantised model beside the float one: as a whole, and site by site."""

from collections import Counter
from collections.abc import Iterable, Sequence
from time import perf_counter

from rabbet.runtime.model import Model
from rabbet.runtime.quantizing.calibration import Sample
from rabbet.runtime.quantizing.sites import Site

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 5, 200
_TURNS = 3


def call_seconds(models: Sequence[Model], sample: Sample) -> list[float]:
    """Each model's least time for a call. They take turns, so that other work on the machine hits all alike."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) <= _FEWEST_RUNS or (len(times[0]) < _MOST_RUNS and sum(times[0][1:]) < _SECONDS):
        for model, own in zip(models, times, strict=True):
            start = perf_counter()
            model.run(sample)
            own.append(perf_counter() - start)
    return [min(own) for own in times]


def site_seconds(models: Sequence[Model], sample: Sample, sites: Iterable[Site]) -> list[dict[Site, float]]:
    """In each model, the time of each site's kernels. That includes any which only quantise its input."""
    by_layer = {site.name: site for site in sites}
    runs = max(1, min(int(_SECONDS / _TURNS / call_seconds(models[:1], sample)[0]), _MOST_RUNS // 8))
    turns = [[_by_site(model, sample, runs, by_layer) for model in models] for _ in range(_TURNS)]
    return [{x: min(turn[x] for turn in own) for x in by_layer.values()} for own in zip(*turns, strict=True)]


def _by_site(model: Model, sample: Sample, runs: int, by_layer: dict[str, Site]) -> Counter[Site]:
    seconds = Counter[Site]()
    for timing in model.profile(sample, runs=runs).timings:
        names = set(timing.layers)
        found = [site for name, site in by_layer.items() if name in names]
        # A kernel that also quantises its results for later sites is its first site's, and its merged siblings'.
        owners = [site for site in found if timing.whole or site is found[0] or site in found[0].siblings]
        for site in owners:
            seconds[site] += timing.seconds * (site.operations + 1) / sum(x.operations + 1 for x in owners)  # type: ignore[assignment]
    return seconds
