"""Cancelling transposes, by choosing the order of axes for each patch of nodes that work in any order.

A channels-first model arrives with each convolution between two transposes. What lies between the convolutions
(activations, residual sums, concatenations) is such a patch. Laid out channels-last, it has no transposes at its edges.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from rabbet.frontend import composites as c
from rabbet.graph import Kind, Node, Value, origin
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate, is_open
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.movement import moves_nothing
from rabbet.lowering.rewrites.reshapes import Axes, inverse, permuted, reshape_first, transpose_first

_ANY_ORDER = {
    p.arg_reduce, p.broadcast, p.concat, p.cumulative, p.pad, p.reduce, p.slice, p.sort, p.window_reduce,
    c.group_norm, c.softmax,
}  # fmt: skip

_LONGEST_PASS = 16

# How each attribute of those operators follows a new order of axes.
_ATTRIBUTES: dict[str, Callable[[Any, Axes], Any]] = {
    "axis": lambda axis, order: order.index(axis),
    "axes": lambda axes, order: tuple(sorted(map(order.index, axes))),
    **dict.fromkeys(["dilation", "padding", "shape", "starts", "steps", "strides", "window"], permuted),
}


def _works_in_any_order(node: Node) -> bool:
    if node.op is p.concat and node.inputs[0].node is None and node.inputs[0].type.is_open:
        # An input that is appended to, such as a decoder's cache, stays as the caller has it.
        return not is_open(node.inputs[0].shape[node.attrs.axis])
    if node.op is p.gather:
        return len(node.inputs) == 2 and node.inputs[1].ndim == 1
    return node.op.kind is Kind.ELEMENTWISE or node.op in _ANY_ORDER


def _laid_out(node: Node) -> tuple[Value, ...]:
    """The leading operands that share the result's axes, as a fill or a list of indices does not."""
    return node.inputs[:1] if node.op in (p.pad, p.gather) else node.inputs


def choose_layouts(editor: Editor) -> Iterator[Mapping[Value, Value]]:
    unvisited = dict.fromkeys(node for node in editor.graph().nodes if _works_in_any_order(node))
    for node in list(unvisited):
        if node in unvisited and node in editor:
            patch = _Patch.around(node, editor, unvisited)
            if (order := patch.best_order()) is not None:
                yield patch.reordered(order)


@rule(p.transpose)
def transpose_before_enlarging(node: Node, editor: Editor) -> Value | None:
    """A pass of a resize that adds whole rows, in the new order, may as well come after the transpose."""
    (y,), order = node.inputs, node.attrs.axes
    members, sources = [y.node] if y.node else [], set[Value]()
    for member in members:
        if not (editor.is_private(member.outputs[0]) and _works_in_any_order(member)) or len(members) > _LONGEST_PASS:
            return None
        if member.op is p.gather and member.attrs.axis != order[-1]:
            sources.add(member.inputs[0])
        elif member.op.kind is Kind.ELEMENTWISE and all(x.node or x.is_constant for x in member.inputs):
            members += [x.node for x in dict.fromkeys(member.inputs) if x.node and not x.is_constant]
        else:
            return None
    if len(sources) != 1 or (x := sources.pop()).is_constant or 2 * estimate(x.size) > estimate(y.size):
        return None
    return _Patch(editor, set(members), [x], {y: [node]}).computed(order)[y]


