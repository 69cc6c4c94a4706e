"""What the runtime itself costs, against ONNX Runtime where it has a counterpart.

python -m benchmarks.runtime [PART ...]
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import psutil

import rabbet as rb
from benchmarks import engines, harness, models

Lines = Iterator[str]

_ONE_LAYER = """<ir_version: 10, opset_import: ["": 19]> relu (float[1, 64] x) => (float[1, 64] y) { y = Relu(x) }"""
_FIRST_RESULT = {
    "rabbet": "import rabbet as rb; rb.compile(rb.load(path)).run(inputs)",
    "ONNX Runtime": "import onnxruntime as ort; ort.InferenceSession(path).run(None, inputs)",
}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _bound(model: models.Model) -> harness.Ready:
    context = rb.compile(rb.load(model.path), ["tvm-cpu"], threads=1).context()
    bound = context.bind({"x": model.inputs[0]}, {"y": rb.empty((1, 64))}, memory="import")
    return harness.Ready(bound.run, lambda outputs: list(outputs.values()))


def overhead(folder: Path) -> Lines:
    """A call of a one-layer network."""
    onnx.save(onnx.parser.parse_model(_ONE_LAYER), folder / "relu.onnx")
    model = models.Model(folder / "relu.onnx", [x := np.linspace(-1, 1, 64, dtype="float32")[None]])
    contestants = {
        "model.run": engines.rabbet(model, 1, ["tvm-cpu"], True, folder),
        "bound": harness.Engine(partial(_bound, model)),
        "ONNX Runtime": engines.peers(model, 1)["ONNX Runtime"],
    }
    results = harness.compare(contestants, lambda _, ys: None if np.array_equal(ys[0], x.clip(0)) else "wrong output")
    for name, result in results.items():
        yield f"{name}: {result.median * 1e6:.2f} us, {result.median / results['ONNX Runtime'].median:.2f}x"


def threads(folder: Path) -> Lines:
    """Two threads on one model, with a core each."""
    resnet = models.load("resnet50")
    model = rb.compile(rb.load(resnet.path), ["tvm-cpu"], threads=1)

    def throughput(count: int) -> float:
        with ThreadPoolExecutor(count) as pool:
            return 10 * count / _seconds(lambda: list(pool.map(lambda _: model(*resnet.inputs), range(10 * count))))

    throughput(2)
    one, two = map(statistics.median, zip(*((throughput(1), throughput(2)) for _ in range(5)), strict=True))
    yield f"ResNet-50: {one:.1f} calls a second from one thread, {two:.1f} from two, {two / one:.2f}x"


def arena(folder: Path) -> Lines:
    """How tightly working memory is packed."""
    resnet = models.load("resnet50")
    model = rb.compile(rb.load(resnet.path), ["tvm-cpu"])
    model(*resnet.inputs)
    used = model.memory["host"]
    sizes = f"{used.working / 1e6:.2f} MB for {used.peak_live / 1e6:.2f} MB live at the peak"
    yield f"ResNet-50: {sizes}, {used.working / used.peak_live:.3f}x; weights {used.weights / 1e6:.0f} MB"


def _two_gigabytes(path: Path) -> None:
    """32 dense layers, with their weights in a second file."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    with path.with_name("two_gigabytes.data").open("wb") as data:
        for n in range(32):
            place = {"location": Path(data.name).name, "offset": str(data.tell())}
            (rng.standard_normal((4096, 4096), "float32") / 64).tofile(data)
            place["length"] = str(data.tell() - int(place["offset"]))
            entries = [onnx.StringStringEntryProto(key=key, value=value) for key, value in place.items()]
            outside = {"external_data": entries, "data_location": onnx.TensorProto.EXTERNAL}
            weights.append(onnx.TensorProto(name=f"w{n}", dims=(4096, 4096), data_type=1, **outside))
            nodes.append(onnx.helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"]))
            nodes.append(onnx.helper.make_node("Tanh", [f"y{n}"], [f"x{n + 1}"]))
    x, y = (onnx.helper.make_tensor_value_info(name, 1, (1, 4096)) for name in ("x0", "x32"))
    graph = onnx.helper.make_graph(nodes, "dense", [x], [y], weights)
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 19)]), path)


def _life(program: str) -> tuple[float, float]:
    """A process's seconds, and its peak resident megabytes."""
    start, report = time.perf_counter(), "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    printed = subprocess.check_output([sys.executable, "-c", program + report])
    return time.perf_counter() - start, int(printed) * 1024 / 1e6


