"""Networks: recipes that give a graph for each set of input shapes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.declarations import Declaration, flattened, sequence_of
from rabbet.frontend.replay import replay, sizes_from
from rabbet.frontend.sizes import Input, Scope
from rabbet.graph import (
    Error,
    Graph,
    InputError,
    ModelError,
    NDArray,
    Shape,
    ShapeError,
    Spec,
    TensorType,
    UnsupportedError,
    Value,
    dims,
    dtypes,
    fingerprint,
    limits,
    masks,
    require,
)
from rabbet.graph.conditions import assume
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


_TENSOR = Declaration("tensor")

_kept_names: ContextVar[tuple[str, ...]] = ContextVar("kept_names", default=())


def kept_names() -> tuple[str, ...]:
    """For a recipe: the tensors and layers that the user wants back, which it should give even if they are folded."""
    return _kept_names.get()


_chosen_names: ContextVar[tuple[str, ...] | None] = ContextVar("chosen_names", default=None)


def chosen_names() -> tuple[str, ...] | None:
    """For a recipe: the only results that are wanted, so that it may leave out its other outputs. None means all."""
    return _chosen_names.get()


Recipe = Callable[[Mapping[str, Array], Mapping[str, Array]], Built]
"""Builds a graph from the inputs and the state variables, both by name."""


class Network:
    """A neural network, not yet compiled. `rb.load` and `rb.trace` give one; or build one:

    >>> network = rb.Network()
    >>> x = network.input("x", ("batch", 8), "float32")
    >>> network.output("y", nn.relu(x))
    """

    _recipe: Recipe | None = None
    _is_limited = True
    """Whether its recipe follows a file, which is not trusted."""
    _chosen: tuple[str, ...] | None = None
    """The names that `with_outputs` was given."""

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
        self.declarations: dict[str, Declaration] = {}
        """An ONNX file's inputs and outputs as it writes them, by name."""
        self.files: tuple[Path, ...] = ()
        """The files that it was read from: the model, and then its external data."""
        self.signatures: Mapping[str, Network] = {}
        """The file's entry points, by name. They share their state variables with this network."""
        self.key: str | None = None
        """A fingerprint of all that the recipe reads, such as a file's content, by which cached plans are found."""
        self.declared: dict[str, Spec] = {}
        """The inputs as `shapes=` narrowed them, by name."""
        self.ranges: dict[str, range] = {}
        """The sizes that `shapes=` allows each of some open dimensions."""
        self._scope, self._dimensions = Scope(), dict[str, dims.Symbol]()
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

    def input(self, name: str, shape: Sequence[int | str], dtype: npt.DTypeLike = "float32") -> Array:
        """Add an input, and return the array that stands for it. A name in the shape is an open dimension."""
        require(
            all(isinstance(n, str) or (isinstance(n, int | np.integer) and n >= 0) for n in shape),
            f"input {name!r}: the shape {tuple(shape)} is not all sizes and names of open dimensions",
        )
        labels = tuple(n if isinstance(n, str) else int(n) for n in shape)
        extents = [self._dimensions.setdefault(n, dims.Symbol(n)).dim if isinstance(n, str) else n for n in labels]
        x = self._read(name, TensorType(tuple(extents), np.dtype(dtype)))
        self.inputs += (Spec(name, labels, x.dtype),)
        return x

    def output(self, name: str, x: Any) -> None:
        """Add an output."""
        require(name not in self._results, f"the network already has an output {name!r}")
        self._results[name] = value = self._own(name, x)
        self.outputs += (Spec(name, labels_of(value.shape, self._dimensions.values()), value.dtype),)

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
        """Write a `.rabbet` file. Open dimensions stay open, unless `shapes` fixes them or gives an example."""
        from rabbet.frontend import archive

        archive.save(self, Path(path), {} if shapes is None else shapes)

    def with_outputs(self, names: Iterable[str]) -> "Network":
        """A copy that gives only these outputs or inner tensors, and computes nothing that they do not need."""
        chosen = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
        if not chosen or not all(isinstance(name, str) for name in chosen):
            raise InputError(f"with_outputs takes the names of one or more outputs, not {names!r}")
        result, declared = copy(self), {spec.name: spec for spec in self.outputs}
        result._chosen, result.outputs = chosen, tuple(declared.get(name, Spec(name)) for name in chosen)
        result.key = self.key and fingerprint(self.key, "outputs", chosen)
        return result

    def with_input_shapes(self, shapes: Mapping[str, Sequence[int | str | None] | None]) -> "Network":
        """A copy whose inputs have these shapes, whatever a file declares: another batch size, say.

        A name or None is an open dimension, and None for a whole shape admits any rank. The layers stay as they are.
        """
        from rabbet.frontend.shapes import resized

        return resized(self, shapes)

    def infer(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        """The outputs for inputs of these shapes, without compiling. An extent that depends on values is None."""
        from rabbet.frontend.specializing import inferred

        return inferred(self, shapes)

    def for_model(self) -> "Network":
        """The network as one model holds it: with weights that nothing changes once it has been built."""
        return self

    def build(self, inputs: Mapping[str, Array], state: Mapping[str, Array], keep: Sequence[str] = ()) -> Built:
        """Apply the network to arrays. `keep` names inner tensors and layers that will be asked for."""
        if self._chosen is None:
            return self._build(inputs, state, keep)
        inner = [spec.name for spec in self.outputs if spec.dtype is None and spec.name not in self.declarations]
        return _only(self._chosen, self._build(inputs, state, (*keep, *inner)), self.declarations)

    def _build(self, inputs: Mapping[str, Array], state: Mapping[str, Array], keep: Sequence[str]) -> Built:
        if self._recipe is not None:
            # On constants alone a network is computed at once, and so there is no plan to leave anything to.
            is_eager = all(x.value.is_constant for x in (*inputs.values(), *state.values()))
            allowance = limits.Allowance(None if is_eager else masks.unfolded)
            kept, chosen = _kept_names.set(tuple(keep)), _chosen_names.set(self._chosen)
            try:
                with limits.held_to(allowance if self._is_limited else limits.allowance()):
                    return self._recipe(inputs, state)
            finally:
                _kept_names.reset(kept)
                _chosen_names.reset(chosen)
        require(self._results, "the network has no outputs; add one with network.output(name, array)")
        graph = Graph(
            tuple(self._reads.values()), (*self._scope.binds, *self._results.values(), *self._updates.values())
        )
        operands = [{**inputs, **state}[name].value for name in self._reads]
        known = sizes_from([x.shape for x in graph.inputs], operands)
        results = map(Array, replay(graph, operands, known))
        return Built({name: next(results) for name in self._results}, {name: next(results) for name in self._updates})

    def open_shape(self, name: str, rank: int) -> tuple[int | str | None, ...] | None:
        """An input's shape as it is declared, with every axis open if none is. None if the recipe wants plain ints."""
        spec = self._spec(name)
        return (None,) * rank if spec is None or spec.shape is None else spec.shape

    def settle(self, graph: Graph) -> Graph:
        """What is done to the graph that one run of the recipe gives."""
        return graph

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments of a positional call, by input name."""
        names = [spec.name for spec in self.inputs]
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), and was given {len(args)}")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f"input {twice.pop()!r} was given twice")
        arguments = dict(zip(names, args, strict=False), **kwargs)
        return flattened(arguments, self.declarations) if self._containers else arguments

    def check_inputs(self, types: Mapping[str, TensorType]) -> None:
        """Raise `InputError` unless inputs of these names and types fit."""
        for name, type in types.items():
            self.check_name(name)
            self._check_type(self._spec(name) or Spec(name), type)
        if missing := [x.name for x in self.inputs if x.name not in types and x.name not in self._containers]:
            raise InputError(f"input {missing[0]!r} is missing; the model takes {self._listing}")

    def check_name(self, name: str) -> None:
        if self._spec(name) is None:
            raise InputError(f"the model has no input {name!r}; it takes {self._listing}")

    def blame(self, error: ModelError, types: Mapping[str, TensorType]) -> Error:
        """The error for a recipe that failed. Sizes that do not fit are blamed on the caller, who chose them."""
        fixed = {spec.name for spec in self.inputs if spec.is_fixed}
        chosen = [f"{name!r} of shape {x.shape}" for name, x in types.items() if name not in fixed]
        if not chosen or not (self._is_limited or isinstance(error, ShapeError)):
            return error
        kind = InputError if self._is_limited else TracedShapeError
        blamed = kind(f"the model cannot take input {' with '.join(chosen)}: {error}")
        return blamed.with_traceback(error.__traceback__)

    @cached_property
    def _containers(self) -> frozenset[str]:
        """The inputs that are sequences or optionals. One that a call leaves out is empty."""
        return frozenset(x.name for x in self.inputs if not self.declarations.get(x.name, _TENSOR).is_tensor)

    @property
    def _listing(self) -> str:
        return ", ".join(f"{spec.name!r} {spec}" for spec in self.inputs)

    def _spec(self, name: str) -> Spec | None:
        if name in self._containers or sequence_of(name) in self._containers:
            return self.declarations[name if name in self._containers else sequence_of(name)].spec(name)
        return self.declared.get(name) or next((x for x in (*self.inputs, *self.overridable) if x.name == name), None)

    def _check_type(self, spec: Spec, type: TensorType) -> None:
        if not spec.admits(type.shape):
            raise InputError(f"input {spec.name!r} has shape {type.shape}, and the model takes {spec}")
        if not dtypes.is_supported(type.dtype) or (spec.dtype is not None and spec.dtype != type.dtype):
            raise InputError(f"input {spec.name!r} has dtype {type.dtype}, and the model takes {spec}")
        for n, label in zip(type.shape, spec.shape or (), strict=False):
            if isinstance(label, str) and label in self.ranges and not _is_within(n, self.ranges[label]):
                allowed = self.ranges[label]
                steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
                raise InputError(
                    f"input {spec.name!r} has shape {type.shape}, and the model takes {label!r} from {allowed[0]} to "
                    f"{allowed[-1]}{steps}"
                )

    def _read(self, name: str, type: TensorType) -> Array:
        require(self._recipe is None, "a loaded or traced network cannot be extended; call it inside rb.trace instead")
        require(name not in self._reads, f"the network already has an input or a state variable {name!r}")
        require(dtypes.is_supported(type.dtype), f"{name!r}: tensors cannot hold {type.dtype}")
        self._reads[name] = value = Input(type, name=name)
        value.scope = self._scope
        return Array(value)

    def _own(self, name: str, x: Any) -> Value:
        require(self._recipe is None, "a loaded or traced network cannot be extended; call it inside rb.trace instead")
        value = as_array(x).value
        if strangers := Graph(tuple(self._reads.values()), (value,)).unbound:
            raise ModelError(f"{name!r} depends on {strangers[0].name!r}, which is an input of another network")
        return value


def _only(names: Sequence[str], built: Built, declarations: Mapping[str, Declaration]) -> Built:
    """With these outputs and inner tensors as its outputs."""
    found, structure = {**built.tensors, **built.outputs}, list[Any]()
    for name in names:
        if name not in found and declarations.get(name, _TENSOR).is_tensor:
            raise InputError(f"with_outputs names {name!r}, and the network has no such output or tensor")
        structure.append(name if name in found else [key for key in built.outputs if sequence_of(key) == name])
    outputs = {key: found[key] for part in structure for key in ([part] if isinstance(part, str) else part)}
    nested = None if structure == list(outputs) else tuple(structure) if len(structure) > 1 else structure[0]
    return replace(built, outputs=outputs, structure=nested)


def _is_within(size: int, allowed: range) -> bool:
    return assume(size >= allowed.start, size < allowed.stop, (size - allowed.start) % allowed.step == 0)


def _values(arrays: Mapping[str, Array]) -> dict[str, Value]:
    return {name: x.value for name, x in arrays.items()}


def labels_of(shape: Shape, named: Collection[dims.Symbol]) -> tuple[int | str | None, ...]:
    """A shape as a `Spec` has it: an open extent is the name of the dimension that it is, or None."""
    symbols = [dims.sole_atom(n) for n in shape]
    return tuple(x.name if x in named else None if dims.is_open(n) else n for n, x in zip(shape, symbols, strict=True))  # type: ignore[union-attr]
