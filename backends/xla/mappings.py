"""The process's memory mappings. An executable takes a few for each of its kernels, and XLA hangs when none is left."""

import sys
from pathlib import Path

# The rest is for the next executable, and for the host program.
_SHARE = 0.5


def limit() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def in_use() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def are_scarce() -> bool:
    return sys.platform == "linux" and in_use() > _SHARE * limit()
