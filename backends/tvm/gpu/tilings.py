"""The ways to cut a matrix product into blocks and threads, and an estimate of which is the fastest."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Target
from rabbet.backends.tvm.search import Nest
from rabbet.graph import Node, dtypes

RUN = 4
"""How many elements of 4 bytes a thread moves at once."""

_ROUNDING, _MOST_SUMS = 8, 64
_THREAD_TILES = ((1, 4), (2, 4), (4, 4), (8, 4), (8, 8))


@dataclass(frozen=True)
class Product:
    """A convolution or a matmul, as `batch` products of `[rows, depth]` and `[depth, columns]`."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    """Of the sums."""

    @staticmethod
    def of(node: Node) -> "Product":
        output, right = node.output, node.inputs[1]
        itemsize = dtypes.accumulator(output.dtype).itemsize
        if (groups := node.attrs.get("groups")) is not None:
            return Product(
                groups, prod(output.shape[:-1]), output.shape[-1] // groups, prod(right.shape[:-1]), itemsize
            )
        # Where all the matrices on the left meet the same one on the right, they are one tall matrix.
        batch = 1 if prod(right.shape[:-2]) == 1 else prod(output.shape[:-2])
        return Product(batch, prod(output.shape[:-1]) // batch, output.shape[-1], right.shape[-2], itemsize)

    def nest(self, target: Target) -> Nest:
        """For MetaSchedule, whose tiles must divide the extents."""
        rows, columns, depth = (-(-n // _ROUNDING) * _ROUNDING for n in (self.rows, self.columns, self.depth))
        # Each of the two tiles in shared memory is aligned.
        room = (target.shared_bytes - 2 * WIDEST_ACCESS) // self.itemsize
        return Nest(self.batch, rows, 1, columns, 1, depth, "gpu", min(target.threads, 256), _MOST_SUMS, room)


@dataclass(frozen=True)
class Tiling:
    """A block has `down * across * slices` threads. Each sums `rows * columns` results over its slice of the depth."""

    rows: int
    columns: int
    down: int
    across: int
    slices: int
    depth: int
    """The steps that a thread takes between two barriers."""

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def block(self) -> tuple[int, int, int]:
        """The rows, the columns and the depth of the tiles that a block holds in shared memory."""
        return self.rows * self.down, self.columns * self.across, self.depth * self.slices

    @property
    def shared_elements(self) -> int:
        """The two operands' tiles, whose place the slices' sums take at the end."""
        rows, columns, depth = self.block
        return max(rows * (depth + RUN) + depth * columns, self.slices * rows * columns)

    def blocks(self, product: Product) -> tuple[int, int, int]:
        rows, columns, _ = self.block
        return product.batch, -(-product.rows // rows), -(-product.columns // columns)

    @property
    def fetches(self) -> int:
        """How many runs a thread brings to shared memory in a round."""
        rows, columns, depth = self.block
        return sum(-(-extent * depth // (RUN * self.threads)) for extent in (rows, columns))

    def cycles(self, product: Product, target: Target) -> float:
        """A model of the time, with weights fitted on an H200. It only has to rank tilings.

        In each round a unit waits for memory once for each wave of blocks, and issues all its threads' instructions.
        """
        sums, operands = self.rows * self.columns, self.rows + self.columns
        registers = sums + RUN * (operands + self.fetches) + 24
        resident = min(2**16 // (self.threads * registers), 200_000 // (self.shared_elements * product.itemsize))
        blocks = -(-prod(self.blocks(product)) // target.units)
        waves, warps = -(-blocks // max(resident, 1)), self.threads * blocks / 128
        # A narrow tile of the right operand wastes part of each sector that it loads.
        instructions = self.depth * (sums + operands) + self.fetches * (20 + 30 / self.across) + 20
        rounds = -(-product.depth // self.block[2])
        return rounds * (300 * waves + (warps + waves / 2) * instructions) + 8 * warps * sums + 10 * self.slices * waves


@lru_cache(maxsize=1024)
def tilings(problem: Product, target: Target) -> list[Tiling]:
    """Those that fit the device, likeliest first."""
    sizes = sorted({min(threads, target.threads) for threads in (64, 128, 256)})
    found = [
        Tiling(rows, columns, down, across, threads // (down * across), depth)
        for (rows, columns), down, across, threads, depth in product(
            _THREAD_TILES, (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16, 32), sizes, (4, 8, 16)
        )
        if down * across <= threads <= down * across * 64
    ]
    fitting = [x for x in found if x.shared_elements * problem.itemsize <= target.shared_bytes and x.fetches <= 8]
    return sorted(fitting, key=lambda tiling: tiling.cycles(problem, target))
