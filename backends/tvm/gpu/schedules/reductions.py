"""Reductions, softmax and norms: a team of threads shares each row, which is all that gives one result."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from math import prod
from typing import TypeAlias

from rabbet.backends.tvm.builder import Builder
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.gpu.codegen.writer import Writer, last_long_axis, power_of_two
from rabbet.backends.tvm.index import Index, IndexLike, Position, flatten, unflatten
from rabbet.graph import Node, Shape
from rabbet.graph.conditions import provably
from rabbet.graph.dims import ceil_divide, estimate, is_open, upper_bound
from rabbet.graph.dtypes import is_float

Totals: TypeAlias = tuple[Expr, ...]
Combine: TypeAlias = Callable[[Totals, Totals], Totals]

# A thread with no more elements than this keeps them in registers from one pass over its row to the next.
_MOST_UNROLLED = 32
_CHUNK = 32
_BUSY = 1024
_LARGEST_CLUSTER, _MANY_VECTORS, _FEW_ROWS = 8, 2, 32
_LARGEST_GROUP, _LONGEST_COLUMN, _MOST_SCATTERED, _SECTOR = 2**18, 2**12, 2**22, 32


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
    rows, and the members of its team are far apart, so that loads stay coalesced. The `axes` are those
    of `shape`, if the operand is to be seen in another.
    """

    def __init__(self, writer: Writer, axes: Sequence[int], shape: Shape | None = None) -> None:
        self.writer, self.builder, self.x = writer, writer.builder, writer.anchor.inputs[0]
        self._shape = shape = shape or self.x.shape
        last = last_long_axis(shape)
        self._kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        self._reduced = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
        self.length, self._along = prod(self._reduced), last in axes
        vector = writer.vector_width(shape[last], self.x.size) if last >= 0 else 1
        self._vector, width = (vector, 1) if self._along else (1, vector)
        teams = prod(self._kept) // width
        self._team = self._team_size(teams, vector)
        together = max(writer.target.block // self._team, 1 if self._along else 8 if self._team <= 32 else 2)
        together = together if is_open(teams) else min(power_of_two(teams), together)
        together = min(together, writer.target.threads // self._team)
        threads = max(together * self._team, writer.target.warp)
        together = threads // self._team
        self._cluster = self._cluster_size(clusters := ceil_divide(teams, together), width)
        block, self._thread = self.builder.grid(clusters * self._cluster, threads, self._cluster)
        if self._cluster > 1:
            # The blocks have met while the kernel before still ran.
            self.builder.await_inputs()
        block, self._rank = divmod(block, self._cluster)
        if self._along:
            team, self._member = divmod(self._thread, self._team)
        else:
            self._member, team = divmod(self._thread, together)
        self._seat, self._member = (team, self._member), self._rank * self._team + self._member
        self._members = self._cluster * self._team
        self._steps = ceil_divide(self.length, self._vector * self._members)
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
        if self._along and self.writer.target.clusters and not self.x.type.is_open and teams <= _FEW_ROWS:
            # A cluster of small blocks meets sooner, as long as their shares fit registers.
            most = min(most, max(256, power_of_two(ceil_divide(self.length, _LARGEST_CLUSTER * _MOST_UNROLLED))))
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

    def _cluster_size(self, clusters: int, width: int) -> int:
        """The blocks that share very long rows: so that shares fit registers, or fewer multiprocessors are idle."""
        target, size = self.writer.target, 1
        if not target.clusters or is_open(clusters, self.length):
            return 1
        vectors = self.length // (self._vector * self._team)
        rereads = self.writer.anchor.output.shape == self.x.shape
        while size < _LARGEST_CLUSTER and (
            (vectors // size >= _MANY_VECTORS and 2 * size * clusters <= target.units)
            or (rereads and vectors // size * self._vector * width > _MOST_UNROLLED)
        ):
            size *= 2
        return size

    def _passes(self, first: IndexLike, count: IndexLike) -> Iterator[Index]:
        """The starts of some of this thread's vectors: one after another, or from the counter of a loop."""
        if isinstance(count, int) and count * self._vector * len(self.starts) <= _MOST_UNROLLED:
            yield from ((self._member + (first + step) * self._members) * self._vector for step in range(count))
        else:
            with self.builder.loop(count) as step:
                yield (self._member + (first + step) * self._members) * self._vector

    def _elements(self, start: Index) -> Iterator[tuple[int, Index, Position]]:
        """The row, the place in it, and the position of each element of a vector."""
        for place in (start + step for step in range(self._vector)):
            within = unflatten(place, self._reduced)
            for row, first in enumerate(self.starts):
                position = tuple(i + j for i, j in zip(first, within, strict=True))
                yield row, place, self._in_operand(position)

    def _in_operand(self, position: Position) -> Position:
        is_same = self._shape is self.x.shape
        return position if is_same else unflatten(flatten(position, self._shape), self.x.shape)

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

        totals = self._across_team(fold_passes(0, self._steps, self._steps), combine)
        return self._across_cluster(totals, combine) if self._cluster > 1 else totals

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

    def _across_cluster(self, rows: list[Totals], combine: Combine) -> list[Totals]:
        """Each block leaves its totals in the shared memory of all."""
        builder, (team, member) = self.builder, self._seat
        size = builder.threads // self._team * len(rows) * self._cluster
        tables = [builder.shared(_storable(x).dtype, size) for x in rows[0]]
        starts = [(team * len(rows) + row) * self._cluster for row in range(len(rows))]
        with builder.when(builder.less(member, 1)):
            for start, totals in zip(starts, rows, strict=True):
                for table, total in zip(tables, totals, strict=True):
                    builder.store_in_cluster(table, start + self._rank, _storable(total))
        builder.barrier(of_cluster=True)

        def part(place: Index) -> Totals:
            return tuple(builder.load(t, place).astype(x.dtype) for t, x in zip(tables, rows[0], strict=True))

        return [reduce(combine, [part(start + rank) for rank in range(self._cluster)]) for start in starts]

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
    _standardize(Rows(writer, [writer.anchor.output.ndim - 1]))


def write_group_norm(writer: Writer) -> None:
    _standardize(Rows(writer, *_groups(writer.anchor)))


def _groups(node: Node) -> tuple[list[int], Shape]:
    """The axes of one group, in the shape that has one axis for the groups and one for their channels."""
    shape, axis, groups = node.output.shape, node.attrs.axis, node.attrs.groups
    axes = sorted([axis + 1, *(x + (x > axis) for x in node.attrs.axes)])
    return axes, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def group_norm_refusal(node: Node) -> str | None:
    """One block has a group. Where that leaves the card idle, or wastes its memory's sectors, several kernels win."""
    (axes, shape), dtype = _groups(node), node.output.dtype
    if not is_float(dtype) or is_open(node.attrs.groups, length := prod(shape[axis] for axis in axes)):
        return "it is not of floats, or the size of its groups is open"
    last = last_long_axis(shape)
    if last not in axes:
        return None if length <= _LONGEST_COLUMN else f"its channels have over {_LONGEST_COLUMN} pixels"
    is_scattered = shape[last] * dtype.itemsize < _SECTOR and last - 1 not in axes
    if length > _LARGEST_GROUP or (is_scattered and estimate(node.output.size) > _MOST_SCATTERED):
        return "its groups are too large, or too narrow for so many"
    return None


def _standardize(rows: Rows) -> None:
    """In two passes: the mean square less the squared mean loses all its digits where the mean is large."""
    writer, let = rows.writer, rows.builder.let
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
