"""The versions of a kernel with open sizes. No one schedule suits them all, so a few are written, and a call's sizes
choose: by how much work there is, and by whether 32-bit indices reach."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from rabbet.backends.tvm.gpu.schedules.table import NARROW, choices, reach, write_function
from rabbet.backends.tvm.gpu.schedules.tilings import is_tiled
from rabbet.backends.tvm.gpu.target import Function, Target
from rabbet.frontend import composites as c
from rabbet.graph import Node, dims
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Choice
from rabbet.lowering.sketches import Sketch

# Each class of sizes is the size that its schedule is fitted to, and the greatest that it is used for.
_RESULTS_FOR_A_UNIT = ((128, 512), (2048, 12_000), (65_536, None))
_ROW_LENGTHS = ((1024, 4096), (65_536, None))


def write_versions(sketch: Sketch, target: Target, choice: Choice | None = None) -> list[Function]:
    """For a sketch in symbols of its own, in the order in which their conditions are tried. Fixed sizes have one."""
    if not sketch.graph.symbols:
        return [write_function(sketch, target, choice)]
    classes, room, versions = list(_classes(sketch, target)), NARROW - 1 - reach(sketch), list[Function]()
    for choice, margins in classes if dims.upper_bound(room) >= 0 else ():
        function = write_function(sketch, target, choice, narrow=True)
        arguments = [NARROW + sign * size for size in function.sizes for sign in (1, -1)]
        versions.append(replace(function, conditions=(*margins, room, *arguments)))
    if not versions or any(dims.lower_bound(x) < 0 for x in versions[-1].conditions):
        versions.append(write_function(sketch, target, classes[-1][0], narrow=False))
    return versions


def _classes(sketch: Sketch, target: Target) -> Iterator[tuple[Choice | None, list[int]]]:
    """From small to large, each choice with a size that is negative where a later one is better."""
    anchor = sketch.anchor
    if anchor is not None and is_tiled(anchor):
        measure, unit = anchor.output.size, target.units
        ladder = [(next(choices(sketch, target, n * unit)), most and most * unit) for n, most in _RESULTS_FOR_A_UNIT]
    elif anchor is not None and dims.is_open(measure := _contiguous_row(anchor)):
        ladder = [({"length": n}, most) for n, most in _ROW_LENGTHS]
    else:
        yield None, []
        return
    for (choice, most), (following, _) in zip(ladder, [*ladder[1:], (None, None)], strict=True):
        if most is None or dims.upper_bound(measure) <= most:
            yield choice, []
            return
        if choice != following and dims.lower_bound(measure) <= most:
            yield choice, [most - measure]


def _contiguous_row(node: Node) -> int:
    """How many elements give one result of a reduction along the last axis; 1 for any other node."""
    x = node.inputs[0]
    if node.op is p.reduce:
        axes = node.attrs.axes
    else:
        axes = (
            [node.attrs.axis]
            if node.op in (p.arg_reduce, c.softmax)
            else [x.ndim - 1] * (node.op in (c.layer_norm, c.rms_norm))
        )
    is_last = all(n == 1 for n in x.shape[max(axes, default=0) + 1 :])
    return prod(x.shape[axis] for axis in axes) if is_last else 1
