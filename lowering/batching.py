"""Applying a graph to each of several sets of inputs at once, as `vmap` does in JAX and PyTorch.

A value that differs from one set to the next gains a leading axis. Weights and what follows from them alone do not.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.xp.operands import reshaped, stretched
from rabbet.graph import Graph, Kind, Node, Op, Value, origin
from rabbet.graph import primitives as p


class _Operand(NamedTuple):
    value: Value
    is_batched: bool

    @property
    def ranked(self) -> Value:
        """With the leading axis, whose extent may be 1."""
        return self.value if self.is_batched else reshaped(self.value, (1, *self.value.shape))

    def whole(self, count: int) -> Value:
        return stretched(self.ranked, (count, *self.ranked.shape[1:]))


def batched(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """The graph's results for inputs that all have one more axis, in front. So do the results."""
    count = inputs[0].shape[0]
    if count == 1:
        results = graph.inline([reshaped(x, x.shape[1:]) for x in inputs])
        return [reshaped(y, (1, *y.shape)) for y in results]

    def visit(node: Node, operands: list[_Operand]) -> list[_Operand]:
        if not any(x.is_batched for x in operands):
            return [_Operand(y, False) for y in node.rebuild([x.value for x in operands])]
        with origin(node.layers):
            rule = _RULES.get(node.op) or _RULES.get(node.op.kind)
            results = (rule and rule(node, operands, count)) or _one_by_one(node, operands, count)
        return [_Operand(y, True) for y in results]

    found = graph.interpret([_Operand(x, True) for x in inputs], visit, lambda value: _Operand(value, False))
    return [y.whole(count) for y in found]


def _one_by_one(node: Node, operands: list[_Operand], count: int) -> Sequence[Value]:
    each = [
        node.rebuild([Array(x.value)[n].value if x.is_batched else x.value for x in operands]) for n in range(count)
    ]
    return [xp.stack(list(map(Array, same))).value for same in zip(*each, strict=True)]


def _stretching(node: Node, operands: list[_Operand], count: int) -> Sequence[Value]:
    return node.rebuild([x.ranked for x in operands])


def _on_first(node: Node, operands: list[_Operand], count: int) -> Sequence[Value] | None:
    """For a node whose other operands are the same for all, and whose attributes only need one more axis."""
    if any(x.is_batched for x in operands[1:]):
        return None
    return node.rebuild([x.value for x in operands], **_with_leading_axis(node, count))


def _with_leading_axis(node: Node, count: int) -> dict[str, Any]:
    leading = {"shape": count, "starts": 0, "steps": 1, "padding": (0, 0)}
    changes = {name: (first, *node.attrs[name]) for name, first in leading.items() if name in node.attrs}
    if "axes" in node.attrs:
        changes["axes"] = (*[0] * (node.op is p.transpose), *(axis + 1 for axis in node.attrs.axes))
    return changes | ({"axis": node.attrs.axis + 1} if "axis" in node.attrs else {})


def _concat(node: Node, operands: list[_Operand], count: int) -> Sequence[Value]:
    return node.rebuild([x.whole(count) for x in operands], **_with_leading_axis(node, count))


def _gather(node: Node, operands: list[_Operand], count: int) -> Sequence[Value] | None:
    x, *indices = operands
    if x.is_batched:
        return _on_first(node, operands, count)
    (found,) = node.rebuild([x.value, *(index.ranked for index in indices)])
    return [xp.moveaxis(Array(found), node.attrs.axis, 0).value]


def _update_slice(node: Node, operands: list[_Operand], count: int) -> Sequence[Value] | None:
    x, new, starts = (operand.whole(count) for operand in operands)
    if prod(starts.shape[1:]) != 1:
        return None
    return node.rebuild([x, new, reshaped(starts, (count,))], axis=node.attrs.axis + 1)


def _attention(node: Node, operands: list[_Operand], count: int) -> Sequence[Value] | None:
    """The new axis takes the place of its own batch, which has to be 1."""
    if node.output.shape[0] != 1 or any(
        x.is_batched and old.ndim < 3 for x, old in zip(operands, node.inputs, strict=True)
    ):
        return None
    merged = [x.whole(count) if number < 3 else x.value for number, x in enumerate(operands)]
    merged = [
        reshaped(x, (x.shape[0], *old.shape[1:])) if x.ndim > old.ndim else x
        for x, old in zip(merged, node.inputs, strict=True)
    ]
    return [reshaped(node.rebuild(merged)[0], (count, *node.output.shape))]


_ON_FIRST = (
    p.reshape, p.transpose, p.broadcast, p.slice, p.pad, p.reduce, p.arg_reduce, p.cumulative,
    c.softmax, c.layer_norm, c.rms_norm, c.group_norm, c.blockwise_matmul,
)  # fmt: skip
_RULES: dict[Op | Kind, Callable[[Node, list[_Operand], int], Sequence[Value] | None]] = {
    **dict.fromkeys(_ON_FIRST, _on_first),
    Kind.ELEMENTWISE: _stretching,
    p.matmul: _stretching,
    p.concat: _concat,
    p.gather: _gather,
    c.update_slice: _update_slice,
    c.attention: _attention,
}
