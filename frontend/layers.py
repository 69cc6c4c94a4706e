"""Recording a function over `xp` as one node, which a backend may take whole."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from rabbet.frontend.array import Array, as_array
from rabbet.graph import Composite, Kind, Value
from rabbet.graph import primitives as p

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def layer(kind: Kind) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Make the decorated function an operator, named after it without any leading underscore.

    Its positional arguments are the node's inputs, all arrays. Its keyword-only arguments are the attributes: they are
    hashable, and normalised by the caller, so that equal layers have equal attributes. It returns one array, or a tuple
    of several. The operator is `Op.by_name[name]`.
    """

    def record(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        body: Callable[..., Any] = function
        defaults = function.__kwdefaults__ or {}

        def expand(*inputs: Value, **attrs: Any) -> Sequence[Value]:
            result = body(*map(Array, inputs), **attrs)
            return [x.value for x in result] if isinstance(result, tuple) else [result.value]

        op = Composite(function.__name__.lstrip("_"), kind, expand)

        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            inputs = [as_array(x).value for x in args]
            if kind is Kind.ELEMENTWISE:
                inputs = [with_rank(x, max(x.ndim for x in inputs)) for x in inputs]
            outputs = tuple(map(Array, op.apply(*inputs, **{**defaults, **kwargs})))
            return cast(Result, outputs if len(outputs) > 1 else outputs[0])

        return call

    return record


def with_rank(x: Value, rank: int) -> Value:
    """`x` with leading extents of 1 added."""
    return x if x.ndim == rank else p.reshape(x, shape=(1,) * (rank - x.ndim) + x.shape)
