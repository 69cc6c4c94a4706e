"""rabbet behind the interfaces of ONNX Runtime and LiteRT, for code that was written for those.

>>> import rabbet.compat
>>> rabbet.compat.install()
>>> import onnxruntime  # is rabbet.compat.onnxruntime
"""

from rabbet.compat.importing import AlreadyImportedError, install

__all__ = ["AlreadyImportedError", "install"]
