"""The schedule of sketches without an anchor. Memory bounds them, so what counts is wide, coalesced accesses."""

from functools import partial
from itertools import accumulate, product
from math import gcd, prod

from rabbet.backends.tvm.gpu.codegen.writer import Writer, last_long_axis, positions_in
from rabbet.backends.tvm.index import unflatten
from rabbet.graph import Kind, Node
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide, estimate, is_open, known_divisor

# A last axis up to this long, such as an image's colours, is unrolled whole.
_SHORT_AXIS = 8
_PATCH, _WARP = 8, 32


def write_elementwise(writer: Writer) -> None:
    shape = writer.sketch.output.shape
    last = last_long_axis(shape)
    if last >= 0 and possibly(shape[last] > _SHORT_AXIS) and (across := _axis_of_reading(writer, last)) is not None:
        _write_transposed(writer, across, last)
    elif concat := _outer_concat(writer):
        _write_by_parts(writer, concat)
    else:
        _write_in_order(writer, shape[last] if last >= 0 else 1)


def _write_in_order(writer: Writer, row: int) -> None:
    """Each thread takes a vector of the output. Where it can, a vector holds whole rows or lies within one."""
    output = writer.sketch.output
    vector = writer.vector_width(output.size, output.size)
    if not is_open(row) and row <= _SHORT_AXIS:
        vector = row * gcd(known_divisor(output.size // row), vector // gcd(vector, row))
    with writer.each_thread(output.size // vector) as number:
        for step in range(vector):
            writer.write(unflatten(number * vector + step, output.shape))


def _outer_concat(writer: Writer) -> Node | None:
    """A concatenation of many rows whose positions are the output's."""
    graph = writer.sketch.graph
    aligned = set(graph.outputs)
    for node in reversed(graph.nodes) if not graph.symbols else ():
        if node.output in aligned and node.op is p.concat:
            return node if prod(node.output.shape[: node.attrs.axis]) >= _WARP else None
        if node.output in aligned and node.op.kind is Kind.ELEMENTWISE:
            aligned.update(x for x in node.inputs if x.shape == node.output.shape)
    return None


def _write_by_parts(writer: Writer, concat: Node) -> None:
    """Each warp works within one part, and so has no other part's loads to skip. Its neighbours take the same rows."""
    builder, output, axis = writer.builder, writer.sketch.output, concat.attrs.axis
    rows, lengths = prod(output.shape[:axis]), [prod(x.shape[axis:]) for x in concat.inputs if x.size]
    widest = writer.vector_width(output.size, output.size)
    vector = gcd(widest, *lengths)
    # Where vectors have to be short, a thread takes one in each of several rows.
    height, starts = gcd(widest // vector, rows), [0, *accumulate(n // vector for n in lengths)]

    def write_parts(first: int, end: int) -> None:
        if end - first > 1:
            middle = (first + end) // 2
            halves = partial(write_parts, first, middle), partial(write_parts, middle, end)
            builder.branch(builder.less(warp, starts[middle]), *halves)
            return
        count = starts[end] - starts[first]
        row, place = divmod(builder.variable(builder.render(warp - starts[first]), 0, count - 1) * _WARP + lane, count)
        with builder.below(band * _WARP + row, rows // height) as row, builder.vectorized_stores():
            for down, step in product(range(height), range(vector)):
                within = unflatten((place + starts[first]) * vector + step, output.shape[axis:])
                writer.write((*unflatten(row * height + down, output.shape[:axis]), *within))

    counts = ceil_divide(rows // height, _WARP), starts[-1], _WARP
    with writer.each_thread(prod(counts)) as number:
        band, warp, lane = unflatten(number, counts)
        write_parts(0, len(lengths))


def _axis_of_reading(writer: Writer, last: int) -> int | None:
    """The output's axis along which a large input is contiguous, if that is not its last one."""
    builder, output = writer.builder, writer.sketch.output
    position = tuple(map(builder.anywhere, output.shape))
    for memory, index in builder.loads_of(lambda: writer.read(output, position)):
        steps = [next((index.terms.get(atom) for atom in along.terms), None) for along in position]
        if estimate(memory.size) * 2 >= estimate(output.size) and 1 in steps and steps[last] not in (1, None):
            return steps.index(1)
    return None


def _write_transposed(writer: Writer, across: int, last: int) -> None:
    """Each thread turns a small square over in its registers.

    Neighbouring threads form a patch of such squares, so a warp uses whole sectors both as it reads and as it writes.
    """
    builder, output = writer.builder, writer.sketch.output
    tile, patch = [1] * output.ndim, [1] * output.ndim
    for axis in (across, last):
        tile[axis] = writer.vector_width(output.shape[axis], output.size // 4)
        patch[axis] = _PATCH if is_open(output.shape[axis]) else min(_PATCH, output.shape[axis] // tile[axis])
    counts = [extent // size for extent, size in zip(output.shape, tile, strict=True)]
    patches = [ceil_divide(count, size) for count, size in zip(counts, patch, strict=True)]
    with writer.each_thread(prod(patches) * prod(patch)) as number:
        outer, inner = divmod(number, prod(patch))
        which = [
            i * size + j for i, size, j in zip(unflatten(outer, patches), patch, unflatten(inner, patch), strict=True)
        ]
        with (
            builder.below(which[across], counts[across]) as which[across],
            builder.below(which[last], counts[last]) as which[last],
            builder.vectorized_stores(),
        ):
            for position in positions_in(which, tuple(tile)):
                writer.write(position)
