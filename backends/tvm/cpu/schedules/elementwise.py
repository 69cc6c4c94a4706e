"""The schedule for work that is independent for each element of a shape.

The leading axes become the items. The trailing ones are merged into one run, which is walked in vectors; a long run is
cut into parts, so that there are items for all threads. Work that transposes is walked in squares instead.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate, pairwise
from math import prod

from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.index import Index, Position, flatten, lane, unflatten
from rabbet.graph import Node, Shape, Value, attributes, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dims import LARGEST, ceil_divide, estimate, is_open, maximum
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.sketches import Sketch

Body = Callable[[Phase, Position], None]
Cuts = Mapping[int, Collection[int]]
"""For some axes, the indices at which a pad or a concatenation changes its source."""

_VECTORS_A_PART = 64
_MOST_CUTS = 64
_WIDEST_SQUARE = 16


def write_elementwise(writer: Writer) -> None:
    output = writer.sketch.output
    if (concat := output.made_by(p.concat)) and is_open(*(x.shape[concat.attrs.axis] for x in concat.inputs)):
        _write_parts(writer, concat)
        return
    fill(writer, output.shape, lambda phase, position: phase.elements.write(position), cuts_of(writer.sketch, output))


def _write_parts(writer: Writer, concat: Node[attributes.Axis]) -> None:
    """Each part of open length is a phase, so that no vector has two sources, and like parts share their code."""
    axis, start = concat.attrs.axis, 0
    for part in concat.inputs:

        def body(phase: Phase, position: Position, part: Value = part, start: int = start) -> None:
            place = (
                *position[:axis],
                position[axis] + phase.builder.variable(phase.argument(start), 0, LARGEST),
                *position[axis + 1 :],
            )
            element = phase.math.storable(phase.elements.read(part, position), part.dtype)
            phase.store(writer.stored(concat.output), flatten(place, concat.output.shape), element)

        with writer.only_if(part.shape[axis] > 0):
            fill(writer, part.shape, body, cuts_of(writer.sketch, part))
        start += part.shape[axis]


def cuts_of(sketch: Sketch, value: Value) -> dict[int, set[int]]:
    """The cuts of those of a sketch's nodes that have the value's shape."""
    cuts: dict[int, set[int]] = defaultdict(set)
    for node in sketch.graph.nodes:
        if node.op is p.concat and node.output.shape == value.shape:
            cuts[node.attrs.axis].update(accumulate(x.shape[node.attrs.axis] for x in node.inputs))
        elif node.op is p.pad and node.output.shape == value.shape:
            for axis, (low, high) in enumerate(node.attrs.padding):
                cuts[axis].update((low, value.shape[axis] - high))
    return cuts


def sketch_lanes(writer: Writer) -> int:
    """As many as fill a register with the sketch's widest type, but 64-bit types take two registers."""
    nodes = writer.sketch.graph.nodes
    # Bytes that choose from a table need not be widened.
    places = {x for node in nodes if node.op is p.gather and node.output.dtype.itemsize == 1 for x in node.inputs[1:]}
    values = (x for node in nodes for x in (*node.inputs, node.output) if not (x in places and x.node in nodes))
    return writer.machine.vector_bytes // min(4, max(dtypes.accumulator(x.dtype).itemsize for x in values))


def fill(writer: Writer, shape: Shape, body: Body, cuts: Cuts | None = None, *, lanes: int = 0) -> None:
    """`sweep`, for a body that only stores what it computes, and so may be called twice for a position."""
    side = min(lanes or sketch_lanes(writer), _WIDEST_SQUARE)
    if (axis := _axis_of_reading(writer, shape, body, side)) is None:
        sweep(writer, shape, body, cuts, lanes=lanes)
    else:
        _sweep_squares(writer, shape, body, axis, side)


def sweep(
    writer: Writer, shape: Shape, body: Body, cuts: Cuts | None = None, *, lanes: int = 0, effort: int = 1
) -> None:
    """Call `body` on vectors of positions that cover the shape. `effort` is how many elements it reads for each."""
    lanes, cuts = lanes or sketch_lanes(writer), cuts or {}
    split = _best_split(writer, shape, body, cuts, lanes)
    runs = runs_between(shape, split, cuts)
    lines, longest = prod(shape[:split]), maximum(*(end - start for start, end in runs)) // lanes
    parts = 1 if estimate(lines) >= 32 else maximum(ceil_divide(longest * estimate(effort), _VECTORS_A_PART), 1)
    work = lines * ceil_divide(prod(shape[split:]), lanes) * effort * (2 + len(writer.sketch.graph.nodes))
    with writer.phase(lines * parts, work) as phase:
        b = phase.builder
        line, part = divmod(phase.item, parts)

        def visit(offset: Index) -> None:
            body(phase, (*unflatten(line, shape[:split]), *unflatten(offset, shape[split:])))

        for start, end in runs:
            whole, rest = divmod(end - start, lanes)
            if is_open(whole) or whole:
                if is_open(parts) or parts > 1:
                    with phase.part(part, ceil_divide(whole, parts), whole) as (_, vector):
                        visit(vector * lanes + lane(lanes) + start)
                else:
                    with b.loop(whole) as vector:
                        visit(vector * lanes + lane(lanes) + start)
            with b.when(b.less(part, 1)):
                for offset in phase.tail(end - rest, rest):
                    visit(offset)


