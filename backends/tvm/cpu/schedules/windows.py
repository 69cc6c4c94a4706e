"""The schedule for pooling. Vectors run along the channels."""

from math import prod

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import literal
from rabbet.backends.tvm.index import Position
from rabbet.graph.primitives.reductions import identity


def write_pool(writer: Writer) -> None:
    node = writer.anchor
    (x,), reducer, window = node.inputs, node.attrs.reducer, node.attrs.window
    dtype = held_as(x.dtype)
    kept = "uint8" if dtype == "bool" else dtype

    def body(phase: Phase, position: Position) -> None:
        nothing = literal(identity(reducer, x.dtype), dtype)
        total = phase.builder.cell(kept, lanes_of(position), nothing.astype(kept))
        with phase.builder.loops(window) as tap:
            geometry = zip(position, node.attrs.strides, tap, node.attrs.dilation, strict=True)
            source = tuple(index * stride + offset * gap for index, stride, offset, gap in geometry)
            element = phase.elements.read_padded(x, source, node.attrs.padding, lambda: nothing)
            total.set(phase.math.combine(reducer, total.get(), element.astype(kept)))
        phase.elements.write(position, total.get().astype(dtype))

    sweep(writer, node.output.shape, body, effort=prod(window))
