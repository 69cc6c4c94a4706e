"""A file's graphs and functions as lists of calls, and running those on arrays to build a graph of ours."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.noise import Noise
from rabbet.frontend.onnx.registry import Operator
from rabbet.frontend.onnx.tensors import MOST_ELEMENTS
from rabbet.frontend.stages import holding
from rabbet.graph import Error, Layer, ModelError, Spec, UnsupportedError, Value, origin, require

FAULTS = (Error, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, MemoryError)
"""Our errors, and what Python raises when a file gives an operator operands or attributes of the wrong kind."""


def blame(layer: Layer, error: Exception) -> Error:
    """The error as one of ours that names the layer."""
    kind = type(error) if isinstance(error, Error) else ModelError
    return kind(f"layer {layer.name!r} ({layer.op}): {error}")


@dataclass(frozen=True)
class Scope:
    """What a body can see. Tensors are kept as values, so that no operator can assign to another's array."""

    names: MutableMapping[str, Any]
    noise: Noise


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
        return self.body.run(Scope(ChainMap({}, self.scope.names), noise), inputs)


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
                if type(stored) is Value:
                    _check_size(stored)
                    if self.layer and stored.name is None and not stored.is_constant:
                        stored.name = name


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

    def run(self, scope: Scope, inputs: Sequence[Any]) -> list[Any]:
        require(len(inputs) == len(self.inputs), f"a graph of {len(self.inputs)} inputs is given {len(inputs)}")
        scope.names.update(self.constants)
        scope.names.update(zip(self.inputs, map(_stored, inputs), strict=True))
        done = 0
        with holding(lambda: map(scope.names.get, self._read_from(done))):
            for call in self.calls:
                call.run(scope)
                done += 1
        return [_opened(scope.names[name]) for name in self.outputs]

    def _read_from(self, first: int) -> Iterator[str]:
        """The names that the calls from one on, and the outputs, read."""
        for call in self.calls[first:]:
            yield from call.inputs
            for body in call.graphs.values():
                yield from sorted(body.captures) if isinstance(body, Body) else ()
        yield from self.outputs


def _check_size(x: Value) -> None:
    # A few damaged bytes can ask for any size, which must be refused before memory is taken for it.
    if x.size > MOST_ELEMENTS:
        raise UnsupportedError(f"it gives {x.type}, and a tensor has at most {MOST_ELEMENTS:,} elements")


def _stored(x: Any) -> Any:
    return x if x is None or isinstance(x, list) else as_array(x).value


def _opened(x: Any) -> Any:
    return Array(x) if type(x) is Value else x
