"""Algorithms for cuDNN graphs: the library's execution plans."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from math import inf
from threading import Lock
from typing import TYPE_CHECKING, Any

from rabbet.backends.commands.lists import Address
from rabbet.backends.cupy.algorithms import cudnn_api as api
from rabbet.backends.cupy.algorithms.cudnn_api import CudnnError, CudnnHandle, Descriptor, HeuristicMode, NumericalNote
from rabbet.backends.cupy.specs import ALIGNMENT, Activation, CudnnOperation, CudnnSpec, CudnnTensor, OpType, Window
from rabbet.graph import dtypes

if TYPE_CHECKING:
    from rabbet.backends.cuda.driver import CudaCommandList
    from rabbet.backends.cuda.space import CudaStream

_FLOAT = api.DTYPES[dtypes.float32]
_MOST_ENGINES = 32
_INEXACT = {
    NumericalNote.REDUCED_PRECISION_REDUCTION,
    NumericalNote.FFT,
    NumericalNote.NONDETERMINISTIC,
    NumericalNote.WINOGRAD,
}
_ROUNDING = {NumericalNote.TENSOR_CORE, NumericalNote.DOWN_CONVERT_INPUTS}


def _tensor(x: CudnnTensor) -> Descriptor:
    return Descriptor(
        api.TENSOR,
        number=x.number,
        dtype=api.DTYPES[x.dtype],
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
            api.CONVOLUTION,
            dtype=_FLOAT,
            mode=api.CROSS_CORRELATION,
            rank=len(before),
            before=before,
            after=after,
            strides=window.strides,
            dilation=window.dilation,
        )
        return Descriptor(api.CONVOLUTION_OP, how=how, x=x, w=others[0], y=y, alpha=1, beta=0)
    if step.type is OpType.MATMUL:
        return Descriptor(api.MATMUL_OP, how=Descriptor(api.MATMUL, dtype=_FLOAT), x=x, w=others[0], y=y)
    if step.type in api.REDUCTION_MODES:
        how = Descriptor(api.REDUCTION, mode=api.REDUCTION_MODES[step.type], dtype=_FLOAT)
        return Descriptor(api.REDUCTION_OP, how=how, x=x, y=y)
    bounds = {}
    if isinstance(clip := step.detail, Activation) and step.type is OpType.CLIP:
        bounds = {"nan": api.PROPAGATE_NAN, "low": clip.low} | ({"high": clip.high} if clip.high < inf else {})
    how = Descriptor(api.POINTWISE, mode=api.POINTWISE_MODES[step.type], dtype=_FLOAT, **bounds)
    return Descriptor(api.POINTWISE_OP, how=how, x=x, y=y, **dict(zip("b", others, strict=False)))


@cache
def _device_handle(device: int) -> CudnnHandle:
    """A handle that launches nothing, and only tells execution plans about the device, which must be current."""
    return CudnnHandle()


def _stream_handle(stream: "CudaStream") -> CudnnHandle:
    return CudnnHandle(stream.pointer)


@dataclass(eq=False)
class CudnnAlgorithm:
    """An execution plan, kept as the text that cuDNN makes of it, which holds any kernel that it compiled."""

    tensors: Sequence[CudnnTensor]
    json: bytes
    workspace: int
    _loaded: dict[int, Descriptor] = field(default_factory=dict)
    _launching: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudnnAlgorithm, (self.tensors, self.json, self.workspace)

    def enqueue(self, commands: "CudaCommandList", operands: Sequence[Address], workspace: Address) -> None:
        """Python makes this call: its operands are in a descriptor, which is made anew whenever one of them moves."""
        stream, values = commands.stream, commands.registers.values
        handle, device = stream.owned(_stream_handle), stream.space.number
        with self._launching, stream.space.current():
            if device not in self._loaded:
                self._loaded[device] = Descriptor(api.EXECUTION_PLAN, handle=_device_handle(device), json=self.json)
        scalars = {x: ctypes.c_float(x.scalar) for x in self.tensors if x.scalar is not None}
        pointers = [commands.pointer_to(x) for x in (*operands, workspace)]

        @lru_cache(1)
        def pack(*addresses: int) -> Descriptor:
            places = {x.number: ctypes.addressof(scalar) for x, scalar in scalars.items()}
            stored = [(x, x.operand) for x in self.tensors if x.operand is not None]
            places |= {x.number: addresses[operand] + x.offset * x.dtype.itemsize for x, operand in stored}
            return Descriptor(
                api.VARIANT_PACK, numbers=list(places), addresses=list(places.values()), workspace=addresses[-1]
            )

        def launch() -> None:
            # cuDNN does not promise that two threads may launch one execution plan at once.
            with self._launching:
                api.call("cudnnBackendExecute", handle, self._loaded[device], pack(*[values[x] for x in pointers]))

        commands.call_python(launch)


def candidates(spec: CudnnSpec, device: int) -> list[Callable[[], CudnnAlgorithm | None]]:
    """A function that builds each algorithm that is exact enough, in the order of cuDNN's estimates.

    There are none if the library refuses the spec. A function gives None if it refuses only on building.
    """
    try:
        tensors = {x: _tensor(x) for x in spec.tensors}
        operations = [_operation(step, tensors) for step in spec.operations]
        graph = Descriptor(api.OPERATION_GRAPH, handle=_device_handle(device), operations=operations)
        configs = [*_configs(graph, HeuristicMode.A), *_configs(graph, HeuristicMode.FALLBACK)]
        return [partial(_build, spec, config, device) for config in configs if _is_wanted(spec, config)]
    except CudnnError:
        return []


def _configs(graph: Descriptor, mode: HeuristicMode) -> list[Descriptor]:
    try:
        return Descriptor(api.HEURISTICS, graph=graph, mode=mode).parts("results", api.ENGINE_CONFIG, _MOST_ENGINES)
    except CudnnError:
        return []


def _is_wanted(spec: CudnnSpec, config: Descriptor) -> bool:
    (engine,) = config.parts("engine", api.ENGINE, 1)
    notes, unwanted = engine.get("notes", 16), _INEXACT if spec.tensor_cores else _INEXACT | _ROUNDING
    fuses_conv = spec.operations[0].type is OpType.CONV and len(spec.operations) > 1
    # Any convolution with a bias and a clip has this engine, which is ranked first and is up to 1000 times slower.
    naive = engine.get("index") == [0] and list(notes) == [NumericalNote.STRICT_NAN_PROPAGATION] and fuses_conv
    return unwanted.isdisjoint(notes) and not naive


def _build(spec: CudnnSpec, config: Descriptor, device: int) -> CudnnAlgorithm | None:
    try:
        built = Descriptor(api.EXECUTION_PLAN, handle=_device_handle(device), config=config)
        return CudnnAlgorithm(spec.tensors, built.text("json"), built.get("workspace")[0], {device: built})
    except CudnnError:
        return None
