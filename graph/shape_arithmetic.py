"""Folding the small integer tensors in which models work out shapes, where their elements are open sizes.

Such a tensor is a `sizes` node. An operator whose operands are all those or constants gives another, or a constant, so
Shape, Gather, Concat and Reshape cost nothing at run time. A bool is a size that is 0 or 1.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from rabbet.graph import dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.dtypes import DType, NDArray
from rabbet.graph.ir import Node, Value, constant
from rabbet.graph.ops import Primitive
from rabbet.graph.primitives import elementwise as e

MOST_ELEMENTS = 64
_DTYPES = (dtypes.bool_, dtypes.int32, dtypes.int64)
_LARGEST_EXACT = 2**59
"""A plan's arithmetic on sizes saturates, so larger numbers, such as the end of an endless slice, stay out of it."""


def from_sizes(sizes: Any, dtype: DType = dtypes.int64) -> Value:
    """A tensor of a size, or of nested sequences of them. It is a constant if none is open."""
    elements = np.array(sizes, object)
    flat = tuple(map(dims.as_size, elements.flat))
    if not dims.is_open(*flat):
        return constant(np.array(flat, np.int64).astype(dtype).reshape(elements.shape))
    if dtype not in _DTYPES:
        return p.cast(from_sizes(sizes), dtype=dtype)
    return p.sizes(sizes=flat, shape=elements.shape, dtype=dtype)


def is_small(value: Value) -> bool:
    """Whether a tensor could hold sizes."""
    return value.dtype in _DTYPES and not value.type.is_open and value.size <= MOST_ELEMENTS


def to_sizes(value: Value) -> NDArray | None:
    """The elements of a `sizes` node or of a small constant, as an array of objects; None for any other value."""
    if (node := value.made_by(p.sizes)) is not None:
        return np.array(node.attrs.sizes, object).reshape(value.shape)
    return value.data.astype(np.int64).astype(object) if value.is_constant and is_small(value) else None


def can_evaluate(node: Node) -> bool:
    """Whether a node could be evaluated on sizes, if its operands were known as such."""
    return node.op in _MEANINGS and all(map(is_small, (*node.inputs, node.output))) and not node.symbols


def evaluate(node: Node, operands: Sequence[NDArray]) -> NDArray | None:
    """A node's result for arrays of sizes; None if sizes cannot express it."""
    if not can_evaluate(node):
        return None
    try:
        result = np.array(_MEANINGS[node.op](node, *operands), object)
    except _Inexpressible:
        return None
    numbers = (k for size in result.flat if dims.is_open(size) for _, k in dims.terms_of(size))
    return result if all(abs(k) <= _LARGEST_EXACT for k in numbers) else None


class _Inexpressible(Exception):
    pass


def _folded(node: Node) -> Value | None:
    if not any(x.made_by(p.sizes) for x in node.inputs):
        return None
    operands = [x for x in map(to_sizes, node.inputs) if x is not None]
    result = evaluate(node, operands) if len(operands) == len(node.inputs) else None
    return None if result is None else from_sizes(result, node.output.dtype)


def _each(function: Callable[..., int]) -> Callable[..., Any]:
    return lambda node, *operands: np.frompyfunc(function, len(operands), 1)(*operands)


def _moved(node: Node, *operands: NDArray) -> Any:
    assert isinstance(node.op, Primitive)
    return node.op.meaning(*operands, **node.attrs)


def _numbers(*indices: NDArray) -> list[NDArray]:
    if any(dims.is_open(*index.flat) for index in indices):
        raise _Inexpressible
    return [index.astype(np.int64) for index in indices]


def _scattered(node: Node, x: NDArray, updates: NDArray, *indices: NDArray) -> Any:
    if node.attrs.mode in ("max", "min") or node.output.dtype == dtypes.bool_:
        raise _Inexpressible
    return _moved(node, x, updates, *_numbers(*indices))


def _logical(function: Callable[..., int]) -> Callable[..., Any]:
    def meaning(node: Node, *operands: NDArray) -> Any:
        if node.output.dtype != dtypes.bool_:
            raise _Inexpressible
        return _each(function)(node, *operands)

    return meaning


def _dividing(function: Callable[[int, int], int], *, truncates: bool = False) -> Callable[..., Any]:
    def divide(x: int, y: int) -> int:
        if not provably(y > 0) or (truncates and not provably(x >= 0)):
            raise _Inexpressible
        return function(x, y)

    return _each(divide)


def _chosen(flag: int, x: int, y: int) -> int:
    def held(size: int) -> int:
        """A number that was read from a tensor may be anything, and has to cancel where it is not chosen."""
        is_any = any(symbol.low < -_LARGEST_EXACT for symbol in dims.symbols_in([size]))
        return dims.clamp(size, -_LARGEST_EXACT, _LARGEST_EXACT) if is_any and dims.is_open(flag) else size

    return held(y) + flag * (held(x) - held(y))


def _cast(node: Node, x: NDArray) -> Any:
    if node.output.dtype == dtypes.bool_:
        return _each(lambda size: dims.indicator(size != 0))(node, x)
    # A product of extents has bounds that no tensor reaches, so only a number or a bare symbol is taken to wrap.
    plain = [size for size in x.flat if not dims.is_open(size) or dims.sole_atom(size)]
    if node.output.dtype == dtypes.int32 and any(max(map(abs, dims.bounds(size))) > 2**31 for size in plain):
        raise _Inexpressible
    return x


def _reduced(node: Node, x: NDArray) -> Any:
    step = {"sum": operator.add, "prod": operator.mul, "max": dims.maximum, "min": dims.minimum}[node.attrs.reducer]
    if not x.size:
        raise _Inexpressible
    lines = np.moveaxis(x, node.attrs.axes, range(-len(node.attrs.axes), 0)).reshape(node.output.size, -1)
    return np.array([reduce(step, line) for line in lines], object).reshape(node.output.shape)


def _compared(compare: Callable[[int, int], Any]) -> Callable[..., Any]:
    return _each(lambda x, y: dims.indicator(compare(x, y)))


_MEANINGS: dict[Any, Callable[..., Any]] = {
    **{op: _moved for op in (p.reshape, p.transpose, p.broadcast, p.slice, p.concat)},  # noqa: C420 - for mypy
    p.gather: lambda node, x, *indices: _moved(node, x, *_numbers(*indices)),
    p.scatter: _scattered,
    p.cast: _cast,
    p.reduce: _reduced,
    p.where: _each(_chosen),
    e.add: _each(operator.add),
    e.subtract: _each(operator.sub),
    e.multiply: _each(operator.mul),
    e.negative: _each(operator.neg),
    e.abs: _each(abs),
    e.maximum: _each(dims.maximum),
    e.minimum: _each(dims.minimum),
    e.floor_divide: _dividing(operator.floordiv),
    e.remainder: _dividing(operator.mod),
    e.fmod: _dividing(operator.mod, truncates=True),
    e.equal: _compared(operator.eq),
    e.not_equal: _compared(operator.ne),
    e.less: _compared(operator.lt),
    e.less_equal: _compared(operator.le),
    e.bitwise_and: _logical(dims.minimum),
    e.bitwise_or: _logical(dims.maximum),
    e.bitwise_xor: _logical(lambda x, y: abs(x - y)),
    e.bitwise_invert: _logical(lambda x: 1 - x),
}

for _op in _MEANINGS:
    _op.on_sizes = _folded
