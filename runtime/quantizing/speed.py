"""Timing a quantised model beside the float one: as a whole, and site by site."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from time import perf_counter

import numpy as np

from rabbet.runtime.model import Model
from rabbet.runtime.quantizing.calibration import Sample
from rabbet.runtime.quantizing.sites import Site

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 5, 200
_FEWEST_TURNS, _MOST_TURNS = 3, 8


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
    """In each model, the time of each site's kernels. That includes any which only quantise its input.

    Other work on the machine only ever adds time. So a site gets the least that any site of its size took in any
    turn, and turns go on until they no longer change which model is faster for a site.
    """
    by_layer = {site.name: site for site in sites}
    runs = max(1, min(int(_SECONDS / _FEWEST_TURNS / call_seconds(models[:1], sample)[0]), _MOST_RUNS // 8))
    least: list[dict[Hashable, float]] = [{} for _ in models]
    verdicts: list[list[int]] = []
    while len(verdicts) < _FEWEST_TURNS or (len(verdicts) < _MOST_TURNS and verdicts[-1] != verdicts[-_FEWEST_TURNS]):
        for model, own in zip(models, least, strict=True):
            for site, seconds in _by_site(model, sample, runs, by_layer).items():
                own[_size(site)] = min(seconds, own.get(_size(site), inf))
        times = [{site: own.get(_size(site), 0.0) for site in by_layer.values()} for own in least]
        verdicts.append([int(np.argmin([own[site] for own in times])) for site in by_layer.values()])
    return times


def _size(site: Site) -> Hashable:
    return site.kind, site.weights.shape, site.groups, site.operations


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
