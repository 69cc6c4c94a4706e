"""The factors of convolutions and matrix products, in float or as the integer layers."""

from collections.abc import Callable, Sequence
from functools import partial

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.writer import Writer
from rabbet.backends.tvm.index import Index, IndexLike, Position
from rabbet.graph import Node


def zero(writer: Writer) -> Expr:
    """The start of the anchor's sums."""
    return literal(0, held_as(writer.anchor.output.dtype))


def factor(writer: Writer, which: int, position: Position) -> Expr:
    """An element of the anchor's first or second operand, less its zero point if it has one."""
    inputs, builder = writer.anchor.inputs, writer.builder
    if (key := ("factor", which, position)) not in builder.known:
        value = writer.read(inputs[which], position)
        if len(inputs) > 2:
            point = inputs[which + 2]
            offset = writer.read(point, position[len(position) - point.ndim :])
            value = writer.math.subtract(value.astype("int32"), offset.astype("int32"))
        builder.known[key] = value
    return builder.known[key]


def under_tap(node: Node, output: Sequence[Index], tap: Sequence[IndexLike]) -> Position:
    """Where a tap of a node's window lies in its operand, along the window's axes. That may be in the padding."""
    axes = zip(output, tap, node.attrs["strides"], node.attrs["dilation"], node.attrs["padding"], strict=True)
    return tuple(index * stride + Index.of(step) * gap - low for index, step, stride, gap, (low, _) in axes)


def padded(writer: Writer, position: Position, axes: range, read: Callable[[], Expr], fill: Expr) -> Expr:
    """`read()` if a position is within the anchor's first operand along `axes`, and otherwise `fill`."""
    shape = writer.anchor.inputs[0].shape
    inside = both(*(writer.builder.inside(position[axis], shape[axis]) for axis in axes))
    return writer.builder.choose(inside, read, lambda: fill, 1)


def pixel(writer: Writer, output: Sequence[Index], tap: Sequence[IndexLike], channel: Index) -> Expr:
    """What a convolution reads for one tap and channel. `output` has the image and the spatial axes."""
    position = (output[0], *under_tap(writer.anchor, output[1:], tap), channel)
    return padded(writer, position, range(1, len(output)), partial(factor, writer, 0, position), zero(writer))
