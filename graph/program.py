"""A network at one set of input shapes: a pure graph, and what its inputs and outputs stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rabbet.graph.ir import Graph, Value


@dataclass(frozen=True)
class Program:
    """The graph reads the inputs and then the state. It gives the outputs, the next state, and then the checks."""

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
