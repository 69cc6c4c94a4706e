"""Matrix products, convolution and pooling in JAX, each in the form that XLA runs well on a CPU."""

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rabbet.backends.xla.elementwise import Emitter, widened
from rabbet.graph import Op, Shape, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding, Reducer
from rabbet.graph.primitives.products import taps, window_positions
from rabbet.graph.primitives.reductions import identity

# A window is unrolled into one slice for each element. Beyond this many, compiling that costs more than it saves.
_MOST_TAPS = 128

COMBINE: dict[str, Emitter] = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}


def matmul(x: Array, y: Array) -> Array:
    x, y = widened(x), widened(y)
    if prod(y.shape[:-2]) != 1:
        # Left to itself, JAX makes a stack that only one side has a free axis, on which XLA's compiler can crash.
        stack = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (jnp.broadcast_to(matrices, (*stack, *matrices.shape[-2:])) for matrices in (x, y))
        return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    return jnp.dot(rows, y.reshape(y.shape[-2:]), precision=lax.Precision.HIGHEST).reshape(*x.shape[:-1], y.shape[-1])


def conv(x: Array, w: Array, *, strides: Shape, padding: Padding, dilation: Shape, groups: int) -> Array:
    x, w = widened(x), widened(w)
    window, (inputs, outputs) = w.shape[:-2], w.shape[-2:]
    if prod(window) == groups == 1 and set(strides) == {1} and not any(map(any, padding)):
        return matmul(x, w)
    depthwise, unrolls = inputs == 1 and groups > 1, prod(window) <= _MOST_TAPS
    has_kernel = x.dtype == dtypes.float32 and not depthwise and len(window) <= 3
    if has_kernel or not unrolls or not w.size:
        spatial = tuple(range(1, x.ndim - 1))
        layout = (0, x.ndim - 1, *spatial)
        axes = lax.ConvDimensionNumbers(layout, (w.ndim - 1, w.ndim - 2, *range(len(window))), layout)
        return lax.conv_general_dilated(x, w, strides, padding, None, dilation, axes, groups, 1, lax.Precision.HIGHEST)

    # For all else XLA has only a scalar loop.
    pixels = list(_visits(x, 0, (1, *window, 1), (1, *strides, 1), ((0, 0), *padding, (0, 0)), (1, *dilation, 1)))
    if depthwise:
        filters = w.reshape(-1, outputs)
        spread = [jnp.repeat(visit, outputs // groups, axis=-1) if outputs > groups else visit for visit in pixels]
        return reduce(
            jnp.add, (visit * filters[tap].reshape((1,) * (x.ndim - 1) + (-1,)) for tap, visit in enumerate(spread))
        )
    patches = jnp.concatenate([visit.reshape(-1, groups, inputs) for visit in pixels], axis=-1)
    by_group = matmul(patches.swapaxes(0, 1), w.reshape(-1, groups, outputs // groups).swapaxes(0, 1))
    return by_group.swapaxes(0, 1).reshape(*pixels[0].shape[:-1], outputs)


def window_reduce(
    x: Array, *, reducer: Reducer, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> Array:
    x = widened(x)
    fill = np.array(identity(reducer, x.dtype), x.dtype)
    if prod(window) <= _MOST_TAPS:
        return reduce(COMBINE[reducer], _visits(x, fill, window, strides, padding, dilation))
    pooled: Array = lax.reduce_window(x, fill, COMBINE[reducer], window, strides, padding, None, dilation)
    return pooled


def _visits(x: Array, fill: Any, window: Shape, strides: Shape, padding: Padding, dilation: Shape) -> Iterator[Array]:
    """For each element of the window, the elements of `x` that it visits."""
    positions = window_positions(x.shape, window, strides, padding, dilation)
    # The barrier keeps XLA from computing `x` afresh for each visit.
    x = lax.pad(x, np.array(fill, x.dtype), [(low, high, 0) for low, high in padding])
    x = lax.optimization_barrier(x)  # type: ignore[no-untyped-call]
    for _, visited in taps(window, strides, dilation, positions):
        starts, stops = (
            [part.start for part in visited],
            [min(part.stop, n) for part, n in zip(visited, x.shape, strict=True)],
        )
        yield lax.slice(x, starts, stops, strides)


EMITTERS: dict[Op, Emitter] = {p.matmul: matmul, p.conv: conv, p.window_reduce: window_reduce}
