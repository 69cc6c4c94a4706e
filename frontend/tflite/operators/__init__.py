"""TFLite's operators. Each module adds its own to the table."""

from rabbet.frontend.tflite.operators import (
    control,
    custom,
    detection,
    elementwise,
    indexing,
    products,
    recurrent,
    reductions,
    shapes,
    spatial,
)

__all__ = [
    "control", "custom", "detection", "elementwise", "indexing", "products", "recurrent", "reductions", "shapes",
    "spatial",
]  # fmt: skip
