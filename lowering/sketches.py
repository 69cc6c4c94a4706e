"""Sketches: the groups of nodes that a fusing backend compiles to one kernel each.

A sketch has one output and at most one anchor. The nodes around the anchor are never stored: its *epilogue* is computed
on each result as it is made, and the nodes before it, or beside the epilogue, where their elements are read.
To save a launch, a backend may then have a sketch absorb the one before it, whose anchor is *inlined* in the same way.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from rabbet.graph import Graph, Kind, Node, Value, dims, dtypes, fingerprint
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.epilogues import LAYOUTS, epilogue

# Beyond this many nodes a kernel gains little more, and takes long to compile.
_MOST_NODES, _MOST_FUSED_PARTS = 96, 8
_MUCH_LESS = 16

_VIEWS = (*LAYOUTS, p.slice, p.broadcast)


class Reads(Enum):
    """What an anchor can read in place of a stored operand."""

    STORED = auto()
    VIEW = auto()
    """Reshapes, transposes, slices and broadcasts of a stored tensor."""
    ANYTHING = auto()
    """Any fusible nodes: the anchor reads each element about once."""


@dataclass(frozen=True)
class Sketch:
    graph: Graph
    is_sparse: bool = False
    """Whether its anchor is a product that may skip zeros, and is likely to meet many."""

    @cached_property
    def anchor(self) -> Node | None:
        return next((node for node in reversed(self.graph.nodes) if node.op.kind is Kind.ANCHOR), None)

    @cached_property
    def inlined(self) -> Node | None:
        """The anchor of a sketch that this one absorbed."""
        return next((x for x in self.graph.nodes if x.op.kind is Kind.ANCHOR and x is not self.anchor), None)

    def absorbing(self, before: "Sketch") -> "Sketch":
        """This sketch, computing one of its inputs where it reads it."""
        inputs = dict.fromkeys(x for x in (*before.graph.inputs, *self.graph.inputs) if x is not before.output)
        return Sketch(Graph(tuple(inputs), self.graph.outputs))

    @property
    def output(self) -> Value:
        return self.graph.outputs[0]

    @property
    def is_view(self) -> bool:
        """Whether the output has the very bytes of the input."""
        return bool(self.graph.inputs) and all(node.op is p.reshape for node in self.graph.nodes)

    def is_number(self, value: Value) -> bool:
        """Whether it is a constant that is written into the code."""
        return value.is_constant and value.size == 1

    @cached_property
    def weights(self) -> list[Value]:
        """The constants that are read from memory."""
        return [x for x in self.graph.constants if x.size and not self.is_number(x)]

    @cached_property
    def epilogue(self) -> list[Node]:
        """The nodes that depend on the anchor. They are elementwise, or reshapes and transposes."""
        found = set(epilogue(self.anchor, self.graph, lambda readers, value: True)) if self.anchor else ()
        return [node for node in self.graph.nodes if node in found]

    @cached_property
    def key(self) -> str:
        """Equal for sketches that one piece of code serves: the same nodes and types, whatever the weights hold."""
        weights = {x: (number, x.shape, x.dtype.name) for number, x in enumerate(self.weights)}
        digest = self.graph.digest(lambda x: weights.get(x) or x.key)
        return fingerprint(digest, sorted(map(repr, self.graph.symbols))) if self.graph.symbols else digest

    @property
    def name(self) -> str:
        """The anchor, and the first few other operators that are fused with it."""
        nodes = [self.anchor, *self.epilogue, *self.graph.nodes] if self.anchor else self.graph.nodes
        names = list(dict.fromkeys(node.op.name for node in nodes if node.op is not p.reshape)) or ["reshape"]
        if self.inlined:
            names.insert(0, self.inlined.op.name)
        return "+".join(names if len(names) <= 4 else [*names[:3], "more"])

    def __str__(self) -> str:
        return str(self.graph)


@dataclass(eq=False)
class _Draft:
    root: Node
    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None


@dataclass(frozen=True)
class _Site:
    """A place where a value's elements are wanted: a sketch, and the way from there to the sketch's output."""

    draft: _Draft
    path: tuple[tuple[Node, int], ...] = ()
    """The readers on the way that change the index, each with the operand's position."""
    allows: Reads = Reads.ANYTHING

    @property
    def takes_anchor(self) -> bool:
        """Whether each element of the value leads to exactly one of the output, and no other anchor is in the way."""
        return self.draft.anchor is None and all(node.op in LAYOUTS for node, _ in self.path)

    @property
    def is_enlarged(self) -> bool:
        """Whether its reader is a gather that gives more elements than it has."""
        return any(position == 0 and _grows(reader, position) for reader, position in self.path[-1:])

    @property
    def is_arithmetic(self) -> bool:
        """Whether an elementwise node stretches the value, perhaps after reshapes."""
        readers = [node for node, _ in self.path if node.op is not p.reshape]
        return bool(readers) and readers[-1].op.kind is Kind.ELEMENTWISE


