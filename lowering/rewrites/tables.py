"""Rules that turn arithmetic on few distinct values into a look-up in a constant table."""

from math import prod

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import Kind, Node, Value, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.rewrites.matching import either_order, is_finite, known


@rule(p.matmul)
def one_hot_matmul_as_gather(node: Node, editor: Editor) -> Value | None:
    one_hot, weights = node.inputs
    *batch, rows, columns = weights.shape
    if (cast := one_hot.made_by(p.cast)) is None or prod(batch) != 1 or not is_finite(weights):
        return None
    for codes, positions in either_order(cast.inputs[0].made_by(e.equal)):
        data = known(positions)
        if data is None or not dtypes.is_integer(codes.dtype) or codes.shape != (*one_hot.shape[:-1], 1):
            continue
        if np.array_equal(data.ravel(), np.arange(rows)) and data.shape[-1] == rows:
            # A code that matches no position gives zeros, which one more row holds.
            zeros = constant(np.zeros((1, columns), weights.dtype))
            table = p.concat(reshaped(weights, (rows, columns)), zeros, axis=0)
            index = xp.astype(Array(reshaped(codes, codes.shape[:-1])), dtypes.int64)
            return p.gather(table, xp.where((index >= 0) & (index < rows), index, rows).value, axis=0)
    return None


@rule(Kind.ELEMENTWISE)
def fold_into_table(node: Node, editor: Editor) -> Value | None:
    """What is done to each row that is looked up is done to the table instead, if that is the smaller."""
    looked_up, *others = dict.fromkeys(sorted(node.inputs, key=lambda x: x.is_constant))
    if (gather := editor.private(looked_up, p.gather)) is None or len(gather.inputs) > 2 or gather.attrs.axis:
        return None
    table, index = gather.inputs
    if (
        not table.is_constant
        or table.size > estimate(looked_up.size)
        or [x.shape for x in node.outputs] != [looked_up.shape]
    ):
        return None
    if not all(x.is_constant and prod(x.shape[: index.ndim]) == 1 for x in others):
        return None
    operands = [table if x is looked_up else reshaped(x, (1, *x.shape[index.ndim :])) for x in node.inputs]
    return p.gather(*node.rebuild(operands), index, axis=0)


RULES = (one_hot_matmul_as_gather, fold_into_table)
