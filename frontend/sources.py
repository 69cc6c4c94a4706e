"""Where a model comes from: a file, a buffer, or a repository on the Hugging Face hub."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rabbet.frontend import hub
from rabbet.graph import Error, ModelError, require


@dataclass(frozen=True)
class Source:
    """A model's bytes, and the place of any files that lie beside them."""

    name: str
    """What errors call it."""
    path: Path | None = None
    contents: bytes | None = None
    """None if they are to be read from `path`."""
    fetch: Callable[[str], object] | None = None
    """Downloads a file, by its path from the model's folder, to that place."""

    @classmethod
    def of(cls, given: Any) -> "Source":
        """From a path, an `hf://` address, a buffer or a binary file object."""
        if isinstance(given, str) and given.startswith(hub.SCHEME):
            path, fetch = hub.download(given)
            return cls(given, path, fetch=fetch)
        if isinstance(given, str | os.PathLike):
            return cls(str(path := Path(os.fsdecode(given))), path)
        if (contents := _bytes_of(given)) is not None:
            return cls("the buffer", contents=contents)
        require(
            hasattr(given, "read") and not isinstance(given, io.TextIOBase),
            f"rb.load takes a path, a buffer, a file in binary mode or an onnx.ModelProto, not {type(given).__name__}",
        )
        opened = _path_of(given)
        name = str(opened or "the file object")
        try:
            contents = _bytes_of(given.read())
        except (OSError, ValueError, EOFError) as error:
            raise ModelError(f"cannot read {name}: {error}") from None
        require(contents is not None, f"{name} gives no bytes; open it in binary mode")
        return cls(name, opened, contents)

    def open(self) -> BinaryIO:
        if self.contents is not None:
            return io.BytesIO(self.contents)
        assert self.path is not None
        return self.path.open("rb")

    def read(self, count: int = -1) -> bytes:
        """The first `count` bytes, or all."""
        try:
            with self.open() as file:
                return file.read(count)
        except OSError as error:
            raise ModelError(f"cannot read {self.name}: {error.strerror}; give the path of a model file") from None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Our errors that are raised inside start with the source's name."""
        try:
            yield
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None

    def beside(self, location: str) -> Path:
        """The file at a relative path that the model names. It cannot lead out of the model's folder."""
        if self.path is None:
            raise ModelError(f"its data is in another file, {location!r}; load the model by its path")
        leaves = f"{location!r} leaves the model's folder"
        require(not Path(location).is_absolute() and ".." not in Path(location).parts and "\0" not in location, leaves)
        if self.fetch is not None:
            self.fetch(location)
        file = self.path.parent / location
        is_inside = Path(os.path.realpath(file)).is_relative_to(self.path.parent.resolve())
        # In a download cache, the model and its data are both links into one folder of blobs.
        require(is_inside or (file.is_symlink() and hub.blob_of(file).parent == hub.blob_of(self.path).parent), leaves)
        return file


def _bytes_of(buffer: Any) -> bytes | None:
    """A buffer's contents, which its owner cannot change afterwards; None if it is no buffer."""
    if isinstance(buffer, bytes):
        return buffer
    try:
        with memoryview(buffer) as view:
            return view.tobytes()
    except (TypeError, ValueError):
        return None


def _path_of(file: Any) -> Path | None:
    """The path of an open file, if its name still leads to it."""
    try:
        path = Path(os.fsdecode(file.name))
        return path if path.is_file() and os.path.samestat(path.stat(), os.fstat(file.fileno())) else None
    except (AttributeError, TypeError, OSError, ValueError):
        return None
