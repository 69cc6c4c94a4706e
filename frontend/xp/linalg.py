"""Linear algebra on stacks of matrices: the standard's `linalg` extension.

Nothing here raises because of a matrix's elements, as compiled code could not. A matrix that has no answer, or that
holds an infinity or a NaN, gives NaN.
"""

from math import inf, nan
from typing import Literal, NamedTuple

from rabbet.frontend import xp
from rabbet.frontend.array import Array, ArrayLike, as_array
from rabbet.frontend.xp.operands import Axes, axes_of, axis_of, promoted
from rabbet.frontend.xp.products import matmul, matrix_transpose, tensordot, vecdot
from rabbet.graph import DType, ModelError, Op, dims, dtypes, require
from rabbet.graph.conditions import assume
from rabbet.graph.primitives import linalg as p

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class Eigen(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QR(NamedTuple):
    Q: Array
    R: Array


class SignedLog(NamedTuple):
    sign: Array
    logabsdet: Array


class SVD(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` with `L @ L^H == x`, or with `upper` its conjugate transpose."""
    (factor,) = _decompose(p.cholesky, _adjoint(_matrices(x)) if upper else x)
    return _adjoint(factor) if upper else factor


def eig(x: ArrayLike, /) -> Eigen:
    """The complex eigenvalues, in no set order, and the eigenvectors as columns."""
    return Eigen(*_decompose(p.eig, x))


def eigvals(x: ArrayLike, /) -> Array:
    """The complex eigenvalues, in no set order."""
    return eig(x).eigenvalues


def eigh(x: ArrayLike, /) -> Eigen:
    """The ascending eigenvalues of Hermitian matrices, and the eigenvectors as columns."""
    return Eigen(*_decompose(p.eigh, x))


def eigvalsh(x: ArrayLike, /) -> Array:
    """The ascending eigenvalues of Hermitian matrices."""
    return eigh(x).eigenvalues


def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """`Q` with orthonormal columns, square if "complete", and the upper triangular `R` with `Q @ R == x`."""
    require(mode in ("reduced", "complete"), f"mode is 'reduced' or 'complete', not {mode!r}")
    return QR(*_decompose(p.qr, x, full=mode == "complete"))


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition, with the values in descending order."""
    return SVD(*_decompose(p.svd, x, full=bool(full_matrices)))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in descending order."""
    return svd(x, full_matrices=False).S


def slogdet(x: ArrayLike, /) -> SignedLog:
    """The determinant's sign, and the natural logarithm of its magnitude."""
    return SignedLog(*_decompose(p.slogdet, x))


def det(x: ArrayLike, /) -> Array:
    """The determinant."""
    sign, logarithm = slogdet(x)
    return sign * xp.exp(logarithm)


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The `z` with `x1 @ z == x2`, where `x2` is one vector or a stack of matrices."""
    left, right = map(Array, promoted(_matrices(x1), x2, inexact=True))
    if not right.ndim or not assume(right.shape[-min(2, right.ndim)] == left.shape[-2]):
        raise ModelError(f"solve of {left.value.type} and {right.value.type}: the numbers of rows differ")
    if right.ndim == 1:
        return solve(left, right[:, None])[..., 0]
    batch = xp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return _decompose(p.solve, *(xp.broadcast_to(x, batch + x.shape[-2:]) for x in (left, right)))[0]


def inv(x: ArrayLike, /) -> Array:
    """The inverse."""
    matrices = _matrices(x)
    return solve(matrices, xp.eye(matrices.shape[-2], dtype=matrices.dtype))


def pinv(x: ArrayLike, /, *, rtol: "ArrayLike | None" = None) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    u, s, vh = svd(x, full_matrices=False)
    inverted = xp.where(s > _cutoff(_matrices(x), s, rtol), 1 / s, 0)
    return _adjoint(vh) @ (inverted[..., None] * _adjoint(u))


def matrix_rank(x: ArrayLike, /, *, rtol: "ArrayLike | None" = None) -> Array:
    """How many singular values exceed `rtol` times the largest."""
    s = svdvals(x)
    return xp.count_nonzero(s > _cutoff(_matrices(x), s, rtol), axis=-1)


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """Square matrices to an integer power."""
    base = inv(x) if n < 0 else _matrices(x)
    require(base.shape[-1] == base.shape[-2], f"matrix_power of {base.value.type}: the matrices are not square")
    result = +base if n else xp.broadcast_to(xp.eye(base.shape[-1], dtype=base.dtype), base.shape)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix, counted upwards from the main one."""
    block = _matrices(x)[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = block.shape
    if dims.is_open(rows, columns):  # A slice's step is a number.
        along = xp.arange(dims.minimum(rows, columns))
        return block[..., along, along]
    return xp.reshape(block, (*batch, rows * columns))[..., :: columns + 1][..., : min(rows, columns)]


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DType | None = None) -> Array:
    """The sum of a diagonal of each matrix."""
    return xp.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of the products of two vectors' elements."""
    x, y = as_array(x1), as_array(x2)
    require(x.ndim == y.ndim == 1, f"outer of {x.value.type} and {y.value.type}: they are not both vectors")
    return x[:, None] * y


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross products of the three-element vectors along an axis."""
    x, y = as_array(x1), as_array(x2)
    if not x.shape[axis_of(x.value, axis)] == y.shape[axis_of(y.value, axis)] == 3:
        raise ModelError(f"cross of {x.value.type} and {y.value.type}: axis {axis} does not have three elements")
    a, b = xp.unstack(x, axis=axis), xp.unstack(y, axis=axis)
    return xp.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over these axes, or over all; for an `ord` of 0, the count of nonzeros."""
    magnitudes = xp.abs(Array(promoted(x, inexact=True)[0]))
    wide, axes = xp.astype(magnitudes, dtypes.accumulator(magnitudes.dtype)), axes_of(magnitudes.value, axis)
    if ord == inf:
        norm = xp.maximum(xp.max(wide, axis=axes, keepdims=keepdims), 0)
    elif ord == 2:
        norm = xp.sqrt(xp.sum(xp.square(wide), axis=axes, keepdims=keepdims))
    elif ord in (-inf, 0, 1):
        norm = {-inf: xp.min, 0: xp.count_nonzero, 1: xp.sum}[ord](wide, axis=axes, keepdims=keepdims)
    else:
        norm = xp.sum(wide**ord, axis=axes, keepdims=keepdims) ** (1 / ord)
    return xp.astype(norm, magnitudes.dtype)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro") -> Array:
    """The Frobenius or the nuclear norm, or the one that a vector norm of order 1, 2 or inf induces.

    A negative order takes the least, instead of the greatest, of the column sums, singular values or row sums.
    """
    matrices = _matrices(x)
    if ord in ("fro", None):
        norm = vector_norm(matrices, axis=(-2, -1))
    elif ord == "nuc":
        norm = xp.sum(svdvals(matrices), axis=-1)
    elif ord in (1, -1, 2, -2, inf, -inf):
        order = float(ord)
        sizes = (
            svdvals(matrices) if abs(order) == 2 else vector_norm(matrices, axis=-2 if abs(order) == 1 else -1, ord=1)
        )
        norm = vector_norm(sizes, axis=-1, ord=order * inf)
    else:
        raise ModelError(f"matrices have no norm of order {ord!r}")
    return norm[..., None, None] if keepdims else norm


def _matrices(x: ArrayLike) -> Array:
    array = as_array(x)
    if array.ndim < 2:
        raise ModelError(f"{array.value.type} is not a matrix or a stack of them")
    return array


def _adjoint(x: Array) -> Array:
    return xp.conj(x).mT


def _cutoff(x: Array, singular_values: Array, rtol: "ArrayLike | None") -> Array:
    rtol = as_array(dims.maximum(*x.shape[-2:])) * xp.finfo(singular_values).eps if rtol is None else rtol
    return xp.max(singular_values, axis=-1, keepdims=True) * xp.asarray(rtol, dtype=singular_values.dtype)[..., None]


def _decompose(op: Op, x: ArrayLike, *others: Array, **attrs: bool) -> list[Array]:
    """Apply a primitive that takes only finite matrices, as LAPACK may never return from others, and no halves."""
    operands = [Array(value) for value in promoted(_matrices(x), *others, inexact=True)]
    dtype = operands[0].dtype
    matrices, *rest = (xp.astype(operand, dtypes.accumulator(dtype)) for operand in operands)
    finite = xp.all(xp.isfinite(matrices), axis=(-2, -1))

    def where_finite(y: Array, otherwise: float) -> Array:
        return xp.where(xp.reshape(finite, finite.shape + (1,) * (y.ndim - finite.ndim)), y, otherwise)

    results = map(Array, op.apply(where_finite(matrices, 0).value, *(y.value for y in rest), **attrs))
    return [xp.astype(where_finite(y, nan), dtype if y.dtype == matrices.dtype else y.dtype) for y in results]
