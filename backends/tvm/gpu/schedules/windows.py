"""Pooling and depthwise convolution.

A thread takes a vector of channels at a few neighbouring pixels. The taps are unrolled, so each element that several of
its windows cover is loaded once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, product
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.gpu.codegen.bytes import BYTES
from rabbet.backends.tvm.gpu.codegen.operands import depthwise_step, padded, under_tap, zero
from rabbet.backends.tvm.gpu.codegen.writer import Writer, last_long_axis
from rabbet.backends.tvm.index import Index, Position, unflatten
from rabbet.graph import Shape
from rabbet.graph.dims import estimate, is_open, known_divisor

_MOST_UNROLLED_TAPS, _LONGEST_UNROLLED_ROW = 9, 31
_MOST_FUSED_NODES = 256
"""Each result has its own copy of the epilogue."""
_BUSY = 256
_FEW_RESULTS, _MOST_TAPS_AT_ONCE = 4096, 49


def write_window_reduce(writer: Writer) -> None:
    node = writer.anchor
    (x,), reducer = node.inputs, node.attrs.reducer
    # Bytes would be narrowed and widened again at each tap. A sum or a product that wraps only at the end is the same.
    dtype = "int32" if x.dtype.name in BYTES else held_as(x.dtype)
    nothing = writer.identity(reducer).astype(dtype)

    def step(total: Expr, output: Position, tap: Position) -> Expr:
        position = under_tap(node, output, tap)
        value = padded(writer, x, position, range(x.ndim), lambda: writer.read(x, position).astype(dtype), nothing)
        return writer.math.combine(reducer, total, value)

    _slide(writer, node.attrs.window, nothing, step)


def write_depthwise(writer: Writer) -> None:
    """A convolution in which each filter sees one channel."""
    node = writer.anchor
    _slide(writer, node.inputs[1].shape[:-2], zero(node), partial(depthwise_step, writer, node))


def _slide(writer: Writer, window: Shape, initial: Expr, step: Callable[[Expr, Position, Position], Expr]) -> None:
    builder, held = writer.builder, "uint8" if initial.dtype == "bool" else initial.dtype
    result, tile = writer.anchor.output, tuple(writer.choice["tile"]) if writer.choice else _tile(writer, window)
    ragged = [axis for axis, size in enumerate(tile) if known_divisor(result.shape[axis]) % size]
    with writer.each_tile(result.shape, tile) as outputs:
        cells = [builder.cell(held, 1, initial.astype(held)) for _ in outputs]
        for taps in _taps(writer, window):
            for cell, output in zip(cells, outputs, strict=True):
                total = cell.get().astype(initial.dtype)
                for tap in taps:
                    total = step(total, output, tap)
                cell.set(total.astype(held))
        for place, some in groupby(zip(cells, outputs, strict=True), lambda pair: [pair[1][axis] for axis in ragged]):
            inside = both(*map(builder.less, place, (result.shape[axis] for axis in ragged)))
            with builder.when(inside), builder.vectorized_stores():
                for cell, output in some:
                    writer.write(output, cell.get().astype(held_as(result.dtype)))


def _rolled_axes(window: Shape) -> int:
    counts = [prod(window[axis:]) for axis in range(len(window) + 1)]
    rolled = next(axis for axis, count in enumerate(counts) if not is_open(count) and count <= _MOST_UNROLLED_TAPS)
    is_short_row = not is_open(*window) and len(window) > 0 and window[-1] <= _LONGEST_UNROLLED_ROW
    return min(rolled, len(window) - 1) if is_short_row else rolled


def _taps(writer: Writer, window: Shape) -> Iterator[Sequence[Position]]:
    """The taps along the window's last axes, within one loop over as many of the first as must stay rolled."""
    size = writer.anchor.output.size
    # Each turn of the loop waits for memory. In a small kernel nothing else runs meanwhile, so all loads go at once.
    is_small = writer.target.warp > 1 and not is_open(size, *window) and not writer.fills_device(size, _FEW_RESULTS)
    rolled = 0 if is_small and prod(window) <= _MOST_TAPS_AT_ONCE else _rolled_axes(window)
    with writer.builder.loop(prod(window[:rolled])) as counter:
        outer = unflatten(counter, window[:rolled])
        yield [(*outer, *map(Index.of, inner)) for inner in np.ndindex(window[rolled:])]


def _tile(writer: Writer, window: Shape) -> Shape:
    """The patch of pixels that loads least for each result and still fills the device, and a vector of channels.

    A large patch of few channels beats a small one of many, as what bounds these kernels is instructions, not bytes.
    """
    output, attrs = writer.anchor.output, writer.anchor.attrs
    tile, last = [1] * output.ndim, last_long_axis(output.shape)
    if last < 0:
        return tuple(tile)
    # A convolution's attributes leave out the first axis and the last.
    outside = (1,) * ((output.ndim - len(window)) // 2)
    # Pixels share no loads along an axis whose taps are a loop.
    unrolled = [1 if axis < _rolled_axes(window) else size for axis, size in enumerate(window)]
    spans, strides = ((*outside, *map(estimate, x), *outside) for x in (unrolled, attrs.strides))
    widest = writer.vector_width(output.shape[last], output.size // 4)
    narrowest, pixels = (2, 16) if max(strides) == 1 else (4, 7)
    narrowest = min(widest, max(narrowest, 4 // writer.anchor.inputs[0].dtype.itemsize))
    most = min(pixels * narrowest, _MOST_FUSED_NODES // len(writer.sketch.graph.nodes))
    axes = range(max(last - 2, 0), last)

    def fits(patch: Shape) -> bool:
        results = prod(patch) * narrowest
        return prod(patch) == 1 or (results <= most and writer.fills_device(output.size // results, _BUSY))

    def loads(patch: Shape) -> float:
        steps = [min(strides[axis], spans[axis]) for axis in axes]
        covered = prod((size - 1) * step + spans[axis] for axis, size, step in zip(axes, patch, steps, strict=True))
        return (covered + prod(spans)) / prod(patch)

    def sizes(axis: int) -> Sequence[int]:
        """What is read for the pixels past the end of an open axis counts as padding, if windows span that axis."""
        if is_open(output.shape[axis]) and spans[axis] > 1:
            return 1, 2, 4
        return [size for size in range(1, 2 * max(spans[axis], 4) + 1) if known_divisor(output.shape[axis]) % size == 0]

    patch = min(filter(fits, product(*map(sizes, axes))), key=lambda patch: (loads(patch), patch[::-1]))
    vector = widest
    while vector > narrowest and (
        vector * prod(patch) > 16 or not writer.fills_device(output.size // vector // prod(patch), _BUSY)
    ):
        vector //= 2
    tile[axes.start : last + 1] = *patch, vector
    return tuple(tile)
