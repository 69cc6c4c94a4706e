"""Selecting elements and assigning to them, by NumPy's rules for every form of index."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet.frontend.array import Array, ArrayIndexError, ArrayLike, as_array
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp import statistics
from rabbet.frontend.xp.arithmetic import minimum
from rabbet.frontend.xp.creation import arange, asarray
from rabbet.frontend.xp.logic import where
from rabbet.frontend.xp.manipulation import broadcast_shapes, broadcast_to, expand_dims, reshape
from rabbet.frontend.xp.operands import (
    Span,
    axis_of,
    cast,
    counted,
    joined,
    ranked,
    reshaped,
    sliced,
    spanned,
    stretched,
    transposed,
    value_of,
    windowed,
)
from rabbet.frontend.xp.searching import nonzero, searchsorted
from rabbet.graph import ModelError, Shape, Value, dims, dtypes, require
from rabbet.graph import primitives as p
from rabbet.graph.conditions import assume
from rabbet.graph.primitives.movement import replaced

__all__ = ["repeat", "take", "take_along_axis"]


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Array:
    """The slices of `x` at these indices along an axis, or its elements as if flat. An index may be negative."""
    value = value_of(x)
    if axis is None:
        value = reshaped(value, (value.size,))
    axis = axis_of(value, axis or 0)
    return Array(p.gather(value, _index(value_of(indices), value, axis), axis=axis))


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Array:
    """From each vector of `x` along an axis, the elements that the matching vector of `indices` names."""
    value, index = value_of(x), value_of(indices)
    axis = axis_of(value, axis)
    if index.ndim != value.ndim:
        raise ArrayIndexError(f"take_along_axis of {value.type} and {index.type}: the ranks differ")
    grid = [counted(n, value.ndim, i) for i, n in enumerate(replaced(value.shape, axis, 1))]
    grid[axis] = _index(index, value, axis)
    return Array(p.gather(value, *grid, axis=0))


def repeat(x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None) -> Array:
    """Each slice along an axis, or each element as if flat, repeated: all equally often, or each by its own count."""
    array, counts = as_array(x), as_array(repeats)
    array = reshape(array, array.size) if axis is None else array
    axis = axis_of(array.value, axis or 0)
    extent = array.shape[axis]
    if (
        not dtypes.is_integer(counts.dtype)
        or counts.ndim > 1
        or not (dims.same(counts.size, 1) or assume(counts.size == extent))
    ):
        raise ModelError(f"{counts.value.type} is not a count for each slice of {array.value.type} along axis {axis}")
    counts = asarray(counts, dtype=dtypes.int64)
    total = size_of(where(statistics.any(counts < 0), -1, statistics.sum(counts)), -1, 2**63 - 1)
    require(total >= 0, "a count of repeats is negative")
    total = dims.maximum(total, 0)
    if not dims.same(counts.size, 1):
        return take(array, searchsorted(statistics.cumulative_sum(counts), arange(total), side="right"), axis=axis)
    spaced = expand_dims(array, axis + 1)
    repeated = broadcast_to(spaced, replaced(spaced.shape, axis + 1, total))
    return reshape(repeated, replaced(array.shape, axis, extent * total))


@dataclass(frozen=True)
class _Selection:
    """An index, as the steps that apply it: slice, reshape, and if it holds arrays transpose and gather."""

    spans: Sequence[Span]
    shape: Shape
    order: Sequence[int] = ()
    indices: Sequence[Value] = ()
    axis: int = 0


def select(x: Value, key: Any) -> Value:
    """`x[key]`."""
    selection = _resolve(x, _entries(key))
    part = reshaped(windowed(x, selection.spans), selection.shape)
    if not selection.indices:
        return part
    return p.gather(transposed(part, selection.order), *selection.indices, axis=selection.axis)


def assign(x: Value, key: Any, new: ArrayLike) -> Value:
    """What `x` is after `x[key] = new`."""
    entries, update = _entries(key), asarray(new, dtype=x.dtype).value
    mask = entries[0] if len(entries) == 1 else None
    if isinstance(mask, Value) and _is_mask(mask) and not dims.same(mask.size, 0) and update.ndim <= x.ndim - mask.ndim:
        # Every selected slice gets the same update, so the graph need not know how many there are.
        _check_mask(mask, x, 0)
        stretched(update, x.shape[mask.ndim :])
        mask = reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        return p.where(mask, ranked(update, x.ndim), x)
    selection = _resolve(x, entries)
    if selection.indices:
        part = transposed(reshaped(windowed(x, selection.spans), selection.shape), selection.order)
        types = [index.type for index in selection.indices]
        update = _fitted(update, p.gather.rule(part.type, *types, axis=selection.axis).shape)
        part = p.scatter(part, update, *selection.indices, axis=selection.axis, mode="update")
        update = transposed(part, np.argsort(selection.order).tolist())
    update = reshaped(_fitted(update, selection.shape), tuple(along.length for along in selection.spans))
    return _splice(x, selection.spans, update) if not dims.same(update.size, 0) else x


def _splice(x: Value, spans: Sequence[Span], update: Value, axis: int = 0) -> Value:
    """`x` with `update` in the window that `spans` gives, along `axis` and those after it."""
    if axis == x.ndim:
        return update
    along = spans[axis]
    inside = _splice(spanned(x, axis, along), spans, update, axis + 1)
    if dims.same(along, (0, x.shape[axis], 1)):
        return inside
    if dims.is_open(along.start, along.length, x.shape[axis]) or (along.step != 1 and along.length > 1):
        places = Array(counted(along.length)) * along.step + along.start
        return p.scatter(x, inside, places.value, axis=axis, mode="update")
    before, after = slice(along.start), slice(along.start + along.length, None)
    return joined([sliced(x, axis, before), inside, sliced(x, axis, after)], axis)


def _fitted(update: Value, shape: Shape) -> Value:
    if (extra := update.ndim - len(shape)) > 0 and assume(*[n == 1 for n in update.shape[:extra]]):
        update = reshaped(update, update.shape[extra:])
    return stretched(update, shape)


def _entries(key: Any) -> list[Any]:
    """The index as a list of None, Ellipsis, slices, ints and values."""
    return [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or type(entry) in (slice, int, dims.Dim):
        return entry
    if not isinstance(entry, Array | np.ndarray | np.generic | list | tuple | range | bool):
        if not hasattr(entry, "__index__"):
            raise ArrayIndexError(f"{entry!r} is not an index")
        return operator.index(entry)
    is_empty = isinstance(entry, list | tuple | range) and not entry
    value = asarray(entry, dtype=dtypes.int64 if is_empty else None).value
    return int(value.data) if value.is_constant and not value.ndim and dtypes.is_integer(value.dtype) else value


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and entry.dtype == dtypes.bool_


def _resolve(x: Value, entries: list[Any]) -> _Selection:
    spans: list[Span] = []
    shape: list[int] = []
    indices: dict[int, Value] = {}
    spare = x.ndim - sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    ellipses = len([e for e in entries if e is ...])
    if spare < 0 or ellipses > 1:
        raise ArrayIndexError(f"the index has {'too many entries' if spare < 0 else 'two ellipses'} for {x.type}")

    def keep(along: Span) -> None:
        spans.append(along)
        shape.append(along.length)

    for entry in entries if ellipses else [*entries, ...]:
        axis = len(spans)
        if entry is None:
            shape.append(1)
        elif entry is ...:
            for extent in x.shape[axis : axis + spare]:
                keep(Span(0, extent))
        elif type(entry) is slice:
            keep(_range(entry, x, axis))
        elif type(entry) in (int, dims.Dim):
            _check_range(entry, entry, x, axis)
            spans.append(Span(entry + x.shape[axis] * dims.indicator(entry < 0), 1))
        elif not _is_mask(entry):
            indices[len(shape)] = _index(entry, x, axis)
            keep(Span(0, x.shape[axis]))
        elif entry.ndim:
            _check_mask(entry, x, axis)
            for index, extent in zip(nonzero(Array(entry)), x.shape[axis:], strict=False):
                indices[len(shape)] = index.value
                keep(Span(0, extent))
        else:  # A bool scalar adds an axis, and then keeps its one slice or not.
            indices[len(shape)] = nonzero(reshape(Array(entry), 1))[0].value
            shape.append(1)
    if not indices:
        return _Selection(spans, tuple(shape))

    # The arrays' axes stay in place if nothing stands between the arrays and ints of the index, and else come first.
    places = [
        place for place, entry in enumerate(entries) if type(entry) in (int, dims.Dim) or isinstance(entry, Value)
    ]
    first = min(indices) if places[-1] - places[0] < len(places) else 0
    others = [axis for axis in range(len(shape)) if axis not in indices]
    rank = len(broadcast_shapes(*[index.shape for index in indices.values()]))
    order = [*others[:first], *indices, *others[first:]]
    return _Selection(spans, tuple(shape), order, [ranked(index, rank) for index in indices.values()], first)


def _range(part: slice, x: Value, axis: int) -> Span:
    try:
        return Span.of(part, x.shape[axis])
    except ModelError:
        raise
    except (TypeError, ValueError) as error:
        raise ArrayIndexError(f"{part} does not fit axis {axis} of {x.type}: {error}") from None


def _index(index: Value, x: Value, axis: int) -> Value:
    """An array of indices along an axis of `x`, as the primitives take it."""
    if not dtypes.is_integer(index.dtype):
        raise ArrayIndexError(f"{index.type} cannot index {x.type}: it does not hold integers")
    if index.is_constant and index.size:
        elements = index.data
        _check_range(int(elements.min()), int(elements.max()), x, axis)
    if index.dtype == dtypes.uint64:  # Else the largest would wrap round to valid negative indices.
        index = minimum(Array(index), 2**63 - 1).value
    return cast(index, dtypes.int64)


def _check_range(least: int, greatest: int, x: Value, axis: int) -> None:
    for index in (least, greatest):
        if not assume(-x.shape[axis] <= index, index < x.shape[axis]):
            raise ArrayIndexError(f"index {index} is out of range for axis {axis} of {x.type}")


def _check_mask(mask: Value, x: Value, axis: int) -> None:
    extents = x.shape[axis : axis + mask.ndim]
    if len(extents) < mask.ndim or not all(
        dims.same(m, 0) or assume(m == n) for m, n in zip(mask.shape, extents, strict=True)
    ):
        raise ArrayIndexError(f"the mask {mask.type} does not fit {x.type} at axis {axis}")
