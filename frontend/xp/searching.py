"""Sorting and searching. Where the result's size depends on the data, only that size leaves the graph."""

from typing import Literal

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.stages import concrete, holding
from rabbet.frontend.xp.arithmetic import minimum
from rabbet.frontend.xp.creation import arange, zeros
from rabbet.frontend.xp.logic import isnan, where
from rabbet.frontend.xp.manipulation import flip, reshape
from rabbet.frontend.xp.operands import axis_of, cast, promoted, reshaped, sliced, value_of, without
from rabbet.frontend.xp.statistics import count_nonzero, cumulative_sum
from rabbet.graph import ModelError, Value, dtypes, require
from rabbet.graph import primitives as p

__all__ = ["argmax", "argmin", "argsort", "nonzero", "searchsorted", "sort"]


def argmax(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first greatest element along an axis, or in the flattened array. NaN counts as greatest."""
    return _find("max", value_of(x), axis, keepdims)


def argmin(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first least element along an axis, or in the flattened array. NaN counts as least."""
    return _find("min", value_of(x), axis, keepdims)


def sort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis, with NaN as the greatest. Equal elements always keep their order."""
    return _sort(value_of(x), axis, descending)[0]


def argsort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The indices that `sort` would take the elements from."""
    return _sort(value_of(x), axis, descending)[1]


def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """The indices of the nonzero elements, one vector for each axis, in row-major order."""
    value = value_of(x)
    if not value.ndim:
        raise ModelError(f"nonzero of {value.type}: it has no axes")
    mask = reshape(Array(cast(value, dtypes.bool_)), value.size)
    # The very mask that was counted must be the one that is used: computed again, it might round another way.
    with holding(lambda: [mask]):
        count = int(concrete(count_nonzero(mask)))
    # Each nonzero element writes its position to its rank among them, and the others to a spare slot at the end.
    slots = where(mask, cumulative_sum(mask) - 1, count)
    table = p.scatter(
        zeros(count + 1, dtype=dtypes.int64).value, arange(value.size).value, slots.value, axis=0, mode="update"
    )
    position, indices = Array(sliced(table, 0, slice(count))), []
    for extent in value.shape[:0:-1]:
        indices.append(position % extent)
        position = position // extent
    return (position, *reversed(indices))


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: Literal["left", "right"] = "left", sorter: "ArrayLike | None" = None
) -> Array:
    """Where each of `x2` would go in the ascending vector `x1`: before its equals, or with "right" after them."""
    require(side in ("left", "right"), f"side is 'left' or 'right', not {side!r}")
    table, sought = map(Array, promoted(x1, x2))
    if table.ndim != 1:
        raise ModelError(f"searchsorted in {table.value.type}: it is not a vector")
    table = table if sorter is None else table[sorter]
    # A binary search for all at once, which settles one bit of the answer in each step.
    found = zeros(sought.shape, dtype=dtypes.int64)
    for bit in reversed(range(table.size.bit_length())):
        further = minimum(found + (1 << bit), table.size)
        last = table[further - 1]
        found = where(_precedes(last, sought) if side == "left" else ~_precedes(sought, last), further, found)
    return found


def _precedes(x: Array, y: Array) -> Array:
    return (x < y) | (isnan(y) & ~isnan(x)) if dtypes.is_float(x.dtype) else x < y


def _find(reducer: Literal["max", "min"], x: Value, axis: int | None, keepdims: bool) -> Array:
    if axis is None:
        index = p.arg_reduce(reshaped(x, (x.size,)), reducer=reducer, axis=0)
        return Array(reshaped(index, (1,) * x.ndim if keepdims else ()))
    axis = axis_of(x, axis)
    index = p.arg_reduce(x, reducer=reducer, axis=axis)
    return Array(index if keepdims else reshaped(index, without(x.shape, [axis])))


def _sort(x: Value, axis: int, descending: bool) -> tuple[Array, Array]:
    axis = axis_of(x, axis)
    if not descending:
        elements, order = map(Array, p.sort.apply(x, axis=axis))
        return elements, order
    # Reversing both before and after leaves equal elements in their order.
    elements, order = _sort(flip(Array(x), axis=axis).value, axis, descending=False)
    return flip(elements, axis=axis), x.shape[axis] - 1 - flip(order, axis=axis)
