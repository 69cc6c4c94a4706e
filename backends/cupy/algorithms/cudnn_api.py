"""cuDNN's backend API, through ctypes. The numbers are those of cudnn_graph.h.

NVIDIA's own binding, the cuDNN frontend (1.35), would cost users start-up time. It holds the interpreter's lock while
cuDNN compiles a kernel, and ctypes does not: on an H100, eight threads build eight fused matmuls in 5.1 s through it,
and in 1.1 s through this module.
"""

import ctypes
import weakref
from ctypes import byref, c_bool, c_char, c_double, c_float, c_int, c_int64, c_void_p
from enum import Enum, IntEnum
from functools import cache
from typing import Any

from rabbet.backends.cupy.specs import OpType
from rabbet.graph import Error, dtypes

OLDEST = 91200

DTYPES = {dtypes.float32: 0, dtypes.float16: 2, dtypes.bfloat16: 9}
POINTWISE_MODES = {
    OpType.ADD: 0, OpType.MULTIPLY: 1, OpType.DIVIDE: 6, OpType.SUBTRACT: 9, OpType.EXP: 13, OpType.LOG: 15,
    OpType.CLIP: 100, OpType.SIGMOID: 102, OpType.GELU: 104, OpType.SILU: 106, OpType.GELU_TANH: 107,
}  # fmt: skip
REDUCTION_MODES = {OpType.SUM: 0, OpType.MAX: 3}
CROSS_CORRELATION = PROPAGATE_NAN = 1


class CudnnError(Error):
    """cuDNN refused a call, or failed in it."""


class HeuristicMode(IntEnum):
    """Which of cuDNN's lists of engine configurations is asked for."""

    FALLBACK = 2
    A = 3


class NumericalNote(IntEnum):
    """What an engine says about its arithmetic."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5
    STRICT_NAN_PROPAGATION = 9


class _Type(Enum):
    """An attribute's type: its number, and its elements in C."""

    HANDLE = 0, c_void_p
    DTYPE = 1, c_int
    BOOL = 2, c_bool
    INT64 = 3, c_int64
    FLOAT = 4, c_float
    DOUBLE = 5, c_double
    POINTER = 6, c_void_p
    CONVOLUTION_MODE = 7, c_int
    HEURISTIC_MODE = 8, c_int
    NAN_MODE = 10, c_int
    NOTE = 11, c_int
    POINTWISE_MODE = 14, c_int
    DESCRIPTOR = 15, c_void_p
    REDUCTION_MODE = 18, c_int
    TEXT = 24, c_char


class DescriptorType:
    """A kind of descriptor: its number, and the number and the type of each attribute that is used."""

    def __init__(self, number: int, /, **attributes: tuple[int, _Type]) -> None:
        self.number, self.attributes = number, attributes


