"""Flash attention on tensor cores: in halves, and in float32 as three exact parts.

A block has 16 queries of one head for each warp, and takes the keys a tile at a time with a running softmax, so no
scores are stored. The threads' loads, the mask and the epilogue are written here; the products and the softmax are in
attention.cuh.
"""

from functools import partial
from itertools import groupby, product
from math import inf, prod
from operator import itemgetter

from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.gpu.codegen.threads import DeviceBuffer
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules import token_attention
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, unflatten
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import Node, Value, dims, dtypes
from rabbet.graph.conditions import possibly, provably
from rabbet.lowering.sketches import Reads

_WARPS, _VECTOR = 4, 8
# By the bytes of an element: the keys in a tile, and the greatest depth whose tiles fit in shared memory.
_KEYS, _DEEPEST = {2: 64, 4: 32}, {2: 128, 4: 112}
_FEWEST_FLOAT_QUERIES = 16


def reads(node: Node, position: int) -> Reads:
    is_few = provably(node.inputs[0].shape[1] <= token_attention.FEW_QUERIES)
    return Reads.ANYTHING if is_few and position == 0 else Reads.VIEW


def refusal(node: Node) -> str | None:
    return None if token_attention.suits(node) else _flash_refusal(node)


def write_attention(writer: Writer) -> None:
    node = writer.anchor
    is_few = provably(node.inputs[0].shape[1] <= token_attention.FEW_QUERIES)
    if token_attention.suits(node) and (is_few or _flash_refusal(node) or not writer.target.tensor_cores):
        token_attention.write_token_attention(writer)
    else:
        _write_flash(writer)


def _flash_refusal(node: Node) -> str | None:
    (query, key, value, bias, band, sinks, softcap), dtype = AttentionOperands.of(node), node.output.dtype
    is_alike = key.dtype == value.dtype == dtype and (bias is None or bias.dtype.itemsize <= 4)
    if dtype not in (*dtypes.HALVES, dtypes.float32) or not is_alike:
        return "it is not of halves or float32"
    if sinks or softcap:
        return "it has sinks or a cap"
    if dtype == dtypes.float32 and (band or node.has_open_sizes or query.shape[1] < _FEWEST_FLOAT_QUERIES):
        return "it is of float32, with a band, open sizes or few queries"
    if dims.is_open(*query.shape[2:], *value.shape[2:]):
        return "the number or the depth of its heads is open"
    deepest = _DEEPEST[dtype.itemsize]
    return None if all(0 < x.shape[3] <= deepest for x in (query, value)) else f"its depth is over {deepest}"


class _Tile:
    """Rows of one head, on their way through a thread's registers to shared memory. Beyond their ends are zeros."""

    def __init__(self, writer: Writer, x: Value, head: tuple[Index, Index], thread: Index, rows: int) -> None:
        self._writer, self._x, self._head, self._rows = writer, x, head, rows
        self.depth, self.parts = x.shape[3] + -x.shape[3] % 16, 3 if x.dtype == dtypes.float32 else 1
        self.part_size = rows * (self.depth + _VECTOR)
        self.size = self.parts * self.part_size
        starts = range(0, rows * self.depth, writer.builder.threads * _VECTOR)
        self._vectors = [
            (*divmod(thread * _VECTOR + start, self.depth), writer.builder.allocate("uint32", 2 * x.dtype.itemsize))
            for start in starts
        ]

    def fetch(self, first: Index, end: IndexLike) -> None:
        for row, column, words in self._vectors:
            found = [self._bits(row, first + row, end, column + step) for step in range(_VECTOR)]
            if self.parts == 1:
                found = [low | high << 16 for low, high in zip(found[::2], found[1::2], strict=True)]
            for place, word in enumerate(found):
                self._writer.builder.store(words, place, word)

    def _bits(self, within: Index, row: Index, end: IndexLike, column: Index) -> Expr:
        writer, x, (item, head) = self._writer, self._x, self._head
        inside = both(*map(writer.builder.less, (within, row, column), (self._rows, end, x.shape[3])))
        return writer.zero_unless(inside, x, partial(writer.bits, x, (item, row, head, column)), literal(0, "uint32"))

    def share(self, memory: DeviceBuffer, start: int = 0) -> None:
        builder = self._writer.builder
        for row, column, words in self._vectors:
            with builder.when(builder.less(row, self._rows)):
                place = builder.address_of(memory, row * (self.depth + _VECTOR) + column + start)
                builder.call(f"share_parts<{self.part_size}>" if self.parts > 1 else "share_halves", place, words)


