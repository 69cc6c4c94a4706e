"""Time a model's calls: latency percentiles and throughput, on one choice of backends or several.

rabbet bench model.onnx --seconds 10
rabbet bench model.onnx --dim batch=1..8 --dim length=4..256
rabbet bench model.onnx --callers 4 --threads 1
rabbet bench model.onnx --compare tvm-cpu,xla --compare xla
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from threading import Event
from time import perf_counter

import numpy as np

import rabbet as rb
from rabbet.cli import inputs, job
from rabbet.cli.terminal import Result, note
from rabbet.runtime.inspecting.report.text import counted, duration, table

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_MOST_CALLERS = 256


@dataclass(frozen=True)
class Timing:
    """Times are in seconds."""

    backends: list[str]
    """Those that ran kernels."""
    compile: float
    calls: int
    latency: dict[str, float]
    calls_per_second: float


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("timing").add_argument
    add("--seconds", type=job.seconds, default=3.0, help="how long to go on calling; default: 3")
    add("--runs", type=job.count, metavar="N", help="make this many calls for each caller instead")
    add("--warmup", type=job.count, default=3, metavar="N", help="calls that are not timed; default: 3")
    add("--fresh", action="store_true", help="make new inputs for each call, as a --dim with a range does")
    add("--callers", type=job.count, default=1, metavar="N", help="threads that call at once; default: 1")
    add("--compare", type=job.names, action="append", metavar="A,B", help="a choice of backends to time; repeatable")


def execute(args: Namespace) -> Result:
    if args.callers > _MOST_CALLERS:
        raise rb.InputError(f"--callers can be at most {_MOST_CALLERS}, not {args.callers}")
    task = job.Job.load(args)
    choices = [*([args.backends] if args.backends or not args.compare else []), *(args.compare or [])]
    timings = [_measure(task, backends) for backends in choices]
    fastest = min(timing.latency["p50"] for timing in timings)
    header = ["backends", "compile", "calls", *_PERCENTILES, "calls/s", "p50/best"]
    rows = [
        (
            ",".join(x.backends),
            duration(x.compile),
            x.calls,
            *map(duration, x.latency.values()),
            f"{x.calls_per_second:,.1f}",
            f"{x.latency['p50'] / fastest:.2f}x",
        )
        for x in timings
    ]
    fresh = ", new in each call" if _is_fresh(args) else ""
    method = f"model.run on host arrays{fresh}, from {counted(args.callers, 'caller')}, at {args.precision}."
    return Result(
        f"{table(header, rows)}\n\n{method}", {"callers": args.callers, "results": list(map(asdict, timings))}
    )


def _is_fresh(args: Namespace) -> bool:
    return bool(args.fresh) or any(len(allowed) > 1 for _, allowed in args.dim)


def _measure(task: job.Job, backends: Sequence[str] | None) -> Timing:
    args, stop = task.args, Event()

    def call(caller: int, context: rb.Context) -> list[float]:
        latencies: list[float] = []
        drawing, is_fresh = np.random.default_rng([args.seed or 0, caller]), _is_fresh(args)
        while not stop.is_set():
            arrays = inputs.gather(task.network, args, drawing)[0] if is_fresh else task.inputs
            before = perf_counter()
            context.run(arrays)
            latencies.append((after := perf_counter()) - before)
            if len(latencies) == args.runs or (args.runs is None and after - start >= args.seconds):
                break
        return latencies

    with ExitStack() as stack:
        start = perf_counter()
        model = stack.enter_context(task.compile(backends))
        compiling = perf_counter() - start
        used = list(dict.fromkeys(region.backend for region in model.explain(task.inputs).regions))
        # An animation would take time from the calls.
        note(f"timing {','.join(used)}")
        contexts = [model.context() for _ in range(args.callers)]
        for context in contexts * args.warmup:
            context.run(task.inputs)
        pool = stack.enter_context(ThreadPoolExecutor(args.callers))
        stack.callback(stop.set)
        start = perf_counter()
        each = list(pool.map(call, range(args.callers), contexts))
        # Making inputs takes time too, which is not the model's.
        latencies, elapsed = np.concatenate(each), max(map(sum, each)) if _is_fresh(args) else perf_counter() - start
    percentiles = {name: float(np.percentile(latencies, share)) for name, share in _PERCENTILES.items()}
    return Timing(used, compiling, len(latencies), percentiles, len(latencies) / elapsed)
