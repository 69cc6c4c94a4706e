"""A network at one set of input shapes: a pure graph, and what its inputs and outputs stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rabbet.graph.ir import Graph, Value


@dataclass(frozen=True)
class Program:
    """The graph reads the inputs, the state, and then what stages handed on.

    It gives the outputs; the next state or, if it is a stage, the tensors that it hands on; and then the checks.
    """

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    state_names: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    """For each error flag, a bool scalar, what is wrong with the inputs if it is set."""
    structure: Any = None
    """Output names nested in the tuples, lists and dicts that a positional call returns; None if flat."""
    tensors: Mapping[str, Value] = field(default_factory=dict)
    """The inner tensors that the model's file names, before any rewrite."""
    handed: tuple[int, ...] = ()
    """The numbers of the tensors that it reads, among all that the stages before it handed on."""

    @property
    def reads(self) -> tuple[Value, ...]:
        """The inputs and the state."""
        return self.graph.inputs[: len(self.graph.inputs) - len(self.handed)]

    @property
    def whole(self) -> "Program":
        """Before any rewrite: the same, as if there were no stages."""
        return replace(self, graph=Graph(self.reads, self.graph.outputs), handed=()) if self.handed else self
