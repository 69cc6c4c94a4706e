"""Long reductions with few results, in two steps. A device gives each result to a few of its many processors."""

from math import prod

from rabbet.graph import Graph, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dims import estimate, is_open
from rabbet.graph.primitives.movement import replaced
from rabbet.lowering.transform import transform

_FEW_RESULTS, _LONG = 8, 2**19
# How many elements each result of the first step has.
_SHORTEST, _LONGEST = 2**8, 2**14


def split_long_reductions(graph: Graph) -> Graph:
    """Such as the extremes of a whole tensor, which a dynamic quantiser finds. Open sizes may turn out long."""
    return transform(graph, _in_two_steps)


def _in_two_steps(node: Node) -> list[Value] | None:
    if node.op is not p.reduce or not provably(node.output.size <= _FEW_RESULTS):
        return None
    (x,), reducer, outer = node.inputs, node.attrs.reducer, sorted(node.attrs.axes)
    # The first step's results would be rounded to halves.
    is_rounded = x.dtype in dtypes.HALVES and reducer in ("sum", "prod")
    if is_rounded or not outer or not (is_open(x.size) or x.size >= _LONG * node.output.size > 0):
        return None
    inner = [outer.pop()]
    while outer and estimate(prod(x.shape[axis] for axis in inner)) < _SHORTEST:
        inner.insert(0, outer.pop())
    axis, shape = inner[0], x.shape
    piece, rest = shape[axis], estimate(prod(shape[axis] for axis in inner[1:]))
    if not is_open(piece) and piece * rest > _LONGEST:
        piece = next((n for n in range(_LONGEST // rest, _SHORTEST // rest, -1) if piece % n == 0), piece)
    pieces = 1 if is_open(piece) or not piece else shape[axis] // piece
    if provably(pieces * prod(shape[axis] for axis in outer) == 1):
        return None
    cut = p.reshape(x, shape=(*shape[:axis], pieces, piece, *shape[axis + 1 :]))
    parts = p.reduce(cut, reducer=reducer, axes=tuple(axis + 1 for axis in inner))
    kept = tuple(1 if axis in inner else extent for axis, extent in enumerate(shape))
    return list(node.rebuild([p.reshape(parts, shape=replaced(kept, axis, pieces))]))
