"""Rules for branches and loops."""

from collections.abc import Sequence

from rabbet.graph import Graph, Node, Value
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor


def _is_there(value: Value) -> bool:
    return value.type.is_open or value.size > 0


def _filled(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(x for x in values if _is_there(x))


@rule(p.cond, p.loop)
def drop_empty_operands(node: Node, editor: Editor) -> dict[Value, Value] | None:
    """Nothing reads them: inside and outside, every empty value of a fixed shape has become a constant."""
    if all(map(_is_there, (*node.inputs, *node.outputs))):
        return None
    inner = {name: Graph(_filled(graph.inputs), _filled(graph.outputs)) for name, graph in node.subgraphs.items()}
    return dict(zip(_filled(node.outputs), node.rebuild(_filled(node.inputs), **inner), strict=True))


RULES = (drop_empty_operands,)
