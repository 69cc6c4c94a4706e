"""Keeping a large transpose out of the kernel before it, where that kernel's threads lie along one row each."""

from collections.abc import Iterator, Sequence

from rabbet.backends.tvm.gpu.target import Target
from rabbet.frontend import composites as c
from rabbet.graph import Graph, dims
from rabbet.graph import primitives as p
from rabbet.lowering.sketches import Sketch

# With fewer elements for each multiprocessor, another launch costs more than storing them one by one.
_FEWEST = 4096


def split_transposes(sketches: Sequence[Sketch], target: Target) -> Iterator[Sketch]:
    for sketch in sketches:
        is_by_rows = sketch.anchor is not None and sketch.anchor.op in (c.layer_norm, c.rms_norm, c.softmax)
        last = next((x for x in reversed(sketch.epilogue) if x.op is not p.reshape), None) if is_by_rows else None
        turns = last is not None and last.op is p.transpose and last.attrs.axes[-1] != last.output.ndim - 1
        if last is None or not turns or dims.estimate(sketch.output.size) < _FEWEST * target.units:
            yield sketch
        else:
            yield Sketch(Graph(sketch.graph.inputs, last.inputs))
            yield Sketch(Graph(last.inputs, sketch.graph.outputs))
