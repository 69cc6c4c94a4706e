"""Written by `rabbet export`: the model in the library beside this file. It needs only NumPy.

outputs = model.run({"x": x})       # arrays by name, as `model.inputs` and `model.outputs` describe them
with model.Context(threads=2) as context:
    outputs = context.run({"x": x})
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from ctypes import POINTER, addressof, byref, c_char, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from itertools import count, takewhile
from struct import Struct
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Context", "Error", "InputError", "Spec", "inputs", "outputs", "reset", "run"]

_NAME = "model"


class Error(RuntimeError):
    """The model could not run."""


class InputError(Error, ValueError):
    """The model does not take these inputs."""


class Spec(NamedTuple):
    """An input or an output. An open dimension is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]
    """uint16 for bfloat16, which NumPy lacks."""
    scale: float | None
    zero_point: int | None
    """A quantised element `q` stands for `scale * (q - zero_point)`."""


class _Info(ctypes.Structure):
    _fields_ = (
        ("name", c_void_p),
        ("name_bytes", c_size_t),
        ("dtype", c_char_p),
        ("element_bytes", c_size_t),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("dimensions", POINTER(c_char_p)),
        ("scale", c_double),
        ("zero_point", c_int64),
        ("preset", POINTER(c_int64)),
    )

    def spec(self) -> Spec:
        def text(data: bytes | None) -> Any:
            return data and data.decode(errors="surrogatepass")

        shape = tuple(self.shape[n] if self.shape[n] >= 0 else text(self.dimensions[n]) for n in range(self.rank))
        dtype = np.dtype("uint16" if self.dtype == b"bfloat16" else text(self.dtype))
        quantization = (self.scale, self.zero_point) if self.scale else (None, None)
        name = text(ctypes.string_at(self.name, self.name_bytes)) or ""
        return Spec(name, shape if self.rank >= 0 else None, dtype, *quantization)


def _load() -> ctypes.CDLL:
    folder, file = os.path.dirname(os.path.abspath(__file__)), f"lib{_NAME}.so"
    try:
        # The loader knows a library by its path, and would give the old one after a new export to the same place.
        detour = "".join("/." if bit == "0" else "//." for bit in f"{os.stat(f'{folder}/{file}').st_ino:b}")
        return ctypes.CDLL(f"{folder}{detour}/{file}")
    except OSError as error:
        reason = str(error).rpartition(f"{file}: ")[2]
        raise ImportError(f"{folder}/{file} is missing, or is for another kind of machine: {reason}") from None


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"{_NAME}_{name}", _library))


def _described(side: str) -> list[_Info]:
    return [x.contents for x in takewhile(bool, map(_function(side, POINTER(_Info), c_size_t), count()))]


_library = _load()
_create = _function("create", c_int, c_int, POINTER(c_void_p))
_run = _function("run_into", c_int, c_void_p, c_void_p, c_void_p, c_void_p)
_reset = _function("reset", c_int, c_void_p)
_free = _function("free", None, c_void_p)
_message = _function("message", c_char_p, c_void_p, c_int)
_input_infos = _described("input")

inputs = tuple(x.spec() for x in _input_infos)
outputs = tuple(x.spec() for x in _described("output"))

# A tensor of the C interface is so many words: its address, its bytes, its rank, and room for its extents.
_WORDS = 3 + c_int.in_dll(_library, f"{_NAME}_max_rank").value
_TENSORS = [Struct(f"{words}q") for words in range(3, _WORDS + 1)]
_BUFFER = Struct("2q")
_NAMES = frozenset(x.name for x in inputs)
_FIXED = [x.shape is not None and all(isinstance(n, int) for n in x.shape) for x in outputs]
_INPUT_ERRORS = (1, 2, 3)


def _address(x: Any) -> int:
    """The first way takes a third of the time, and is only for an array that could be written."""
    try:
        return addressof(c_char.from_buffer(x))
    except (TypeError, ValueError):
        return int(x.ctypes.data)


