"""`rb.quantize`: calibrate, choose schemes, drop what is slower and then what is too harmful, and measure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import inf, isfinite
from numbers import Real
from operator import length_hint
from typing import Any, Literal, get_args

import numpy as np

from rabbet.frontend.archive.tracing import programs_of
from rabbet.frontend.network import Network
from rabbet.frontend.shapes import with_shapes
from rabbet.graph import InputError, NDArray
from rabbet.runtime.compiling.settings import names
from rabbet.runtime.inspecting.report.text import duration
from rabbet.runtime.model import Model, compile
from rabbet.runtime.quantizing.agreement import Agreement, Judge, Metric, Outputs
from rabbet.runtime.quantizing.calibration import Calibration, calibrate
from rabbet.runtime.quantizing.choosing import Choice, SchemeName, Wishes
from rabbet.runtime.quantizing.converting import Observed, QuantizedNetwork, Switched
from rabbet.runtime.quantizing.report import FLOAT, LayerReport, QuantizationReport
from rabbet.runtime.quantizing.schemes import Scheme
from rabbet.runtime.quantizing.sites import Site, Sites
from rabbet.runtime.quantizing.speed import call_seconds, site_seconds
from rabbet.runtime.tuning.run import Progress

Goal = Literal["speed", "size"]
DEFAULT_BUDGET = 0.995
BLOCK_SIZES = (16, 32, 64, 128, 256)

_MOST_INNER_MODELS = 8
_OPERATIONS_FOR_HARM = 2 * 10**12
"""Finding each site's harm takes a call for each site and sample. It gets as many samples as this much work allows."""


def quantize(
    network: Network,
    samples: Iterable[Mapping[str, Any]] | None = None,
    *,
    scheme: SchemeName = "auto",
    budget: float | None = DEFAULT_BUDGET,
    metric: Metric | None = None,
    goal: Goal | None = None,
    block_size: int = 32,
    float_layers: Iterable[str] = (),
    shapes: Mapping[str, Any] | None = None,
    backends: Iterable[str] | None = None,
    threads: int | None = None,
    device: int | str | None = None,
    progress: Progress | None = None,
) -> QuantizedNetwork:
    """A network with the same inputs and outputs, whose layers are in integers where that is accurate and pays.

    Its `report` has the error, the time and the size before and after, and why any layer stayed in float.

    Args:
        samples: Real inputs, each a dict of arrays by name. They are read once. A quarter of them, up to 32, are set
            aside to measure the error. Without any, nothing is measured, and `scheme` has to be one that needs none.
        scheme: "static" and "dynamic" multiply bytes; "weights8" and "weights4" round only the weights, in blocks;
            "auto" chooses for each layer. All but "auto" and "static" can do without samples.
        budget: The least cosine that each output must keep with the float network's, or the least mean of `metric`.
            The most harmful layers get a finer scheme, or go back to float, until it holds. None asks for nothing.
        metric: A function of one sample's outputs and the float network's, both by name. Higher is better.
        goal: With "speed", a layer that is no faster in integers stays in float. "size" quantises all that it can, and
            is the default for the schemes that round only weights.
        block_size: How many weights share a scale, in those schemes and in embeddings.
        float_layers: Layers that stay in float.
        shapes: As for `compile`. The result keeps them.
        backends: With `threads` and `device`, as for `compile`: where the speed is measured.
        progress: Is called with the share of the work that is done, and with what comes next.
    """
    _check(network, samples, scheme, budget, metric, goal, block_size)
    source = with_shapes(network.for_model(), {} if shapes is None else shapes)
    for_size = goal == "size" or (goal is None and scheme.startswith("weights"))
    wishes = Wishes(scheme, for_size, block_size, names("float_layers", float_layers))
    backends = None if backends is None else names("backends", backends)
    compiler = partial(compile, backends=backends, threads=threads, device=device)
    run = _Run(source, samples, wishes, compiler, progress or (lambda share, text: None))
    return run.unmeasured() if samples is None else run.measured(budget, metric)


def _check(network: Any, samples: Any, scheme: Any, budget: Any, metric: Any, goal: Any, block_size: Any) -> None:
    if not isinstance(network, Network):
        raise InputError(f"quantize takes a network, not {type(network).__name__}; get one from rb.load or rb.trace")
    options = {"scheme": get_args(SchemeName), "goal": (None, *get_args(Goal)), "block_size": BLOCK_SIZES}
    for (option, allowed), given in zip(options.items(), (scheme, goal, block_size), strict=True):
        if given not in allowed or isinstance(given, float):
            raise InputError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {given!r}")
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of the outputs and the float outputs, not {metric!r}")
    is_budget = isinstance(budget, Real) and isfinite(budget) and (metric or 0 <= float(budget) < 1)
    if budget is not None and not is_budget:
        raise InputError(f"budget must be a cosine from 0 to below 1, a number for the metric, or None, not {budget!r}")
    if samples is None and (scheme in ("auto", "static") or metric or goal == "speed"):
        what = "a metric" if metric else "the speed check" if goal == "speed" else f"the scheme {scheme!r}"
        raise InputError(f"{what} needs samples; without any, the scheme can be 'dynamic', 'weights8' or 'weights4'")
    if samples is not None and (isinstance(samples, Mapping | str) or not isinstance(samples, Iterable)):
        raise InputError(f"samples must be a list or an iterator of dicts of inputs, not a {type(samples).__name__}")


