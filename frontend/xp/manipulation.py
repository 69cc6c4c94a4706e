"""Reshaping, reordering, joining and repeating."""

from collections.abc import Sequence
from functools import reduce
from itertools import cycle
from math import prod

import numpy as np

from rabbet.frontend.array import Array, ArrayLike
from rabbet.frontend.xp.operands import (
    Axes,
    Span,
    axes_of,
    axis_of,
    integers,
    joined,
    promoted,
    ranked,
    reshaped,
    sliced,
    spanned,
    stretched,
    transposed,
    value_of,
    windowed,
    without,
)
from rabbet.graph import Shape, ShapeError, dims, require
from rabbet.graph import primitives as p
from rabbet.graph.conditions import assume, assume_equal, possibly, provably

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip", "moveaxis",
    "permute_dims", "reshape", "roll", "squeeze", "stack", "tile", "unstack",
]  # fmt: skip


def reshape(x: ArrayLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Array:
    """The same elements in another shape, in which one extent may be -1 to take up the rest."""
    value, extents = value_of(x), integers(shape)
    given = [n for n in extents if assume(n != -1)]
    if len(given) == len(extents) - 1:
        known = prod(given)
        rest = dims.exact_quotient(value.size, known)
        if rest is None and dims.is_open(value.size, known) and assume(known > 0):
            rest = dims.divide(value.size, known)
        extents = tuple(n if rest is None or assume(n != -1) else rest for n in extents)
    return Array(reshaped(value, extents))


def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """`x` with extents of 1 added, at these axes of the result."""
    value = value_of(x)
    added, extents = axes_of(value, axis, len(integers(axis))), iter(value.shape)
    return Array(reshaped(value, tuple(1 if i in added else next(extents) for i in range(value.ndim + len(added)))))


def squeeze(x: ArrayLike, /, axis: int | Sequence[int]) -> Array:
    """`x` without these axes, whose extents are 1."""
    value = value_of(x)
    axes = axes_of(value, integers(axis))
    if not assume(*[value.shape[i] == 1 for i in axes]):
        raise ShapeError(f"axis {axis} of {value.type} cannot be squeezed: its extent is not 1")
    return Array(reshaped(value, without(value.shape, axes)))


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """The array whose axis `i` is axis `axes[i]` of `x`."""
    value = value_of(x)
    return Array(transposed(value, axes_of(value, axes)))


def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """`x` with some axes moved, and the others in their order."""
    value = value_of(x)
    sources, destinations = axes_of(value, source), axes_of(value, destination)
    require(len(sources) == len(destinations), f"the axes {source} cannot be moved to {destination}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(value.ndim) if axis not in sources)
    return Array(transposed(value, [moved[axis] if axis in moved else next(others) for axis in range(value.ndim)]))


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape to which arrays of these shapes broadcast together."""
    try:
        rank = max(map(len, shapes), default=0)
        padded = [(1,) * (rank - len(shape)) + integers(tuple(shape)) for shape in shapes]
        if not any(dims.is_open(*shape) for shape in padded):
            return np.broadcast_shapes(*shapes)
        return tuple(reduce(_broadcast_extent, extents) for extents in zip(*padded, strict=True))
    except ValueError:
        raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast together") from None


def _broadcast_extent(m: int, n: int) -> int:
    if dims.same(m, 1) or dims.same(n, 1):
        return n if dims.same(m, 1) else m
    if assume(m == n):
        return dims.simplest(m, n)
    if m != 1 and n != 1:
        raise ValueError
    return n if m == 1 else m


def broadcast_to(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """`x` repeated along new leading axes, and along those of extent 1."""
    return Array(stretched(value_of(x), integers(shape)))


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Array, ...]:
    """The arrays, each broadcast to their common shape."""
    values = [value_of(x) for x in arrays]
    shape = broadcast_shapes(*[x.shape for x in values])
    return tuple(Array(stretched(x, shape)) for x in values)


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis that they have, or flattened and joined if that is None."""
    require(len(arrays), "there are no arrays to join")
    parts = promoted(*arrays)
    if axis is None:
        parts = [reshaped(x, (x.size,)) for x in parts]
    axis = axis_of(parts[0], axis or 0)
    if any(x.ndim != parts[0].ndim or dims.same(x.shape[axis], 0) for x in parts):
        p.concat(*parts, axis=axis)  # Parts that are left out must fit all the same.
    return Array(joined(parts, axis))


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    require(len(arrays), "there are no arrays to stack")
    parts = promoted(*arrays)
    shape, axis = parts[0].shape, axis_of(parts[0], axis, added=1)
    if not all(assume_equal(x.shape, shape) for x in parts):
        raise ShapeError(f"stack of {', '.join(str(x.type) for x in parts)}: the shapes differ")
    return Array(joined([reshaped(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis))


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along an axis, each without that axis."""
    value = value_of(x)
    axis = axis_of(value, axis)
    shape = without(value.shape, [axis])
    return tuple(Array(reshaped(sliced(value, axis, slice(i, i + 1)), shape)) for i in range(value.shape[axis]))


def flip(x: ArrayLike, /, *, axis: Axes = None) -> Array:
    """`x` reversed along these axes, or along all."""
    value = value_of(x)
    axes = axes_of(value, axis)
    return Array(windowed(value, [Span(n - 1, n, -1) if i in axes else Span(0, n) for i, n in enumerate(value.shape)]))


def roll(x: ArrayLike, /, shift: int | Sequence[int], *, axis: Axes = None) -> Array:
    """`x` shifted along these axes, or as if flat; what leaves at one end comes back at the other."""
    value = value_of(x)
    if axis is None:
        return reshape(roll(reshape(Array(value), value.size), shift, axis=0), value.shape)
    axes, shifts = integers(axis), integers(shift)
    require(len(shifts) in (1, len(axes)), f"the shifts {shift} do not match the axes {axis}")
    for along, by in zip(axes, cycle(shifts)):
        along = axis_of(value, along)
        extent = value.shape[along]
        cut = -by - dims.divide(-by, extent) * extent if possibly(value.size > 0) else 0
        cut = cut if provably(extent > 0) else dims.clamp(cut, 0, extent)
        value = joined([spanned(value, along, part) for part in (Span(cut, extent - cut), Span(0, cut))], along)
    return Array(value)


def tile(x: ArrayLike, repetitions: Sequence[int], /) -> Array:
    """The whole of `x`, repeated along each axis."""
    counts = integers(repetitions)
    require(assume(*[n >= 0 for n in counts]), f"the repetitions {counts} are not all counts")
    value = ranked(value_of(x), len(counts))
    pairs = list(zip((1,) * (value.ndim - len(counts)) + counts, value.shape, strict=True))
    if all(dims.same(count, 1) for count in counts):
        return Array(value)
    spaced = reshaped(value, tuple(extent for _, n in pairs for extent in (1, n)))
    repeated = stretched(spaced, tuple(extent for pair in pairs for extent in pair))
    return Array(reshaped(repeated, tuple(count * n for count, n in pairs)))
