"""How flash attention's tiles of queries, keys and values reach shared memory and the tensor cores.

With `WarpTiles`, threads load them through their registers, so any view will do, and each warp multiplies alone. With
`GroupTiles`, they are copied straight from memory, and groups of four warps multiply them in place.
"""

from abc import ABC, abstractmethod
from functools import partial
from itertools import product
from typing import NamedTuple

from rabbet.backends.tvm.builder import Buffer, both
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.codegen.threads import DeviceBuffer
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.index import Index, IndexLike, unflatten
from rabbet.graph import Value, dtypes
from rabbet.graph.conditions import possibly, provably

_VECTOR, _PANEL = 8, 64
KEYS = {2: 64, 4: 32}
"""How many a tile has, by the bytes of an element."""


class Head(NamedTuple):
    """The rows of one head of queries, keys or values."""

    x: Value
    item: Index
    number: Index

    @property
    def depth(self) -> int:
        """With the zeros that fill the last step of the tensor cores."""
        return self.x.shape[3] + -self.x.shape[3] % 16


class Tiles(ABC):
    """A block's queries, and its keys and values one tile after another. Beyond their ends are zeros."""

    run: int
    """How many neighbouring keys' scores a thread has."""

    def __init__(self, writer: Writer, thread: Index, query: Head, key: Head, value: Head) -> None:
        self.writer, self.builder, self.thread = writer, writer.builder, thread
        self.query, self.key, self.value = query, key, value
        self.span, self.rows = KEYS[query.x.dtype.itemsize], writer.builder.threads // 2
        self.parts = 3 if query.x.dtype == dtypes.float32 else 1
        self.own_queries = writer.builder.allocate("uint32", self.parts * query.depth // 4)

    @abstractmethod
    def start(self, top: Index, turn: Index, end: Index) -> None:
        """Take the queries from `top` on into registers, and ask for the first turn's keys, which end at `end`."""

    @abstractmethod
    def advance(self, turn: Index, end: Index) -> None:
        """Leave the turn before. What is loaded after this arrives while the scores are made."""

    @abstractmethod
    def score(self, turn: Index, end: Index, scores: Buffer) -> None: ...

    @abstractmethod
    def attend(self, turn: Index, *softmax: Buffer) -> None:
        """Add the weighted values to the sums."""


class _Staged:
    """A tile on its way through a thread's registers."""

    def __init__(self, tiles: Tiles, head: Head, rows: int) -> None:
        self._writer, self._head, self._rows, self._parts = tiles.writer, head, rows, tiles.parts
        self.part_size = rows * (head.depth + _VECTOR)
        self.size = tiles.parts * self.part_size
        starts = range(0, rows * head.depth, tiles.builder.threads * _VECTOR)
        words = partial(tiles.builder.allocate, "uint32", 2 * head.x.dtype.itemsize)
        self._vectors = [(*divmod(tiles.thread * _VECTOR + start, head.depth), words()) for start in starts]

    def fetch(self, first: Index, end: IndexLike) -> None:
        for row, column, words in self._vectors:
            found = [self._bits(row, first + row, end, column + step) for step in range(_VECTOR)]
            if self._parts == 1:
                found = [low | high << 16 for low, high in zip(found[::2], found[1::2], strict=True)]
            for place, word in enumerate(found):
                self._writer.builder.store(words, place, word)

    def _bits(self, within: Index, row: Index, end: IndexLike, column: Index) -> Expr:
        writer, (x, item, head) = self._writer, self._head
        inside = both(*map(writer.builder.less, (within, row, column), (self._rows, end, x.shape[3])))
        return writer.zero_unless(inside, x, partial(writer.bits, x, (item, row, head, column)), literal(0, "uint32"))

    def share(self, memory: DeviceBuffer, start: int = 0) -> None:
        builder = self._writer.builder
        for row, column, words in self._vectors:
            with builder.when(builder.less(row, self._rows)):
                place = builder.address_of(memory, row * (self._head.depth + _VECTOR) + column + start)
                builder.call(f"share_parts<{self.part_size}>" if self._parts > 1 else "share_halves", place, words)


class WarpTiles(Tiles):
    run = 2

    def __init__(self, writer: Writer, thread: Index, query: Head, key: Head, value: Head) -> None:
        super().__init__(writer, thread, query, key, value)
        self._queries = _Staged(self, query, self.rows)
        self._keys, self._values = (_Staged(self, x, self.span) for x in (key, value))
        self._memory = self.builder.shared("uint16", max(self._queries.size, self._keys.size + self._values.size))
        self._kind = "_floats<" if self.parts > 1 else f"<{query.x.dtype.name.upper()}, "

    def start(self, top: Index, turn: Index, end: Index) -> None:
        builder, depth = self.builder, self.query.depth
        self._queries.fetch(top, self.query.x.shape[1])
        self._fetch(turn, end)
        self._queries.share(self._memory)
        builder.barrier()
        for part in range(self.parts):
            into = builder.address_of(self.own_queries, part * depth // 4)
            source = builder.address_of(self._memory, part * self._queries.part_size)
            builder.call(f"take_queries<{depth}>", into, source)

    def _fetch(self, turn: Index, end: Index) -> None:
        self._keys.fetch(turn * self.span, end)
        self._values.fetch(turn * self.span, end)

    def advance(self, turn: Index, end: Index) -> None:
        self.builder.barrier()
        self._keys.share(self._memory)
        self._values.share(self._memory, self._keys.size)

    def score(self, turn: Index, end: Index, scores: Buffer) -> None:
        if possibly(self.key.x.shape[1] > self.span):
            self._fetch(turn + 1, end)
        self.builder.barrier()
        self.builder.call(f"score{self._kind}{self.key.depth}>", scores, self.own_queries, self._memory)

    def attend(self, turn: Index, *softmax: Buffer) -> None:
        values = self.builder.address_of(self._memory, self._keys.size)
        self.builder.call(f"attend{self._kind}{self.value.depth}>", *softmax, values)


class GroupTiles(Tiles):
    """Shared memory has two stages, each with a tile of keys and one of values. The queries pass through the second."""

    run = 4

    def __init__(self, writer: Writer, thread: Index, query: Head, key: Head, value: Head) -> None:
        super().__init__(writer, thread, query, key, value)
        self._values = self._bytes(key, self.span)
        self._stage = self._values + self._bytes(value, self.span)
        self.builder.dynamic_bytes = self._stage + max(self._stage, self._bytes(query, self.rows))
        self._kind, self._first = query.x.dtype.name.upper(), Index(0)

    @staticmethod
    def can_copy(writer: Writer, x: Value) -> bool:
        """Whether each 8 halves along the depth are one aligned vector in memory."""
        builder = writer.builder
        if x.dtype not in dtypes.HALVES or x.shape[3] % _VECTOR or not writer.is_view(x):
            return False
        *outer, vector = map(builder.anywhere, (*x.shape[:3], x.shape[3] // _VECTOR))
        reads = (partial(writer.read, x, (*outer, vector * _VECTOR + step)) for step in range(_VECTOR))
        (buffer, first), *_ = loads = [load for read in reads for load in builder.loads_of(read)]
        are_neighbours = [index for _, index in loads] == [first + step for step in range(_VECTOR)]
        return are_neighbours and _VECTOR in buffer.widths(first) and provably(first.offset % _VECTOR == 0)

    @staticmethod
    def _bytes(head: Head, rows: int) -> int:
        return -(-head.depth // _PANEL) * rows * _PANEL * 2

    def _copy(self, head: Head, rows: int, first: Index, end: IndexLike, into: IndexLike, run: int = 2) -> None:
        """Start to copy a tile. Its rows are ordered so that the tensor cores give each thread runs of neighbours."""
        builder, (x, item, number) = self.builder, head
        line, chunk = divmod(self.thread, _PANEL // _VECTOR)
        for start, panel in product(range(0, rows, builder.threads * _VECTOR // _PANEL), range(0, head.depth, _PANEL)):
            row, column = first + line + start, chunk * _VECTOR + panel
            outer, quarter, pair, step = unflatten(line + start, (rows // (4 * run), 4, run // 2, 2))
            place = outer * 4 * run + pair * 8 + quarter * 2 + step
            (source,) = builder.loads_of(partial(self.writer.read, x, (item, row, number, column)))
            inside = both(builder.less(row, end), builder.less(column, x.shape[3]))
            size = builder.choose(inside, partial(literal, 16, "int32"), partial(literal, 0, "int32"), 1)
            with builder.when(builder.less(column, head.depth)):
                target = map(builder.render, (into + panel * rows * 2, place, chunk))
                builder.call("copy_chunk", *target, builder.address_of(*source), size)

    def _offset(self, turn: Index) -> Index:
        return self.builder.variable(self.builder.render(turn - self._first) & 1, 0, 1) * self._stage

    def _fetch(self, turn: Index, end: Index) -> None:
        stage = self._offset(turn)
        self._copy(self.key, self.span, turn * self.span, end, stage, self.run)
        self._copy(self.value, self.span, turn * self.span, end, stage + self._values, self.run)

    def start(self, top: Index, turn: Index, end: Index) -> None:
        self._first = turn
        self._copy(self.query, self.rows, top, self.query.x.shape[1], self._stage)
        self._fetch(turn, end)
        self.builder.call("await_chunks")
        self.builder.call(f"take_copied_queries<{self.query.depth}, {self.rows}, {self._stage}>", self.own_queries)

    def advance(self, turn: Index, end: Index) -> None:
        self.builder.call("await_chunks")
        with self.builder.when(self.builder.less((turn + 1) * self.span, end)):
            self._fetch(turn + 1, end)

    def score(self, turn: Index, end: Index, scores: Buffer) -> None:
        keys = self.builder.render(self._offset(turn))
        self.builder.call(f"score_as_group<{self._kind}, {self.key.depth}>", scores, self.own_queries, keys)

    def attend(self, turn: Index, *softmax: Buffer) -> None:
        values = self.builder.render(self._offset(turn) + self._values)
        self.builder.call(f"attend_as_group<{self._kind}, {self.value.depth}>", *softmax, values)
