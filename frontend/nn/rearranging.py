"""Padding, and moving blocks between the spatial, the channel and the batch axes of `[N, *spatial, C]`."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, TypeAlias, get_args

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.windows import Sizes, per_axis
from rabbet.frontend.xp.operands import Span, windowed
from rabbet.graph import Shape, dims, primitives, require
from rabbet.graph.conditions import assume, possibly

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]
Amounts: TypeAlias = Sequence[Sequence[int]]


def pad(x: Any, amounts: Amounts, mode: PadMode = "constant", value: Any = 0) -> Array:
    """Add `(before, after)` elements along each axis. The modes are NumPy's, and a negative amount crops first."""
    y, pairs = as_array(x), [per_axis(pair, 2, "padding") for pair in amounts]
    require(mode in get_args(PadMode), f"unknown padding mode {mode!r}: use one of {get_args(PadMode)}")
    require(len(pairs) == y.ndim, f"the padding {pairs} does not fit the shape {y.shape}")
    fill = xp.reshape(xp.asarray(value, dtype=y.dtype), ())
    crops = [[0 if possibly(n > 0) and assume(n >= 0) else -n for n in pair] for pair in pairs]
    if not assume(*[n >= sum(pair) for n, pair in zip(y.shape, crops, strict=True) if not dims.same(sum(pair), 0)]):
        require(mode == "constant", f"the padding {pairs} leaves nothing of the shape {y.shape}")
        return xp.full([n + sum(pair) for n, pair in zip(y.shape, pairs, strict=True)], fill)
    y = Array(windowed(y.value, [Span(low, n - low - high) for n, (low, high) in zip(y.shape, crops, strict=True)]))
    padding = tuple((pair[0] + crop[0], pair[1] + crop[1]) for pair, crop in zip(pairs, crops, strict=True))
    axes = [axis for axis, pair in enumerate(padding) if not dims.same(pair, (0, 0))]
    if mode == "constant":
        return Array(primitives.pad(y.value, fill.value, padding=padding)) if axes else y
    for axis in axes:
        n, (low, high) = y.shape[axis], padding[axis]
        require(n > 0, f"an empty axis has nothing to {mode}-pad with")
        y = xp.take(y, _sources(xp.arange(n + low + high) - low, n, mode), axis=axis)
    return y


def _sources(places: Array, extent: int, mode: PadMode) -> Array:
    """The element of an axis that each place repeats, which may be outside it."""
    if mode in ("edge", "wrap"):
        return xp.clip(places, 0, extent - 1) if mode == "edge" else places % extent
    period = 2 * extent if mode == "symmetric" else dims.maximum(2 * extent - 2, 1)
    within = places % period
    return xp.where(within < extent, within, period - within - int(mode == "symmetric"))


def interleaved(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)


def join_blocks(x: Array, spatial: Sequence[int], blocks: Sequence[int], channels: Sequence[int], batch: int) -> Array:
    """`[N, *spatial, C]` from an array with these axes, each spatial one taking in its block's as the faster."""
    extents = [x.shape[outer] * x.shape[inner] for outer, inner in zip(spatial, blocks, strict=True)]
    moved = xp.permute_dims(x, (batch, *interleaved(spatial, blocks), *channels))
    return xp.reshape(moved, (x.shape[batch], *extents, prod(x.shape[axis] for axis in channels)))