def _as_array(spec: Spec, given: Any) -> np.ndarray[Any, Any]:
    """Python's own numbers take the input's dtype, if they are of its kind and fit."""
    x = np.asarray(given, order="C")
    if x.dtype.name == "bfloat16":
        x = x.view(np.uint16)
    is_plain = isinstance(given, (int, float, list, tuple)) and not isinstance(given, np.generic)
    if x.dtype.newbyteorder("=") == spec.dtype or (is_plain and spec.dtype.kind == "f" and x.dtype.kind in "iuf"):
        return x.astype(spec.dtype, copy=False)
    if is_plain and x.dtype.kind in "iu" and np.array_equal(x, converted := x.astype(spec.dtype)):
        return converted
    raise InputError(f"input {spec.name!r} has dtype {x.dtype}, and the model takes {spec.dtype}")


class Context:
    """Working memory, threads and the model's state. Calls from several threads take turns.

    By default it has as many threads as the model was exported for, or as there are processors if those are fewer.
    """

    def __init__(self, threads: int | None = None) -> None:
        self._handle, self._lock, self._free = c_void_p(), Lock(), _free
        if threads is not None and not (isinstance(threads, (int, np.integer)) and 0 < threads < 2**31):
            raise InputError(f"threads must be a whole number above 0, not {threads!r}")
        self._inputs, self._outputs = (c_int64 * (_WORDS * len(inputs)))(), (c_int64 * (_WORDS * len(outputs)))()
        self._buffers = (c_int64 * (2 * len(outputs)))()
        self._check(_create(int(threads or 0), byref(self._handle)))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
        """The outputs by name, which are the caller's. A call that fails leaves the state as it was."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict of arrays by input name, not {type(inputs).__name__}")
        with self._lock:
            held, results = self._describe(inputs), {}
            for number, spec in enumerate(outputs):
                if _FIXED[number]:
                    results[spec.name] = y = np.empty(spec.shape, spec.dtype)  # type: ignore[type-var]
                    _BUFFER.pack_into(self._buffers, 16 * number, _address(y), y.nbytes)
            if status := _run(self._handle, self._inputs, self._outputs, self._buffers):
                self._check(status)
            del held
            if len(results) == len(outputs):
                return results
            return {x.name: results[x.name] if _FIXED[n] else self._copy(n) for n, x in enumerate(outputs)}

    def reset(self) -> None:
        """Put the state back to its initial values."""
        with self._lock:
            self._check(_reset(self._handle))

    def close(self) -> None:
        """End the threads and free the memory, after any call that is running."""
        with self._lock:
            self._free(self._handle)
            self._handle.value = None

    __del__ = close

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self, given: Mapping[str, Any]) -> list[np.ndarray[Any, Any]]:
        """Fill in the library's tensors. Gives the arrays that they point to."""
        if not _NAMES.issuperset(given):
            unknown = next(name for name in given if name not in _NAMES)
            raise InputError(f"the model has no input {unknown!r}; it takes {', '.join(repr(x.name) for x in inputs)}")
        arrays = []
        for number, spec in enumerate(inputs):
            x, start = given.get(spec.name), number * _WORDS
            if x is None:
                if not (preset := _input_infos[number].preset):
                    raise InputError(f"input {spec.name!r} is missing")
                self._inputs[start : start + _WORDS] = preset[:_WORDS]
                continue
            if type(x) is not np.ndarray or x.dtype != spec.dtype or not x.flags.c_contiguous:
                x = _as_array(spec, x)
            # An input of too many axes is refused for its rank.
            shape = x.shape[: _WORDS - 3]
            _TENSORS[len(shape)].pack_into(self._inputs, 8 * start, _address(x), x.nbytes, x.ndim, *shape)
            arrays.append(x)
        return arrays

    def _copy(self, number: int) -> np.ndarray[Any, Any]:
        address, nbytes, rank, *shape = _TENSORS[-1].unpack_from(self._outputs, 8 * _WORDS * number)
        y = np.empty(shape[:rank], outputs[number].dtype)
        ctypes.memmove(_address(y), address, nbytes)
        return y

    def _check(self, status: int) -> None:
        if status == 1 and not self._handle:
            raise Error("this context was closed")
        if status:
            kind = InputError if status in _INPUT_ERRORS else Error
            raise kind(_message(self._handle, status).decode(errors="replace"))


_default: list[Context] = []
_making = Lock()


def _default_context() -> Context:
    with _making:
        if not _default:
            _default.append(Context())
        return _default[0]


def run(inputs: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
    """`Context.run`, in a context that all callers of this function share."""
    return (_default[0] if _default else _default_context()).run(inputs)


def reset() -> None:
    """Put the state that `run` uses back to its initial values."""
    _default_context().reset()