def start(folder: Path) -> Lines:
    """A new process's whole life, up to its first result, with a warm cache."""
    cases = {name: (models.load(name).path, "pixel_values", (1, 3, 224, 224)) for name in ("resnet50", "vit")}
    cases["2 GB"] = models.cached("two_gigabytes", _two_gigabytes), "x0", (1, 4096)
    for name, (path, input, shape) in cases.items():
        setup = f"import numpy as np; path = {str(path)!r}; inputs = {{{input!r}: np.ones({shape}, 'float32')}}; "
        _, *rounds = ([_life(setup + x) for x in _FIRST_RESULT.values()] for _ in range(6))
        for unit, (ours, theirs) in zip(("s", "MB"), np.median(rounds, axis=0).T, strict=True):
            yield f"{name}: {ours:.2f} {unit}, against ONNX Runtime's {theirs:.2f}, {ours / theirs:.2f}x"


def shapes(folder: Path) -> Lines:
    """Resident memory over many shapes, each of which is new, in a network with a loop and a computed size."""
    network, rng = rb.Network(), np.random.default_rng(0)
    filters, *gates = (rng.standard_normal(shape, "float32") / 8 for shape in [(3, 3, 3, 32), (32, 96), (32, 96)])
    features = rb.nn.relu(rb.nn.conv2d(network.input("x", (1, "height", "width", 3)), filters, padding="same"))
    y, _ = rb.nn.gru(features[0], *gates)
    network.output("y", y[y > 0.1])
    model, process, readings, times = rb.compile(network), psutil.Process(), [], []
    for part in np.split(rng.permutation(list(product(range(1, 101), repeat=2))), 10):
        times += [_seconds(partial(model, rng.random((1, *sides, 3), "float32"))) for sides in part]
        readings.append(process.memory_info().rss / 1e6)
    yield f"{len(times):,} shapes: {readings[0]:.1f} MB after the first 1,000, and {readings[-1]:.1f} MB at the end"
    yield f"the slowest call after the first took {max(times[1:]) * 1e3:.1f} ms; plans: {len(list(model.plans))}"


def _compile_layers(folder: Path, count: int) -> tuple[float, float]:
    """Seconds and bytes, in a process that has compiled the same kernels before."""

    def compile_blocks(blocks: int) -> None:
        network, rng = rb.Network(), np.random.default_rng(blocks)
        x = network.input("x", (8, 16))
        for _ in range(blocks):
            x = rb.nn.layer_norm(x + rb.nn.relu(x @ rng.random((16, 16), "float32") + rng.random(16, "float32")))
        network.output("y", x)
        rb.compile(network, ["tvm-cpu"])(np.ones((8, 16), "float32"))

    os.environ["RABBET_CACHE_DIR"] = str(folder / str(count))
    compile_blocks(2)
    before = harness.memory("VmRSS")
    seconds = _seconds(partial(compile_blocks, count // 5))
    return seconds, harness.memory("VmHWM") - before


def layers(folder: Path) -> Lines:
    """How compiling grows with a network's depth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        (short, small), (long, large) = pool.map(partial(_compile_layers, folder), (1_000, 10_000))
    yield f"1,000 layers: {short:.2f} s and {small / 1e6:.0f} MB"
    yield f"10,000 layers: {long:.2f} s and {large / 1e6:.0f} MB, {long / short:.1f}x and {large / small:.1f}x"


def leaks(folder: Path) -> Lines:
    """Resident memory and threads over many runs, and over many models."""
    weights, x = np.ones((256, 256), "float32"), np.ones((8, 256), "float32")
    make = partial(rb.compile, rb.trace(lambda x: x @ weights), ["tvm-cpu"])

    def cycle() -> None:
        with make() as model:
            model.submit({"x": x}).result()

    process = psutil.Process()
    works: dict[str, tuple[Callable[[], Any], int]] = {"runs": (partial(make(), x), 100_000), "models": (cycle, 200)}
    for name, (work, count) in works.items():
        readings = []
        for rounds in (count // 10, count):
            for _ in range(rounds):
                work()
            readings.append(np.array([process.memory_info().rss, process.num_threads()]))
        gained, more_threads = readings[1] - readings[0]
        yield f"{count:,} {name}: {gained / 1e6:+.1f} MB, {more_threads:+} threads"


PARTS = {part.__name__: part for part in (overhead, threads, arena, start, shapes, layers, leaks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    if unknown := set(chosen := parser.parse_args().parts or PARTS) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RABBET_CACHE_DIR"] = folder
        for name in chosen:
            print(f"{name}: {PARTS[name].__doc__}")
            for line in PARTS[name](Path(folder)):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
