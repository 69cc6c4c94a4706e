"""Rules that keep quantised weights as they are stored, where a file has them made into floats first."""

from math import prod

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.compressed import SMALLEST_BLOCK, Packed
from rabbet.frontend.xp.operands import pieces
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.rewrites.driver import rule
from rabbet.lowering.rewrites.editor import Editor

LEAST_ELEMENTS = 2**15
"""Smaller weights stay in a cache whatever their type, and are quickest to use as floats."""


def _packed(weights: Value, *, by_rows: bool) -> Packed | None:
    """The integers behind a matrix of weights, if their blocks lie along its rows, or else along its columns."""
    if not weights.is_weight or weights.size < LEAST_ELEMENTS or weights.dtype == dtypes.float64:
        return None
    shape = weights.shape[-2:]
    while (node := weights.node) is not None and node.op in (p.reshape, p.transpose, p.cast):
        (weights,) = node.inputs
        is_swapped = node.op is p.transpose and node.attrs.axes[-1] != weights.ndim - 1
        by_rows, shape = by_rows != is_swapped, shape[::-1] if is_swapped else shape
        if weights.shape[-2:] != shape or not dtypes.is_float(weights.dtype):
            return None
    if node is None or node.op not in (c.dequantize, c.dequantize_blocks) or weights.ndim != 2:
        return None
    stored, scales, zero_points = (Array(x) if by_rows else Array(x).T for x in node.inputs)
    if node.op is c.dequantize:
        block = (1, stored.shape[1] if scales.shape[1] == zero_points.shape[1] == 1 else 1)
    else:
        block = node.attrs.block if by_rows else node.attrs.block[::-1]
    if stored.dtype.itemsize > 1 or block[0] != 1 or (block[1] % SMALLEST_BLOCK and block[1] < stored.shape[1]):
        return None
    is_signed = not stored.dtype.name.startswith("u")
    stored = xp.astype(stored, dtypes.int8 if is_signed else dtypes.uint8)
    data = stored.value.data
    bits = 4 if -8 * is_signed <= data.min() and data.max() < 16 - 8 * is_signed else 8
    middle = 2 ** (bits - 1)
    zeros = zero_points.value.data.astype(dtypes.int32) + middle * is_signed
    if zeros.min() < 0 or zeros.max() > 255:
        return None
    steps = xp.astype(stored, dtypes.uint8) + middle * is_signed
    scales = xp.broadcast_to(scales, (stored.shape[0], scales.shape[1]))
    return Packed.of(steps, scales, None if (zeros == middle).all() else zeros.astype(dtypes.uint8), bits, block[1])


@rule(p.matmul)
def keep_weights_compressed(node: Node, editor: Editor) -> Value | None:
    x, weights = node.inputs
    if prod(weights.shape[:-2]) != 1 or (packed := _packed(weights, by_rows=False)) is None:
        return None
    return packed.linear(Array(x), rounds=False).value


@rule(p.gather)
def keep_table_compressed(node: Node, editor: Editor) -> Value | None:
    table, *indices = node.inputs
    if table.ndim != 2 or node.attrs.axis or len(indices) > 1 or (packed := _packed(table, by_rows=True)) is None:
        return None
    return xp.astype(packed.rows(Array(indices[0])), table.dtype).value


@rule(c.blockwise_matmul)
def merge_siblings(node: Node, editor: Editor) -> dict[Value, Value] | None:
    """Projections of one input become one product that is sliced, so that the input is rounded once."""

    def kind(other: Node) -> object:
        return other.op, other.attrs, other.inputs[0], [(x.dtype, x.is_constant) for x in other.inputs[1:]]

    siblings = [other for other in editor.readers(node.inputs[0]) if kind(other) == kind(node)]
    if len(siblings) < 2 or not all(x.is_constant for x in node.inputs[1:]):
        return None
    parts = zip(*(sibling.inputs[1:] for sibling in siblings), strict=True)
    whole = node.op(node.inputs[0], *(p.concat(*same, axis=0) for same in parts), **node.attrs)
    results = pieces(Array(whole), [sibling.output.shape[-1] for sibling in siblings], -1)
    return {sibling.output: y.value for sibling, y in zip(siblings, results, strict=True)}


RULES = (keep_weights_compressed, keep_table_compressed)
