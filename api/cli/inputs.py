"""A command's inputs: read from files, written as numbers, or made from a seed."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from zipfile import BadZipFile
from zlib import error as DeflateError

import numpy as np

from rabbet import Network
from rabbet.cli import images, stored_values
from rabbet.cli.terminal import note
from rabbet.graph import InputError, NDArray, Shape, Spec, TensorType, dtypes

_MOST_ELEMENTS = 1 << 31
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_RANGE = re.compile(r"(\d+)(?:\.\.(\d+)(?::(\d+))?)?")
_POSITIONAL_KEY = re.compile(r"(?:arr_|in)(\d+)")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="[NAME=]FILE (.npy, .npz or an image) or NAME=NUMBER; with none, inputs are made from a seed",
    )
    add = parser.add_argument_group("inputs").add_argument
    add_sizes(add)
    add("--seed", type=_natural, metavar="N", help="make the inputs that are not given from this seed")
    images.add_arguments(add)


def add_sizes(add: Callable[..., object]) -> None:
    add("--shape", type=_shape, action="append", default=[], metavar="[NAME=]1x128", help="for open dimensions")
    add(
        "--dim",
        type=dimension,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a dimension's size, or its range: 4..256",
    )


def gather(
    network: Network, args: Namespace, drawing: np.random.Generator | None = None
) -> tuple[dict[str, NDArray], list[Path]]:
    """The inputs by name, and the files that they were read from. A dimension with a range has its greatest size.

    `drawing` gives other inputs each time: it picks the sizes, and makes the inputs that are not given.
    """
    sizes = {name: allowed[-1 if drawing is None else drawing.integers(len(allowed))] for name, allowed in args.dim}
    specs = {spec.name: spec for spec in (*network.inputs, *network.overridable)}
    sized = {name: _sized(spec, dict(args.shape), sizes) for name, spec in specs.items()}
    _check_names("input", [name for name, _ in args.shape if name], list(specs))
    dimensions = {n: None for spec in specs.values() for n in spec.shape or () if isinstance(n, str)}
    _check_names("dimension", [name for name, _ in args.dim], list(dimensions))

    arrays: dict[str, NDArray] = {}
    files: list[Path] = []
    for word in args.inputs:
        unfilled = [spec.name for spec in network.inputs if spec.name not in arrays]
        for name, array in _read(word, sized, unfilled, args, files).items():
            if name in arrays:
                raise InputError(f"input {name!r} was given twice")
            arrays[name] = stored_values.for_input(array, specs[name])
    missing = [x.name for x in network.inputs if x.name not in arrays and x.name not in network.defaults]
    if missing and args.inputs and args.seed is None:
        raise InputError(f"input {missing[0]!r} {specs[missing[0]]} is missing; give it, or have it made with --seed 0")
    generator = drawing or np.random.default_rng(args.seed or 0)
    for name in missing:
        arrays[name] = array = _random(sized[name], generator)
        if drawing is None:
            note(f"input {name!r}: random {TensorType(array.shape, array.dtype)}, from seed {args.seed or 0}")
    return arrays, files


def types(arrays: Mapping[str, NDArray]) -> dict[str, TensorType]:
    return {name: TensorType(x.shape, x.dtype.newbyteorder("=")) for name, x in arrays.items()}


def _check_names(kind: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"the model has no {kind} {unknown[0]!r}; it has {', '.join(map(repr, known)) or 'none'}")


def _sized(spec: Spec, shapes: Mapping[str, Shape], dimensions: Mapping[str, int]) -> Spec:
    """The spec with the sizes that options give. A shape without a name is for every input that needs one."""
    if (shape := shapes.get(spec.name, None if spec.is_fixed else shapes.get(""))) is not None:
        if not spec.admits(shape):
            raise InputError(f"input {spec.name!r} cannot have shape {shape}: the model takes {spec}")
        return Spec(spec.name, shape, spec.dtype, spec.quantization)
    extents = spec.shape and tuple(dimensions.get(n, n) if isinstance(n, str) else n for n in spec.shape)
    return Spec(spec.name, extents, spec.dtype, spec.quantization)


def _read(
    word: str, specs: Mapping[str, Spec], unfilled: Sequence[str], args: Namespace, files: list[Path]
) -> dict[str, NDArray]:
    """The inputs that one argument gives. A file without a name is for the next input that has none yet."""
    name = max((name for name in specs if word.startswith(f"{name}=")), key=len, default=None)
    text = word if name is None else word[len(name) + 1 :]
    if name is None and "=" in word and not Path(word).exists():
        _check_names("input", [word.partition("=")[0]], list(specs))
    if name is not None and _NUMBER.fullmatch(text):
        return {name: _number(text, specs[name])}
    files.append(path := Path(text).expanduser())
    content = _load(path)
    if isinstance(content, dict):
        if name is None:
            return _by_input(content, list(specs))
        if name not in content and len(content) != 1:
            raise InputError(f"{path} has no array {name!r}; it holds {', '.join(map(repr, content))}")
        return {name: content.get(name, next(iter(content.values())))}
    if name is None and not unfilled:
        raise InputError(f"{path} is one input too many; the model takes {', '.join(map(repr, specs))}")
    name = unfilled[0] if name is None else name
    return {name: images.read(path, specs[name], args) if content is None else content}


def _load(path: Path) -> NDArray | dict[str, NDArray] | None:
    """What a NumPy file holds; None for a file of another kind."""
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                return None
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {key: np.asarray(content[key]) for key in content}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, SyntaxError, BadZipFile, DeflateError) as error:
        raise InputError(f"{path} is not a readable .npy or .npz file: {error}") from None


def _by_input(arrays: dict[str, NDArray], names: list[str]) -> dict[str, NDArray]:
    """An .npz file's arrays go by name; or in order, if they are only numbered, as by `np.savez(file, a, b)`."""
    numbers = [_POSITIONAL_KEY.fullmatch(key) for key in arrays if key not in names]
    if len(numbers) == len(arrays) and all(match and int(match[1]) < len(names) for match in numbers):
        return {names[int(match[1])]: arrays[match[0]] for match in numbers if match}
    _check_names("input", list(arrays), names)
    return arrays


