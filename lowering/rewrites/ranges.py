"""Range analysis of integer tensors, by which a rule shows that its arithmetic cannot overflow."""

from math import prod
from typing import TypeAlias

from rabbet.frontend import composites as c
from rabbet.frontend import nn  # noqa: F401 (it defines the layers)
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e

Range: TypeAlias = tuple[int, int]


_KEEP_ELEMENTS = (p.reshape, p.transpose, p.broadcast, p.slice, p.gather, p.cast)


def value_range(value: Value, depth: int = 12) -> Range:
    """A lower and an upper bound on an integer tensor's elements: its dtype's, if nothing better is known."""
    if value.is_constant and value.node is None:
        data = value.data
        return (int(data.min()), int(data.max())) if data.size else (0, 0)
    least, greatest = whole = _dtype_range(value)
    found = _result_range(value.node, depth - 1) if value.node is not None and depth else None
    return found if found is not None and least <= found[0] and found[1] <= greatest else whole


def _dtype_range(value: Value) -> Range:
    least, greatest = dtypes.extremes(value.dtype)
    return int(least), int(greatest)


def _result_range(node: Node, depth: int) -> Range | None:
    """The range of a node's result, were its dtype wide enough."""
    if not all(dtypes.is_integer(x.dtype) for x in node.inputs):
        return None
    if node.op in _KEEP_ELEMENTS:
        return value_range(node.inputs[0], depth)
    if node.op in _BINARY:
        return _BINARY[node.op](*(value_range(x, depth) for x in node.inputs))
    if node.op in (p.reduce, p.window_reduce) and node.attrs.reducer == "sum":
        (x,) = node.inputs
        terms = prod(node.attrs.window if node.op is p.window_reduce else [x.shape[i] for i in node.attrs.axes])
        return _product(value_range(x, depth), (0, terms))
    if node.op in (c.integer_conv, c.integer_matmul):
        x, w, x_zero, w_zero = node.inputs
        # The factors are bounded by their dtypes, so that no weight is computed for this.
        factors = (_difference(_dtype_range(v), value_range(zero, depth)) for v, zero in ((x, x_zero), (w, w_zero)))
        return _product(_product(*factors), (0, prod(w.shape[:-1]) if node.op is c.integer_conv else w.shape[-2]))
    return None


def _sum(x: Range, y: Range) -> Range:
    return x[0] + y[0], x[1] + y[1]


def _difference(x: Range, y: Range) -> Range:
    return x[0] - y[1], x[1] - y[0]


def _product(x: Range, y: Range) -> Range:
    corners = [m * n for m in x for n in y]
    return min(corners), max(corners)


_BINARY = {e.add: _sum, e.subtract: _difference, e.multiply: _product}
