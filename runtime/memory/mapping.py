"""Host memory that comes a page at a time, as it is used."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np

from rabbet.graph import NDArray, TensorType

# Python's `mmap` would hold a descriptor for each of a model's hundreds of weights.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def mapped(descriptor: int, size: int) -> NDArray:
    """A file's bytes. All processes share their pages, and writing to the array does not change the file."""
    address = _LIBC.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, _LIBC.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(pages), np.uint8)


def sparse(type: TensorType) -> NDArray:
    """Zeros that take memory only where they are written. NumPy's large arrays come in pages of megabytes."""
    try:
        pages = mmap.mmap(-1, max(type.nbytes, 1), mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"there is no memory for {type}") from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(type.shape, type.dtype, pages)
