"""Reading and writing at computed indices, and ranking."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.xp.operands import axis_of, counted, index_grid, without
from rabbet.frontend.xp.searching import top_places
from rabbet.graph import Kind, attributes, dims, dtypes, primitives, require, require_fit
from rabbet.graph.conditions import assume, assume_equal

Combine: TypeAlias = Literal["update", "add", "subtract", "multiply", "max", "min", "mean"]


def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Array:
    """The slices of `x` at the coordinates in the last axis of `indices`. The two share `batch_dims` leading axes."""
    x, indices = as_array(x), as_array(indices)
    coordinates = _coordinates(x, indices, batch_dims)
    if not coordinates:
        spaced = xp.expand_dims(x, tuple(range(batch_dims, indices.ndim - 1)))
        return xp.broadcast_to(spaced, indices.shape[:-1] + x.shape[batch_dims:])
    batches = [Array(counted(n, indices.ndim - 1, axis)) for axis, n in enumerate(x.shape[:batch_dims])]
    return as_array(x)[*batches, *coordinates]


def scatter_nd(x: Any, indices: Any, updates: Any, mode: Combine = "update") -> Array:
    """A copy of `x` in which the slices that `gather_nd` would give are combined with `updates`, in order."""
    x, indices = as_array(x), as_array(indices)
    if coordinates := _coordinates(x, indices, 0):
        return scatter(x, coordinates, updates, mode)
    return scatter(x[None], [xp.zeros(indices.shape[:-1], dtype=dtypes.int64)], updates, mode)[0]


def scatter(x: Array, indices: Sequence[Any], updates: Any, mode: Combine) -> Array:
    """A copy of `x` in which `x[*indices]` is combined with `updates`. The indices have equal ranks."""
    require(mode in get_args(Combine), f"unknown mode {mode!r}: use one of {get_args(Combine)}")
    updates = xp.asarray(updates, dtype=x.dtype)
    if mode == "mean":
        wide = dtypes.accumulator(x.dtype) if dtypes.is_float(x.dtype) else xp.sum(x).dtype
        totals = scatter(xp.astype(x, wide), indices, updates, "add")
        counts = scatter(xp.ones_like(totals), indices, xp.ones_like(updates), "add")
        return xp.astype(totals / counts if dtypes.is_float(x.dtype) else totals // counts, x.dtype)
    if mode == "subtract":
        updates, mode = -updates, "add"
    if x.dtype == dtypes.bool_ and mode in ("add", "multiply"):
        mode = "max" if mode == "add" else "min"
    places = [xp.astype(index, dtypes.int64).value for index in indices]
    return Array(primitives.scatter(x.value, updates.value, *places, axis=0, mode=mode))


def update_slice(x: Any, new: Any, starts: Any, *, axis: int) -> Array:
    """`x` with `new` written along an axis from `starts`, which is one number or one for each index of axis 0.

    A plan changes `x` where it lies if nothing else needs it, so appending to a cache costs only what is new.
    """
    x, new, starts = as_array(x), as_array(new), xp.reshape(xp.astype(starts, dtypes.int64), -1)
    axis = axis_of(x, axis)
    fits = new.dtype == x.dtype and new.ndim == x.ndim
    fits = fits and assume_equal(without(new.shape, [axis]), without(x.shape, [axis]))
    require_fit(fits and assume(new.shape[axis] <= x.shape[axis]), f"{new.value.type} is no slice of {x.value.type}")
    each = dims.same(starts.size, 1) or (axis > 0 and assume(starts.size == x.shape[0]))
    require_fit(each, f"{starts.size} starts do not fit {x.shape}")
    if starts.value.is_constant:
        inside = assume(*[n >= 0 and n + new.shape[axis] <= x.shape[axis] for n in starts.value.data.tolist()])
        require_fit(inside, f"a slice of {new.shape[axis]} leaves an axis of size {x.shape[axis]}")
    return _update_slice(x, new, starts, axis=axis)


@layer(Kind.ANCHOR, attributes.Axis)
def _update_slice(x: Array, new: Array, starts: Array, *, axis: int) -> Array:
    """A slice that would leave `x` is moved back inside. Lowering adds a check for that."""
    require_fit(
        0 <= axis < x.ndim and starts.ndim == 1 and starts.dtype == dtypes.int64, "its starts or its axis do not fit"
    )
    require_fit(assume(new.shape[axis] <= x.shape[axis]), f"{new.value.type} is no slice of {x.value.type}")
    starts = xp.clip(starts, 0, as_array(x.shape[axis] - new.shape[axis]))
    *grid, along = index_grid(new.shape[: axis + 1])
    places = along + xp.reshape(starts, (starts.size, *[1] * axis))
    if dims.same(starts.size, 1):
        return Array(primitives.scatter(x.value, new.value, xp.reshape(places, -1).value, axis=axis, mode="update"))
    return Array(primitives.scatter(x.value, new.value, *(i.value for i in (*grid, places)), axis=0, mode="update"))


def _coordinates(x: Array, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    fits = 0 <= batch_dims < indices.ndim and batch_dims + indices.shape[-1] <= x.ndim
    require(fits and dtypes.is_integer(indices.dtype), f"{indices.value.type} holds no coordinates of {x.value.type}")
    return xp.unstack(indices, axis=-1)


def one_hot(indices: Any, depth: int, on: Any = 1, off: Any = 0, *, axis: int = -1) -> Array:
    """A new axis of `depth` elements: `on` at the index, if that is from 0 to `depth - 1`, and `off` elsewhere."""
    spaced = xp.expand_dims(xp.astype(indices, dtypes.int64), axis)
    classes = Array(counted(depth, spaced.ndim, axis_of(spaced, axis)))
    return xp.where(spaced == classes, on, off)


def top_k(x: Any, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest or smallest elements along an axis, in order, and their indices. Of equals, the first wins."""
    x = as_array(x)
    axis = axis_of(x, axis)
    require(assume(k >= 0, k <= x.shape[axis]), f"axis {axis} of the shape {x.shape} has no {k} elements")
    if dims.same(k, 1) and largest:
        indices = xp.argmax(x, axis=axis, keepdims=True)
    else:
        indices = xp.moveaxis(top_places(xp.moveaxis(x, axis, -1), k=k, largest=bool(largest)), -1, axis)
    return xp.take_along_axis(x, indices, axis=axis), indices
