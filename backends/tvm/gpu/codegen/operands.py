"""The factors of convolutions and matrix products, in float or as the integer layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.codegen.arithmetic import GpuArithmetic
from rabbet.backends.tvm.gpu.codegen.threads import ThreadBuilder
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position
from rabbet.graph import Node, Value
from rabbet.graph import primitives as p


class Reader(Protocol):
    """The part of a kernel's `Writer` that factors are read with."""

    builder: ThreadBuilder
    math: GpuArithmetic

    @property
    def read(self) -> Callable[[Value, Position], Expr]: ...

    def zero_unless(self, condition: Expr | bool, x: Value, read: Callable[[], Expr], zero: Expr) -> Expr: ...


def zero(node: Node) -> Expr:
    """The start of a product's sums."""
    return literal(0, held_as(node.output.dtype))


def factor(reader: Reader, node: Node, which: int, position: Position) -> Expr:
    """An element of a product's first or second operand, less its zero point if it has one."""
    inputs, builder = node.inputs, reader.builder
    if (key := (node, which, position)) not in builder.known:
        value = reader.read(inputs[which], position)
        if len(inputs) > 2:
            point = inputs[which + 2]
            offset = reader.read(point, position[len(position) - point.ndim :])
            value = reader.math.subtract(value.astype("int32"), offset.astype("int32"))
        builder.known[key] = value
    return builder.known[key]


def under_tap(node: Node, output: Sequence[Index], tap: Sequence[IndexLike]) -> Position:
    """Where a tap of a node's window lies in its operand, along the window's axes. That may be in the padding."""
    axes = zip(output, tap, node.attrs.strides, node.attrs.dilation, node.attrs.padding, strict=True)
    return tuple(index * stride + Index.of(step) * gap - low for index, step, stride, gap, (low, _) in axes)


def padded(reader: Reader, x: Value, position: Position, axes: range, read: Callable[[], Expr], fill: Expr) -> Expr:
    """`read()` if a position is within `x` along `axes`, and otherwise `fill`."""
    return reader.builder.choose(_within(reader, x, position, axes), read, lambda: fill, 1)


def _within(reader: Reader, x: Value, position: Position, axes: range) -> Expr | bool:
    return both(*(reader.builder.inside(position[axis], x.shape[axis]) for axis in axes))


def pixel(reader: Reader, node: Node, output: Sequence[Index], tap: Sequence[IndexLike], channel: Index) -> Expr:
    """What a convolution reads for one tap and channel. `output` has the image and the spatial axes."""
    position = (output[0], *under_tap(node, output[1:], tap), channel)
    read = partial(factor, reader, node, 0, position)
    x, axes = node.inputs[0], range(1, len(output))
    if node.op is p.conv:
        return reader.zero_unless(_within(reader, x, position, axes), x, read, zero(node))
    return padded(reader, x, position, axes, read, zero(node))


def depthwise_step(reader: Reader, node: Node, total: Expr, output: Position, tap: Position) -> Expr:
    """Add one tap to a result of a convolution in which each filter sees one channel."""
    multiplier = node.output.shape[-1] // node.attrs.groups
    x = pixel(reader, node, output[:-1], tap, output[-1] // multiplier)
    return reader.builder.let(reader.math.multiply_add(x, factor(reader, node, 1, (*tap, ZERO, output[-1])), total))


def depthwise_result(reader: Reader, node: Node, output: Position) -> Expr:
    """A whole result of such a convolution, for a kernel that computes it where it is read."""
    total = zero(node)
    for tap in np.ndindex(node.inputs[1].shape[:-2]):
        total = depthwise_step(reader, node, total, output, tuple(map(Index.of, tap)))
    return total
