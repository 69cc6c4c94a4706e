"""Time rabbet on a CUDA device against PyTorch, eager and compiled, on requests whose shapes none of them has seen."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import agreement, gpu_models, harness
from benchmarks.harness import Disagreement, Engine, Ready

Sizes = tuple[int, ...]

RANGES: dict[str, Mapping[str, range]] = {
    "bert": {"batch": range(1, 33), "length": range(4, 257)},
    "resnet50": {"batch": range(1, 2), "height": range(128, 641), "width": range(128, 641)},
}
_OURS, _EAGER, _COMPILED, _JUDGE = "rabbet", "PyTorch eager", "torch.compile", "judge"
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-1}
_ROUNDS, _CHECKED = 5, 3


@dataclass(frozen=True)
class Row:
    """Times are in seconds."""

    model: str
    engine: str
    ready: float
    """From the model's file to the end of the untimed calls."""
    new: list[float]
    again: list[float]
    """The same requests once more, when an engine may have kept something for each shape."""
    error: float
    """The worst of the checked requests', relative to PyTorch in float32."""
    details: Mapping[str, Any]


def corners(name: str) -> list[Sizes]:
    return list(product(*(sorted({allowed[0], allowed[-1]}, reverse=True) for allowed in RANGES[name].values())))


def requests(name: str, count: int, seed: int) -> list[Sizes]:
    """Distinct sizes, none of which is a corner of the range."""
    ranges, untimed = list(RANGES[name].values()), corners(name)
    drawn = np.random.default_rng(seed).choice(prod(map(len, ranges)), count + len(untimed), replace=False)
    places = zip(*np.unravel_index(drawn, [len(allowed) for allowed in ranges]), strict=True)
    found = (tuple(allowed[i] for allowed, i in zip(ranges, place, strict=True)) for place in places)
    return [sizes for sizes in found if sizes not in untimed][:count]


def _on_device(name: str, traffic: Sequence[Sizes], upload: Callable[[Any], Any]) -> dict[Sizes, list[Any]]:
    return {sizes: [upload(x) for x in gpu_models.inputs(name, *sizes)] for sizes in (*corners(name), *traffic)}


def _rabbet(path: Path, name: str, traffic: Sequence[Sizes], precision: str) -> Ready:
    import cupy

    import rabbet as rb

    model = rb.compile(rb.load(path), precision=precision)
    model.warm(RANGES[name])
    largest = corners(name)[0]
    arrays, wait = _on_device(name, traffic, cupy.asarray), cupy.cuda.get_current_stream().synchronize
    # Any call that needed another plan would now fail.
    model.plans.compiler.compile = None  # type: ignore[assignment]

    def run(sizes: Sizes = largest) -> Any:
        output = model(*arrays[sizes])
        wait()
        return output

    def details() -> dict[str, Any]:
        plans = list(model.plans)
        return {"plans": len(plans), "backends": sorted({backend for plan in plans for backend in plan.backends})}

    return Ready(run, lambda output: [output.get()], details)


