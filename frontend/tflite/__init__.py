"""The TFLite importer."""

from rabbet.frontend.tflite import operators as operators
from rabbet.frontend.tflite.importer import load
from rabbet.frontend.tflite.table import OPERATORS

__all__ = ["OPERATORS", "load"]
