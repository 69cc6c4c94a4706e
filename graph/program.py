"""Programs: a network's pure graph for some input types, with what each of its inputs and outputs stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from rabbet.graph.conditions import Guard
from rabbet.graph.ir import Graph, Value
from rabbet.graph.types import Shape


class Role(StrEnum):
    """What a tensor that enters or leaves a program is for."""

    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"
    """A state variable's value: before the call where it enters, and after the call where it leaves."""
    CHECK = "check"
    """A bool scalar that is set if the inputs are wrong. Its name says how."""
    SAVED = "saved"
    """The rows of a state variable that a call overwrites in place."""
    PLACES = "places"
    """Where those rows belong."""
    SIZE = "size"
    """The result of a `bind` node. These come first, in the order in which they are bound."""


class Label(NamedTuple):
    role: Role
    name: str


class Caution(IntEnum):
    """How little a trace takes for granted about computed sizes. A call that proves one wrong moves on to the next."""

    NONE = 0
    CLAMPED = 1
    """A window that slides in a loop may be cut short at the end."""
    EXACT = 2
    """Every computed size is fixed at its value in the call, and a loop that computes any is unrolled."""


@dataclass(frozen=True)
class Program:
    graph: Graph
    reads: tuple[Label, ...]
    """For each of the graph's inputs."""
    gives: tuple[Label, ...]
    """For each of the graph's outputs."""
    extents: Mapping[str, Shape] = field(default_factory=dict)
    """By input name: for each axis, its fixed extent or a symbol of its own."""
    guards: tuple[Guard, ...] = ()
    """On the inputs' symbols. Those on computed symbols are attributes of the `bind` nodes."""
    caution: Caution = Caution.NONE
    structure: Any = None
    """Output names nested in the tuples, lists and dicts that a positional call returns; None if flat."""
    tensors: Mapping[str, Value] = field(default_factory=dict)
    """The inner tensors that the model's file names, before any rewrite."""
    notes: tuple[str, ...] = ()
    """Why sizes that could have been open are fixed."""

    def results(self, role: Role) -> list[tuple[str, Value]]:
        return [(x.name, value) for x, value in zip(self.gives, self.graph.outputs, strict=True) if x.role is role]

    def with_results(self, role: Role, results: Iterable[tuple[str, Value]]) -> "Program":
        """The program with these results of one role, in place of those that it has."""
        named = {each: list(results) if each is role else self.results(each) for each in _RESULTS}
        gives = tuple(Label(each, name) for each in _RESULTS for name, _ in named[each])
        outputs = tuple(value for each in _RESULTS for _, value in named[each])
        return replace(self, graph=Graph(self.graph.inputs, outputs), gives=gives)


_RESULTS = (Role.SIZE, Role.SAVED, Role.PLACES, Role.OUTPUT, Role.STATE, Role.CHECK)
