"""Published packages on their own engine and, unmodified, on rabbet: the same results, and the time of each."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import harness
from benchmarks.clients import CLIENTS
from benchmarks.harness import Disagreement, Engine, Ready

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_OURS, _THEIRS = "rabbet", "own engine"
_ROUNDS = 5
_LITERT_CLIENTS = ("birdnetlib", "basic-pitch")


@dataclass(frozen=True)
class Row:
    """Times are in seconds, by engine."""

    package: str
    requests: int
    total: dict[str, float]
    in_engine: dict[str, float]
    start: dict[str, float]
    """From the first import to the first result."""
    cold_start: float
    """The same for rabbet on an empty cache."""


def _ratio(times: dict[str, float]) -> float:
    return times[_OURS] / times[_THEIRS]


def _clock(owner: type, names: Sequence[str], spent: list[float]) -> None:
    """Have some methods add their time to the last of `spent`, unless another of them is the caller."""
    depth = [0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            depth[0], start = depth[0] + 1, time.perf_counter()
            try:
                return method(*arguments, **keywords)
            finally:
                depth[0] -= 1
                spent[-1] += 0 if depth[0] else time.perf_counter() - start

        return call

    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))


def _prepare(name: str, engine: str, files: Sequence[Path], first: Any) -> Ready:
    if engine == _OURS:
        import_module("rabbet.compat").install()
    spent = [0.0]
    if name in _LITERT_CLIENTS:
        # The last tflite_runtime is for NumPy 1, so its successor runs under its name.
        if engine == _THEIRS:
            sys.modules["tflite_runtime"] = package = ModuleType("tflite_runtime")
            vars(package)["interpreter"] = import_module("ai_edge_litert.interpreter")
            sys.modules["tflite_runtime.interpreter"] = package.interpreter
        lite = import_module("tflite_runtime.interpreter")
        calls = ["resize_tensor_input", "allocate_tensors", "set_tensor", "invoke", "get_tensor"]
        _clock(lite.Interpreter, calls, spent)
        _clock(lite.SignatureRunner, ["__call__"], spent)
    else:
        _clock(import_module("onnxruntime").InferenceSession, ["run", "run_with_iobinding"], spent)
    chatter = open(os.devnull, "w")  # noqa: SIM115
    with redirect_stdout(chatter):
        use = CLIENTS[name].start(*files)

    def run(request: Any = first) -> Any:
        spent.append(0.0)
        with redirect_stdout(chatter):
            return use(request)

    return Ready(run, list, lambda: {"spent": spent[2:]})


def measure(name: str, count: int, seed: int = 0, cores: int | None = None) -> Row:
    """One process fills an empty cache, and its results are checked. Another then takes turns with the own engine."""
    client, generator = CLIENTS[name], np.random.default_rng(seed)
    files, (first, *requests) = client.files(), [client.request(generator) for _ in range(1 + count)]
    with ExitStack() as stack:
        environment = {"RABBET_CACHE_DIR": stack.enter_context(TemporaryDirectory())}
        engines = {x: Engine(partial(_prepare, name, x, files, first), (), environment) for x in (_OURS, _THEIRS)}
        with harness.process(engines[_OURS], cores) as cold:
            cold("start")
            answers = [cold("answer", client.without_noise(request)) for request in requests]
            cold_start = cold("finish", [1]).compile_time
        calls = {engine: stack.enter_context(harness.process(x, cores)) for engine, x in engines.items()}
        times: dict[str, list[float]] = {engine: [] for engine in calls}
        for call in calls.values():
            call("start")
        for part in np.array_split(np.arange(count), _ROUNDS):
            for engine, call in calls.items():
                times[engine] += call("serve", [requests[number] for number in part])
        results = {engine: call("finish", times[engine]) for engine, call in calls.items()}
        for request, answer in zip(requests, answers, strict=True):
            if problem := client.check(answer, calls[_THEIRS]("answer", client.without_noise(request))):
                raise Disagreement(problem)
    in_engine = {engine: sum(result.details["spent"]) for engine, result in results.items()}
    starts = {engine: result.compile_time for engine, result in results.items()}
    return Row(name, count, {engine: sum(x) for engine, x in times.items()}, in_engine, starts, cold_start)


def _table(rows: Sequence[Row]) -> Table:
    table = Table("Package", box=box.MARKDOWN)
    headings = (
        "Requests",
        "Own, ms",
        "rabbet, ms",
        "Ratio",
        "In the engine",
        "Own start, s",
        "Start, s",
        "Empty cache, s",
    )
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        means = (f"{row.total[engine] / row.requests * 1e3:.4g}" for engine in (_THEIRS, _OURS))
        starts = (f"{x:.1f}" for x in (row.start[_THEIRS], row.start[_OURS], row.cold_start))
        ratios = (f"{_ratio(x):.2f}" for x in (row.total, row.in_engine))
        table.add_row(row.package, str(row.requests), *means, *ratios, *starts)
    if rows:
        means = (
            f"{geometric_mean(map(_ratio, x)):.2f}" for x in zip(*((x.total, x.in_engine) for x in rows), strict=True)
        )
        table.add_row("Geometric mean", "", "", "", *means)
    return table


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.packages", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("packages", nargs="*", default=list(CLIENTS), help=f"some of {', '.join(CLIENTS)}")
    add("--scale", type=float, default=1.0, help="times each package's usual number of requests")
    add("--cores", type=int, help="how many CPUs each engine gets; by default, all")
    add("--seed", type=int, default=0, help="of the requests")
    add("--json", type=Path, help="a file to write every measurement to")
    options = parser.parse_args(arguments)
    console, rows, failures = Console(width=130, markup=False, highlight=False), [], {}
    for name in options.packages:
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            rows.append(measure(name, max(1, round(CLIENTS[name].count * options.scale)), options.seed, options.cores))
        except Exception as error:  # One package's failure does not cost the others' results.
            failures[name] = f"{type(error).__name__}: {error}"
        print(failures.get(name) or f"the same results, in {_ratio(rows[-1].total):.2f}x the time", file=sys.stderr)
    console.print(_table(rows))
    for name, problem in failures.items():
        console.print(f"{name} FAILED: {problem}")
    if options.json:
        versions = ["rabbet", "onnxruntime", "ai-edge-litert", "optimum-onnx", *CLIENTS]
        harness.save(options.json, rows, versions, failures=failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
