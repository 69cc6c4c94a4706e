"""Schedules that pick places by their values: the true elements of a mask, and the boxes that suppression keeps.

Whole vectors are tested first, so the time follows the number of candidates.
"""

from collections.abc import Callable

from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.sorting import Sorter, ordinal
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import Index, IndexLike, Position, lane, unflatten
from rabbet.graph import Node, dtypes

_SIDES = 5
"""Of a box as it is kept: its top, left, bottom and right, and its area."""


def _each_that_passes(
    phase: Phase, length: int, lanes: int, test: Callable[[Index], Expr], body: Callable[[Index], None]
) -> None:
    b = phase.builder

    def one_by_one(first: IndexLike, end: IndexLike) -> None:
        with b.loop(first, end) as place, b.when(test(place)):
            body(place)

    with b.loop(length // lanes) as vector, b.when(any_lane(b.let(test(vector * lanes + lane(lanes)).spread(lanes)))):
        one_by_one(vector * lanes, vector * lanes + lanes)
    one_by_one(length - length % lanes, length)


def _fill_from(phase: Phase, line: Position, first: Expr, end: int, value: Expr) -> None:
    b, lanes = phase.builder, phase.writer.lanes("int32")
    start = b.variable(first, 0, end)
    vectors = b.variable((b.size(end) - first) / lanes, 0, end)
    with b.loop(vectors) as vector:
        phase.elements.write((*line, b.variable(b.render(start + vector * lanes), 0, end - lanes) + lane(lanes)), value)
    with b.loop(start + vectors * lanes, end) as place:
        phase.elements.write((*line, place), value)


def write_true_places(writer: Writer) -> None:
    (mask,), (count,) = writer.anchor.inputs, writer.anchor.output.shape
    with writer.phase(1, mask.size) as phase:
        b = phase.builder
        found = b.cell("int64", initial=0)

        def note(place: Index) -> None:
            with b.when(found.get() < b.size(count)):
                phase.elements.write((b.variable(found.get(), 0, count - 1),), b.render(place))
                found.set(found.get() + 1)

        _each_that_passes(phase, mask.size, writer.lanes("int16"), lambda i: phase.elements.read(mask, (i,)), note)
        _fill_from(phase, (), found.get(), count, literal(0, "int64"))


def suppression_refusal(node: Node) -> str | None:
    odd = [x.dtype.name for x in node.inputs if x.dtype not in (dtypes.float32, dtypes.float64)]
    return f"it suppresses no boxes of {odd[0]}" if odd else None


def write_suppress(writer: Writer) -> None:
    """An item is a line of scores. Its candidates are sorted, and each meets vectors of the boxes kept so far."""
    corners, scores, iou_threshold, score_threshold = writer.anchor.inputs
    (*lines, length), most, dtype = scores.shape, writer.anchor.output.shape[-1], corners.dtype.name
    lanes = writer.lanes(dtype)
    sorter = Sorter.of(writer, length, scores.dtype.itemsize)
    kept = writer.scratch("kept", dtype, _SIDES * (most + lanes), per_thread=True)
    with writer.phase(writer.anchor.output.size // most, 4 * scores.size) as phase:
        b, read, line = phase.builder, phase.elements.read, unflatten(phase.item, lines)
        floor, limit = read(score_threshold, ()), read(iou_threshold, ())
        candidates, count = b.cell("int64", initial=0), b.cell("int64", initial=0)

        def note(place: Index) -> None:
            key = ordinal(phase, read(scores, (*line, place))).negated()
            sorter.put(phase, b.variable(candidates.get(), 0, length), key, b.render(place))
            candidates.set(candidates.get() + 1)

        _each_that_passes(phase, length, lanes, lambda place: read(scores, (*line, place)) > floor, note)
        place_of = sorter.sort(phase, total := b.variable(candidates.get(), 0, length))
        with b.loop(total) as number, b.when(count.get() < b.size(most)):
            place = b.variable(place_of(number), 0, length - 1)
            box = _sides(phase, [read(corners, (*line, place, Index(side))) for side in range(4)])
            slot = b.variable(count.get(), 0, most - 1)
            with b.when(_overlaps_none(phase, box, kept, slot, limit, lanes)):
                block, within = divmod(slot, lanes)
                for side, value in enumerate(box):
                    phase.store(kept, (block * _SIDES + side) * lanes + within, value)
                phase.elements.write((*line, slot), b.render(place).astype("int32"))
                count.set(count.get() + 1)
        _fill_from(phase, line, count.get(), most, literal(-1, "int32"))


def _sides(phase: Phase, corners: list[Expr]) -> list[Expr]:
    math = phase.math
    top, left, bottom, right = (
        math.let(pick(corners[n], corners[n + 2])) for pick in (math.minimum, math.maximum) for n in (0, 1)
    )
    return [top, left, bottom, right, math.let(math.rounded_product(bottom - top, right - left))]


def _overlaps_none(phase: Phase, box: list[Expr], kept: Memory, count: Index, limit: Expr, lanes: int) -> Expr:
    b, let = phase.builder, phase.builder.let
    done, is_free = b.cell("int64", initial=0), b.cell("int64", initial=1)
    more = b.cell("int64", initial=b.render(count))
    with b.repeat(more):
        first = b.variable(done.get(), 0, count.high)
        other = [phase.load(kept, first * _SIDES + side * lanes + lane(lanes)) for side in range(_SIDES)]
        height, width = (
            let(let(let(other[n + 2].at_most(box[n + 2])) - let(other[n].at_least(box[n]))).at_least(0)) for n in (0, 1)
        )
        shared = let(phase.math.rounded_product(height, width))
        overlap = select((other[4] > 0) & (box[4] > 0), shared / (other[4] + box[4] - shared), 0)
        is_used = b.render(lane(lanes)).astype("int32") < (b.render(count) - done.get()).astype("int32")
        is_free.set(select(any_lane(let(is_used & (overlap > limit))), literal(0, "int64"), 1))
        done.set(done.get() + lanes)
        more.set(select(done.get() < b.render(count), is_free.get(), 0))
    return is_free.get().astype("bool")
