"""Execution plans for cuDNN graphs, through the library's backend API. The numbers are those of cudnn_graph.h."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_bool, c_char, c_double, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from functools import cache, partial
from math import inf
from threading import Lock
from typing import TYPE_CHECKING, Any

from rabbet.backends.cupy.algorithms.native import Library, LibraryError, Owned
from rabbet.backends.cupy.specs import ALIGNMENT, Activation, CudnnOperation, CudnnSpec, CudnnTensor, OpType, Window

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

CUDNN = Library("cudnn", "GetErrorString")
OLDEST = 91200

_DTYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 4, "bfloat16": 9}
_FLOAT = _DTYPES["float32"]
_POINTWISE = {
    OpType.ADD: 0, OpType.MULTIPLY: 1, OpType.DIVIDE: 6, OpType.SUBTRACT: 9, OpType.EXP: 13, OpType.LOG: 15,
    OpType.CLIP: 100, OpType.SIGMOID: 102, OpType.GELU: 104, OpType.SILU: 106, OpType.GELU_TANH: 107,
}  # fmt: skip
_REDUCERS = {OpType.SUM: 0, OpType.MAX: 3}
_CROSS_CORRELATION = _PROPAGATE_NAN = 1
_HEURISTICS, _FALLBACKS = 3, 2
_MOST_ENGINES = 32


class Note(IntEnum):
    """What an engine says about its arithmetic."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5
    STRICT_NAN_PROPAGATION = 9


_INEXACT = {Note.REDUCED_PRECISION_REDUCTION, Note.FFT, Note.NONDETERMINISTIC, Note.WINOGRAD}
_ROUNDING = {Note.TENSOR_CORE, Note.DOWN_CONVERT_INPUTS}


class Type(Enum):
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
    REDUCER = 18, c_int
    TEXT = 24, c_char


def _attributes(kind: int, **attributes: tuple[int, Type]) -> tuple[int, dict[str, tuple[int, Type]]]:
    return kind, attributes


_D, _I = Type.DESCRIPTOR, Type.INT64
_DESCRIPTORS = {
    "tensor": _attributes(
        17, alignment=(900, _I), dtype=(901, Type.DTYPE), shape=(902, _I), strides=(903, _I), number=(906, _I),
        virtual=(907, Type.BOOL), by_value=(908, Type.BOOL),
    ),
    "window": _attributes(
        1, dtype=(100, Type.DTYPE), mode=(101, Type.CONVOLUTION_MODE), dilation=(102, _I), strides=(103, _I),
        after=(104, _I), before=(105, _I), rank=(106, _I),
    ),
    "conv": _attributes(
        10, alpha=(700, Type.FLOAT), beta=(701, Type.FLOAT), how=(702, _D), w=(703, _D), x=(704, _D), y=(705, _D)
    ),
    "function": _attributes(
        0, mode=(0, Type.POINTWISE_MODE), dtype=(1, Type.DTYPE), nan=(2, Type.NAN_MODE), low=(3, Type.DOUBLE),
        high=(4, Type.DOUBLE),
    ),
    "pointwise": _attributes(13, how=(750, _D), x=(751, _D), b=(752, _D), y=(753, _D)),
    "product": _attributes(18, dtype=(1500, Type.DTYPE)),
    "matmul": _attributes(19, x=(1520, _D), w=(1521, _D), y=(1522, _D), how=(1523, _D)),
    "reducer": _attributes(21, mode=(1600, Type.REDUCER), dtype=(1601, Type.DTYPE)),
    "reduction": _attributes(22, x=(1610, _D), y=(1611, _D), how=(1612, _D)),
    "graph": _attributes(15, handle=(800, Type.HANDLE), operations=(801, _D)),
    "heuristics": _attributes(4, mode=(200, Type.HEURISTIC_MODE), graph=(201, _D), results=(202, _D)),
    "configuration": _attributes(3, engine=(300, _D)),
    "engine": _attributes(2, index=(1301, _I), notes=(1303, Type.NOTE)),
    "plan": _attributes(
        5, handle=(400, Type.HANDLE), configuration=(401, _D), workspace=(402, _I), json=(405, Type.TEXT)
    ),
    "operands": _attributes(16, numbers=(1000, _I), addresses=(1001, Type.POINTER), workspace=(1003, Type.POINTER)),
}  # fmt: skip


class Descriptor(Owned):
    """One of cuDNN's objects. With attributes it is finished; without, it is there for the library to fill."""

    def __init__(self, kind: str, /, **attributes: Any) -> None:
        number, self._table = _DESCRIPTORS[kind]
        self._parts = attributes
        CUDNN("BackendCreateDescriptor", number, byref(self))
        self.destroyed_by(CUDNN, "BackendDestroyDescriptor")
        for name, value in attributes.items():
            number, type = self._table[name]
            items = value if isinstance(value, list | tuple | bytes) else [value]
            array = items if isinstance(items, bytes) else (type.value[1] * len(items))(*items)
            CUDNN("BackendSetAttribute", self, number, type.value[0], c_int64(len(items)), array)
        if attributes:
            CUDNN("BackendFinalize", self)

    def _read(self, name: str, into: "ctypes.Array[Any] | None") -> int:
        (number, type), count = self._table[name], c_int64()
        CUDNN("BackendGetAttribute", self, number, type.value[0], c_int64(len(into or ())), byref(count), into)
        return count.value

    def get(self, name: str, most: int = 1) -> Any:
        array = (self._table[name][1].value[1] * most)()
        return array[: self._read(name, array)]

    def text(self, name: str) -> bytes:
        return bytes(self.get(name, self._read(name, None)))

    def parts(self, name: str, kind: str, most: int) -> list["Descriptor"]:
        parts = [Descriptor(kind) for _ in range(most)]
        for part in parts:
            part._parts = {"whole": self}
        return parts[: self._read(name, (c_void_p * most)(*parts))]


