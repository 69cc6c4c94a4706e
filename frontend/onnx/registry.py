"""The table of ONNX operators.

An operator is a function over `xp`. It takes a node's inputs in order, with None for those left out, and its
attributes as keywords; it gives one result, or a tuple of them. A sequence is a list, or one of the stand-ins of
`operators/sequences.py`, and an empty optional is None.
Two keywords are supplied to the functions that ask for them: `outputs`, the node's number of outputs, and `noise`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rabbet.frontend.array import Array
from rabbet.frontend.sizes import concrete, sizes_of
from rabbet.graph import ModelError, dtypes

Operator: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Operator)
Choice = TypeVar("Choice")

NEWEST_OPSET = 29
MICROSOFT = "com.microsoft"

OPERATORS: defaultdict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)
"""By domain and name, and then by the opset from which each function holds."""


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Make the decorated function the meaning of these operators, from opset `since` until a later one is given."""

    def register(function: Function) -> Function:
        for name in names:
            assert since not in OPERATORS[domain, name], f"{name} is defined twice"
            OPERATORS[domain, name][since] = function
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def numbers(x: Any) -> list[Any]:
    """The elements of something that decides a shape: an input, or the attribute that it was in an older opset."""
    return list((concrete(x) if isinstance(x, Array) else np.asarray(x)).ravel().tolist())


def number(x: Any) -> Any:
    """The one element of something that decides a shape."""
    return _only(numbers(x))


def sizes(x: Any) -> list[int]:
    """As `numbers`, for sizes and offsets, which stay open where they depend on the call."""
    return sizes_of(x) if isinstance(x, Array) and dtypes.is_integer(x.dtype) else numbers(x)


def size(x: Any) -> Any:
    return _only(sizes(x))


def _only(elements: list[Any]) -> Any:
    if len(elements) != 1:
        raise ModelError(f"one number is wanted, not {len(elements)}")
    return elements[0]


def choose(name: str, choices: Mapping[str, Choice]) -> Choice:
    """What the value of an attribute stands for."""
    if name not in choices:
        raise ModelError(f"{name!r} is none of {', '.join(choices)}")
    return choices[name]