@dataclass(frozen=True)
class _Patch:
    editor: Editor
    nodes: set[Node]
    inputs: list[Value]
    outputs: dict[Value, list[Node]]
    """With their readers outside the patch."""

    @classmethod
    def around(cls, start: Node, editor: Editor, unvisited: dict[Node, None]) -> "_Patch":
        """The unvisited nodes that are joined to `start`, or read the same transposes. They become visited."""
        del unvisited[start]
        members, seen = [start], set[Value]()
        for node in members:
            for value in (*_laid_out(node), *node.outputs):
                if value in seen or value.is_constant or value.node is None:
                    continue
                seen.add(value)
                joined = value.node is node or value.node in unvisited or value.node.op is p.transpose
                for other in (value.node, *editor.readers(value)) if joined else ():
                    if other in unvisited and (other is value.node or value in _laid_out(other)):
                        del unvisited[other]
                        members.append(other)
        nodes = set(members)
        inputs = dict.fromkeys(x for node in members for x in _laid_out(node) if not (x.is_constant or x.node in nodes))
        outputs = {
            x: outside
            for node in members
            for x in node.outputs
            if (outside := [r for r in editor.readers(x) if r not in nodes or x in r.inputs[len(_laid_out(r)) :]])
        }
        return cls(editor, nodes, list(inputs), outputs)

    def best_order(self) -> Axes | None:
        """The order that transposes the fewest elements, if it is not the present one.

        In a tie transposes sink, as they may meet others further on. They rise only to become fewer.
        """
        arriving = [node for x in self.inputs if (node := x.made_by(p.transpose))]
        leaving = [node for readers in self.outputs.values() for node in readers if node.op is p.transpose]
        own = [node for node in arriving if self.nodes.issuperset(self.editor.readers(node.output))]
        present = [estimate(node.output.size) for node in (*own, *leaving)]
        sinking = dict.fromkeys(inverse(node.attrs.axes) for node in arriving)
        best, least = None, sum(present) + 1
        for order in {**sinking, **dict.fromkeys(node.attrs.axes for node in leaving)}:
            sizes = list(map(estimate, self._transposed_sizes(order)))
            if sum(sizes) < least and (order in sinking or len(sizes) < len(present)):
                best, least = order, sum(sizes)
        return best

    def _transposed_sizes(self, order: Axes) -> Iterator[int]:
        """The size of each transpose that the patch's edges would need in this order."""
        yield from (x.size for x in self.inputs if not self._arrives_in(order, x))
        back = inverse(order)
        for x, readers in self.outputs.items():
            shape = permuted(x.shape, order)
            needed = {
                permuted(back, reader.attrs.axes) if reader.op is p.transpose else back
                for reader in readers
                if not self._absorbs(reader, order)
            }
            yield from (x.size for axes in needed if not moves_nothing(shape, axes))

    def _arrives_in(self, order: Axes, x: Value) -> bool:
        """Whether an input can be had in this order without one more transpose."""
        source = reshape.inputs[0] if (reshape := x.made_by(p.reshape)) else None
        if source and source.made_by(p.transpose) and transpose_first(source.shape, x.shape, order) is not None:
            return True
        if transpose := x.made_by(p.transpose):
            x, order = transpose.inputs[0], permuted(transpose.attrs.axes, order)
        existing = (node.attrs.axes for node in self.editor.readers(x) if node.op is p.transpose)
        return moves_nothing(x.shape, order) or order in existing

    def _absorbs(self, reader: Node, order: Axes) -> bool:
        """Whether a transpose in front of this reader would sink through it and merge with another."""
        if reader.op is not p.reshape or any(node.op is not p.transpose for node in self.editor.readers(reader.output)):
            return False
        return reshape_first(permuted(reader.inputs[0].shape, order), inverse(order), reader.output.shape) is not None

    def computed(self, order: Axes) -> dict[Value, Value]:
        """Each of the patch's values in another order of axes."""
        new: dict[Value, Value] = {}
        for node in self._in_order():
            operands = _laid_out(node)
            with origin(node.layers):
                new.update({x: p.transpose(x, axes=order) for x in operands if x not in new})
            follows = {} if node.op.kind is Kind.ELEMENTWISE else node.attrs.keys() & _ATTRIBUTES.keys()
            changes = {name: _ATTRIBUTES[name](node.attrs[name], order) for name in follows}
            results = node.rebuild([*(new[x] for x in operands), *node.inputs[len(operands) :]], **changes)
            new.update(zip(node.outputs, results, strict=True))
        return new

    def reordered(self, order: Axes) -> dict[Value, Value]:
        """The patch's outputs, computed in another order of axes, between transposes that other rules cancel."""
        new, restored = self.computed(order), {}
        for x in self.outputs:
            with origin(x.node.layers if x.node else ()):
                restored[x] = p.transpose(new[x], axes=inverse(order))
        return restored

    def _in_order(self) -> list[Node]:
        """Each node after those of the patch that it reads."""
        nodes = sorted(self.nodes, key=lambda node: node.outputs[0].serial)
        sorter = TopologicalSorter({node: [x.node for x in node.inputs if x.node in self.nodes] for node in nodes})
        return [node for node in sorter.static_order() if node is not None]
