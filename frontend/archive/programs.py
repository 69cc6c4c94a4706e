"""A file's programs once they have been read: checking them, and applying the first that is right for a call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, labels_of
from rabbet.frontend.replay import replay, require_guards, sizes_from
from rabbet.graph import Graph, InputError, ModelError, NDArray, Shape, Spec, Value, constant, dims, require
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Guard
from rabbet.graph.dims import Symbol
from rabbet.graph.primitives.control import results_of

Labels: TypeAlias = tuple[int | str | None, ...]
"""A shape as a `Spec` has it."""


@dataclass(frozen=True)
class SavedProgram:
    graph: Graph
    """It reads the inputs and the state. It gives its computed sizes, the outputs, the state and the inner tensors."""
    extents: Sequence[Shape]
    """For each axis of each input, its fixed extent or a symbol of its own."""
    guards: Sequence[Guard]
    tensors: Sequence[str]

    def check(self, inputs: Sequence[Spec], state: Mapping[str, NDArray], outputs: int) -> None:
        """Raise unless it fits the rest of the file. What depends on a call's sizes is checked when it is applied."""
        reads, results = self.graph.inputs, results_of(self.graph)
        fits = len(self.extents) == len(inputs) == len(reads) - len(state)
        require(fits, "its graph does not read its inputs and its state")
        require(len(results) == outputs + len(state) + len(self.tensors), "its graph does not give its outputs")
        for spec, shape, x in zip(inputs, self.extents, reads, strict=False):
            is_plain = all(not dims.is_open(n) or isinstance(dims.sole_atom(n), Symbol) for n in shape)
            fits = (
                is_plain and x.type.matches(x.type.with_shape(shape)) and spec.admits(shape) and x.dtype == spec.dtype
            )
            require(fits, f"input {spec.name!r} has two types")
        for (name, data), before, after in zip(state.items(), reads[len(inputs) :], results[outputs:], strict=False):
            require(constant(data).type == before.type == after.type, f"state variable {name!r} changes its type")
        given = dims.symbols_in(self.extents)
        _require_known([*(x.high for x in given), *(x.condition.gap for x in self.guards)], given)
        _require_order(self.graph, given)

    def output_shapes(self, inputs: Sequence[Spec]) -> list[Labels]:
        named = [x for x in dims.symbols_in(self.extents) if any(x.name in (spec.shape or ()) for spec in inputs)]
        return [labels_of(x.shape, named) for x in results_of(self.graph)]

    def apply(self, operands: Sequence[Value]) -> list[Value]:
        known = sizes_from(self.extents, operands[: len(self.extents)])
        require_guards(self.guards, known)
        return replay(self.graph, operands, known)


def build(
    programs: Sequence[SavedProgram],
    inputs: Sequence[str],
    outputs: Sequence[str],
    structure: Any,
    given: Mapping[str, Array],
    state: Mapping[str, Array],
) -> Built:
    """The recipe of a file."""
    operands = [*(given[name].value for name in inputs), *(x.value for x in state.values())]
    problems = []
    for program in programs:
        try:
            values = map(Array, program.apply(operands))
        except (ModelError, InputError) as error:
            problems.append(error)
        else:
            named, updates, inner = ({name: next(values) for name in x} for x in (outputs, state, program.tensors))
            return Built(named, updates, inner, structure)
    raise problems[0]


def _require_known(sizes: Iterable[Any], known: set[Symbol]) -> None:
    require(dims.symbols_in(sizes) <= known, "a size is used before it is computed")


def _require_order(graph: Graph, outer: set[Symbol]) -> None:
    """Each symbol is bound once, before anything that has it in a size."""
    known = set(outer)
    _require_known([x.shape for x in graph.inputs], known)
    for node in graph.nodes:
        if node.op is p.bind:
            symbols = node.attrs.symbols
            require(len(set(symbols) - known) == len(symbols), "a size is computed twice")
            _require_known([x.high for x in symbols], known)
            known.update(symbols)
            _require_known([x.condition.gap for x in node.attrs.guards], known)
        else:
            _require_known([*(x.shape for x in node.outputs), *node.attrs.values()], known)
        for body in node.subgraphs.values():
            _require_order(body, known)
