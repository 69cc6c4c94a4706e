"""Put a float model's layers in integers, where that keeps its results and makes it faster, and save it.

rabbet quantize model.onnx photos/ --scale imagenet -o small.rabbet
rabbet quantize model.onnx samples.npz --budget 0.999 -o small.rabbet
rabbet quantize model.onnx --scheme weights4 -o small.rabbet        weights alone need no samples
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import get_args

import rabbet as rb
from rabbet.cli import images, inputs, job
from rabbet.cli.terminal import Result, note, working
from rabbet.graph import NDArray
from rabbet.runtime.quantizing.choosing import SchemeName
from rabbet.runtime.quantizing.run import BLOCK_SIZES, DEFAULT_BUDGET, Goal

_SUFFIXES = (".npz", ".npy", ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [SAMPLES ...] -o FILE [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX, TFLite or .rabbet file, or hf://OWNER/REPO/FILE")
    add("samples", nargs="*", type=Path, metavar="SAMPLES", help=".npz or .npy files, images, or folders of them")
    add("-o", "--output", type=job.destination, required=True, metavar="FILE", help="the .rabbet file to write")
    add("--signature", help="which of a TFLite file's signatures to use")
    add(
        "--dim", type=inputs.dimension, action="append", default=[], metavar="NAME=N", help="a size, or a range: 4..256"
    )
    add = parser.add_argument_group("quantising").add_argument
    add("--scheme", choices=get_args(SchemeName), default="auto", help="default: auto, which chooses for each layer")
    add("--budget", type=budget, default=DEFAULT_BUDGET, metavar="COSINE", help="or none; default: %(default)s")
    add("--goal", choices=get_args(Goal), help="size also quantises what is no faster; default: by the scheme")
    add("--block-size", type=int, choices=BLOCK_SIZES, default=32, help="weights that share a scale; default: 32")
    add("--float-layer", action="append", default=[], metavar="LAYER", help="keep this layer in float; repeatable")
    add = parser.add_argument_group("the speed check").add_argument
    add("-b", "--backends", type=job.names, metavar="A,B", help="these backends and no others, in order of preference")
    add("--threads", type=job.count, metavar="N", help="for tvm-cpu; default: one for each core")
    add("--device", type=job.device, help="a CUDA device's number, or PLATFORM:DEVICE for OpenCL")
    images.add_arguments(parser.add_argument_group("images").add_argument)


def execute(args: Namespace) -> Result:
    files = [file for path in args.samples for file in _files(path)]
    with working(f"quantising {Path(args.model).name}") as progress:
        network = rb.load(args.model, signature=args.signature or None)
        job.refuse_overwriting([*network.files, *files], args)
        small = rb.quantize(
            network,
            _Samples(network, files, args) if files else None,
            scheme=args.scheme,
            budget=args.budget,
            goal=args.goal,
            block_size=args.block_size,
            float_layers=args.float_layer,
            shapes=dict(args.dim),
            backends=args.backends,
            threads=args.threads,
            device=args.device,
            progress=progress,
        )
        progress(1, f"writing {args.output.name}")
        small.save(args.output)
    note(f"wrote {args.output}")
    return Result(str(small.report), small.report.to_dict() | {"file_bytes": args.output.stat().st_size})


def budget(text: str) -> float | None:
    return None if text == "none" else float(text)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (x for x in path.rglob("*") if x.suffix.lower() in _SUFFIXES and x.is_file())
    if not (files := sorted(x for x in found if not any(part[0] == "." for part in x.relative_to(path).parts))):
        raise rb.InputError(f"the folder {path} has no .npz or .npy file, and no image")
    return files


@dataclass(frozen=True)
class _Samples:
    """Each file is read when its turn comes."""

    network: rb.Network
    files: Sequence[Path]
    args: Namespace

    def __length_hint__(self) -> int:
        return len(self.files) if len(self.files) > 1 else NotImplemented

    def __iter__(self) -> Iterator[Mapping[str, NDArray]]:
        for number, file in enumerate(self.files):
            words = Namespace(**vars(self.args), inputs=[str(file)], shape=[], seed=None)
            try:
                # How an image is read is said once.
                with redirect_stderr(StringIO()) if number else nullcontext():
                    arrays, _ = inputs.gather(self.network, words)
                for sample in self._split(arrays):
                    self.network.check_inputs(inputs.types({**self.network.defaults, **sample}))
                    yield sample
            except rb.InputError as error:
                raise rb.InputError(f"{file}: {error}") from None

    def _split(self, arrays: Mapping[str, NDArray]) -> Iterator[Mapping[str, NDArray]]:
        """Arrays with one more axis than the inputs have, or with a batch, hold a sample in each row."""
        specs = [(spec, arrays[spec.name]) for spec in self.network.inputs if spec.name in arrays]
        count, *others = {x.shape[0] if x.ndim else 0 for x in arrays.values()} or {0}
        is_stacked = all(spec.shape is not None and spec.admits(x.shape[1:]) for spec, x in specs)
        is_batch = all(x.ndim > 1 and spec.admits(x[:1].shape) for spec, x in specs)
        if others or not count or not (is_stacked or is_batch):
            yield arrays
            return
        for row in range(count):
            yield {name: x[row, ...] if is_stacked else x[row : row + 1] for name, x in arrays.items()}
