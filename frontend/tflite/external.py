"""Weights that lie in files beside the model. The names of those files are not trusted."""

from pathlib import Path

import numpy as np
from blake3 import blake3

from rabbet.frontend.sources import Source
from rabbet.graph import ModelError, NDArray, require


class ExternalFiles:
    """The files that hold a model's external buffers. Each is read once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._contents: dict[Path, bytes] = {}

    def read(self, location: str, offset: int, length: int) -> NDArray:
        try:
            if (path := self._source.beside(location)) not in self._contents:
                require(
                    path.is_file(), f"its data is in {location!r}, which is missing; put that file beside the model"
                )
                self._contents[path] = path.read_bytes()
        except (OSError, RuntimeError) as error:  # The second is for links in a circle.
            raise ModelError(f"its data is in {location!r}, which cannot be read: {error}") from None
        require(offset + length <= len(self._contents[path]), f"{location!r} is too short; download it again")
        return np.frombuffer(self._contents[path], np.uint8)[offset : offset + length]

    def digests(self) -> tuple[str, ...]:
        """A hash of each file that was read."""
        return tuple(blake3(contents).hexdigest() for contents in self._contents.values())

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path.absolute() for path in self._contents)
