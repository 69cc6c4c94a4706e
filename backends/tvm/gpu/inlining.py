"""Computing a cheap tensor again in each kernel that reads it, where that moves fewer bytes than storing it would.

That is how a widening cast reaches its readers, and a squeeze-excite block's scaling the convolution after it.
"""

from collections.abc import Sequence

from rabbet.backends.tvm.gpu.schedules.table import schedules, takes_mma
from rabbet.backends.tvm.gpu.target import Target
from rabbet.graph import Kind, Node, Value, dims
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.sketches import Reads, Sketch

_MOVES = (p.reshape, p.transpose, p.slice, p.concat)
_CHEAP = (*_MOVES, p.broadcast, p.cast, e.add, e.subtract, e.multiply, e.negative, e.maximum, e.minimum)
_MOST_NODES, _MOST_PARTS, _LARGEST_READER = 8, 2, 64
_FEW_CHANNELS = 4


def inline_cheap(sketches: Sequence[Sketch], outputs: Sequence[Value], target: Target) -> list[Sketch]:
    made = {sketch.output: sketch for sketch in sketches}
    for value in reversed(list(made)):
        if value in outputs or not _is_cheap(sketch := made[value]):
            continue
        readers = [x for x in made.values() if value in x.graph.inputs]
        read, written = (sum(dims.estimate(x.type.nbytes) for x in xs) for xs in (sketch.graph.inputs, [value]))
        saves = (len(readers) - 1) * read <= (len(readers) + 1) * written
        if saves and all(_reads_once(reader, value, target) for reader in readers):
            made |= {reader.output: reader.absorbing(sketch) for reader in readers}
            del made[value]
    return list(made.values())


def _is_cheap(sketch: Sketch) -> bool:
    nodes = [node for node in sketch.graph.nodes if node.op is not p.reshape]
    # Only a kernel of its own turns rows into columns with whole sectors on both sides.
    if any(x.op is p.transpose and x.attrs.axes[-1] != x.output.ndim - 1 for x in nodes):
        return False
    return 0 < len(nodes) <= _MOST_NODES and all(x.op in _CHEAP and len(x.inputs) <= _MOST_PARTS for x in nodes)


def _reads_once(sketch: Sketch, value: Value, target: Target) -> bool:
    """Whether a sketch could compute an input where it reads it, and reads each element about once."""
    if sketch.is_view or len(sketch.graph.nodes) > _LARGEST_READER:
        return False
    reached = {value}
    for node in sketch.graph.nodes:
        for position, x in enumerate(node.inputs):
            if x in reached and not _passes(sketch, node, position, target):
                return False
        if node.op.kind is not Kind.ANCHOR and not reached.isdisjoint(node.inputs):
            reached.add(node.output)
    return True


def _passes(sketch: Sketch, node: Node, position: int, target: Target) -> bool:
    if node.op.kind is Kind.ELEMENTWISE:
        return node.inputs[position].shape == node.output.shape
    if node.op.kind is not Kind.ANCHOR:
        return node.op in _MOVES
    if product := Contraction.of(node):
        # Each warp does it again for its own columns and for each tap, which only an image's few channels can afford.
        channels = product.w.shape[-2]
        return takes_mma(sketch, target) and (product.depth == channels or channels <= _FEW_CHANNELS)
    return schedules()[node.op].reads(node, position) is Reads.ANYTHING
