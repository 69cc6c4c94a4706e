"""Time rabbet on a CUDA device against torch.compile and JAX."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from threading import Barrier, Lock

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import agreement, gpu_engines, gpu_models, harness
from benchmarks.harness import Engine, Result

_PEERS = ("torch.compile", "JAX")
_MODELS = [*gpu_models.MODULES, f"resnet50{gpu_models.QDQ}"]
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 1e-1}
_PACKAGES = ["apache-tvm", "torch", "jax"]
_RESTART = "from benchmarks.gpu_engines import _rabbet; import os; _rabbet(*{!r}).run(); os._exit(0)"


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    results: dict[str, Result]
    errors: dict[str, float]
    """Relative to PyTorch in float32."""
    operations: int
    restart: float
    """Seconds from the start of a new process to rabbet's first result, with the cache that this run filled."""

    def ratio(self, engine: str) -> float:
        return self.results[engine].median / self.results.get(_PEERS[0], self.results["rabbet"]).median


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=_MODELS, default=list(gpu_models.MODULES), help="the int8 one has no peers")
    add("--batches", type=int, nargs="+", default=[1, 64], help="batch sizes")
    add("--precision", choices=_TOLERANCES, default="float16", help="for every engine")
    add("--peers", nargs="*", choices=_PEERS, default=list(_PEERS), help="whom to time beside rabbet")
    add("--tuned", action="store_true", help="use your cache, with its tuning records, instead of an empty one")
    add("--jobs", type=int, default=1, help="cases that compile side by side; they are still timed alone")
    add("--rounds", type=int, default=10, help="turns for each engine")
    add("--seconds", type=float, default=0.1, help="the length of a turn")
    add("--json", type=Path, help="a file to write every measurement to")
    return parser


class _Turns:
    """Lets cases compile side by side, and then take the device one at a time."""

    def __init__(self, cases: int) -> None:
        self._compiled, self._device = Barrier(cases), Lock()

    @contextmanager
    def case(self) -> Iterator[Callable[[], None]]:
        """Gives a function that waits for the case's turn, which lasts until the block ends."""
        waited = False

        def wait() -> None:
            nonlocal waited
            waited = True
            self._compiled.wait()
            stack.enter_context(self._device)

        with ExitStack() as stack:
            try:
                yield wait
            finally:
                if not waited:
                    self._compiled.wait()


def _measure(path: Path, name: str, batch: int, options: argparse.Namespace, turns: _Turns) -> Row:
    with TemporaryDirectory() as empty, turns.case() as wait:
        right, operations = harness.outputs_of(gpu_engines.judge(name, batch))
        case, errors = (path, name, batch, options.precision), {}
        peers = gpu_engines.peers(*case, Path(empty))
        engines = {"rabbet": gpu_engines.ours(*case, None if options.tuned else Path(empty))}
        is_float = not name.endswith(gpu_models.QDQ)
        engines |= {peer: peers[peer] for peer in options.peers if is_float}
        agrees = partial(agreement.close, tolerance=_TOLERANCES[options.precision]) if is_float else agreement.aligned

        def check(engine: str, outputs: Sequence[np.ndarray]) -> str | None:
            errors[engine] = agreement.relative_error(outputs[0], right)
            if len(errors) == len(engines):
                wait()
            return agrees(outputs, [right]) if engine == "rabbet" else None

        results = harness.compare(engines, check, rounds=options.rounds, seconds=options.seconds)
        medians = ", ".join(f"{engine} {result.median * 1e3:.3f} ms" for engine, result in results.items())
        print(f"{name} at batch {batch}: {medians}", file=sys.stderr, flush=True)
        return Row(name, batch, results, errors, int(operations), _restart(engines["rabbet"], (str(path), *case[1:])))


def _restart(engine: Engine, case: tuple[object, ...]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _RESTART.format(case)], env=os.environ | engine.environment, check=True)
    return time.perf_counter() - start


def _table(rows: Sequence[Row], operations_a_second: float, bytes_a_second: float) -> Table:
    table = Table("model", "batch", "engine", box=box.SIMPLE_HEAD)
    headings = "median ms", "spread", "ratio", "error", "compile s", "peak MB", "restart s", "arithmetic", "memory"
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        for engine, result in row.results.items():
            cells = [f"{result.median * 1e3:.3f}", f"{result.spread:.0%}", f"{row.ratio(engine):.2f}"]
            cells += [f"{row.errors[engine]:.0e}", f"{result.compile_time:.1f}", f"{result.peak_bytes / 1e6:.0f}"]
            if engine == "rabbet":
                floors = row.operations / operations_a_second, result.details["bytes"] / bytes_a_second
                cells += [f"{row.restart:.1f}", *(f"{floor / result.median:.0%}" for floor in floors)]
            table.add_row(row.model, str(row.batch), engine, *cells)
        table.add_section()
    return table


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as exporters:
        limits = exporters.submit(gpu_engines.limits, options.precision)
        paths = dict(zip(options.models, exporters.map(gpu_models.onnx_file, options.models), strict=True))
    card, operations_a_second, bytes_a_second = limits.result()
    cases, rows, failures = list(product(paths, options.batches)), [], {}
    for start in range(0, len(cases), options.jobs):
        turns = _Turns(len(together := cases[start : start + options.jobs]))
        with ThreadPoolExecutor(len(together)) as pool:
            futures = {case: pool.submit(_measure, paths[case[0]], *case, options, turns) for case in together}
        for (name, batch), future in futures.items():
            if error := future.exception():
                failures[f"{name} at batch {batch}"] = f"{type(error).__name__}: {error}"
            else:
                rows.append(future.result())
    console = Console(width=140, markup=False, highlight=False)
    console.print(_table(rows, operations_a_second, bytes_a_second))
    console.print(
        f"{card}, {options.precision}: {operations_a_second / 1e12:.0f} TFLOP/s, {bytes_a_second / 1e9:.0f} GB/s"
    )
    if ratios := [row.ratio("rabbet") for row in rows if _PEERS[0] in row.results]:
        console.print(f"rabbet over {_PEERS[0]}: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    for case, problem in failures.items():
        console.print(f"{case} FAILED: {problem}")
    if options.json:
        settings = {"precision": options.precision, "tuned": options.tuned, "jobs": options.jobs}
        rates = {"operations_a_second": operations_a_second, "bytes_a_second": bytes_a_second}
        harness.save(options.json, rows, _PACKAGES, card=card, **settings, **rates, failures=failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
