"""Linux's leave to use AMX. Its registers are large, so a process that has not asked for them dies on first use."""

import ctypes
from functools import cache

AMX_FEATURES = frozenset({"amx-tile", "amx-int8", "amx-bf16"})

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def may_use_amx() -> bool:
    """Ask, for all threads and for forked children. Linux refuses before 5.16, or if a signal stack is too small."""
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))
