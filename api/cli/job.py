"""What the commands that take a model share: their options, and getting from those to a model and its inputs."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import rabbet as rb
from rabbet.cli import inputs
from rabbet.cli.terminal import working
from rabbet.graph import NDArray
from rabbet.lowering.options import Precision

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [INPUT ...] [options]"
    parser.add_argument("model", metavar="MODEL", help="an ONNX, TFLite or .rabbet file, or hf://OWNER/REPO/FILE")
    inputs.add_arguments(parser)
    add = parser.add_argument_group("compiling").add_argument
    add_device_arguments(add)
    add("--float32-layer", action="append", default=[], metavar="LAYER", help="keep this layer in float32; repeatable")
    add("--no-fusion", action="store_true", help="give each node a kernel of its own")
    add("--no-optimize", action="store_true", help="leave out the rewrites that only make a model faster")
    add("--signature", help="which of a TFLite file's signatures to use")


def add_device_arguments(add: Callable[..., object]) -> None:
    add("-b", "--backends", type=names, metavar="A,B", help="these backends and no others, in order of preference")
    add("--precision", choices=get_args(Precision), default="float32", help="default: float32")
    add("--threads", type=count, metavar="N", help="for tvm-cpu; default: one for each core")
    add("--device", type=device, help="a CUDA device's number, or PLATFORM:DEVICE for OpenCL")


@dataclass(frozen=True)
class Job:
    args: Namespace
    network: rb.Network
    inputs: dict[str, NDArray]

    @classmethod
    def load(cls, args: Namespace) -> "Job":
        with working(f"loading {Path(args.model).name}"):
            network = rb.load(args.model, signature=args.signature or None)
        arrays, files = inputs.gather(network, args)
        refuse_overwriting([*network.files, *files], args)
        return cls(args, network, arrays)

    @property
    def title(self) -> str:
        return Path(self.args.model).name

    def compile(self, backends: Sequence[str] | None = None, keep: Sequence[str] = ()) -> rb.Model:
        """The model, with its plan for these inputs made."""
        args = self.args
        self.network.check_inputs(inputs.types({**self.network.defaults, **self.inputs}))
        with working(f"compiling {self.title}"):
            model = rb.compile(
                self.network,
                backends or args.backends,
                shapes=dict(args.dim),
                precision=args.precision,
                threads=args.threads,
                device=args.device,
                float32_layers=args.float32_layer,
                fusion=not args.no_fusion,
                keep=keep,
                optimize=not args.no_optimize,
            )
            model.explain(self.inputs)
        return model


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def seconds(text: str) -> float:
    """A time such as 90, 90s, 5m or 1h."""
    unit = _SECONDS.get(text[-1:])
    return amount(text) if unit is None else amount(text[:-1]) * unit


class Destination(type(Path())):  # type: ignore[misc]
    """A file that a command writes. Any other path among its arguments is one that it reads."""


def destination(text: str) -> Destination:
    """A file to write. A mistake in it is found now, not after a long compile."""
    path = Destination(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"{text} is a folder" if path.is_dir() else f"there is no folder {path.parent}")
    return path


def refuse_overwriting(read: Sequence[Path], args: Namespace) -> None:
    paths = [x for x in vars(args).values() if isinstance(x, Path)]
    taken = dict.fromkeys([*read, *(x for x in paths if not isinstance(x, Destination))], "reads")
    for path in (x for x in paths if isinstance(x, Destination) and not x.is_char_device()):
        for other, use in taken.items():
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise rb.InputError(
                    f"writing {path} would destroy {other}, which this command {use}; name another file"
                )
        taken[path] = "also writes"


def device(text: str) -> int | str:
    return int(text) if text.isdecimal() else text