_D, _I = _Type.DESCRIPTOR, _Type.INT64
# fmt: off
TENSOR = DescriptorType(
    17, alignment=(900, _I), dtype=(901, _Type.DTYPE), shape=(902, _I), strides=(903, _I), number=(906, _I),
    virtual=(907, _Type.BOOL), by_value=(908, _Type.BOOL),
)
CONVOLUTION = DescriptorType(
    1, dtype=(100, _Type.DTYPE), mode=(101, _Type.CONVOLUTION_MODE), dilation=(102, _I), strides=(103, _I),
    after=(104, _I), before=(105, _I), rank=(106, _I),
)
CONVOLUTION_OP = DescriptorType(
    10, alpha=(700, _Type.FLOAT), beta=(701, _Type.FLOAT), how=(702, _D), w=(703, _D), x=(704, _D), y=(705, _D)
)
POINTWISE = DescriptorType(
    0, mode=(0, _Type.POINTWISE_MODE), dtype=(1, _Type.DTYPE), nan=(2, _Type.NAN_MODE), low=(3, _Type.DOUBLE),
    high=(4, _Type.DOUBLE),
)
# fmt: on
POINTWISE_OP = DescriptorType(13, how=(750, _D), x=(751, _D), b=(752, _D), y=(753, _D))
MATMUL = DescriptorType(18, dtype=(1500, _Type.DTYPE))
MATMUL_OP = DescriptorType(19, x=(1520, _D), w=(1521, _D), y=(1522, _D), how=(1523, _D))
REDUCTION = DescriptorType(21, mode=(1600, _Type.REDUCTION_MODE), dtype=(1601, _Type.DTYPE))
REDUCTION_OP = DescriptorType(22, x=(1610, _D), y=(1611, _D), how=(1612, _D))
OPERATION_GRAPH = DescriptorType(15, handle=(800, _Type.HANDLE), operations=(801, _D))
HEURISTICS = DescriptorType(4, mode=(200, _Type.HEURISTIC_MODE), graph=(201, _D), results=(202, _D))
ENGINE_CONFIG = DescriptorType(3, engine=(300, _D))
ENGINE = DescriptorType(2, index=(1301, _I), notes=(1303, _Type.NOTE))
EXECUTION_PLAN = DescriptorType(
    5, handle=(400, _Type.HANDLE), config=(401, _D), workspace=(402, _I), json=(405, _Type.TEXT)
)
VARIANT_PACK = DescriptorType(16, numbers=(1000, _I), addresses=(1001, _Type.POINTER), workspace=(1003, _Type.POINTER))


@cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path)
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


@cache
def version() -> int:
    """cuDNN's version, as 91200 for 9.12; 0 if the library is not installed."""
    from cuda.pathfinder import DynamicLibNotFoundError

    try:
        return int(_library().cudnnGetVersion())
    except DynamicLibNotFoundError:
        return 0


def call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CudnnError(f"{function} failed: {_library().cudnnGetErrorString(status).decode()}")


class _Owned(c_void_p):
    """A pointer to an object of cuDNN's, which is destroyed with it."""

    def _destroyed_by(self, function: str) -> None:
        weakref.finalize(self, call, function, c_void_p(self.value)).atexit = False


class CudnnHandle(_Owned):
    """cuDNN's context on the current device, whose launches go to one stream."""

    def __init__(self, stream: int | None = None) -> None:
        call("cudnnCreate", byref(self))
        self._destroyed_by("cudnnDestroy")
        if stream is not None:
            call("cudnnSetStream", self, c_void_p(stream))


class Descriptor(_Owned):
    """One of cuDNN's objects. With attributes it is finalised; without, it is there for the library to fill."""

    def __init__(self, kind: DescriptorType, /, **attributes: Any) -> None:
        self._table, self._alive = kind.attributes, attributes
        call("cudnnBackendCreateDescriptor", kind.number, byref(self))
        self._destroyed_by("cudnnBackendDestroyDescriptor")
        for name, value in attributes.items():
            number, type = self._table[name]
            items = value if isinstance(value, list | tuple | bytes) else [value]
            array = items if isinstance(items, bytes) else (type.value[1] * len(items))(*items)
            call("cudnnBackendSetAttribute", self, number, type.value[0], c_int64(len(items)), array)
        if attributes:
            call("cudnnBackendFinalize", self)

    def _read(self, name: str, into: "ctypes.Array[Any] | None") -> int:
        (number, type), count = self._table[name], c_int64()
        call("cudnnBackendGetAttribute", self, number, type.value[0], c_int64(len(into or ())), byref(count), into)
        return count.value

    def get(self, name: str, most: int = 1) -> Any:
        """Up to `most` elements of an attribute."""
        array = (self._table[name][1].value[1] * most)()
        return array[: self._read(name, array)]

    def text(self, name: str) -> bytes:
        return bytes(self.get(name, self._read(name, None)))

    def parts(self, name: str, kind: DescriptorType, most: int) -> list["Descriptor"]:
        """Up to `most` elements of an attribute that holds descriptors."""
        parts = [Descriptor(kind) for _ in range(most)]
        for part in parts:
            part._alive = {"whole": self}
        return parts[: self._read(name, (c_void_p * most)(*parts))]
