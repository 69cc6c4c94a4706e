"""The schedule for pooling. Vectors run along the channels."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.vector_math import any_lane
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.elementwise import sweep
from rabbet.backends.tvm.elements import lanes_of
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import Index, Position
from rabbet.graph import Node
from rabbet.graph.conditions import provably
from rabbet.graph.dims import is_open
from rabbet.graph.primitives.reductions import identity

_MOST_UNROLLED = 9


def write_pool(writer: Writer) -> None:
    node = writer.anchor
    (x,), reducer, window = node.inputs, node.attrs.reducer, node.attrs.window
    dtype = held_as(x.dtype)
    kept, nothing = "uint8" if dtype == "bool" else dtype, literal(identity(reducer, x.dtype), dtype)

    def read(phase: Phase, position: Position, tap: Position) -> Expr:
        geometry = zip(position, node.attrs.strides, tap, node.attrs.dilation, strict=True)
        source, padding = [index * stride + n * gap for index, stride, n, gap in geometry], list(node.attrs.padding)
        for axis, (low, high) in enumerate(padding):
            if (low or high) and not source[axis].varies_by_lane and _may_repeat_edge(node, axis):
                source[axis], padding[axis] = phase.builder.clamp(source[axis] - low, 0, x.shape[axis] - 1), (0, 0)
        return phase.elements.read_padded(x, tuple(source), padding, lambda: nothing).astype(kept)

    def body(phase: Phase, position: Position) -> None:
        if reducer in ("max", "min") and not is_open(*window) and prod(window) <= _MOST_UNROLLED:
            taps = (tuple(map(Index.of, tap)) for tap in np.ndindex(window))
            result = _extreme(phase, reducer, [read(phase, position, tap) for tap in taps])
        else:
            total = phase.builder.cell(kept, lanes_of(position), nothing.astype(kept))
            with phase.builder.loops(window) as tap:
                total.set(phase.math.combine(reducer, total.get(), read(phase, position, tap)))
            result = total.get()
        phase.elements.write(position, result.astype(dtype))

    sweep(writer, node.output.shape, body, effort=prod(window))


def _extreme(phase: Phase, reducer: str, elements: Sequence[Expr]) -> Expr:
    """Keeping a NaN takes four instructions in place of one on x86, so it is done only where the sum shows one."""
    b = phase.builder

    def carefully() -> Expr:
        return reduce(partial(phase.math.combine, reducer), elements)

    if not (elements[0].is_float and phase.writer.machine.is_x86):
        return carefully()
    total, pick = b.let(sum(elements[1:], elements[0])), Expr.at_least if reducer == "max" else Expr.at_most
    quickly = partial(reduce, lambda x, y: b.let(pick(x, y)), elements)
    return b.choose(any_lane(phase.math.isnan(total)), carefully, quickly, total.lanes)


def _may_repeat_edge(node: Node, axis: int) -> bool:
    """Whether the edge can stand in for the padding: it changes no extreme, and lies in every window that has any."""
    attrs, extent = node.attrs, node.inputs[0].shape[axis]
    is_narrow = all(provably(n < attrs.window[axis]) for n in attrs.padding[axis])
    return attrs.reducer in ("max", "min") and attrs.dilation[axis] == 1 and is_narrow and provably(extent > 0)
