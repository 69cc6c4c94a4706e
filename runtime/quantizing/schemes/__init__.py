"""Schemes: the ways to compute a site in integers. Each rounds the site's weights once, when they are first needed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.compressed import Packed, fields
from rabbet.frontend.nn.integer import integer_conv, integer_matmul
from rabbet.graph import NDArray, Node, dtypes, weight
from rabbet.graph import primitives as p
from rabbet.runtime.quantizing.schemes.ranges import FixedRange, RowRange
from rabbet.runtime.quantizing.schemes.rounding import round_blocks
from rabbet.runtime.quantizing.schemes.statistics import Statistics
from rabbet.runtime.quantizing.sites import Site

DEEPEST = 2**30 // (255 * 127) // 2
"""With no more terms, a sum of bytes and its zero points' share take at most half of int32's range."""


@dataclass(eq=False)
class Scheme(ABC):
    site: Site
    seen: Statistics | None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def error(self) -> float:
        """An estimate of the mean square that it adds to the site's results, as a share of their variance."""

    @property
    def nbytes(self) -> int:
        return self.site.weights.size + 8 * self.site.weights.shape[-1]

    @property
    def storage(self) -> "Scheme":
        """The scheme that holds its weights."""
        return self

    def finish(self) -> None:
        """Round the weights now, and let go of the statistics, which may be larger than they are."""
        _ = self.storage._weights
        self.seen = self.storage.seen = None

    @cached_property
    @abstractmethod
    def _weights(self) -> object: ...

    @abstractmethod
    def apply(self, node: Node, x: Array, bias: NDArray) -> Array:
        """What stands for the site's node on the input `x`, plus a bias for each output channel, in float32."""


class _Bytes(NamedTuple):
    """Weights that have absorbed the input's steps, as int8 with a scale for each output channel."""

    integers: Array
    scale: NDArray
    offset: NDArray
    """What the results need added: the share of the input's shift, and the mean error of the rounding, reversed."""

    @classmethod
    def of(cls, site: Site, step: NDArray, shift: NDArray, seen: Statistics | None) -> "_Bytes":
        """For an input that is `shift + step * integers`."""
        w = site.grouped()
        by_channel = (site.groups, -1)
        absorbed = w * step.reshape(*by_channel, 1)
        peak = np.maximum(absorbed.max(axis=(0, 2)), -absorbed.min(axis=(0, 2)))
        # The bias of a channel whose weights have all but vanished still has to fit among the sums.
        scale = np.maximum(peak / 127, np.abs(site.bias).reshape(by_channel) / 2**28).clip(1e-20).astype(np.float32)
        integers = np.rint(np.divide(absorbed, scale[:, None], out=absorbed), out=absorbed)
        mean = shift if seen is None else seen.mean
        wanted = np.einsum("tgio,gi->go", w, mean.reshape(by_channel))
        given = np.einsum("tgio,gi->go", integers, ((mean - shift) / step).reshape(by_channel)) * scale
        stored = np.ascontiguousarray(integers.transpose(0, 2, 1, 3), np.int8).reshape(-1, *site.weights.shape[-2:])
        return cls(Array(weight(stored)), scale.reshape(-1), (wanted - given).reshape(-1))

    def sums(self, node: Node, x: Array, zero_point: int) -> Array:
        operands = x, xp.reshape(self.integers, node.inputs[1].shape), np.uint8(zero_point), np.int8(0)
        return integer_conv(*operands, **node.attrs) if node.op is p.conv else integer_matmul(*operands)


@dataclass(eq=False)
class Static(Scheme):
    """Inputs and weights in bytes, with ranges from calibration."""

    range: FixedRange

    name = "static"

    @property
    def error(self) -> float:
        return self.range.error

    def store(self, x: Array) -> Array:
        # A multiplication takes a tenth of the time of a division.
        return nn.quantize(xp.astype(x, dtypes.float32) * (1 / self.range.step), 1, self._zero_point, "uint8")

    def restore(self, stored: Array) -> Array:
        return nn.dequantize(stored, self.range.step, self._zero_point)

    def apply(self, node: Node, x: Array, bias: NDArray) -> Array:
        sums = self._weights.sums(node, self.store(x), self._padding)
        scale, bias = self._weights.scale, bias + self._weights.offset
        if (np.abs(bias) < 2**30 * scale).all():
            return nn.dequantize(sums + np.rint(bias / scale).astype(np.int32), scale)
        return nn.dequantize(sums, scale) + bias.astype(np.float32)

    @property
    def _zero_point(self) -> NDArray:
        """One number if all channels agree, which a kernel then need not load."""
        return self.range.zero_point[: None if np.ptp(self.range.zero_point) else 1]

    @property
    def _padding(self) -> int:
        """The zero point that the product is given. Where each channel has its own, the bias takes them."""
        return 0 if self.site.is_pointwise else int(self.range.zero_point[0])

    @cached_property
    def _weights(self) -> _Bytes:
        step, zero_point = self.range.step, self.range.zero_point
        return _Bytes.of(self.site, step, step * (self._padding - zero_point), self.seen)


