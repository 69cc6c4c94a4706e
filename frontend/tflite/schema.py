"""TFLite's schema: the readers that LiteRT generates from it, and what they tell about its tables and enums."""

import inspect
import re
import struct
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

import flatbuffers


def _import_generated() -> Any:
    # Importing the package would load LiteRT's native runtime, with global symbols. This module needs none of it.
    package = find_spec("ai_edge_litert")
    spec = package and PathFinder.find_spec("schema_py_generated", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("reading a TFLite file takes the package ai-edge-litert", name="ai_edge_litert")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


generated = _import_generated()


class Field(NamedTuple):
    """A field of a table: its generated accessor, and what it holds if a file leaves it out."""

    read: Callable[[Any], Any]
    default: Any


@cache
def names(enumeration: str) -> dict[int, str]:
    """The members of an enum or a union, by number."""
    return {number: name for name, number in vars(getattr(generated, enumeration)).items() if name[0] != "_"}


@cache
def fields(table: str) -> dict[str, Field]:
    """The fields of a table under the schema's names, such as "stride_w"."""
    accessors = vars(getattr(generated, table))
    found = {}
    for name, parameter in inspect.signature(getattr(generated, f"{table}T")).parameters.items():
        accessor = name[0].upper() + name[1:]
        # Of a vector of tables, only the length can be read without an index.
        read = next(accessors[key] for end in ("AsNumpy", "Length", "") if (key := accessor + end) in accessors)
        found[re.sub("(?=[A-Z])", "_", name).lower()] = Field(read, parameter.default)
    return found


def member(union: str, kind: int, found: Any) -> Any:
    """The reader of the table that a union holds. None if it holds none, or one that the schema lacks."""
    if not kind or found is None or kind not in names(union):
        return None
    table = getattr(generated, names(union)[kind])()
    table.Init(found.Bytes, found.Pos)
    return table


def undefined_slots(table: Any) -> dict[int, int]:
    """The offset of each field of a table that comes from a newer schema, by number. It is 0 for one left out."""
    # A vtable has its own size, the table's size, and then an offset for each field, all in 16 bits.
    raw = table._tab
    (back,) = struct.unpack_from("<i", raw.Bytes, raw.Pos)
    (size,) = struct.unpack_from("<H", raw.Bytes, raw.Pos - back)
    return {slot: raw.Offset(4 + 2 * slot) for slot in range(_slots(type(table).__name__), size // 2 - 2)}


@cache
def _slots(table: str) -> int:
    """How many fields a table has, deprecated ones included."""
    getattr(generated, f"{table}Start")(builder := flatbuffers.Builder(0))
    return len(builder.current_vtable)
