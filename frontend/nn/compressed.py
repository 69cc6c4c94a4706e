"""Products and look-ups whose weights stay as small as they are stored, and are unpacked as they are used."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer, operator_of
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.rearranging import pad
from rabbet.graph import Kind, TensorType, attributes, dtypes, ir, require, require_fit
from rabbet.graph.conditions import assume
from rabbet.graph.ir import unfoldable

GROUP = 32
"""Inputs are rounded to int8 in groups of this many, or of `SMALLEST_BLOCK` where this does not divide a block."""
SMALLEST_BLOCK = 16


def weight(data: Any) -> Array:
    """A model's weights as an array, without a copy. Nobody may change `data` afterwards, and it is all finite.

    Casts, transposes and the like of such an array are put off until a backend packs it, so it is in memory only once.
    """
    data = np.asarray(data)
    return Array(ir.weight(data)) if dtypes.is_supported(data.dtype) and data.dtype.isnative else as_array(data)


def blockwise_linear(
    x: Any,
    steps: Any,
    scales: Any,
    zero_points: Any = None,
    *,
    bits: int = 4,
    block_size: int = 32,
    round_inputs: bool = False,
) -> Array:
    """`x @ weights.T`, for weights `scales * (steps - zero_points)` that are never stored as floats.

    Args:
        steps: uint8 `[out, in]`, each a number of 4 or 8 `bits`.
        scales: Floats `[out, blocks]`, for blocks of `block_size` along `in`: a multiple of 16, or all of it.
        zero_points: Like `scales`, of any type. By default, the middle of the steps' range.
        round_inputs: Round `x` to int8 too, in groups of 32 with a scale each. That is several times faster on a CPU.
    """
    return Packed.of(steps, scales, zero_points, bits, block_size).linear(as_array(x), rounds=round_inputs)


def blockwise_embedding(
    indices: Any, steps: Any, scales: Any, zero_points: Any = None, *, bits: int = 4, block_size: int = 32
) -> Array:
    """The rows at `indices` of weights like those of `blockwise_linear`. No other row is unpacked."""
    return Packed.of(steps, scales, zero_points, bits, block_size).rows(as_array(indices))


@dataclass(frozen=True)
class Packed:
    """A matrix `[out, depth]` of steps, as bytes that hold one or two each, the lower first. Blocks are whole."""

    stored: Array
    scales: Array
    zero_points: Array | None
    bits: int
    block_size: int
    depth: int

    @classmethod
    def of(cls, steps: Any, scales: Any, zero_points: Any, bits: int, block_size: int) -> "Packed":
        steps, scales = as_array(steps), as_array(scales)
        require(bits in (4, 8), f"weights in blocks have 4 or 8 bits, not {bits}")
        require(
            steps.ndim == 2 and steps.dtype == dtypes.uint8, f"the steps are {steps.value.type}, not a uint8 matrix"
        )
        out, depth = steps.shape
        block_size = depth + -depth % GROUP if block_size >= depth else block_size
        require(block_size > 0 and block_size % SMALLEST_BLOCK == 0, f"{block_size} is no multiple of {SMALLEST_BLOCK}")
        blocks = (out, -(-depth // block_size))
        require(scales.shape == blocks and dtypes.is_float(scales.dtype), f"the scales are not {blocks} floats")
        stored = pad(steps, [(0, 0), (0, -depth % block_size)])
        stored = stored if bits == 8 else stored[:, ::2] & 15 | stored[:, 1::2] << 4
        zeros = None if zero_points is None else xp.broadcast_to(as_array(zero_points), blocks)
        return cls(stored, scales, zeros, bits, block_size, depth)

    def linear(self, x: Array, *, rounds: bool) -> Array:
        require_fit(x.ndim and assume(x.shape[-1] == self.depth), f"{x.shape} does not end in {self.depth} features")
        require(dtypes.is_float(x.dtype), f"weights in blocks multiply floats, not {x.dtype}")
        parts = [self.stored, self.scales, *([] if self.zero_points is None else [self.zero_points])]
        y = _blockwise_matmul(
            x[None] if x.ndim == 1 else x, *parts, bits=self.bits, block_size=self.block_size, rounds=rounds
        )
        return y[0] if x.ndim == 1 else y

    def rows(self, indices: Array) -> Array:
        stored, scales = (xp.take(x, indices, axis=0) for x in (self.stored, self.scales))
        zeros = None if self.zero_points is None else xp.take(self.zero_points, indices, axis=0)
        return xp.astype(_real(stored, scales, zeros, self.bits, self.block_size)[..., : self.depth], scales.dtype)


def fields(stored: Array, bits: int) -> Array:
    """The numbers of so many bits in each byte along the last axis, lowest first."""
    require(bits in (2, 4, 8) and stored.dtype == dtypes.uint8, f"{stored.dtype} does not hold fields of {bits} bits")
    if bits == 8:
        return stored
    found = (stored[..., None] >> xp.arange(0, 8, bits, dtype=dtypes.uint8)) & (2**bits - 1)
    return xp.reshape(found, (*stored.shape[:-1], stored.shape[-1] * 8 // bits))


def _real(stored: Array, scales: Array, zero_points: Array | None, bits: int, block_size: int) -> Array:
    wide = widen(scales)
    steps = xp.astype(xp.reshape(fields(stored, bits), (*scales.shape, block_size)), wide.dtype)
    centred = steps - (2 ** (bits - 1) if zero_points is None else xp.astype(zero_points, wide.dtype)[..., None])
    return xp.reshape(centred * wide[..., None], (*scales.shape[:-1], scales.shape[-1] * block_size))


def group_size(block_size: int) -> int:
    return SMALLEST_BLOCK if block_size % GROUP else GROUP


def _rounded(x: Array, group: int) -> Array:
    """The floats that `x` stands for once each group has been rounded to 127 steps of its greatest magnitude."""
    whole = pad(widen(x), [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % group)])
    groups = xp.reshape(whole, (*x.shape[:-1], whole.shape[-1] // group, group))
    peaks = xp.maximum(xp.max(abs(groups), axis=-1, keepdims=True), LEAST_PEAK)
    return xp.reshape(xp.round(groups * (127 / peaks)) * (peaks / 127), whole.shape)[..., : x.shape[-1]]


LEAST_PEAK = 2.0**-100
"""The least magnitude that a group is scaled for, so that its scale and the inverse are both ordinary floats."""


def _kept(x: Array, reader: Array) -> Array:
    """A weight that a plan unpacks each time, unless all can be computed now."""
    return Array(unfoldable(x.value)) if x.value.is_constant and not reader.value.is_constant else x


@layer(Kind.ANCHOR, attributes.BlockwiseMatmul)
def _blockwise_matmul(
    x: Array, stored: Array, scales: Array, *zero_points: Array, bits: int, block_size: int, rounds: bool
) -> Array:
    zeros = _kept(zero_points[0], x) if zero_points else None
    weights = _real(_kept(stored, x), _kept(scales, x), zeros, bits, block_size)[:, : x.shape[-1]]
    left = xp.astype(_rounded(x, group_size(block_size)), x.dtype) if rounds else x
    return left @ xp.astype(weights, x.dtype).T


def _blockwise_type(
    x: TensorType, stored: TensorType, scales: TensorType, *zeros: TensorType, **attrs: Any
) -> TensorType:
    bits, block_size = attrs["bits"], attrs["block_size"]
    fits = bits in (4, 8) and block_size > 0 and block_size % SMALLEST_BLOCK == 0 and x.ndim > 1 and scales.ndim == 2
    require(fits and dtypes.is_float(x.dtype) and dtypes.is_float(scales.dtype), "it takes floats and whole blocks")
    out, blocks = scales.shape
    require(
        stored == TensorType((out, blocks * block_size * bits // 8), dtypes.uint8), "the steps do not fit the scales"
    )
    require(all(z.shape == scales.shape for z in zeros), "the zero points do not fit the scales")
    require_fit(assume(-(-x.shape[-1] // block_size) == blocks), f"{x} does not fit {blocks} blocks of {block_size}")
    return x.with_shape((*x.shape[:-1], out))


@layer(Kind.ANCHOR)
def streamed_matmul(x: Array, weights: Array) -> Array:
    """`x @ weights`, where the time goes into reading the weights. They may be of a narrower float type."""
    return x @ xp.astype(weights, x.dtype)


operator_of(_blockwise_matmul).rule = _blockwise_type
