"""Rules that take transposes and broadcasts past reshapes, to where they merge: in shuffles and head splits."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import Node, Shape, Value, attributes
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import stretched_to

Axes = tuple[int, ...]


def inverse(axes: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def permuted(items: Sequence[int], axes: Sequence[int]) -> Axes:
    return tuple(items[axis] for axis in axes)


def blocks(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape, cut into the shortest runs of source axes and target axes that hold the same elements.

    Source axes of extent 1 are left out. Those of the target join the run before them; the first run has only those.
    """
    runs: list[tuple[list[int], list[int]]] = [([], [])]
    remaining = [axis for axis, n in enumerate(source) if n != 1]
    # Open sizes have no order, so a run ends where the two sides have the same product so far.
    ends = {prod(source[: axis + 1]): axis for axis in remaining}
    given, is_closed = 1, True
    for axis, n in enumerate(target):
        if n != 1 and is_closed:
            runs.append(([], []))
        given *= n
        runs[-1][1].append(axis)
        if n != 1 and (is_closed := given in ends):
            runs[-1][0].extend(x for x in remaining if x <= ends[given])
            remaining = [x for x in remaining if x > ends[given]]
    runs[-1][0].extend(remaining)
    return runs


def reshape_first(shape: Shape, axes: Axes, target: Shape) -> tuple[Shape, Axes] | None:
    """For transposing a tensor by `axes` and then reshaping it, the reshape and then the transpose that do the same."""
    place = {axis: position for position, axis in enumerate(axis for axis, n in enumerate(shape) if n != 1)}
    runs = [([place[axes[axis]] for axis in old], new) for old, new in blocks(permuted(shape, axes), target)]
    if any(second != first + 1 for old, _ in runs for first, second in pairwise(old)):
        return None  # It merges axes that only the transpose made neighbours.
    order = [axis for _, new in sorted(runs) for axis in new]
    return permuted(target, order), inverse(order)


def transpose_first(shape: Shape, target: Shape, axes: Axes) -> Axes | None:
    """For reshaping a tensor to `target` and then transposing it, the transpose after which only a reshape is left."""
    undone = reshape_first(permuted(target, axes), inverse(axes), shape)
    return undone and inverse(undone[1])


def reshaped_operand(operand: Value, source: Shape, target: Shape) -> Value | None:
    """What stretches to the elements of an operand that is stretched to `source` and then reshaped to `target`."""
    shape = [1] * len(target)
    for old, new in blocks(source, target):
        extent = prod(operand.shape[axis] for axis in old)
        if extent == 1:
            continue
        if extent != prod(source[axis] for axis in old):
            return None
        for axis in new:
            shape[axis] = target[axis]
    return reshaped(operand, tuple(shape))


@rule(p.reshape)
def sink_broadcast_below_reshape(node: Node[attributes.ToShape], editor: Editor) -> Value | None:
    if (broadcast := node.inputs[0].made_by(p.broadcast)) is None:
        return None
    small = reshaped_operand(broadcast.inputs[0], broadcast.output.shape, node.output.shape)
    return None if small is None else stretched_to(small, node.output.shape)


@rule(p.reshape)
def sink_transpose_below_reshape(node: Node[attributes.ToShape], editor: Editor) -> Value | None:
    if (inner := editor.private(node.inputs[0], p.transpose)) is None:
        return None
    (x,) = inner.inputs
    if (swapped := reshape_first(x.shape, inner.attrs.axes, node.output.shape)) is None:
        return None
    return inner.rebuild([reshaped(x, swapped[0])], axes=swapped[1])[0]


@rule(p.transpose)
def merge_transposes_across_reshape(node: Node[attributes.Transpose], editor: Editor) -> Value | None:
    if (reshape := node.inputs[0].made_by(p.reshape)) is None or not (first := reshape.inputs[0].made_by(p.transpose)):
        return None
    if (second := transpose_first(first.output.shape, reshape.output.shape, node.attrs.axes)) is None:
        return None
    return reshaped(p.transpose(first.inputs[0], axes=permuted(first.attrs.axes, second)), node.output.shape)


RULES = (sink_broadcast_below_reshape, sink_transpose_below_reshape, merge_transposes_across_reshape)
