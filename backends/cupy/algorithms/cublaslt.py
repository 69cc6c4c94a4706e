"""Algorithms for matrix products, from cuBLASLt through nvmath-python.

The library's matrices are column-major, so it is asked for the transpose `y.T @ x.T`, which has the same bytes.
Descriptors of fixed sizes are never changed, so threads and bindings share them through a bounded cache. A command
list has its own for what it sets as it runs: the bias's address, and an open number of rows.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType, Operation

from rabbet.backends.commands.lists import Address, CFunction
from rabbet.backends.cupy.algorithms import benchmarks
from rabbet.backends.cupy.specs import ALIGNMENT, GELU_TANH, RELU, GemmSpec
from rabbet.graph import DType, Error, dims, dtypes
from rabbet.graph.limits import MOST_ELEMENTS
from rabbet.lowering.registers import Opcode

if TYPE_CHECKING:
    from rabbet.backends.cuda.driver import CudaCommandList
    from rabbet.backends.cuda.space import CudaSpace

_DTYPES = {
    dtypes.float16: CudaDataType.CUDA_R_16F,
    dtypes.bfloat16: CudaDataType.CUDA_R_16BF,
    dtypes.float32: CudaDataType.CUDA_R_32F,
    dtypes.float64: CudaDataType.CUDA_R_64F,
}
# For each activation, without a bias and with one.
_EPILOGUES = {
    None: (lt.Epilogue.DEFAULT, lt.Epilogue.BIAS),
    RELU: (lt.Epilogue.RELU, lt.Epilogue.RELU_BIAS),
    GELU_TANH: (lt.Epilogue.GELU, lt.Epilogue.GELU_BIAS),
}
_MOST_WORKSPACE = 32 << 20
_MOST_ALGORITHMS = 8
_MOST_DESCRIPTORS = 1024
_MOST_REHEARSED_BYTES = 64 << 20
# The most rows of each bucket: four to an octave while the choice of tiles matters, as it does until they are many.
_BUCKETS = (1, 4, 8, 16, 24, *(n << k for k in range(3, 13) for n in (4, 5, 6, 7)), *(1 << k for k in range(15, 31, 2)))


@cache
def version() -> int:
    """cuBLASLt's version, as 130100 for 13.1; 0 if the library is not installed."""
    try:
        return int(lt.get_version())
    except DynamicLibNotFoundError:
        return 0


@cache
def _function(name: str) -> CFunction:
    def failure(status: int) -> Error:
        return Error(f"{name} failed: {lt.cuBLASLtError(status)}")

    return CFunction.of(ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path), name, failure)


class _Descriptor:
    """One of the library's objects, which is destroyed with this one."""

    def __init__(self, pointer: int, destroy: Callable[[int], None]) -> None:
        self.pointer, self._destroy = pointer, destroy

    def __del__(self) -> None:
        self._destroy(self.pointer)

    def having(self, put: Callable[..., None], dtype_of: Callable[[Any], Any], values: dict[Any, int]) -> "_Descriptor":
        """The descriptor with some attributes set, by the library's two functions for its kind."""
        for attribute, value in values.items():
            array = np.array(value, dtype_of(attribute))
            put(self.pointer, attribute, array.ctypes.data, array.nbytes)
        return self


def _new_layout(dtype: DType, rows: int, columns: int, batches: int, is_repeated: bool) -> _Descriptor:
    """The transposes of a batch of row-major matrices, or of one that is repeated."""
    layout = _Descriptor(lt.matrix_layout_create(_DTYPES[dtype], columns, rows, columns), lt.matrix_layout_destroy)
    values = {
        lt.MatrixLayoutAttribute.BATCH_COUNT: batches,
        lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET: 0 if is_repeated else rows * columns,
    }
    return layout.having(lt.matrix_layout_set_attribute, lt.get_matrix_layout_attribute_dtype, values)


_layout = lru_cache(_MOST_DESCRIPTORS)(_new_layout)


def _operation(spec: GemmSpec) -> _Descriptor:
    """All about a product but its sizes. Until a launch sets the bias's address, that only tells its alignment."""
    sums = dtypes.accumulator(spec.dtype)
    single = ComputeType.COMPUTE_32F_FAST_TF32 if spec.tf32 else ComputeType.COMPUTE_32F
    compute = ComputeType.COMPUTE_64F if sums == dtypes.float64 else single
    operation = _Descriptor(lt.matmul_desc_create(compute, _DTYPES[sums]), lt.matmul_desc_destroy)
    values = {
        lt.MatmulDescAttribute.TRANSA: Operation.T if spec.transposed else Operation.N,
        lt.MatmulDescAttribute.EPILOGUE: _EPILOGUES[spec.activation][spec.bias],
        lt.MatmulDescAttribute.BIAS_POINTER: ALIGNMENT if spec.bias else 0,
    }
    return operation.having(lt.matmul_desc_set_attribute, lt.get_matmul_desc_attribute_dtype, values)


