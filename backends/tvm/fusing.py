"""What the three TVM backends have in common: which nodes they fuse, and a kernel for each sketch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rabbet.backends.base import Stack
from rabbet.frontend import composites as c
from rabbet.graph import Composite, Graph, Kind, Node, Op, Value
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Kernel, View
from rabbet.lowering.sketches import Reads, Sketch, form_sketches

Write = TypeVar("Write", bound=Callable[..., Any])

_MOST_SEARCHED = 128
SCATTER_REDUCERS = {"add": "sum", "multiply": "prod", "max": "max", "min": "min"}


@dataclass(frozen=True)
class Schedule(Generic[Write]):
    """How a backend writes the kernel for one kind of anchor."""

    write: Write
    reads: Callable[[Node, int], Reads] = lambda node, position: Reads.ANYTHING
    refusal: Callable[[Node], str | None] = lambda node: None
    """Why it cannot write this node. A layer that it refuses is expanded instead."""


class FusingBackend(Stack):
    @property
    @abstractmethod
    def schedules(self) -> Mapping[Op, Schedule[Any]]:
        """By the anchor's operator."""

    @abstractmethod
    def kernels(self, sketches: Sequence[Sketch]) -> Sequence[Kernel]:
        """A kernel for each sketch."""

    def takes_whole(self, node: Node) -> bool:
        return node.op in self.schedules and not self.refusal(node)

    def refusal(self, node: Node) -> str | None:
        from rabbet.backends.tvm.arithmetic import dtype_refusal, elementwise_refusal
        from rabbet.backends.tvm.elements import READERS

        if reason := dtype_refusal(node):
            return reason
        if node.op in self.schedules:
            return self.schedules[node.op].refusal(node)
        if node.op.kind is Kind.ELEMENTWISE:
            return None if isinstance(node.op, Composite) else elementwise_refusal(node)
        return None if node.op in READERS else f"it has no schedule for {node.op}"

    def sketches(self, region: Graph) -> list[Sketch]:
        def reads(anchor: Node, position: int) -> Reads:
            return self.schedules[anchor.op].reads(anchor, position)

        return form_sketches(region, reads, fuse=self.resources.options.fusion)

    def compile(self, region: Graph) -> Sequence[Kernel | View]:
        return self.compile_all([region])[0]

    def compile_all(self, regions: Sequence[Graph]) -> Sequence[Sequence[Kernel | View]]:
        each = [self.sketches(region) for region in regions]
        kernels = iter(self.kernels([sketch for sketches in each for sketch in sketches if not sketch.is_view]))
        return [[View(sketch.graph) if sketch.is_view else next(kernels) for sketch in sketches] for sketches in each]


def update_reads(node: Node, position: int) -> Reads:
    """Updates that were computed from the operand as they are written would keep it from being changed in place."""
    pending = [node.inputs[position]] if position else []
    for x in pending:
        if x is node.inputs[0] or len(pending) > _MOST_SEARCHED:
            return Reads.VIEW
        if x.node is not None and not x.is_constant and x.node.op.kind is not Kind.ANCHOR:
            pending += [y for y in x.node.inputs if y not in pending]
    return Reads.ANYTHING


def updated_in_place(sketch: Sketch) -> Value | None:
    """The input that a scatter's kernel finds in its output already, if it does no more than update that."""
    if (
        sketch.anchor is None
        or sketch.anchor.op not in (p.scatter, c.update_slice)
        or any(x.op is not p.reshape for x in sketch.epilogue)
    ):
        return None
    x, readers = sketch.anchor.inputs[0], sketch.graph.readers
    while x not in sketch.graph.inputs and len(readers[x]) == 1 and (reshape := x.made_by(p.reshape)):
        x = reshape.inputs[0]
    is_private = len(readers[x]) == 1 and sketch.anchor.inputs.count(sketch.anchor.inputs[0]) == 1
    return x if is_private and x in sketch.graph.inputs else None
