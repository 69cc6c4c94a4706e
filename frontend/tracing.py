"""Turning a function over arrays into a network."""

import ast
import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import update_wrapper
from typing import Any

import numpy as np

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.captured import CapturedWeights
from rabbet.frontend.network import Built, Network
from rabbet.frontend.snapshot import snapshot
from rabbet.graph import Graph, InputError, ModelError, Spec, TensorType, dtypes, require


def trace(function: Callable[..., Any]) -> Network:
    """The network that a function over `xp` and `nn` computes. The function runs once for each set of input shapes.

    Inputs are named after its parameters. It may take and return tuples and dicts of arrays, and a parameter that a
    call leaves out keeps its default. The network can still be called on arrays, so this works as a decorator.
    """
    if isinstance(function, Network):
        return function
    require(callable(function), f"rb.trace takes a function, not a {type(function).__name__}")
    return Traced(function)


class Traced(Network):
    """A function as a network. An array inside an argument is named as Python reaches it: `batch['ids']`, `pair[0]`."""

    _is_limited = False
    _needs_snapshot = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        update_wrapper(self, function, updated=())
        self._function, self._signature = function, inspect.signature(function)
        self._weights = CapturedWeights()
        self.inputs = tuple(
            Spec(name)
            for name, parameter in self._signature.parameters.items()
            if parameter.default is parameter.empty and not _is_variadic(parameter)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with NumPy arrays made into arrays of `xp`."""
        return self._function(*_adopted(args), **_adopted(kwargs))

    def for_model(self) -> Network:
        network = copy(self)
        network._weights = CapturedWeights()
        network._needs_snapshot = True
        return network

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        signature = self._signature
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"the model takes ({', '.join(signature.parameters)}): {error}") from None
        given = {name: x for name, x in arguments.items() if not (x is None is signature.parameters[name].default)}
        if all(type(x) is np.ndarray for x in given.values()):
            return given
        return dict(leaf for name, argument in given.items() for leaf in _leaves(name, argument))

    def check_inputs(self, types: Mapping[str, TensorType]) -> None:
        self._bind(types)
        for name, type in types.items():
            if not dtypes.is_supported(type.dtype):
                raise InputError(f"input {name!r} has dtype {type.dtype}, and tensors hold only numbers")
            self._check_type(self.declared.get(name, Spec(name)), type)

    def check_name(self, name: str) -> None:
        if _path(name)[0] not in self._signature.parameters:
            raise InputError(
                f"the model has no input {name!r}; it takes {', '.join(map(repr, self._signature.parameters))}"
            )

    def _recipe(self, inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        if self._needs_snapshot:
            self._function, self._needs_snapshot = snapshot(self._function), False
            self._signature = inspect.signature(self._function)
        bound = self._bind(inputs)
        outputs: dict[str, Array] = {}
        structure = _name_results(self._function(*bound.args, **bound.kwargs), None, outputs)
        require(outputs, "the traced function returns no array")
        return Built(outputs, structure=None if isinstance(structure, str) else structure)

    def open_shape(self, name: str, rank: int) -> tuple[int | str | None, ...] | None:
        return self.declared[name].shape if name in self.declared else None

    def settle(self, graph: Graph) -> Graph:
        return self._weights.substituted(graph)

    def _bind(self, inputs: Mapping[str, Any]) -> inspect.BoundArguments:
        """The call that these inputs stand for. It follows from their names, by which plans are cached."""
        signature = self._signature
        arguments = _nest([(_path(name), x) for name, x in inputs.items()])
        listing = ", ".join(map(repr, signature.parameters))
        if unknown := [name for name in arguments if name not in signature.parameters]:
            raise InputError(f"the model has no input {unknown[0]!r}; it takes {listing}")
        if missing := [spec.name for spec in self.inputs if spec.name not in arguments]:
            raise InputError(f"input {missing[0]!r} is missing; the model takes {listing}")
        bound = signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound


class _Field(str):
    """A step in a path that is a named tuple's field, not a dict's key."""


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _adopted(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {key: _adopted(item) for key, item in x.items()}
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))(map(_adopted, x))
    return as_array(x) if isinstance(x, np.ndarray) else x


def _leaves(name: str, x: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in an argument, with their names. Lists that hold only numbers are arrays."""
    if isinstance(x, Mapping):
        if strangers := [key for key in x if type(key) is not str]:
            raise InputError(f"input {name!r} has the key {strangers[0]!r}, and keys must be strings")
        parts = {f"{name}[{key!r}]": item for key, item in x.items()}
    elif isinstance(x, tuple) and hasattr(x, "_fields"):
        parts = {f"{name}.{field}": item for field, item in zip(x._fields, x, strict=True)}
    elif isinstance(x, tuple) or (isinstance(x, list) and not _is_literal(x)):
        parts = {f"{name}[{position}]": item for position, item in enumerate(x)}
    else:
        yield name, x
        return
    for part in parts.items():
        yield from _leaves(*part)


def _is_literal(x: Any) -> bool:
    return all(map(_is_literal, x)) if isinstance(x, list) else isinstance(x, int | float | complex | np.generic)


def _path(name: str) -> list[Any]:
    """The steps from the parameters to the array of this name."""

    def steps(expression: ast.expr) -> list[Any]:
        match expression:
            case ast.Name(parameter):
                return [parameter]
            case ast.Attribute(outer, field):
                return [*steps(outer), _Field(field)]
            case ast.Subscript(outer, ast.Constant(str() | int() as key)):
                return [*steps(outer), key]
        raise SyntaxError

    try:
        return steps(ast.parse(name, mode="eval").body)
    except (SyntaxError, ValueError):
        return [name]


def _nest(leaves: Sequence[tuple[Sequence[Any], Any]]) -> Any:
    """The tuples and dicts in which each path leads to its array."""
    branches: dict[Any, list[tuple[Sequence[Any], Any]]] = {}
    for path, x in leaves:
        if not path:
            if len(leaves) > 1:
                raise InputError("an input was given both as one array and in parts")
            return x
        branches.setdefault(path[0], []).append((path[1:], x))
    parts = {step: _nest(inner) for step, inner in branches.items()}
    kinds = set(map(type, parts))
    if kinds == {_Field}:
        return namedtuple("Fields", parts)(*parts.values())
    if int not in kinds:
        return parts
    if parts.keys() != set(range(len(parts))):
        raise InputError(f"a tuple among the inputs has only the items {list(parts)}; each must hold an array")
    return tuple(parts[position] for position in range(len(parts)))


def _name_results(result: Any, name: str | None, outputs: dict[str, Array]) -> Any:
    """Add the arrays in a result to `outputs`, and return the result with their names in their places."""
    if isinstance(result, Mapping):
        prefix = "" if name is None else f"{name}_"
        return {key: _name_results(item, f"{prefix}{key}", outputs) for key, item in result.items()}
    name = "output" if name is None else name
    if isinstance(result, tuple | list):
        items = [_name_results(item, f"{name}_{position}", outputs) for position, item in enumerate(result)]
        return items if isinstance(result, list) else tuple(items)
    if not isinstance(result, Array | np.ndarray | np.generic | int | float | complex):
        raise ModelError(f"the traced function returns a {type(result).__name__} as {name!r}, which is not an array")
    require(name not in outputs, f"two results of the traced function would both be called {name!r}")
    outputs[name] = as_array(result)
    return name
