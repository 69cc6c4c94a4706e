"""Which schedule writes the kernel for each anchor."""

from collections.abc import Callable

from rabbet.backends.tvm.cpu.codegen.writer import Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules import (
    attention,
    bands,
    blockwise,
    depthwise,
    norms,
    partial_reductions,
    products,
    ranking,
    reductions,
    selecting,
    sequential,
    windows,
    winograd,
)
from rabbet.backends.tvm.cpu.schedules.dots import integer_refusal
from rabbet.backends.tvm.cpu.schedules.elementwise import write_elementwise
from rabbet.backends.tvm.fusing import Schedule, update_reads
from rabbet.frontend import composites as c
from rabbet.graph import Node, Op, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Choice
from rabbet.lowering.contraction import CONVOLUTIONS
from rabbet.lowering.sketches import Reads, Sketch


def _write_conv(writer: Writer) -> None:
    if writer.sketch.inlined:
        bands.write_expanded_depthwise(writer)
    elif depthwise.is_depthwise(writer.anchor):
        depthwise.write_depthwise(writer)
    elif tiling := winograd.choose_tiling(writer):
        winograd.write_winograd(writer, tiling)
    elif depthwise.has_narrow_groups(writer) and writer.knob("as_depthwise", [True, False]):
        depthwise.write_depthwise(writer)
    else:
        bands.write_conv(writer)


def _product_reads(node: Node, position: int) -> Reads:
    """A product copies its two operands if they need any work; a depthwise convolution reads them where they lie."""
    in_place = position > 1 or (node.op in CONVOLUTIONS and depthwise.is_depthwise(node))
    return Reads.VIEW if in_place else Reads.ANYTHING


def _scatter_reads(node: Node, position: int) -> Reads:
    """Updates that were computed from the operand as they are written would keep it from being changed in place."""
    return Reads.ANYTHING if position == 0 else Reads.VIEW


def _views(node: Node, position: int) -> Reads:
    return Reads.VIEW


def _narrower_only(node: Node) -> str | None:
    return "it is a plain product" if node.inputs[0].dtype == node.inputs[1].dtype else None


def _floats_only(node: Node) -> str | None:
    return None if dtypes.is_float(node.output.dtype) else f"it has no {node.op.name} of {node.output.dtype.name}"


SCHEDULES: dict[Op, Schedule[Callable[[Writer], None]]] = {
    p.conv: Schedule(_write_conv, _product_reads),
    c.integer_conv: Schedule(_write_conv, _product_reads, integer_refusal),
    p.matmul: Schedule(products.write_matmul, _product_reads),
    c.integer_matmul: Schedule(products.write_matmul, _product_reads, integer_refusal),
    c.streamed_matmul: Schedule(products.write_matmul, _product_reads, _narrower_only),
    c.blockwise_matmul: Schedule(blockwise.write_blockwise_matmul, refusal=blockwise.refusal),
    c.attention: Schedule(attention.write_attention, _views, _floats_only),
    c.update_slice: Schedule(sequential.write_update_slice, update_reads),
    c.rms_norm: Schedule(norms.write_rms_norm, refusal=_floats_only),
    p.window_reduce: Schedule(windows.write_pool, _views),
    p.reduce: Schedule(partial_reductions.write_reduce),
    p.arg_reduce: Schedule(reductions.write_arg_reduce),
    p.cumulative: Schedule(sequential.write_cumulative),
    p.scatter: Schedule(sequential.write_scatter, _scatter_reads),
    c.top_places: Schedule(ranking.write_top_places, _views),
    c.true_places: Schedule(selecting.write_true_places, _views),
    c.suppress: Schedule(selecting.write_suppress, _views, selecting.suppression_refusal),
    c.softmax: Schedule(norms.write_softmax, refusal=_floats_only),
    c.layer_norm: Schedule(norms.write_layer_norm, refusal=_floats_only),
}


def write_kernel(sketch: Sketch, machine: Machine, threads: int, choice: Choice) -> Writer:
    writer = Writer(sketch, machine, threads, choice)
    writer.write(SCHEDULES[sketch.anchor.op].write if sketch.anchor else write_elementwise)
    return writer
