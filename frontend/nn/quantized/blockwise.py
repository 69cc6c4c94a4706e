"""Weights that are quantised in blocks, each with a scale and a zero point of its own."""

from dataclasses import dataclass

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized.affine import Remembered
from rabbet.frontend.nn.rearranging import interleaved, pad
from rabbet.graph import DType, Kind, Shape, Value, attributes, dtypes, require


@dataclass(frozen=True)
class Blockwise:
    """`real = scale * (stored - zero_point)`, where the two have an element for each block of the shape `block`.

    The last block along an axis may be cut short.
    """

    stored: Array
    scale: Array
    zero_point: Array | None
    block: Shape

    @classmethod
    def of(cls, stored: Array, scale: Array, zero_point: Array | None, block: Shape) -> "Blockwise":
        """From scales and zero points in which an extent of 1 may serve all the blocks along its axis."""
        require(dtypes.is_integer(stored.dtype) and dtypes.is_float(scale.dtype), "it takes integers, and float scales")
        block = tuple(max(min(size, n), 1) for size, n in zip(block, stored.shape, strict=True))
        counts = tuple(-(-n // size) for n, size in zip(stored.shape, block, strict=True))

        def stretched(x: Array) -> Array:
            fits = x.ndim == len(counts) and all(n in (1, count) for n, count in zip(x.shape, counts, strict=True))
            require(fits, f"{x.shape} is not one for each block of {block} in {stored.shape}")
            return xp.broadcast_to(x, counts)

        return cls(stored, stretched(scale), None if zero_point is None else stretched(zero_point), block)

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    def real(self, dtype: DType = dtypes.float32) -> Array:
        """The numbers that the elements stand for."""
        zero_point = xp.zeros(self.scale.shape, dtype=dtypes.int8) if self.zero_point is None else self.zero_point
        operands = self.stored, xp.astype(self.scale, dtype), zero_point
        return Array(DEQUANTIZE_BLOCKS(*(x.value for x in operands), block=self.block))

    def rows(self, indices: Array) -> "Blockwise":
        """The rows at a vector of indices, still quantised."""
        blocks = indices // self.block[0]
        zero_point = None if self.zero_point is None else xp.take(self.zero_point, blocks, axis=0)
        stored, scale = xp.take(self.stored, indices, axis=0), xp.take(self.scale, blocks, axis=0)
        return Blockwise(stored, scale, zero_point, (1, *self.block[1:]))


def _dequantize_blocks(*operands: Value, block: Shape) -> list[Value]:
    stored, scale, zero_point = map(Array, operands)
    counts = scale.shape
    whole = pad(stored, [(0, -n % size) for n, size in zip(stored.shape, block, strict=True)])
    steps = xp.astype(xp.reshape(whole, interleaved(counts, block)), scale.dtype)

    def per_block(x: Array) -> Array:
        return xp.reshape(xp.astype(x, scale.dtype), interleaved(counts, [1] * len(counts)))

    real = (steps - per_block(zero_point)) * per_block(scale)
    return [xp.reshape(real, whole.shape)[*map(slice, stored.shape)].value]


DEQUANTIZE_BLOCKS = Remembered("dequantize_blocks", Kind.ANCHOR, _dequantize_blocks, attributes.Blocks)
