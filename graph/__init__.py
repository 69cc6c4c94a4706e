"""Tensor types, nodes and graphs, and the primitives that every layer is made of."""

from rabbet.graph import dtypes, primitives
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.errors import (
    BackendUnavailableError,
    Error,
    InputError,
    MemoryImportError,
    ModelError,
    UnsupportedError,
)
from rabbet.graph.ir import Composite, Graph, Kind, Node, Op, Primitive, Value, constant, fingerprint, require, weight
from rabbet.graph.origin import Layer, origin
from rabbet.graph.program import Program
from rabbet.graph.types import Quantization, Shape, Spec, TensorType

__all__ = [
    "BackendUnavailableError", "Composite", "DType", "Error", "Graph", "InputError", "Kind", "Layer",
    "MemoryImportError", "ModelError", "NDArray", "Node", "Op", "Primitive", "Program", "Quantization", "Shape",
    "Spec", "TensorType", "UnsupportedError", "Value", "constant", "dtypes", "fingerprint", "origin", "primitives",
    "require", "weight",
]  # fmt: skip
