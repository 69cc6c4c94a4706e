"""The schedule for the places of a line's largest or smallest elements, in order.

Where most of the line is wanted, it is sorted. Otherwise an element and its place are one 64-bit key, so that equals go
by their places, and the best keys so far are a heap with the worst at its root. Whole vectors are compared with that
root, and few hold anything that has to go in.
"""

from math import prod

from rabbet.backends.tvm.builder import Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.sorting import Sorter, ordinal
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, Position, lane, unflatten
from rabbet.graph.conditions import possibly

_LEAST_KEY, _PLACES = -(2**63), 2**32 - 1
# A heap is quicker for less than this part of a line.
_SMALL_PART = 24


def write_top_places(writer: Writer) -> None:
    (x,), k = writer.anchor.inputs, writer.anchor.output.shape[-1]
    length = x.shape[-1] if x.dtype.itemsize <= 4 else 0
    for write, condition in ((_write_heap, k * _SMALL_PART < length), (_write_sort, k * _SMALL_PART >= length)):
        if possibly(condition):
            with writer.only_if(condition):
                write(writer)


def _rank(phase: Phase, position: Position) -> Expr:
    """The better an element, the higher."""
    node = phase.writer.anchor
    order = ordinal(phase, phase.elements.read(node.inputs[0], position))
    return phase.builder.let(order if node.attrs.largest else order.negated())


def _write_sort(writer: Writer) -> None:
    (x,), k = writer.anchor.inputs, writer.anchor.output.shape[-1]
    sorter = Sorter.of(writer, x.shape[-1], x.dtype.itemsize)
    with writer.phase(prod(x.shape[:-1]), 20 * x.size) as phase:
        b, start = phase.builder, unflatten(phase.item, x.shape[:-1])
        for place in phase.vectors(x.shape[-1], writer.lanes("float32")):
            sorter.put(phase, place, _rank(phase, (*start, place)).negated(), b.render(place))
        place_of = sorter.sort(phase, Index.of(x.shape[-1]))
        for number in phase.vectors(k, writer.lanes("float32")):
            phase.elements.write((*start, number), place_of(number))


def _write_heap(writer: Writer) -> None:
    (x,), k = writer.anchor.inputs, writer.anchor.output.shape[-1]
    length, lanes, lines = x.shape[-1], writer.lanes("float32"), prod(x.shape[:-1])
    memory = writer.scratch("heap", "int64", k + 1, per_thread=True)
    with writer.phase(lines, x.size + 40 * lines * k) as phase:
        b, start, heap = phase.builder, unflatten(phase.item, x.shape[:-1]), _Heap(phase, memory, k)

        def offer(first: IndexLike, end: IndexLike) -> None:
            with b.loop(first, end) as place:
                key = b.let((_rank(phase, (*start, place)).astype("int64") << 32) | (_PLACES - b.render(place)))
                with b.when(key > heap.worst()):
                    heap.replace_worst(key, k)

        with b.loop(k + 1) as slot:
            phase.store(memory, slot, literal(_LEAST_KEY, "int64"))
        with b.loop(length // lanes) as vector:
            ranks = _rank(phase, (*start, vector * lanes + lane(lanes))).spread(lanes)
            with b.when(any_lane(b.let(ranks >= (heap.worst() >> 32).astype("int32")))):
                offer(vector * lanes, vector * lanes + lanes)
        offer(length - length % lanes, length)
        with b.loop(k) as taken:
            last = k - 1 - taken
            phase.elements.write((*start, last), _PLACES - (heap.worst() & _PLACES))
            heap.replace_worst(phase.load(memory, last), last)


class _Heap:
    """It has a spare slot at its end, so that a last child's sibling can be read."""

    def __init__(self, phase: Phase, memory: Memory, room: int) -> None:
        self._phase, self._memory, self._room = phase, memory, room

    def worst(self) -> Expr:
        return self._phase.load(self._memory, ZERO)

    def replace_worst(self, key: Expr, count: IndexLike) -> None:
        """Sift a key down from the root, among the first `count` slots."""
        phase, b = self._phase, self._phase.builder
        at, sinking, end = b.cell("int64", initial=0), b.cell("int64", initial=1), b.render(count)

        def slot(number: Cell | Expr) -> Index:
            return b.variable(number.get() if isinstance(number, Cell) else number, 0, self._room)

        with b.repeat(sinking):
            sinking.set(literal(0, "int64"))
            first = b.let(at.get() * 2 + 1)
            with b.when(first < end):
                left, right = (phase.load(self._memory, slot(first) + side) for side in (0, 1))
                goes_right = b.let((first + 1 < end) & (right < left))
                lesser = b.let(select(goes_right, right, left))
                with b.when(lesser < key):
                    phase.store(self._memory, slot(at), lesser)
                    at.set(first + goes_right.astype("int64"))
                    sinking.set(literal(1, "int64"))
        phase.store(self._memory, slot(at), key)
