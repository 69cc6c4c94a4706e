"""Matrix decompositions and solvers, over stacks of finite matrices. A matrix that has no answer gives NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.graph import attributes, dims, dtypes
from rabbet.graph.conditions import assume_equal
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.ops import Kind, primitive, require
from rabbet.graph.types import TensorType

_DTYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


def _check_matrices(x: TensorType, *, square: bool = True) -> None:
    require(x.dtype in _DTYPES, "it is not defined for this dtype")
    require(x.ndim >= 2, "it is not a matrix or a stack of them")
    require(not square or x.shape[-1] == x.shape[-2], "the matrices are not square")


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _or_nan(function: Callable[..., NDArray]) -> Callable[..., NDArray]:
    """NumPy refuses a whole stack for one bad matrix. Compiled code cannot, so here that matrix alone gives NaN."""

    def meaning(*operands: NDArray) -> NDArray:
        try:
            return function(*operands)
        except np.linalg.LinAlgError:
            if operands[0].ndim == 2:
                return np.full_like(operands[-1], np.nan)
            return np.stack([meaning(*matrices) for matrices in zip(*operands, strict=True)])

    return meaning


@primitive(Kind.ANCHOR, _or_nan(np.linalg.cholesky))
def cholesky(x: TensorType) -> TensorType:
    """The lower triangular `L` with `L @ L^H == x`, from the lower triangle of `x`."""
    _check_matrices(x)
    return x


@primitive(Kind.ANCHOR, _or_nan(np.linalg.solve))
def solve(x: TensorType, y: TensorType) -> TensorType:
    """The matrices `z` with `x @ z == y`."""
    _check_matrices(x)
    require(
        x.dtype == y.dtype and assume_equal(x.shape[:-1], y.shape[:-1]),
        "the right-hand sides do not match the matrices",
    )
    return y


@primitive(Kind.ANCHOR, np.linalg.slogdet)
def slogdet(x: TensorType) -> list[TensorType]:
    """The determinant's sign, and the logarithm of its magnitude."""
    _check_matrices(x)
    return [x.with_shape(x.shape[:-2]), TensorType(x.shape[:-2], _real(x.dtype))]


@primitive(Kind.ANCHOR, np.linalg.eigh)
def eigh(x: TensorType) -> list[TensorType]:
    """The ascending eigenvalues, and the eigenvectors, of the Hermitian matrix with the lower triangle of `x`."""
    _check_matrices(x)
    return [TensorType(x.shape[:-1], _real(x.dtype)), x]


@primitive(Kind.ANCHOR, np.linalg.eig)
def eig(x: TensorType) -> list[TensorType]:
    """The eigenvalues, in no set order, and the eigenvectors. Both are complex."""
    _check_matrices(x)
    dtype = np.promote_types(x.dtype, dtypes.complex64)
    return [TensorType(x.shape[:-1], dtype), x.with_dtype(dtype)]


@primitive(Kind.ANCHOR, lambda x, full: np.linalg.qr(x, "complete" if full else "reduced"), attributes.Factorization)
def qr(x: TensorType, *, full: bool) -> list[TensorType]:
    """`Q`, with orthonormal columns and square if `full`, and the upper triangular `R`."""
    _check_matrices(x, square=False)
    *batch, rows, columns = x.shape
    inner = rows if full else dims.minimum(rows, columns)
    return [x.with_shape((*batch, rows, inner)), x.with_shape((*batch, inner, columns))]


def _svd(x: NDArray, *, full: bool) -> Any:
    return np.linalg.svd(x, full_matrices=full)


@primitive(Kind.ANCHOR, _svd, attributes.Factorization)
def svd(x: TensorType, *, full: bool) -> list[TensorType]:
    """`U`, the descending singular values, and `V^H`. If `full`, the two matrices are square."""
    _check_matrices(x, square=False)
    *batch, rows, columns = x.shape
    rank = dims.minimum(rows, columns)
    return [
        x.with_shape((*batch, rows, rows if full else rank)),
        TensorType((*batch, rank), _real(x.dtype)),
        x.with_shape((*batch, columns if full else rank, columns)),
    ]
