"""Integer convolutions and matmuls on NVIDIA's tensor cores, whose sums are exact.

cuDNN cannot fuse an exact requantisation, so the sums come from `sum_bytes` in tensor_cores.cuh, which leaves each
thread with runs of 16 neighbouring results in its registers. The sketch's epilogue is written on those.
"""

from dataclasses import astuple, dataclass
from importlib import resources
from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from rabbet.backends.tvm.gpu.target import Target
from rabbet.backends.tvm.gpu.tilings import Product
from rabbet.graph import NDArray, Node, dtypes

if TYPE_CHECKING:
    from rabbet.backends.tvm.gpu.writer import Writer

SOURCE = resources.files(__package__).joinpath("tensor_cores.cuh").read_text()

_RUN, _WARP_COLUMNS, _ROUND = 16, 64, 64
_WIDEST_BLOCK = 128
_MOST_ELEMENTS = 2**30
# Weights are signed bytes once their zero point is taken off, if it is this one.
_MIDDLES = {dtypes.int8: 0, dtypes.uint8: 128}


def takes(node: Node) -> bool:
    """Whether it is a dense product of bytes with constant, symmetric weights and a constant zero point."""
    if node.op.name not in ("integer_conv", "integer_matmul"):
        return False
    x, w, x_zero, w_zero = node.inputs
    known = not x.is_constant and w.is_constant and all(v.is_constant and v.size == 1 for v in (x_zero, w_zero))
    if not known or x.dtype not in _MIDDLES or w_zero.data.item() != _MIDDLES.get(w.dtype):
        return False
    low, high = dtypes.extremes(x.dtype)
    dense = Product.of(node).batch == 1 and (x.ndim <= 4 or "groups" not in node.attrs) and w.shape[-2] > 1
    return dense and low <= x_zero.data.item() <= high and max(x.size, w.size, node.output.size) < _MOST_ELEMENTS


def is_plain_requantization(node: Node) -> bool:
    """Whether it gives bytes, by constants with which nothing becomes NaN or overflows."""
    if node.op.name != "requantize" or node.output.dtype not in _MIDDLES:
        return False
    sums, factor, zero_point = node.inputs
    typed = (sums.dtype, factor.dtype, zero_point.dtype) == (dtypes.int32, dtypes.float32, dtypes.int32)
    known = typed and factor.is_constant and zero_point.is_constant
    return known and bool(np.isfinite(factor.data).all() and (np.abs(zero_point.data) < 2**16).all())


def _line(node: Node) -> tuple[int, int]:
    """How many taps are read as one run of the input's bytes, and the length to which their weights are padded.

    Pixels that are not whole words, as an image's three bytes, are read 16 bytes at a time from wherever they start.
    """
    w = node.inputs[1]
    if (channels := w.shape[-2]) % 4 == 0:
        return 1, channels
    taps = w.shape[-3] if node.attrs.get("dilation", (0,))[-1] == 1 else 1
    return taps, taps * channels + -(taps * channels) % _RUN


def packed(node: Node) -> NDArray:
    """The filters as padded rows, and then what each one's sums start from, which takes off the input's zero point."""
    (_, w, x_zero, w_zero), (taps, length) = node.inputs, _line(node)
    lines = (w.data.astype(np.int16) - w_zero.data.item()).astype(np.int8).reshape(-1, taps * w.shape[-2], w.shape[-1])
    filters = np.pad(lines, [(0, 0), (0, length - lines.shape[1]), (0, 0)]).reshape(-1, w.shape[-1]).T
    filters = np.pad(filters, [(0, -len(filters) % _WIDEST_BLOCK), (0, -filters.shape[1] % _ROUND)])
    starts = (-x_zero.data.item() * filters.sum(axis=1)).astype(np.int32)
    return np.concatenate([filters.ravel(), starts.view(np.int8)])


