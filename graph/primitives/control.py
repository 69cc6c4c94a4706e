"""Branches, loops and computed sizes.

The graph of a branch or a loop is closed: whatever it reads from outside is an operand. Any graph that computes sizes
has the results of its `bind` nodes as its first outputs, in order, so that each runs before the nodes that need it.
"""

from collections.abc import Callable, Sequence

from rabbet.graph import attributes, dtypes, limits
from rabbet.graph.conditions import Guard, assume_equal
from rabbet.graph.dims import Symbol
from rabbet.graph.dtypes import NDArray
from rabbet.graph.ir import Graph, Node, Value, evaluating_at, sizes_now
from rabbet.graph.ops import Kind, primitive, require
from rabbet.graph.types import TensorType

_FLAG = TensorType((), dtypes.bool_)


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(x.type for x in values)


def _are_equal(first: Sequence[TensorType], second: Sequence[TensorType]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(x.dtype == y.dtype and assume_equal(x.shape, y.shape) for x, y in pairs)


def _show(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


@primitive(Kind.ANCHOR, lambda values, symbols, guards: values, attributes.Bind)
def bind(values: TensorType, *, symbols: tuple[Symbol, ...], guards: tuple[Guard, ...]) -> TensorType:
    """Give each symbol the value of an element. From here on, the graph holds only where the guards do."""
    require(values == TensorType((len(symbols),), dtypes.int64), "it takes an int64 for each symbol")
    return values


def results_of(graph: Graph) -> tuple[Value, ...]:
    """A graph's outputs, less those of its `bind` nodes."""
    return tuple(x for x in graph.outputs if not x.made_by(bind))


def compute(
    graph: Graph, operands: Sequence[NDArray], run: Callable[[Node, list[NDArray]], Sequence[NDArray]] = Node.evaluate
) -> list[NDArray]:
    """A graph's results, by NumPy."""
    with evaluating_at(sizes_now({})):
        results = graph.interpret(operands, run)
    return [y for x, y in zip(graph.outputs, results, strict=True) if not x.made_by(bind)]


@primitive(Kind.ANCHOR, lambda flag, *xs, then, otherwise: compute(then if flag else otherwise, xs), attributes.Cond)
def cond(flag: TensorType, *operands: TensorType, then: Graph, otherwise: Graph) -> list[TensorType]:
    """Run one of two graphs on the operands."""
    require(flag == _FLAG, "the condition is not a bool scalar")
    require(all(_are_equal(_types(x.inputs), operands) for x in (then, otherwise)), "the branches take other operands")
    first, second = _types(results_of(then)), _types(results_of(otherwise))
    require(_are_equal(first, second), f"one branch gives {_show(first)}, and the other {_show(second)}")
    return list(first)


def _loop(*operands: NDArray, body: Graph) -> list[NDArray]:
    count = len(results_of(body))
    carried, fixed = list(operands[:count]), operands[count:]
    while carried[0]:
        if (allowance := limits.allowance()) is not None:
            allowance.admit_pass(len(body.nodes))
        carried = compute(body, [*carried, *fixed])
    return carried


@primitive(Kind.ANCHOR, _loop, attributes.Loop)
def loop(*operands: TensorType, body: Graph) -> list[TensorType]:
    """While the first operand is true, replace the leading operands by what `body` makes of them all."""
    carried = _types(results_of(body))
    require(operands[0] == _FLAG, "the condition is not a bool scalar")
    require(_are_equal(_types(body.inputs), operands), "the body does not take these operands")
    require(_are_equal(carried, operands[: len(carried)]), f"the body changes their types to {_show(carried)}")
    return list(operands[: len(carried)])
