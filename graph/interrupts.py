"""Holding back Ctrl-C during work that cannot be left half done."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect after the block. A native library whose import was cut short cannot be imported again."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def import_whole(name: str) -> ModuleType:
    """A module that is imported on first use, and is never left half imported."""
    if name in sys.modules:
        return import_module(name)
    with uninterrupted():
        return import_module(name)
