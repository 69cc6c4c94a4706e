"""TFLite's operators. Each module adds its own to the table."""

from rabbet.frontend.tflite.operators import (
    control,
    custom,
    detection,
    elementwise,
    indexing,
    products,
    random,
    random_bits,
    recurrent,
    reductions,
    rotation,
    shapes,
    spatial,
    stablehlo,
)

__all__ = [
    "control", "custom", "detection", "elementwise", "indexing", "products", "random", "random_bits", "recurrent",
    "reductions", "rotation", "shapes", "spatial", "stablehlo",
]  # fmt: skip