def form_sketches(region: Graph, reads: Callable[[Node, int], Reads], *, fuse: bool = True) -> list[Sketch]:
    """Cover a region with sketches, in running order. `reads(anchor, position)` says what may fuse into an operand.

    Nodes are visited from the last. Each joins the sketch that reads it if that computes nothing twice, and is
    otherwise stored, as the output of a new sketch. Views cost nothing, and are repeated wherever they are read. So is
    the centring of a norm, which costs less than storing it.
    """
    outputs = set(region.outputs)
    after_anchor = _after_anchor(region)
    sites: defaultdict[Value, dict[_Site, None]] = defaultdict(dict)
    drafts = []
    for node in reversed(region.nodes):
        homes = list(sites.pop(node.output, ()))
        if (
            node.output in outputs
            or not fuse
            or not _joins(node, homes, node in after_anchor, _is_repeatable(node, region))
        ):
            drafts.append(_Draft(node))
            homes = [_Site(drafts[-1])]
        for home in homes:
            home.draft.nodes.append(node)
            if node.op.kind is Kind.ANCHOR:
                home.draft.anchor = node
            for position, operand in enumerate(node.inputs):
                sites[operand][_operand_site(home, node, position, reads)] = None
    return [_finish(draft) for draft in reversed(drafts)]


def _joins(node: Node, homes: list[_Site], after_anchor: bool, is_repeatable: bool) -> bool:
    if any(len(home.draft.nodes) >= _MOST_NODES or home.allows is Reads.STORED for home in homes):
        return False
    if node.op is p.concat and len(node.inputs) > _MOST_FUSED_PARTS and node.output.type.is_open:
        return False
    if node.op.kind is Kind.ANCHOR or after_anchor:
        # What could be an epilogue is not handed to a later kernel instead.
        return len(homes) == 1 and homes[0].takes_anchor
    if node.op is p.transpose and node.attrs.axes[-1] != node.output.ndim - 1 and all(x.is_enlarged for x in homes):
        # Elements that are read many times are better turned over once.
        return False
    if _scales_by_scalar(node) and all(home.is_arithmetic for home in homes):
        return True
    is_wanted = len(homes) == 1 or (is_repeatable and len(homes) == 2)
    return node.op in _VIEWS or (is_wanted and all(home.allows is Reads.ANYTHING for home in homes))


def _is_repeatable(node: Node, region: Graph) -> bool:
    """Whether it only shifts a tensor that is stored anyway, as when a norm takes the mean away."""
    if node.op is not e.subtract or not dtypes.is_float(node.output.dtype):
        return False
    x, shift = node.inputs
    is_stored = x in region.inputs or len(region.readers[x]) > 1
    return (
        is_stored and x.shape == node.output.shape and dims.estimate(shift.size) * _MUCH_LESS <= dims.estimate(x.size)
    )


def _scales_by_scalar(node: Node) -> bool:
    """Whether it casts one number, or multiplies constants by one, as after a dynamic quantiser: cheap to repeat."""
    return node.op in (p.cast, e.multiply) and [x.size for x in node.inputs if not x.is_constant] == [1]


def _operand_site(home: _Site, reader: Node, position: int, reads: Callable[[Node, int], Reads]) -> _Site:
    operand = reader.inputs[position]
    if reader.op.kind is Kind.ELEMENTWISE and operand.shape == reader.output.shape:
        return home
    if reader.op.kind is Kind.ANCHOR:
        allows = reads(reader, position)
    elif reader.op is p.concat and len(reader.inputs) > _MOST_FUSED_PARTS and reader.output.type.is_open:
        allows = Reads.STORED
    else:
        stretches = reader.op is p.broadcast or reader.op.kind is Kind.ELEMENTWISE
        repeats = _grows(reader, position) or (stretches and operand.size != reader.output.size)
        allows = Reads.VIEW if repeats else home.allows
    return _Site(home.draft, (*home.path, (reader, position)), allows)


def _grows(reader: Node, position: int) -> bool:
    return reader.op is p.gather and dims.estimate(reader.inputs[position].size) < dims.estimate(reader.output.size)


def _after_anchor(region: Graph) -> set[Node]:
    """The nodes that may turn out to be in an epilogue."""

    def follows(readers: list[Node], value: Value) -> bool:
        # If a tensor has to be stored hereabouts, let it be the bytes, or the halves that others read too.
        is_narrow = value.dtype.itemsize <= min(len(readers), 2)
        return not any(x.op is p.cast and is_narrow and x.output.dtype.itemsize > value.dtype.itemsize for x in readers)

    anchors = (node for node in region.nodes if node.op.kind is Kind.ANCHOR)
    places = {node: place for place, node in enumerate(region.nodes)}
    found = ([anchor, *sorted(epilogue(anchor, region, follows), key=places.__getitem__)] for anchor in anchors)
    return {node for nodes in found for node in _up_to_last_join(nodes, region)[1:]}


def _up_to_last_join(nodes: list[Node], region: Graph) -> list[Node]:
    """A kernel has one output, so branches of an epilogue that never meet again are better left to later kernels."""
    waiting, count = set[Node](), 0
    for number, node in enumerate(nodes, 1):
        waiting.discard(node)
        count = count if waiting else number
        waiting.update(reader for x in node.outputs for reader in region.readers[x])
    return nodes[:count]


def _finish(draft: _Draft) -> Sketch:
    members = set(draft.nodes)
    operands = (x for node in reversed(draft.nodes) for x in node.inputs)
    inputs = dict.fromkeys(x for x in operands if not x.is_constant and x.node not in members)
    return Sketch(Graph(tuple(inputs), draft.root.outputs))
