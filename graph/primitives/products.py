"""Matrix products, and the primitives that slide a window: convolution and pooling."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from rabbet.graph import attributes, dtypes, limits
from rabbet.graph.attributes import Padding, Reducer
from rabbet.graph.conditions import assume
from rabbet.graph.dtypes import Category, NDArray
from rabbet.graph.ops import Kind, primitive, require, require_fit
from rabbet.graph.primitives.elementwise import stretched
from rabbet.graph.primitives.movement import padded, slices
from rabbet.graph.primitives.reductions import UFUNCS, check_reducer, identity, widened
from rabbet.graph.types import Shape, TensorType


def _check_factors(x: TensorType, y: TensorType) -> None:
    require(x.dtype == y.dtype, "the dtypes differ")
    require(dtypes.category(x.dtype) in Category.NUMBER, "it is not defined for this dtype")
    require(x.ndim == y.ndim >= 2, "the ranks differ, or are below 2")


def _product(x: NDArray, y: NDArray) -> Any:
    if dtypes.is_integer(x.dtype) and x.size and y.size:
        # NumPy has no fast integer product, but float64 is exact while no sum reaches 2**53.
        wide_x, wide_y = x.astype(dtypes.float64), y.astype(dtypes.float64)
        if np.abs(wide_x).max() * np.abs(wide_y).max() * x.shape[-1] < 2**53:
            return (wide_x @ wide_y).astype(dtypes.int64).astype(x.dtype)
    return widened(x) @ widened(y)


@primitive(Kind.ANCHOR, _product)
def matmul(x: TensorType, y: TensorType) -> TensorType:
    """`[..., M, K] @ [..., K, N]`. The ranks are equal, and a batch extent of 1 stretches."""
    _check_factors(x, y)
    require_fit(x.shape[-1] == y.shape[-2], "the inner extents differ")
    return x.with_shape((*stretched([x.shape[:-2], y.shape[:-2]]), x.shape[-2], y.shape[-1]))


def window_positions(shape: Shape, window: Shape, strides: Shape, padding: Padding, dilation: Shape) -> Shape:
    """How many places a window has along each axis."""
    require(len({len(x) for x in (shape, window, strides, padding, dilation)}) == 1, "the window has another rank")
    require(assume(*[n > 0 for n in (*window, *strides, *dilation)]), "windows, strides and dilations are positive")
    require(assume(*[n >= 0 for pair in padding for n in pair]), "padding is not negative")
    counts = (
        (n + low + high - (size - 1) * gap - 1) // stride + 1
        for n, size, stride, (low, high), gap in zip(shape, window, strides, padding, dilation, strict=True)
    )
    return tuple(count if assume(count > 0) else 0 for count in counts)


def taps(window: Shape, strides: Shape, dilation: Shape, positions: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each element of a window, with the slices of the padded tensor that it visits."""
    for tap in np.ndindex(window):
        yield tap, slices(tuple(i * gap for i, gap in zip(tap, dilation, strict=True)), strides, positions)


def _conv(x: NDArray, w: NDArray, *, strides: Shape, padding: Padding, dilation: Shape, groups: int) -> NDArray:
    *window, inputs, outputs = w.shape
    positions = window_positions(x.shape[1:-1], tuple(window), strides, padding, dilation)
    x, w = padded(widened(x), 0, ((0, 0), *padding, (0, 0))), widened(w)
    total = np.zeros((len(x), *positions, outputs), x.dtype)
    for tap, visited in taps(tuple(window), strides, dilation, positions) if total.size and inputs else ():
        pixels = x[:, *visited]
        if inputs == 1 and outputs == groups:
            total += pixels * w[tap][0]
        else:
            by_group = (
                pixels.reshape(-1, groups, inputs).swapaxes(0, 1),
                w[tap].reshape(inputs, groups, -1).swapaxes(0, 1),
            )
            total += _product(*by_group).swapaxes(0, 1).reshape(total.shape)
    return total


@primitive(Kind.ANCHOR, _conv, attributes.Conv)
def conv(x: TensorType, w: TensorType, *, strides: Shape, padding: Padding, dilation: Shape, groups: int) -> TensorType:
    """Correlate `[N, *spatial, C]` with `[*window, C / groups, O]`. The attributes cover the spatial axes."""
    _check_factors(x, w)
    require(groups > 0 and w.shape[-1] % groups == 0, f"the filters do not divide into {groups} groups")
    require_fit(x.shape[-1] == w.shape[-2] * groups, f"the weights want {w.shape[-2] * groups} input channels")
    positions = window_positions(x.shape[1:-1], w.shape[:-2], strides, padding, dilation)
    return x.with_shape((x.shape[0], *positions, w.shape[-1]))


def _window_reduce(
    x: NDArray, *, reducer: Reducer, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> NDArray:
    positions = window_positions(x.shape, window, strides, padding, dilation)
    x = padded(widened(x), identity(reducer, x.dtype), padding)
    total = np.full(positions, identity(reducer, x.dtype), x.dtype)
    for _, visited in taps(window, strides, dilation, positions):
        UFUNCS[reducer](total, x[visited], out=total)
    return total


@primitive(Kind.ANCHOR, _window_reduce, attributes.WindowReduce)
def window_reduce(
    x: TensorType, *, reducer: Reducer, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> TensorType:
    """Reduce each window. The attributes cover every axis, and padding takes no part in the result."""
    check_reducer(reducer, x)
    return x.with_shape(window_positions(x.shape, window, strides, padding, dilation))


matmul.terms = lambda node: node.inputs[0].shape[-1]
conv.terms = lambda node: prod(node.inputs[1].shape[:-1])
window_reduce.terms = lambda node: limits.PRODUCTS_A_STEP * prod(node.attrs.window)
