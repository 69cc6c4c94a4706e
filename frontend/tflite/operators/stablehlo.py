"""StableHLO's arithmetic, padding, windows, gather and scatter; and DILATE and REDUCE_WINDOW, which came with them."""

from collections.abc import Callable, Sequence
from math import prod

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.selecting import scatter
from rabbet.frontend.tflite.model import Subgraph
from rabbet.frontend.tflite.table import Call, integers, operator
from rabbet.graph import Shape, UnsupportedError, dims, dtypes, primitives, require
from rabbet.graph.attributes import Reducer, ScatterMode
from rabbet.graph.conditions import assume, assume_equal, possibly
from rabbet.graph.primitives.movement import replaced

_COMBINE: dict[Reducer, Callable[[Array, Array], Array]] = {
    "sum": xp.add, "prod": xp.multiply, "max": xp.maximum, "min": xp.minimum,
}  # fmt: skip
_ON_BOOLEANS: dict[Reducer, Reducer] = {"sum": "max", "prod": "min"}
_SCATTER_MODES: dict[Reducer, ScatterMode] = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}

# The operators that may be the body of a reduction or of a scatter.
_REDUCERS: dict[str, Reducer] = {
    "STABLEHLO_ADD": "sum", "STABLEHLO_MULTIPLY": "prod", "STABLEHLO_MAXIMUM": "max", "STABLEHLO_MINIMUM": "min",
    "ADD": "sum", "MUL": "prod", "MAXIMUM": "max", "MINIMUM": "min",
}  # fmt: skip
_LOGICAL_REDUCERS: dict[str, Reducer] = {"STABLEHLO_AND": "min", "LOGICAL_AND": "min", "LOGICAL_OR": "max"}

# The operator that each member of the schema's ReduceWindowFunction stands for.
_WINDOW_FUNCTIONS = dict(enumerate(["ADD", "MUL", "MINIMUM", "MAXIMUM", "LOGICAL_AND", "LOGICAL_OR"], 1))