@dataclass(frozen=True)
class Warps:
    """A block has `down * across` warps, and each sums `16 * tiles` rows of 64 columns."""

    tiles: int
    down: int
    across: int

    @property
    def block(self) -> tuple[int, int]:
        return 16 * self.tiles * self.down, _WARP_COLUMNS * self.across

    def blocks(self, problem: Product) -> tuple[int, int]:
        return -(-problem.rows // self.block[0]), -(-problem.columns // self.block[1])


def arrangements(problem: Product, target: Target) -> list[Warps]:
    """Likeliest first. Large tiles read less for each sum, and small ones leave more warps to hide the epilogue."""
    ranked = [Warps(2, 2, 2), Warps(2, 4, 1), Warps(1, 4, 1), Warps(1, 2, 1), Warps(4, 2, 2), Warps(4, 2, 1)]

    def drawbacks(warps: Warps) -> tuple[bool, int]:
        return warps.across > 1 and problem.columns <= _WARP_COLUMNS, -min(prod(warps.blocks(problem)), target.units)

    return sorted(ranked, key=drawbacks)


def _geometry(node: Node) -> list[str]:
    """The two spatial axes. A matmul is a convolution of images that are one pixel."""
    axes = [(1, 1, 1, 1, 0, 1)] * 2
    if "groups" in node.attrs:
        (x, w, *_), attrs = node.inputs, node.attrs
        before = [low for low, _ in attrs["padding"]]
        sizes = x.shape[1:-1], node.output.shape[1:-1], w.shape[:-2]
        axes += zip(*sizes, attrs["strides"], before, attrs["dilation"], strict=True)
    return [f"Axis<{', '.join(map(str, axis))}>" for axis in axes[-2:]]


def write(writer: "Writer") -> None:
    from rabbet.backends.tvm.index import unflatten
    from rabbet.backends.tvm.stack import tirx

    assert writer.choice is not None
    builder, node, warps = writer.builder, writer.anchor, Warps(**writer.choice)
    problem, (x, w, x_zero, _) = Product.of(node), node.inputs
    blocks = warps.blocks(problem)
    block, thread = builder.launch(prod(blocks), 32 * warps.down * warps.across)
    top, side = (number * extent for number, extent in zip(unflatten(block, blocks), warps.block, strict=True))

    filters = problem.columns + -problem.columns % _WIDEST_BLOCK
    encoding = int(x.dtype == dtypes.int8), x_zero.data.item()
    shape = *encoding, problem.rows, *_geometry(node), x.shape[-1], filters, *_line(node), *astuple(warps)
    sums = builder.allocate("int32", 2 * warps.tiles * _RUN)
    tensors = [writer.parameters[writer.operands.index(operand)] for operand in (x, w)]
    arguments = *tensors, builder.address_of(sums, 0), builder.render(top).tir, builder.render(side).tir
    builder.emit(tirx.Evaluate(tirx.call_extern("int32", f"sum_bytes<{', '.join(map(str, shape))}>", *arguments)))

    down, across, line, quarter = unflatten(thread, (warps.down, warps.across, 8, 4))
    top, side = top + down * (16 * warps.tiles) + line, side + across * _WARP_COLUMNS + quarter * _RUN
    # Results that share their bounds are written together, so that all their loads are in flight at once.
    rows, columns = (2 * warps.tiles if problem.rows % (16 * warps.tiles) == 0 else 1), gcd(problem.columns, _RUN)
    for first_row in range(0, 2 * warps.tiles, rows):
        for first_column in range(0, _RUN, columns):
            with (
                builder.when(builder.less(top + 8 * first_row, problem.rows)),
                builder.when(builder.less(side + first_column, problem.columns)),
                builder.merging(),
            ):
                for i in range(first_row, first_row + rows):
                    pixel = unflatten(top + 8 * i, node.output.shape[:-1])
                    for j in range(first_column, first_column + columns):
                        writer.write((*pixel, side + j), builder.load(sums, i * _RUN + j))
