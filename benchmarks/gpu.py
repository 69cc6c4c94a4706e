"""Time rabbet against torch.compile on a CUDA device, over the list of architectures."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import agreement, architectures, gpu_engines, harness
from benchmarks.harness import Engine, Result

_OURS, _TUNED, _PEER = "rabbet", "rabbet, tuned", "torch.compile"
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 1e-1}
_RESTART = "from benchmarks.gpu_engines import _rabbet; import os; _rabbet(*{!r}).run(); os._exit(0)"


@dataclass(frozen=True)
class Row:
    model: str
    precision: str
    batch: int
    results: dict[str, Result]
    errors: dict[str, float]
    """Relative to PyTorch in float32."""
    operations: int
    restart: float | None
    """Seconds from the start of a new process to rabbet's first result, with the cache that this run filled."""

    def ratio(self, engine: str) -> float:
        return self.results[engine].median / self.results.get(_PEER, self.results[_OURS]).median


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, floats = parser.add_argument, list(architectures.ARCHITECTURES)
    add("--models", nargs="+", choices=architectures.NAMES, default=floats, help="the quantised ones have no peer")
    add("--batches", type=int, nargs="+", default=[1, 64], help="batch sizes")
    add("--precision", nargs="+", choices=_TOLERANCES, default=["float16", "float32"], help="for every engine")
    add("--no-peer", action="store_true", help="leave out torch.compile, which takes most of the time")
    add("--tune", type=float, default=0, metavar="SECONDS", help="also time rabbet after tuning for so long")
    add("--restart", action="store_true", help="also time a new process that finds the cache filled")
    add("--jobs", type=int, default=1, help="cases that compile side by side; they are still timed alone")
    add("--rounds", type=int, default=5, help="turns for each engine")
    add("--seconds", type=float, default=0.03, help="the length of a turn")
    add("--json", type=Path, help="a file to write every measurement to, as it is made")
    return parser


def _measure(name: str, precision: str, batch: int, judged: gpu_engines.Judged, options: argparse.Namespace) -> Row:
    (right, operations), case, errors = judged.answers[batch], (judged.path, name, batch, precision), {}
    is_float = name in architectures.ARCHITECTURES
    agrees = partial(agreement.close, tolerance=_TOLERANCES[precision]) if is_float else agreement.aligned

    def check(engine: str, outputs: Sequence[np.ndarray]) -> str | None:
        errors[engine] = agreement.relative_error(outputs[0], right)
        return None if engine == _PEER else agrees(outputs, [right])

    with TemporaryDirectory() as empty:
        engines = {_OURS: gpu_engines.ours(*case, Path(empty))}
        if options.tune:
            engines[_TUNED] = gpu_engines.ours(*case, Path(empty, "tuned"), options.tune)
        if is_float and not options.no_peer:
            engines[_PEER] = gpu_engines.peer(name, batch, precision, Path(empty))
        results = harness.compare(engines, check, rounds=options.rounds, seconds=options.seconds)
        restart = _restart(engines[_OURS], (str(judged.path), *case[1:])) if options.restart else None
    return Row(name, precision, batch, results, errors, operations, restart)


def _restart(engine: Engine, case: tuple[object, ...]) -> float:
    with harness.alone():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", _RESTART.format(case)], env=os.environ | engine.environment, check=True)
        return time.perf_counter() - start


def _table(rows: Sequence[Row], limits: gpu_engines.Limits) -> Table:
    table = Table("model", "precision", "batch", "engine", box=box.SIMPLE_HEAD)
    headings = "median ms", "spread", "ratio", "error", "compile s", "peak MB", "arithmetic", "memory", "restart s"
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        for engine, result in row.results.items():
            cells = [f"{result.median * 1e3:.3f}", f"{result.spread:.0%}", f"{row.ratio(engine):.2f}"]
            cells += [f"{row.errors[engine]:.0e}", f"{result.compile_time:.1f}", f"{result.peak_bytes / 1e6:.0f}"]
            if engine == _OURS:
                floors = row.operations / limits.operations[row.precision], result.details["bytes"] / limits.bytes
                cells += [f"{floor / result.median:.0%}" for floor in floors]
                cells += [f"{row.restart:.1f}"] if row.restart else []
            table.add_row(row.model, row.precision, str(row.batch), engine, *cells)
        table.add_section()
    return table


def _summaries(rows: Sequence[Row]) -> Iterator[str]:
    for precision, engine in product(_TOLERANCES, (_OURS, _TUNED)):
        if ratios := [x.ratio(engine) for x in rows if x.precision == precision and {engine, _PEER} <= {*x.results}]:
            figures = f"geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
            yield f"{precision}, {engine} over {_PEER} in {len(ratios)} cases: {figures}"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    cases = list(product(options.models, options.precision, options.batches))
    # PyTorch builds each model on the CPU, with threads that spin. Each job gets its share of the cores.
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(
        max(len(os.sched_getaffinity(0)) // options.jobs, 1)
    )
    rows, failures = list[Row](), dict[str, str]()
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawning) as judges, ThreadPoolExecutor(options.jobs) as pool:
        limits = judges.submit(gpu_engines.limits, options.precision)
        judged = {name: judges.submit(gpu_engines.judge, name, options.batches) for name in options.models}

        def measure(name: str, precision: str, batch: int) -> Row:
            return _measure(name, precision, batch, judged[name].result(), options)

        futures = {pool.submit(measure, *case): "{} in {} at batch {}".format(*case) for case in cases}
        for future in as_completed(futures):
            if error := future.exception():
                failures[futures[future]] = outcome = f"{type(error).__name__}: {error}"
            else:
                rows.append(future.result())
                outcome = ", ".join(f"{engine} {x.median * 1e3:.3f} ms" for engine, x in rows[-1].results.items())
            print(f"{futures[future]}: {outcome}", file=sys.stderr, flush=True)
            if options.json:
                packages = ["apache-tvm", "torch"]
                harness.save(options.json, rows, packages, limits=limits.result(), jobs=options.jobs, failures=failures)
    rows.sort(key=lambda row: cases.index((row.model, row.precision, row.batch)))
    console = Console(width=150, markup=False, highlight=False)
    console.print(_table(rows, limits.result()), str(limits.result()), *_summaries(rows), sep="\n")
    for case, problem in failures.items():
        console.print(f"{case} FAILED: {problem}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
