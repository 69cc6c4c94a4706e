"""The schedule for the places of a line's largest or smallest elements.

An element and its place are one 64-bit key, so that equals go by their places. The best keys so far are a heap with the
worst at its root. Whole vectors are compared with that root, and few hold anything that has to go in.
"""

from rabbet.backends.tvm.builder import Cell
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, IndexLike, lane, unflatten
from rabbet.graph import Node, dtypes

_LEAST_KEY, _PLACES = -(2**63), 2**32 - 1


def refusal(node: Node) -> str | None:
    (x,) = node.inputs
    return None if x.dtype.itemsize <= 4 and x.dtype != dtypes.uint32 else f"it ranks no {x.dtype.name}"


def write_top_places(writer: Writer) -> None:
    (x,), k = writer.anchor.inputs, writer.anchor.output.shape[-1]
    length, lanes, lines = x.shape[-1], writer.lanes("float32"), writer.anchor.output.size // k
    memory = writer.scratch("heap", "int64", k + 1, per_thread=True)
    with writer.phase(lines, x.size + 40 * lines * k) as phase:
        b, start, heap = phase.builder, unflatten(phase.item, x.shape[:-1]), _Heap(phase, memory, k)

        def rank(place: Index) -> Expr:
            order = _order(phase, phase.elements.read(x, (*start, place)))
            return b.let(order if writer.anchor.attrs.largest else order.negated())

        def offer(first: IndexLike, end: IndexLike) -> None:
            with b.loop(first, end) as place:
                key = b.let((rank(place).astype("int64") << 32) | (_PLACES - b.render(place)))
                with b.when(key > heap.worst()):
                    heap.replace_worst(key, k)

        with b.loop(k + 1) as slot:
            phase.store(memory, slot, literal(_LEAST_KEY, "int64"))
        with b.loop(length // lanes) as vector:
            ranks = rank(vector * lanes + lane(lanes))
            with b.when(any_lane(b.let(ranks >= (heap.worst() >> 32).astype("int32")))):
                offer(vector * lanes, vector * lanes + lanes)
        offer(length - length % lanes, length)
        with b.loop(k) as taken:
            last = k - 1 - taken
            phase.elements.write((*start, last), _PLACES - (heap.worst() & _PLACES))
            heap.replace_worst(phase.load(memory, last), last)


def _order(phase: Phase, x: Expr) -> Expr:
    """An int32 that is ordered as the element is. NaN is the greatest, and the two zeros are equal."""
    if not x.is_float:
        return x.astype("int32")
    x = phase.builder.let(x)
    size = phase.builder.let(x.view("int32") & 0x7FFFFFFF)
    return select(phase.math.isnan(x), size.like(0x7FFFFFFF), select(x < 0, 0 - size, size))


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
