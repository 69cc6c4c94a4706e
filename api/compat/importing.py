"""The import hook by which the other engines' modules lead to ours."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rabbet.graph import Error

VERSIONS = {"onnxruntime": "1.32.0", "ai_edge_litert": "2.4.1", "tflite_runtime": "2.14.0"}
"""The releases whose interfaces we follow."""

_ORT, _LITERT = "rabbet.compat.onnxruntime", "rabbet.compat.litert"
_ALIASES = {
    "onnxruntime": _ORT,
    "onnxruntime.capi": f"{_ORT}.capi",
    "onnxruntime.capi._pybind_state": f"{_ORT}.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_pybind11_state": f"{_ORT}.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_inference_collection": f"{_ORT}.capi.onnxruntime_pybind11_state",
    "ai_edge_litert.interpreter": _LITERT,
    "tflite_runtime.interpreter": _LITERT,
}
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
"""ONNX Runtime's subpackages that hold no engine. They stay its own, and the sessions that they open are ours."""
_SPARES = {"onnxruntime.transformers.io_binding_helper": f"{_ORT}.type_helper"}
"""What packages need of those tools in order to run a model at all, for when ONNX Runtime is not installed."""


class AlreadyImportedError(Error, RuntimeError):
    """`install` came after the real engine was imported."""


def install() -> None:
    """From now on, `onnxruntime` and LiteRT's `interpreter` are rabbet's in this process. A second call does nothing.

    Raises `AlreadyImportedError`, and changes nothing, if a real one has been imported: its users would keep it.
    """
    if _Finder in map(type, sys.meta_path):
        return
    for name in _ALIASES:
        if sys.modules.get(name) is not None:
            raise AlreadyImportedError(
                f"{name} is already imported, so rabbet cannot take its place; call rabbet.compat.install() before "
                "importing it or any package that uses it, or start the program with `python -m rabbet.compat`"
            )
    sys.meta_path.insert(0, _Finder())
    sys.meta_path.append(_Distributions())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, tool = name.partition(".")
        if name in _ALIASES:
            return ModuleSpec(name, _Alias(_ALIASES[name]), origin=_ALIASES[name])
        if name in VERSIONS:
            # The real folder stays on the package's path, for the schema that our importer reads.
            return _package(name, _real_folders(name) if name == "ai_edge_litert" else [])
        if name == "ai_edge_litert.compiled_model":
            raise ImportError(f"{name} would run on LiteRT; rabbet stands in for its Interpreter alone", name=name)
        if package != "onnxruntime":
            return None
        if folders := _real_folders(package):
            return PathFinder.find_spec(name, folders) if tool in _TOOLS else None
        if name in _SPARES:
            return ModuleSpec(name, _Alias(_SPARES[name]), origin=_SPARES[name])
        return _package(name, []) if any(spare.startswith(f"{name}.") for spare in _SPARES) else None


class _Alias(Loader):
    """Puts one of our modules under another name."""

    def __init__(self, ours: str) -> None:
        self._ours = ours

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = ours = import_module(self._ours)
        if self._ours == _ORT:
            # `from onnxruntime import quantization` would look for that under our name.
            vars(ours)["__getattr__"] = _tool


def _tool(name: str) -> ModuleType:
    if name not in _TOOLS or not _real_folders("onnxruntime"):
        raise AttributeError(f"rabbet's onnxruntime has no attribute {name!r}")
    return import_module(f"onnxruntime.{name}")


class _Package(Loader):
    """Makes a package that only holds submodules."""

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in VERSIONS:
            vars(module)["__version__"] = VERSIONS[module.__name__]


def _package(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, _Package(), origin=__name__)
    spec.submodule_search_locations = folders
    return spec


def _real_folders(package: str) -> list[str]:
    """Where the real package is installed, if it is."""
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if not isinstance(finder, _Finder))
    return next((list(spec.submodule_search_locations or ()) for spec in specs if spec is not None), [])


class _Distributions(metadata.DistributionFinder):
    """Answers for an engine that is not installed, as packages ask `importlib.metadata` before they import one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if (name := (context and context.name) or "").lower().replace("-", "_") in VERSIONS:
            yield _Distribution(name)


class _Distribution(metadata.Distribution):
    def __init__(self, name: str) -> None:
        version = VERSIONS[name.lower().replace("-", "_")]
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: rabbet, in its place\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
