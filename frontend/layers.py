"""Recording a function over `xp` as one node, which a backend may take whole."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from rabbet.frontend.array import Array, as_array
from rabbet.frontend.xp.operands import ranked
from rabbet.graph import Composite, Kind, Value
from rabbet.graph.attributes import Attributes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_operators: dict[Callable[..., Any], Composite] = {}


def layer(
    kind: Kind, attributes: type[Attributes] | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Make the decorated function an operator, named after it without any leading underscore.

    Its positional arguments are the node's inputs, all arrays. Its keyword-only arguments are the fields of
    `attributes`: they are hashable, and normalised by the caller, so that equal layers have equal attributes. It
    returns one array, or a tuple of several. `operator_of` gives the operator.
    """

    def record(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        body: Callable[..., Any] = function
        defaults = function.__kwdefaults__ or {}

        def expand(*inputs: Value, **attrs: Any) -> Sequence[Value]:
            result = body(*map(Array, inputs), **attrs)
            return [x.value for x in result] if isinstance(result, tuple) else [result.value]

        op = Composite(function.__name__.lstrip("_"), kind, expand, attributes)

        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            inputs = [as_array(x).value for x in args]
            if kind is Kind.ELEMENTWISE:
                inputs = [ranked(x, max(x.ndim for x in inputs)) for x in inputs]
            outputs = tuple(map(Array, op.apply(*inputs, **{**defaults, **kwargs})))
            return cast(Result, outputs if len(outputs) > 1 else outputs[0])

        _operators[call] = op
        return call

    return record


def operator_of(function: Callable[..., Any]) -> Composite:
    """The operator of the nodes that a function under `layer` records."""
    return _operators[function]
