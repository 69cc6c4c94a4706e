"""Rules for branches and loops."""

from collections.abc import Sequence

from rabbet.graph import Graph, Node, Value
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.transform import subgraphs


def _filled(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(x for x in values if x.size)


@rule(p.cond, p.loop)
def drop_empty_operands(node: Node, editor: Editor) -> dict[Value, Value] | None:
    """Nothing reads them: inside and outside, every empty value has become a constant."""
    if all(x.size for x in (*node.inputs, *node.outputs)):
        return None
    inner = {name: Graph(_filled(graph.inputs), _filled(graph.outputs)) for name, graph in subgraphs(node).items()}
    return dict(zip(_filled(node.outputs), node.rebuild(_filled(node.inputs), **inner), strict=True))


RULES = (drop_empty_operands,)
