"""Branches and loops. Their graphs are closed: whatever they read from outside is an operand."""

from collections.abc import Sequence

from rabbet.graph import attributes, dtypes, limits
from rabbet.graph.dtypes import NDArray
from rabbet.graph.ir import Graph, Value
from rabbet.graph.ops import Kind, primitive, require
from rabbet.graph.types import TensorType

_FLAG = TensorType((), dtypes.bool_)


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(x.type for x in values)


def _show(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


@primitive(
    Kind.ANCHOR,
    lambda flag, *operands, then, otherwise: (then if flag else otherwise).interpret(operands),
    attributes.Cond,
)
def cond(flag: TensorType, *operands: TensorType, then: Graph, otherwise: Graph) -> list[TensorType]:
    """Run one of two graphs on the operands."""
    require(flag == _FLAG, "the condition is not a bool scalar")
    require(_types(then.inputs) == _types(otherwise.inputs) == operands, "the branches do not take these operands")
    first, second = _types(then.outputs), _types(otherwise.outputs)
    require(first == second, f"one branch gives {_show(first)}, and the other {_show(second)}")
    return list(first)


def _loop(*operands: NDArray, body: Graph) -> list[NDArray]:
    carried, fixed = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while carried[0]:
        if (allowance := limits.allowance()) is not None:
            allowance.admit_pass(len(body.nodes))
        carried = body.interpret([*carried, *fixed])
    return carried


@primitive(Kind.ANCHOR, _loop, attributes.Loop)
def loop(*operands: TensorType, body: Graph) -> list[TensorType]:
    """While the first operand is true, replace the leading operands by what `body` makes of them all."""
    carried = _types(body.outputs)
    require(operands[0] == _FLAG, "the condition is not a bool scalar")
    require(_types(body.inputs) == operands, "the body does not take these operands")
    require(carried == operands[: len(carried)], f"the body changes their types to {_show(carried)}")
    return list(carried)
