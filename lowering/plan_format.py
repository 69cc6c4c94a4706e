"""A plan as JSON, and a plan with some of its parts replaced. Both follow from the classes of `plan.py`."""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from inspect import signature
from typing import Any

import numpy as np

from rabbet.graph import Layer, TensorType, conditions, dims, program
from rabbet.lowering import plan as schema
from rabbet.lowering.plan import Plan

_RECORDS: tuple[type, ...] = (
    Plan, schema.Buffer, schema.Tensor, schema.Launch, schema.Copy, schema.Bind, schema.Loop, schema.Branch,
    schema.Port, schema.Offset, schema.Arena, schema.Edge, schema.PlacedLayer, schema.Domain, TensorType, Layer,
    conditions.Guard, conditions.Condition, dims.Dim, dims.Symbol, dims.Quotient, dims.Extreme,
)  # fmt: skip
_ENUMS = (schema.Storage, schema.Strategy, program.Role, program.Caution, conditions.Relation)
_FIELDS = {kind: tuple(signature(kind).parameters) for kind in _RECORDS}
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (*_RECORDS, *_ENUMS)},
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(pairs),
    "dtype": np.dtype,
    "array": lambda text, shape, dtype: np.frombuffer(base64.b64decode(text), dtype).reshape(shape),
}


def to_json(record: Plan | schema.Domain) -> str:
    """All but a plan's code. Each record is a row of its kind and its fields, to which others refer by number."""
    rows: list[list[Any]] = []
    numbers: dict[object, int] = {}

    def encode(x: Any) -> Any:
        if x is None or type(x) in (int, str, bool, float):
            return x
        if type(x) is tuple:
            return list(map(encode, x))
        # Equal sizes share a row, and so do records that are one object.
        key = x if isinstance(x, dims.Dim | np.dtype) else id(x)
        if key not in numbers:
            kind, fields = _parts(x)
            rows.append([kind, *map(encode, fields)])
            numbers[key] = len(rows) - 1
        return {"row": numbers[key]}

    encode(replace(record, code=()) if isinstance(record, Plan) else record)
    return json.dumps(rows, separators=(",", ":"))


def from_json(text: str) -> Any:
    made: list[Any] = []

    def decode(x: Any) -> Any:
        return tuple(map(decode, x)) if type(x) is list else made[x["row"]] if type(x) is dict else x

    for kind, *fields in json.loads(text):
        made.append(_MAKERS[kind](*map(decode, fields)))
    return made[-1]


def _parts(x: Any) -> tuple[str, Sequence[Any]]:
    if isinstance(x, Enum):
        return type(x).__name__, [x.value]
    if isinstance(x, np.dtype):
        return "dtype", [x.name]
    if isinstance(x, np.ndarray):
        return "array", [base64.b64encode(x.tobytes()).decode(), x.shape, x.dtype]
    if isinstance(x, list | dict):
        return type(x).__name__, list(x.items() if isinstance(x, dict) else x)
    if type(x) not in _FIELDS:
        raise TypeError(f"a plan cannot be stored with a {type(x).__name__} in it")
    return type(x).__name__, [getattr(x, name) for name in _FIELDS[type(x)]]


def replacing(x: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of a plan, or of a part of one, with what `change` gives for each object of a kind."""
    if isinstance(x, kind):
        return change(x)
    if type(x) is tuple:
        return tuple([replacing(item, kind, change) for item in x])
    if type(x) not in _FIELDS or isinstance(x, dims.Dim | dims.Symbol | conditions.Guard | Layer):
        return x
    return type(x)(*[replacing(getattr(x, name), kind, change) for name in _FIELDS[type(x)]])
