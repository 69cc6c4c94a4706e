"""Which schedule writes the kernel for each anchor."""

from collections.abc import Callable

from rabbet.backends.tvm.cpu import attention, lines, ordered, products, ranking, windows, winograd
from rabbet.backends.tvm.cpu.dots import integer_refusal
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.sweep import write_elementwise
from rabbet.backends.tvm.cpu.writer import Writer
from rabbet.backends.tvm.fusing import Schedule
from rabbet.graph import Node, dtypes
from rabbet.lowering.backend import Choice
from rabbet.lowering.sketches import Reads, Sketch


def _write_conv(writer: Writer) -> None:
    if windows.is_depthwise(writer.anchor):
        windows.write_depthwise(writer)
    elif (size := writer.knob("winograd", winograd.tile_sizes(writer))) > 1:
        winograd.write_winograd(writer, size)
    else:
        products.write_conv(writer)


def _product_reads(node: Node, position: int) -> Reads:
    """A product copies its two operands if they need any work; a depthwise convolution reads them where they lie."""
    in_place = position > 1 or ("groups" in node.attrs and windows.is_depthwise(node))
    return Reads.VIEW if in_place else Reads.ANYTHING


def _views(node: Node, position: int) -> Reads:
    return Reads.VIEW


def _floats_only(node: Node) -> str | None:
    return None if dtypes.is_float(node.output.dtype) else f"it has no {node.op.name} of {node.output.dtype.name}"


SCHEDULES: dict[str, Schedule[Callable[[Writer], None]]] = {
    "conv": Schedule(_write_conv, _product_reads),
    "integer_conv": Schedule(_write_conv, _product_reads, integer_refusal),
    "matmul": Schedule(products.write_matmul, _product_reads),
    "integer_matmul": Schedule(products.write_matmul, _product_reads, integer_refusal),
    "attention": Schedule(attention.write_attention, _views, _floats_only),
    "window_reduce": Schedule(windows.write_pool, _views),
    "reduce": Schedule(lines.write_reduce),
    "arg_reduce": Schedule(lines.write_arg_reduce),
    "cumulative": Schedule(ordered.write_cumulative),
    "scatter": Schedule(ordered.write_scatter),
    "top_places": Schedule(ranking.write_top_places, _views, ranking.refusal),
    "softmax": Schedule(lines.write_softmax, refusal=_floats_only),
    "layer_norm": Schedule(lines.write_layer_norm, refusal=_floats_only),
}


def write_kernel(sketch: Sketch, machine: Machine, threads: int, choice: Choice) -> Writer:
    writer = Writer(sketch, machine, threads, choice)
    (SCHEDULES[sketch.anchor.op.name].write if sketch.anchor else write_elementwise)(writer)
    return writer
