"""Reductions in two phases: parts of a tensor are reduced as they lie in memory, and then the parts' results.

A thread reads what it has most likely just written. This serves the extremes of a whole tensor, as a dynamic quantiser
needs them, and sums over the pixels of each channel, as in squeeze-excite and in group norms.
"""

from functools import reduce
from math import nan, prod
from operator import or_

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules import reductions
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, lane, unflatten
from rabbet.graph import Graph, Kind, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dims import ceil_divide, estimate, is_open
from rabbet.graph.primitives.reductions import LONG_SUM, identity

_LEAST_ELEMENTS, _VECTORS = 1 << 14, 4
# The parts of a sum do not depend on the threads, so that its bits do not.
_ROWS, _ROWS_A_PART, _MOST_PARTS = 8, 64, 64


def write_reduce(writer: Writer) -> None:
    node = writer.anchor
    x, reducer, axes = node.inputs[0], node.attrs.reducer, node.attrs.axes
    before = Graph(writer.sketch.graph.inputs, (x,)).nodes
    is_large = dtypes.is_float(x.dtype) and estimate(x.size) >= _LEAST_ELEMENTS
    is_whole = provably(node.output.size == 1) and all(other.op is p.reshape for other in before)
    if is_large and is_whole and reducer in ("max", "min"):
        _write_extreme(writer)
    elif is_large and reducer == "sum" and _are_pixels(writer, axes) and all(_keeps_channels(y, x) for y in before):
        _write_channel_sums(writer)
    else:
        reductions.write_reduce(writer)


def _are_pixels(writer: Writer, axes: tuple[int, ...]) -> bool:
    """Whether the axes are neighbours just before the last, and hold enough rows, each of a vector or more."""
    shape = writer.anchor.inputs[0].shape
    if not axes or axes != tuple(range(axes[0], len(shape) - 1)) or is_open(*shape[axes[0] :]):
        return False
    return 4 * _ROWS_A_PART <= prod(shape[axes[0] : -1]) <= _MOST_PARTS * LONG_SUM and shape[-1] >= writer.lanes(
        "float32"
    )


def _keeps_channels(node: Node, x: Value) -> bool:
    is_view = node.op is p.reshape and (node.inputs[0].shape[-1:] == x.shape[-1:] or node.output.size != x.size)
    return node.op.kind is Kind.ELEMENTWISE or is_view


def _write_channel_sums(writer: Writer) -> None:
    x, first = writer.anchor.inputs[0], writer.anchor.attrs.axes[0]
    outer, pixels, channels, dtype = x.shape[:first], x.shape[first:-1], x.shape[-1], held_as(x.dtype)
    lanes, blocks = writer.lanes(dtype), prod(pixels) // _ROWS
    each = max(_ROWS_A_PART // _ROWS, -(-blocks // _MOST_PARTS))
    parts, vectors = -(-blocks // each), -(-channels // lanes)
    sums = writer.scratch("sums", dtype, prod(outer) * parts * vectors * lanes)

    def slot(item: Index, vector: Index) -> Index:
        return (item * vectors + vector) * lanes + lane(lanes)

    def channel(phase: Phase, vector: Index) -> Index:
        return phase.block_start(vector, lanes, channels) + lane(lanes)

    def row(phase: Phase, image: Index, pixel: Index, channel: Index) -> Expr:
        return phase.elements.read(x, (*unflatten(image, outer), *unflatten(pixel, pixels), channel)).spread(lanes)

    with writer.phase(prod(outer) * parts, x.size // lanes * 2) as phase:
        b, (image, part) = phase.builder, divmod(phase.item, parts)
        with b.loop(vectors) as vector:
            phase.store(sums, slot(phase.item, vector), literal(0, dtype))
        with b.loop(part * each, b.clamp(part * each + each, 0, blocks)) as block, b.loop(vectors) as vector:
            where = channel(phase, vector)
            total, *others = (row(phase, image, block * _ROWS + n, where) for n in range(_ROWS))
            phase.store(sums, slot(phase.item, vector), sum(others, total) + phase.load(sums, slot(phase.item, vector)))
    with writer.phase(prod(outer) * vectors, prod(outer) * vectors * parts) as phase:
        b, (image, vector) = phase.builder, divmod(phase.item, vectors)
        cell, where = b.cell(dtype, lanes, 0), channel(phase, vector)
        with b.loop(parts) as part:
            cell.set(cell.get() + phase.load(sums, slot(image * parts + part, vector)))
        for pixel in range(blocks * _ROWS, prod(pixels)):
            cell.set(cell.get() + row(phase, image, Index(pixel), where))
        phase.elements.write((*unflatten(image, outer), *[ZERO] * len(pixels), where), cell.get())


def _write_extreme(writer: Writer) -> None:
    node, parts = writer.anchor, writer.threads
    x, reducer = node.inputs[0], node.attrs.reducer
    dtype, nothing = held_as(x.dtype), identity(reducer, x.dtype)
    lanes = writer.lanes(dtype)
    found, blocks = writer.scratch("extrema", dtype, parts * lanes), x.size // (_VECTORS * lanes)
    with writer.phase(parts, x.size // lanes * 3) as phase:
        b, combine = phase.builder, phase.math.combine
        totals = [b.cell(dtype, lanes, nothing) for _ in range(_VECTORS)]
        pick, is_lost = Expr.at_least if reducer == "max" else Expr.at_most, b.cell("uint8", lanes, 0)
        # One instruction picks, but loses a NaN. Another looks for those in two vectors at once.
        with phase.part(phase.item, ceil_divide(blocks, parts), blocks) as (_, block):
            starts = ((block * _VECTORS + number) * lanes for number in range(_VECTORS))
            values = [phase.elements.read(x, unflatten(start + lane(lanes), x.shape)) for start in starts]
            for total, value in zip(totals, values, strict=True):
                total.set(pick(total.get(), value))
            is_lost.set(is_lost.get() | reduce(or_, map(phase.math.isnan, values)).astype("uint8"))
        totals[0].set(select(is_lost.get().astype("bool"), literal(nan, dtype), totals[0].get()))
        for other in totals[1:]:
            totals[0].set(combine(reducer, totals[0].get(), other.get()))
        phase.store(found, phase.item * lanes + lane(lanes), totals[0].get())
    with writer.phase(1, parts + lanes) as phase:
        b, combine = phase.builder, phase.math.combine
        vector, result = b.cell(dtype, lanes, nothing), b.cell(dtype, 1, nothing)
        with b.loop(parts) as part:
            vector.set(combine(reducer, vector.get(), phase.load(found, part * lanes + lane(lanes))))
        for number in range(lanes):
            result.set(combine(reducer, result.get(), vector.get().pick([number])))
        with b.loop(blocks * _VECTORS * lanes, x.size) as place:
            result.set(combine(reducer, result.get(), phase.elements.read(x, unflatten(place, x.shape))))
        phase.elements.write((ZERO,) * node.output.ndim, result.get())
