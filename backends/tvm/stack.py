"""TVM, imported so that it leaves the host program as it was."""

import sys
from threading import get_ident

from rabbet.graph.interrupts import uninterrupted


class _HidingTorch:
    """An import hook for one thread. TVM imports PyTorch if it can, which takes seconds and 600 MB."""

    def __init__(self) -> None:
        self._thread = get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and get_ident() == self._thread:
            raise ModuleNotFoundError("rabbet does not need TVM to know PyTorch", name=name)


with uninterrupted():
    _excepthook, _hook = sys.excepthook, _HidingTorch()
    # New lists, as another thread may be going through the old one.
    sys.meta_path = [_hook, *sys.meta_path]
    try:
        import tvm
        import tvm_ffi
        from tvm import ir, tirx
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _hook]
        # TVM installs a hook that ends every multiprocessing child on an uncaught exception.
        sys.excepthook = _excepthook

__all__ = ["ir", "tirx", "tvm", "tvm_ffi"]
