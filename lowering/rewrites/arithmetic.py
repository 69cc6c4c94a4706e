"""Rules that drop or cheapen arithmetic. They hold for NaN, infinities and the sign of zero."""

import math
from collections.abc import Callable

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Kind, Node, Value, attributes, constant, dtypes, shape_arithmetic
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dtypes import Category
from rabbet.graph.primitives import elementwise as e
from rabbet.graph.primitives.reductions import identity
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, known, scalar, stretched_to, unstretched


@rule(Kind.ELEMENTWISE)
def drop_broadcasts(node: Node, editor: Editor) -> list[Value] | None:
    """Elementwise nodes stretch their operands by themselves."""
    operands = tuple(map(unstretched, node.inputs))
    if operands == node.inputs:
        return None
    return [stretched_to(new, old.shape) for new, old in zip(node.rebuild(operands), node.outputs, strict=True)]


# For each operator, the operand that changes nothing, and whether it may come first. -0.0 + 0.0 is 0.0.
_NEUTRAL = {e.add: (-0.0, True), e.subtract: (0.0, False), e.multiply: (1.0, True), e.divide: (1.0, False)}


@rule(*_NEUTRAL)
def drop_neutral_operand(node: Node, editor: Editor) -> Value | None:
    neutral, commutes = _NEUTRAL[node.op]  # type: ignore[index]
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        number = scalar(other)
        same_float = isinstance(number, float) and math.copysign(1, number) == math.copysign(1, neutral)
        if number == neutral and (same_float or isinstance(number, int)):
            return stretched_to(x, node.output.shape)
    return None


@rule(p.where)
def drop_decided_where(node: Node, editor: Editor) -> Value | None:
    condition, x, y = node.inputs
    if (data := known(condition)) is None or data.any() != data.all():
        return None
    return stretched_to(x if data.all() else y, node.output.shape)


@rule(e.bitwise_and)
def drop_true_operand(node: Node, editor: Editor) -> Value | None:
    for x, other in either_order(node) if node.output.dtype == dtypes.bool_ else ():
        if (data := known(other)) is not None and data.all():
            return stretched_to(x, node.output.shape)
    return None


@rule(p.cast, p.bitcast)
def drop_idle_cast(node: Node, editor: Editor) -> Value | None:
    return node.inputs[0] if node.inputs[0].dtype == node.output.dtype else None


@rule(p.cast)
def skip_widening_cast(node: Node[attributes.ToDType], editor: Editor) -> Value | None:
    """A cast that keeps every number, and its family, makes no difference to the next cast."""
    if (inner := node.inputs[0].made_by(p.cast)) is None:
        return None
    narrow, wide, final = inner.inputs[0].dtype, inner.output.dtype, node.output.dtype
    if Category.STORAGE in map(dtypes.category, (narrow, wide, final)) or not np.can_cast(narrow, wide):
        return None
    alike = any(dtypes.category(narrow) | dtypes.category(wide) in family for family in (Category.BITS, Category.FLOAT))
    return p.cast(inner.inputs[0], dtype=final) if alike else None


@rule(p.reduce)
def drop_idle_reduce(node: Node[attributes.Reduce], editor: Editor) -> Value | None:
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


@rule(p.matmul, p.conv, p.reduce, p.window_reduce)
def sum_of_nothing(node: Node, editor: Editor) -> Value | None:
    if all(x.size for x in node.inputs):
        return None
    y = node.output
    return stretched_to(
        constant(np.full((1,) * y.ndim, identity(node.attrs.get("reducer", "sum"), y.dtype), y.dtype)), y.shape
    )


@rule(e.less, e.less_equal)
def drop_decided_comparison(node: Node, editor: Editor) -> Value | None:
    """Of counters and sizes, such as `arange(n) >= 0`, which would be folded if they were fixed."""
    left, right = map(_span, node.inputs)
    if left is None or right is None:
        return None
    strict = node.op is e.less
    holds, fails = provably(left[1] + strict <= right[0]), provably(left[0] + strict > right[1])
    return (
        stretched_to(constant(np.full((1,) * node.output.ndim, holds)), node.output.shape) if holds or fails else None
    )


def _span(value: Value) -> tuple[int, int] | None:
    """The least and the greatest element of a counter, or of an integer that is the same everywhere."""
    value = reshape.inputs[0] if (reshape := value.made_by(p.reshape)) else value
    if value.dtype != dtypes.int64:
        return None
    if iota := value.made_by(p.iota):
        return 0, value.shape[iota.attrs.axis] - 1
    sizes = shape_arithmetic.to_sizes(value) if value.size == 1 else None
    return None if sizes is None else (sizes.item(), sizes.item())


def _has_no_sign(value: Value, depth: int = 12) -> bool:
    """Whether it is built from squares and positive numbers, as a variance is."""
    if (number := scalar(value)) is not None:
        return bool(number > 0)
    if (node := value.node) is None or value.is_constant or not depth or not dtypes.is_float(value.dtype):
        return False
    if node.op is e.multiply and node.inputs[0] is node.inputs[1]:
        return True
    keeps_sign = node.op in (e.add, e.multiply, e.divide, p.reshape, p.cast) or (
        node.op is p.reduce and node.attrs.reducer == "sum"
    )
    return keeps_sign and all(_has_no_sign(x, depth - 1) for x in node.inputs)


def _root(x: Array) -> Array:
    """As pow has it for -0.0 and -inf. A variance keeps the plain root, by which layer norm is recognised."""
    return xp.sqrt(x) if _has_no_sign(x.value) else abs(xp.sqrt(xp.where(x == -math.inf, math.inf, x)))


_POWERS: dict[float, Callable[[Array], Array]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),
}


@rule(e.pow)
def small_power(node: Node, editor: Editor) -> Value | None:
    x, exponent = node.inputs[0], scalar(node.inputs[1])
    if exponent not in _POWERS or not (dtypes.is_float(x.dtype) or (dtypes.is_integer(x.dtype) and exponent > 0)):
        return None
    return stretched_to(_POWERS[exponent](Array(x)).value, node.output.shape)


RULES = (
    drop_broadcasts,
    drop_neutral_operand,
    drop_decided_where,
    drop_true_operand,
    drop_idle_cast,
    skip_widening_cast,
    drop_idle_reduce,
    sum_of_nothing,
    drop_decided_comparison,
    small_power,
)
