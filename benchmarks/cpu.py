"""Time rabbet on the CPU against ONNX Runtime, OpenVINO and LiteRT."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import agreement, architectures, engines, harness, models
from benchmarks.harness import Result

_OURS = {"on": "rabbet", "off": "rabbet, unfused", "tuned": "rabbet, tuned"}
_RANDOM = "random/"
_SETS = {
    **models.SETS,
    "architectures": [_RANDOM + name for name in architectures.ARCHITECTURES],
    "quantized": [_RANDOM + name for name in architectures.QUANTIZED],
}
_PACKAGES = ["rabbet", "apache-tvm", "jax", "onnxruntime", "openvino", "ai-edge-litert"]


@dataclass(frozen=True)
class Row:
    model: str
    threads: int
    results: dict[str, Result]
    ratios: dict[str, float]
    """Each engine's time over the fastest peer's."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=list(models.SETS), help=f"models, or sets of them: {', '.join(_SETS)}")
    add("--threads", type=int, nargs="+", default=[1, 2], help="each engine gets this many threads and CPUs")
    add("--backends", nargs="+", default=["tvm-cpu", "xla", "reference"], help="rabbet's backends")
    add("--precision", choices=["float32", "bfloat16", "float16"], default="float32", help="for rabbet and OpenVINO")
    add("--without", nargs="+", choices=["ONNX Runtime", "OpenVINO"], default=[], help="a peer to leave out")
    add("--cache", type=Path, help="where rabbet keeps its kernels from run to run, instead of an empty folder")
    add("--fusion", nargs="+", choices=["on", "off"], default=["on"], help="give both to see what fusion buys")
    add("--tune", type=float, default=0, metavar="SECONDS", help="also time rabbet after tuning each model this long")
    add("--jobs", type=int, default=1, help="models that compile side by side; they are still timed alone")
    add("--rounds", type=int, default=10, help="turns for each engine")
    add("--seconds", type=float, default=0.2, help="the length of a turn")
    add("--published", type=Path, default=models.PUBLISHED, help="the folder of the small published models")
    add("--json", type=Path, help="a file to write every measurement to")
    return parser


def _load(name: str, options: argparse.Namespace) -> models.Model:
    if (architecture := name.removeprefix(_RANDOM)) == name:
        return models.load(name, options.published)
    if architecture not in architectures.NAMES:
        raise ValueError(f"{architecture} is not one of {', '.join(architectures.NAMES)}")
    check = agreement.aligned if architecture in architectures.QUANTIZED else agreement.close
    return models.Model(architectures.onnx_file(architecture), architectures.inputs(architecture, 1), check)


def _measure(name: str, loaded: Future[models.Model], options: argparse.Namespace) -> Iterator[Row]:
    model = loaded.result()
    right = harness.outputs_of(engines.judge(model))
    check = model.check if options.precision == "float32" else agreement.aligned
    for threads in options.threads:
        with TemporaryDirectory() as empty:
            ours = {}
            for kind in (*options.fusion, *["tuned"] * bool(options.tune)):
                cache, budget = (options.cache or Path(empty)) / kind, options.tune * (kind == "tuned")
                ours[_OURS[kind]] = engines.rabbet(
                    model, threads, options.backends, kind != "off", cache, budget, precision=options.precision
                )
            peers = engines.peers(model, threads, options.precision)
            peers = {peer: engine for peer, engine in peers.items() if peer not in options.without}
            results = harness.compare(
                ours | peers,
                lambda engine, outputs: check(outputs, right) if engine in _OURS.values() else None,
                rounds=options.rounds,
                seconds=options.seconds,
                cores=threads,
            )
        fastest = min(results[peer].median for peer in peers)
        medians = ", ".join(f"{engine} {result.median * 1e3:.3f} ms" for engine, result in results.items())
        print(f"{name} on {threads} threads: {medians}", file=sys.stderr, flush=True)
        yield Row(name, threads, results, {engine: result.median / fastest for engine, result in results.items()})


def _table(rows: Sequence[Row]) -> Table:
    table = Table("model", "threads", "engine", box=box.SIMPLE_HEAD)
    for heading in ("median ms", "spread", "ratio", "compile s", "peak MB", "kernels"):
        table.add_column(heading, justify="right")
    for row in rows:
        for engine, result in row.results.items():
            kernels = ", ".join(f"{count} {name}" for name, count in result.details.get("kernels", {}).items())
            times = f"{result.median * 1e3:.3f}", f"{result.spread:.0%}", f"{row.ratios[engine]:.2f}"
            costs = f"{result.compile_time:.2f}", f"{result.peak_bytes / 1e6:.0f}"
            table.add_row(row.model, str(row.threads), engine, *times, *costs, kernels)
        table.add_section()
    return table


def _summaries(rows: Sequence[Row]) -> Iterator[dict[str, object]]:
    """The geometric mean and the worst of our ratios, for each set and number of threads."""
    groups: dict[tuple[str, int, str], list[float]] = {}
    for row in rows:
        group = next((name for name, members in _SETS.items() if row.model in members), "other")
        for engine in filter(row.ratios.__contains__, _OURS.values()):
            groups.setdefault((group, row.threads, engine), []).append(row.ratios[engine])
    for (group, threads, engine), ratios in groups.items():
        figures = {"models": len(ratios), "geometric_mean": geometric_mean(ratios), "worst": max(ratios)}
        yield {"set": group, "threads": threads, "engine": engine, **figures}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < min(options.threads) <= max(options.threads) <= (cpus := len(os.sched_getaffinity(0))):
        parser.error(f"--threads must lie between 1 and the {cpus} CPUs that this process may use")
    console, rows, failures = Console(width=130, markup=False, highlight=False), [], {}
    names = dict.fromkeys(name for chosen in options.models for name in _SETS.get(chosen, [chosen]))
    # PyTorch exports one model at a time, and must have ended before any is timed.
    with ThreadPoolExecutor(1) as pool:
        loaded = {name: pool.submit(_load, name, options) for name in names}
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = {name: pool.submit(list[Row], _measure(name, loaded[name], options)) for name in names}
    for name, future in futures.items():
        try:
            rows += future.result()
        except Exception as error:  # One model's failure is reported at the end, and does not cost the others' results.
            failures[name] = f"{type(error).__name__}: {error}"
    console.print(_table(rows))
    line = "{set}, {threads} threads, {engine}: geometric mean {geometric_mean:.2f} of {models}, worst {worst:.2f}"
    for summary in (summaries := list(_summaries(rows))):
        console.print(line.format(**summary))
    for name, problem in failures.items():
        console.print(f"{name} FAILED: {problem}")
    if options.json:
        settings = {"backends": options.backends, "precision": options.precision, "tuning_seconds": options.tune}
        harness.save(options.json, rows, _PACKAGES, **settings, summaries=summaries, failures=failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
