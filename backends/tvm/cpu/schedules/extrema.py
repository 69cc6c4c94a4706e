"""The least or the greatest element of a whole tensor, as a dynamic quantiser needs it, found by all threads.

Each takes the part that it has most likely just written, and one then combines the parts' results.
"""

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Writer
from rabbet.backends.tvm.cpu.schedules import reductions
from rabbet.backends.tvm.index import ZERO, lane, unflatten
from rabbet.graph import Graph, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dims import ceil_divide, estimate
from rabbet.graph.primitives.reductions import identity

_LEAST_ELEMENTS, _VECTORS = 1 << 14, 4


def write_reduce(writer: Writer) -> None:
    node = writer.anchor
    x, is_whole = node.inputs[0], provably(node.output.size == 1) and node.attrs.reducer in ("max", "min")
    before = Graph(writer.sketch.graph.inputs, (x,))
    is_dense = all(other.op is p.reshape for other in before.nodes)
    if is_whole and is_dense and dtypes.is_float(x.dtype) and estimate(x.size) >= _LEAST_ELEMENTS:
        _write_in_parts(writer)
    else:
        reductions.write_reduce(writer)


def _write_in_parts(writer: Writer) -> None:
    node, parts = writer.anchor, writer.threads
    x, reducer = node.inputs[0], node.attrs.reducer
    dtype, nothing = held_as(x.dtype), identity(reducer, x.dtype)
    lanes = writer.lanes(dtype)
    found, blocks = writer.scratch("extrema", dtype, parts * lanes), x.size // (_VECTORS * lanes)
    with writer.phase(parts, x.size // lanes * 3) as phase:
        b, combine = phase.builder, phase.math.combine
        totals = [b.cell(dtype, lanes, nothing) for _ in range(_VECTORS)]
        with phase.part(phase.item, ceil_divide(blocks, parts), blocks) as (_, block):
            for number, total in enumerate(totals):
                position = unflatten((block * _VECTORS + number) * lanes + lane(lanes), x.shape)
                total.set(combine(reducer, total.get(), phase.elements.read(x, position)))
        for other in totals[1:]:
            totals[0].set(combine(reducer, totals[0].get(), other.get()))
        phase.store(found, phase.item * lanes + lane(lanes), totals[0].get())
    with writer.phase(1, parts + lanes) as phase:
        b, combine = phase.builder, phase.math.combine
        vector, result = b.cell(dtype, lanes, nothing), b.cell(dtype, 1, nothing)
        with b.loop(parts) as part:
            vector.set(combine(reducer, vector.get(), phase.load(found, part * lanes + lane(lanes))))
        for number in range(lanes):
            result.set(combine(reducer, result.get(), vector.get().pick([number])))
        with b.loop(blocks * _VECTORS * lanes, x.size) as place:
            result.set(combine(reducer, result.get(), phase.elements.read(x, unflatten(place, x.shape))))
        phase.elements.write((ZERO,) * node.output.ndim, result.get())
