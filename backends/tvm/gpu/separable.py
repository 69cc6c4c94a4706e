"""A depthwise convolution and the pointwise one after it as one kernel, where a launch costs more than that adds.

The product computes each element of its left operand as it fetches it, once for each block of columns.
"""

from collections import Counter
from collections.abc import Sequence
from math import prod

from rabbet.backends.tvm.gpu.schedules.table import on_tensor_cores, takes_mma
from rabbet.backends.tvm.gpu.schedules.tilings import Problem, is_depthwise, is_tiled, tilings
from rabbet.backends.tvm.gpu.target import Target
from rabbet.graph import Value
from rabbet.lowering.sketches import Sketch

# The taps and the nodes are written out for each element that a thread fetches.
_MOST_TAPS, _MOST_NODES = 25, 48


def join_separable(sketches: Sequence[Sketch], outputs: Sequence[Value], target: Target) -> list[Sketch]:
    readers = Counter([*outputs, *(x for sketch in sketches for x in sketch.graph.inputs)])
    made: dict[Value, Sketch] = {}
    for sketch in sketches:
        if (x := _read_once(sketch, target)) in made and readers[x] == 1 and _is_light(made[x]):
            joined = sketch.absorbing(made[x])
            if _cycles(joined, target) <= _cycles(sketch, target) + target.launch_cycles:
                sketch = joined
                del made[x]
        made[sketch.output] = sketch
    return list(made.values())


def _read_once(sketch: Sketch, target: Target) -> Value | None:
    """The left operand of a tiled product that has one place for each of its elements, if nothing else reads it."""
    node = sketch.anchor
    if node is None or not is_tiled(node) or on_tensor_cores(sketch, target) or takes_mma(sketch, target):
        return None
    if sketch.graph.symbols:
        # Joining pays only for small images.
        return None
    x, problem = node.inputs[0], Problem.of(node)
    is_alone = sum(x is operand for reader in sketch.graph.nodes for operand in reader.inputs) == 1
    return x if is_alone and problem.batch == 1 and problem.depth == x.shape[-1] else None


def _is_light(sketch: Sketch) -> bool:
    if sketch.anchor is None or not is_depthwise(sketch.anchor) or sketch.graph.symbols:
        return False
    return prod(sketch.anchor.inputs[1].shape[:-2]) <= _MOST_TAPS and len(sketch.graph.nodes) <= _MOST_NODES


def _cycles(sketch: Sketch, target: Target) -> float:
    problem = Problem.within(sketch)
    return tilings(problem, target)[0].cycles(problem, target)
