"""Products of matrices and of vectors."""

from collections.abc import Sequence
from math import prod

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.arithmetic import conj
from rabbet.frontend.xp.manipulation import moveaxis
from rabbet.frontend.xp.operands import (
    axes_of,
    axis_of,
    cast,
    promoted,
    ranked,
    reshaped,
    transposed,
    value_of,
    without,
)
from rabbet.frontend.xp.statistics import sum
from rabbet.graph import ModelError, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import assume, assume_equal

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`. Leading axes broadcast, and a vector stands for a row on the left or a column on the right."""
    x, y = promoted(x1, x2)
    if not (x.ndim and y.ndim) or not assume(x.shape[-1] == y.shape[-min(2, y.ndim)]):
        raise _mismatch("matmul", x, y)
    rank = max(x.ndim, y.ndim, 2)
    result = p.matmul(ranked(x, rank), ranked(reshaped(y, (y.size, 1)) if y.ndim == 1 else y, rank))
    added = [axis for axis, operand in ((rank - 2, x), (rank - 1, y)) if operand.ndim == 1]
    return Array(reshaped(result, without(result.shape, added)) if added else result)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Each matrix transposed."""
    return moveaxis(x, -1, -2)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Array:
    """The sum of products over pairs of axes. A number pairs so many last axes of `x1` with the first of `x2`."""
    x, y = promoted(x1, x2)
    left, right = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    left, right = axes_of(x, left), axes_of(y, right)
    if not assume_equal(inner := tuple(x.shape[axis] for axis in left), tuple(y.shape[axis] for axis in right)):
        raise _mismatch("tensordot", x, y)
    rows, columns = without(x.shape, left), without(y.shape, right)
    x = reshaped(transposed(x, (*without(tuple(range(x.ndim)), left), *left)), (prod(rows), prod(inner)))
    y = reshaped(transposed(y, (*right, *without(tuple(range(y.ndim)), right))), (prod(inner), prod(columns)))
    return Array(reshaped(p.matmul(x, y), rows + columns))


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along an axis, with those of `x1` conjugated."""
    x, y = promoted(x1, x2)
    if not assume(x.shape[axis_of(x, axis)] == y.shape[axis_of(y, axis)]):
        raise _mismatch("vecdot", x, y)
    wide = dtypes.accumulator(x.dtype)
    first, second = (moveaxis(Array(cast(operand, wide)), axis, -1) for operand in (x, y))
    return Array(cast(value_of(sum(conj(first) * second, axis=-1, dtype=wide)), x.dtype))


def _mismatch(name: str, x: Value, y: Value) -> ModelError:
    return ModelError(f"{name} of {x.type} and {y.type}: the extents that are summed over differ")