def _tensor(x: CudnnTensor) -> Descriptor:
    return Descriptor(
        "tensor",
        number=x.number,
        dtype=_DTYPES[x.dtype.name],
        shape=x.shape,
        strides=x.strides,
        alignment=ALIGNMENT,
        virtual=x.operand is None and x.scalar is None,
        by_value=x.scalar is not None,
    )


def _operation(step: CudnnOperation, tensors: dict[CudnnTensor, Descriptor]) -> Descriptor:
    (x, *others), y = (tensors[x] for x in step.inputs), tensors[step.output]
    if isinstance(window := step.detail, Window):
        before, after = zip(*window.padding, strict=True)
        how = Descriptor(
            "window",
            dtype=_DTYPES["int32"] if step.inputs[0].dtype.kind == "i" else _FLOAT,
            mode=_CROSS_CORRELATION,
            rank=len(before),
            before=before,
            after=after,
            strides=window.strides,
            dilation=window.dilation,
        )
        return Descriptor("conv", how=how, x=x, w=others[0], y=y, alpha=1, beta=0)
    if step.type is OpType.MATMUL:
        return Descriptor("matmul", how=Descriptor("product", dtype=_FLOAT), x=x, w=others[0], y=y)
    if step.type in _REDUCERS:
        return Descriptor("reduction", how=Descriptor("reducer", mode=_REDUCERS[step.type], dtype=_FLOAT), x=x, y=y)
    bounds = {}
    if isinstance(clip := step.detail, Activation) and step.type is OpType.CLIP:
        bounds = {"nan": _PROPAGATE_NAN, "low": clip.low} | ({"high": clip.high} if clip.high < inf else {})
    how = Descriptor("function", mode=_POINTWISE[step.type], dtype=_FLOAT, **bounds)
    return Descriptor("pointwise", how=how, x=x, y=y, **dict(zip("b", others, strict=False)))


@cache
def _planning_handle(device: int) -> Owned:
    """For the device, which is current. It launches nothing, and only tells plans about the device."""
    return Owned.create(CUDNN, "")


def _handle(stream: "CudaStream") -> Owned:
    handle = Owned.create(CUDNN, "")
    CUDNN("SetStream", handle, c_void_p(stream.pointer))
    return handle


@dataclass(eq=False)
class CudnnAlgorithm:
    """A plan, kept as the text that cuDNN makes of it, which holds any kernel that it compiled."""

    tensors: Sequence[CudnnTensor]
    json: bytes
    workspace: int
    _loaded: dict[int, Descriptor] = field(default_factory=dict)
    _launching: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudnnAlgorithm, (self.tensors, self.json, self.workspace)

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], None]:
        handle, device = stream.owned(_handle), stream.space.number
        with self._launching, stream.space.current():
            if (plan := self._loaded.get(device)) is None:
                plan = self._loaded[device] = Descriptor("plan", handle=_planning_handle(device), json=self.json)
        scalars = {x: c_float(x.scalar) for x in self.tensors if x.scalar is not None}
        places = {x.number: ctypes.addressof(scalar) for x, scalar in scalars.items()}
        places |= {
            x.number: addresses[x.operand] + x.offset * x.dtype.itemsize for x in self.tensors if x.operand is not None
        }
        operands = Descriptor("operands", numbers=list(places), addresses=list(places.values()), workspace=workspace)

        def launch(_alive: object = scalars) -> None:
            # cuDNN does not promise that two threads may launch one plan at once.
            with self._launching:
                CUDNN("BackendExecute", handle, plan, operands)

        return launch


def candidates(spec: CudnnSpec, device: int) -> list[Callable[[], CudnnAlgorithm]]:
    """Builders of the plans that are exact enough, in the order of cuDNN's estimates. A builder may still fail."""
    handle = _planning_handle(device)
    tensors = {x: _tensor(x) for x in spec.tensors}
    graph = Descriptor("graph", handle=handle, operations=[_operation(step, tensors) for step in spec.operations])
    unwanted = _INEXACT if spec.tensor_cores else _INEXACT | _ROUNDING
    fuses_conv = spec.operations[0].type is OpType.CONV and len(spec.operations) > 1

    def build(configuration: Descriptor) -> CudnnAlgorithm:
        plan = Descriptor("plan", handle=handle, configuration=configuration)
        return CudnnAlgorithm(spec.tensors, plan.text("json"), plan.get("workspace")[0], {device: plan})

    def is_wanted(configuration: Descriptor) -> bool:
        (engine,) = configuration.parts("engine", "engine", 1)
        notes = engine.get("notes", 16)
        # Any convolution with a bias and a clip has this engine, which is ranked first and is up to 1000 times slower.
        naive = engine.get("index") == [0] and list(notes) == [Note.STRICT_NAN_PROPAGATION] and fuses_conv
        return unwanted.isdisjoint(notes) and not naive

    found = (configuration for mode in (_HEURISTICS, _FALLBACKS) for configuration in _configurations(graph, mode))
    return [partial(build, configuration) for configuration in filter(is_wanted, found)]


def _configurations(graph: Descriptor, mode: int) -> list[Descriptor]:
    try:
        return Descriptor("heuristics", graph=graph, mode=mode).parts("results", "configuration", _MOST_ENGINES)
    except LibraryError:
        return []
