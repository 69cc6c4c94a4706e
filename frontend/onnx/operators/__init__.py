"""ONNX's operators, by family. Importing a module enters its operators in the table."""

# ruff: noqa: F401
from rabbet.frontend.onnx.operators import (
    activations,
    arithmetic,
    attention,
    casts,
    control,
    convolution,
    detection,
    experimental,
    fused,
    fused_attention,
    grouped_attention,
    indexing,
    normalization,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    spectra,
)
