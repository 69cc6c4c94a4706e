"""Time rabbet against ONNX Runtime and OpenVINO on traffic: after one untimed call, every request is new."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import engines, harness
from benchmarks.harness import Disagreement, Engine, Ready
from benchmarks.workloads import WORKLOADS, Request

_OURS, _JUDGE = "rabbet", "ONNX Runtime"
_ROUNDS = 5


@dataclass(frozen=True)
class Row:
    """Times are in seconds."""

    workload: str
    threads: int
    first: dict[str, float]
    """From the model's file to the end of the untimed call."""
    times: dict[str, list[float]]
    plans: int
    """That rabbet has at the end."""

    @property
    def peer(self) -> str:
        return min((name for name in self.times if name != _OURS), key=lambda name: sum(self.times[name]))

    @property
    def ratio(self) -> float:
        return sum(self.times[_OURS]) / sum(self.times[self.peer])

    @property
    def tail(self) -> float:
        """The ratio that 99 requests in 100 stay under."""
        return float(np.percentile(np.divide(self.times[_OURS], self.times[self.peer]), 99))


def _rabbet(path: Path, threads: int, first: Request) -> Ready:
    import rabbet as rb

    model = rb.compile(rb.load(path), ["tvm-cpu", "xla", "reference"], threads=threads)
    return _ready(model.run, first, lambda outputs: list(outputs.values()), lambda: {"plans": len(list(model.plans))})


def _onnxruntime(path: Path, threads: int, first: Request) -> Ready:
    return _ready(partial(engines.onnxruntime_session(path, threads).run, None), first, list)


def _openvino(path: Path, threads: int, first: Request) -> Ready:
    request = engines.openvino_request(path, threads)
    return _ready(partial(request.infer, share_inputs=True), first, lambda outputs: outputs.to_tuple())


def _ready(run: Callable[[Request], Any], first: Request, *rest: Any) -> Ready:
    return Ready(lambda request=first: run(request), *rest)


def _measure(name: str, options: argparse.Namespace) -> Iterator[Row]:
    workload = WORKLOADS[name]
    path, count = workload.path(), max(1, round(workload.count * options.scale))
    first, *requests = islice(workload.requests(np.random.default_rng(options.seed)), 1 + count)
    for threads in options.threads:
        with ExitStack() as stack:
            environment = {"PJRT_NPROC": str(threads), "RABBET_CACHE_DIR": stack.enter_context(TemporaryDirectory())}
            entrants = {
                _OURS: Engine(partial(_rabbet, path, threads, first), ["rabbet", "onnx", "tvm"], environment),
                _JUDGE: Engine(partial(_onnxruntime, path, threads, first), ["onnxruntime"]),
                "OpenVINO": Engine(partial(_openvino, path, threads, first), ["openvino"]),
            }
            if options.no_openvino:
                del entrants["OpenVINO"]
            calls = {engine: stack.enter_context(harness.process(x, threads)) for engine, x in entrants.items()}
            for engine in entrants:
                try:
                    calls[engine]("start")
                except RuntimeError as error:
                    if engine in (_OURS, _JUDGE):
                        raise
                    print(f"{engine} cannot run {name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
                    del calls[engine]
            times: dict[str, list[float]] = {engine: [] for engine in calls}
            for part in np.array_split(np.arange(len(requests)), _ROUNDS):
                for engine, call in calls.items():
                    times[engine] += call("serve", [requests[number] for number in part])
            results = {engine: call("finish", times[engine]) for engine, call in calls.items()}
            for request in map(workload.without_noise, requests[:2]):
                if problem := workload.check(calls[_OURS]("answer", request), calls[_JUDGE]("answer", request)):
                    raise Disagreement(problem)
        firsts = {engine: result.compile_time for engine, result in results.items()}
        yield Row(name, threads, firsts, times, results[_OURS].details["plans"])


def _table(rows: Sequence[Row]) -> Table:
    table = Table("workload", "threads", "requests", "faster peer", box=box.SIMPLE_HEAD)
    for heading in ("its ms", "our ms", "ratio", "p99 ratio", "plans", "first call s"):
        table.add_column(heading, justify="right")
    for row in rows:
        means = (f"{np.mean(row.times[engine]) * 1e3:.3f}" for engine in (row.peer, _OURS))
        figures = f"{row.ratio:.2f}", f"{row.tail:.2f}", str(row.plans), f"{row.first[_OURS]:.1f}"
        table.add_row(row.workload, str(row.threads), str(len(row.times[_OURS])), row.peer, *means, *figures)
    return table


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.traffic", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=list(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    add("--threads", type=int, nargs="+", default=[1, 2], help="each engine gets this many threads and CPUs")
    add("--scale", type=float, default=1.0, help="times each workload's usual number of requests")
    add("--no-openvino", action="store_true", help="compare with ONNX Runtime alone")
    add("--seed", type=int, default=0, help="of the requests")
    add("--json", type=Path, help="a file to write every measurement to")
    options = parser.parse_args(arguments)
    console, rows, failures = Console(width=130, markup=False, highlight=False), [], {}
    for name in options.workloads:
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            rows += _measure(name, options)
        except Exception as error:  # One model's failure is reported at the end, and does not cost the others' results.
            failures[name] = f"{type(error).__name__}: {error}"
    console.print(_table(rows))
    for name, problem in failures.items():
        console.print(f"{name} FAILED: {problem}")
    if options.json:
        harness.save(options.json, rows, ["rabbet", "apache-tvm", "onnxruntime", "openvino"], failures=failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
