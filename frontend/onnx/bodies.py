"""A file's graphs and functions as lists of calls, and running those on arrays to build a graph of ours."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.noise import Noise
from rabbet.frontend.onnx.registry import Operator
from rabbet.graph import Error, Layer, ModelError, Spec, Value, origin, require

FAULTS = (Error, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, MemoryError)
"""Our errors, and what Python raises when a file gives an operator operands or attributes of the wrong kind."""


def blame(layer: Layer, error: Exception) -> Error:
    """The error as one of ours that names the layer."""
    kind = type(error) if isinstance(error, Error) else ModelError
    return kind(f"layer {layer.name!r} ({layer.op}): {error}")


@dataclass(frozen=True)
class Kept:
    """Collects the tensors, and the layers' results, that the user asked to keep. No others are held."""

    wanted: frozenset[str]
    tensors: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)

    def offer(self, tensors: Mapping[str, Any], layers: Mapping[str, Any]) -> None:
        self.tensors.update({name: tensors[name] for name in self.wanted if name in tensors})
        self.layers.update({name: layers[name] for name in self.wanted if name in layers})


@dataclass(frozen=True)
class Scope:
    """What a body can see. Tensors are kept as values, so that no operator can assign to another's array."""

    names: MutableMapping[str, Any]
    noise: Noise
    kept: Kept


class Runnable(Protocol):
    @property
    def declared(self) -> "Declared": ...

    def run(self, scope: Scope, inputs: Sequence[Any]) -> list[Any]: ...


class Declared(NamedTuple):
    """What the file says of a subgraph's inputs and outputs."""

    inputs: Sequence[Spec] = ()
    outputs: Sequence[Spec] = ()


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute as its operator gets it: a function, which sees the names around the node."""

    body: Runnable
    scope: Scope

    @property
    def declared(self) -> Declared:
        return self.body.declared

    def __call__(self, *inputs: Any, iteration: Array | None = None) -> list[Any]:
        noise = self.scope.noise if iteration is None else self.scope.noise.split(iteration)
        return self.body.run(Scope(ChainMap({}, self.scope.names), noise, self.scope.kept), inputs)


@dataclass(frozen=True)
class Call:
    """One node. It has no layer of its own if it is part of a standard operator's definition."""

    layer: Layer | None
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    graphs: Mapping[str, Runnable] = field(default_factory=dict)
    stream: int | None = None
    """What sets this node's random numbers apart from those of others, if it draws any."""

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its graphs capture."""
        bodies = (body for body in self.graphs.values() if isinstance(body, Body))
        return [*self.inputs, *(name for body in bodies for name in sorted(body.captures))]

    def run(self, scope: Scope) -> None:
        if self.layer is None:
            return self._apply(scope)
        try:
            with origin([self.layer]):
                return self._apply(scope)
        except FAULTS as error:
            raise blame(self.layer, error) from error

    def _apply(self, scope: Scope) -> None:
        keywords = {**self.attributes, **{name: Subgraph(body, scope) for name, body in self.graphs.items()}}
        if self.stream is not None:
            keywords["noise"] = scope.noise.of_node(self.stream)
        given = self.operator(*[_opened(scope.names[name]) if name else None for name in self.inputs], **keywords)
        results = given if isinstance(given, tuple) else (given,)
        if len(results) < len(self.outputs):
            raise ModelError(f"it has {len(self.outputs)} outputs, and its operator gives {len(results)}")
        for name, result in zip(self.outputs, results, strict=False):
            if name:
                scope.names[name] = stored = _stored(result)
                if self.layer and isinstance(stored, Value) and stored.name is None and not stored.is_constant:
                    stored.name = name
        if self.layer and scope.kept.wanted:
            made = {name: scope.names[name] for name in self.outputs if name}
            scope.kept.offer(made, {self.layer.name: next(iter(made.values()))})


@dataclass(frozen=True)
class Body:
    """A graph or a function, with each call after those whose results it reads."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Value]
    calls: Sequence[Call]
    captures: frozenset[str]
    """The names that it reads from the scope around it."""
    declared: Declared = field(default_factory=Declared)
    constant_layers: Mapping[str, Value] = field(default_factory=dict)
    """The values of its Constant nodes, which are no calls, by their layers' names."""

    def run(self, scope: Scope, inputs: Sequence[Any]) -> list[Any]:
        require(len(inputs) == len(self.inputs), f"a graph of {len(self.inputs)} inputs is given {len(inputs)}")
        scope.names.update(self.constants)
        scope.names.update(zip(self.inputs, map(_stored, inputs), strict=True))
        scope.kept.offer(self.constants, self.constant_layers)
        for done, call in enumerate(self.calls):
            call.run(scope)
            for name in self._last_read.get(done, ()):
                # Masks and the like are large, and are made anew for each layer.
                if isinstance(x := scope.names.get(name), Value) and x.is_constant and name not in scope.kept.wanted:
                    del scope.names[name]
        return [_opened(scope.names[name]) for name in self.outputs]

    @cached_property
    def _last_read(self) -> Mapping[int, Sequence[str]]:
        """By each call's position, the results that nothing reads after it."""
        last = {name: position for position, call in enumerate(self.calls) for name in (*call.reads, *call.outputs)}
        found = defaultdict(list)
        for name in {name for call in self.calls for name in call.outputs} - {"", *self.outputs}:
            found[last[name]].append(name)
        return dict(found)


def _stored(x: Any) -> Any:
    return x if x is None or isinstance(x, Sequence) else as_array(x).value


def _opened(x: Any) -> Any:
    return Array(x) if isinstance(x, Value) else x
