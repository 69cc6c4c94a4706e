"""Tensor types, nodes and graphs, and the primitives that every layer is made of."""

from rabbet.graph import attributes, dims, dtypes, limits, masks, primitives, shape_arithmetic
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.errors import (
    BackendUnavailableError,
    Error,
    InputError,
    MemoryImportError,
    ModelError,
    QueueFullError,
    ShapeError,
    UnsupportedError,
)
from rabbet.graph.ir import Graph, Node, Value, constant, fingerprint, is_foldable, opaque, weight
from rabbet.graph.ops import Composite, Kind, Op, Primitive, require, require_fit
from rabbet.graph.origin import Layer, origin
from rabbet.graph.program import Program, Role
from rabbet.graph.types import Quantization, Shape, Spec, TensorType

__all__ = [
    "BackendUnavailableError", "Composite", "DType", "Error", "Graph", "InputError", "Kind", "Layer",
    "MemoryImportError", "ModelError", "NDArray", "Node", "Op", "Primitive", "Program", "Quantization",
    "QueueFullError", "Role", "Shape", "ShapeError", "Spec", "TensorType", "UnsupportedError", "Value", "attributes",
    "constant", "dims", "dtypes", "fingerprint", "is_foldable", "limits", "masks", "opaque", "origin", "primitives",
    "require", "require_fit", "shape_arithmetic", "weight",
]  # fmt: skip
