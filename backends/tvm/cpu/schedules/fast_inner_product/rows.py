"""The left operand of a fast inner product: rows that are scaled to about 1, and sorted into even and uneven."""

from collections.abc import Callable
from functools import partial

from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add, power_of_two
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.cpu.schedules.fast_inner_product.weights import FEWEST_TERMS, Layout
from rabbet.backends.tvm.cpu.schedules.reductions import across_lanes
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, flatten, lane

# With a mean square beyond this, or its inverse, the squares of crossed products may overflow or vanish.
_WIDEST = 2.0**48
# The mean square of the crossed products, which the sums carry in vain and round with, in a row whose own is 1.
_MOST_CROSSED = 5


class ScaledRows:
    """In a thread's scratch memory. Even rows fill tiles from the first on, and uneven ones from a spare last one back.

    So the way in which a row is summed does not depend on its neighbours.
    """

    def __init__(self, phase: Phase, layout: Layout, height: int, tiles: int) -> None:
        self._phase, self._layout, self._height, self.tiles = phase, layout, height, tiles
        self._lanes, own = layout.columns.lanes, partial(phase.writer.scratch, per_thread=True)
        width, slots = 3 * layout.groups * self._lanes, (tiles + 1) * height
        self._row, self._counts = own("row", "float32", width), own("counts", "int64", 2)
        self._numbers = own("numbers", "int64", slots)
        self._factors, self._crossed = own("factors", "float32", slots), own("crossed", "float32", slots)
        self._scaled = own("scaled", "float32", slots * width)

    def counts(self) -> list[Index]:
        """Of even rows, and of uneven ones."""
        phase = self._phase
        return [phase.builder.variable(phase.load(self._counts, n), 0, self.tiles * self._height) for n in range(2)]

    def tile(self, before: Index, is_even: Expr) -> Index:
        """The tile that follows so many of its kind."""
        b = self._phase.builder
        return b.variable(select(is_even, b.render(before), b.size(self.tiles) - b.render(before)), 0, self.tiles)

    def number(self, tile: Index, line: IndexLike) -> Expr:
        """Which of the operand's rows it is."""
        return self._phase.load(self._numbers, tile * self._height + line)

    def factor(self, tile: Index, line: IndexLike) -> Expr:
        return self._phase.load(self._factors, tile * self._height + line)

    def crossed(self, tile: Index, line: IndexLike) -> Expr:
        return self._phase.load(self._crossed, tile * self._height + line)

    def element(self, tile: Index, step: Index, term: int, line: int) -> Expr:
        group, within = divmod(step, self._lanes)
        return self._phase.load(self._scaled, self._place(tile, group, term, line) + within)

    def prefetch(self, tile: Index, step: Index, distance: int) -> None:
        """As much as a step reads. A chunk of deep rows does not stay in the second-level cache."""
        for start in range(0, size := 3 * self._height, self._scaled.line):
            self._phase.prefetch(self._scaled, self._place(tile, ZERO, 0, 0) + step * size + start + distance)

    def _place(self, tile: Index, group: Index, term: int, line: IndexLike) -> Index:
        """Of a vector. A tile reads its own as one stream."""
        return (((tile * self._layout.groups + group) * 3 + term) * self._height + line) * self._lanes

    def fill(
        self,
        first: Index,
        end: Index,
        read: Callable[[Index, Position, Index], Expr],
        term_factor: Callable[[Index], Expr],
        may_pair: Expr,
    ) -> None:
        """With the rows that `read` gives by their number, a tap and a place in the depth."""
        phase, b, layout, lanes = self._phase, self._phase.builder, self._layout, self._lanes
        evens = b.cell("int64", initial=0)
        with b.loop(3 * layout.groups) as vector:
            phase.store(self._row, vector * lanes + lane(lanes), literal(0, "float32"))
        with b.loop(first, end) as row:
            with b.loops(layout.taps) as tap:
                for term in range(3):
                    for k in phase.vectors(min(layout.third, layout.depth - term * layout.third), lanes):
                        place = flatten(tap, layout.taps) * layout.third + term * layout.groups * lanes + k
                        phase.store(self._row, place, read(row, tap, k + term * layout.third) * term_factor(place))
            exponent, crossed, is_even = self._measure()
            is_even = b.let(is_even & may_pair)
            before = select(is_even, evens.get(), b.render(row - first) - evens.get())
            tiles, line = divmod(b.variable(before, 0, self.tiles * self._height), self._height)
            self._put(self.tile(tiles, is_even), line, row, b.let(select(is_even, exponent, 0)), crossed)
            evens.set(evens.get() + is_even.astype("int64"))
        phase.store(self._counts, 0, evens.get())
        phase.store(self._counts, 1, b.render(end - first) - evens.get())

    def _terms(self, group: Index) -> list[Expr]:
        places = ((group + term * self._layout.groups) * self._lanes for term in range(3))
        return [self._phase.load(self._row, place + lane(self._lanes)) for place in places]

    def _measure(self) -> tuple[Expr, Expr, Expr]:
        """The power of two that is the row's size, its crossed sum, and whether it is even."""
        phase, b, steps = self._phase, self._phase.builder, self._layout.steps
        cells = [b.cell("float32", self._lanes, 0) for _ in range(4)]
        with b.loop(self._layout.groups) as group:
            x, y, z = self._terms(group)
            both, size = b.let(x * y), phase.math.abs
            parts = size(x) + size(y) + size(z), multiply_add(x, x, multiply_add(y, y, z * z)), both, both * both
            for cell, part in zip(cells, parts, strict=True):
                cell.set(cell.get() + part)
        sizes, squares, crossed, crossed_squares = (b.let(across_lanes(phase, "sum", cell.get())) for cell in cells)
        mean = b.let(squares * (1 / (3 * steps)))
        is_spread = sizes * sizes >= squares * min(FEWEST_TERMS, steps)
        crosses_little = crossed_squares <= mean * mean * (_MOST_CROSSED * steps)
        exponent = ((mean.view("int32") >> 23) - 126) >> 1
        return exponent, crossed, (mean > 1 / _WIDEST) & (mean < _WIDEST) & is_spread & crosses_little

    def _put(self, tile: Index, line: Index, row: Index, exponent: Expr, crossed: Expr) -> None:
        phase, b, slot = self._phase, self._phase.builder, tile * self._height + line
        factor, inverse = b.let(power_of_two(exponent)), b.let(power_of_two(0 - exponent))
        phase.store(self._numbers, slot, b.render(row))
        phase.store(self._factors, slot, factor)
        phase.store(self._crossed, slot, crossed * inverse * inverse)
        with b.loop(self._layout.groups) as group:
            for term, x in enumerate(self._terms(group)):
                phase.store(self._scaled, self._place(tile, group, term, line) + lane(self._lanes), x * inverse)