@operator("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
def arithmetic(call: Call, x: Array, y: Array) -> Array:
    _check_alike(x, y)
    return _COMBINE[_reducer(call.op, x)](x, y)


@operator("STABLEHLO_AND")
def and_(call: Call, x: Array, y: Array) -> Array:
    _check_alike(x, y)
    return x & y


@operator("STABLEHLO_SHIFT_LEFT")
def shift_left(call: Call, x: Array, y: Array) -> Array:
    """A negative amount counts as a vast one, which shifts every bit out."""
    _check_alike(x, y)
    amount = xp.clip(y, 0, 8 * x.dtype.itemsize - 1)
    return xp.where(amount == y, x << amount, 0)


def _check_alike(x: Array, y: Array) -> None:
    require(
        x.dtype == y.dtype and assume_equal(x.shape, y.shape),
        f"its operands are {x.value.type} and {y.value.type}, not of one type",
    )


def _reducer(op: str, x: Array) -> Reducer:
    """What an operator does to two elements of `x`."""
    reducers = _REDUCERS | _LOGICAL_REDUCERS if x.dtype == dtypes.bool_ else _REDUCERS
    if op not in reducers:
        raise UnsupportedError(f"it combines {x.dtype} by {op}, and rabbet has sums, products, maxima and minima")
    return _ON_BOOLEANS.get(reducers[op], reducers[op]) if x.dtype == dtypes.bool_ else reducers[op]


def _body_operator(body: Subgraph) -> str:
    """The one operator by which a subgraph combines its two inputs."""
    if len(body.operators) == 1 and len(set(body.inputs)) == 2:
        (only,) = body.operators
        is_plain = not only.is_custom and not only.options.fused_activation_function
        if is_plain and sorted(only.inputs) == sorted(body.inputs) and only.outputs == body.outputs:
            return only.op
    raise UnsupportedError("its body is not one operator on its two inputs")


@operator("DILATE", moves=True)
def dilate(call: Call, x: Array, factors: Array, fill: Array) -> Array:
    return _spaced(call, x, fill, integers(factors), [(0, 0)] * x.ndim)


@operator("STABLEHLO_PAD", moves=True)
def pad(call: Call, x: Array, fill: Array) -> Array:
    options = call.options
    edges = list(zip(options.edge_padding_low or (), options.edge_padding_high or (), strict=True))
    return _spaced(call, x, fill, [gap + 1 for gap in options.interior_padding or [0] * x.ndim], edges)


def _spaced(call: Call, x: Array, fill: Array, steps: Sequence[int], edges: Sequence[tuple[int, int]]) -> Array:
    """`x` with its elements `steps` apart, and with edges added, or cut off where they are negative."""
    require(len(steps) == len(edges) == x.ndim, f"its dilations or its padding do not fit {x.value.type}")
    require(min(steps, default=1) > 0, f"its dilations {steps} are not all positive")
    fill = xp.reshape(fill, ())
    for axis, step in enumerate(steps):
        if step > 1 and possibly((count := x.shape[axis]) > 1):
            shape = call.plausible(replaced(x.shape, axis, count * step))
            gaps = [(0, step - 1 if other == axis + 1 else 0) for other in range(x.ndim + 1)]
            x = xp.reshape(nn.pad(xp.expand_dims(x, axis + 1), gaps, value=fill), shape)
            x = x[(slice(None),) * axis + (slice((count - 1) * step + 1),)]
    call.plausible([n + sum(pair) for n, pair in zip(x.shape, edges, strict=True)])
    return nn.pad(x, edges, value=fill)


@operator("REDUCE_WINDOW")
def reduce_window(call: Call, x: Array, initial: Array, *geometry: Array) -> Array:
    op, (window, strides, dilation) = _WINDOW_FUNCTIONS[call.options.reduce_function], map(integers, geometry)
    if op in _LOGICAL_REDUCERS:
        x, initial = xp.astype(x, dtypes.bool_), xp.astype(initial, dtypes.bool_)
    reduced = _reduced(x, initial, _reducer(op, x), window, strides, dilation)
    return xp.astype(reduced, call.dtype) if op in _LOGICAL_REDUCERS else reduced


@operator("STABLEHLO_REDUCE_WINDOW")
def stablehlo_reduce_window(call: Call, x: Array, initial: Array) -> Array:
    """The initial value also fills the padding and the gaps of a dilated input."""
    options, ones = call.options, (1,) * x.ndim
    reducer = _reducer(_body_operator(call.model.subgraphs[options.body_subgraph_index]), x)
    edges = options.padding or (0, 0) * x.ndim
    x = _spaced(call, x, initial, options.base_dilations or ones, list(zip(edges[::2], edges[1::2], strict=True)))
    window, strides, dilation = options.window_dimensions, options.window_strides, options.window_dilations
    return _reduced(x, initial, reducer, window or (), strides or ones, dilation or ones)


def _reduced(
    x: Array, initial: Array, reducer: Reducer, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Array:
    # A window that is longer than its axis has no place there, however long it is.
    sizes = tuple(min(size, dims.upper_bound(n) + 1) for size, n in zip(window, x.shape, strict=True))
    geometry = {"window": sizes, "strides": tuple(strides), "dilation": tuple(dilation), "padding": ((0, 0),) * x.ndim}
    reduced = Array(primitives.window_reduce(x.value, reducer=reducer, **geometry))
    return _COMBINE[reducer](reduced, xp.reshape(initial, ()))


@operator("STABLEHLO_GATHER", moves=True)
def gather(call: Call, x: Array, indices: Array) -> Array:
    """Each slice is moved as far as it takes to lie inside."""
    options, sizes = call.options, call.options.slice_sizes or ()
    fits = len(sizes) == x.ndim and all(assume(size >= 0, size <= n) for size, n in zip(sizes, x.shape, strict=True))
    require(fits, f"{x.value.type} has no slices of {sizes}")
    kept = _other_axes(options.collapsed_slice_dims or (), x.ndim)
    starts = _starts(indices, options.index_vector_dim, options.start_index_map or (), x.ndim)
    inside = [xp.clip(start, 0, n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    shape, coordinates = _in_windows(call, inside, {axis: sizes[axis] for axis in kept}, options.offset_dims or ())
    return xp.broadcast_to(x[*coordinates], shape)


@operator("STABLEHLO_SCATTER")
def scatter_(call: Call, x: Array, indices: Array, updates: Array) -> Array:
    """Updates that fall outside are left out: they go to a spare element at the end."""
    options, window_dims = call.options, call.options.update_window_dims or ()
    body = call.model.subgraphs[options.update_computation_subgraph_index]
    replaces = not body.operators and body.outputs == body.inputs[1:]
    mode = "update" if replaces else _SCATTER_MODES[_reducer(_body_operator(body), x)]
    kept = _other_axes(options.inserted_window_dims or (), x.ndim)
    starts = _starts(indices, options.index_vector_dim, options.scatter_dims_to_operand_dims or (), x.ndim)
    sizes = {axis: updates.shape[dim] for axis, dim in zip(kept, window_dims, strict=True)}
    shape, coordinates = _in_windows(call, starts, sizes, window_dims)
    require(
        assume_equal(updates.shape, shape), f"its updates have the shape {updates.shape}, and its indices need {shape}"
    )
    places, inside = xp.zeros(shape, dtype=dtypes.int64), xp.ones((), dtype=dtypes.bool_)
    for along, n in zip(coordinates, x.shape, strict=True):
        places, inside = places * n + xp.clip(along, 0, n), inside & (along >= 0) & (along < n)
    spare = xp.concat([xp.reshape(x, -1), xp.zeros(1, dtype=x.dtype)])
    return xp.reshape(scatter(spare, [xp.where(inside, places, prod(x.shape))], updates, mode)[:-1], x.shape)


def _other_axes(axes: Sequence[int], rank: int) -> list[int]:
    others = [axis for axis in range(rank) if axis not in axes]
    require(len(axes) + len(others) == rank, f"{axes} are not distinct axes of a tensor of rank {rank}")
    return others


def _starts(indices: Array, vector_dim: int, axes: Sequence[int], rank: int) -> list[Array]:
    """Where the windows start along each axis of the operand. Along `vector_dim`, the indices give that for `axes`."""
    require(dtypes.is_integer(indices.dtype), f"indices are integers, not {indices.dtype}")
    vectors = xp.astype(
        indices[..., None] if vector_dim == indices.ndim else xp.moveaxis(indices, vector_dim, -1), xp.int64
    )
    require(vectors.shape[-1] == len(axes), f"its indices of shape {indices.shape} do not give the axes {axes}")
    starts = dict.fromkeys(_other_axes(axes, rank), xp.zeros(vectors.shape[:-1], dtype=dtypes.int64))
    starts.update(zip(axes, xp.unstack(vectors, axis=-1), strict=True))
    return [starts[axis] for axis in range(rank)]


def _in_windows(
    call: Call, starts: list[Array], sizes: dict[int, int], window_dims: Sequence[int]
) -> tuple[Shape, list[Array]]:
    """The shape of all the windows together, and the coordinates of their elements, which broadcast to it.

    `sizes` has the operand's axes along which a window extends, and `window_dims` their places in that shape.
    """
    require(list(window_dims) == sorted(window_dims), f"its window's axes {window_dims} are not in order")
    coordinates = [xp.expand_dims(start, tuple(window_dims)) for start in starts]
    for (axis, size), dim in zip(sizes.items(), window_dims, strict=True):
        offsets = xp.reshape(xp.arange(size), replaced((1,) * coordinates[axis].ndim, dim, size))
        coordinates[axis] = coordinates[axis] + offsets
    return call.plausible(xp.broadcast_shapes(*(along.shape for along in coordinates))), coordinates
