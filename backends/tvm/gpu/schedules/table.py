"""Which schedule writes which anchor, and the tilings that it may be given. TVM is imported when one is wanted."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cache
from math import prod
from typing import Any

from rabbet.backends.tvm.fusing import Schedule, update_reads
from rabbet.backends.tvm.gpu import streaming
from rabbet.backends.tvm.gpu.schedules import tensor_cores
from rabbet.backends.tvm.gpu.schedules.mma import tilings as mma
from rabbet.backends.tvm.gpu.schedules.tilings import Problem, is_depthwise, is_tiled, tilings, window_tiles
from rabbet.backends.tvm.gpu.target import Function, Target
from rabbet.backends.tvm.search import Nest
from rabbet.frontend import composites as c
from rabbet.graph import Node, Op, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.lowering.backend import Choice
from rabbet.lowering.contraction import CONVOLUTIONS, MATMULS
from rabbet.lowering.sketches import Reads, Sketch
from rabbet.lowering.storage import COMPRESSED

NARROW = 2**29
"""Below this many elements, indices are 32 bits. They run past a tensor's end, by padding and by whole tiles, before
they are found to be outside it."""


TUNED = (*CONVOLUTIONS, *MATMULS, p.window_reduce, c.attention)
"""The anchors whose kernels can be built in several ways."""


def _views(node: Node, position: int) -> Reads:
    return Reads.STORED if tensor_cores.takes(node) else Reads.VIEW


def on_tensor_cores(sketch: Sketch, target: Target) -> bool:
    return target.tensor_cores and sketch.anchor is not None and tensor_cores.takes(sketch.anchor)


def takes_mma(sketch: Sketch, target: Target) -> bool:
    return target.tensor_cores and sketch.anchor is not None and not sketch.graph.symbols and mma.takes(sketch.anchor)


def mma_tiling(choice: Choice | None) -> mma.MmaTiling | None:
    return mma.MmaTiling(**choice) if choice and "warp_rows" in choice else None


def _window_reads(node: Node, position: int) -> Reads:
    return Reads.ANYTHING if provably(prod(node.attrs.window) <= 4 * prod(node.attrs.strides)) else Reads.VIEW


def _needs_floats(node: Node) -> str | None:
    return None if dtypes.is_float(node.inputs[0].dtype) else "it is not of floats"


@cache
def schedules() -> Mapping[Op, Schedule[Any]]:
    from rabbet.backends.tvm.gpu.schedules import attention, matvec, products, reductions, scatter, windows

    def write_conv(writer: Any) -> None:
        (windows.write_depthwise if is_depthwise(writer.anchor) else products.write_conv)(writer)

    return {
        p.reduce: Schedule(reductions.write_reduce),
        p.arg_reduce: Schedule(reductions.write_arg_reduce),
        c.softmax: Schedule(reductions.write_softmax, refusal=_needs_floats),
        c.layer_norm: Schedule(reductions.write_layer_norm, refusal=_needs_floats),
        c.rms_norm: Schedule(reductions.write_rms_norm, refusal=_needs_floats),
        c.group_norm: Schedule(reductions.write_group_norm, refusal=reductions.group_norm_refusal),
        c.attention: Schedule(attention.write_attention, attention.reads, attention.refusal),
        c.update_slice: Schedule(scatter.write_update_slice, update_reads),
        **dict.fromkeys(COMPRESSED, Schedule(matvec.write_matvec, streaming.reads, streaming.refusal)),
        p.scatter: Schedule(scatter.write_scatter, scatter.reads, scatter.refusal),
        p.window_reduce: Schedule(windows.write_window_reduce, _window_reads),
        **dict.fromkeys(CONVOLUTIONS, Schedule(write_conv, _views)),
        **dict.fromkeys(MATMULS, Schedule(products.write_matmul, _views)),
    }


def reach(sketch: Sketch) -> int:
    """A size that none of the numbers which a sketch's kernel indexes with is above."""
    nodes = sketch.graph.nodes
    sizes = [x.size for x in (*sketch.graph.operands, *(node.output for node in nodes))]
    if not sketch.graph.symbols:
        return max(sizes)
    sizes += [abs(n) for node in nodes for name in ("sizes", "steps") for n in vars(node.attrs).get(name, ())]
    return dims.total(dict.fromkeys(sizes))


def write_function(
    sketch: Sketch, target: Target, choice: Choice | None = None, *, narrow: bool | None = None
) -> Function:
    """A sketch's kernel as source, which takes no device. A product is tiled as `choice` says, or as seems best.

    Its indices are `narrow` if `reach` is sure to be below `NARROW`, unless the caller says.
    """
    from rabbet.backends.tvm.gpu.codegen.source import generate
    from rabbet.backends.tvm.gpu.codegen.writer import Writer
    from rabbet.backends.tvm.gpu.schedules.elementwise import write_elementwise
    from rabbet.backends.tvm.gpu.schedules.mma import products as mma_products

    narrow = dims.upper_bound(reach(sketch)) < NARROW if narrow is None else narrow
    writer = Writer(sketch, target, choice or next(choices(sketch, target), None), "int32" if narrow else "int64")
    write = schedules()[sketch.anchor.op].write if sketch.anchor else write_elementwise
    if on_tensor_cores(sketch, target):
        write = tensor_cores.write
    elif mma_tiling(writer.choice):
        write = mma_products.write
    write(writer)
    return generate(writer)


def choices(sketch: Sketch, target: Target, results: int = 0) -> Iterator[Choice]:
    """The ways to build a sketch's kernel, likeliest first; none if there is only one.

    Where sizes are open, they are ranked for a call with about so many results.
    """
    if sketch.anchor is not None and takes_mma(sketch, target):
        yield from map(asdict, mma.tilings(mma.Gemm.of(sketch.anchor), target))
    if sketch.anchor is not None and is_tiled(sketch.anchor):
        ways = tensor_cores.warp_tilings if on_tensor_cores(sketch, target) else tilings
        yield from map(asdict, ways(Problem.within(sketch).typical(results), target))
    elif sketch.anchor is not None and sketch.anchor.op in TUNED and not sketch.graph.symbols:
        # The schedule's own rule comes first.
        yield {}
        if sketch.anchor.op is c.attention:
            yield from ({"splits": count} for count in (1, 2, 4) if target.clusters)
            yield from ({"warps": count} for count in (2, 1, 8)[: 3 if sketch.anchor.output.dtype.itemsize == 2 else 2])
        else:
            yield from ({"tile": list(tile)} for tile in window_tiles(sketch.anchor.output.shape))


def search_nest(sketch: Sketch, target: Target) -> Nest | None:
    """The loop nest that MetaSchedule could schedule in a sketch's kernel, if there is one."""
    if sketch.anchor is None or not is_tiled(sketch.anchor) or on_tensor_cores(sketch, target):
        return None
    return Problem.of(sketch.anchor).nest(target)
