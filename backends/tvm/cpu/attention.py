"""The schedule for attention.

An item is one head and one block of queries, a few vectors wide. Its scores are held transposed, a row for each key, so
that softmax needs no sums across lanes and keys and values are read where they lie. Only that block's scores exist.
"""

from dataclasses import dataclass

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.dots import Dot
from rabbet.backends.tvm.cpu.tiles import Tile, tile_shapes
from rabbet.backends.tvm.cpu.writer import Memory, Phase, Writer
from rabbet.backends.tvm.expr import Expr, select
from rabbet.backends.tvm.index import Index, lane
from rabbet.backends.tvm.sizes import least
from rabbet.graph import Node


def write_attention(writer: Writer) -> None:
    node = writer.anchor
    query, key = node.inputs[:2]
    batch, queries, heads, depth = query.shape
    keys, dtype = key.shape[1], held_as(query.dtype)
    fewest = least(queries)
    lanes = min(fewest, writer.lanes(dtype))
    fewest_idle = sorted(range(1, min(4, fewest // lanes) + 1), key=lambda n: -(-fewest // (n * lanes)) * (n + 0.5))
    vectors = writer.knob("vectors", fewest_idle)
    block, blocks = vectors * lanes, -(-queries // (vectors * lanes))
    transposed = writer.scratch("queries", dtype, depth * block, per_thread=True)
    scores = writer.scratch("scores", dtype, keys * block, per_thread=True)
    work = batch * heads * blocks * keys * vectors * (depth + node.output.shape[-1] + 24)
    with writer.phase(batch * heads * blocks, work) as phase:
        rest, number = divmod(phase.item, blocks)
        sample, head = divmod(rest, heads)
        first = phase.block_start(number, block, queries)
        item = _Block(phase, node, Dot(dtype, dtype, dtype), sample, head, first, lanes, vectors, scores)
        item.score(transposed)
        item.normalise()
        item.weigh_values()


@dataclass(frozen=True)
class _Block:
    phase: Phase
    node: Node
    dot: Dot
    sample: Index
    head: Index
    first: Index
    lanes: int
    vectors: int
    scores: Memory

    @property
    def size(self) -> int:
        return self.vectors * self.lanes

    @property
    def keys(self) -> int:
        return self.node.inputs[1].shape[1]

    def read(self, operand: int, row: Index, element: Index) -> Expr:
        x = self.node.inputs[operand]
        head = self.head // (self.node.inputs[0].shape[2] // x.shape[2])
        return self.phase.elements.read(x, (self.sample, row, head, element))

    def slot(self, row: Index, vector: Index | int) -> Index:
        return row * self.size + vector * self.lanes + lane(self.lanes)

    def score(self, transposed: Memory) -> None:
        phase, b, depth = self.phase, self.phase.builder, self.node.inputs[0].shape[-1]
        with b.loop(self.size) as query:
            for element in phase.vectors(depth, phase.writer.lanes(self.dot.total)):
                phase.store(transposed, element * self.size + query, self.read(0, self.first + query, element))
        height = min(least(self.keys), 8, (phase.writer.machine.registers - 1) // self.vectors - 1)
        with b.loop(-(-self.keys // height)) as number:
            top = phase.block_start(number, height, self.keys)
            tile = Tile(phase, self.dot, height, self.vectors, self.lanes)
            with b.loop(depth) as k:
                tile.step(lambda row: self.read(1, top + row, k), lambda v: phase.load(transposed, self.slot(k, v)))
            for row, vector, total in tile.sums():
                phase.store(self.scores, self.slot(top + row, vector), total * self.node.attrs["scale"])

    def normalise(self) -> None:
        phase, b, dtype = self.phase, self.phase.builder, self.dot.total
        keys, vectors = self.keys, range(self.vectors)
        tops = [b.cell(dtype, self.lanes, float("-inf")) for _ in vectors]
        totals = [b.cell(dtype, self.lanes, 0) for _ in vectors]
        with b.loop(keys) as key:
            for vector in vectors:
                score = phase.load(self.scores, self.slot(key, vector))
                for bias in self.node.inputs[3:]:
                    query = self.first + vector * self.lanes + lane(self.lanes)
                    score = b.let(score + phase.elements.read(bias, (self.sample, self.head, query, key)).astype(dtype))
                    phase.store(self.scores, self.slot(key, vector), score)
                tops[vector].set(tops[vector].get().at_least(score))
        with b.loop(keys) as key:
            for vector in vectors:
                power = phase.math.exp_of_negative(phase.load(self.scores, self.slot(key, vector)) - tops[vector].get())
                phase.store(self.scores, self.slot(key, vector), power := b.let(power))
                totals[vector].set(totals[vector].get() + power)
        scales = [b.let(1 / total.get()) for total in totals]
        with b.loop(keys) as key:
            for vector in vectors:
                weight = b.let(phase.load(self.scores, self.slot(key, vector)) * scales[vector])
                if self.node.attrs["nan_to_zero"]:
                    weight = select(weight.equals(weight), weight, 0)
                phase.store(self.scores, self.slot(key, vector), weight)

    def weigh_values(self) -> None:
        phase, b, depth = self.phase, self.phase.builder, self.node.output.shape[-1]
        lanes = min(least(depth), phase.writer.lanes(self.dot.total))
        height, vectors = tile_shapes(self.size, -(-least(depth) // lanes), 128, phase.writer.machine.registers)[0]
        with b.loop(-(-depth // (vectors * lanes))) as panel, b.loop(-(-self.size // height)) as number:
            top = phase.block_start(number, height, self.size)

            def element(vector: Index | int) -> Index:
                return phase.block_start(panel * vectors + vector, lanes, depth) + lane(lanes)

            tile, elements = Tile(phase, self.dot, height, vectors, lanes), [element(v) for v in range(vectors)]
            with b.loop(self.keys) as key:
                tile.step(
                    lambda row: phase.load(self.scores, key * self.size + top + row),
                    lambda vector: self.read(2, key, elements[vector]),
                )
            result = tile.spill(lanes)
            with b.loop(height) as row, b.loop(vectors) as vector:
                position = (self.sample, self.first + top + row, self.head, element(vector))
                phase.elements.write(position, result(row, vector))
