"""The Hugging Face hub: downloading from an `hf://` address, and the links of its cache.

In the cache, `REPOSITORY/snapshots/COMMIT/FILE` is a link to `REPOSITORY/blobs/ETAG`. That is the file itself, or a
further link to `blobs/XX/HASH` in a store that all repositories share.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from rabbet.graph import ModelError, UnsupportedError

SCHEME = "hf://"

_ADDRESS = re.compile(r"hf://([^/]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REPOSITORY_BLOBS = re.compile(r"[a-z]+--.+/blobs")
_SHARED_BLOB = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}")
_STORE_MARKER = ".huggingface-shared-blobs"
_MOST_LINKS = 40


def download(address: str) -> tuple[Path, Callable[[str], Path]]:
    """The file at an address, and a function that downloads another, by its path from the first one's folder."""
    if not (parts := _ADDRESS.fullmatch(address)) or parts[3].startswith("/") or ".." in parts[3].split("/"):
        raise ModelError(f"{address} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")
    repository, revision, file = parts[1], parts[2] and unquote(parts[2]), PurePosixPath(parts[3])
    path = _download(repository, file, revision, address)
    # A branch may move on between two downloads, so the others come from the first one's commit.
    snapshot = "".join(path.parts[-len(file.parts) - 1 : -len(file.parts)])
    commit = snapshot if _COMMIT.fullmatch(snapshot) else revision
    return path, lambda location: _download(repository, file.parent / location, commit, repr(location))


def _download(repository: str, file: PurePosixPath, revision: str | None, name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("an hf:// model needs huggingface_hub; install rabbet[examples]") from None
    try:
        return Path(hf_hub_download(repository, str(file), revision=revision))
    except Exception as error:
        raise ModelError(f"cannot download {name}: {str(error).strip().partition(chr(10))[0]}") from error


def blob_of(file: Path) -> Path:
    """The file that a link leads to; but for one in the shared store, the repository's own link to it."""
    final = Path(os.path.realpath(file))
    for _ in range(_MOST_LINKS):
        if not file.is_symlink():
            break
        file = file.parent.resolve() / file.name
        if _is_shared(file, final):
            return file
        file = file.parent / file.readlink()
    return final


def _is_shared(link: Path, target: Path) -> bool:
    """Whether a link is one of a repository's blobs, and its target is in the store of the same cache."""
    if not _REPOSITORY_BLOBS.fullmatch("/".join(link.parts[-3:-1])):
        return False
    store = link.parents[2] / "blobs"
    is_entry = target.parent.parent == store and _SHARED_BLOB.fullmatch("/".join(target.parts[-2:]))
    return bool(is_entry) and (store / _STORE_MARKER).is_file()