def _axis_of_reading(writer: Writer, shape: Shape, body: Body, lanes: int) -> int | None:
    """The axis along which the body's reads are contiguous, if that is not the last, and both are long enough."""
    nodes = writer.sketch.graph.nodes
    if not shape or estimate(shape[-1]) < lanes or all(x.op is not p.transpose for x in nodes):
        return None
    for axis in (axis for axis in range(len(shape) - 1) if estimate(shape[axis]) >= lanes):
        trial = Phase(Writer(writer.sketch, writer.machine, 1, {}))
        with trial.items(prod(shape)):
            _visit_square(trial, body, unflatten(trial.item, shape), shape, axis, lanes)
        if trial.builder.transposed:
            return axis if min(writer.least(shape[i], lanes) for i in (axis, -1)) >= lanes else None
    return None


def _sweep_squares(writer: Writer, shape: Shape, body: Body, axis: int, lanes: int) -> None:
    """An item is a strip of squares along the last axis, as wide as a cache line along the axis of reading."""
    down, across = (ceil_divide(shape[i], lanes) for i in (axis, -1))
    strip = max(1, _WIDEST_SQUARE // lanes)
    outer = replaced(shape, axis, ceil_divide(down, strip))[:-1]
    with writer.phase(prod(outer), prod(shape) // lanes * (4 + len(writer.sketch.graph.nodes))) as phase:
        place = unflatten(phase.item, outer)
        with phase.builder.loop(across) as column, phase.builder.loop(strip) as square:
            corner = (*place[:axis], place[axis] * strip + square, *place[axis + 1 :], column)
            _visit_square(phase, body, corner, shape, axis, lanes)


def _visit_square(phase: Phase, body: Body, which: Position, shape: Shape, axis: int, lanes: int) -> None:
    top, left = (phase.block_start(which[i], lanes, shape[i]) for i in (axis, -1))
    with phase.builder.across(lanes, [*which, top, left]) as row:
        body(phase, (*which[:axis], top + row, *which[axis + 1 : -1], left + lane(lanes)))


def runs_between(shape: Shape, split: int, cuts: Cuts) -> list[tuple[int, int]]:
    """The merged axes, in pieces within which the first of them crosses no cut."""
    inner, extent = sorted(cuts.get(split, ()), key=lambda cut: (estimate(cut), str(cut))), prod(shape[split:][:1])
    ends = [0]
    for cut in inner if len(inner) <= _MOST_CUTS else ():
        if cut not in (ends[-1], extent) and provably(cut >= ends[-1]) and provably(cut <= extent):
            ends.append(cut)
    return list(pairwise(end * prod(shape[split + 1 :]) for end in (*ends, extent)))


def _best_split(writer: Writer, shape: Shape, body: Body, cuts: Cuts, lanes: int) -> int:
    """The first axis of the run. Merging axes fills the vectors, but may leave their loads no longer contiguous."""
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    if len(axes) <= 1 or (not is_open(shape[axes[-1]]) and shape[axes[-1]] >= 8 * lanes):
        return axes[-1] if axes else 0
    costs = {}
    for split in reversed(axes):
        runs = runs_between(shape, split, cuts)
        lengths = [max(estimate(end - start), 1) for start, end in runs]
        start, end = runs[lengths.index(max(lengths))]
        trial, width = Phase(Writer(writer.sketch, writer.machine, 1, {})), min(lanes, max(lengths))
        with trial.items(prod(shape[:split])), trial.builder.loop((end - start) // width) as vector:
            trailing = unflatten(start + vector * width + lane(width), shape[split:])
            body(trial, (*unflatten(trial.item, shape[:split]), *trailing))
        # An open run ends in single elements.
        vectors = sum(
            -(-n // lanes) + lanes // 2 * is_open((b - a) % lanes) for n, (a, b) in zip(lengths, runs, strict=True)
        )
        costs[split] = (vectors * (4 + trial.builder.scattered) + 6) / sum(lengths)
        if (sum(lengths) >= 8 * lanes and not is_open(prod(shape[split:]))) or costs[split] > min(costs.values()):
            break
    return min(costs, key=lambda split: costs[split])
