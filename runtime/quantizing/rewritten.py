"""A network that is another one with its graph changed, for whatever shapes it is built."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from rabbet.frontend import sizes
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.network import Built, Network, kept_names
from rabbet.frontend.specializing import name_layers
from rabbet.graph import Error, Graph, ModelError, Node, TensorType, Value
from rabbet.graph.conditions import answered_by
from rabbet.lowering.rewrites import fold
from rabbet.runtime.model import compile

_INTERFACE = (
    "inputs", "outputs", "initial_state", "defaults", "overridable", "metadata", "header", "files", "signatures",
    "declared", "ranges",
)  # fmt: skip


class Rewritten(Network):
    """It has its source's inputs, outputs and state. `rewrite` sees the graph with norms and pads already folded."""

    _is_limited = False

    def __init__(self, source: Network) -> None:
        super().__init__()
        self._source = source
        for name in _INTERFACE:
            setattr(self, name, copy(getattr(source, name)))

    def rewrite(self, graph: Graph, state: Mapping[str, Array]) -> tuple[Sequence[Value], Mapping[str, Value]]:
        """What stands for the graph's outputs, and further outputs by name."""
        raise NotImplementedError

    def _recipe(self, inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        if inputs and all(x.value.is_constant for x in (*inputs.values(), *state.values())):
            # The source would fold to its own results, and leave no graph to change.
            with compile(self, ["reference"]) as model:
                results = model.run({name: x.value.data for name, x in inputs.items()})
            return Built({name: as_array(x) for name, x in results.items()})
        earlier, keep = len(sizes.binds_so_far()), kept_names()
        built = self._source.build(inputs, {name: state[name] for name in self._source.initial_state}, keep)
        binds = [x.node for x in sizes.binds_so_far()[earlier:] if x.node is not None]
        parts = built.outputs, built.state, {name: built.tensors[name] for name in keep if name in built.tensors}
        reads = tuple(dict.fromkeys(x.value for x in (*inputs.values(), *state.values()) if not x.value.is_constant))
        graph = Graph(reads, (*(node.inputs[0] for node in binds), *(x.value for part in parts for x in part.values())))
        name_layers(graph.nodes)
        # What rewrites would like to know about open sizes must not become guards of the network.
        with answered_by(None):
            folded = fold(self._source.settle(graph))
        rewritten, extras = self.rewrite(_reading(folded, reads), state)
        values = iter(rewritten)
        for node in binds:
            # The trace holds these very nodes, and goes on adding guards to them.
            node.inputs = (next(values),)
        outputs, updates, tensors = ({name: Array(next(values)) for name in part} for part in parts)
        outputs |= {name: Array(x) for name, x in extras.items()}
        return Built(outputs, updates, tensors, None if extras else built.structure)

    def open_shape(self, name: str, rank: int) -> tuple[int | str | None, ...] | None:
        return self._narrowed_source().open_shape(name, rank)

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._source.name_arguments(args, kwargs)

    def check_inputs(self, types: Mapping[str, TensorType]) -> None:
        self._narrowed_source().check_inputs(types)

    def check_name(self, name: str) -> None:
        self._source.check_name(name)

    def blame(self, error: ModelError, types: Mapping[str, TensorType]) -> Error:
        return self._narrowed_source().blame(error, types)

    def _narrowed_source(self) -> Network:
        """The source, with what `shapes=` has said of this network since."""
        source = copy(self._source)
        source.inputs, source.declared, source.ranges = self.inputs, self.declared, self.ranges
        return source


def _reading(graph: Graph, inputs: tuple[Value, ...]) -> Graph:
    """Rewrites cut a graph loose from inputs that are another graph's inner values. This joins it to them again."""
    if graph.inputs == inputs:
        return graph
    return Graph(inputs, tuple(graph.interpret(inputs, Node.rebuild, lambda value: value)))