@cache
def _preference() -> _Descriptor:
    """What algorithms must keep to. Partial sums stay in the type of the computation."""
    limit = lt.MatmulPreferenceAttribute
    values = {
        limit.MAX_WORKSPACE_BYTES: _MOST_WORKSPACE,
        limit.REDUCTION_SCHEME_MASK: lt.ReductionScheme.COMPUTE_TYPE,
        limit.MIN_ALIGNMENT_A_BYTES: ALIGNMENT,
        limit.MIN_ALIGNMENT_B_BYTES: ALIGNMENT,
        limit.MIN_ALIGNMENT_C_BYTES: ALIGNMENT,
        limit.MIN_ALIGNMENT_D_BYTES: ALIGNMENT,
    }
    preference = _Descriptor(lt.matmul_preference_create(), lt.matmul_preference_destroy)
    return preference.having(lt.matmul_preference_set_attribute, lt.get_matmul_preference_attribute_dtype, values)


def _layouts(spec: GemmSpec) -> tuple[_Descriptor, _Descriptor, _Descriptor]:
    """Those of y, x and the result. For an open number of rows, the last two are new ones, in which to set that."""
    batches, y = max(spec.batches), (spec.columns, spec.depth) if spec.transposed else (spec.depth, spec.columns)
    layout, rows = (_new_layout, 1) if dims.is_open(spec.rows) else (_layout, spec.rows)
    return (
        _layout(spec.dtype, *y, batches, spec.batches[1] == 1),
        layout(spec.dtype, rows, spec.depth, batches, spec.batches[0] == 1),
        layout(dtypes.float32 if spec.widens else spec.dtype, rows, spec.columns, batches, batches == 1),
    )


@cache
def _handle(device: int) -> int:
    """The library's handle for the device, which must be current. Threads share it.

    It is never destroyed: that waits for the whole device, which breaks any CUDA graph that a thread is capturing.
    """
    return int(lt.create())


@dataclass(frozen=True)
class GemmAlgorithm:
    """One of cuBLASLt's algorithms for a product; or, for an open number of rows, one for each bucket of those."""

    spec: GemmSpec
    settings: tuple[bytes, ...]
    """The library's `cublasLtMatmulAlgo_t` for each bucket."""
    workspace: int
    limits: tuple[int, ...] = ()
    """The most rows of each bucket but the last."""

    def enqueue(self, commands: "CudaCommandList", operands: Sequence[Address], workspace: Address) -> None:
        if self.limits:
            _load_kernels(self, commands.stream.space)
        commands.first_of([([self.spec.rows - 1], partial(self._enqueue, commands, operands, workspace))])

    def _enqueue(self, commands: "CudaCommandList", operands: Sequence[Address], workspace: Address) -> None:
        spec, number, stream = self.spec, commands.number, commands.stream
        x, y, *addends, result = map(commands.pointer_to, operands)
        descriptors = _operation(spec), *_layouts(spec)
        operation, y_layout, x_layout, layout = (number(descriptor.pointer) for descriptor in descriptors)

        def put(function: str, descriptor: int, attribute: int, value: int) -> None:
            commands.prepare(
                _function(function), descriptor, number(int(attribute)), commands.pointer(value), number(8)
            )

        if spec.bias:
            put("cublasLtMatmulDescSetAttribute", operation, lt.MatmulDescAttribute.BIAS_POINTER, addends[0])
        for descriptor in (x_layout, layout) if dims.is_open(spec.rows) else ():
            put("cublasLtMatrixLayoutSetAttribute", descriptor, lt.MatrixLayoutAttribute.COLS, number(spec.rows))
        settings = np.frombuffer(b"".join(self.settings), np.uint64).copy()
        scalars = np.array([spec.scale, spec.residual], dtypes.accumulator(spec.dtype))
        commands.held += descriptors, settings, scalars
        alpha, beta = (number(scalars.ctypes.data + n * scalars.itemsize) for n in (0, 1))
        with stream.space.current():
            handle = number(_handle(stream.space.number))
        offset = commands.compute(
            Opcode.MULTIPLY, commands.bucket(spec.rows, self.limits), number(len(self.settings[0]))
        )
        algorithm = commands.compute(Opcode.ADD, number(settings.ctypes.data), offset)
        product, addend = (alpha, y, y_layout, x, x_layout), (beta, addends[-1] if spec.residual else result, layout)
        how = algorithm, commands.pointer_to(workspace), number(self.workspace), number(stream.pointer)
        commands.call(_function("cublasLtMatmul"), handle, operation, *product, *addend, result, layout, *how)


