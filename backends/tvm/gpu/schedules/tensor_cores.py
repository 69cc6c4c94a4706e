"""Convolutions and matmuls on NVIDIA's tensor cores: of bytes, whose sums are exact, and of halves with open sizes.

cuDNN cannot fuse an exact requantisation, and needs a plan for each size. So the sums come from `sum_tile` in
tensor_cores.cuh, which leaves each thread with vectors of 16 neighbouring results in its registers. The sketch's
epilogue is written on those.
"""

from dataclasses import astuple, dataclass
from itertools import product
from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from rabbet.backends.tvm.gpu.schedules.tilings import Problem
from rabbet.backends.tvm.gpu.target import Target
from rabbet.frontend import composites as c
from rabbet.graph import NDArray, Node, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.lowering.contraction import CONVOLUTIONS, MATMULS

if TYPE_CHECKING:
    from rabbet.backends.tvm.gpu.codegen.writer import Writer

HALVES = (dtypes.float16, dtypes.bfloat16)

_VECTOR, _SPAN = 16, 64
_WIDEST_BLOCK = 128
_MOST_ELEMENTS = 2**30
_SIZE_TYPES = {"int32": "int", "int64": "int64_t"}
# Weights are signed bytes once their zero point is taken off, if it is this one.
_MIDDLES = {dtypes.int8: 0, dtypes.uint8: 128}


def takes(node: Node) -> bool:
    """Whether a node is a dense product with constant weights: of halves with open sizes, or of symmetric bytes."""
    if node.op in (p.conv, p.matmul):
        suits = node.output.dtype in HALVES and node.has_open_sizes
    else:
        suits = node.op in (c.integer_conv, c.integer_matmul) and _has_plain_zero_points(node)
    if not suits:
        return False
    x, w, *_ = node.inputs
    dense = w.is_constant and Problem.of(node).batch == 1 and (x.ndim <= 4 or node.op in MATMULS) and w.shape[-2] > 1
    sizes = [w.size] if node.has_open_sizes else [x.size, w.size, node.output.size]
    return dense and not x.is_constant and max(sizes) < _MOST_ELEMENTS


def _has_plain_zero_points(node: Node) -> bool:
    x, w, x_zero, w_zero = node.inputs
    if x.dtype not in _MIDDLES or not all(v.is_constant and v.size == 1 for v in (x_zero, w_zero)):
        return False
    low, high = dtypes.extremes(x.dtype)
    return bool(w_zero.data.item() == _MIDDLES.get(w.dtype) and low <= x_zero.data.item() <= high)


def is_plain_requantization(node: Node) -> bool:
    """Whether a node requantises to bytes, by constants with which nothing becomes NaN or overflows."""
    if node.op is not c.requantize or node.output.dtype not in _MIDDLES:
        return False
    sums, factor, zero_point = node.inputs
    typed = (sums.dtype, factor.dtype, zero_point.dtype) == (dtypes.int32, dtypes.float32, dtypes.int32)
    known = typed and factor.is_constant and zero_point.is_constant
    return known and bool(np.isfinite(factor.data).all() and (np.abs(zero_point.data) < 2**16).all())


def _line(node: Node) -> tuple[int, int]:
    """How many taps are read as one stretch of the input's bytes, and the bytes to which their weights are padded.

    Pixels that are not whole words, as an image's three bytes, are read 16 bytes at a time from wherever they start.
    """
    w = node.inputs[1]
    if (channels := w.shape[-2] * w.dtype.itemsize) % 4 == 0:
        return 1, channels
    taps = w.shape[-3] if node.op in CONVOLUTIONS and node.attrs.dilation[-1] == 1 else 1
    return taps, taps * channels + -(taps * channels) % _VECTOR


