"""Operators that select elements, or write them, at computed places."""

from math import prod
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.selecting import Combine, scatter
from rabbet.frontend.onnx.registry import choose, operator, size
from rabbet.frontend.xp.operands import axis_of, index_grid
from rabbet.graph import dtypes, require

_REDUCTIONS: dict[str, Combine] = {
    "none": "update",
    "add": "add",
    "mul": "multiply",
    "max": "max",
    "min": "min",
    "mean": "mean",
}

operator("GatherND")(nn.gather_nd)


@operator("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return xp.take(x, indices, axis=axis)


def _places(x: Array, indices: Array, axis: int) -> list[Any]:
    """For each element of `indices`, its own coordinates, but with its value along `axis`."""
    require(indices.ndim == x.ndim, f"indices of shape {indices.shape} do not fit the shape {x.shape}")
    places: list[Any] = index_grid(indices.shape)
    places[axis_of(x, axis)] = indices
    return places


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[*_places(x, indices, axis)]


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return scatter(x, _places(x, indices, axis), updates, choose(reduction, _REDUCTIONS))


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return nn.scatter_nd(x, indices, updates, choose(reduction, _REDUCTIONS))


@operator("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    past, new = xp.moveaxis(cache, axis, 1), xp.moveaxis(update, axis, 1)
    places = xp.arange(new.shape[1])[None] + (0 if starts is None else starts[:, None])
    if choose(mode, {"linear": False, "circular": True}):
        places = places % past.shape[1]
    return xp.moveaxis(scatter(past, [xp.arange(past.shape[0])[:, None], places], new, "update"), 1, axis)


@operator("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count, indices = size(xp.astype(depth, dtypes.int64)), xp.astype(indices, dtypes.int64)
    off, on = values
    return nn.one_hot(xp.where(indices < 0, indices + count, indices), count, on, off, axis=axis)


@operator("TopK")
def top_k(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    return nn.top_k(x, size(k), axis=axis, largest=bool(largest))


@operator("NonZero")
def nonzero(x: Array) -> Array:
    return xp.stack(xp.nonzero(x)) if x.ndim else xp.stack(xp.nonzero(x[None]))[:0]


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    (kept,) = xp.nonzero(condition[: x.size if axis is None else x.shape[axis]])
    return xp.take(x, kept, axis=axis)


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes are 0 and 1")
    time, lengths = xp.expand_dims(xp.arange(x.shape[time_axis]), batch_axis), xp.expand_dims(lengths, time_axis)
    source = xp.where(time < lengths, lengths - 1 - time, time)
    batch = xp.expand_dims(xp.arange(x.shape[batch_axis]), time_axis)
    return x[batch, source] if time_axis else x[source, batch]


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """The distinct slices, where each first occurs, which each slice is, and their counts."""
    ranks = xp.reshape(x, x.size) if axis is None else _ranks(xp.moveaxis(x, axis, 0))
    _, firsts, inverse, counts = xp.unique_all(ranks)
    if not sorted:
        order = xp.argsort(firsts)
        firsts, inverse, counts = firsts[order], xp.argsort(order)[inverse], counts[order]
    return xp.take(x, firsts, axis=axis), firsts, inverse, counts


def _ranks(x: Array) -> Array:
    """For each slice along the first axis, a number that orders the slices as a dictionary would."""

    def refined(ranks: Array, column: Array) -> tuple[Array, tuple[()]]:
        keys = ranks * (x.shape[0] + 1) + xp.searchsorted(xp.sort(column), column)
        return xp.searchsorted(xp.sort(keys), keys), ()

    columns = xp.reshape(x, (x.shape[0], prod(x.shape[1:]))).T
    ranks: Array = nn.scan(refined, xp.zeros(x.shape[0], dtype=dtypes.int64), columns)[0]
    return ranks
