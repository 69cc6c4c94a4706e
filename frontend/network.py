"""Networks: recipes that give a graph for each set of input shapes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from rabbet.frontend.array import Array, as_array
from rabbet.graph import (
    Graph,
    InputError,
    Layer,
    ModelError,
    NDArray,
    Program,
    Spec,
    TensorType,
    UnsupportedError,
    Value,
    dtypes,
    require,
)


@dataclass
class Built:
    """What one run of a recipe gives."""

    outputs: Mapping[str, Array]
    state: Mapping[str, Array] = field(default_factory=dict)
    """The next value of each state variable that changes."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """Inner tensors, by the names that the user knows."""
    structure: Any = None


Recipe = Callable[[Mapping[str, Array], Mapping[str, Array]], Built]
"""Builds a graph from the inputs and the state variables, both by name."""

_reveal: ContextVar[Callable[[Value], NDArray] | None] = ContextVar("reveal", default=None)


def concrete(x: Array) -> NDArray:
    """The elements of an array that decides a shape.

    If they depend on the network's inputs, the graph so far is run as a stage, and what is built from here on holds
    only for calls on which that stage gives the same elements. So reveal as little as will do: a count, not a mask.
    """
    if x.value.is_constant:
        return x.value.data
    if (reveal := _reveal.get()) is None:
        raise UnsupportedError(
            "a shape here depends on the values of the network's inputs; write the network as a function for rb.trace"
        )
    return reveal(x.value)


@contextmanager
def without_stages() -> Iterator[None]:
    """Inside, `concrete` refuses what depends on the inputs: code that may never be reached must not be run."""
    token = _reveal.set(None)
    try:
        yield
    finally:
        _reveal.reset(token)


class Network:
    """A neural network, not yet compiled. `rb.load` and `rb.trace` give one; or build one, at fixed shapes:

    >>> network = rb.Network()
    >>> x = network.input("x", (1, 8), "float32")
    >>> network.output("y", nn.relu(x))
    """

    def __init__(self) -> None:
        self.inputs: tuple[Spec, ...] = ()
        self.outputs: tuple[Spec, ...] = ()
        self.initial_state: dict[str, NDArray] = {}
        self.defaults: dict[str, NDArray] = {}
        """Values for the inputs that a call may leave out."""
        self.key: str | None = None
        """A fingerprint of all that the recipe reads, such as a file's content, by which cached plans are found."""
        self._recipe: Recipe | None = None
        self._reads: dict[str, Value] = {}
        self._results: dict[str, Value] = {}
        self._updates: dict[str, Value] = {}

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, inputs: Sequence[Spec], outputs: Sequence[Spec], state: Mapping[str, NDArray] | None = None
    ) -> "Network":
        """A network that `recipe` builds anew for each set of input shapes. `state` holds the initial values."""
        network = cls()
        network._recipe, network.initial_state = recipe, dict(state or {})
        network.inputs, network.outputs = tuple(inputs), tuple(outputs)
        return network

    def input(self, name: str, shape: Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """Add an input, and return the array that stands for it."""
        require(
            all(isinstance(n, int | np.integer) and n >= 0 for n in shape),
            f"input {name!r}: the shape {tuple(shape)} is not all sizes; for open dimensions use rb.trace",
        )
        x = self._read(name, TensorType(tuple(map(int, shape)), np.dtype(dtype)))
        self.inputs += (Spec(name, x.shape, x.dtype),)
        return x

    def output(self, name: str, x: Any) -> None:
        """Add an output."""
        require(name not in self._results, f"the network already has an output {name!r}")
        self._results[name] = value = self._own(name, x)
        self.outputs += (Spec(name, value.shape, value.dtype),)

    def state(self, name: str, initial: npt.ArrayLike) -> Array:
        """Add a variable that lasts from one call to the next, and return its value at the start of a call."""
        data = np.array(initial)
        x = self._read(name, TensorType(data.shape, data.dtype))
        self.initial_state[name] = data
        return x

    def update(self, name: str, x: Any) -> None:
        """Say what a state variable holds after a call."""
        require(name in self.initial_state, f"the network has no state variable {name!r}")
        value, want = self._own(name, x), self._reads[name].type
        require(value.type == want, f"state variable {name!r} is {want}, and cannot be updated with {value.type}")
        self._updates[name] = value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the network to arrays, and get one array or a tuple. In a traced function, it joins that graph."""
        if self.initial_state:
            raise UnsupportedError(
                f"the network keeps state ({', '.join(self.initial_state)}), so it cannot be called on arrays; "
                "compile it by itself"
            )
        arguments = {**self.defaults, **self.name_arguments(args, kwargs)}
        inputs = {name: Array(as_array(x).value) for name, x in arguments.items()}
        self.check_inputs({name: x.value.type for name, x in inputs.items()})
        # Work on stored weights is deferred, so a result that needs no input is computed here, once.
        values = _values(self.build(inputs, {}).outputs).values()
        outputs = tuple(as_array(x.data) if x.is_weight else Array(x) for x in values)
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | PathLike[str], shapes: Mapping[str, Any] | None = None) -> None:
        """Write a `.rabbet` file. `shapes` gives a shape, or an example array, for each input that is not fixed."""
        from rabbet.frontend import archive

        archive.save(self, Path(path), {} if shapes is None else shapes)

    def build(self, inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        """Apply the network to arrays."""
        if self._recipe is not None:
            return self._recipe(inputs, state)
        require(self._results, "the network has no outputs; add one with network.output(name, array)")
        graph = Graph(tuple(self._reads.values()), (*self._results.values(), *self._updates.values()))
        results = map(Array, graph.inline([{**inputs, **state}[name].value for name in self._reads]))
        return Built({name: next(results) for name in self._results}, {name: next(results) for name in self._updates})

    def specialize(self, types: Mapping[str, TensorType], run_stage: Callable[[Program], NDArray]) -> Program:
        """The program for inputs of these types. `run_stage` runs a program of one output on the call's inputs."""
        state_types = {name: TensorType(x.shape, x.dtype) for name, x in self.initial_state.items()}
        inputs = {name: Array(Value(type, name=name)) for name, type in types.items()}
        state = {name: Array(Value(type, name=name)) for name, type in state_types.items()}
        # The recipe may assign to its arrays, so the values that they start with are set aside.
        reads, unchanged = tuple(x.value for x in (*inputs.values(), *state.values())), _values(state)

        def program(outputs: Mapping[str, Value], updates: Mapping[str, Value], **details: Any) -> Program:
            graph = Graph(reads, (*outputs.values(), *{**unchanged, **updates}.values()))
            _name_layers(graph)
            return Program(graph, tuple(types), tuple(outputs), tuple(state), **details)

        revealed: dict[str, NDArray] = {}

        def reveal(value: Value) -> NDArray:
            stage = program({"stage": value}, {})
            if stage.graph.unbound:
                raise UnsupportedError("a shape inside a loop or a branch depends on values that are computed there")
            if (key := stage.graph.key) not in revealed:
                revealed[key] = run_stage(stage)
            return revealed[key]

        token = _reveal.set(reveal)
        try:
            built = self.build(inputs, state)
        finally:
            _reveal.reset(token)
        whole = program(
            _values(built.outputs), _values(built.state), structure=built.structure, tensors=_values(built.tensors)
        )
        require(not whole.graph.unbound, "an output depends on an input of another network")
        return whole

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments of a positional call, by input name."""
        names = [spec.name for spec in self.inputs]
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), and was given {len(args)}")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f"input {twice.pop()!r} was given twice")
        return dict(zip(names, args, strict=False), **kwargs)

    def check_inputs(self, types: Mapping[str, TensorType]) -> None:
        """Raise `InputError` unless inputs of these names and types fit."""
        specs = {spec.name: spec for spec in self.inputs}
        listing = ", ".join(f"{name!r} {spec}" for name, spec in specs.items())
        for name, type in types.items():
            if (spec := specs.get(name)) is None:
                raise InputError(f"the model has no input {name!r}; it takes {listing}")
            if not spec.admits(type.shape):
                raise InputError(f"input {name!r} has shape {type.shape}, and the model takes {spec}")
            if not dtypes.is_supported(type.dtype) or (spec.dtype is not None and spec.dtype != type.dtype):
                raise InputError(f"input {name!r} has dtype {type.dtype}, and the model takes {spec}")
        if missing := [name for name in specs if name not in types]:
            raise InputError(f"input {missing[0]!r} is missing; the model takes {listing}")

    def _read(self, name: str, type: TensorType) -> Array:
        require(self._recipe is None, "a loaded or traced network cannot be extended; call it inside rb.trace instead")
        require(name not in self._reads, f"the network already has an input or a state variable {name!r}")
        require(dtypes.is_supported(type.dtype), f"{name!r}: tensors cannot hold {type.dtype}")
        self._reads[name] = Value(type, name=name)
        return Array(self._reads[name])

    def _own(self, name: str, x: Any) -> Value:
        require(self._recipe is None, "a loaded or traced network cannot be extended; call it inside rb.trace instead")
        value = as_array(x).value
        if strangers := Graph(tuple(self._reads.values()), (value,)).unbound:
            raise ModelError(f"{name!r} depends on {strangers[0].name!r}, which is an input of another network")
        return value


def _values(arrays: Mapping[str, Array]) -> dict[str, Value]:
    return {name: x.value for name, x in arrays.items()}


def _name_layers(graph: Graph) -> None:
    """Make each node that no file named a layer of its own: conv_1, conv_2 and so on."""
    taken = {layer.name for layer in graph.layers}
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        while not node.layers:
            counts[node.op.name] += 1
            if (name := f"{node.op.name}_{counts[node.op.name]}") not in taken:
                node.layers = (Layer(name, node.op.name),)
