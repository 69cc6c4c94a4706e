"""Compare `rb.quantize` with ONNX Runtime's quantiser and with NNCF: agreement with the float model, time and size."""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import rabbet as rb
from benchmarks import engines, harness, models, samples
from benchmarks.agreement import Arrays
from benchmarks.harness import Engine
from rabbet.backends.tvm.cpu.machine import host_machine

_FOLDER = models.CACHE / "quantized"
_OURS, _ORT, _NNCF = "rabbet", "ONNX Runtime", "NNCF"
_SUFFIXES = {_OURS: ".rabbet", _ORT: ".onnx", _NNCF: ".xml"}


def _pictures(
    size: tuple[int, int], mean: Any, deviation: Any, planar: bool, faces: float, seed: int
) -> Iterator[Arrays]:
    for image in samples.crops(*size, seed, faces):
        x = (image - mean) / deviation
        yield [np.ascontiguousarray((x.transpose(2, 0, 1) if planar else x)[None], np.float32)]


def _texts(inputs: int, seed: int) -> Iterator[Arrays]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    for text in samples.sentences(seed):
        ids = np.array([tokenizer.encode(text).ids])
        yield [ids, np.ones_like(ids), np.zeros_like(ids)][:inputs]


def _same_class(got: Arrays, want: Arrays) -> np.ndarray:
    return np.ravel(got[0].argmax(axis=-1) == want[0].argmax(axis=-1))


def _box_overlaps(got: Arrays, want: Arrays) -> np.ndarray:
    """For each anchor where either finds a face, the boxes' intersection over their union: 0 if only one does."""
    ours, theirs = (scores[0, :, 1] > 0.5 for scores, _ in (got, want))
    first, second = (boxes[0, ours | theirs] for _, boxes in (got, want))
    shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(axis=1)
    areas = sum((x[:, 2:] - x[:, :2]).prod(axis=1) for x in (first, second))
    return np.asarray(shared / (areas - shared) * (ours & theirs)[ours | theirs])


@dataclass(frozen=True)
class Task:
    inputs: Callable[[int], Iterator[Arrays]]
    """Endless inputs from a seed."""
    decisions: Callable[[Arrays, Arrays], np.ndarray] | None = None
    """How far each decision that the outputs stand for is the float model's, from 0 to 1."""
    is_transformer: bool = False
    to_calibrate: int = 100
    to_judge: int = 100


TASKS = {
    "resnet50": Task(partial(_pictures, (224, 224), (123.7, 116.3, 103.5), (58.4, 57.1, 57.4), True, 0), _same_class),
    "vit": Task(partial(_pictures, (224, 224), 127.5, 127.5, True, 0), _same_class, True, 32, 48),
    "minilm": Task(partial(_texts, 3), None, True),
    "distilbert": Task(partial(_texts, 2), _same_class, True, to_judge=500),
    "ultraface": Task(partial(_pictures, (240, 320), 127, 128, True, 0.6), _box_overlaps),
    "deeplabv3_f32": Task(partial(_pictures, (257, 257), 127.5, 127.5, False, 0.2), _same_class),
    "mp_face_landmark": Task(partial(_pictures, (192, 192), 0, 255, False, 0.9)),
}


def _runner(path: Path, threads: int) -> Callable[[Arrays], Arrays]:
    """A file on the engine that it was made for. rabbet also runs the float TFLite files."""
    if path.suffix == ".onnx":
        session = engines.onnxruntime_session(path, threads)
        return lambda xs: session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), xs, strict=True)})
    if path.suffix == ".xml":
        request = engines.openvino_request(path, threads)
        return lambda xs: request.infer(list(xs)).to_tuple()
    model = rb.compile(rb.load(path), ["tvm-cpu"], threads=threads)
    return lambda xs: list(model.run({spec.name: x for spec, x in zip(model.inputs, xs, strict=True)}).values())


def _by_rabbet(source: Path, target: Path, task: Task, inputs: Sequence[dict[str, Any]], threads: int) -> None:
    small = rb.quantize(rb.load(source), inputs, backends=["tvm-cpu"], threads=threads)
    small.save(target)
    target.with_suffix(".txt").write_text(f"{small.report}\n")


def _by_onnxruntime(source: Path, target: Path, task: Task, inputs: Sequence[dict[str, Any]], threads: int) -> None:
    """As its manual advises: dynamic for transformers, static for the rest, and 7-bit weights without VNNI."""
    import onnx
    from onnxruntime import quantization

    pending = iter(inputs)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(pending, None)

    options = {"per_channel": True, "reduce_range": not host_machine().features & {"avx512vnni", "avxvnni"}}
    model = onnx.load(source)
    # Its quantiser stumbles over the shapes that exporters note, and scales for each channel need opset 13.
    del model.graph.value_info[:]
    if task.is_transformer:
        quantization.quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], **options)
        return
    if model.opset_import[0].version < 13:
        weights = {x.name for x in model.graph.initializer}
        for spec in [x for x in model.graph.input if x.name in weights]:
            model.graph.input.remove(spec)
        model = onnx.version_converter.convert_version(model, 13)
        model.ir_version = max(model.ir_version, 7)
    onnx.save(model, prepared := target.with_suffix(".prepared.onnx"))
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(prepared, target, Reader(), activation_type=quantization.QuantType.QUInt8, **options)
    prepared.unlink()


