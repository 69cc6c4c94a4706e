"""The `.rabbet` file: a network's graph, as a zip file of one JSON manifest and the tensors' bytes.

It holds no pickle and no code, and every later release must open it. docs/file-format.md describes it.
"""

from rabbet.frontend.archive.reading import load
from rabbet.frontend.archive.writing import save

__all__ = ["load", "save"]
