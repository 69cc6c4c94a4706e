"""Sorting and searching. Where the result's size depends on the data, only that size leaves the graph."""

from typing import Literal

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.layers import layer
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp.arithmetic import minimum
from rabbet.frontend.xp.creation import arange, zeros
from rabbet.frontend.xp.logic import isnan, where
from rabbet.frontend.xp.manipulation import concat, flip, moveaxis, reshape
from rabbet.frontend.xp.operands import (
    Span,
    axis_of,
    cast,
    counted,
    promoted,
    reshaped,
    sliced,
    value_of,
    windowed,
    without,
)
from rabbet.frontend.xp.statistics import count_nonzero, cumulative_sum
from rabbet.graph import Kind, ModelError, Value, attributes, dims, dtypes, require
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly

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
    position, indices = true_places(mask, count=size_of(count_nonzero(mask), 0, mask.size)), []
    for extent in value.shape[:0:-1]:
        indices.append(position % extent)
        position = position // extent
    return (position, *reversed(indices))


@layer(Kind.ANCHOR, attributes.Count)
def true_places(mask: Array, *, count: int) -> Array:
    """Where the first `count` true elements of a vector are. Past the last, it is 0."""
    # Each true element writes its position to its rank among them, and the others to a spare slot at the end.
    slots = where(mask, minimum(cumulative_sum(mask) - 1, count), count)
    table = zeros(count + 1, dtype=dtypes.int64).value
    table = p.scatter(table, arange(mask.size).value, slots.value, axis=0, mode="update")
    return Array(sliced(table, 0, slice(count)))


@layer(Kind.ANCHOR, attributes.TopK)
def top_places(x: Array, *, k: int, largest: bool) -> Array:
    """Where the `k` largest or smallest elements along the last axis are, in order. Of equals, the first wins."""
    if not largest:
        order = Array(p.sort.apply(x.value, axis=x.ndim - 1)[1])
    else:
        # Reversing both before and after leaves equal elements in their order.
        order = x.shape[-1] - 1 - flip(Array(p.sort.apply(flip(x, axis=-1).value, axis=x.ndim - 1)[1]), axis=-1)
    require(k <= x.shape[-1], f"the last axis of {x.value.type} has no {k} elements")
    return Array(windowed(order.value, [Span(0, n) for n in (*x.shape[:-1], k)]))


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: Literal["left", "right"] = "left", sorter: "ArrayLike | None" = None
) -> Array:
    """Where each of `x2` would go in the ascending vector `x1`: before its equals, or with "right" after them."""
    require(side in ("left", "right"), f"side is 'left' or 'right', not {side!r}")
    table, sought = map(Array, promoted(x1, x2))
    if table.ndim != 1:
        raise ModelError(f"searchsorted in {table.value.type}: it is not a vector")
    table, count = table if sorter is None else table[sorter], table.size
    if dims.is_open(count) and possibly(count == 0):
        # An empty table has no element to look at.
        table = concat([table, zeros(1, dtype=table.dtype)])
    # A binary search for all at once, which settles one bit of the answer in each step.
    found = zeros(sought.shape, dtype=dtypes.int64)
    for bit in reversed(range(min(dims.upper_bound(count), 2**32).bit_length())):
        further = minimum(found + (1 << bit), count)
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
    order = moveaxis(top_places(moveaxis(Array(x), axis, -1), k=x.shape[axis], largest=bool(descending)), -1, axis)
    grid = [order.value if i == axis else counted(n, x.ndim, i) for i, n in enumerate(x.shape)]
    return Array(p.gather(x, *grid, axis=0)), order
