"""An exported TFLite model against LiteRT, from the start of a process; and against `model.run` once it is warm.

python -m benchmarks.deploy [MODEL] [--threads N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import rabbet as rb
from benchmarks import engines, harness, models

_EXAMPLE = Path(__file__).parents[1] / "examples" / "run_exported.c"
_MODULE = """
import numpy, model
model.Context({threads}).run({{model.inputs[0].name: numpy.load("x.npy")}})
"""
_LITERT = """
import numpy
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter({path!r}, num_threads={threads})
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], numpy.load("x.npy"))
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
"""
# A process's peak memory starts from its parent's, so the parent has to be small.
_MEASURE = """
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    struct rusage usage;
    int status;
    if (!fork()) return execv(words[1], words + 1);
    wait4(-1, &status, 0, &usage);
    printf("\\n%ld", usage.ru_maxrss);
    return status != 0;
}
"""


def _compile(folder: Path, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", "cc", "-O2", "-s", *map(str, arguments)], cwd=folder, check=True)


def _process(folder: Path, command: Sequence[str]) -> tuple[float, int]:
    """Its seconds and its peak resident bytes."""
    environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
    start = time.perf_counter()
    done = subprocess.run([folder / "measure", *command], cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024


def _exported(folder: Path, model: models.Model, threads: int) -> harness.Ready:
    sys.path.insert(0, str(folder))
    module = __import__("model")
    inputs = {spec.name: x for spec, x in zip(module.inputs, model.inputs, strict=True)}
    return harness.Ready(partial(module.Context(threads).run, inputs), lambda outputs: list(outputs.values()))


def first_results(folder: Path, model: models.Model, threads: int, rounds: int) -> None:
    np.save(folder / "x.npy", model.inputs[0])
    (folder / "measure.c").write_text(_MEASURE)
    _compile(folder, "measure.c", "-o", "measure")
    _compile(folder, _EXAMPLE, "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "run")
    commands = {
        "LiteRT": [sys.executable, "-c", _LITERT.format(path=str(model.path), threads=threads)],
        "`model.py`": [sys.executable, "-c", _MODULE.format(threads=threads)],
        "The C example": ["./run", str(threads), "x.npy"],
        "Importing NumPy alone": [sys.executable, "-c", "import numpy"],
    }
    turns = [[_process(folder, command) for command in commands.values()] for _ in range(rounds + 1)][1:]
    medians = np.median(turns, axis=0)
    print("| A whole process | Time | Of LiteRT's | Peak memory | Of LiteRT's |\n|---|--:|--:|--:|--:|")
    for name, (seconds, peak), shares in zip(commands, medians, medians / medians[0], strict=True):
        print(f"| {name} | {seconds * 1e3:.0f} ms | {shares[0]:.2f} | {peak / 1e6:.0f} MB | {shares[1]:.2f} |")


def steady(folder: Path, model: models.Model, threads: int, rounds: int) -> None:
    outputs: list[Sequence[np.ndarray]] = []

    def check(name: str, found: Sequence[np.ndarray]) -> str | None:
        outputs.append(found)
        return None if all(map(np.array_equal, found, outputs[0])) else "its outputs differ"

    contestants = {
        "model.run": engines.rabbet(model, threads, ["tvm-cpu"], True, folder / "cache"),
        "model.py": harness.Engine(partial(_exported, folder, model, threads)),
    }
    ours, exported = harness.compare(contestants, check, rounds=rounds).values()
    ratio = statistics.median(y / x for x, y in zip(ours.rounds, exported.rounds, strict=True))
    print(f"\nOnce warm, `model.py` takes {exported.median * 1e3:.3g} ms a call, {ratio:.2f} of `model.run`'s time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="coral_mobilenet_v2_int8", help="a published model of one input")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    model = models.load(args.model)
    with tempfile.TemporaryDirectory() as temporary:
        exported = rb.export(rb.load(model.path), folder := Path(temporary))
        size = sum(x.stat().st_size for x in folder.iterdir())
        print(f"The folder has {size / 1e6:.2f} MB, of which {exported.weight_bytes / 1e6:.2f} MB are weights.\n")
        first_results(folder, model, args.threads, args.rounds)
        steady(folder, model, args.threads, args.rounds)


if __name__ == "__main__":
    main()
