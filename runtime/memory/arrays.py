"""The caller's arrays: telling which memory space they are in, and seeing them as that space's handles."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pkgutil import resolve_name
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from rabbet.backends.host import HOST
from rabbet.backends.space import Space
from rabbet.frontend.array import is_masked
from rabbet.graph import BackendUnavailableError, DType, Error, InputError, NDArray, TensorType, dtypes
from rabbet.graph.interrupts import uninterrupted
from rabbet.lowering.backend import Handle

K = TypeVar("K")

FEW_ARRAYS = 16
_DEVICE_SPACES = {
    "cuda": "rabbet.backends.cuda.space:cuda_space",
    "opencl": "rabbet.backends.opencl.space:opencl_space",
}
_DLPACK_DEVICES = {1: "host", 2: "cuda", 3: "host", 13: "cuda"}
_PYTHON_DATA = (bool, int, float, complex, list, tuple)


def find_space(name: str, device: int | str | None) -> Space:
    if name == HOST.name:
        return HOST
    try:
        with uninterrupted():
            space: Space = resolve_name(_DEVICE_SPACES[name])((device or 0) if name == "cuda" else device)
    except ImportError as error:
        raise BackendUnavailableError(f"{name} memory cannot be used here ({error}); install rabbet[{name}]") from error
    return space


def empty(shape: int | Sequence[int], dtype: npt.DTypeLike = "float32", device: str = "cpu") -> Any:
    """An uninitialised array that every backend of its device can use in place.

    `device` is "cpu" (a NumPy array), "cuda" or "cuda:1" (a CuPy array), "opencl" or "opencl:0:1" (a pyopencl array).
    """
    kind, _, which = str(device).partition(":")
    if kind not in ("cpu", HOST.name, *_DEVICE_SPACES) or (kind == "cuda" and which and not which.isdecimal()):
        raise InputError(f"there is no device {device!r}; use 'cpu', 'cuda', 'cuda:N', 'opencl' or 'opencl:P:D'")
    space = HOST if kind == "cpu" else find_space(kind, int(which) if which.isdecimal() else which or None)
    return space.empty(checked_type(shape, dtype))


def checked_type(shape: int | Sequence[int], dtype: npt.DTypeLike) -> TensorType:
    try:
        type = type_of(np.broadcast_to(np.zeros((), dtype), shape))
    except (TypeError, ValueError) as error:
        raise InputError(f"there is no array of shape {shape!r} and dtype {dtype!r}: {error}") from None
    if not dtypes.is_supported(type.dtype):
        raise InputError(f"tensors cannot hold {type.dtype}")
    return type


def seeded(type: TensorType) -> NDArray:
    """Arbitrary elements. Integers of more than a byte are often indices, so those are 0."""
    generator = np.random.default_rng(0)
    if not dtypes.is_integer(type.dtype):
        return np.asarray(generator.standard_normal(type.shape)).astype(type.dtype)
    return np.asarray(generator.integers(0, 256 if type.dtype.itemsize == 1 else 1, type.shape)).astype(type.dtype)


def type_of(handle: Handle) -> TensorType:
    dtype = np.dtype(handle.dtype)
    return TensorType(tuple(handle.shape), dtype if dtype.isnative else dtype.newbyteorder("="))


def overlap(space: Space, a: Handle, b: Handle) -> bool:
    """Whether two arrays of one space share bytes. On a device, one that is not dense counts as its first byte."""
    if space is HOST:
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b))
    start_a, start_b = space.address(a), space.address(b)
    size_a, size_b = (type_of(x).nbytes if x.flags.c_contiguous else min(x.size, 1) for x in (a, b))
    return max(start_a, start_b) < min(start_a + size_a, start_b + size_b)


def near_pairs(space: Space, arrays: Mapping[K, Handle]) -> Iterator[tuple[K, K]]:
    """Pairs of keys, among which are all whose arrays `overlap`. A decoder has too many arrays to try each pair."""
    if len(arrays) <= FEW_ARRAYS:
        yield from combinations(arrays, 2)
        return
    spans = {key: _span(space, x) for key, x in arrays.items()}
    reaching: list[K] = []
    for key in sorted(spans, key=spans.__getitem__):
        reaching = [other for other in reaching if spans[other][1] > spans[key][0]]
        yield from ((other, key) for other in reaching)
        reaching.append(key)


def _span(space: Space, x: Handle) -> tuple[int, int]:
    if space is HOST and not x.flags.c_contiguous:
        return np.lib.array_utils.byte_bounds(x)
    return (start := space.address(x)), start + x.nbytes


class Spaces(dict[str, Space]):
    """A model's memory spaces by name: its backends', and those in which the caller turns out to keep arrays."""

    def __init__(self, device: int | str | None) -> None:
        super().__init__({HOST.name: HOST})
        self._device = device
        self._by_handle_class: dict[type, Space] = {np.ndarray: HOST}

    def __missing__(self, name: str) -> Space:
        # `device` is a number for CUDA and a string for OpenCL, and means nothing to the other.
        applies = isinstance(self._device, int) == (name == "cuda")
        return self.setdefault(name, find_space(name, self._device if applies else None))

    def of(self, handle: Handle) -> Space:
        """The space of something that `adopt` gave."""
        if (space := self._by_handle_class.get(type(handle))) is None:
            space = self._by_handle_class[type(handle)] = self._locate(handle)
        return space

    def adopt(self, name: str, array: Any, dtype: DType | None = None) -> Handle:
        """An array as a handle, without a copy. Python numbers and lists become `dtype`, if that loses no kind."""
        try:
            if (space := self._by_handle_class.get(type(array))) is None:
                if is_masked(array):
                    raise ValueError("it has masked elements; say what they stand for with its filled() method")
                if isinstance(array, _PYTHON_DATA) and not isinstance(array, np.generic):
                    return _from_python(array, dtype)
                space = self._locate(array)
            if (handle := space.adopt(array)) is None and (neighbour := space.neighbour(array)) is not None:
                handle = neighbour.adopt(array)
                self._by_handle_class[type(handle)] = neighbour
        except Error:
            raise
        except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
            raise InputError(f"{name!r} cannot be read as an array: {error}") from error
        if handle is None:
            raise InputError(f"{name!r} is on another {space.name} device than the model's; move it, or set device=")
        return handle

    def _locate(self, array: Any) -> Space:
        plugins = (space for name, space in list(self.items()) if name not in (HOST.name, *_DEVICE_SPACES))
        return next((space for space in plugins if space.adopt(array) is not None), None) or self[_space_name(array)]


def _from_python(items: Any, dtype: DType | None) -> NDArray:
    """Numbers, or nested lists of numbers and arrays, as `dtype` if they are of a kind that it holds."""
    data = np.asarray(items)
    if dtype is None or dtype == dtypes.bool_:
        return data
    if data.dtype.kind not in "iu" and data.size and not np.can_cast(data.dtype, dtype, "same_kind"):
        return data
    with np.errstate(all="ignore"):
        converted = data.astype(dtype)
    is_inexact = "int" not in dtype.name
    if (lost := np.isfinite(data) & ~np.isfinite(converted) if is_inexact else converted != data).any():
        raise OverflowError(f"it holds {data[lost].flat[0]}, which is out of range for {dtype}")
    return converted


def _space_name(array: Any) -> str:
    if type(array).__module__.startswith("pyopencl"):
        return "opencl"
    if hasattr(array, "__dlpack_device__"):
        if (kind := int(array.__dlpack_device__()[0])) not in _DLPACK_DEVICES:
            raise TypeError(f"it is on a device of DLPack type {kind}, which rabbet cannot reach")
        return _DLPACK_DEVICES[kind]
    return "cuda" if hasattr(array, "__cuda_array_interface__") else HOST.name