def _split_blocks(x: Array, block: Shape) -> tuple[Array, Shape]:
    """`x` as `[N, rows, block, columns, block, ..., C]`, and the numbers of blocks."""
    spatial = x.shape[1 : 1 + len(block)]
    divides = all(size > 0 and assume(n % size == 0) for n, size in zip(spatial, block, strict=True))
    require(divides, f"the shape {x.shape} does not divide into blocks of {block}")
    counts = tuple(n // size for n, size in zip(spatial, block, strict=True))
    return xp.reshape(x, (x.shape[0], *interleaved(counts, block), prod(x.shape[1 + len(block) :]))), counts


def depth_to_space(x: Any, block: Sizes, *, blocks_first: bool = True) -> Array:
    """Spread channels over blocks of pixels. They are read as `[*block, C]`, or else as `[C, *block]`."""
    x = as_array(x)
    rank = x.ndim - 2
    sizes = per_axis(block, rank, "block")
    require(min(sizes, default=0) > 0 and x.shape[-1] % prod(sizes) == 0, f"{x.shape} has no blocks of {sizes}")
    depth, spatial = x.shape[-1] // prod(sizes), range(1, rank + 1)
    if blocks_first:
        return join_blocks(xp.reshape(x, (*x.shape[:-1], *sizes, depth)), spatial, range(-rank - 1, -1), [-1], 0)
    return join_blocks(xp.reshape(x, (*x.shape[:-1], depth, *sizes)), spatial, range(-rank, 0), [rank + 1], 0)


def space_to_depth(x: Any, block: Sizes, *, blocks_first: bool = True) -> Array:
    """The inverse of `depth_to_space`."""
    x = as_array(x)
    sizes = per_axis(block, x.ndim - 2, "block")
    split, counts = _split_blocks(x, sizes)
    inner = range(2, split.ndim, 2)
    moved = xp.permute_dims(split, (0, *range(1, split.ndim - 1, 2), *((*inner, -1) if blocks_first else (-1, *inner))))
    return xp.reshape(moved, (x.shape[0], *counts, x.shape[-1] * prod(sizes)))


def space_to_batch(x: Any, block: Sequence[int], padding: Amounts | None = None, value: Any = 0) -> Array:
    """Pad the axes after the first, and give each position within a block its own batch items."""
    x, sizes = as_array(x), tuple(map(int, block))
    require(len(sizes) < x.ndim, f"the shape {x.shape} has no blocks of {sizes}")
    x = x if padding is None else pad(x, _after_batch(x, padding), value=value)
    split, counts = _split_blocks(x, sizes)
    moved = xp.permute_dims(split, (*range(2, split.ndim, 2), 0, *range(1, split.ndim, 2)))
    return xp.reshape(moved, (prod(sizes) * x.shape[0], *counts, *x.shape[1 + len(sizes) :]))


def batch_to_space(x: Any, block: Sequence[int], crops: Amounts | None = None) -> Array:
    """The inverse of `space_to_batch`."""
    x, sizes = as_array(x), tuple(map(int, block))
    rank = len(sizes)
    require(
        0 < rank < x.ndim and min(sizes) > 0 and assume(x.shape[0] % prod(sizes) == 0),
        f"{x.shape} has no blocks of {sizes}",
    )
    split = xp.reshape(x, (*sizes, x.shape[0] // prod(sizes), *x.shape[1:]))
    y = join_blocks(split, range(rank + 1, 2 * rank + 1), range(rank), range(2 * rank + 1, split.ndim), rank)
    y = xp.reshape(y, (*y.shape[:-1], *x.shape[rank + 1 :]))
    if crops is None:
        return y
    axes = list(zip(y.shape, _after_batch(y, crops), strict=True))
    fits = assume(*[gap >= 0 for n, (low, high) in axes for gap in (low, high, n - low - high)])
    require(fits, f"the crops {crops} do not fit the shape {y.shape}")
    return Array(windowed(y.value, [Span(low, n - low - high) for n, (low, high) in axes]))


def _after_batch(x: Array, amounts: Amounts) -> Amounts:
    return [(0, 0), *amounts, *[(0, 0)] * (x.ndim - 1 - len(amounts))]


def channel_shuffle(x: Any, groups: int) -> Array:
    """Deal the channels of `groups` groups out in turn."""
    x = as_array(x)
    require(x.ndim and groups > 0 and x.shape[-1] % groups == 0, f"{x.shape} has no {groups} groups of channels")
    return xp.reshape(xp.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)).mT, x.shape)
