"""Weights that lie in files beside the model. The names of those files are not trusted."""

import hashlib
from pathlib import Path

import numpy as np

from rabbet.graph import ModelError, NDArray, require


class ExternalFiles:
    """The files that hold a model's external buffers. Each is read once."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._contents: dict[Path, bytes] = {}

    def read(self, location: str, offset: int, length: int) -> NDArray:
        try:
            if (path := self._find(location)) not in self._contents:
                self._contents[path] = path.read_bytes()
        except (OSError, RuntimeError) as error:  # The second is for links in a circle.
            raise ModelError(f"its data is in {location!r}, which cannot be read: {error}") from None
        require(offset + length <= len(self._contents[path]), f"{location!r} is too short; download it again")
        return np.frombuffer(self._contents[path], np.uint8)[offset : offset + length]

    def digests(self) -> tuple[str, ...]:
        """A hash of each file that was read."""
        return tuple(hashlib.sha256(contents).hexdigest() for contents in self._contents.values())

    def _find(self, location: str) -> Path:
        if self._model is None:
            raise ModelError(f"its data is in {location!r}; load the model by its path")
        leaves, folder = f"{location!r} leaves the model's folder", self._model.parent
        require(not Path(location).is_absolute() and ".." not in Path(location).parts and "\0" not in location, leaves)
        path = (folder / location).resolve()
        # In a download cache, the model and its data are both links into one folder of blobs.
        require(path.is_relative_to(folder.resolve()) or path.parent == self._model.resolve().parent, leaves)
        require(path.is_file(), f"its data is in {location!r}, which is missing; put that file beside the model")
        return path
