"""Flash attention on tensor cores: in halves, and in float32 as three exact parts.

A block has 16 queries of one head for each warp, and takes the keys a tile at a time with a running softmax, so no
scores are stored. The mask and the epilogue are written here, the loads in tiles.py, and the products and the softmax
are in flash.cuh. Where few blocks would have many keys, the blocks of a cluster split those, and merge their sums.
"""

from functools import partial
from itertools import groupby, product
from math import inf, prod
from operator import itemgetter

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules.attention.keys import band_of, keys_seen, zero_times_values
from rabbet.backends.tvm.gpu.schedules.attention.tiles import KEYS, GroupTiles, Head, WarpTiles
from rabbet.backends.tvm.index import Index, unflatten
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import Node, dims, dtypes

_GROUP, _RESIDENT = 4, 3
# By the bytes of an element: the greatest depth whose tiles fit in shared memory.
_DEEPEST = {2: 128, 4: 112}
_FEWEST_FLOAT_QUERIES = 16


def refusal(node: Node) -> str | None:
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


def write(writer: Writer) -> None:
    _Block(writer).write()


def _splits(writer: Writer, blocks: int) -> int:
    """A lone block mostly waits, so a multiprocessor runs several in the time of one."""
    key, splits = writer.anchor.inputs[1], 1
    tiles = -(-key.shape[1] // KEYS[key.dtype.itemsize])
    while 2 * splits <= min(_GROUP, tiles, _RESIDENT * writer.target.units // blocks):
        splits *= 2
    return splits


class _Block:
    def __init__(self, writer: Writer) -> None:
        self.writer, self.builder, self.node = writer, writer.builder, writer.anchor
        query, key, value, self.bias, self.band, *_ = AttentionOperands.of(self.node)
        (batch, self.queries, heads, _), (_, self.keys, shared_heads, self.width) = query.shape, value.shape
        can_group = writer.target.warp_groups and all(GroupTiles.can_copy(writer, x) for x in (query, key, value))
        warps = (choice := writer.choice or {}).get("warps", _GROUP)
        blocks = batch, heads, dims.ceil_divide(self.queries, 16 * warps)
        can_split = writer.target.clusters and warps == _GROUP and not (self.band or self.node.has_open_sizes)
        self.splits = choice.get("splits", _splits(writer, prod(blocks))) if can_split else 1
        block, thread = self.builder.grid(prod(blocks) * self.splits, 32 * warps, self.splits)
        if self.splits > 1:
            self.builder.await_inputs()
        self.item, self.head, tile, self.split = unflatten(block, (*blocks, self.splits))
        self.warp, line, self.quarter = unflatten(thread, (warps, 8, 4))
        self.top = tile * 16 * warps
        self.rows = [self.top + self.warp * 16 + half + line for half in (0, 8)]
        shared = (Head(x, self.item, self.head // (heads // shared_heads)) for x in (key, value))
        kind = GroupTiles if can_group and warps % _GROUP == 0 else WarpTiles
        self.tiles = kind(writer, thread, Head(query, self.item, self.head), *shared)
        self.first, self.end = keys_seen(writer, self.item, self.top, 16 * warps)

    def write(self) -> None:
        builder, tiles, span = self.builder, self.tiles, self.tiles.span
        scores, sums = builder.allocate("int32", span // 2), builder.allocate("int32", tiles.value.depth // 2)
        greatest, totals = builder.allocate("float32", 2), builder.allocate("float32", 2)
        for buffer, count, start in ((sums, tiles.value.depth // 2, 0), (greatest, 2, -inf), (totals, 2, 0)):
            for place in range(count):
                builder.store(buffer, place, literal(start, buffer.dtype))
        first, last, end = self._share()
        tiles.start(self.top, first, end)
        real_rows = [builder.clamp(row, 0, self.queries - 1) for row in self.rows]
        bands = [band_of(self.writer, self.item, row) if self.band else [] for row in real_rows]
        with builder.loop(first, last) as turn:
            tiles.advance(turn, end)
            owned = [(half, turn * span + column) for half, column in self._owned(span, tiles.run)]
            addends = [self._addend(real_rows[half], key, bands[half]) for half, key in owned]
            tiles.score(turn, end, scores)
            for place, addend in enumerate(addends):
                score = builder.load(scores, place).view("float32")
                score = self.writer.math.multiply_add(score, score.like(self.node.attrs.scale), addend)
                builder.store(scores, place, score.view("int32"))
            tiles.attend(turn, sums, greatest, totals, scores)
        finishes: Expr | bool = True
        if self.splits > 1:
            builder.call(
                f"merge_splits<{tiles.value.depth}, {self.splits}, {builder.dynamic_bytes}>", sums, greatest, totals
            )
            builder.dynamic_bytes += builder.threads * (tiles.value.depth // 2 + 4) * 4
            finishes = builder.render(self.warp // (_GROUP // self.splits)).equals(builder.render(self.split))
        with builder.when(finishes):
            for half in (0, 1):
                self._finish(half, sums, builder.load(totals, half))

    def _share(self) -> tuple[Index, Index, Index]:
        """The block's first tile of keys, the end of its tiles, and that of its keys."""
        span, clamp = self.tiles.span, self.builder.clamp
        if self.splits == 1:
            return self.first // span, (self.end + span - 1) // span, self.end
        each = -(-(tiles := -(-self.keys // span)) // self.splits)
        last = clamp((self.split + 1) * each, 0, tiles)
        return clamp(self.split * each, 0, tiles), last, clamp(last * span, 0, self.keys)

    def _owned(self, columns: int, run: int = 2) -> list[tuple[int, Index]]:
        """For each sum in a thread's registers: which of its two rows, and the column, of which it has runs."""
        return [
            (half, self.quarter * run + start + pair + step)
            for start, pair, half, step in product(range(0, columns, 4 * run), range(0, run, 2), (0, 1), (0, 1))
        ]

    def _addend(self, row: Index, key: Index, band: list[Expr]) -> Expr:
        """The bias, which also hides the keys outside the band, and those past the last."""
        builder, bias = self.builder, self.bias
        read = partial(self.writer.read, bias, (self.item, self.head, row, key)) if bias else partial(_number, 0)
        addend = builder.choose(builder.less(key, self.keys), read, partial(_number, -inf), 1)
        place = builder.render(key)
        return select((place >= band[0]) & (place < band[1]), addend, -inf) if band else addend

    def _finish(self, half: int, sums: Buffer, total: Expr) -> None:
        """Divide one of the thread's rows by its weights' sum, and write it."""
        builder, nan_to_zero = self.builder, self.node.attrs.nan_to_zero
        for distance in (1, 2):
            total = builder.let(total + builder.exchange(total, distance))
        results = [(i, x) for i, (own, x) in enumerate(self._owned(self.width)) if own == half]
        # The weights are NaN if every key is hidden. A sum over no keys at all is 0.
        is_zero = (total > 0).negated() if nan_to_zero else builder.size(self.keys).equals(0)
        factor = builder.let(select(is_zero, _number(0), 1 / total))
        with builder.when(nan_to_zero and self.writer.math.isnan(total)):
            zeros = zero_times_values(self.writer, self.item, self.head, self.first, self.end, [x for _, x in results])
            for (number, _), result in zip(results, zeros, strict=True):
                builder.store(sums, number, result.view("int32"))
        with builder.below(self.rows[half], self.queries) as row:
            for inside, some in groupby([(builder.less(x, self.width), i, x) for i, x in results], itemgetter(0)):
                with builder.when(inside), builder.vectorized_stores():
                    for _, number, column in some:
                        result = builder.load(sums, number).view("float32") * factor
                        self.writer.write((self.item, row, self.head, column), result)


def _number(value: float) -> Expr:
    return literal(value, "float32")
