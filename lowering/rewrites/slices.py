"""Computing only the rows that are used, such as the one token that a transformer's classifier reads."""

from collections.abc import Callable, Mapping
from math import prod

from rabbet.frontend import composites as c
from rabbet.frontend.xp.operands import Span, windowed
from rabbet.graph import Kind, Node, Op, Value, attributes
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.reshapes import blocks

Cuts = Mapping[int, Span]
"""The indices that are kept, along each axis that loses some."""

_WORTH_IT = 4
"""A slice may come between an anchor and its epilogue, so it must save most of the work."""


def _cut(value: Value, cuts: Cuts) -> Value:
    """A value sliced along those of the axes that it does not stretch along."""
    return windowed(
        value, [cuts[axis] if axis in cuts and n != 1 else Span(0, n) for axis, n in enumerate(value.shape)]
    )


def _by_element(node: Node, cuts: Cuts) -> Value | None:
    return node.rebuild([_cut(x, cuts) for x in node.inputs])[0]


def _matmul(node: Node, cuts: Cuts) -> Value | None:
    x, weights = node.inputs
    return node.rebuild([_cut(x, cuts), weights])[0] if prod(weights.shape[:-2]) == 1 else None


def _attention(node: Node, cuts: Cuts) -> Value | None:
    query, key, value, *others = node.inputs
    if cuts.keys() != {1}:
        return None
    # The bias and the band have their queries just before their last axes.
    others = [_cut(x, {x.ndim - 2: cuts[1]}) if x.ndim > 2 else x for x in others]
    return node.rebuild([_cut(query, cuts), key, value, *others])[0]


def _reshape(node: Node, cuts: Cuts) -> Value | None:
    (x,), shape = node.inputs, node.output.shape
    sources = {
        new[0]: old[0] for old, new in blocks(x.shape, shape) if len(old) == 1 and x.shape[old[0]] == shape[new[0]]
    }
    if not cuts.keys() <= sources.keys():
        return None
    part = _cut(x, {sources[axis]: kept for axis, kept in cuts.items()})
    return node.rebuild([part], shape=tuple(cuts.get(axis, Span(0, n)).length for axis, n in enumerate(shape)))[0]


# How a node is computed for only some rows. The last axis is never cut.
_PART_OF: dict[Op | Kind, Callable[[Node, Cuts], Value | None]] = {
    Kind.ELEMENTWISE: _by_element,
    c.layer_norm: _by_element,
    c.rms_norm: _by_element,
    c.blockwise_matmul: lambda node, cuts: node.rebuild([_cut(node.inputs[0], cuts), *node.inputs[1:]])[0],
    p.matmul: _matmul,
    c.attention: _attention,
    p.reshape: _reshape,
}


@rule(p.slice)
def slice_before_computing(node: Node[attributes.Slice], editor: Editor) -> Value | None:
    (x,) = node.inputs
    if (
        x.node is None
        or len(x.node.outputs) > 1
        or not editor.is_private(x)
        or estimate(node.output.size) * _WORTH_IT > estimate(x.size)
    ):
        return None
    kept = map(Span, node.attrs.starts, node.output.shape, node.attrs.steps)
    cuts = {axis: indices for axis, indices in enumerate(kept) if indices != Span(0, x.shape[axis])}
    part_of = _PART_OF.get(x.node.op) or _PART_OF.get(x.node.op.kind)
    return part_of(x.node, cuts) if part_of and x.ndim - 1 not in cuts else None


RULES = (slice_before_computing,)
