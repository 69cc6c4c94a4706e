"""Loading a model file, whose format is told from its first bytes."""

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from rabbet.frontend.network import Network
from rabbet.graph import Error, ModelError, limits

# What people often have in place of the model that they meant to download.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    b"<!doctype html": "a web page, not a model; download the raw file instead",
    b"<html": "a web page, not a model; download the raw file instead",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x89hdf": "an HDF5 file; convert the model to ONNX or TFLite",
    b"gguf": "a GGUF file; rabbet loads ONNX, TFLite and .rabbet files",
}


def load(path: str | PathLike[str], **options: Any) -> Network:
    """The network in an ONNX, TFLite or `.rabbet` file. For a TFLite file, `signature=` picks one of several."""
    path = Path(path)
    with limits.held_to(limits.Allowance()):
        importer = import_module(f"rabbet.frontend.{(kind := _importer(path))}")
        try:
            network: Network = importer.load(*([path.read_bytes()] if kind == "tflite" else []), path, **options)
        except Error as error:
            raise (type(error)(f"{path}: {error}") if kind == "tflite" else error) from None
    return network


def _importer(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; give the path of a model file") from None
    if not head:
        raise ModelError(f"{path} is empty; download or export the model again")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK"):
        return "archive"
    for start, problem in _IMPOSTORS.items():
        if head.lstrip().lower().startswith(start):
            raise ModelError(f"{path} is {problem}")
    # ONNX has no signature of its own.
    return "onnx"