def _rounds(node: Node, target: Target) -> tuple[int, int]:
    """How many rounds the sums take, and the depth of one."""
    taps, length = _line(node)
    depth = prod(node.inputs[1].shape[:-2]) // taps * length
    step = 128 if target.warp_groups and depth > 64 else 64
    return -(-depth // step), step


def packed(node: Node, target: Target) -> NDArray:
    """The filters as each round's tile holds them; then what their sums start from, which takes off the zero point."""
    (_, w, *zero_points), (taps, length), (rounds, step) = node.inputs, _line(node), _rounds(node, target)
    x_zero, w_zero = [x.data.item() for x in zero_points] or (0, 0)
    data = (w.data.astype(np.int16) - w_zero).astype(np.int8) if zero_points else w.data
    lines = np.ascontiguousarray(np.moveaxis(data, -1, 0)).view(np.int8)
    lines = lines.reshape(len(lines), -1, taps * w.shape[-2] * w.dtype.itemsize)
    filters = np.pad(lines, [(0, 0), (0, 0), (0, length - lines.shape[2])]).reshape(len(lines), -1)
    filters = np.pad(filters, [(0, -len(filters) % _WIDEST_BLOCK), (0, -filters.shape[1] % step)])
    starts = (-x_zero * filters.sum(axis=1)).astype(np.int32)
    # In this order of filters, the sums that a thread ends up with are those of 16 neighbours.
    chunks = filters.reshape(-1, 4, 8, 2, rounds, step).transpose(4, 0, 2, 1, 3, 5).reshape(rounds, -1, step // 16, 16)
    row, chunk = np.ogrid[: len(filters), : step // 16]
    tiles = chunks[:, row, chunk ^ row * step // 128 % (step // 16)]
    return np.concatenate([tiles.ravel(), starts.view(np.int8)])


@dataclass(frozen=True)
class WarpTiling:
    """A block has `down` warps, each with `16 * tiles` rows, for each of `across` spans of 64 columns.

    Where warps work in groups, the same ones take all the spans.
    """

    tiles: int
    down: int
    across: int

    @property
    def block(self) -> tuple[int, int]:
        return 16 * self.tiles * self.down, _SPAN * self.across

    def blocks(self, problem: Problem) -> tuple[int, int]:
        return dims.ceil_divide(problem.rows, self.block[0]), dims.ceil_divide(problem.columns, self.block[1])


_FOR_WARPS = [WarpTiling(*x) for x in ((2, 2, 2), (2, 4, 1), (1, 4, 1), (1, 2, 1), (4, 2, 2), (4, 2, 1))]
_FOR_GROUPS = [WarpTiling(*x) for x in ((1, 4, 2), (2, 4, 1), (1, 4, 1), (1, 8, 2), (2, 4, 2), (1, 8, 1))]


def warp_tilings(problem: Problem, target: Target) -> list[WarpTiling]:
    """Tilings, likeliest first. Large tiles read less for each sum; small ones leave warps to hide the epilogue."""

    def drawbacks(warps: WarpTiling) -> tuple[bool, int, int]:
        too_wide = warps.across > 1 and problem.columns <= _SPAN
        busy = min(prod(warps.blocks(problem)), target.units)
        # Of those that leave as many units idle, the smallest has the fewest rows that are not there.
        return too_wide, -busy, prod(warps.block) * (busy < target.units)

    return sorted(_FOR_GROUPS if target.warp_groups else _FOR_WARPS, key=drawbacks)


def _geometry(node: Node, size_type: str) -> tuple[list[str], list[int]]:
    """The types of the two spatial axes, and their sizes. A matmul is a convolution of images that are one pixel."""
    axes = [(1, 1, 0, 1, 1, 1)] * 2
    if node.op in CONVOLUTIONS:
        (x, w, *_), attrs = node.inputs, node.attrs
        sizes = x.shape[1:-1], node.output.shape[1:-1], [low for low, _ in attrs.padding]
        axes += zip(*sizes, w.shape[:-2], attrs.strides, attrs.dilation, strict=True)
    types = []
    for size, result, before, window, stride, gap in axes[-2:]:
        is_padded = before != 0 or possibly((result - 1) * stride + (window - 1) * gap >= size)
        types.append(f"Axis<{size_type}, {window}, {stride}, {gap}, {int(bool(is_padded))}>")
    return types, [n for axis in axes[-2:] for n in axis[:3]]


def write(writer: "Writer") -> None:
    from rabbet.backends.tvm.index import unflatten

    assert writer.choice is not None
    builder, node = writer.builder, writer.anchor
    warps, grouped = WarpTiling(**writer.choice), writer.target.warp_groups
    problem, (x, w, *zero_points), (rounds, step) = Problem.of(node), node.inputs, _rounds(node, writer.target)
    blocks, spans = warps.blocks(problem), warps.across if grouped else 1
    lanes = (warps.down, warps.across // spans, 8, 4)
    block, thread = builder.grid(prod(blocks), prod(lanes))
    top, side = (number * extent for number, extent in zip(unflatten(block, blocks), warps.block, strict=True))
    stages = min(rounds, 3 if grouped else 4)
    builder.dynamic_bytes = stages * sum(warps.block) * step

    down, across, line, quarter = unflatten(thread, lanes)
    rows = [top + (tile * warps.down + down) * 16 + half + line for tile in range(warps.tiles) for half in (0, 8)]
    pixels = [unflatten(builder.clamp(row, 0, problem.rows - 1), node.output.shape[:-1]) for row in rows]
    vectors = [side + (across + span) * _SPAN + quarter * _VECTOR for span in range(spans)]
    if problem.columns % warps.block[1] == 0:
        # What the epilogue adds is asked for now, and arrives while the sums are made.
        residuals = [v for v in writer.sketch.graph.inputs if v is not x and v.shape == node.output.shape]
        for residual, pixel, vector in product(residuals, pixels, vectors):
            writer.read(residual, (*pixel, vector))

    filters = problem.columns + -problem.columns % _WIDEST_BLOCK
    size_type, has_whole_tiles = _SIZE_TYPES[builder.index_dtype], problem.rows % warps.block[0] == 0
    axes, geometry = _geometry(node, size_type)
    image = x.dtype.name.upper(), zero_points[0].data.item() if zero_points else 0, size_type, *axes
    shape = *image, x.shape[-1] * x.dtype.itemsize, filters, *_line(node), int(grouped), step, stages, *astuple(warps)
    sums = builder.allocate("int32", len(rows) * spans * _VECTOR)
    tensors = [writer.parameters[writer.operands.index(operand)] for operand in (x, w)]
    last_row = -1 if has_whole_tiles else problem.rows - 1
    sizes = *map(builder.render, (top, side)), *map(builder.size, (last_row, x.type.nbytes, *geometry))
    builder.call(f"sum_tile<{', '.join(map(str, shape))}>", *tensors, sums, *sizes)

    # Results that share their bounds are written together, so that all their loads are in flight at once.
    height, width = len(rows) if has_whole_tiles else 1, gcd(problem.columns, _VECTOR)
    for span, first_row, first_column in product(range(spans), range(0, len(rows), height), range(0, _VECTOR, width)):
        with (
            builder.when(builder.less(rows[first_row], problem.rows)),
            builder.when(builder.less(vectors[span] + first_column, problem.columns)),
            builder.vectorized_stores(),
        ):
            for i, j in product(range(first_row, first_row + height), range(first_column, first_column + width)):
                total = builder.load(sums, (i * spans + span) * _VECTOR + j)
                writer.write((*pixels[i], vectors[span] + j), total if zero_points else total.view("float32"))
