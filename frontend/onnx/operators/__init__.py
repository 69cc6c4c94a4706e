"""ONNX's operators, by family. Importing a module enters its operators in the table."""

from rabbet.frontend.onnx.operators import (
    activations,
    arithmetic,
    casts,
    convolution,
    indexing,
    normalization,
    products,
    reductions,
    shapes,
)

__all__ = [
    "activations", "arithmetic", "casts", "convolution", "indexing", "normalization", "products", "reductions", "shapes",
]  # fmt: skip
