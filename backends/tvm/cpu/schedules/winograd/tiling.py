"""What both kinds of tile have: their points in scratch memory, and the check of their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from rabbet.backends.tvm.builder import Builder, Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane, multiply_add, sum_of_lanes
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.winograd.transforms import from_points
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import Index, IndexLike, lane
from rabbet.graph import NDArray

# Against a tile's largest result: what may be only rounding errors, and what has lost a third of its digits. Of 128
# ordinary results, about one is faint. The products before the transform count too, as they may cancel.
_NOISE, _FAINT, _MOST_FAINT, _PRODUCTS_WEIGHT = 2.0**-16, 2.0**-8, 7, 2.0**-3


@dataclass(frozen=True)
class Points:
    """Scratch memory with a matrix for each point, of tiles by channels."""

    memory: Memory
    plane: int
    channels: int

    @staticmethod
    def of(writer: Writer, name: str, dtype: str, shape: tuple[int, int, int], *, per_thread: bool) -> "Points":
        points, tiles, channels = shape
        # The spare line keeps a tile's points out of each other's cache sets.
        plane = tiles * channels + 16
        return Points(writer.scratch(name, dtype, points * plane, per_thread=per_thread), plane, channels)

    def slot(self, point: Index, tile: Index, channel: Index) -> Index:
        return point * self.plane + tile * self.channels + channel


class Tiling(ABC):
    """A way to cover a convolution's result with `count` tiles. Each has `points` rows of `inputs` numbers."""

    name: Hashable
    """Its setting of the knob. Packed weights are shared by it, so it tells all that their transform depends on."""
    dot: Dot
    count: int
    points: int
    inputs: int
    piece = 0
    """As `Problem.piece`."""
    effort = 12
    """Transforming a vector of one point takes as long as this many multiply-adds."""
    waiting = 1.0
    """The time that few tiles wait for their weights, over the time in which main memory could deliver those."""
    handicap = 1.0
    """How many times as fast as the direct schedule it must look, to be worth its larger weights."""

    def prepare(self, writer: Writer) -> None:  # noqa: B027
        """Write any phases that come before the three steps."""

    def prefetch(self, phase: Phase, first: Index, tiles: int, part: Index, parts: int) -> None:  # noqa: B027
        """Ask for one part of what some tiles will read and write."""

    @abstractmethod
    def weight_transform(self) -> Callable[[NDArray], NDArray]:
        """From weights to a matrix for each point. A packing outlives the graph, so it must not hold the tiling."""

    @abstractmethod
    def transform_input(self, phase: Phase, spread: Points, tile: Index, row: Index) -> None:
        """Put a tile's points in one row of each matrix."""

    @abstractmethod
    def transform_output(self, phase: Phase, products: Points, tile: Index, row: Index) -> None:
        """Write a tile's results, from one row of each matrix."""


class Grid:
    """Rows and columns of vectors, on the stack."""

    def __init__(self, phase: Phase, dtype: str, rows: int, columns: int) -> None:
        self._builder, self.rows, self.columns, self.lanes = phase.builder, rows, columns, phase.writer.lanes(dtype)
        self._stack = phase.builder.allocate(dtype, rows * columns * self.lanes)

    def get(self, row: Index, column: Index) -> Expr:
        return self._builder.load(self._stack, (row * self.columns + column) * self.lanes + lane(self.lanes))

    def row(self, row: Index) -> list[Expr]:
        return [self.get(row, Index(column)) for column in range(self.columns)]

    def put(self, row: Index, column: Index, value: Expr) -> None:
        self._builder.store(self._stack, (row * self.columns + column) * self.lanes + lane(self.lanes), value)


def raise_peak(phase: Phase, peak: Cell, values: Sequence[Expr]) -> None:
    b = phase.builder
    peak.set(_extreme(b, Expr.at_least, [peak.get(), *(b.let(phase.math.abs(x)) for x in values)]))


def finish_checked(
    phase: Phase, half: Grid, results: Grid, peak: Cell, directly: Callable[[Index], Sequence[Expr]], used: IndexLike
) -> None:
    """Transform the rows of `half` back into `results`, of which `used` columns exist. `peak` has the largest products.

    The transforms mix a tile's pixels, so that each result has rounding errors of the size of the largest. A row of
    results is computed again `directly` where that shows: if any is not finite, if one is so small that it may be
    nothing but such errors, or if more of the tile's are far below its largest than chance explains.
    """
    b, math, lanes = phase.builder, phase.math, half.lanes
    # Zero times anything but a finite number is NaN.
    witness, least = b.cell("float32", lanes, 0), b.cell("float32", lanes, np.inf)
    peak.set(peak.get() * _PRODUCTS_WEIGHT)
    with b.loop(results.rows) as line:
        values = from_points(phase, half.row(line), results.columns)
        # Results beyond the end may be nothing but rounding errors, so the first stands in for them.
        values = [b.let(select(b.render(used) > number, x, values[0])) for number, x in enumerate(values)]
        witness.set(multiply_add(sum(values[1:], values[0]), 0.0, witness.get()))
        for number, value in enumerate(values):
            results.put(line, Index(number), value)
        sizes = [b.let(math.abs(value)) for value in values]
        peak.set(_extreme(b, Expr.at_least, [peak.get(), *sizes]))
        least.set(_extreme(b, Expr.at_most, [least.get(), *sizes]))
    # Tiles of 2 mix no pixel into a result whose window does not hold it.
    mixes = results.columns > 2
    floor = b.let(peak.get() * (_NOISE if mixes else 0.0))
    bound = b.cell("float32", lanes, floor)
    if mixes:
        faint, count = b.let(peak.get() * _FAINT), b.cell("int32", lanes, 0)
        with b.loop(results.rows) as line:
            for value in results.row(line):
                count.set(count.get() + (math.abs(value) < faint).astype("int32"))
        is_uneven = b.let(sum_of_lanes(count.get()) >= min(lanes, _MOST_FAINT))
        bound.set(select(is_uneven, faint, floor))
    is_lost = b.let(any_lane(math.isnan(witness.get())))
    with b.when(is_lost | any_lane(least.get() < bound.get())), b.loop(results.rows) as line:
        smallest = _extreme(b, Expr.at_most, [b.let(math.abs(value)) for value in results.row(line)])
        with b.when(is_lost | any_lane(smallest < bound.get())):
            for number, value in enumerate(directly(line)):
                results.put(line, Index(number), value)


def _extreme(builder: Builder, pick: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """In pairs, so that the steps overlap."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return builder.let(pick(_extreme(builder, pick, values[:half]), _extreme(builder, pick, values[half:])))
