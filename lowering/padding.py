"""Giving fixed shapes to a graph whose lengths change, so that the lengths can be numbers in a tensor.

Each axis whose extent depends on such a length gets room for the longest. What lies past the true extent is anything at
all, so the nodes that combine elements along the axis are told to leave that out. A concatenation becomes an update of
its first part, which is how a decoder's cache comes to be appended to in place.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any

from rabbet.frontend import composites as c
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.attention import AttentionOperands, band_of
from rabbet.frontend.xp.operands import Span, counted, spanned
from rabbet.graph import Composite, Graph, Kind, Node, Op, Shape, UnsupportedError, Value, dims, origin
from rabbet.graph import primitives as p
from rabbet.graph.primitives.reductions import identity
from rabbet.lowering.rewrites.matching import scalar
from rabbet.lowering.rewrites.reshapes import blocks


def evaluated(size: int, values: Mapping[dims.Symbol, Array]) -> Array:
    """A size as an int64 array, where some of its symbols stand for arrays."""
    if values.keys().isdisjoint(dims.symbols_in([size])):
        return as_array(size)

    def of_atom(atom: dims.Atom) -> Array:
        if isinstance(atom, dims.Symbol):
            return values[atom] if atom in values else as_array(atom.dim)
        first, second = (evaluated(x, values) for x in dims.operands(atom))
        if isinstance(atom, dims.Quotient):
            return xp.where(second > 0, first // xp.maximum(second, 1), 0)
        return (xp.maximum if atom.is_max else xp.minimum)(first, second)

    return reduce(xp.add, [reduce(xp.multiply, map(of_atom, atoms), as_array(k)) for atoms, k in dims.terms_of(size)])


def padded(
    graph: Graph, inputs: Sequence[Value], lengths: Mapping[dims.Symbol, Array], room: Callable[[int], int]
) -> list[Value]:
    """The results of a copy of a graph that reads padded `inputs`, and has the values of some symbols in `lengths`.

    `room` gives the extent that stands for each one that depends on those.
    """
    return graph.interpret(inputs, _Padding(lengths, room).visit, lambda value: value)


class _Padding:
    """Each rule is given the old node and the new operands."""

    def __init__(self, lengths: Mapping[dims.Symbol, Array], room: Callable[[int], int]) -> None:
        self._lengths, self._room = lengths, room

    def visit(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if self._lengths.keys().isdisjoint(node.symbols):
            return node.rebuild(operands)
        with origin(node.layers):
            if node.op.kind is Kind.ELEMENTWISE or node.op in (p.transpose, p.cumulative):
                return node.rebuild(operands)
            if node.op in _RULES and (result := _RULES[node.op](self, node, *map(Array, operands))) is not None:
                return [result.value]
            if isinstance(node.op, Composite):
                inputs = tuple(x if x.is_constant else Value(x.type) for x in node.inputs)
                return Graph(inputs, tuple(node.op.expand(node, inputs))).interpret(operands, self.visit, lambda x: x)
        name = node.layers[0].name if node.layers else node.op.name
        raise UnsupportedError(f"layer {name!r} ({node.op}) cannot work on a cache that has room to spare")

    def _varies(self, *sizes: int) -> bool:
        return not self._lengths.keys().isdisjoint(dims.symbols_in(sizes))

    def _shape(self, shape: Shape) -> Shape:
        return tuple(self._room(n) if self._varies(n) else n for n in shape)

    def _number(self, size: int) -> Array:
        return evaluated(size, self._lengths)

    def _filled(self, x: Array, shape: Shape, axes: Sequence[int], fill: Any) -> Array:
        """With `fill` past the true extents along some axes."""
        for axis in (axis for axis in axes if self._varies(shape[axis])):
            places = Array(counted(x.shape[axis], x.ndim, axis))
            x = xp.where(places < self._number(shape[axis]), x, xp.asarray(fill, dtype=x.dtype))
        return x

    def _shifted(self, x: Array, axis: int, start: int, step: int, extent: int) -> Array:
        """`extent` elements along an axis. Any that are not in `x` are anything."""
        if dims.same((start, step), (0, 1)) and not dims.is_open(extent, x.shape[axis]):
            part = Array(spanned(x.value, axis, Span(0, min(extent, x.shape[axis]))))
            return nn.pad(part, [(0, extent - n if i == axis else 0) for i, n in enumerate(part.shape)])
        places = xp.clip(xp.arange(extent) * step + self._number(start), 0, as_array(x.shape[axis] - 1))
        return xp.take(x, places, axis=axis)

    def stretch(self, node: Node, *operands: Array) -> Array:
        return Array(node.op(*(x.value for x in operands), **{**node.attrs, "shape": self._shape(node.attrs.shape)}))

    def sizes(self, node: Node) -> Array:
        numbers = xp.stack([self._number(n) for n in node.attrs.sizes])
        return xp.astype(xp.reshape(numbers, node.output.shape), node.output.dtype)

    def reshape(self, node: Node, x: Array) -> Array | None:
        """Elements keep their places if the padding is only ever along the outermost of the axes that are merged."""
        source, target = node.inputs[0].shape, node.output.shape
        if any(
            self._varies(*[shape[axis] for axis in axes if shape[axis] != 1][1:])
            for run in blocks(source, target)
            for shape, axes in zip((source, target), run, strict=True)
        ):
            return None
        return xp.reshape(x, self._shape(target)) if dims.same(prod(self._shape(target)), x.size) else None

    def slice(self, node: Node, x: Array) -> Array:
        shape = self._shape(node.output.shape)
        for axis, (start, step, n) in enumerate(zip(node.attrs.starts, node.attrs.steps, shape, strict=True)):
            if self._varies(start, node.output.shape[axis], node.inputs[0].shape[axis]):
                x = self._shifted(x, axis, start, step, n)
            else:
                x = Array(spanned(x.value, axis, Span(start, n, step)))
        return x

    def concat(self, node: Node, *parts: Array) -> Array:
        axis = node.attrs.axis
        if not self._varies(*(extents := [x.shape[axis] for x in node.inputs])):
            return xp.concat(parts, axis=axis)
        room = self._shape(node.output.shape)[axis]
        whole = self._shifted(parts[0], axis, 0, 1, room)
        for number, part in enumerate(parts[1:], 1):
            start = dims.total(extents[:number])
            if self._varies(extents[number]):
                is_later = Array(counted(room, part.ndim, axis)) >= self._number(start)
                whole = xp.where(is_later, self._shifted(part, axis, -start, 1, room), whole)
            else:
                whole = nn.update_slice(whole, part, self._number(start), axis=axis)
        return whole

    def pad(self, node: Node, x: Array, fill: Array) -> Array:
        shape = self._shape(node.output.shape)
        for axis, (low, high) in enumerate(node.attrs.padding):
            if not dims.same((low, high), (0, 0)):
                places = Array(counted(shape[axis], x.ndim, axis)) - self._number(low)
                is_inside = (places >= 0) & (places < self._number(node.inputs[0].shape[axis]))
                x = xp.where(is_inside, self._shifted(x, axis, -low, 1, shape[axis]), fill)
        return x

    def gather(self, node: Node, x: Array, *indices: Array) -> Array:
        if (number := scalar(x.value)) is not None:
            return xp.full(self._shape(node.output.shape), number, dtype=x.dtype)
        safe = []
        for index, old, extent in zip(indices, node.inputs[1:], node.inputs[0].shape[node.attrs.axis :], strict=False):
            index = xp.where(index < 0, index + self._number(extent), index) if self._varies(extent) else index
            safe.append(self._filled(index, old.shape, range(index.ndim), 0).value)
        return Array(node.rebuild([x.value, *safe])[0])

    def reduce(self, node: Node, x: Array) -> Array:
        shape, axes = node.inputs[0].shape, node.attrs.axes
        if node.attrs.reducer == "sum" and scalar(x.value) == 1:
            count = xp.astype(self._number(prod(shape[axis] for axis in axes)), x.dtype)
            return xp.broadcast_to(count, self._shape(node.output.shape))
        return Array(node.rebuild([self._filled(x, shape, axes, identity(node.attrs.reducer, x.dtype)).value])[0])

    def softmax(self, node: Node, x: Array) -> Array:
        return nn.softmax(self._filled(x, node.inputs[0].shape, [node.attrs.axis], -xp.inf), node.attrs.axis)

    def matmul(self, node: Node, x: Array, y: Array) -> Array:
        left, right = (old.shape for old in node.inputs)
        return self._filled(x, left, [x.ndim - 1], 0) @ self._filled(y, right, [y.ndim - 2], 0)

    def attention(self, node: Node, *arrays: Array) -> Array:
        operands, keys = AttentionOperands.among(*(x.value for x in arrays)), node.inputs[1].shape[1]
        if self._varies(keys):
            length = xp.reshape(self._number(keys), (1, 1))
            band = band_of(0, length, operands.key.shape[1]) if operands.band is None else Array(operands.band)
            operands = operands._replace(band=xp.minimum(band, length).value)
        return Array(node.rebuild(operands.given)[0])


_RULES: dict[Op, Callable[..., Array | None]] = {
    p.broadcast: _Padding.stretch,
    p.iota: _Padding.stretch,
    p.sizes: _Padding.sizes,
    p.reshape: _Padding.reshape,
    p.slice: _Padding.slice,
    p.concat: _Padding.concat,
    p.pad: _Padding.pad,
    p.gather: _Padding.gather,
    p.reduce: _Padding.reduce,
    p.matmul: _Padding.matmul,
    c.softmax: _Padding.softmax,
    c.attention: _Padding.attention,
}
