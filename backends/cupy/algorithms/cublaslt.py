"""Algorithms for matrix products, from cuBLASLt. The numbers are those of cublasLt.h.

The library's matrices are column-major, so it is asked for the transpose `y.T @ x.T`, which has the same bytes.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from rabbet.backends.cupy.algorithms.native import Library, Owned
from rabbet.backends.cupy.specs import ALIGNMENT, GELU_TANH, RELU, GemmSpec

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaStream

CUBLASLT = Library("cublasLt", "GetStatusString")

ACTIVATIONS = {None: 0, RELU: 2, GELU_TANH: 32}
_PLAIN, _BIAS = 1, 4
_DTYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT, _COMPUTE_DOUBLE, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_FIRST, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_BATCHES, _BATCH_STRIDE = 5, 6
_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2
_MOST_WORKSPACE = 32 << 20
_MOST_ALGORITHMS = 8

_Algorithm = c_uint64 * 8


class _Suggestion(ctypes.Structure):
    _fields_ = (("algorithm", _Algorithm), ("workspace", c_size_t), ("rest", c_int * 6))


def _create(kind: str, arguments: Sequence[Any], attributes: dict[int, Any]) -> Owned:
    made = Owned.create(CUBLASLT, kind, *arguments)
    for number, value in attributes.items():
        CUBLASLT(f"{kind}SetAttribute", made, number, byref(value), c_size_t(ctypes.sizeof(value)))
    return made


def _describe(gemm: GemmSpec, bias: int) -> tuple[Owned, Owned, Owned, Owned]:
    """The operation, and the layouts of y, x and the result."""

    def layout(rows: int, columns: int, batches: int) -> Owned:
        stacking = {_BATCHES: c_int(max(gemm.batches)), _BATCH_STRIDE: c_int64(rows * columns if batches > 1 else 0)}
        return _create("MatrixLayout", (_DTYPES[gemm.dtype.name], *map(c_int64, (columns, rows, columns))), stacking)

    compute = (_COMPUTE_TF32 if gemm.tf32 else _COMPUTE_FLOAT, _DTYPES["float32"])
    attributes = {
        _TRANSPOSE_FIRST: c_int(gemm.transposed),
        _EPILOGUE: c_int(ACTIVATIONS[gemm.activation] + _BIAS * gemm.bias or _PLAIN),
        _BIAS_POINTER: c_void_p(bias),
    }
    y = (gemm.columns, gemm.depth) if gemm.transposed else (gemm.depth, gemm.columns)
    return (
        _create("MatmulDesc", (_COMPUTE_DOUBLE, _DTYPES["float64"]) if gemm.dtype == float else compute, attributes),
        layout(*y, gemm.batches[1]),
        layout(gemm.rows, gemm.depth, gemm.batches[0]),
        layout(gemm.rows, gemm.columns, max(gemm.batches)),
    )


@cache
def _handle(device: int) -> Owned:
    """For the device, which is current. Threads may share it."""
    return Owned.create(CUBLASLT, "")


@dataclass(frozen=True)
class GemmAlgorithm:
    gemm: GemmSpec
    algorithm: bytes
    workspace: int

    def bind(self, addresses: Sequence[int], workspace: int, stream: "CudaStream") -> Callable[[], None]:
        gemm = self.gemm
        operation, y_layout, x_layout, layout = _describe(gemm, addresses[2] if gemm.bias else 0)
        x, y, *_, result = pointers = list(map(c_void_p, addresses))
        scalar = c_double if gemm.dtype == float else c_float
        product = (byref(scalar(1)), y, y_layout, x, x_layout)
        addend = (byref(scalar(gemm.residual)), pointers[-2] if gemm.residual else result, layout)
        how = (_Algorithm.from_buffer_copy(self.algorithm), c_void_p(workspace), c_size_t(self.workspace))
        with stream.space.current():
            handle, queue = _handle(stream.space.number), c_void_p(stream.pointer)
        return partial(CUBLASLT, "Matmul", handle, operation, *product, *addend, result, layout, *how, queue)


def candidates(gemm: GemmSpec, device: int) -> list[Callable[[], GemmAlgorithm]]:
    """Builders of the plans that keep their sums in float32 or wider, in the order of the library's estimates."""
    # The bias is not read here: its address only tells its alignment.
    operation, y, x, result = _describe(gemm, ALIGNMENT if gemm.bias else 0)
    limits = {_WORKSPACE: c_uint64(_MOST_WORKSPACE), _REDUCTIONS: c_int(_REDUCE_IN_COMPUTE_TYPE)}
    preference = _create("MatmulPreference", (), limits | dict.fromkeys(_ALIGNMENTS, c_int(ALIGNMENT)))
    found, count = (_Suggestion * _MOST_ALGORITHMS)(), c_int()
    problem = (operation, y, x, result, result, preference)
    CUBLASLT("MatmulAlgoGetHeuristic", _handle(device), *problem, len(found), found, byref(count))
    return [partial(GemmAlgorithm, gemm, bytes(one.algorithm), one.workspace) for one in found[: count.value]]
