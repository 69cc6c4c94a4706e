"""What tuning found, in one versioned JSON file that can be taken to a like machine."""

import json
import warnings
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from rabbet.graph import Error, InputError, fingerprint
from rabbet.lowering.backend import Choice
from rabbet.runtime.compiling.disk_cache import cache_root, write_atomically

FORMAT, VERSION = "rabbet-tuning", 1


@dataclass(frozen=True)
class KernelRecord:
    choice: Choice | None = None
    """The fastest variant so far; None if none has beaten the backend's own choice."""
    seconds: float = float("inf")
    tried: tuple[str, ...] = ()
    """The fingerprints of the variants that were timed, which the next run passes over."""

    def merged(self, other: "KernelRecord") -> "KernelRecord":
        best = min(other, self, key=lambda record: (record.choice is None, record.seconds))
        return KernelRecord(best.choice, best.seconds, tuple(dict.fromkeys(self.tried + other.tried)))


@dataclass(frozen=True)
class PlacementRecord:
    backend: str
    """The one that runs the region."""
    seconds: dict[str, float]
    """The whole model's time, with the region on each backend that was tried."""


@dataclass
class Records:
    kernels: dict[str, KernelRecord] = field(default_factory=dict)
    """By tuning key, which names the sketch and the device."""
    placements: dict[str, PlacementRecord] = field(default_factory=dict)

    @property
    def choices(self) -> dict[str, Choice]:
        return {key: record.choice for key, record in self.kernels.items() if record.choice is not None}

    @property
    def fingerprint(self) -> str:
        """Of all in them that changes a plan."""
        return fingerprint(sorted(self.choices.items()), sorted(self.placements.items()))

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, sort_keys=True).encode()

    @staticmethod
    def read(path: Path) -> "Records":
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            if data["version"] > VERSION:
                raise ValueError(f"they are of version {data['version']}, which needs a later rabbet")
            return Records(
                {key: _kernel_record(**record) for key, record in data["kernels"].items()},
                {key: _placement_record(**record) for key, record in data["placements"].items()},
            )
        except OSError as error:
            raise InputError(f"cannot read tuning records from {path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} does not hold tuning records that can be used: {error}") from None


def _kernel_record(choice: Any, seconds: Any, tried: Any) -> KernelRecord:
    return KernelRecord(None if choice is None else dict(choice), float(seconds), tuple(map(str, tried)))


def _placement_record(backend: Any, seconds: Any) -> PlacementRecord:
    return PlacementRecord(str(backend), {name: float(time) for name, time in seconds.items()})


def records_path() -> Path:
    return cache_root() / "tuning.json"


def stored_records() -> Records:
    """This machine's records; none, with a warning, if they cannot be read."""
    try:
        return Records.read(path) if (path := records_path()).is_file() else Records()
    except (InputError, OSError) as error:
        warnings.warn(f"{error}; compiling without them", RuntimeWarning, stacklevel=2)
        return Records()


def store(found: Records, *, measured_here: bool = True) -> None:
    """Add to this machine's records. What was just measured replaces the old; of others, the faster is kept."""
    from filelock import FileLock  # It is slow to import, and most processes never tune.

    path = records_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            records = Records.read(path) if path.exists() else Records()
            for key, record in found.kernels.items():
                old = records.kernels.get(key, KernelRecord())
                records.kernels[key] = (KernelRecord(tried=old.tried) if measured_here else old).merged(record)
            records.placements.update(found.placements)
            write_atomically(path, records.to_json(), durable=True)
    except OSError as error:
        raise Error(f"cannot save tuning records in {path}: {error.strerror}; set RABBET_CACHE_DIR") from None


def export_records(path: str | PathLike[str]) -> None:
    """Write this machine's tuning records to a file."""
    try:
        write_atomically(Path(path), stored_records().to_json(), durable=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def import_records(path: str | PathLike[str]) -> None:
    """Add the tuning records in a file to this machine's. Those for other devices are kept, and never apply."""
    store(Records.read(Path(path)), measured_here=False)
