"""Algorithms for matrix products, from cuBLASLt through nvmath-python.

The library's matrices are column-major, so it is asked for the transpose `y.T @ x.T`, which has the same bytes.
Descriptors are never changed once they are made, so threads, shapes and bindings share them through bounded caches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType, Operation

from rabbet.backends.cupy.specs import ALIGNMENT, GELU_TANH, RELU, GemmSpec
from rabbet.graph import DType, Error, dtypes

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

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


@cache
def version() -> int:
    """cuBLASLt's version, as 130100 for 13.1; 0 if the library is not installed."""
    try:
        return int(lt.get_version())
    except DynamicLibNotFoundError:
        return 0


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


@lru_cache(_MOST_DESCRIPTORS)
def _layout(dtype: DType, rows: int, columns: int, batches: int, is_repeated: bool) -> _Descriptor:
    """The transposes of a batch of row-major matrices, or of one that is repeated."""
    layout = _Descriptor(lt.matrix_layout_create(_DTYPES[dtype], columns, rows, columns), lt.matrix_layout_destroy)
    values = {
        lt.MatrixLayoutAttribute.BATCH_COUNT: batches,
        lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET: 0 if is_repeated else rows * columns,
    }
    return layout.having(lt.matrix_layout_set_attribute, lt.get_matrix_layout_attribute_dtype, values)


@lru_cache(_MOST_DESCRIPTORS)
def _operation(dtype: DType, tf32: bool, transposed: bool, epilogue: Any, bias: int) -> _Descriptor:
    """All about a product but its sizes. `bias` is an address."""
    sums = dtypes.accumulator(dtype)
    single = ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else ComputeType.COMPUTE_32F
    compute = ComputeType.COMPUTE_64F if sums == dtypes.float64 else single
    operation = _Descriptor(lt.matmul_desc_create(compute, _DTYPES[sums]), lt.matmul_desc_destroy)
    values = {
        lt.MatmulDescAttribute.TRANSA: Operation.T if transposed else Operation.N,
        lt.MatmulDescAttribute.EPILOGUE: epilogue,
        lt.MatmulDescAttribute.BIAS_POINTER: bias,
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


def _describe(spec: GemmSpec, bias: int) -> tuple[_Descriptor, _Descriptor, _Descriptor, _Descriptor]:
    """The operation, and the layouts of y, x and the result."""
    batches, y = max(spec.batches), (spec.columns, spec.depth) if spec.transposed else (spec.depth, spec.columns)
    return (
        _operation(spec.dtype, spec.tf32, spec.transposed, _EPILOGUES[spec.activation][spec.bias], bias),
        _layout(spec.dtype, *y, batches, spec.batches[1] == 1),
        _layout(spec.dtype, spec.rows, spec.depth, batches, spec.batches[0] == 1),
        _layout(spec.dtype, spec.rows, spec.columns, batches, batches == 1),
    )


@cache
def _handle(device: int) -> int:
    """The library's handle for the device, which must be current. Threads share it.

    It is never destroyed: that waits for the whole device, which breaks any CUDA graph that a thread is capturing.
    """
    return int(lt.create())


@dataclass(frozen=True)
class GemmAlgorithm:
    """One of cuBLASLt's algorithms for a product."""

    spec: GemmSpec
    settings: bytes
    """The library's `cublasLtMatmulAlgo_t`."""
    workspace: int

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], None]:
        spec, (x, y, *_, result) = self.spec, addresses
        descriptors = _describe(spec, addresses[2] if spec.bias else 0)
        operation, y_layout, x_layout, layout = (descriptor.pointer for descriptor in descriptors)
        settings = np.frombuffer(self.settings, np.uint8).copy()
        scalars = np.array([1, spec.residual], dtypes.accumulator(spec.dtype))
        alpha = scalars.ctypes.data
        beta = alpha + scalars.itemsize
        with stream.space.current():
            handle = _handle(stream.space.number)
        product, addend = (alpha, y, y_layout, x, x_layout), (beta, addresses[-2] if spec.residual else result, layout)
        how = settings.ctypes.data, workspace, self.workspace, stream.pointer
        arguments = handle, operation, *product, *addend, result, layout, *how

        def launch(_alive: object = (descriptors, settings, scalars)) -> None:
            try:
                lt.matmul(*arguments)
            except lt.cuBLASLtError as error:
                raise Error(f"cublasLtMatmul failed: {error}") from None

        return launch


def candidates(spec: GemmSpec, device: int) -> list[Callable[[], GemmAlgorithm]]:
    """A function that makes each algorithm, in the order of the library's estimates; none if it refuses the spec."""
    found, count = np.zeros(_MOST_ALGORITHMS, lt.matmul_heuristic_result_dtype), np.zeros((), np.int32)
    try:
        # The bias is not read here: its address only tells its alignment.
        descriptors = *_describe(spec, ALIGNMENT if spec.bias else 0), _preference()
        operation, y, x, result, preference = (descriptor.pointer for descriptor in descriptors)
        problem = operation, y, x, result, result, preference
        lt.matmul_algo_get_heuristic(_handle(device), *problem, len(found), found.ctypes.data, count.ctypes.data)
    except lt.cuBLASLtError:
        return []
    suggestions = zip(found["algo"][:count], found["workspace_size"].tolist(), strict=False)
    return [partial(GemmAlgorithm, spec, settings.tobytes(), workspace) for settings, workspace in suggestions]
