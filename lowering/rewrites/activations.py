"""Recognising activation functions that an exporter spelt out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from rabbet.frontend import composites as c
from rabbet.frontend import nn
from rabbet.frontend.array import Array
from rabbet.graph import Node, Op, Value, dtypes
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, scalar, scaling

Polynomial = dict[tuple[int, ...], float]
"""Coefficients, by the power of each variable."""

_DEPTH = 6
"""No spelling of GELU nests its arithmetic deeper."""

_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS: dict[Op, Polynomial] = {
    e.erf: {(1,): math.sqrt(0.5)},
    e.tanh: {(1,): _TANH_SCALE, (3,): _TANH_SCALE * 0.044715},
}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
"""In `x` and the curve, which is the erf or the tanh."""


def _polynomial(value: Value, variables: Sequence[Value], depth: int = _DEPTH) -> Polynomial | None:
    """A value multiplied out, if it is made of nothing but the variables and numbers."""
    if value in variables:
        return {tuple(int(value is variable) for variable in variables): 1.0}
    if value.is_constant:
        number = scalar(value)
        return None if number is None else {(0,) * len(variables): number}
    if found := scaling(value):
        inner = _polynomial(found[0], variables, depth - 1) if depth else None
        return inner and {powers: factor * found[1] for powers, factor in inner.items()}
    if not depth or (node := value.made_by(e.add) or value.made_by(e.multiply)) is None:
        return None
    if not (left := _polynomial(node.inputs[0], variables, depth - 1)):
        return None
    if not (right := _polynomial(node.inputs[1], variables, depth - 1)):
        return None
    result: Polynomial = defaultdict(float)
    if node.op is e.add:
        for powers, factor in (*left.items(), *right.items()):
            result[powers] += factor
    else:
        for (first, a), (second, b) in product(left.items(), right.items()):
            result[tuple(m + n for m, n in zip(first, second, strict=True))] += a * b
    return result


def _equals(value: Value, variables: Sequence[Value], wanted: Polynomial) -> bool:
    """Whether a value is this polynomial, but for the rounding of its coefficients."""
    found, tolerance = _polynomial(value, variables), 1e-6 if value.dtype.itemsize >= 4 else 4e-3
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], factor, rel_tol=tolerance) for powers, factor in wanted.items())


def _terms(value: Value) -> Iterator[Value]:
    """A value and those that it is a sum or a product of, nearest first."""
    level = [value]
    for _ in range(_DEPTH):
        yield from level
        nodes = [x.node for x in level if x.node and x.node.op in (e.add, e.multiply, e.divide)]
        level = list(dict.fromkeys(x for node in nodes for x in node.inputs if not x.is_constant))


@rule(e.erf, e.tanh)
def recognize_gelu(node: Node, editor: Editor) -> dict[Value, Value] | None:
    (argument,), curve = node.inputs, node.output
    # Double precision would notice coefficients that were rounded to single.
    if not dtypes.is_float(curve.dtype) or curve.dtype == dtypes.float64:
        return None
    if (x := next((x for x in _terms(argument) if _equals(argument, [x], _GELU_ARGUMENTS[node.op])), None)) is None:
        return None
    result = curve
    for _ in range(_DEPTH):
        if not editor.is_private(result) or (reader := editor.readers(result)[0]).op not in (
            e.add,
            e.multiply,
            e.divide,
        ):
            break
        result = reader.output
        if _equals(result, [x, curve], _GELU):
            return {result: nn.gelu(Array(x), approximate=node.op is e.tanh).value}
    return None


@rule(e.multiply)
def recognize_silu(node: Node, editor: Editor) -> Value | None:
    for x, gate in either_order(node):
        if (sigmoid := editor.private(gate, c.sigmoid)) and sigmoid.inputs[0] is x:
            return nn.silu(Array(x)).value
    return None


RULES = (recognize_gelu, recognize_silu)
