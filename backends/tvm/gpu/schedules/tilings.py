"""The ways to cut a matrix product into blocks and threads, and an estimate of which is the fastest."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import log2, prod

from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Target
from rabbet.backends.tvm.search import Nest
from rabbet.graph import Node, Shape, dtypes
from rabbet.graph.dims import ceil_divide, estimate, is_open
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.sketches import Sketch

VECTOR = 4
"""How many elements of 4 bytes a thread moves at once."""

_ROUNDING, _MOST_SUMS = 8, 64
_MOST_FETCHES, _MOST_TAPS = 8, 25
_THREAD_TILES = ((1, 4), (2, 4), (4, 4), (8, 4), (8, 8))


def is_depthwise(node: Node) -> bool:
    return (product := Contraction.of(node)) is not None and product.is_depthwise


def is_tiled(node: Node) -> bool:
    return (product := Contraction.of(node)) is not None and not product.is_depthwise


def window_tiles(shape: Shape) -> list[Shape]:
    """The patches of pixels and vectors of channels that a thread could take in a pool or a depthwise convolution."""
    sizes = [[1]] * len(shape)
    for axis, some in zip(reversed(range(len(shape))), ((1, 2, 4, 8), range(1, 17), range(1, 5)), strict=False):
        sizes[axis] = [size for size in some if shape[axis] % size == 0]
    # What suits most layers is a few channels of a few pixels along a row.
    usual = 16 if prod(shape) >= 2**21 else 4
    found = [tile for tile in product(*sizes) if prod(tile) <= _MOST_SUMS]
    return sorted(found, key=lambda tile: (abs(log2(prod(tile) / usual)) + (tile[-1:] == (1,)), tile))


@dataclass(frozen=True)
class Problem:
    """A convolution or a matmul, as `batch` products of `[rows, depth]` and `[depth, columns]`."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    """The bytes of one sum."""
    taps: int = 0
    """The taps of the depthwise convolution that gives each element of the left operand, if that is not stored."""

    @staticmethod
    def within(sketch: Sketch) -> "Problem":
        assert sketch.anchor is not None
        taps = prod(sketch.inlined.inputs[1].shape[:-2]) if sketch.inlined else 0
        return replace(Problem.of(sketch.anchor), taps=taps)

    @staticmethod
    def of(node: Node) -> "Problem":
        product, itemsize = Contraction.at(node), dtypes.accumulator(node.output.dtype).itemsize
        return Problem(product.batches, product.rows, product.columns, product.depth, itemsize)

    def typical(self, results: int) -> "Problem":
        """With numbers for its open sizes, such that it has about so many results."""
        extents = self.batch, self.rows, self.columns
        numbers = [max(estimate(n), 1) for n in extents]
        if (scaled := next((i for i, n in enumerate(extents) if is_open(n)), None)) is not None:
            numbers[scaled] = max(results * numbers[scaled] // prod(numbers), 1)
        batch, rows, columns = numbers
        return replace(self, batch=batch, rows=rows, columns=columns, depth=max(estimate(self.depth), 1))

    def nest(self, target: Target) -> Nest:
        """The loop nest for MetaSchedule, rounded up since its tiles must divide the extents."""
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
        return max(rows * (depth + VECTOR) + depth * columns, self.slices * rows * columns)

    def blocks(self, problem: Problem) -> tuple[int, int, int]:
        rows, columns, _ = self.block
        return problem.batch, ceil_divide(problem.rows, rows), ceil_divide(problem.columns, columns)

    @property
    def fetches(self) -> tuple[int, int]:
        """How many vectors of each operand a thread brings to shared memory in a round."""
        rows, columns, depth = self.block
        return -(-rows * depth // (VECTOR * self.threads)), -(-columns * depth // (VECTOR * self.threads))

    def cycles(self, problem: Problem, target: Target) -> float:
        """A model of the time, with weights fitted on an H200. It only has to rank tilings.

        In each round a unit waits for memory once for each wave of blocks, and issues all its threads' instructions.
        """
        sums, operands = self.rows * self.columns, self.rows + self.columns
        fetches, taps = sum(self.fetches), self.fetches[0] * problem.taps
        registers = min(sums + VECTOR * (operands + fetches + taps) + 24, 255)
        resident = min(2**16 // (self.threads * registers), 200_000 // (self.shared_elements * problem.itemsize))
        blocks = -(-prod(self.blocks(problem)) // target.units)
        waves, warps = -(-blocks // max(resident, 1)), self.threads * blocks / 128
        # A narrow tile of the right operand wastes part of each sector that it loads.
        instructions = self.depth * (sums + operands) + fetches * (20 + 30 / self.across) + 16 * taps + 20
        rounds = -(-problem.depth // self.block[2])
        return rounds * (300 * waves + (warps + waves / 2) * instructions) + 8 * warps * sums + 10 * self.slices * waves


@lru_cache(maxsize=1024)
def tilings(problem: Problem, target: Target) -> list[Tiling]:
    """The tilings that fit the device, likeliest first."""
    sizes = sorted({min(threads, target.threads) for threads in (64, 128, 256)})
    found = [
        Tiling(rows, columns, down, across, threads // (down * across), depth)
        for (rows, columns), down, across, threads, depth in product(
            _THREAD_TILES, (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16, 32), sizes, (4, 8, 16)
        )
        if down * across <= threads <= down * across * 64
    ]
    fitting = [
        x
        for x in found
        if x.shared_elements * problem.itemsize <= target.shared_bytes
        and sum(x.fetches) <= _MOST_FETCHES
        and x.fetches[0] * problem.taps <= _MOST_TAPS
    ]
    return sorted(fitting, key=lambda tiling: tiling.cycles(problem, target))
