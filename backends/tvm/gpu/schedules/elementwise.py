"""The schedule of sketches without an anchor. Memory bounds them, so what counts is wide, coalesced accesses."""

from math import gcd, prod

from rabbet.backends.tvm.gpu.codegen.writer import Writer, last_long_axis, positions_in
from rabbet.backends.tvm.index import unflatten
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide, estimate, is_open, known_divisor

# A last axis up to this long, such as an image's colours, is unrolled whole.
_SHORT_AXIS = 8
_PATCH = 8


def write_elementwise(writer: Writer) -> None:
    shape = writer.sketch.output.shape
    last = last_long_axis(shape)
    if last >= 0 and possibly(shape[last] > _SHORT_AXIS) and (across := _axis_of_reading(writer, last)) is not None:
        _write_transposed(writer, across, last)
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


def _axis_of_reading(writer: Writer, last: int) -> int | None:
    """The output's axis along which the largest input is contiguous, if that is not its last one."""
    builder, output = writer.builder, writer.sketch.output
    position = tuple(map(builder.anywhere, output.shape))
    loads = builder.loads_of(lambda: writer.read(output, position))
    memory, index = max(loads, key=lambda load: estimate(load[0].size), default=(None, None))
    if memory is None or index is None or estimate(memory.size) * 2 < estimate(output.size):
        return None
    steps = [next((index.terms.get(atom) for atom in along.terms), None) for along in position]
    return steps.index(1) if 1 in steps and steps[last] not in (1, None) else None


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