class _Run:
    def __init__(
        self,
        source: Network,
        samples: Iterable[Mapping[str, Any]] | None,
        wishes: Wishes,
        compiler: Callable[[Network], Model],
        progress: Progress,
    ) -> None:
        self._source, self._compile, self._progress, self._for_size = source, compiler, progress, wishes.for_size
        self._sites = Sites()
        observed = Observed(source, self._sites)
        progress(0, "compiling")
        self._calibration = _survey(observed) if samples is None else self._calibrate(observed, samples, wishes)
        if not (layers := {name for site in self._sites for name in site.layers}):
            raise InputError(
                "the network has no convolution, product or embedding with float weights; it may be quantised already"
            )
        if unknown := set(wishes.float_layers) - layers:
            raise InputError(f"float_layers names {min(unknown)!r}, and the network has no such layer to quantise")
        progress(0.45, "choosing ranges")
        self._choice = Choice(self._sites, self._calibration, wishes)
        self._worth = {site: float(site.weights.size) for site in self._sites}
        self._models = ExitStack()

    def _calibrate(self, observed: Observed, samples: Iterable[Mapping[str, Any]], wishes: Wishes) -> Calibration:
        expected = length_hint(samples, 100)

        def progress(done: int) -> None:
            self._progress(0.45 * done / max(expected, done + 1), f"calibrating on sample {done + 1}")

        with self._compile(observed) as model:
            return calibrate(model, samples, wishes.scheme == "weights4", progress)

    def unmeasured(self) -> QuantizedNetwork:
        self._progress(0.55, "rounding the weights")
        return self._result(self._report())

    def measured(self, budget: float | None, metric: Metric | None) -> QuantizedNetwork:
        samples = self._calibration.set_aside
        typical = sorted(samples, key=lambda sample: sum(x.size for x in sample.values()))[len(samples) // 2]
        with self._models:
            self._progress(0.5, "running the float model")
            exact = self._models.enter_context(self._compile(self._source))
            judge = Judge(list(self._outputs(exact)), self._source.outputs, metric)
            if budget is not None and budget > judge.perfect:
                raise InputError(f"the budget of {budget:g} cannot be met: the float model scores {judge.perfect:g}")
            self._progress(0.55, "rounding the weights")
            model = self._compiled()
            if not self._for_size:
                model = self._drop_slower(exact, model, typical)
            model, agreement = self._meet_budget(model, judge, budget)
            self._progress(0.95, "timing the result")
            before, after = call_seconds([exact, model], typical)
            if not self._for_size and after >= before:
                why = f"the model as a whole was no faster: {duration(after)} against {duration(before)} in float"
                self._choice.to_float(dict.fromkeys(self._choice.schemes, why))
                agreement, after = judge(judge.wanted), before
            used = list(dict.fromkeys(kernel["backend"] for kernel in model.explain(typical).to_dict()["kernels"]))
        report = replace(
            self._report(),
            samples=self._calibration.count,
            set_aside=len(samples),
            budget=budget,
            score=agreement.score,
            float_score=judge.perfect,
            cosines=agreement.cosines,
            seconds_before=before,
            seconds_after=after,
            backends=used,
        )
        return self._result(report)

    def _drop_slower(self, exact: Model, model: Model, sample: dict[str, NDArray]) -> Model:
        self._progress(0.6, "timing each layer")
        schemes = self._choice.schemes
        before, after = site_seconds([exact, model], sample, self._sites)
        least = max(sum(before.values()), 1e-6) / 1000
        self._worth = {site: max(before.get(site, 0) - after.get(site, 0), least) for site in schemes}
        slower = {
            site: f"no faster as {scheme.name}: {duration(after[site])} against {duration(before[site])} in float"
            for site, scheme in schemes.items()
            if site in after and after[site] >= before[site] > 0
        }
        if not slower:
            return model
        # A float layer among integer ones has its neighbours store floats, which may cost more than it gains.
        fewer = self._compiled({site: x for site, x in schemes.items() if site not in slower})
        with_all, with_fewer = call_seconds([model, fewer], sample)
        if with_all < with_fewer and len(slower) < len(schemes):
            fewer.close()
            return model
        self._choice.to_float(slower)
        model.close()
        return fewer

    def _meet_budget(self, model: Model, judge: Judge, budget: float | None) -> tuple[Model, Agreement]:
        self._progress(0.7, "measuring the error")
        agreement, gains, aim = judge(self._outputs(model)), None, 0.95
        allowed = inf if budget is None else judge.perfect - budget
        while (shortfall := agreement.shortfalls.max()) > allowed and self._choice.schemes:
            model.close()
            gains = gains or self._gains(judge)
            # Errors only roughly add up, so a large excess goes in several steps, and each miss lowers the aim.
            shares = np.maximum(aim * allowed / np.maximum(agreement.shortfalls, 1e-300), 0.1)
            self._choice.reduce_error(gains, self._worth, shares)
            aim *= 0.9
            if not self._choice.schemes:
                raise InputError(
                    f"the budget of {budget:g} cannot be met with any layer quantised: the last try scored "
                    f"{agreement.score:.6g}, or {judge.perfect - shortfall:.6g} with a margin for chance; "
                    "lower the budget, or give more samples or a metric of your own"
                )
            self._progress(0.9, f"measuring the error with {len(self._choice.schemes)} layers quantised")
            agreement = judge(self._outputs(model := self._compiled()))
        return model, agreement

    def _gains(self, judge: Judge) -> dict[Site, NDArray]:
        """What each site alone costs each part of the outputs, for each unit of its scheme's error."""
        schemes = self._choice.schemes
        work = len(schemes) * sum(site.operations for site in self._sites)
        samples = self._calibration.set_aside[: max(1, _OPERATIONS_FOR_HARM // max(work, 1))]
        outer, inner = ({site: x for site, x in schemes.items() if site.is_inner == which} for which in (False, True))
        losses = {}
        with self._compile(Switched(self._source, self._sites, outer)) as model, model.context() as context:
            for number, site in enumerate(outer):
                self._progress(0.7 + 0.2 * number / len(outer), f"measuring the harm of {site.name}")
                context.reset({Switched.SWITCHES: np.arange(len(outer)) == number})
                losses[site] = judge.losses(map(context.run, samples))
        # No switch reaches into a loop or a branch, so each site there takes a model of its own, or shares one.
        for start in range(min(len(inner), _MOST_INNER_MODELS)):
            group = list(inner)[start::_MOST_INNER_MODELS]
            with self._compiled({site: inner[site] for site in group}) as model:
                losses |= dict.fromkeys(group, judge.losses(map(model.run, samples)) / len(group))
        table = np.array([losses[site] for site in schemes])
        if judge.has_metric:
            # A metric such as the top class seldom moves for one site, so the cosines break the ties.
            table = np.stack([table[:, :-1].max(axis=1), table[:, -1]], axis=1)
            table = (table / np.maximum(table.sum(axis=0), 1e-300) * [0.05, 1]).sum(axis=1, keepdims=True)
        return {site: (row + 1e-15) / x.error for (site, x), row in zip(schemes.items(), table, strict=True)}

    def _outputs(self, model: Model) -> Iterator[Outputs]:
        model.reset()
        return map(model.run, self._calibration.set_aside)

    def _result(self, report: QuantizationReport) -> QuantizedNetwork:
        for scheme in (schemes := self._choice.schemes).values():
            scheme.finish()
        network = QuantizedNetwork(self._source, self._sites, schemes)
        network.report = report
        self._progress(1, "done")
        return network

    def _compiled(self, schemes: Mapping[Site, Scheme] | None = None) -> Model:
        network = QuantizedNetwork(self._source, self._sites, self._choice.schemes if schemes is None else schemes)
        return self._models.enter_context(self._compile(network))

    def _report(self) -> QuantizationReport:
        schemes, reasons = self._choice.schemes, self._choice.reasons
        layers = [
            LayerReport(site.name, site.kind, schemes[site].name if site in schemes else FLOAT, reasons.get(site))
            for site in self._sites
        ]
        stored = {scheme.storage for scheme in schemes.values()}
        saved = sum(site.weights.type.nbytes for site in schemes) - sum(scheme.nbytes for scheme in stored)
        return QuantizationReport(layers, self._sites.weight_bytes, self._sites.weight_bytes - saved)


def _survey(observed: Observed) -> Calibration:
    """Without samples, the sites are found by tracing the network for sizes that it is likely to take."""
    if shapeless := [x.name for x in observed.inputs if x.shape is None and x.name not in observed.defaults]:
        raise InputError(f"input {shapeless[0]!r} has no shape; give samples, or shapes={{{shapeless[0]!r}: (1, 128)}}")
    programs_of(observed, {})
    return Calibration()
