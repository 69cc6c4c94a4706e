"""What both attention schedules ask about the keys: which a query sees, and what is left when it weighs none."""

from collections.abc import Sequence
from functools import partial

from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.index import ZERO, Index
from rabbet.frontend.nn.attention import AttentionOperands


def band_of(writer: Writer, item: Index, row: Index) -> list[Expr]:
    """The first key that a query sees, and the end of those."""
    builder, band = writer.builder, AttentionOperands.of(writer.anchor).band
    assert band is not None
    return [builder.let(writer.read(band, (item, row, Index(side))).astype(builder.index_dtype)) for side in (0, 1)]


def keys_seen(writer: Writer, item: Index, top: Index, count: int) -> tuple[Index, Index]:
    """The first key that any of so many queries sees, and the end of those."""
    builder, (query, key, _, _, band, *_) = writer.builder, AttentionOperands.of(writer.anchor)
    if band is None:
        return ZERO, Index.of(key.shape[1])
    keys = builder.size(key.shape[1])
    least, most = (builder.cell(builder.index_dtype, 1, x) for x in (keys, builder.size(0)))
    with builder.loop(count) as row:
        low, high = band_of(writer, item, builder.clamp(top + row, 0, query.shape[1] - 1))
        least.set(least.get().at_most(low))
        most.set(most.get().at_least(high))
    first, end = (builder.let(x.get().at_least(0)).at_most(keys) for x in (least, most))
    return builder.variable(first, 0, key.shape[1]), builder.variable(end, 0, key.shape[1])


def zero_times_values(
    writer: Writer, item: Index, head: Index, first: Index, end: Index, columns: Sequence[Index]
) -> list[Expr]:
    """A query's result once its weights, which were NaN, count as 0. It is NaN where a value is not finite."""
    builder, (query, _, value, *_), zero = writer.builder, writer.anchor.inputs, literal(0, "float32")
    sums, source = [builder.cell("float32", 1, zero) for _ in columns], head // (query.shape[2] // value.shape[2])
    with builder.loop(first, end) as key:
        for total, column in zip(sums, columns, strict=True):
            read = partial(writer.read, value, (item, key, source, column))
            element = builder.choose(builder.less(column, value.shape[3]), read, lambda: zero, 1)
            total.set(writer.math.multiply_add(element, zero, total.get()))
    return [total.get() for total in sums]
