"""Which products have so few rows that they only stream their weights, and the norms that they do on their way."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from rabbet.frontend import composites as c
from rabbet.graph import Node, Op, Value, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.sketches import Reads, Sketch
from rabbet.lowering.storage import COMPRESSED

# Each row reads the weights again, from the second-level cache. Past these, a product on tensor cores is quicker.
_MOST_ROWS: dict[Op, int] = {c.streamed_matmul: 2, c.blockwise_matmul: 8}
_DEEPEST, _REPEATED = 2**15, 2**23


def refusal(node: Node) -> str | None:
    x, *weights = node.inputs
    if node.has_open_sizes or prod(x.shape[:-1]) > _MOST_ROWS[node.op]:
        return "it may have many rows"
    if not all(w.is_constant for w in weights) or x.dtype not in (*dtypes.HALVES, dtypes.float32):
        return "it is not of floats and constant weights"
    is_even = node.op is c.blockwise_matmul or x.shape[-1] % 8 == 0
    return None if is_even and x.shape[-1] <= _DEEPEST else f"its depth is not a multiple of 8 up to {_DEEPEST}"


def _is_cheap_to_repeat(node: Node) -> bool:
    """Whether every block may compute the row for itself, in less time than a launch takes."""
    return node.inputs[0].shape[-1] * node.output.size <= _REPEATED


def reads(node: Node, position: int) -> Reads:
    return Reads.ANYTHING if _is_cheap_to_repeat(node) else Reads.VIEW


def by_column(node: Node) -> dict[Value, Value]:
    """Float weights as the kernel reads them, which is also how NVIDIA's libraries are given them."""
    if node.op is not c.streamed_matmul:
        return {}
    weights = node.inputs[1]
    return {weights: p.transpose(p.reshape(weights, shape=weights.shape[-2:]), axes=(1, 0))}


def join_norms(sketches: Sequence[Sketch], outputs: Sequence[Value]) -> list[Sketch]:
    """A block reads a whole row anyway, so it normalises the row itself, and a launch is saved."""
    readers = Counter([*outputs, *(x for sketch in sketches for x in sketch.graph.inputs)])
    made: dict[Value, Sketch] = {}
    for sketch in sketches:
        if (x := _row_read(sketch)) in made and readers[x] == 1 and _is_norm(made[x], sketch):
            sketch = sketch.absorbing(made.pop(x))
        made[sketch.output] = sketch
    return list(made.values())


def _row_read(sketch: Sketch) -> Value | None:
    """The input that a product reads row by row, and in no other way."""
    if sketch.anchor is None or sketch.anchor.op not in COMPRESSED or not _is_cheap_to_repeat(sketch.anchor):
        return None
    x, readers = sketch.anchor.inputs[0], sketch.graph.readers
    while x not in sketch.graph.inputs and len(readers[x]) == 1 and x.node and x.node.op in (p.reshape, p.cast):
        x = x.node.inputs[0]
    return x if len(readers[x]) == 1 else None


def _is_norm(before: Sketch, sketch: Sketch) -> bool:
    if before.anchor is None or sketch.anchor is None or before.anchor.op not in (c.rms_norm, c.layer_norm):
        return False
    is_in_order = all(node.op is not p.transpose for node in before.epilogue)
    return is_in_order and dims.same(before.anchor.output.shape[-1], sketch.anchor.inputs[0].shape[-1])