def _write_flash(writer: Writer) -> None:
    builder, node = writer.builder, writer.anchor
    (query, key, value, bias, band, *_), dtype = AttentionOperands.of(node), node.output.dtype
    (batch, queries, heads, _), (_, keys, shared_heads, width) = query.shape, value.shape
    warps, span = (writer.choice or {}).get("warps", _WARPS), _KEYS[dtype.itemsize]
    blocks = batch, heads, dims.ceil_divide(queries, 16 * warps)
    block, thread = builder.grid(prod(blocks), 32 * warps)
    (item, head, tile), (warp, line, quarter) = unflatten(block, blocks), unflatten(thread, (warps, 8, 4))
    rows = [(tile * warps + warp) * 16 + half + line for half in (0, 8)]
    source = head // (heads // shared_heads)
    query_tile = _Tile(writer, query, (item, head), thread, 16 * warps)
    key_tile, value_tile = (_Tile(writer, x, (item, source), thread, span) for x in (key, value))
    memory = builder.shared("uint16", max(query_tile.size, key_tile.size + value_tile.size))
    kind = "_floats<" if dtype == dtypes.float32 else f"<{dtype.name.upper()}, "

    own_queries = builder.allocate("uint32", query_tile.parts * query_tile.depth // 4)
    scores, sums = builder.allocate("int32", span // 2), builder.allocate("int32", value_tile.depth // 2)
    greatest, totals = builder.allocate("float32", 2), builder.allocate("float32", 2)
    for buffer, count, start in ((sums, value_tile.depth // 2, 0), (greatest, 2, -inf), (totals, 2, 0)):
        for place in range(count):
            builder.store(buffer, place, literal(start, buffer.dtype))
    query_tile.fetch(tile * 16 * warps, queries)
    first, end = _keys_seen(writer, item, tile * 16 * warps, 16 * warps)
    key_tile.fetch(first // span * span, end)
    value_tile.fetch(first // span * span, end)
    query_tile.share(memory)
    builder.barrier()
    for part in range(query_tile.parts):
        into = builder.address_of(own_queries, part * query_tile.depth // 4)
        builder.call(f"take_queries<{query_tile.depth}>", into, builder.address_of(memory, part * query_tile.part_size))
    real_rows = [builder.clamp(row, 0, queries - 1) for row in rows]
    bands = {row: _band(writer, item, row) for row in real_rows if band}

    with builder.loop(first // span, (end + span - 1) // span) as turn:
        builder.barrier()
        key_tile.share(memory)
        value_tile.share(memory, key_tile.size)
        owned = [(real_rows[half], turn * span + quarter * 2 + group + step) for group, half, step in _owned(span)]
        # The mask and the next tiles arrive while the scores are made. The mask also hides the keys past the last.
        addends = [
            builder.choose(
                builder.less(column, keys),
                partial(writer.read, bias, (item, head, row, column)) if bias else lambda: literal(0, "float32"),
                lambda: literal(-inf, "float32"),
                1,
            )
            for row, column in owned
        ]
        if band:
            places = [(builder.render(column), *bands[row]) for row, column in owned]
            addends = [
                select((x >= low) & (x < high), y, -inf) for (x, low, high), y in zip(places, addends, strict=True)
            ]
        if possibly(keys > span):
            key_tile.fetch((turn + 1) * span, end)
            value_tile.fetch((turn + 1) * span, end)
        builder.barrier()
        builder.call(f"score{kind}{key_tile.depth}>", scores, own_queries, memory)
        for place, addend in enumerate(addends):
            score = builder.load(scores, place).view("float32")
            builder.store(
                scores, place, writer.math.multiply_add(score, score.like(node.attrs.scale), addend).view("int32")
            )
        values = builder.address_of(memory, key_tile.size)
        builder.call(f"attend{kind}{value_tile.depth}>", sums, greatest, totals, scores, values)

    for half, row in enumerate(rows):
        total = builder.load(totals, half)
        for distance in (1, 2):
            total = builder.let(total + builder.exchange(total, distance))
        # The weights are NaN if every key is hidden. A sum over no keys at all is 0.
        is_zero = (total > 0).negated() if node.attrs.nan_to_zero else builder.size(keys).equals(0)
        is_zero, factor = builder.let(is_zero), builder.let(1 / total)
        results = [(i, quarter * 2 + group + step) for i, (group, own, step) in enumerate(_owned(width)) if own == half]
        with builder.below(row, queries) as row:
            for inside, some in groupby([(builder.less(x, width), i, x) for i, x in results], itemgetter(0)):
                with builder.when(inside), builder.vectorized_stores():
                    for _, number, column in some:
                        result = builder.load(sums, number).view("float32") * factor
                        writer.write((item, row, head, column), select(is_zero, literal(0, "float32"), result))


def _band(writer: Writer, item: Index, row: Index) -> list[Expr]:
    """The first key that a query sees, and the end of those."""
    builder, band = writer.builder, AttentionOperands.of(writer.anchor).band
    assert band is not None
    return [builder.let(writer.read(band, (item, row, Index(side))).astype(builder.index_dtype)) for side in (0, 1)]


def _keys_seen(writer: Writer, item: Index, top: Index, count: int) -> tuple[Index, Index]:
    """The first key that any of a block's queries sees, and the end of those."""
    builder, (query, key, _, _, band, *_) = writer.builder, AttentionOperands.of(writer.anchor)
    if band is None:
        return ZERO, Index.of(key.shape[1])
    keys = builder.size(key.shape[1])
    least, most = (builder.cell(builder.index_dtype, 1, x) for x in (keys, builder.size(0)))
    with builder.loop(count) as row:
        low, high = _band(writer, item, builder.clamp(top + row, 0, query.shape[1] - 1))
        least.set(least.get().at_most(low))
        most.set(most.get().at_least(high))
    first, end = (builder.let(x.get().at_least(0)).at_most(keys) for x in (least, most))
    return builder.variable(first, 0, key.shape[1]), builder.variable(end, 0, key.shape[1])


def _owned(columns: int) -> list[tuple[int, int, int]]:
    """For each sum in a thread's registers: its group of 8 columns, which of its two rows, and which of two columns."""
    return list(product(range(0, columns, 8), (0, 1), (0, 1)))
