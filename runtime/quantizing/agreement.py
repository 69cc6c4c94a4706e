"""How well a network's outputs agree with the float network's, on the samples that were set aside."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rabbet.graph import InputError, NDArray, Spec, dtypes

Outputs: TypeAlias = Mapping[str, NDArray]
Metric: TypeAlias = Callable[[Outputs, Outputs], float]
"""Scores one sample's outputs against the float model's. Higher is better."""

_GAP = 8
"""Parts of an output whose usual magnitudes are this many times apart are judged apart."""
_MARGIN = 2
"""In standard errors. The budget has to hold by this much, so that it also holds on inputs that nobody has seen."""


class Part(NamedTuple):
    """An output, or the places along one of its axes that have about the same magnitude."""

    output: str
    axis: int | None = None
    places: tuple[int, ...] = ()

    def of(self, x: NDArray) -> NDArray:
        return x if self.axis is None else x.take(self.places, self.axis)

    def __str__(self) -> str:
        if self.axis is None:
            return self.output
        first, last = self.places[0], self.places[-1]
        is_run = last - first + 1 == len(self.places)
        return f"{self.output}[{':, ' * self.axis}{f'{first}:{last + 1}' if is_run else f'{len(self.places)} places'}]"


@dataclass(frozen=True)
class Agreement:
    cosines: dict[str, float]
    """By part. For integers and bools, such as class numbers, the share of elements that are equal."""
    score: float
    """What the budget is about: the least cosine, or the mean of the user's metric."""
    shortfalls: NDArray
    """How far each cosine, or the metric, may be from perfect, with a margin for the chance in the samples."""


class Judge:
    def __init__(self, wanted: Sequence[Outputs], specs: Sequence[Spec], metric: Metric | None) -> None:
        self.wanted, self._metric, self.has_metric = wanted, metric, metric is not None
        self._encodings = {x.name: x.quantization for x in specs if x.quantization is not None}
        shapes = {x.name: x.shape or () for x in specs}
        self._parts = [x for name in wanted[0] for x in _parts(name, shapes.get(name, ()), [y[name] for y in wanted])]
        self._perfect = [self._score(x, x) for x in wanted] if metric else [1.0]
        self.perfect = float(np.mean(self._perfect))
        """The float model's own score."""

    def __call__(self, results: Iterable[Outputs]) -> Agreement:
        """Judge the outputs for the samples, in order."""
        sums, scores = self._measure(zip(results, self.wanted, strict=True))
        total = sums.sum(axis=0)
        cosines = _cosines(total)
        if self._metric:
            score, losses = float(np.mean(scores)), np.subtract(self._perfect, scores)
            shortfalls = losses.mean(keepdims=True) + _MARGIN * losses.std(ddof=1) / np.sqrt(len(losses))
        else:
            # The jackknife: how much the cosine moves as each sample is left out.
            errors = _cosines(total - sums).std(axis=0) * np.sqrt(len(sums) - 1)
            score, shortfalls = float(cosines.min()), 1 - cosines + _MARGIN * errors
        return Agreement(dict(zip(map(str, self._parts), cosines.tolist(), strict=True)), score, shortfalls)

    def losses(self, results: Iterable[Outputs]) -> NDArray:
        """For the first few samples: what each part's cosine lacks, and then what any metric lacks."""
        sums, scores = self._measure(zip(results, self.wanted, strict=False))
        by_metric = [np.mean(self._perfect[: len(scores)]) - np.mean(scores)] if self._metric else []
        return np.asarray(np.maximum([*(1 - _cosines(sums.sum(axis=0))), *by_metric], 0))

    def _measure(self, pairs: Iterable[tuple[Outputs, Outputs]]) -> tuple[NDArray, list[float]]:
        sums, scores = [], []
        for got, want in pairs:
            sums.append([self._sums(part, got[part.output], want[part.output]) for part in self._parts])
            scores += [self._score(got, want)] if self._metric else []
        return np.array(sums), scores

    def _score(self, got: Outputs, want: Outputs) -> float:
        assert self._metric is not None
        score = self._metric(got, want)
        if not (np.ndim(score) == 0 and np.asarray(score).dtype.kind in "biuf" and np.isfinite(score)):
            raise InputError(f"the metric has to give one finite number for a sample, and gave {score!r}")
        return float(score)

    def _sums(self, part: Part, got: NDArray, want: NDArray) -> tuple[float, float, float]:
        """The dot product of the two, and each one's with itself."""
        if got.shape != want.shape:
            # An output such as a list of detections: the places that only one of them has count as wrong.
            shape = np.maximum(got.shape, want.shape)
            fill = 0 if dtypes.is_float(want.dtype) else -1
            got, want = (_padded(x if fill == 0 else x.astype(np.int64), shape, fill) for x in (got, want))
        got, want = part.of(got), part.of(want)
        if (encoding := self._encodings.get(part.output)) is not None:
            got, want = (x - np.mean(encoding.zero_point) for x in (got, want))
        elif want.dtype.kind in "biu":
            return int(np.count_nonzero(got == want)), want.size, want.size
        if want.dtype.kind == "c":
            got, want = (np.stack([x.real, x.imag]) for x in (got, want))
        got, want = (x.astype(np.float64).ravel() for x in (got, want))
        if not (finite := np.isfinite(want)).all():
            got, want = got[finite], want[finite]
        sums = float(got @ want), float(got @ got), float(want @ want)
        return sums if np.isfinite(sums).all() else (0, sums[2], sums[2])


