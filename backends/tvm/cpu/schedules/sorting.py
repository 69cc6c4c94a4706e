"""Sorting a line's places by their elements, inside a kernel: by insertion for a few, and else a byte at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.expr import Expr, bits, literal, select
from rabbet.backends.tvm.index import Index, lane

_MOST_BY_INSERTION = 48


def ordinal(phase: Phase, x: Expr) -> Expr:
    """A signed integer of 32 or 64 bits that is ordered as the element is. NaN is the greatest, and zeros are equal."""
    width = 64 if x.dtype != "bool" and bits(x.dtype) == 64 else 32
    dtype, x = f"int{width}", phase.builder.let(x)
    if not x.is_float:
        return x.view(dtype) ^ -(2 ** (width - 1)) if x.dtype == f"u{dtype}" else x.astype(dtype)
    greatest = 2 ** (width - 1) - 1
    size = phase.builder.let(x.view(dtype) & greatest)
    return select(phase.math.isnan(x), size.like(greatest), select(x < 0, 0 - size, size))


@dataclass(frozen=True)
class Sorter:
    """Two halves of `room` entries each, between which the entries move. Equal keys keep their order."""

    keys: Memory
    places: Memory
    room: int

    @classmethod
    def of(cls, writer: Writer, room: int, itemsize: int) -> "Sorter":
        keys = writer.scratch("keys", "int64" if itemsize == 8 else "int32", 2 * room, per_thread=True)
        return cls(keys, writer.scratch("places", "int32", 2 * room, per_thread=True), room)

    def put(self, phase: Phase, slot: Index, key: Expr, place: Expr) -> None:
        phase.store(self.keys, slot, key)
        phase.store(self.places, slot, place.astype("int32"))

    def sort(self, phase: Phase, count: Index) -> Callable[[Index], Expr]:
        """Put the first entries in rising order, and give a reader of their places."""
        b = phase.builder
        start = b.cell("int64", initial=0)

        def by_bytes() -> None:
            with b.loop(bits(self.keys.dtype) // 8) as byte:
                start.set(self._by_byte(phase, count, start.get(), byte))

        b.branch(b.less(count, _MOST_BY_INSERTION + 1), lambda: self._by_insertion(phase, count), by_bytes)
        first = b.variable(start.get(), 0, self.room)
        return lambda number: phase.load(self.places, first + number).astype("int64")

    def _by_insertion(self, phase: Phase, count: Index) -> None:
        b = phase.builder
        with b.loop(count) as number:
            key, place = phase.load(self.keys, number), phase.load(self.places, number)
            hole, moving = b.cell("int64", initial=b.render(number)), b.cell("int64", initial=b.render(number))
            with b.repeat(moving):
                before = b.variable(hole.get() - 1, 0, self.room)
                moving.set(literal(0, "int64"))
                with b.when(phase.load(self.keys, before) > key):
                    self.put(phase, before + 1, phase.load(self.keys, before), phase.load(self.places, before))
                    hole.set(b.render(before))
                    moving.set(b.render(before))
            self.put(phase, b.variable(hole.get(), 0, self.room), key, place)

    def _by_byte(self, phase: Phase, count: Index, start: Expr, byte: Index) -> Expr:
        """One pass of a radix sort. Gives where the entries then start: a byte in which all are alike moves none."""
        b, width = phase.builder, bits(self.keys.dtype)
        counts, source, result = (
            b.allocate("int32", 256),
            b.variable(start, 0, self.room),
            b.cell("int64", initial=start),
        )
        shift = b.let((b.render(byte) * 8).astype(self.keys.dtype))

        def digit(key: Expr) -> Index:
            return b.variable(((key ^ -(2 ** (width - 1))) >> shift) & 255, 0, 255)

        with b.loop(256 // 8) as some:
            b.store(counts, some * 8 + lane(8), literal(0, "int32"))
        with b.loop(count) as number:
            which = digit(phase.load(self.keys, source + number))
            b.store(counts, which, b.load(counts, which) + 1)
        with b.when(b.load(counts, digit(phase.load(self.keys, source))).astype("int64") < b.render(count)):
            result.set(b.size(self.room) - start)
            target, total = b.variable(result.get(), 0, self.room), b.cell("int32", initial=0)
            with b.loop(256) as value:
                own = b.load(counts, value)
                b.store(counts, value, total.get())
                total.set(total.get() + own)
            with b.loop(count) as number:
                which = digit(key := phase.load(self.keys, source + number))
                slot = b.load(counts, which)
                b.store(counts, which, slot + 1)
                self.put(phase, target + b.variable(slot, 0, self.room), key, phase.load(self.places, source + number))
        return result.get()
