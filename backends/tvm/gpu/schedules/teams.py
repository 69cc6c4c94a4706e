"""Teams: neighbouring threads of a block that combine their numbers."""

from collections.abc import Callable, Sequence

from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.index import Index, IndexLike


def across_lanes(writer: Writer, x: Expr, first: int, end: int, reducer: str = "sum") -> Expr:
    """Combine among the threads of a warp whose numbers differ only in the bits from `first` up to `end`."""
    while first < end:
        x, first = writer.math.combine(reducer, x, writer.builder.exchange(x, first)), 2 * first
    return x


def team_sums(writer: Writer, thread: Index, size: int, values: Sequence[Expr]) -> Callable[[Index, IndexLike], Expr]:
    """Add up each value over teams of `size`. Gives a reader of the totals, by team and by the value's number."""
    b, lanes = writer.builder, min(size, writer.target.warp)
    sums, parts = [across_lanes(writer, x, 1, lanes) for x in values], size // lanes
    table = b.shared(values[0].dtype, b.threads // lanes * len(values))
    with b.when(b.less(thread % lanes, 1)), b.vectorized_stores():
        for number, total in enumerate(sums):
            b.store(table, thread // lanes * len(values) + number, total)
    b.barrier()

    def read(team: Index, number: IndexLike) -> Expr:
        first, *others = (b.load(table, (team * parts + part) * len(values) + number) for part in range(parts))
        return b.let(sum(others, first))

    return read
