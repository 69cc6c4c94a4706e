"""Networks: recipes that give a graph for each set of input shapes."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.stages import Stages, staged_by
from rabbet.graph import (
    Error,
    Graph,
    InputError,
    ModelError,
    NDArray,
    Program,
    ShapeError,
    Spec,
    TensorType,
    UnsupportedError,
    Value,
    dtypes,
    limits,
    masks,
    require,
)
from rabbet.graph.errors import TracedShapeError


@dataclass
class Built:
    """What one run of a recipe gives."""

    outputs: Mapping[str, Array]
    state: Mapping[str, Array] = field(default_factory=dict)
    """The next value of each state variable that changes."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """Inner tensors, by the names that the user knows. Of the constants, those in `kept_names()` are enough."""
    structure: Any = None


@dataclass(frozen=True)
class Header:
    """The fixed fields in which a file describes itself. Those that it lacks are empty."""

    producer: str = ""
    producer_version: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""


_kept_names: ContextVar[tuple[str, ...]] = ContextVar("kept_names", default=())


def kept_names() -> tuple[str, ...]:
    """For a recipe: the tensors and layers that the user wants back, which it should give even if they are folded."""
    return _kept_names.get()


Recipe = Callable[[Mapping[str, Array], Mapping[str, Array]], Built]
"""Builds a graph from the inputs and the state variables, both by name."""


class Network:
    """A neural network, not yet compiled. `rb.load` and `rb.trace` give one; or build one, at fixed shapes:

    >>> network = rb.Network()
    >>> x = network.input("x", (1, 8), "float32")
    >>> network.output("y", nn.relu(x))
    """

    _is_limited = True
    """Whether its recipe follows a file, which is not trusted."""

    def __init__(self) -> None:
        self.inputs: tuple[Spec, ...] = ()
        self.outputs: tuple[Spec, ...] = ()
        self.initial_state: dict[str, NDArray] = {}
        self.defaults: dict[str, NDArray] = {}
        """Values for the inputs that a call may leave out."""
        self.overridable: tuple[Spec, ...] = ()
        """Further inputs, each of which is a constant of the network unless a call gives it."""
        self.metadata: dict[str, str | bytes] = {}
        """What the file says about itself, such as a list of labels."""
        self.header = Header()
        self.files: tuple[Path, ...] = ()
        """The files that it was read from: the model, and then its external data."""
        self.signatures: Mapping[str, Network] = {}
        """The file's entry points, by name. They share their state variables with this network."""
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

    def for_model(self) -> "Network":
        """The network as one model holds it: with weights that nothing changes once it has been built."""
        return self

    def build(self, inputs: Mapping[str, Array], state: Mapping[str, Array], keep: Sequence[str] = ()) -> Built:
        """Apply the network to arrays. `keep` names inner tensors and layers that will be asked for."""
        if self._recipe is not None:
            # On constants alone a network is computed at once, and so there is no plan to leave anything to.
            is_eager = all(x.value.is_constant for x in (*inputs.values(), *state.values()))
            allowance = limits.Allowance(None if is_eager else masks.unfolded)
            token = _kept_names.set(tuple(keep))
            try:
                with limits.held_to(allowance if self._is_limited else limits.allowance()):
                    return self._recipe(inputs, state)
            finally:
                _kept_names.reset(token)
        require(self._results, "the network has no outputs; add one with network.output(name, array)")
        graph = Graph(tuple(self._reads.values()), (*self._results.values(), *self._updates.values()))
        results = map(Array, graph.inline([{**inputs, **state}[name].value for name in self._reads]))
        return Built({name: next(results) for name in self._results}, {name: next(results) for name in self._updates})

    def specialize(
        self, types: Mapping[str, TensorType], run_stage: Callable[[Program], NDArray], keep: Sequence[str] = ()
    ) -> Program:
        """The program for inputs of these types, from its last stage on. `run_stage` gives a stage's first output."""
        inputs = {name: Value(type, name=name) for name, type in types.items()}
        state = {name: Value(TensorType(x.shape, x.dtype), name=name) for name, x in self.initial_state.items()}
        with staged_by(stages := Stages(inputs, state, run_stage, self._settler())):
            try:
                built = self.build(_arrays(inputs), _arrays(state), keep)
            except ModelError as error:
                if not (self._is_limited or isinstance(error, ShapeError)):
                    raise
                raise self._blaming_inputs(error, types) from None
        following = list({**state, **_values(built.state)}.values())
        return stages.rest(_values(built.outputs), following, structure=built.structure, tensors=_values(built.tensors))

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
        specs = {spec.name: spec for spec in (*self.inputs, *self.overridable)}
        listing = ", ".join(f"{spec.name!r} {spec}" for spec in self.inputs)
        for name, type in types.items():
            if (spec := specs.get(name)) is None:
                raise InputError(f"the model has no input {name!r}; it takes {listing}")
            if not spec.admits(type.shape):
                raise InputError(f"input {name!r} has shape {type.shape}, and the model takes {spec}")
            if not dtypes.is_supported(type.dtype) or (spec.dtype is not None and spec.dtype != type.dtype):
                raise InputError(f"input {name!r} has dtype {type.dtype}, and the model takes {spec}")
        if missing := [spec.name for spec in self.inputs if spec.name not in types]:
            raise InputError(f"input {missing[0]!r} is missing; the model takes {listing}")

    def _blaming_inputs(self, error: ModelError, types: Mapping[str, TensorType]) -> Error:
        """Sizes that do not fit together are the caller's mistake, if the caller chose any."""
        fixed = {spec.name for spec in self.inputs if spec.is_fixed}
        chosen = [f"{name!r} of shape {x.shape}" for name, x in types.items() if name not in fixed]
        if not chosen:
            return error
        kind = InputError if self._is_limited else TracedShapeError
        blamed = kind(f"the model cannot take input {' with '.join(chosen)}: {error}")
        return blamed.with_traceback(error.__traceback__)

    def _settler(self) -> Callable[[Graph], Graph]:
        """What is done to each part of the graph that one run of the recipe gives."""
        return lambda graph: graph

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


def _arrays(values: Mapping[str, Value]) -> dict[str, Array]:
    return {name: Array(x) for name, x in values.items()}
