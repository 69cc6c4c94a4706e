"""A sketch apart from its sizes, and a copy of it in which the sizes that change from plan to plan are open."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from rabbet.backends.tvm.sizes import Tape
from rabbet.graph import Graph, Node, Value
from rabbet.lowering.sketches import Sketch

_SIZED_ATTRIBUTES = ("shape", "starts", "padding", "window")


@dataclass(frozen=True)
class Form:
    """Two sketches whose forms are equal are served by the same code, as far as their anchors' zero points allow."""

    structure: tuple[object, ...]
    sizes: tuple[int, ...]
    """Every extent and offset."""
    numbers: tuple[bytes, ...]
    """The constants of one element."""

    @classmethod
    def of(cls, sketch: Sketch) -> "Form":
        sizes: list[int] = []

        def note(size: int) -> None:
            sizes.append(size)

        graph = sketch.graph
        values = {x: number for number, x in enumerate(_values(graph))}
        kinds = [(x.dtype, x.is_constant, sketch.is_number(x), _resized(x.shape, note)) for x in values]
        nodes = [(node.op, *map(values.get, node.inputs), *_attributes(node, note).items()) for node in graph.nodes]
        return cls((*kinds, *nodes), tuple(sizes), tuple(x.data.tobytes() for x in values if sketch.is_number(x)))


def opened(sketch: Sketch, forms: Sequence[Form]) -> tuple[Sketch, Tape, list[bool]]:
    """The sketch of the first of some forms of one structure, with what differs between them left to run time.

    Also the tape of its sizes, and for each of the form's numbers whether it is still written into the code.
    """
    tape = Tape(list(zip(*(form.sizes for form in forms), strict=True)))
    given: Iterator[int] = iter(tape.given)
    copies = {x: copy(x) for x in _values(sketch.graph)}
    for value in copies.values():
        value.type = value.type.with_shape(_resized(value.shape, lambda _: next(given)))
    for old in sketch.graph.nodes:
        node = Node(
            old.op, [copies[x] for x in old.inputs], old.op.attributes(**_attributes(old, lambda _: next(given))), []
        )
        node.outputs = (copies[old.output],)
        node.output.node = node
    written = [len(set(contents)) == 1 for contents in zip(*(form.numbers for form in forms), strict=True)]
    numbers = [copies[x] for x in copies if sketch.is_number(x)]
    graph = Graph(tuple(copies[x] for x in sketch.graph.inputs), (copies[sketch.output],))
    loaded = frozenset(x for x, is_written in zip(numbers, written, strict=True) if not is_written)
    return Sketch(graph, loaded), tape, written


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.constants, *(node.output for node in graph.nodes)]


def _attributes(node: Node, change: Callable[[int], Any]) -> dict[str, Any]:
    return {name: _resized(x, change) if name in _SIZED_ATTRIBUTES else x for name, x in node.attrs.items()}


def _resized(sizes: tuple[Any, ...], change: Callable[[int], Any]) -> tuple[Any, ...]:
    return tuple([_resized(x, change) if isinstance(x, tuple) else change(x) for x in sizes])
