"""Turning squares of elements over in registers, for kernels that read along one axis and write along another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rabbet.backends.tvm.builder import Buffer, Builder
from rabbet.backends.tvm.expr import Expr, shuffle
from rabbet.backends.tvm.index import ZERO, Division, Index, IndexLike, Lane, Variable, lane
from rabbet.graph.dims import is_open


class TransposingBuilder(Builder):
    """Inside `across`, a strided vector is not gathered, if the loop's turns together read whole rows.

    Those rows are loaded before the loop, transposed over, and kept on the stack.
    """

    _across: tuple[Index, int, int, set[object]] | None = None
    """The loop's counter and its length, the depth of its statements, and the variables that were known before it."""
    transposed = 0

    @contextmanager
    def across(self, count: int, known: list[Index]) -> Iterator[Index]:
        """A loop of `count` turns. The indices in it are made of its counter and of those that are `known`."""
        with self.loop(count) as counter:
            self._across = counter, count, len(self._blocks), {x for index in known for x in _variables(index)}
            yield counter
            self._across = None

    def load(self, buffer: Buffer, index: IndexLike) -> Expr:
        if runs := _interleaved_runs(Index.of(index)):
            parts = [self.load(buffer, run) for run in runs]
            length = parts[0].lanes
            return self.let(shuffle(parts, [run * length + n for n in range(length) for run in range(len(runs))]))
        if (rows := self._rows(Index.of(index))) is None:
            return super().load(buffer, index)
        assert self._across is not None
        (counter, count, *_), inner = self._across, self._blocks.pop()
        self.known, known = self.known.parents, self.known
        square = self.allocate(buffer.dtype, count * count)
        for number, column in enumerate(self._transpose([self.load(buffer, row) for row in rows])):
            self.store(square, number * count + lane(count), column)
        self._blocks.append(inner)
        self.known, self.transposed = known, self.transposed + 1
        return super().load(square, counter * count + lane(count))

    def _rows(self, index: Index) -> list[Index] | None:
        """The rows of which an index is a column. None unless all of them are read, whatever happens in the loop."""
        if self._across is None or (ramp := index.as_ramp()) is None:
            return None
        (counter, count, depth, known), (base, step, lanes) = self._across, ramp
        corner = base - counter
        if (
            lanes != count
            or count not in (2, 4, 8, 16)
            or depth != len(self._blocks)
            or step == 1
            or not known.issuperset(_variables(corner))
        ):
            return None
        return [corner + step * row + lane(count) for row in range(count)]

    def _transpose(self, rows: list[Expr]) -> list[Expr]:
        """Swap the corners of ever smaller squares. Each swap is one shuffle of two registers."""
        size, half = len(rows), len(rows) // 2
        while half:
            low = [size + i - half if i & half else i for i in range(size)]
            high = [size + i if i & half else i + half for i in range(size)]
            rows = [
                self.let(shuffle([rows[i & ~half], rows[i | half]], high if i & half else low)) for i in range(size)
            ]
            half //= 2
        return rows


def _variables(index: Index) -> Iterator[Variable]:
    for atom in index.terms:
        if not isinstance(atom, Lane):
            yield from _variables(atom.dividend) if isinstance(atom, Division) else [atom]


def _interleaved_runs(index: Index) -> list[Index] | None:
    """If a vector's lanes take turns among a few contiguous runs, as after a shuffle of channels, those runs."""
    varying = {atom: k for atom, k in index.terms.items() if atom.varies_by_lane}
    quotient = next((x for x in varying if isinstance(x, Division) and not x.remainder), None)
    if quotient is None or varying.keys() != {quotient, remainder := replace(quotient, remainder=True)}:
        return None
    (first, step, lanes), count = quotient.dividend.as_ramp() or (ZERO, 0, 1), quotient.divisor
    if is_open(step, count, varying[quotient]) or (step, varying[quotient]) != (1, 1) or lanes % (2 * count):
        return None
    rest, places = index - Index(0, varying), (divmod(first + run, count) for run in range(count))
    return [rest + run * varying[remainder] + along + lane(lanes // count) for along, run in places]
