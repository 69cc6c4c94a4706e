"""Loading a model, whose format is told from its first bytes."""

import sys
from typing import Any

from rabbet.frontend.network import Network
from rabbet.frontend.sources import Source
from rabbet.frontend.stored import LARGE_FILE, WeightFile
from rabbet.graph import limits, require
from rabbet.graph.interrupts import import_whole

# What people often have in place of the model that they meant to download.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    b"<!doctype html": "a web page, not a model; download the raw file instead",
    b"<html": "a web page, not a model; download the raw file instead",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x89hdf": "an HDF5 file; convert the model to ONNX or TFLite",
    b"gguf": "a GGUF file; rabbet loads ONNX, TFLite and .rabbet files",
}


def load(path: Any, *, signature: str | None = None) -> Network:
    """The network in an ONNX, TFLite or `.rabbet` file.

    Args:
        path: The file's path, or `hf://OWNER/REPO[@REVISION]/FILE` on the Hugging Face hub. Or the model itself: bytes
            or any other buffer, a binary file object, or an `onnx.ModelProto`.
        signature: Which of a TFLite file's signatures to load.
    """
    with limits.held_to(limits.Allowance()):
        # Whoever has a proto has imported its package.
        if "onnx" in sys.modules and isinstance(path, sys.modules["onnx"].ModelProto):
            from rabbet.frontend.onnx import from_proto

            require(signature is None, "the ModelProto has no signatures; only TFLite files do")
            return from_proto(path)
        source = Source.of(path)
        head = source.read(256)
        if head[4:8] == b"TFL3":
            network: Network = import_whole("rabbet.frontend.tflite").load(source, signature)
        else:
            importer = _importer(head, source.name)
            require(signature is None, f"{source.name} has no signatures; only TFLite files do")
            network = _load_onnx(source) if importer == "onnx" else import_whole("rabbet.frontend.archive").load(source)
    if source.path is not None:
        network.files = (source.path.absolute(), *network.files)
    return network


def _load_onnx(source: Source) -> Any:
    """A large file is opened first, so that its digest is found while the importer is being imported."""
    path = source.path if source.contents is None else None
    own = WeightFile(path) if path and path.stat().st_size >= LARGE_FILE else None
    return import_whole("rabbet.frontend.onnx").load(source, own)


def _importer(head: bytes, name: str) -> str:
    require(head, f"{name} is empty; download or export the model again")
    if head.startswith(b"PK"):
        return "archive"
    for start, problem in _IMPOSTORS.items():
        require(not head.lstrip().lower().startswith(start), f"{name} is {problem}")
    # ONNX has no signature of its own.
    return "onnx"
