"""Time `tvm-opencl`, tuned and untuned, against rabbet's CUDA backends on the same card, in float32."""

import argparse
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import agreement, architectures, gpu_engines, harness
from benchmarks.harness import Engine, Ready, Result

_CUDA = "cupy + tvm-cuda"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_opencl", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=architectures.ARCHITECTURES,
        default=["resnet50", "mobilenet_v2"],
        help="what to run",
    )
    add("--batch", type=int, default=1, help="the batch size")
    add("--device", help="the card as OpenCL's platform:device, if it is not the first GPU there")
    add("--budget", type=float, default=60, help="seconds of tuning for each model; 0 leaves the tuned row out")
    add("--json", type=Path, help="a file to write every measurement to")
    return parser


def _opencl(path: Path, name: str, batch: int, device: str | None, budget: float) -> Ready:
    import rabbet as rb

    model, inputs = rb.compile(rb.load(path), backends=["tvm-opencl"], device=device), {}
    for spec, x in zip(model.inputs, architectures.inputs(name, batch), strict=True):
        inputs[spec.name] = rb.empty(x.shape, x.dtype, f"opencl:{device or ''}")
        inputs[spec.name].set(x)
    if budget:
        rb.tune(model, inputs, budget=budget)

    def details() -> dict[str, Any]:
        return {"device": next(iter(inputs.values())).queue.device.name}

    return Ready(
        partial(model.run, inputs), lambda outputs: [x.get()[gpu_engines.SAMPLE] for x in outputs.values()], details
    )


def _measure(judged: gpu_engines.Judged, name: str, options: argparse.Namespace) -> dict[str, Result]:
    path, (right, _) = judged.path, judged.answers[options.batch]
    budgets = {"tvm-opencl": 0} | ({"tvm-opencl, tuned": options.budget} if options.budget else {})

    def check(engine: str, outputs: Sequence[np.ndarray]) -> str | None:
        return agreement.close(outputs, [right])

    with TemporaryDirectory() as empty:
        engines = {_CUDA: gpu_engines.ours(path, name, options.batch, "float32", Path(empty))}
        for engine, budget in budgets.items():
            prepare = partial(_opencl, path, name, options.batch, options.device, budget)
            engines[engine] = Engine(prepare, ["rabbet", "onnx"], {"RABBET_CACHE_DIR": str(Path(empty, engine))})
        return harness.compare(engines, check, seconds=0.05)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as exporters:
        judged = list(exporters.map(partial(gpu_engines.judge, batches=[options.batch]), options.models))
    rows = {name: _measure(x, name, options) for name, x in zip(options.models, judged, strict=True)}
    table = Table("model", "engine", "median ms", "spread", "ratio", "compile s", box=box.SIMPLE_HEAD)
    for name, results in rows.items():
        for engine, x in results.items():
            ratio = x.median / results[_CUDA].median
            table.add_row(
                name, engine, f"{x.median * 1e3:.3f}", f"{x.spread:.0%}", f"{ratio:.2f}", f"{x.compile_time:.1f}"
            )
    card = rows[options.models[0]]["tvm-opencl"].details["device"]
    Console(width=120, markup=False, highlight=False).print(table, f"{card}, float32, batch {options.batch}")
    if options.json:
        harness.save(options.json, list(rows.items()), ["apache-tvm", "pyopencl"], card=card, batch=options.batch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