def _by_nncf(source: Path, target: Path, task: Task, inputs: Sequence[dict[str, Any]], threads: int) -> None:
    import nncf
    import openvino

    data = nncf.Dataset([list(x.values()) for x in inputs])
    kind = nncf.ModelType.TRANSFORMER if task.is_transformer else None
    small = nncf.quantize(openvino.Core().read_model(source), data, model_type=kind, subset_size=len(inputs))
    openvino.save_model(small, target, compress_to_fp16=False)


_QUANTISERS = {_OURS: _by_rabbet, _ORT: _by_onnxruntime, _NNCF: _by_nncf}


def _agreement(task: Task, source: Path, target: Path, threads: int) -> dict[str, float | None]:
    """The least cosine among the outputs, each taken over all the inputs together; and the mean of the decisions."""
    ours, theirs, sums, decisions = _runner(target, threads), _runner(source, threads), [], []
    for inputs in islice(task.inputs(1), task.to_judge):
        got, want = ours(inputs), theirs(inputs)
        pairs = [[np.ravel(x).astype(float) for x in pair] for pair in zip(got, want, strict=True)]
        sums.append([(x @ y, x @ x, y @ y) for x, y in pairs])
        decisions += [task.decisions(got, want)] if task.decisions else []
    dot, first, second = np.sum(sums, axis=0).T
    same = float(np.concatenate(decisions).mean()) if decisions else None
    return {"cosine": float((dot / np.sqrt(first * second)).min()), "decisions": same}


def _prepared(name: str, source: Path, tool: str, options: argparse.Namespace) -> dict[str, Any]:
    """A tool's quantised file with what is known of it, from the cache if it is there."""
    target = _FOLDER / f"{name}.{tool.replace(' ', '_')}{_SUFFIXES[tool]}"
    record, task = target.with_suffix(".json"), TASKS[name]
    if not record.exists() or (tool == _OURS and options.again):
        _FOLDER.mkdir(parents=True, exist_ok=True)
        names = [spec.name for spec in rb.load(source).inputs]
        inputs = [dict(zip(names, xs, strict=True)) for xs in islice(task.inputs(0), task.to_calibrate)]
        start = time.perf_counter()
        _QUANTISERS[tool](source, target, task, inputs, options.threads)
        seconds = time.perf_counter() - start
        size = (target.with_suffix(".bin") if tool == _NNCF else target).stat().st_size
        found = _agreement(task, source, target, options.threads)
        record.write_text(json.dumps({"path": str(target), "seconds": seconds, "bytes": size, **found}))
    return dict(json.loads(record.read_text()))


def _times(model: models.Model, files: dict[str, Path], options: argparse.Namespace) -> dict[str, float]:
    """Of each tool's file on its own engine, of rabbet in float, and of the fastest peer in float."""

    def ours(path: Path) -> Engine:
        return Engine(partial(engines._rabbet, replace(model, path=path), options.threads, 0, backends=["tvm-cpu"]))

    floats = engines.peers(model, options.threads)
    timed = {f"{name} float": x for name, x in floats.items()} | {"float": ours(model.path), _OURS: ours(files[_OURS])}
    for tool, engine in ((_ORT, "ONNX Runtime"), (_NNCF, "OpenVINO")):
        if tool in files:
            timed[tool] = engines.peers(replace(model, path=files[tool]), options.threads)[engine]
    results = harness.compare(timed, lambda name, outputs: None, rounds=options.rounds, cores=options.threads)
    times = {name: result.median for name, result in results.items()}
    return times | {"peer float": min(times[f"{name} float"] for name in floats)}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quantization", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=list(TASKS), help="which to quantise")
    add("--threads", type=int, default=1, help="each engine gets this many threads and CPUs")
    add("--rounds", type=int, default=3, help="turns for each engine; with 0, nothing is timed")
    add("--again", action="store_true", help="have rabbet quantise anew; each tool's files are otherwise kept")
    add("--published", type=Path, default=models.PUBLISHED, help="the folder of the small published models")
    return parser


def main() -> None:
    options = _parser().parse_args()
    quality = Table("Model", "Tool", "Cosine", "Decisions", "MB", "Quantising, s", box=box.MARKDOWN)
    against = {
        "float": "Over its float",
        "peer float": "Over the fastest float peer",
        _ORT: "Over ORT",
        _NNCF: "Over NNCF",
    }
    speed = Table("Model", "rabbet, ms", *against.values(), box=box.MARKDOWN)
    ratios: dict[str, list[float]] = {name: [] for name in against}
    for name in options.models:
        model = models.load(name, options.published)
        tools = [tool for tool in _QUANTISERS if tool != _ORT or model.path.suffix == ".onnx"]
        found = {tool: _prepared(name, model.path, tool, options) for tool in tools}
        for tool, x in found.items():
            same = "" if x["decisions"] is None else f"{x['decisions']:.3f}"
            quality.add_row(name, tool, f"{x['cosine']:.6f}", same, f"{x['bytes'] / 1e6:.1f}", f"{x['seconds']:.0f}")
        if options.rounds:
            times = _times(model, {tool: Path(x["path"]) for tool, x in found.items()}, options)
            own = {other: times[_OURS] / times[other] for other in against if other in times}
            speed.add_row(name, f"{times[_OURS] * 1e3:.3g}", *(f"{own[x]:.2f}" if x in own else "" for x in against))
            for other, ratio in own.items():
                ratios[other].append(ratio)
    speed.add_row("Geometric mean", "", *(f"{geometric_mean(x):.2f}" if x else "" for x in ratios.values()))
    Console(width=160).print(quality, *([speed] if options.rounds else []))


if __name__ == "__main__":
    main()
