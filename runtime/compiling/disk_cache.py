"""The compile cache: a private folder of checksummed entries, bounded in size and shared between processes."""

import hashlib
import os
import struct
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from rabbet.backends.host import HOST
from rabbet.graph import InputError, NDArray, fingerprint
from rabbet.runtime.memory.mapping import mapped

KINDS = ("plans", "kernels", "weights")
DEFAULT_LIMIT_MB = 4096

_HEADER = struct.Struct("<32sQI20x")
"""The entry's name, so that a misplaced file is not believed; the payload's length; and its checksum."""
_ABANDONED_AFTER_SECONDS = 3600
_MAPPED_FROM, _WORDS_A_SUM = 128 << 10, 512

_room: Counter[tuple[Path, int]] = Counter()
"""For a folder and its limit, the bytes that this process may write before it measures the folder again."""


def cache_root() -> Path:
    return Path(os.environ.get("RABBET_CACHE_DIR") or platformdirs.user_cache_dir("rabbet")).expanduser().absolute()


@cache
def source_fingerprint() -> str:
    """Of rabbet's own code, which decides what everything in the cache means."""
    from rabbet import backends, frontend, graph, lowering, runtime

    digest = hashlib.sha256()
    for package in (graph, frontend, lowering, backends, runtime):
        for folder, inner, names in os.walk(package.__path__[0]):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Usage:
    entries: int
    bytes: int


class Cache:
    """A fault of the disk is no error here: what cannot be read, or was not written, is built again."""

    def __init__(self) -> None:
        self.folder = cache_root() / "compiled"
        megabytes = os.environ.get("RABBET_CACHE_MB") or str(DEFAULT_LIMIT_MB)
        if not megabytes.isdecimal():
            raise InputError(f"RABBET_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
        self.limit = int(megabytes) << 20

    def get(self, key: str) -> bytes | None:
        data = self.read("kernels", key)
        return None if data is None else data.tobytes()

    def put(self, key: str, data: bytes) -> None:
        self.write("kernels", key, data)

    def read(self, kind: str, key: str) -> NDArray | None:
        """An entry's bytes, aligned; None if it is missing or damaged."""
        path = self._path(kind, key)
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                name, length, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
                if _is_private(status) and name == path.name.encode() and length == status.st_size - _HEADER.size:
                    # An entry is only ever replaced whole, so its pages can be the process's own.
                    is_mapped = length >= _MAPPED_FROM
                    data = mapped(file.fileno(), status.st_size)[_HEADER.size :] if is_mapped else HOST.allocate(length)
                    if (is_mapped or file.readinto(data.data) == length) and _checksum(data.data) == checksum:
                        self.touch(kind, key)
                        return data
            path.unlink()
        except OSError:
            pass
        return None

    def touch(self, kind: str, key: str) -> bool:
        """Mark an entry as just used. False if there is none."""
        try:
            os.utime(self._path(kind, key))
        except OSError:
            return False
        return True

    def write(self, kind: str, key: str, data: bytes | memoryview) -> None:
        path, size = self._path(kind, key), _HEADER.size + len(data)
        if size > self.limit:
            return
        with suppress(OSError):
            for folder in (self.folder.parent, self.folder, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            place = (self.folder, self.limit)
            _room[place] = (_room[place] if size <= _room[place] else self._make_room(size)) - size
            write_atomically(path, _HEADER.pack(path.name.encode(), len(data), _checksum(data)), data)

    def usage(self) -> dict[str, Usage]:
        """What the cache holds, by kind."""
        sizes = {kind: [status.st_size for _, status in self._files(kind)] for kind in KINDS}
        return {kind: Usage(len(found), sum(found)) for kind, found in sizes.items()}

    def clear(self) -> None:
        """Remove every entry. Tuning records are not entries."""
        for path, _ in self._files(*KINDS):
            path.unlink(missing_ok=True)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / fingerprint(source_fingerprint(), key)

    def _files(self, *kinds: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in (path for kind in kinds for path in (self.folder / kind).glob("*")):
            with suppress(FileNotFoundError):
                yield path, path.stat()

    def _make_room(self, size: int) -> int:
        """Drop the entries that were used longest ago, and what killed writers left. Gives the room to count on."""
        files = sorted(self._files(*KINDS), key=lambda file: file[1].st_mtime)
        held, margin = sum(status.st_size for _, status in files), self.limit // 16
        for path, status in files:
            abandoned = path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            if abandoned or held + size + margin > self.limit:
                path.unlink(missing_ok=True)
                held -= status.st_size
        return min(size + margin, self.limit - held)


def _checksum(data: bytes | memoryview) -> int:
    """A CRC of each page's sum, which takes as long as reading them."""
    pages = len(data) // (8 * _WORDS_A_SUM) if len(data) >= _MAPPED_FROM else 0
    words = np.frombuffer(data, np.uint64, pages * _WORDS_A_SUM).reshape(pages, _WORDS_A_SUM)
    return zlib.crc32(data[words.nbytes :], zlib.crc32(words.sum(axis=1).data))


def write_atomically(path: Path, *parts: bytes | memoryview, durable: bool = False) -> None:
    """Readers see the old file or the new one, whatever happens to the writer; if `durable`, to the machine too."""
    descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Entries are code, so one that somebody else could have written is not loaded."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
