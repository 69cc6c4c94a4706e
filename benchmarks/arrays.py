"""Time five fusible array programs: compiled by rabbet, compiled by jax.jit, and run by NumPy."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import harness
from benchmarks.harness import Engine, Ready, Result

_PEERS = ("NumPy", "jax.jit")
_TOLERANCE = 1e-5


def chain(xp: Any, x: Any, y: Any) -> Any:
    return xp.tanh(x * y + 0.5) * xp.exp(-x * x) + xp.sqrt(xp.abs(y))


def softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def distances(xp: Any, x: Any, y: Any) -> Any:
    differences = x[:, None, :] - y[None, :, :]
    return xp.sqrt(xp.sum(differences * differences, axis=-1))


def stencil(xp: Any, x: Any) -> Any:
    centre = x[1:-1, 1:-1]
    return centre + 0.1 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * centre)


def mlp(xp: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Any:
    return xp.maximum(xp.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3


Shapes = Sequence[tuple[int, ...]]

PROGRAMS: dict[str, tuple[Callable[..., Any], Shapes, Shapes]] = {
    "chain": (chain, [(1024, 1024), (1024, 1024)], []),
    "softmax": (softmax, [(1024, 1024)], []),
    "distances": (distances, [(512, 64), (512, 64)], []),
    "stencil": (stencil, [(1024, 1024)], []),
    "mlp": (mlp, [(64, 256)], [(256, 256), (256,), (256, 256), (256,), (256, 16), (16,)]),
}
"""Each function with the shapes of its inputs, and those of the weights that it closes over. All are float32."""


def _program(name: str, xp: Any) -> tuple[Callable[..., Any], list[np.ndarray]]:
    function, *shapes = PROGRAMS[name]
    random = np.random.default_rng(0)
    inputs, weights = ([random.standard_normal(shape, np.float32) for shape in group] for group in shapes)
    return lambda *arrays: function(xp, *arrays, *weights), inputs


def _rabbet(name: str, backends: list[str]) -> Ready:
    import rabbet as rb

    function, inputs = _program(name, rb.xp)
    return Ready(partial(rb.compile(rb.trace(function), backends=backends), *inputs), lambda result: [result])


def _numpy(name: str) -> Ready:
    function, inputs = _program(name, np)
    return Ready(partial(function, *inputs), lambda result: [result])


def _jax(name: str) -> Ready:
    import jax

    # JAX gets its own arrays, which spares it the copy that it makes of most of NumPy's.
    function, inputs = _program(name, jax.numpy)
    compiled, arrays = jax.jit(function), jax.device_put(inputs)
    return Ready(lambda: compiled(*arrays).block_until_ready(), lambda result: [result])


def _measure(name: str, options: argparse.Namespace) -> dict[str, Result]:
    function, inputs = _program(name, np)
    right = function(*(x.astype(np.float64) for x in inputs))

    def check(engine: str, outputs: Sequence[np.ndarray]) -> str | None:
        error = np.linalg.norm(outputs[0] - right) / np.linalg.norm(right)
        return None if error < _TOLERANCE else f"the relative error is {error:.1e}"

    with TemporaryDirectory() as cache:
        engines = {
            "rabbet": Engine(partial(_rabbet, name, options.backends), ["rabbet"], {"RABBET_CACHE_DIR": cache}),
            "NumPy": Engine(partial(_numpy, name)),
            "jax.jit": Engine(partial(_jax, name), ["jax"], {"JAX_PLATFORMS": "cpu"}),
        }
        return harness.compare(engines, check, rounds=options.rounds, seconds=options.seconds)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.arrays", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), help="the programs to time")
    add("--backends", nargs="+", default=["tvm-cpu", "xla", "reference"], help="rabbet's backends")
    add("--rounds", type=int, default=10, help="turns for each engine")
    add("--seconds", type=float, default=0.2, help="the length of a turn")
    add("--json", type=Path, help="a file to write every measurement to")
    options = parser.parse_args(arguments)

    rows = {name: _measure(name, options) for name in options.programs}
    ratios = {peer: {name: row["rabbet"].median / row[peer].median for name, row in rows.items()} for peer in _PEERS}
    means = {peer: geometric_mean(ratios[peer].values()) for peer in _PEERS}

    table = Table("program", box=box.SIMPLE_HEAD)
    for heading in (*(f"{engine} ms" for engine in ("rabbet", *_PEERS)), *(f"over {peer}" for peer in _PEERS)):
        table.add_column(heading, justify="right")
    for name, row in rows.items():
        times = (f"{result.median * 1e3:.3f}" for result in row.values())
        table.add_row(name, *times, *(f"{ratios[peer][name]:.2f}" for peer in _PEERS))
    table.add_row("geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means.values()))
    Console(width=120, markup=False, highlight=False).print(table)
    if options.json:
        results = [{"program": name, "results": row} for name, row in rows.items()]
        harness.save(options.json, results, ["rabbet", "apache-tvm", "jax", "numpy"], geometric_means=means)
    return 0


if __name__ == "__main__":
    sys.exit(main())
