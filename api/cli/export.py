"""Compile a model ahead, into a library that needs neither rabbet nor a compiler.

rabbet export model.tflite -o build
rabbet export model.tflite -o build --target cortex-a76 --name classifier
rabbet export encoder.onnx -o build --dim batch_size=1 --dim sequence_length=1..256
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from textwrap import shorten
from typing import Any, get_args

import rabbet as rb
from rabbet.cli import inputs, job
from rabbet.cli.terminal import Result, working
from rabbet.graph import NDArray
from rabbet.lowering.options import Precision
from rabbet.runtime.inspecting.report.text import printable_lines


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o FOLDER [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX, TFLite or .rabbet file, or hf://OWNER/REPO/FILE")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="for libmodel.so, model.h and model.py")
    add("--target", default="host", help="host, x86-64-v2 to -v4, or an Arm core such as cortex-a76; default: host")
    add("--name", default="model", help='what stands for "model" in the names of files and functions')
    inputs.add_sizes(add := parser.add_argument_group("sizes").add_argument)
    add("--example", action="append", default=[], metavar="FILE", help="a call that must have a plan; repeatable")
    add = parser.add_argument_group("compiling").add_argument
    add("--precision", choices=get_args(Precision), default="float32", help="default: float32")
    add("--float32-layer", action="append", default=[], metavar="LAYER", help="keep this layer in float32; repeatable")
    add("--threads", type=job.count, metavar="N", help="how many to divide the work for; a caller may choose others")
    add("--signature", help="which of a TFLite file's signatures to use")


def execute(args: Namespace) -> Result:
    with working(f"exporting {Path(args.model).name}"):
        network = rb.load(args.model, signature=args.signature or None)
        shapes: dict[str, Any] = dict(args.shape)
        if (unnamed := shapes.pop("", None)) is not None:
            shapes = {x.name: unnamed for x in network.inputs if not x.is_fixed} | shapes
        result = rb.export(
            network,
            args.output,
            target=args.target,
            name=args.name,
            shapes=shapes | dict(args.dim),
            examples=[_example(network, file) for file in args.example],
            precision=args.precision,
            threads=args.threads,
            float32_layers=args.float32_layer,
        )
    sizes = {str(x): x.stat().st_size for x in (result.library, result.header, result.module)}
    lines = [
        *(f"wrote {path} ({size:,} bytes)" for path, size in sizes.items()),
        f"for {result.processor}, needing {', '.join(result.features) or 'no further instructions'}",
        *(f"plan {n} serves {shorten(', '.join(x), 200) or 'any sizes'}" for n, x in enumerate(result.plans, 1)),
    ]
    data = {name: getattr(result, name) for name in ("processor", "features", "weight_bytes", "plans")}
    return Result(printable_lines("\n".join(lines)), {"files": sizes, **data})


def _example(network: rb.Network, file: str) -> dict[str, NDArray]:
    """Read as the other commands read an input."""
    inputs.add_arguments(parser := ArgumentParser())
    return inputs.gather(network, parser.parse_args(["--", file]))[0]