@lru_cache(_MOST_DESCRIPTORS)
def _load_kernels(algorithm: GemmAlgorithm, space: "CudaSpace") -> None:
    """The library loads a kernel at its first launch, which takes up to 20 ms that no call should have to wait.

    So each is launched once here, but for those of operands so large that their calls take long anyway.
    """
    spec, fewest = algorithm.spec, dict[bytes, int]()
    row_bytes = max(spec.depth, spec.columns) * spec.dtype.itemsize
    for settings, rows in zip(algorithm.settings, (*algorithm.limits, algorithm.limits[-1] + 1), strict=True):
        if rows * row_bytes <= _MOST_REHEARSED_BYTES:
            fewest.setdefault(settings, rows)
    each = [GemmAlgorithm(replace(spec, rows=rows), (x,), algorithm.workspace) for x, rows in fewest.items()]
    result_bytes = max(fewest.values(), default=0) * row_bytes
    operand_bytes = max(result_bytes, spec.depth * spec.columns * spec.dtype.itemsize)
    benchmarks.rehearse(each, operand_bytes, result_bytes, space)


def candidates(spec: GemmSpec, device: int) -> list[Callable[[], GemmAlgorithm]]:
    """A function that makes each algorithm, in the order of the library's estimates; none if it refuses the spec."""
    if not dims.is_open(spec.rows):
        return [
            partial(GemmAlgorithm, spec, (settings,), workspace) for settings, workspace in _suggested(spec, device)
        ]
    chosen: list[tuple[bytes, int, int]] = []
    for least, most in _buckets(spec):
        found = (
            (settings, workspace)
            for settings, _ in _suggested(replace(spec, rows=most), device)
            if (workspace := _workspace_for(spec, settings, least, most, device)) is not None
        )
        if (best := next(found, None)) is None:
            return []
        chosen.append((*best, most))
    settings, workspaces, limits = zip(*chosen, strict=True)
    return [partial(GemmAlgorithm, spec, settings, max(workspaces), limits[:-1])]


def _buckets(spec: GemmSpec) -> Iterator[tuple[int, int]]:
    """The least and the most rows of each bucket that a call can fall into."""
    least, most = dims.bounds(spec.rows)
    least, most = max(least, 1), min(most, dims.LARGEST, MOST_ELEMENTS // max(spec.depth, spec.columns))
    for limit in (*(n for n in _BUCKETS if least <= n < most), most):
        yield least, limit
        least = limit + 1


def _suggested(spec: GemmSpec, device: int) -> list[tuple[bytes, int]]:
    """The library's best algorithms for fixed sizes, each with its workspace."""
    found, count = np.zeros(_MOST_ALGORITHMS, lt.matmul_heuristic_result_dtype), np.zeros((), np.int32)
    try:
        descriptors = _operation(spec), *_layouts(spec), _preference()
        operation, y, x, result, preference = (descriptor.pointer for descriptor in descriptors)
        problem = operation, y, x, result, result, preference
        lt.matmul_algo_get_heuristic(_handle(device), *problem, len(found), found.ctypes.data, count.ctypes.data)
    except lt.cuBLASLtError:
        return []
    return list(zip((x.tobytes() for x in found["algo"][:count]), found["workspace_size"].tolist(), strict=False))


def _workspace_for(spec: GemmSpec, settings: bytes, least: int, most: int, device: int) -> int | None:
    """What an algorithm needs throughout a bucket; None if the library refuses it near either end, odd or even."""
    algorithm, found = np.frombuffer(settings, np.uint64).copy(), np.zeros(1, lt.matmul_heuristic_result_dtype)
    operation, needs = _operation(spec), []
    for rows in {least, min(least + 1, most), max(most - 1, least), most}:
        layouts = _layouts(replace(spec, rows=rows))
        y, x, result = (layout.pointer for layout in layouts)
        try:
            problem = operation.pointer, y, x, result, result
            lt.matmul_algo_check(_handle(device), *problem, algorithm.ctypes.data, found.ctypes.data)
        except lt.cuBLASLtError:
            return None
        needs.append(int(found["workspace_size"][0]))
    return max(needs)
