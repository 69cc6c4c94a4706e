"""Mapping a file into memory. Python's `mmap` would hold a descriptor for each of a model's hundreds of weights."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from rabbet.graph import NDArray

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
