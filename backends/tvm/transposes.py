"""Keeping a large transpose out of an anchor's kernel, which would store the elements one by one.

A kernel without an anchor turns whole squares over, and that saves more than the tensor in between costs.
"""

from collections.abc import Callable, Iterator, Sequence

from rabbet.backends.tvm.index import Index, flatten, unflatten
from rabbet.graph import Graph, Node, Value
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate
from rabbet.lowering.sketches import Sketch

_SHORTEST_SIDE = 16


def split_transposes(sketches: Sequence[Sketch], gains: Callable[[Node], bool]) -> Iterator[Sketch]:
    """Cut each sketch whose anchor `gains` by it before the first node of its epilogue that reads across rows."""
    for sketch in sketches:
        if sketch.anchor is not None and gains(sketch.anchor) and (cut := _before_turning(sketch)) is not None:
            first, second = _part(sketch.graph.inputs, cut), _part((cut, *sketch.graph.inputs), sketch.output)
            if second.anchor is None:
                yield from (first, second)
                continue
        yield sketch


def _before_turning(sketch: Sketch) -> Value | None:
    assert sketch.anchor is not None
    reached, scatters = {sketch.anchor.output}, _scatters(sketch.anchor.output, sketch.epilogue)
    for node in sketch.epilogue:
        beside = Graph(sketch.graph.inputs, tuple(x for x in node.inputs if x not in reached))
        if (scatters and _turns(node)) or any(map(_turns, beside.nodes)):
            return next(x for x in node.inputs if x in reached)
        reached.add(node.output)
    return None


def _scatters(result: Value, epilogue: Sequence[Node]) -> bool:
    """Whether neighbours in a row end up apart. A later transpose may undo an earlier one."""
    offsets = {result: (offset := 1)}
    for node in epilogue:
        offset = next(offsets[x] for x in node.inputs if x in offsets)
        if node.op is p.transpose:
            before, after = (list(map(estimate, x.shape)) for x in (*node.inputs, node.output))
            position = unflatten(Index(offset), before)
            offset = flatten((position[axis] for axis in node.attrs.axes), after).offset
        offsets[node.output] = offset
    return offset != 1


def _turns(node: Node) -> bool:
    if node.op is not p.transpose or node.attrs.axes[-1] == node.output.ndim - 1:
        return False
    return all(estimate(x.shape[-1]) >= _SHORTEST_SIDE for x in (*node.inputs, node.output))


def _part(inputs: Sequence[Value], output: Value) -> Sketch:
    whole = Graph(tuple(inputs), (output,))
    return Sketch(Graph(tuple(x for x in inputs if x in whole.operands), whole.outputs))