def _torch(name: str, traffic: Sequence[Sizes], precision: str, is_compiled: bool) -> Ready:
    """With channels-last. It is first given every corner of the range, for which torch.compile makes its graphs.

    After that it compiles no more, so no such stall counts against it: a request that fits no graph runs eagerly.
    """
    import torch
    from torch.fx.experimental import _config

    # Otherwise sizes that happen to be equal in the first call would have to be so in all.
    _config.use_duck_shape = False
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    dtype = getattr(torch, precision)
    module = gpu_models.module(name).to("cuda", dtype).to(memory_format=torch.channels_last)
    arrays, wait = _on_device(name, traffic, lambda x: torch.from_numpy(x).cuda()), torch.cuda.synchronize

    without_graph: set[Sizes] = set()

    def forward(*inputs: Any) -> Any:
        if is_compiled and not torch.compiler.is_compiling():
            without_graph.add(tuple(inputs[0].shape))
        inputs = tuple(x.to(dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)
        return gpu_models.first_output(module(*inputs)).float()

    function, largest = torch.compile(forward, dynamic=True) if is_compiled else forward, corners(name)[0]

    def run(sizes: Sizes = largest) -> Any:
        output = function(*arrays[sizes])
        wait()
        return output

    for sizes in corners(name):
        run(sizes)
    torch.compiler.set_stance("eager_on_recompile")
    return Ready(run, lambda output: [output.cpu().numpy()], lambda: {"shapes without a graph": len(without_graph)})


def _engines(name: str, path: Path, traffic: Sequence[Sizes], precision: str, cache: Path) -> dict[str, Engine]:
    folders = {f"{user}_CACHE_DIR": str(cache / user) for user in ("RABBET", "TORCHINDUCTOR", "TRITON")}
    torch = ["torch", "transformers.modeling_utils" if name == "bert" else "torchvision"]
    return {
        _OURS: Engine(partial(_rabbet, path, name, traffic, precision), ["rabbet", "cupy", "onnx"], folders),
        _EAGER: Engine(partial(_torch, name, traffic, precision, False), torch),
        _COMPILED: Engine(partial(_torch, name, traffic, precision, True), torch, folders),
        _JUDGE: Engine(partial(_torch, name, traffic[:_CHECKED], "float32", False), torch),
    }


def _measure(name: str, calls: dict[str, Callable[..., Any]], traffic: Sequence[Sizes], precision: str) -> list[Row]:
    judge, passes = calls.pop(_JUDGE), [{engine: list[float]() for engine in calls} for _ in ("new", "again")]
    for times, part in product(passes, np.array_split(np.arange(len(traffic)), _ROUNDS)):
        for engine, call in calls.items():
            times[engine] += call("serve", [traffic[number] for number in part])
    right, rows = {sizes: judge("answer", sizes)[0] for sizes in traffic[:_CHECKED]}, []
    for engine, call in calls.items():
        error = max(agreement.relative_error(call("answer", sizes)[0], want) for sizes, want in right.items())
        if engine == _OURS and not error <= _TOLERANCES[precision]:
            raise Disagreement(f"{name} has a relative error of {error:.1e}")
        result = call("finish", passes[0][engine])
        rows.append(Row(name, engine, result.compile_time, *(x[engine] for x in passes), error, result.details))
    return rows


def _table(rows: Sequence[Row]) -> Table:
    table = Table("model", "engine", box=box.SIMPLE_HEAD)
    for heading in ("mean ms", "rabbet / it", "median ms", "slowest ms", "again ms", "rabbet / it", "error", "ready s"):
        table.add_column(heading, justify="right")
    ours = {row.model: row for row in rows if row.engine == _OURS}
    for row in rows:
        mean, median, slowest = (f"{summary(row.new) * 1e3:.3f}" for summary in (np.mean, np.median, max))
        new, again = (
            f"{sum(a) / sum(b):.2f}" for a, b in ((ours[row.model].new, row.new), (ours[row.model].again, row.again))
        )
        rest = f"{np.mean(row.again) * 1e3:.3f}", again, f"{row.error:.0e}", f"{row.ready:.1f}"
        table.add_row(row.model, row.engine, mean, new, median, slowest, *rest)
    return table


def _card() -> str:
    import torch

    return str(torch.cuda.get_device_name())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_traffic", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=RANGES, default=list(RANGES), help="they compile side by side")
    add("--precision", choices=_TOLERANCES, default="float16", help="for every engine")
    add("--requests", type=int, default=200, help="how many shapes are timed")
    add("--seed", type=int, default=0, help="of the requests")
    add("--json", type=Path, help="a file to write every measurement to")
    options = parser.parse_args(arguments)
    traffic = {name: requests(name, options.requests, options.seed) for name in options.models}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as exporters:
        card = exporters.submit(_card)
        paths = dict(zip(traffic, exporters.map(gpu_models.open_onnx_file, traffic), strict=True))
    with ExitStack() as stack:
        calls: dict[str, dict[str, Callable[..., Any]]] = {}
        for name, path in paths.items():
            cache = Path(stack.enter_context(TemporaryDirectory()))
            engines = _engines(name, path, traffic[name], options.precision, cache)
            calls[name] = {label: stack.enter_context(harness.process(x, None)) for label, x in engines.items()}
        workers = [call for some in calls.values() for call in some.values()]
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(lambda call: call("start"), workers))
        rows = [row for name in calls for row in _measure(name, calls[name], traffic[name], options.precision)]
    console = Console(width=140, markup=False, highlight=False)
    console.print(_table(rows))
    for row in rows:
        console.print(f"{row.model}, {row.engine}: {dict(row.details)}")
    console.print(f"{card.result()}, {options.precision}, {options.requests} requests")
    if options.json:
        harness.save(options.json, rows, ["apache-tvm", "torch"], card=card.result(), precision=options.precision)
    return 0


if __name__ == "__main__":
    sys.exit(main())
