"""Sequences and optionals. They are Python's sequences and None while the graph is built, and leave no trace in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.bodies import Subgraph
from rabbet.frontend.onnx.registry import number, operator, size, sizes
from rabbet.frontend.xp.operands import axis_of, pieces
from rabbet.graph import UnsupportedError, dims, require


@dataclass(frozen=True, eq=False)
class Stacked(Sequence[Array]):
    """A sequence of tensors of one shape, as one tensor. Its length stays open for as long as nothing lists them."""

    items: Array

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, place: Any) -> Any:
        return self.items[place]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.items)


@dataclass(frozen=True, eq=False)
class Appended(Sequence[Array]):
    """What a loop's body sees of a sequence that the loop carries: it can be added to, and not read."""

    position: int
    """Among the values that are carried."""
    added: tuple[Array, ...] = ()

    def __len__(self) -> int:
        raise UnsupportedError("a loop reads a sequence that it carries")

    def __getitem__(self, place: Any) -> Any:
        return len(self)


def _place(position: Array, length: int, spare: int = 0) -> int:
    place: int = number(position)
    require(-length <= place < length + spare, f"a sequence of {length} has no position {place}")
    return place + length if place < 0 else place


@operator("SequenceEmpty", "SequenceConstruct")
def construct(*items: Array, dtype: int = 1) -> list[Array]:
    return list(items)


@operator("SequenceLength")
def length(sequence: Sequence[Array]) -> Array:
    return as_array(sequence.items.shape[0] if isinstance(sequence, Stacked) else len(sequence))


@operator("SequenceAt")
def item_at(sequence: Sequence[Array], position: Array) -> Array:
    if isinstance(sequence, Stacked):
        return sequence.items[xp.reshape(position, ())]
    if not position.value.is_constant and len({x.value.type for x in sequence}) == 1:
        return xp.stack(sequence)[xp.reshape(position, ())]
    return sequence[_place(position, len(sequence))]


@operator("SequenceInsert")
def insert(sequence: Sequence[Array], item: Array, position: Array | None = None) -> Sequence[Array]:
    if position is None and isinstance(sequence, Appended):
        return replace(sequence, added=(*sequence.added, item))
    if position is None and isinstance(sequence, Stacked) and dims.same(sequence.items.shape[1:], item.shape):
        return Stacked(xp.concat([sequence.items, item[None]]))
    items = list(sequence)
    items.insert(len(items) if position is None else _place(position, len(items), spare=1), item)
    return items


@operator("SequenceErase")
def erase(sequence: Sequence[Array], position: Array | None = None) -> list[Array]:
    items = list(sequence)
    del items[_place(as_array(-1) if position is None else position, len(items))]
    return items


@operator("SplitToSequence")
def split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Sequence[Array]:
    if split is not None and split.ndim:
        return pieces(x, sizes(split), axis)
    each, extent = 1 if split is None else size(split), x.shape[axis := axis_of(x, axis)]
    is_squeezed = split is None and not keepdims
    if dims.is_open(extent) and dims.same(each, 1):
        items = xp.moveaxis(x, axis, 0)
        return Stacked(items if is_squeezed else xp.expand_dims(items, axis + 1))
    if is_squeezed:
        return list(xp.unstack(x, axis=axis))
    require(each > 0, f"an axis does not split into parts of {each}")
    count = int(dims.ceil_divide(extent, each))
    return pieces(x, [each if place < count - 1 else extent - place * each for place in range(count)], axis)


@operator("ConcatFromSequence")
def join(sequence: Sequence[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not isinstance(sequence, Stacked):
        return (xp.stack if new_axis else xp.concat)(list(sequence), axis=axis)
    count, *shape = sequence.items.shape
    axis = axis_of(sequence.items, axis, added=new_axis - 1)
    moved = xp.moveaxis(sequence.items, 0, axis)
    return moved if new_axis else xp.reshape(moved, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


@operator("SequenceMap")
def map_items(sequence: Sequence[Array], *others: Any, body: Subgraph) -> tuple[list[Array], ...]:
    columns = [x if isinstance(x, Sequence) else [x] * len(sequence) for x in (sequence, *others)]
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
