"""Where a call's time goes. A profile takes a plan's steps itself, so ordinary calls carry no probes."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from rabbet.backends.space import Stream
from rabbet.graph import InputError, Kind, dims
from rabbet.graph.ir import Sizes
from rabbet.lowering.cost import operations
from rabbet.lowering.plan import HOST, Launch, Port
from rabbet.runtime.inspecting.report import Report
from rabbet.runtime.inspecting.report.flow import Flow, Station
from rabbet.runtime.inspecting.report.page import Measurement, to_html
from rabbet.runtime.inspecting.report.text import counted, duration, listing, rate, table
from rabbet.runtime.inspecting.stepper import Stepper, Stop
from rabbet.runtime.memory.arrays import type_of
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import Launcher
from rabbet.runtime.running.io_policy import policies

_MOST_ROWS = 15
_WARM_UP_RUNS = 2
_WHOLE = "compiled whole, so its time cannot be split by layer"


@dataclass(frozen=True)
class Timing:
    """A kernel, or a copy: inside the plan, or of an input or an output."""

    step: Station
    seconds: float
    """The median over the runs. In a loop, this and what follows are totals over the passes."""
    count: int
    """How often it ran in a call."""
    operations: int
    bytes: int
    """Of the tensors and weights that it reads and writes, each once."""
    whole: bool
    """Whether it is a region that its backend compiled as one."""

    @property
    def name(self) -> str:
        return f"copy {self.step.name}" if isinstance(self.step, Port) else self.step.name

    @property
    def backend(self) -> str:
        return self.step.backend if isinstance(self.step, Launch) else "copy"

    @property
    def layers(self) -> list[str]:
        return [layer.name for layer in self.step.layers] if isinstance(self.step, Launch) else []

    @property
    def flops(self) -> float:
        return self.operations / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0

    def to_dict(self) -> dict[str, Any]:
        fields = (
            "name",
            "backend",
            "layers",
            "seconds",
            "count",
            "operations",
            "bytes",
            "flops",
            "bytes_per_second",
            "whole",
        )
        return {field: getattr(self, field) for field in fields}


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table of the slowest steps."""

    report: Report
    timings: Sequence[Timing]
    """In running order."""
    call_seconds: float
    """The median of ordinary calls, made between the profiled ones."""
    runs: int

    @property
    def seconds(self) -> float:
        """The sum over the steps."""
        return sum(timing.seconds for timing in self.timings)

    def to_dict(self) -> dict[str, Any]:
        steps = [timing.to_dict() for timing in self.timings]
        return {"runs": self.runs, "seconds": self.seconds, "call_seconds": self.call_seconds, "steps": steps}

    def to_chrome_trace(self) -> str:
        """JSON for Perfetto: the steps' median times end to end, with a track for each backend."""
        tracks = {name: number for number, name in enumerate(dict.fromkeys(x.backend for x in self.timings), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        # Whole nanoseconds, lest rounding make neighbours overlap.
        lengths = [round(x.seconds * 1e9) for x in self.timings]
        for timing, start, length in zip(self.timings, accumulate(lengths, initial=0), lengths, strict=False):
            name = listing(timing.layers) or timing.name
            place = {"pid": 1, "tid": tracks[timing.backend], "ts": start / 1000, "dur": length / 1000}
            events.append({"ph": "X", "name": name, "cat": timing.backend, **place, "args": timing.to_dict()})
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

    def to_html(self, title: str = "Model") -> str:
        """The page that `explain` gives, with times."""

        def measurement(x: Timing) -> Measurement:
            facts = {"Arithmetic": rate(x.flops, "FLOP"), "Traffic": rate(x.bytes_per_second, "B")}
            return Measurement(x.seconds, facts | ({"Note": _WHOLE} if x.whole else {}))

        return to_html(
            Flow(self.report.plan, self.report.sizes),
            self.report.edges,
            title,
            {x.step: measurement(x) for x in self.timings},
        )

    def details(self) -> str:
        """Every step, in running order."""
        return self._text(self.timings)

    def __str__(self) -> str:
        return self._text(sorted(self.timings, key=lambda timing: -timing.seconds)[:_MOST_ROWS])

    __repr__ = __str__

    def _text(self, shown: Sequence[Timing]) -> str:
        total = self.seconds
        rows = [
            (
                duration(x.seconds),
                f"{x.seconds / (total or 1):.1%}",
                rate(x.flops, "FLOP"),
                rate(x.bytes_per_second, "B"),
                x.backend,
                x.name if x.count == 1 else f"{x.name} ({x.count:,} times)",
                listing(x.layers),
            )
            for x in shown
        ]
        lines = [table(["time", "share", "arithmetic", "traffic", "backend", "kernel", "layers"], rows)]
        if rest := len(self.timings) - len(shown):
            lines.append(f"and {counted(rest, 'quicker step')}: {duration(total - sum(x.seconds for x in shown))}")
        wholes = dict.fromkeys(x.backend for x in self.timings if x.whole)
        lines += ["", *(f"A region on {name} is {_WHOLE}." for name in wholes)]
        lines.append(
            f"The steps add up to {duration(total)}, which is {total / self.call_seconds:.0%} of an unprofiled call's "
            f"{duration(self.call_seconds)} (medians of {counted(self.runs, 'run')})."
        )
        return "\n".join(lines)


def profile(context: Context, inputs: Arrays, report: Report, runs: int, out: Arrays | None = None) -> Profile:
    """Time each step in its turn, so that it finds the caches as it does in a call. The context's state moves on."""
    if not isinstance(runs, int) or runs < 1:
        raise InputError(f"runs must be a whole number above 0, not {runs!r}")
    stepper = Stepper(context, inputs, out)
    call = context.bind(inputs, out).run if out else partial(context.run, inputs)
    copies = list(_copies(context, stepper))
    timings: dict[Station, Timing] = {
        x.port: Timing(x.port, 0, 1, 0, 2 * x.nbytes, False) for x in copies if x.is_input
    }
    for stop in stepper.stops(keep_inputs=False):
        timings[stop.step] = _counted(timings.get(stop.step), stop, stepper.sizes)
    timings |= {x.port: Timing(x.port, 0, 1, 0, 2 * x.nbytes, False) for x in copies if not x.is_input}
    samples, calls = list[Counter[Station]](), list[float]()
    for _ in range(_WARM_UP_RUNS + runs):
        samples.append(seconds := Counter[Station]())
        seconds.update(dict(copy.time() for copy in copies if copy.is_input))
        for stop in stepper.stops(keep_inputs=False):
            seconds[stop.step] += stop.seconds  # type: ignore[assignment]
        seconds.update(dict(copy.time() for copy in copies if not copy.is_input))
        calls.append(_time_call(context, call, stepper))
    medians = [replace(x, seconds=median(run[x.step] for run in samples[_WARM_UP_RUNS:])) for x in timings.values()]
    report = Report(stepper.compiled.plan, report.edges, stepper.sizes)
    return Profile(report, medians, median(calls[_WARM_UP_RUNS:]), runs)


class _PortCopy(NamedTuple):
    """A copy like the one that a call makes of an input or an output."""

    port: Port
    is_input: bool
    nbytes: int
    stream: Stream
    launch: Launcher

    def time(self) -> tuple[Station, float]:
        with self.stream:
            return self.port, self.stream.time(self.launch)


def _copies(context: Context, stepper: Stepper) -> Iterator[_PortCopy]:
    workspace = context.workspace
    for x in policies(stepper.compiled.plan, workspace.spaces, stepper.operands, stepper.mode):
        type, array = x.port.tensor.type.with_sizes(stepper.sizes), stepper.operands.of(x)
        if type.size and x.copy_reason(array, stepper.operands.inputs) is not None:
            target, source = (x.home, x.space) if x.is_input else (x.space, x.home)
            with (stream := workspace.stream(source if target.name == HOST else target)):
                handles = target.empty(type), array if x.is_input else source.empty(type)
            yield _PortCopy(
                x.port, x.is_input, type.nbytes, stream, partial(workspace.copier(target, source), *handles)
            )


def _time_call(context: Context, call: Launcher, stepper: Stepper) -> float:
    workspace = context.workspace
    streams = [workspace.stream(workspace.spaces[name]) for name in stepper.compiled.plan.arenas if name != HOST]
    start = perf_counter()
    call()
    for stream in streams:
        with stream:
            stream.synchronize()
    return perf_counter() - start


def _counted(before: Timing | None, stop: Stop, sizes: Sizes) -> Timing:
    """A step's work so far, with that of one more run of it."""
    moved, work, whole = sum(type_of(x).nbytes for x in (*stop.inputs, *stop.outputs)), 0, False
    if (kernel := stop.kernel) is not None:
        nodes = kernel.graph.nodes
        moved += sum(x.type.nbytes for x in kernel.graph.constants)
        work = dims.substitute(sum(map(operations, nodes)), sizes)
        whole = kernel.code.allocates and sum(node.op.kind is Kind.ANCHOR for node in nodes) > 1
    before = before or Timing(stop.step, 0, 0, 0, 0, whole)
    return replace(before, count=before.count + 1, operations=before.operations + work, bytes=before.bytes + moved)
