"""Operators that users define, as functions over `xp`."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_operators: dict[tuple[str | None, str], Callable[..., Any]] = {}


def custom_operator(name: str, *, domain: str | None = None) -> Callable[[Function], Function]:
    """Let the decorated function stand for the operator `name` in the ONNX and TFLite files that are loaded later.

    It takes the layer's inputs as arrays and its attributes as keywords, and returns an array or a tuple of them.
    With `domain`, it serves only that ONNX domain, and may replace one of rabbet's operators ("" is ONNX's own).
    """

    def register(function: Function) -> Function:
        _operators[domain, name] = function
        return function

    return register


def find(name: str, domain: str | None = None) -> Callable[..., Any] | None:
    """The function that was registered under exactly this name and domain, if any."""
    return _operators.get((domain, name))
