"""Sequences and optionals. They are lists and None while the graph is built, and leave no trace in it."""

from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.bodies import Subgraph
from rabbet.frontend.onnx.operators.shapes import pieces
from rabbet.frontend.onnx.registry import number, numbers, operator
from rabbet.graph import require


def _place(position: Array, length: int, spare: int = 0) -> int:
    place: int = number(position)
    require(-length <= place < length + spare, f"a sequence of {length} has no position {place}")
    return place + length if place < 0 else place


@operator("SequenceEmpty", "SequenceConstruct")
def construct(*items: Array, dtype: int = 1) -> list[Array]:
    return list(items)


@operator("SequenceLength")
def length(sequence: list[Array]) -> Array:
    return as_array(len(sequence))


@operator("SequenceAt")
def item_at(sequence: list[Array], position: Array) -> Array:
    if not position.value.is_constant and len({x.value.type for x in sequence}) == 1:
        return xp.stack(sequence)[xp.reshape(position, ())]
    return sequence[_place(position, len(sequence))]


@operator("SequenceInsert")
def insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    place = len(sequence) if position is None else _place(position, len(sequence), spare=1)
    return [*sequence[:place], item, *sequence[place:]]


@operator("SequenceErase")
def erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    place = _place(as_array(-1) if position is None else position, len(sequence))
    return sequence[:place] + sequence[place + 1 :]


@operator("SplitToSequence")
def split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is None and not keepdims:
        return list(xp.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return pieces(x, numbers(split), axis)
    size, extent = 1 if split is None else number(split), x.shape[axis]
    return pieces(x, [min(size, extent - start) for start in range(0, extent, size)], axis)


@operator("ConcatFromSequence")
def join(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return (xp.stack if new_axis else xp.concat)(sequence, axis=axis)


@operator("SequenceMap")
def map_items(sequence: list[Array], *others: Any, body: Subgraph) -> tuple[list[Array], ...]:
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in (sequence, *others)]
    rows = [body(*items, iteration=as_array(index)) for index, items in enumerate(zip(*columns, strict=True))]
    return tuple([row[place] for row in rows] for place in range(len(body.declared.outputs)))


@operator("Optional")
def optional(x: Any = None, *, type: None = None) -> Any:
    return x


@operator("OptionalHasElement")
def has_element(x: Any = None) -> Array:
    return as_array(x is not None)


@operator("OptionalGetElement")
def get_element(x: Any) -> Any:
    require(x is not None, "the optional is empty")
    return x