def _padded(x: NDArray, shape: NDArray, fill: int) -> NDArray:
    return np.pad(x, [(0, more) for more in shape - x.shape], constant_values=fill)


def _cosines(sums: NDArray) -> NDArray:
    """From `[..., 3]`, as `Judge._sums` gives them. Two that are all zeros agree."""
    dot, first, second = np.moveaxis(sums, -1, 0)
    norms = np.sqrt(first.clip(0)) * np.sqrt(second.clip(0))
    return np.asarray(np.where(norms > 0, dot / np.where(norms > 0, norms, 1), first == second).clip(-1, 1))


def _parts(name: str, declared: Sequence[object], examples: Sequence[NDArray]) -> list[Part]:
    """An output, split along the axis where its magnitudes have the widest gap, as between boxes and scores."""
    first, best, parts = examples[0], np.log(_GAP), [Part(name)]
    if not dtypes.is_float(first.dtype) or not (examples := [x for x in examples if x.size]):
        return parts
    for axis, extent in enumerate(first.shape):
        is_open = any(isinstance(label, str) for label in declared[axis:][:1])
        if extent < 2 or is_open or any(x.ndim != first.ndim or x.shape[axis] != extent for x in examples):
            continue
        # One number alone is near 0 by chance, so places are only told apart by many.
        if sum(x.size for x in examples) < 8 * extent:
            continue
        magnitudes = np.array([_magnitudes(x, axis) for x in examples])
        if len(alive := np.flatnonzero(magnitudes.all(axis=0))) < 2:
            continue
        levels = np.log(np.where(magnitudes > 0, magnitudes, magnitudes[:, alive].min())).mean(axis=0)
        ordered = np.sort(levels[alive])
        if (gaps := np.diff(ordered)).max() > best:
            best, groups = gaps.max(), np.searchsorted(ordered[1:][gaps > np.log(_GAP)], levels, side="right")
            parts = [Part(name, axis, tuple(np.flatnonzero(groups == x).tolist())) for x in np.unique(groups)[::-1]]
    return parts


def _magnitudes(x: NDArray, axis: int) -> NDArray:
    """The root of the mean square at each place along an axis."""
    x = np.nan_to_num(x.astype(np.float32), posinf=0, neginf=0).reshape(int(np.prod(x.shape[:axis])), x.shape[axis], -1)
    return np.asarray(np.sqrt(np.einsum("apb,apb->p", x, x) * (x.shape[1] / x.size)))
