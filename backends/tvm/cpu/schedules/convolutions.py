"""Convolutions as problems for `gemm`: a row is a pixel of the result, and a batch is a group of channels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.amx import TileGemm, fills_tiles, strips_in
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem, Rows
from rabbet.backends.tvm.cpu.schedules.products import (
    Left,
    Right,
    choose_engine,
    dense_results,
    keeps_columns,
    needs_row_sums,
    stage_left,
    zero_point,
)
from rabbet.backends.tvm.expr import Expr, shuffle
from rabbet.backends.tvm.index import Index, Position, lane, unflatten
from rabbet.graph import NDArray, Node, Shape, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dims import is_open
from rabbet.lowering.contraction import Contraction

_FEWER_STRIPS = 0.85

Take = Callable[[Phase, Index, Index, Expr], None]
"""Is given a row, a channel, and the convolution's result there."""


class Convolution:
    """The writer's anchor, with the way in which its operands are laid out and multiplied."""

    def __init__(self, writer: Writer, *, by_panels: bool = False) -> None:
        self.writer, self.node = writer, writer.anchor
        *window, inputs, outputs = self.node.inputs[1].shape
        self._spare = spare_channels(self.node, writer.machine) if self.node.output.dtype == dtypes.bfloat16 else 0
        self._inputs, self._columns = inputs + self._spare, outputs // self.node.attrs.groups
        self.padding = ((0, 0), *self.node.attrs.padding, (0, self._spare))
        merged = merged_taps(self.node)
        self.dot, self._gemm_for = choose_engine(writer, merged * self._inputs, by_panels=by_panels)
        self.on_amx = isinstance(self._gemm_for, partial) and self._gemm_for.func is TileGemm
        # Steps of one term read planes as they come, since interleaving them takes time.
        self._planes = _planar_order(writer)
        self.order = self._planes if self._planes and self.dot.depth == 1 else tuple(range(self.node.output.ndim))
        merged = merged if self.order == tuple(sorted(self.order)) else 1
        self._taps, self.depth = (*window[:-1], window[-1] // merged), merged * self._inputs

    def staged(self) -> Left:
        width, lanes = self.node.inputs[0].shape[-2], self.writer.lanes("float32")
        if self._planes and self.dot.depth > 1 and not is_open(width, self._inputs) and width >= lanes:
            return self._interleaved(lanes)
        return stage_left(self.writer, self.dot, self.padding, self.depth, self.order)

    def _interleaved(self, lanes: int) -> Left:
        """An item is a row of the padded image. A vector of pixels is read from each plane, and they are shuffled."""
        writer, x, dot = self.writer, self.node.inputs[0], self.dot
        shape = tuple(n + low + high for n, (low, high) in zip(x.shape, self.padding, strict=True))
        left = Left(writer.scratch("staged", dot.left, prod(shape) + dot.depth), shape, self.order)
        *outer, width, channels = shape
        with writer.phase(prod(outer), prod(shape) // lanes * (4 + len(writer.sketch.graph.nodes))) as phase:
            b, start, zero = phase.builder, phase.item * (width * channels), zero_point(phase)
            nothing = b.let(dot.stage_left(phase, zero, zero))
            for place in phase.vectors(width * channels, writer.lanes(dot.left)):
                phase.store(left.memory, start + place, nothing)
            row = [index - low for index, (low, _) in zip(unflatten(phase.item, outer), self.padding, strict=False)]
            inside = both(*(b.inside(index, n) for index, n in zip(row, x.shape, strict=False)))
            with b.when(inside), b.loop(-(-x.shape[-2] // lanes)) as vector:
                first = phase.block_start(vector, lanes, x.shape[-2])
                planes = [phase.elements.read(x, (*row, first + lane(lanes), Index(c))) for c in range(x.shape[-1])]
                planes = [b.let(dot.stage_left(phase, plane, zero).spread(lanes)) for plane in planes]
                order = [channel * lanes + pixel for pixel in range(lanes) for channel in range(channels)]
                place = start + (first + self.padding[-2][0]) * channels + lane(lanes * channels)
                phase.store(left.memory, place, shuffle([*planes, nothing.spread(lanes)], order))
        return left

    def gemm(self, left: Left, pixels: Shape) -> Gemm:
        """For a result of so many images and pixels, from a left operand that has its padding."""
        run = 0 if left.shape[:-1] == pixels or prod(pixels) == pixels[-1] else pixels[-1]
        shape = self.node.attrs.groups, prod(pixels), self._taps, self.depth, self._columns
        return self._gemm_for(Problem(*shape, run, needs_row_sums(self.node, self.dot)))

    def right(self, gemm: Gemm) -> Right:
        # A packing outlives the graph, so it must not hold the node.
        shape, spare = (prod(self._taps), self.depth, self.node.attrs.groups, self._columns), self._spare

        def arrange(w: NDArray) -> NDArray:
            return (np.insert(w, w.shape[-2], 0, axis=-2) if spare else w).reshape(shape).transpose(2, 0, 1, 3)

        return Right.of(self.writer, gemm, arrange)

    def operands(self, left: Left, right: Right, pixels: Shape, take: Take) -> Operands:
        attrs, is_flat = self.node.attrs, left.shape[:-1] == pixels

        def offset(group: Index, row: Index, tap: Position, k: Index) -> Index:
            image, *pixel = unflatten(row, pixels)
            geometry = zip(pixel, attrs.strides, tap, attrs.dilation, strict=True)
            return left.offset(
                (image, *(i * stride + j * gap for i, stride, j, gap in geometry), group * self._inputs + k)
            )

        def finish(phase: Phase, group: Index, row: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
            channel = group * self._columns + column
            take(phase, row, channel, right.corrected(phase, channel, channel, total, row_sum))

        rows = Rows(left.memory, offset, left.shape[-1] * (1 if is_flat else attrs.strides[-1]))
        return Operands(
            rows,
            right.memory,
            finish,
            dense_left=left.memory if is_flat else None,
            takes_wide=keeps_columns(self.writer),
            addends=lambda phase, group, column: right.addends(phase, *[group * self._columns + column] * 2),
        )

    def _as_one_run(self, left: Left) -> Shape | None:
        """An image's pixels as one row, with idle ones where the padding lies, if AMX's strips are then much fewer."""
        batch, *image, _ = self.node.output.shape
        if not self.on_amx or self.node.attrs.strides != (1, 1) or is_open(*image, left.shape[2]):
            return None
        (height, width), pitch = image, left.shape[2]
        run = (height - 1) * pitch + width
        return (batch, 1, run) if pitch > width and strips_in(run) < _FEWER_STRIPS * height * strips_in(width) else None

    def write(self) -> None:
        """Stage all of the left operand if that is needed, and then multiply."""
        left, whole = self.staged(), self.node.output.shape[:-1]
        pixels = self._as_one_run(left) or whole

        def take(phase: Phase, row: Index, channel: Index, result: Expr) -> None:
            b, position = phase.builder, unflatten(row, pixels)
            if pixels is whole:
                phase.elements.write((*position, channel), result)
                return
            down, across = divmod(position[-1], left.shape[2])
            with b.when(b.less(across, whole[2])):
                phase.elements.write((position[0], down, b.clamp(across, 0, whole[2] - 1), channel), result)

        gemm = self.gemm(left, pixels)
        operands = self.operands(left, self.right(gemm), pixels, take)
        gemm.write(self.writer, replace(operands, dense_results=dense_results(self.writer)))


def merged_taps(node: Node) -> int:
    """How many taps are one run of the innermost loop: a window's row, if that is one stretch of memory."""
    conv = Contraction.at(node).conv
    return node.inputs[1].shape[-3] if conv and conv.groups == 1 and conv.dilation[-1] == 1 else 1


def spare_channels(node: Node, machine: Machine) -> int:
    """AMX takes bfloat16 in pairs, so a convolution with an odd run gets one more channel, of zeros."""
    product, taps = Contraction.at(node), merged_taps(node)
    channels = product.w.shape[-2]
    is_odd = product.conv and product.w.is_constant and product.batches == 1 and taps * channels % 2
    return int(bool(is_odd) and fills_tiles(product, taps * (channels + 1) // 2, machine))


def _planar_order(writer: Writer) -> tuple[int, ...] | None:
    """For an image that comes with its few channels first, that order."""
    x = writer.anchor.inputs[0]
    if provably(x.shape[-1] <= 4):
        for node in writer.sketch.graph.nodes:
            if node.op is p.transpose and node.output.shape == x.shape and node not in writer.sketch.epilogue:
                return tuple(map(int, np.argsort(node.attrs.axes)))
    return None
