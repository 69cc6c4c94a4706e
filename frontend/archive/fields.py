"""The kinds of value that a manifest holds. Each is a function that checks a piece of JSON and gives its meaning."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from rabbet.graph import DType, Layer, ModelError, Shape, dims
from rabbet.graph.conditions import Condition, Guard, Relation
from rabbet.graph.dims import Symbol

T = TypeVar("T")
Field: TypeAlias = Callable[[Any], T]

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
    "int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3",
    "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
)  # fmt: skip
_MOST_AXES = 64


def _expect(condition: bool, data: Any, wanted: str) -> None:
    if not condition:
        raise ModelError(f"it has {reprlib.repr(data)} where {wanted} belongs")


def text(data: Any) -> str:
    _expect(type(data) is str, data, "a name")
    return str(data)


def flag(data: Any) -> bool:
    _expect(type(data) is bool, data, "true or false")
    return bool(data)


def integer(data: Any) -> int:
    _expect(type(data) is int and -(2**63) <= data < 2**63, data, "an integer")
    return int(data)


def natural(data: Any) -> int:
    _expect(integer(data) >= 0, data, "a size")
    return int(data)


def size(data: Any) -> int:
    """An integer, or an open size that the reader has put in place of its reference."""
    return data if dims.is_open(data) else integer(data)


def extent(data: Any) -> int:
    return data if dims.is_open(data) else natural(data)


def symbol(data: Any) -> Symbol:
    _expect(isinstance(atom := dims.sole_atom(data), Symbol), data, "a symbol")
    return cast(Symbol, atom)


def guard(data: Any) -> Guard:
    _expect(type(data) is list and len(data) == 3, data, "a guard")
    relation = Relation(one_of(*(x.value for x in Relation))(data[1]))
    return Guard(Condition(size(data[0]), relation), None if data[2] is None else Layer(*many(text, 2)(data[2])))


def label(data: Any) -> int | str | None:
    """An extent as a `Spec` has it."""
    return data if data is None or type(data) is str else natural(data)


def real(data: Any) -> float:
    _expect(type(data) in (int, float) or data in ("inf", "-inf", "nan"), data, "a number")
    return float(data)


def one_of(*choices: T) -> Field[T]:
    def choice(data: Any) -> T:
        _expect(type(data) is type(choices[0]) and data in choices, data, f"one of {reprlib.repr(choices)}")
        return choices[choices.index(data)]

    return choice


def many(field: Field[T], length: int | None = None) -> Field[tuple[T, ...]]:
    def items(data: Any) -> tuple[T, ...]:
        _expect(type(data) is list and length in (None, len(data)), data, f"a list of {length or 'any length'}")
        return tuple(map(field, data))

    return items


def one_or_many(field: Field[T]) -> Field[T | tuple[T, ...]]:
    return lambda data: many(field)(data) if type(data) is list else field(data)


def shape(data: Any) -> Shape:
    _expect(len(extents := many(extent)(data)) <= _MOST_AXES, data, "a shape")
    return extents


def dtype(data: Any) -> DType:
    return np.dtype(one_of(*DTYPES)(data))


def graph(data: Any) -> Any:
    """A nested graph, which the reader builds, as it needs the rest of the file."""
    return data


integers = many(integer)
sizes = many(size)
pairs = many(many(size, 2))
