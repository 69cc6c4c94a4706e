"""The schedule for attention with many queries, as in a prompt.

An item is one head and one block of queries, a few vectors wide. Its scores are held transposed, a row for each key, so
that softmax needs no sums across lanes, and keys and values need no transposing. Only that block's scores exist.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import Buffer, Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane
from rabbet.backends.tvm.cpu.codegen.writer import Block, Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.cpu.schedules.tiles import Tile, tile_shapes
from rabbet.backends.tvm.cpu.schedules.token_attention import (
    FEW_QUERIES,
    adjusted,
    bias_at,
    key_range,
    normaliser,
    sink_score,
    write_token_attention,
)
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import Index, IndexLike, Position, flatten, lane
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import Node, Value
from rabbet.graph.conditions import possibly, provably
from rabbet.graph.dims import LARGEST, ceil_divide, divide, estimate, is_open, same

Item = TypeVar("Item")

_MANY_ELEMENTS = 2**13
# Deeper values are taken so many keys at a time, which stay in the nearest cache for all of an item's tiles.
_SHALLOW, _CHUNK = 64, 64


def write_attention(writer: Writer) -> None:
    query, _, value = writer.anchor.inputs[:3]
    # Only a decoder is likely to bring a lone query, and another kernel costs time to compile.
    is_encoder = same(query.shape[1], value.shape[1]) and is_open(query.shape[1])
    if is_open(*query.shape[2:], *value.shape[2:]) or is_encoder or provably(query.shape[1] > FEW_QUERIES):
        _write_blocks(writer)
        return
    with writer.only_if(query.shape[1] <= FEW_QUERIES):
        write_token_attention(writer)
    if possibly(query.shape[1] > FEW_QUERIES):
        with writer.only_if(query.shape[1] > FEW_QUERIES):
            _write_blocks(writer)


def _write_blocks(writer: Writer) -> None:
    node = writer.anchor
    query, key = node.inputs[:2]
    batch, queries, heads, depth = query.shape
    keys, dtype = key.shape[1], held_as(query.dtype)
    fewest, widest = (
        max(estimate(queries), 64) if is_open(queries) else queries,
        4 if writer.machine.registers > 16 else 3,
    )
    lanes = min(fewest, writer.lanes(dtype))
    fewest_idle = sorted(
        range(1, min(widest, fewest // lanes) + 1), key=lambda n: -(-fewest // (n * lanes)) * (n + 0.5)
    )
    vectors = writer.knob("vectors", fewest_idle)
    block, blocks = vectors * lanes, ceil_divide(queries, vectors * lanes)
    transposed = writer.scratch("queries", dtype, depth * block, per_thread=True)
    rows = None if provably(queries >= block) else writer.scratch("rows", dtype, depth * block, per_thread=True)
    scores = writer.scratch("scores", dtype, keys * block, per_thread=True)
    # Keys and values that every block streams from beyond the nearest caches are first made dense, for the prefetcher.
    is_long = estimate(keys) * estimate(depth) >= _MANY_ELEMENTS and estimate(blocks) > 4
    # A cache has its heads apart already, and most of it may not be in use.
    is_long = is_long and AttentionOperands.of(node).band is None
    dense = (
        {i: _by_head(writer, node.inputs[i]) for i in (1, 2)} if writer.knob("dense", [is_long, not is_long]) else {}
    )
    work = batch * heads * blocks * keys * vectors * (depth + node.output.shape[-1] + 24)
    with writer.phase(batch * heads * blocks, work) as phase:
        rest, number = divmod(phase.item, blocks)
        sample, head = divmod(rest, heads)
        own = phase.block(number, block, queries)
        seen = key_range(phase, sample, own.__getitem__, block)
        item = _Item(phase, node, Dot(dtype, dtype, dtype), sample, head, own, lanes, vectors, scores, dense, *seen)
        item.weigh_values(item.normalise(item.score(transposed, rows)))


def _by_head(writer: Writer, x: Value) -> Memory:
    """A copy of `[batch, keys, heads, depth]` with the heads before the keys."""
    memory, shape = writer.scratch("dense", held_as(x.dtype), x.size), _swapped(x.shape)

    def copy(phase: Phase, position: Position) -> None:
        phase.store(memory, flatten(position, shape), phase.elements.read(x, _swapped(position)))

    sweep(writer, shape, copy)
    return memory


def _swapped(items: tuple[Item, ...]) -> tuple[Item, ...]:
    return items[0], items[2], items[1], items[3]


@dataclass(frozen=True)
class _Item:
    phase: Phase
    node: Node
    dot: Dot
    sample: Index
    head: Index
    queries: Block
    lanes: int
    vectors: int
    scores: Memory
    dense: Mapping[int, Memory]
    first: Index
    end: Index
    """With `first`, the keys that any of its queries sees."""

    @property
    def size(self) -> int:
        return self.vectors * self.lanes

    @property
    def keys(self) -> int:
        return self.node.inputs[1].shape[1]

    def read(self, operand: int, row: Index, element: Index) -> Expr:
        x = self.node.inputs[operand]
        head = self.head // divide(self.node.inputs[0].shape[2], x.shape[2])
        if operand in self.dense:
            return self.phase.load(self.dense[operand], flatten((self.sample, head, row, element), _swapped(x.shape)))
        return self.phase.elements.read(x, (self.sample, row, head, element))

    def slot(self, row: Index, vector: Index | int) -> Index:
        return row * self.size + vector * self.lanes + lane(self.lanes)

    def _transpose_queries(self, transposed: Memory, rows: Memory | None) -> None:
        """A block that may overhang is first made whole in `rows`."""
        phase, b, depth = self.phase, self.phase.builder, self.node.inputs[0].shape[-1]
        if rows is not None:
            with b.loop(self.size) as row:
                query = self.queries[row]
                for k in phase.vectors(depth, self.lanes):
                    phase.store(rows, row * depth + k, self.read(0, query, k))
        count, first = min(phase.writer.least(depth, self.lanes), self.lanes), self.queries.start
        with b.loop(self.vectors) as vector, b.loop(ceil_divide(depth, count)) as square:
            start, row = phase.block_start(square, count, depth), vector * self.lanes + lane(self.lanes)
            with b.across(count, [self.sample, self.head, first, vector, start]) as k:
                element = phase.load(rows, row * depth + start + k) if rows else self.read(0, first + row, start + k)
                phase.store(transposed, self.slot(start + k, vector), element)

    def score(self, transposed: Memory, rows: Memory | None) -> list[Cell]:
        """Gives each query's greatest score."""
        phase, b, dtype, depth = self.phase, self.phase.builder, self.dot.total, self.node.inputs[0].shape[-1]
        self._transpose_queries(transposed, rows)
        height = min(
            8 if is_open(self.keys) else self.keys, 8, (phase.writer.machine.registers - 1) // self.vectors - 1
        )
        tops = [b.cell(dtype, self.lanes, sink_score(phase, self.head)) for _ in range(self.vectors)]
        is_plain = len(self.node.inputs) == 3
        with b.loop(self.first // height, (self.end + height - 1) // height) as number:
            block = phase.block(number, height, self.keys)
            keys, tile = [block[row] for row in range(height)], Tile(phase, self.dot, height, self.vectors, self.lanes)
            with b.loop(depth) as k:
                tile.step(lambda row: self.read(1, keys[row], k), lambda v: phase.load(transposed, self.slot(k, v)))
            for row, vector, total in tile.sums():
                phase.store(self.scores, self.slot(keys[row], vector), score := b.let(total * self.node.attrs.scale))
                if is_plain:
                    tops[vector].set(tops[vector].get().at_least(score))
        if not is_plain:
            self._adjust(tops)
        return tops

    def _adjust(self, tops: list[Cell]) -> None:
        """Cap the scores, add their biases, and hide those outside the band."""
        phase, b, band = self.phase, self.phase.builder, AttentionOperands.of(self.node).band
        queries = [self.queries[vector * self.lanes + lane(self.lanes)] for vector in range(self.vectors)]
        bands = [
            [b.let(phase.elements.read(band, (self.sample, query, Index(side))).astype("int32")) for side in (0, 1)]
            for query in queries
            if band is not None
        ]
        for key, vector, bias in self._biases(queries):
            score = adjusted(phase, phase.load(self.scores, self.slot(key, vector)), bias)
            if bands:
                place, (first, end) = b.render(key).astype("int32"), bands[vector]
                score = b.let(select((first <= place) & (end > place), score, float("-inf")))
            phase.store(self.scores, self.slot(key, vector), score)
            tops[vector].set(tops[vector].get().at_least(score))

    def _biases(self, queries: list[Index]) -> Iterator[tuple[Index, int, Expr | None]]:
        """Loops over the keys and the vectors of queries.

        A bias that differs between queries lies along the keys, so squares of it are transposed, rather than gathered.
        """
        phase, b, lanes, rest = self.phase, self.phase.builder, self.lanes, self.first
        bias = AttentionOperands.of(self.node).bias
        if (
            bias is not None
            and possibly(bias.shape[2] > 1)
            and possibly(bias.shape[3] >= lanes)
            and lanes in (4, 8, 16)
        ):
            rows, columns = (b.allocate(self.dot.total, size * lanes) for size in (lanes, self.size))
            squares = (self.end - self.first) // lanes
            with b.loop(squares) as square:
                start = b.variable(b.render(self.first + square * lanes), 0, self.keys - lanes)
                with b.loop(self.vectors) as part:
                    with b.loop(lanes) as row:
                        position = (self.sample, self.head, self.queries[part * lanes + row], start + lane(lanes))
                        found = phase.elements.read(bias, position).astype(self.dot.total)
                        b.store(rows, row * lanes + lane(lanes), found)
                    with b.across(lanes, []) as k:
                        b.store(columns, self.slot(k, part), b.load(rows, lane(lanes) * lanes + k))
                with b.loop(lanes) as k:
                    yield from ((start + k, v, b.load(columns, self.slot(k, v))) for v in range(self.vectors))
            rest = b.variable(b.render(self.first + squares * lanes), 0, self.keys)
        with b.loop(rest, self.end) as key:
            for vector, query in enumerate(queries):
                yield key, vector, bias_at(phase, (self.sample, self.head, query, key))

    def normalise(self, tops: list[Cell]) -> Buffer:
        """Turn scores into weights, but for a factor for each query. It is given, and applied to the fewer results."""
        phase, b, dtype = self.phase, self.phase.builder, self.dot.total
        totals, factors = [b.cell(dtype, self.lanes, 0) for _ in tops], b.allocate(dtype, self.size)
        with b.loop(self.first, self.end) as key:
            for vector, (greatest, total) in enumerate(zip(tops, totals, strict=True)):
                power = b.let(
                    phase.math.exp_of_negative(phase.load(self.scores, self.slot(key, vector)) - greatest.get())
                )
                phase.store(self.scores, self.slot(key, vector), power)
                total.set(total.get() + power)
        for vector, total in enumerate(totals):
            factor = normaliser(phase, total.get(), tops[vector].get(), self.head)
            if self.node.attrs.nan_to_zero:
                lost = b.let(phase.math.isnan(factor))
                with b.when(any_lane(lost)), b.loop(self.first, self.end) as key:
                    slot = self.slot(key, vector)
                    phase.store(self.scores, slot, select(lost, factor.like(0), phase.load(self.scores, slot)))
                factor = select(lost, factor.like(1), factor)
            b.store(factors, self.slot(Index(0), vector), factor)
        return factors

    def weigh_values(self, factors: Buffer) -> None:
        phase, b, depth = self.phase, self.phase.builder, self.node.output.shape[-1]
        fewest = phase.writer.least(depth, phase.writer.lanes(self.dot.total))
        lanes = min(fewest, phase.writer.lanes(self.dot.total))
        height, vectors = tile_shapes(self.size, -(-fewest // lanes), 128, phase.writer.machine.registers)[0]
        count, panels = Index.of(self.queries.count), ceil_divide(depth, vectors * lanes)
        tiles, is_short = ceil_divide(self.size, height), provably(self.keys <= _CHUNK) or estimate(depth) <= _SHALLOW
        carried = phase.writer.scratch(
            "sums", self.dot.total, panels * tiles * height * vectors * lanes, per_thread=True
        )
        chunks = Index(1) if is_short else b.clamp((self.end - self.first + _CHUNK - 1) // _CHUNK, 1, LARGEST)
        with b.loop(chunks) as chunk, b.loop(panels) as panel, b.loop((count + height - 1) // height) as number:
            top, first = phase.block_start(number, height, self.size), self.first + chunk * _CHUNK

            def element(vector: Index | int) -> Index:
                return phase.block_start(panel * vectors + vector, lanes, depth) + lane(lanes)

            def slot(row: IndexLike, vector: IndexLike) -> Index:
                place = flatten([panel, number, Index.of(row), Index.of(vector)], (panels, tiles, height, vectors))
                return place * lanes + lane(lanes)

            tile, elements = Tile(phase, self.dot, height, vectors, lanes), [element(v) for v in range(vectors)]
            end = (
                self.end
                if is_short
                else b.variable(b.let(b.render(first + _CHUNK)).at_most(b.render(self.end)), 0, self.keys)
            )
            with b.when(b.less(0, chunk)):
                tile.resume(lambda row, vector: phase.load(carried, slot(row, vector)))
            with b.loop(b.variable(b.render(first), 0, self.keys), end) as key:
                tile.step(
                    lambda row: phase.load(self.scores, key * self.size + top + row),
                    lambda vector: self.read(2, key, elements[vector]),
                )
            for row, vector, total in tile.sums():
                phase.store(carried, slot(row, vector), total)
            rest = height if self.queries.extent is None else b.clamp(count - top, 0, height)
            with b.when(b.less(chunks, chunk + 2)), b.loop(rest) as line, b.loop(vectors) as part:
                position = (self.sample, self.queries.existing(top + line), self.head, element(part))
                result = phase.load(carried, slot(line, part))
                phase.elements.write(position, phase.math.rounded_product(result, b.load(factors, top + line)))