@dataclass(eq=False)
class Dynamic(Scheme):
    """Inputs and weights in bytes. Each row of a matrix, or each image, is scaled by its own range in the call."""

    range: RowRange

    name = "dynamic"

    @property
    def error(self) -> float:
        return self.range.error

    def apply(self, node: Node, x: Array, bias: NDArray) -> Array:
        zero_point, axes = self.range.zero_point, tuple(range(1, x.ndim)) if node.op is p.conv else -1
        even = (xp.astype(x, dtypes.float32) - self.range.shift) * (1 / self.range.step)
        needed = xp.maximum(even * (1 / (255 - zero_point)), even * (-1 / zero_point))
        scale = xp.maximum(xp.max(needed, axis=axes, keepdims=True), 1e-30)
        sums = self._weights.sums(node, nn.quantize(even * (1 / scale), 1, zero_point, "uint8"), zero_point)
        bias = (bias + self._weights.offset).astype(np.float32)
        return xp.astype(sums, dtypes.float32) * scale * self._weights.scale + bias

    @cached_property
    def _weights(self) -> _Bytes:
        return _Bytes.of(self.site, self.range.step, self.range.shift, self.seen)


@dataclass(eq=False)
class WeightOnly(Scheme):
    """Weights of 4 or 8 bits, in blocks. Inputs need no calibration: a product rounds them in groups of 32."""

    bits: int
    block_size: int
    head: "WeightOnly | None" = None
    """For an embedding, the product whose weights it shares."""
    is_tied: bool = False
    """Whether it is such a product."""

    @property
    def name(self) -> str:
        return f"weights{self.bits}"

    @property
    def error(self) -> float:
        # A block of normal weights spans about four deviations.
        return float((4 / (2**self.bits - 1)) ** 2 / 12)

    @property
    def nbytes(self) -> int:
        size = self.site.weights.size
        return size * self.bits // 8 + size * (16 + self.bits) // (8 * self.block_size)

    @property
    def storage(self) -> "WeightOnly":
        return self.head or self

    def apply(self, node: Node, x: Array, bias: NDArray) -> Array:
        packed = self.storage._weights
        if node.op is p.gather:
            return packed.rows(x)
        x = xp.astype(x, dtypes.float32)
        if node.op is p.matmul:
            # An open depth has to be the weights', and would otherwise be known only to within a block.
            y = packed.linear(xp.reshape(x, (*x.shape[:-1], packed.depth)), rounds=True)
        else:
            real = packed.rows(xp.arange(packed.stored.shape[0]))
            y = Array(node.rebuild([x.value, xp.reshape(real.T, node.inputs[1].shape).value])[0])
        return y + as_array(bias.astype(np.float32)) if bias.any() else y

    @cached_property
    def _weights(self) -> Packed:
        site, seen, bits = self.site, self.seen if self.site.groups == 1 else None, self.bits
        importance = np.tile(seen.mean_square, site.depth // site.channels) if seen else None
        moments = seen.second_moments() if seen and bits == 4 and site.depth == site.channels else None
        if self.is_tied and importance is not None:
            # The embedding needs each element to be right, as a product would whose inputs were uncorrelated.
            usual = np.median(importance)
            importance, moments = importance + usual, None if moments is None else moments + usual * np.eye(site.depth)
        steps, scales, zero_points = round_blocks(site.rows(), bits, self.block_size, importance, moments)
        packed = Packed.of(steps, scales, zero_points, bits, self.block_size)
        # A file holds what a weight is computed from, so the zero points are packed too, and the scales are halves.
        pairs = Packed.of(zero_points, np.ones((len(steps), 1)), None, bits, scales.shape[1]).stored
        pairs = pairs[:, : -(-scales.shape[1] * bits // 8)]
        return replace(
            packed,
            stored=_stored(packed.stored),
            scales=xp.astype(_stored(packed.scales), dtypes.float32),
            zero_points=fields(_stored(pairs), bits)[:, : scales.shape[1]],
        )


def _stored(x: Array) -> Array:
    return Array(weight(np.ascontiguousarray(x.value.data)))