def _number(text: str, spec: Spec) -> NDArray:
    dtype = dtypes.float32 if spec.dtype is None or spec.quantization else spec.dtype
    try:
        return np.full(_extents(spec), np.array(int(text) if dtype.kind in "iub" else float(text), dtype))
    except (ValueError, OverflowError):
        raise InputError(f"input {spec.name!r} is {dtype}, and cannot hold {text}") from None


def _extents(spec: Spec) -> Shape:
    """An open first dimension is taken to be a batch of one. No other is guessed."""
    if spec.shape is None or not all(isinstance(n, int) for n in spec.shape[1:]):
        named = [n for n in (spec.shape or ())[1:] if isinstance(n, str)]
        option = f"--dim {named[0]}=N or " if named else ""
        raise InputError(f"input {spec.name!r} is {spec}; give its sizes with {option}--shape {spec.name}=AxBx...")
    shape = tuple(n if isinstance(n, int) else 1 for n in spec.shape)
    if prod(shape) > _MOST_ELEMENTS:
        raise InputError(f"input {spec.name!r} of shape {shape} is too large to make")
    return shape


def _random(spec: Spec, generator: np.random.Generator) -> NDArray:
    shape, dtype = _extents(spec), dtypes.float32 if spec.dtype is None else spec.dtype
    if dtype.kind not in "iub":
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    # Wide integers are usually indices or masks, for which only 0 and 1 are sure to be in range.
    low, high = dtypes.extremes(dtype) if dtype.itemsize == 1 or spec.quantization else (0, 1)
    return np.asarray(generator.integers(low, high, shape, dtype, endpoint=True))


def _natural(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _shape(text: str) -> tuple[str, Shape]:
    name, _, extents = text.rpartition("=")
    return name, tuple(map(_natural, re.split("[x,]", extents) if extents else ()))


def dimension(text: str) -> tuple[str, range]:
    name, _, sizes = text.rpartition("=")
    if (match := _RANGE.fullmatch(sizes.strip())) is None:
        raise ArgumentTypeError(f"{sizes!r} is not a whole number from 0 up, nor a range such as 4..256 or 32..960:32")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if first > last or not step:
        raise ArgumentTypeError(f"the range {sizes} is empty")
    return name, range(first, last + 1, step)
