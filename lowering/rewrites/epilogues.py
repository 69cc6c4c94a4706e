"""Moving elementwise nodes ahead of reshapes and transposes, to where they join an anchor's epilogue."""

from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import Kind, Node, Value, attributes
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.movement import moves_nothing
from rabbet.lowering.rewrites.reshapes import inverse, reshaped_operand

LONGEST_EPILOGUE = 24
"""How far back an anchor is looked for, which keeps the time linear."""


def _follows_anchor(value: Value, editor: Editor) -> bool:
    frontier = [value]
    for _, value in zip(range(LONGEST_EPILOGUE), frontier, strict=False):
        if (node := value.node) is None or value.is_constant or not editor.is_private(value):
            continue
        if node.op.kind is Kind.ANCHOR:
            return True
        if node.op.kind is Kind.ELEMENTWISE or node.op in (p.reshape, p.transpose):
            frontier += [x for x in node.inputs if x.size == value.size]
    return False


def _before(move: Node, operand: Value) -> Value | None:
    """What stands for an operand ahead of a reshape or a transpose, if that takes no work at run time."""
    if operand is move.output:
        return move.inputs[0]
    if move.op is p.reshape:
        return reshaped_operand(operand, move.output.shape, move.inputs[0].shape)
    back, twin = inverse(move.attrs.axes), operand.made_by(p.transpose)
    free = operand.is_constant or moves_nothing(operand.shape, back) or (twin and twin.attrs == move.attrs)
    return p.transpose(operand, axes=back) if free else None


@rule(Kind.ELEMENTWISE)
def hoist_into_epilogue(node: Node, editor: Editor) -> Value | None:
    for x in node.inputs if len(node.outputs) == 1 else ():
        move = editor.private_among(x, p.reshape, p.transpose)
        if move is None or x.shape != node.output.shape or not _follows_anchor(x, editor):
            continue
        # The node may be in an epilogue already, through another operand.
        if any(y.size == x.size and _is_direct(y) and _follows_anchor(y, editor) for y in node.inputs):
            return None
        operands = [found for operand in node.inputs if (found := _before(move, operand)) is not None]
        if len(operands) == len(node.inputs):
            return move.rebuild(node.rebuild(operands))[0]
    return None


def _is_direct(value: Value) -> bool:
    return value.node is not None and value.node.op.kind is not Kind.INDEX


@rule(p.reshape)
def cancel_reshapes_around(node: Node[attributes.ToShape], editor: Editor) -> Value | None:
    """An elementwise node whose result is reshaped back to the shape that its operands came in."""
    (y,), shape = node.inputs, node.output.shape
    if y.node is None or y.node.op.kind is not Kind.ELEMENTWISE or len(y.node.outputs) > 1 or not editor.is_private(y):
        return None
    operands = []
    for x in y.node.inputs:
        if x.is_constant and x.size == 1:
            operands.append(reshaped(x, (1,) * len(shape)))
        elif (reshape := x.made_by(p.reshape)) and x.size == y.size and reshape.inputs[0].shape == shape:
            operands.append(reshape.inputs[0])
        else:
            return None
    return y.node.rebuild(operands)[0]


RULES = (hoist_into_epilogue, cancel_reshapes_around)
