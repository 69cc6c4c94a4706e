"""Operands in the layouts that suit tensor cores. These only add nodes: weights fold, and a kernel does the rest."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rabbet.backends.cupy.specs import ALIGNMENT, Window
from rabbet.graph import Node, Primitive, Shape, Value, constant
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Conv, Padding


def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in an operand, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> "Layout":
        return cls(shape, dense_strides(shape))

    def transposed(self, *axes: int) -> "Layout":
        return Layout(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes), self.offset)

    def channels_second(self) -> "Layout":
        """A channels-last tensor with its axes in the order in which cuDNN lists them."""
        last = len(self.shape) - 1
        return self.transposed(0, last, *range(1, last))


def _pad(x: Value, padding: Padding) -> Value:
    return p.pad(x, constant(0, x.dtype), padding=padding) if any(map(any, padding)) else x


def pad_last(x: Value, multiple: int, axis: int = -1) -> Value:
    """`x` with zeros after it along an axis, up to a multiple."""
    return _pad(x, tuple((0, -n % multiple if i == axis % x.ndim else 0) for i, n in enumerate(x.shape)))


@dataclass(frozen=True)
class Convolution:
    """The `conv` primitive with at least two spatial axes, as cuDNN wants."""

    x: Value
    w: Value
    window: Window
    groups: int
    result_shape: Shape
    pixels: int = 1
    """How many of the layer's output pixels lie side by side in the channels of this one's."""

    @classmethod
    def of(cls, node: Node[Conv]) -> "Convolution":
        (x, w), attrs, shape = node.inputs, node.attrs, node.output.shape
        window = Window(attrs.strides, attrs.padding, attrs.dilation)
        if x.ndim == 3:
            x, w = p.reshape(x, shape=(x.shape[0], 1, *x.shape[1:])), p.reshape(w, shape=(1, *w.shape))
            window = Window((1, *window.strides), ((0, 0), *window.padding), (1, *window.dilation))
            shape = (shape[0], 1, *shape[1:])
        return cls(x, w, window, attrs.groups, shape)

    @property
    def is_pointwise(self) -> bool:
        """Whether the convolution is a matmul of every pixel."""
        dense = prod(self.w.shape[:-2]) == prod(self.window.strides) == self.groups == 1
        return dense and not any(map(any, self.window.padding))

    @property
    def folds(self) -> bool:
        """Whether `folded` applies."""
        return self.w.is_constant and prod(self.window.strides) > 1 and prod(self.window.dilation) == 1

    def with_channels(self, multiple: int) -> "Convolution":
        return replace(self, x=pad_last(self.x, multiple), w=pad_last(self.w, multiple, -2))

    def widened(self, pixels: int) -> "Convolution":
        """The same bytes, with neighbours along the last spatial axis computed as further channels of one pixel.

        Folded after this, a stem has channels enough on both sides to fill the tiles of tensor cores.
        """
        *strides, stride = self.window.strides
        *outer, width, channels = self.result_shape
        still = ((0, 0),) * len(strides)
        shifted = [
            _pad(self.w, (*still, (i * stride, (pixels - 1 - i) * stride), (0, 0), (0, 0))) for i in range(pixels)
        ]
        window = replace(self.window, strides=(*strides, stride * pixels))
        w, shape = p.concat(*shifted, axis=self.w.ndim - 1), (*outer, width // pixels, channels * pixels)
        return replace(self, w=w, window=window, result_shape=shape, pixels=pixels)

    def folded(self, multiple: int) -> "Convolution":
        """The same result with a stride of 1, by moving each stride's worth of pixels into the channels."""
        strides, rank = self.window.strides, len(self.window.strides)
        taps = [-(-size // stride) for size, stride in zip(self.w.shape, strides, strict=False)]
        extents = [(n + size - 1) * s for n, size, s in zip(self.result_shape[1:], taps, strides, strict=False)]
        padding = [
            (low, max(0, extent - low - n))
            for (low, _), extent, n in zip(self.window.padding, extents, self.x.shape[1:], strict=False)
        ]
        channels = next(n for n in count(self.x.shape[-1]) if n * prod(strides) % multiple == 0)
        extra = (0, channels - self.x.shape[-1])
        x = _pad(self.x, ((0, 0), *padding, extra))
        if x.shape[1:-1] != tuple(extents):
            x = p.slice(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=(x.shape[0], *extents, channels))
        w = _pad(self.w, (*((0, -n % s) for n, s in zip(self.w.shape, strides, strict=False)), extra, (0, 0)))
        window = Window((1,) * rank, ((0, 0),) * rank, (1,) * rank)
        return replace(self, x=_space_to_depth(x, 1, strides), w=_space_to_depth(w, 0, strides), window=window)


def _space_to_depth(x: Value, first: int, strides: Shape) -> Value:
    """The spatial axes start at `first`, and the channels follow them."""
    end = first + len(strides)
    blocks = [n // stride for n, stride in zip(x.shape[first:end], strides, strict=True)]
    pairs = [n for pair in zip(blocks, strides, strict=True) for n in pair]
    split, stop = p.reshape(x, shape=(*x.shape[:first], *pairs, *x.shape[end:])), first + len(pairs)
    axes = (*range(first), *range(first, stop, 2), *range(first + 1, stop, 2), *range(stop, split.ndim))
    shape = (*x.shape[:first], *blocks, prod(strides) * x.shape[end], *x.shape[end + 1 :])
    return p.reshape(p.transpose(split, axes=axes), shape=shape)


def strided(value: Value, stored: Collection[Value]) -> tuple[Value, Layout]:
    """A tensor as a view of one that is stored, if its rows are dense and aligned there; otherwise, as itself."""
    chain, base = [], value
    while not base.is_constant and base not in stored and base.node is not None:
        chain.append(base.node)
        base = base.node.inputs[0]
    # NumPy works out the view, of an array whose elements are never touched.
    whole = view = as_strided(np.empty(1, np.uint8), base.shape, Layout.dense(base.shape).strides)
    try:
        for node in reversed(chain):
            if node.op is p.reshape:
                view = np.reshape(view, node.output.shape, copy=False)
            else:
                view = cast(Primitive, node.op).meaning(view, **node.attrs)
    except ValueError:
        return value, Layout.dense(value.shape)
    offset, lanes = view.ctypes.data - whole.ctypes.data, ALIGNMENT // value.dtype.itemsize
    if view.strides[-1] != 1 or offset % lanes or any(stride <= 0 or stride % lanes for stride in view.strides[:-1]):
        return value, Layout.dense(value.shape)
    return base, Layout(view.shape, view.strides, offset)
