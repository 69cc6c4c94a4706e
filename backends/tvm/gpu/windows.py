"""Pooling and depthwise convolution.

A thread takes a run of channels at a few neighbouring pixels. The taps are unrolled, so each element that several of
its windows cover is loaded once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.gpu.operands import factor, padded, pixel, under_tap, zero
from rabbet.backends.tvm.gpu.writer import Writer, last_long_axis
from rabbet.backends.tvm.index import ZERO, Index, Position, unflatten
from rabbet.graph import Shape

_MOST_UNROLLED_TAPS = 9
_BUSY = 1024


def write_window_reduce(writer: Writer) -> None:
    node = writer.anchor
    (x,), reducer = node.inputs, node.attrs["reducer"]
    nothing = writer.identity(reducer)

    def step(total: Expr, output: Position, tap: Position) -> Expr:
        position = under_tap(node, output, tap)
        value = padded(writer, position, range(x.ndim), partial(writer.read, x, position), nothing)
        return writer.math.combine(reducer, total, value)

    _slide(writer, node.attrs["window"], nothing, step)


def write_depthwise(writer: Writer) -> None:
    """A convolution in which each filter sees one channel."""
    *window, _, filters = writer.anchor.inputs[1].shape
    multiplier = filters // writer.anchor.attrs["groups"]

    def step(total: Expr, output: Position, tap: Position) -> Expr:
        x = pixel(writer, output[:-1], tap, output[-1] // multiplier)
        return writer.builder.let(writer.math.multiply_add(x, factor(writer, 1, (*tap, ZERO, output[-1])), total))

    _slide(writer, tuple(window), zero(writer), step)


def _slide(writer: Writer, window: Shape, initial: Expr, step: Callable[[Expr, Position, Position], Expr]) -> None:
    builder, held = writer.builder, "uint8" if initial.dtype == "bool" else initial.dtype
    with writer.each_tile(writer.anchor.output.shape, _tile(writer)) as outputs:
        cells = [builder.cell(held, 1, initial.astype(held)) for _ in outputs]
        for taps in _taps(writer, window):
            for cell, output in zip(cells, outputs, strict=True):
                total = cell.get().astype(initial.dtype)
                for tap in taps:
                    total = step(total, output, tap)
                cell.set(total.astype(held))
        for cell, output in zip(cells, outputs, strict=True):
            writer.write(output, cell.get().astype(initial.dtype))


def _taps(writer: Writer, window: Shape) -> Iterator[Sequence[Position]]:
    """The taps along the window's last axes, within one loop over as many of the first as must stay rolled."""
    rolled = next(axis for axis in range(len(window) + 1) if prod(window[axis:]) <= _MOST_UNROLLED_TAPS)
    with writer.builder.loop(prod(window[:rolled])) as counter:
        outer = unflatten(counter, window[:rolled])
        yield [(*outer, *map(Index.of, inner)) for inner in np.ndindex(window[rolled:])]


def _tile(writer: Writer) -> Shape:
    """A run along the last axis, and two pixels along each of the two before it while the device stays busy."""
    output = writer.anchor.output
    tile, last = [1] * output.ndim, last_long_axis(output.shape)
    if last >= 0:
        tile[last] = writer.run(output.shape[last], output.size // 2)
    for axis in range(last - 1, max(last - 3, 0), -1):
        if output.shape[axis] % 2 == 0 and writer.fills_device(output.size // prod(tile) // 2, _BUSY):
            tile[axis] = 2
    return tuple(tile)
