"""The fused part of a sketch: reading an element through the nodes that are never stored, and writing one."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from rabbet.backends.tvm.arithmetic import Arithmetic, held_as
from rabbet.backends.tvm.builder import Buffer, Builder, both
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import Division, Index, Lane, Position, flatten, stretch, unflatten
from rabbet.graph import Kind, Node, Op, Value, attributes, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.sketches import Sketch


class Elements:
    """Writes a sketch's elementwise and index-only nodes into a kernel, wherever its schedule wants an element.

    A position that holds a lane gives a vector. A value that is the same in all lanes stays a scalar. `inlined` gives
    an element of the sketch's inlined anchor, if it can have one.
    """

    def __init__(
        self,
        sketch: Sketch,
        builder: Builder,
        math: Arithmetic,
        buffer: Callable[[Value], Buffer],
        inlined: Callable[[Node, Position], Expr] | None = None,
    ) -> None:
        self.sketch, self.builder, self.math, self.buffer, self._inlined = sketch, builder, math, buffer, inlined

    def is_stored(self, value: Value) -> bool:
        return value.is_constant or value in self.sketch.graph.inputs

    def read(self, value: Value, position: Position) -> Expr:
        """An element of any value that does not depend on the anchor."""
        position = stretch(position, value.shape)
        if (value, position) not in self.builder.known:
            self.builder.known[value, position] = self._compute(value, position)
        return self.builder.known[value, position]

    def write(self, position: Position, result: Expr | None = None) -> None:
        """Take an element of the anchor through the epilogue and store it. With no anchor, compute the output there."""
        output = self.sketch.output
        if self.sketch.anchor is None or result is None:
            result = self.read(output, position)
        else:
            position, result = self.finish(position, result)
        self.builder.store(
            self.buffer(output), flatten(position, output.shape), self.math.storable(result, output.dtype)
        )

    def finish(self, position: Position, result: Expr) -> tuple[Position, Expr]:
        """The element of the output that an element of the anchor leads to, with its position."""
        assert self.sketch.anchor is not None
        reached = {self.sketch.anchor.output: (position, self.builder.let(result))}
        for node in self.sketch.epilogue:
            position, result = next(reached[x] for x in node.inputs if x in reached)
            if node.op is p.reshape:
                position = unflatten(flatten(position, node.inputs[0].shape), node.output.shape)
            elif node.op is p.transpose:
                position = tuple(position[axis] for axis in node.attrs.axes)
            else:
                operands = [reached[x][1] if x in reached else self.read(x, position) for x in node.inputs]
                result = self.math.apply(node, operands)
            reached[node.output] = position, result
        return position, result

    def _compute(self, value: Value, position: Position) -> Expr:
        if self.sketch.is_number(value):
            return literal(value.data.item(), held_as(value.dtype))
        if value.is_constant and not value.size:
            # Only a slice of an open extent reads it, and that is then empty too.
            return literal(0, held_as(value.dtype))
        if self.is_stored(value):
            return self.math.loaded(self.builder.load(self.buffer(value), flatten(position, value.shape)), value.dtype)
        assert value.node is not None
        if value.node.op.kind is Kind.ELEMENTWISE:
            return self.math.apply(value.node, [self.read(x, position) for x in value.node.inputs])
        if self._inlined and value.node is self.sketch.inlined:
            return self._inlined(value.node, position)
        return READERS[value.node.op](self, value.node, position)

    def _reshape(self, node: Node, position: Position) -> Expr:
        (x,) = node.inputs
        return self.read(x, unflatten(flatten(position, node.output.shape), x.shape))

    def _transpose(self, node: Node[attributes.Transpose], position: Position) -> Expr:
        axes = node.attrs.axes
        return self.read(node.inputs[0], tuple(position[axes.index(axis)] for axis in range(len(axes))))

    def _broadcast(self, node: Node, position: Position) -> Expr:
        return self.read(node.inputs[0], position)

    def _slice(self, node: Node[attributes.Slice], position: Position) -> Expr:
        steps = zip(position, node.attrs.starts, node.attrs.steps, strict=True)
        return self.read(node.inputs[0], tuple(index * step + start for index, start, step in steps))

    def _gather(self, node: Node[attributes.Axis], position: Position) -> Expr:
        x, *indices = node.inputs
        axis, rank = node.attrs.axis, indices[0].ndim
        found = [
            self.builder.variable(self.read(index, position[axis : axis + rank]), 0, extent - 1)
            for index, extent in zip(indices, x.shape[axis:], strict=False)
        ]
        return self.read(x, (*position[:axis], *found, *position[axis + rank :]))

    def _pad(self, node: Node[attributes.Pad], position: Position) -> Expr:
        x, fill = node.inputs
        return self.read_padded(x, position, node.attrs.padding, lambda: self.read(fill, ()))

    def read_padded(
        self, x: Value, position: Position, padding: Sequence[tuple[int, int]], fill: Callable[[], Expr]
    ) -> Expr:
        """An element of `x` as if it were padded."""
        inner = tuple(index - low for index, (low, _) in zip(position, padding, strict=True))
        axes = [axis for axis, amounts in enumerate(padding) if any(amounts)]
        inside = both(*(self.builder.inside(inner[axis], x.shape[axis]) for axis in axes))
        return self.builder.choose(inside, lambda: self._read_guarded(x, inner, axes, inside), fill, lanes_of(position))

    def _concat(self, node: Node[attributes.Axis], position: Position) -> Expr:
        axis = node.attrs.axis
        starts = [0, *accumulate(x.shape[axis] for x in node.inputs)]

        def among(first: int, end: int, guard: Expr | bool) -> Expr:
            if end - first == 1:
                inner = (*position[:axis], position[axis] - starts[first], *position[axis + 1 :])
                return self._read_guarded(node.inputs[first], inner, [axis], guard)
            middle = (first + end) // 2
            before = self.builder.less(position[axis], starts[middle])
            guard = before if isinstance(before, Expr) and before.lanes > 1 else guard
            return self.builder.choose(
                before, lambda: among(first, middle, guard), lambda: among(middle, end, guard), lanes_of(position)
            )

        return among(0, len(node.inputs), True)

    def _read_guarded(self, x: Value, position: Position, axes: Sequence[int], guard: Expr | bool) -> Expr:
        """Read where a guard says that `axes` are in range. A vector guard is no branch, and protects nothing."""
        if not (isinstance(guard, Expr) and guard.lanes > 1):
            return self.read(x, position)
        b = self.builder

        def read() -> Expr:
            inside = (
                b.clamp(index, 0, x.shape[axis] - 1) if axis in axes else index for axis, index in enumerate(position)
            )
            return self.read(x, tuple(inside))

        has_elements = both(*(b.less(0, x.shape[axis]) for axis in axes))
        return b.choose(has_elements, read, lambda: literal(0, held_as(x.dtype)), lanes_of(position))

    def _iota(self, node: Node[attributes.Iota], position: Position) -> Expr:
        index = self.builder.render(position[node.attrs.axis]).astype("int64")
        return self.builder.let(self.math.cast(index, dtypes.int64, node.output.dtype))

    def _sizes(self, node: Node[attributes.Sizes], position: Position) -> Expr:
        b, place = self.builder, flatten(position, node.output.shape)
        result = b.size(node.attrs.sizes[-1])
        for number, size in reversed(list(enumerate(node.attrs.sizes[:-1]))):
            if isinstance(is_reached := b.less(place, number + 1), Expr):
                result = b.let(select(is_reached, b.size(size), result))
            elif is_reached:
                result = b.size(size)
        return b.let(self.math.cast(result.astype("int64"), dtypes.int64, node.output.dtype))


READERS: dict[Op, Callable[[Elements, Node, Position], Expr]] = {
    p.reshape: Elements._reshape,
    p.transpose: Elements._transpose,
    p.broadcast: Elements._broadcast,
    p.slice: Elements._slice,
    p.gather: Elements._gather,
    p.pad: Elements._pad,
    p.concat: Elements._concat,
    p.iota: Elements._iota,
    p.sizes: Elements._sizes,
}


def lanes_of(position: Sequence[Index]) -> int:
    """How many elements a position stands for."""
    for atom in (atom for index in position for atom in index.terms if atom.varies_by_lane):
        if isinstance(atom, Division):
            return lanes_of([atom.dividend])
        return atom.lanes if isinstance(atom, Lane) else int(atom.expr.lanes)
    return 1
