"""Stages: the parts of a graph that run while it is still being built, because they decide a shape.

A stage gives the elements that were asked for. It also hands on those of its tensors that the recipe may yet read, so
that later stages and the rest of the graph start from them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from rabbet.frontend.array import Array
from rabbet.graph import Graph, Layer, NDArray, Node, Program, UnsupportedError, Value, limits, require

Held: TypeAlias = Callable[[], Iterable[Any]]

# These are done again rather than handed on: they cost nothing where they are read, and rewrites look through them.
_FREE = ("reshape", "transpose", "broadcast", "dequantize")

_current: ContextVar["Stages | None"] = ContextVar("stages", default=None)
_held: ContextVar[tuple[Held, ...]] = ContextVar("held", default=())


def concrete(x: Array) -> NDArray:
    """The elements of an array that decides a shape.

    If they depend on the network's inputs, the graph so far is run as a stage, and what is built from here on holds
    only for calls on which that stage gives the same elements. So reveal as little as will do: a count, not a mask.
    """
    if x.value.is_constant:
        return x.value.data
    if (stages := _current.get()) is None:
        raise UnsupportedError(
            "a shape here depends on the values of the network's inputs; write the network as a function for rb.trace"
        )
    return stages.reveal(x.value)


@contextmanager
def staged_by(stages: "Stages | None") -> Iterator[None]:
    """Inside, `concrete` asks these stages. With None it refuses, for code that may never be reached."""
    token = _current.set(stages)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def holding(arrays: Held) -> Iterator[None]:
    """Say which arrays or values will be read after a stage that runs inside. Any others would be computed again."""
    token = _held.set((*_held.get(), arrays))
    try:
        yield
    finally:
        _held.reset(token)


class Stages:
    """Cuts one run of a recipe into programs. `run` is given each stage, and gives its first output."""

    def __init__(
        self,
        inputs: Mapping[str, Value],
        state: Mapping[str, Value],
        run: Callable[[Program], NDArray],
        settle: Callable[[Graph], Graph],
    ) -> None:
        self._inputs, self._state, self._run, self._settle = tuple(inputs), tuple(state), run, settle
        self._reads = (*inputs.values(), *state.values())
        self._handed: dict[Value, int] = {}
        self._revealed: dict[tuple[str, tuple[int, ...]], NDArray] = {}
        self._counts: Counter[str] = Counter()

    def reveal(self, value: Value) -> NDArray:
        graph, handed = self._part([value])
        if graph.unbound:
            raise UnsupportedError("a shape inside a loop or a branch depends on values that are computed there")
        if (elements := self._revealed.get((graph.key, handed))) is None:
            wanted = self._still_wanted(graph)
            stage = self._settle(Graph(graph.inputs, (value, *wanted)))
            # A stage changes no state, so to it the state is just more inputs.
            program = Program(stage, (*self._inputs, *self._state), ("stage",), handed=handed)
            with limits.held_to(None):
                elements = self._run(program)
            self._handed.update({x: number for number, x in enumerate(wanted, len(self._handed))})
            # Whoever asks the same again will start from what was just handed on.
            graph, handed = self._part([value])
            self._revealed[graph.key, handed] = elements
        return elements

    def rest(self, outputs: Mapping[str, Value], state: Sequence[Value], **details: Any) -> Program:
        """The program that follows the last stage."""
        graph, handed = self._part([*outputs.values(), *state])
        require(not graph.unbound, "an output depends on an input of another network")
        return Program(self._settle(graph), self._inputs, tuple(outputs), self._state, handed=handed, **details)

    def _part(self, outputs: Sequence[Value]) -> tuple[Graph, tuple[int, ...]]:
        """The graph from what is known so far to some values, and the numbers of the handed tensors that it reads."""
        handed = [x for x in Graph((*self._reads, *self._handed), tuple(outputs)).operands if x in self._handed]
        graph = Graph((*self._reads, *handed), tuple(outputs))
        self._name_layers(graph.nodes)
        return graph, tuple(self._handed[x] for x in handed)

    def _still_wanted(self, stage: Graph) -> list[Value]:
        """The tensors of a stage through which the recipe's held arrays depend on it."""
        held = [x.value if isinstance(x, Array) else x for arrays in _held.get() for x in arrays()]
        inner = {x: node for node in stage.nodes for x in node.outputs}
        later = Graph((*self._reads, *self._handed, *inner), tuple(x for x in held if isinstance(x, Value)))
        wanted: dict[Value, None] = {}
        for value in later.operands:
            while value in inner and inner[value].op.name in _FREE:
                value = inner[value].inputs[0]
            if value in inner and value.size:
                wanted[value] = None
                value.name = value.name or inner[value].layers[-1].name
        return list(wanted)

    def _name_layers(self, nodes: Sequence[Node]) -> None:
        """Make each node that no file named a layer of its own: conv_1, conv_2 and so on."""
        taken = {layer.name for node in nodes for layer in node.layers}
        for node in nodes:
            while not node.layers:
                self._counts[node.op.name] += 1
                if (name := f"{node.op.name}_{self._counts[node.op.name]}") not in taken:
                    node.layers = (Layer(name, node.op.name),)
