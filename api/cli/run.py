"""Run a model once, and show its outputs.

rabbet run model.onnx                      on inputs made from a seed
rabbet run model.onnx inputs.npz -o outputs.npz
rabbet run model.tflite cat.jpg --labels labels.txt
rabbet run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --shape 1x16
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from rabbet.cli import job
from rabbet.cli.stored_values import real_values
from rabbet.cli.terminal import Result, note
from rabbet.graph import InputError, NDArray, TensorType, dtypes
from rabbet.runtime.inspecting.report.text import printable, table

_MOST_VALUES = 16
_MOST_RANKINGS = 16


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("outputs").add_argument
    add("-o", "--output", type=job.destination, metavar="FILE.npz", help="save the outputs, by name")
    add("--dequantize", action="store_true", help="save quantised outputs as float32")
    add("--top", type=job.count, metavar="K", help="show the K highest scores; default with --labels: 5")
    add("--labels", type=Path, metavar="FILE", help="the classes' names, one on each line")
    add("--keep", action="append", default=[], metavar="NAME", help="also give this inner tensor; repeatable")


def execute(args: Namespace) -> Result:
    labels = args.labels and _read_labels(args.labels)
    task = job.Job.load(args)
    with task.compile(keep=args.keep) as model:
        stored = model.run(task.inputs)
        backends = list(dict.fromkeys(region.backend for region in model.explain(task.inputs).regions))
    quantization = {spec.name: spec.quantization for spec in model.outputs}
    real = {name: real_values(x, quantization.get(name)) for name, x in stored.items()}
    if args.output:
        _save(args.output, real if args.dequantize else stored)

    outputs = {name: _describe(stored[name], real[name]) for name in stored}
    rows = [
        (name, TensorType(stored[name].shape, stored[name].dtype), *(_show(x[key]) for key in ("min", "mean", "max")))
        for name, x in outputs.items()
    ]
    sections = [table(["output", "type", "min", "mean", "max"], rows)]
    for name in _scores(real, labels, args.labels) if labels or args.top else ():
        outputs[name]["top"] = rankings = _rank(real[name], args.top or 5, labels)
        for number, ranking in enumerate(rankings[:_MOST_RANKINGS]):
            title = printable(name) + (f", row {number} of {len(rankings)}" if len(rankings) > 1 else "")
            lines = [(x["index"], _show(x["score"]), x["label"] or "") for x in ranking]
            sections.append(f"{title}\n{table(['class', 'score', 'label' if labels else ''], lines)}")
    sections.append(f"Ran on {', '.join(backends) or 'no backend: nothing is computed'}.")
    return Result("\n\n".join(sections), {"outputs": outputs, "backends": backends})


def _read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not (labels := [line.strip() for line in text.split("\n") if line.strip()]):
        raise InputError(f"{path} holds no labels")
    return labels


def _save(path: Path, arrays: Mapping[str, NDArray]) -> None:
    """As `np.savez`, which cannot take every name, and adds to the file's."""
    with ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            # The .npy format cannot name bfloat16 and its like. float32 holds each of them exactly.
            plain = array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, plain, allow_pickle=False)
    note(f"wrote {path}")


def _describe(stored: NDArray, real: NDArray) -> dict[str, Any]:
    values = np.abs(real) if real.dtype.kind == "c" else real if real.dtype.kind in "iu" else real.astype(np.float64)
    with np.errstate(all="ignore"):
        figures = {key: getattr(values, key)().item() if values.size else None for key in ("min", "mean", "max")}
    few = {"values": values.tolist()} if values.size <= _MOST_VALUES and real.dtype.kind != "c" else {}
    return {"shape": stored.shape, "dtype": stored.dtype.name, **figures, **few}


def _show(number: float | None) -> str:
    return "-" if number is None else str(number) if isinstance(number, int) else f"{number:.5g}"


def _scores(outputs: Mapping[str, NDArray], labels: Sequence[str] | None, path: Path) -> list[str]:
    """The outputs that can be ranked: with labels, those that have a score for each."""
    classes = {name: _classes(x) for name, x in outputs.items() if x.size and x.dtype != dtypes.bool_}
    fitting = [name for name, n in classes.items() if not labels or n == len(labels)]
    if labels and not fitting:
        have = ", ".join(f"{name!r} has {n}" for name, n in classes.items())
        raise InputError(f"{path} has {len(labels)} labels, and no output has as many classes: {have}")
    return [name for name in fitting if outputs[name].dtype.kind != "c"]


def _classes(scores: NDArray) -> int:
    """The last extent that is not 1, as some classifiers give `[batch, classes, 1, 1]`."""
    return next((n for n in reversed(scores.shape[1:] or scores.shape) if n != 1), 1)


def _rank(scores: NDArray, count: int, labels: Sequence[str] | None) -> list[list[dict[str, Any]]]:
    rows = scores.astype(np.float64).reshape(-1, _classes(scores))
    best = np.argsort(-rows, kind="stable")[:, :count].tolist()
    return [
        [{"index": index, "score": float(row[index]), "label": labels[index] if labels else None} for index in indices]
        for row, indices in zip(rows, best, strict=True)
    ]
