"""Reductions, softmax and layer norm: a team of threads shares each row, which is all that gives one result."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

from rabbet.backends.tvm.builder import Builder
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.gpu.codegen.writer import Writer, last_long_axis, power_of_two
from rabbet.backends.tvm.index import Index, IndexLike, Position, unflatten
from rabbet.graph.conditions import provably
from rabbet.graph.dims import ceil_divide, estimate, is_open, upper_bound

Totals: TypeAlias = tuple[Expr, ...]
Combine: TypeAlias = Callable[[Totals, Totals], Totals]

# A thread with no more elements than this keeps them in registers from one pass over its row to the next.
_MOST_UNROLLED = 32
_CHUNK = 32
_BUSY = 1024


class _Running:
    """The totals of one row so far."""

    def __init__(self, builder: Builder, initial: Totals, combine: Combine) -> None:
        self._cells = [builder.cell(_storable(x).dtype, 1, _storable(x)) for x in initial]
        self._initial, self._combine = initial, combine

    def get(self) -> Totals:
        return tuple(cell.get().astype(x.dtype) for cell, x in zip(self._cells, self._initial, strict=True))

    def add(self, term: Totals) -> None:
        for cell, total in zip(self._cells, self._combine(self.get(), term), strict=True):
            cell.set(_storable(total))


class Rows:
    """The rows of the anchor's operand, dealt out to threads, which take vectors along its contiguous axis.

    If that axis is reduced, a team is neighbouring threads, on one row. Otherwise a thread has several neighbouring
    rows, and the members of its team are far apart, so that loads stay coalesced.
    """

    def __init__(self, writer: Writer, axes: Sequence[int]) -> None:
        self.writer, self.builder, self.x = writer, writer.builder, writer.anchor.inputs[0]
        shape, last = self.x.shape, last_long_axis(self.x.shape)
        self._kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        self._reduced = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
        self.length, self._along = prod(self._reduced), last in axes
        vector = writer.vector_width(shape[last], self.x.size) if last >= 0 else 1
        self._vector, width = (vector, 1) if self._along else (1, vector)
        teams = prod(self._kept) // width
        self._team = self._team_size(teams, vector)
        self._steps = ceil_divide(self.length, self._vector * self._team)
        together = max(writer.target.block // self._team, 1 if self._along else 8 if self._team <= 32 else 2)
        together = together if is_open(teams) else min(power_of_two(teams), together)
        together = min(together, writer.target.threads // self._team)
        threads = max(together * self._team, writer.target.warp)
        together = threads // self._team
        block, self._thread = self.builder.grid(ceil_divide(teams, together), threads)
        if self._along:
            team, self._member = divmod(self._thread, self._team)
        else:
            self._member, team = divmod(self._thread, together)
        self._stride = 1 if self._along else together
        # Threads past the last row repeat it, as they must reach the barriers, and store nothing.
        self._is_real = self.builder.less(team := block * together + team, teams)
        team = self.builder.clamp(team, 0, teams - 1)
        self.starts = [unflatten(team * width + row, self._kept) for row in range(width)]
        """The first position of each of this thread's rows."""

    def _team_size(self, teams: int, vector: int) -> int:
        """Threads for a row: enough to coalesce loads, then more until the device is busy and shares fit registers."""
        vectors = (self.writer.choice or {}).get("length", estimate(self.length)) // self._vector
        # A very large team spends longer meeting than reading, unless its row is very long.
        most = (256 if vectors <= 4096 else 1024) if self._along else 32
        if not self._along and self.writer.target.warp > 1 and not self.x.type.is_open:
            # A few long columns, as in the mean of a large image, would leave most of the device idle.
            most = max(most, min(256, power_of_two(vectors) // 16))
        most = min(most, power_of_two(vectors), self.writer.target.threads)
        team = min(most, 8) if self._along else 1
        # An open number of contiguous rows may be large, and a few of them are soon done by teams of any size.
        are_many = self._along and is_open(teams)
        while team < most and (
            not (are_many or self.writer.fills_device(teams * team, _BUSY))
            or (self._along and -(-vectors // team) * vector > _MOST_UNROLLED)
        ):
            team *= 2
        return team

    def _passes(self, first: IndexLike, count: IndexLike) -> Iterator[Index]:
        """The starts of some of this thread's vectors: one after another, or from the counter of a loop."""
        if isinstance(count, int) and count * self._vector * len(self.starts) <= _MOST_UNROLLED:
            yield from ((self._member + (first + step) * self._team) * self._vector for step in range(count))
        else:
            with self.builder.loop(count) as step:
                yield (self._member + (first + step) * self._team) * self._vector

    def _elements(self, start: Index) -> Iterator[tuple[int, Index, Position]]:
        """The row, the place in it, and the position of each element of a vector."""
        for place in (start + step for step in range(self._vector)):
            within = unflatten(place, self._reduced)
            for row, first in enumerate(self.starts):
                yield row, place, tuple(i + j for i, j in zip(first, within, strict=True))

    def _read(self, place: Index, position: Position) -> Expr:
        read = partial(self.writer.read, self.x, position)
        return self.builder.choose(self.builder.less(place, self.length), read, lambda: self.writer.identity("sum"), 1)

    def fold(self, initial: Totals, term: Callable[[int, Index, Expr], Totals], combine: Combine) -> list[Totals]:
        """Combine `term(row, place, element)` over each of this thread's rows. The whole team gets the results."""
        builder = self.builder

        def fold_passes(first: IndexLike, most: int, count: IndexLike) -> list[Totals]:
            running = [_Running(builder, initial, combine) for _ in self.starts]
            if not provably(most <= 2 * _CHUNK):
                # Summing in chunks, and chunks of chunks, keeps the rounding errors of a long row small.
                size = _CHUNK
                while size * _CHUNK < (min(upper_bound(most), _CHUNK**3) if is_open(most) else most):
                    size *= _CHUNK
                with builder.loop((Index.of(count) + size - 1) // size) as chunk:
                    rest = builder.clamp(count - chunk * size, 0, size) if is_open(self._steps) else size
                    for totals, part in zip(running, fold_passes(chunk * size + first, size, rest), strict=True):
                        totals.add(part)
            else:
                for start in self._passes(first, count):
                    values = [(row, place, self._read(place, at)) for row, place, at in self._elements(start)]
                    with builder.when(builder.less(start, self.length)):
                        for row, place, value in values:
                            running[row].add(term(row, place, value))
            return [totals.get() for totals in running]

        return self._across_team(fold_passes(0, self._steps, self._steps), combine)

    def reduce(self, reducer: str, term: Callable[[int, Expr], Expr] = lambda row, x: x) -> list[Expr]:
        totals = self.fold(
            (self.writer.identity(reducer),),
            lambda row, place, x: (term(row, x),),
            lambda left, right: (self.writer.math.combine(reducer, left[0], right[0]),),
        )
        return [total for (total,) in totals]

    def _across_team(self, rows: list[Totals], combine: Combine) -> list[Totals]:
        """Combine a team's totals: by shuffles within a warp, and beyond it in shared memory, eight at a time."""
        builder, distance, end = self.builder, self._stride, self._stride * self._team
        while distance < min(end, self.writer.target.warp):
            others = [tuple(builder.exchange(_storable(x), distance).astype(x.dtype) for x in row) for row in rows]
            rows = [combine(mine, theirs) for mine, theirs in zip(rows, others, strict=True)]
            distance *= 2
        if distance == end:
            return rows
        tables = [builder.shared(_storable(x).dtype, builder.threads * len(rows)) for x in rows[0]]
        while distance < end:
            parts = min(8, end // distance)
            with builder.vectorized_stores():
                for row, totals in enumerate(rows):
                    for table, total in zip(tables, totals, strict=True):
                        builder.store(table, self._thread * len(rows) + row, _storable(total))
            builder.barrier()
            first = self._thread // (distance * parts) * (distance * parts) + self._thread % distance
            for row, like in enumerate(rows):
                for part in range(parts):
                    at = (first + part * distance) * len(rows) + row
                    found = tuple(builder.load(t, at).astype(x.dtype) for t, x in zip(tables, like, strict=True))
                    rows[row] = combine(rows[row], found) if part else found
            if (distance := distance * parts) < end:
                builder.barrier()
        return rows

    def write_totals(self, totals: Sequence[Expr]) -> None:
        """Store one result for each row."""
        builder = self.builder
        with builder.when(self._is_real), builder.when(builder.less(self._member, 1)), builder.vectorized_stores():
            for start, total in zip(self.starts, totals, strict=True):
                self.writer.write(start, total)

    def write_elements(self, result: Callable[[int, Expr], Expr]) -> None:
        """Store `result(row, element)` for each element."""
        builder = self.builder
        for start in self._passes(0, self._steps):
            values = [(row, position, self._read(place, position)) for row, place, position in self._elements(start)]
            with (
                builder.when(self._is_real),
                builder.when(builder.less(start, self.length)),
                builder.vectorized_stores(),
            ):
                for row, position, value in values:
                    self.writer.write(position, result(row, value))


def _storable(x: Expr) -> Expr:
    return x.astype("uint8") if x.dtype == "bool" else x


def write_reduce(writer: Writer) -> None:
    rows = Rows(writer, writer.anchor.attrs.axes)
    rows.write_totals(rows.reduce(writer.anchor.attrs.reducer))


def write_arg_reduce(writer: Writer) -> None:
    builder, math, reducer = writer.builder, writer.math, writer.anchor.attrs.reducer
    rows = Rows(writer, [writer.anchor.attrs.axis])

    def better(left: Totals, right: Totals) -> Totals:
        """NaN beats every number, and of two equals the earlier wins."""
        (x, i), (y, j) = left, right
        beats, ties = math.less(*((x, y) if reducer == "max" else (y, x))), math.equal(x, y)
        if x.is_float:
            beats, ties = beats | (math.isnan(y) & x.equals(x)), ties | (math.isnan(x) & math.isnan(y))
        wins = builder.let(beats | (ties & (j < i)))
        return builder.let(select(wins, y, x)), builder.let(select(wins, j, i))

    nothing = writer.identity(reducer), builder.size(rows.length)
    found = rows.fold(nothing, lambda row, place, x: (x, builder.let(builder.render(place))), better)
    rows.write_totals([place.astype("int64") for _, place in found])


def write_softmax(writer: Writer) -> None:
    rows = Rows(writer, [writer.anchor.attrs.axis])
    greatest = rows.reduce("max")

    def power(row: int, x: Expr) -> Expr:
        return writer.math.library("exp", x - greatest[row])

    sums = rows.reduce("sum", power)
    rows.write_elements(lambda row, x: power(row, x) / sums[row])


def write_layer_norm(writer: Writer) -> None:
    """Layer norm in two passes: the mean square less the squared mean loses all its digits where the mean is large."""
    let, rows = writer.builder.let, Rows(writer, [writer.anchor.output.ndim - 1])
    sums = rows.reduce("sum")
    length = writer.builder.size(rows.length).astype(sums[0].dtype) if is_open(rows.length) else rows.length
    means = [let(total / length) for total in sums]

    def square(row: int, x: Expr) -> Expr:
        centred = let(x - means[row])
        return centred * centred

    variances = [total / length + writer.anchor.attrs.epsilon for total in rows.reduce("sum", square)]
    factors = [let(1 / writer.math.library("sqrt", variance)) for variance in variances]
    rows.write_elements(lambda row, x: (x - means[row]) * factors[row])


def write_rms_norm(writer: Writer) -> None:
    rows = Rows(writer, [writer.anchor.output.ndim - 1])
    sums = rows.reduce("sum", lambda row, x: x * x)
    length = writer.builder.size(rows.length).astype(sums[0].dtype)
    roots = [writer.math.library("sqrt", total / length + writer.anchor.attrs.epsilon) for total in sums]
    factors = [writer.builder.let(1 / root) for root in roots]
    rows.write_elements(lambda row, x: x * factors[row])
