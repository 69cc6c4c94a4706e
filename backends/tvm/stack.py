"""TVM, imported so that it leaves the host program as it was."""

import sys

_excepthook = sys.excepthook

import tvm  # noqa: E402
import tvm_ffi  # noqa: E402
from tvm import ir, tirx  # noqa: E402

# TVM installs a hook that ends every multiprocessing child on an uncaught exception.
sys.excepthook = _excepthook

__all__ = ["ir", "tirx", "tvm", "tvm_ffi"]
