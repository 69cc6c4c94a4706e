"""Recognising kernels that only move whole runs of bytes, and so need not run."""

from itertools import accumulate
from math import prod

from rabbet.graph import Graph, Node
from rabbet.graph import primitives as p


def is_void(node: Node) -> bool:
    """Whether a node stands for an empty tensor of an open shape, which no constant can. It goes to no backend."""
    return node.op is p.reshape and node.inputs[0].is_constant and node.inputs[0].size == 0


def split_offset(graph: Graph) -> int | None:
    """Where the graph's output starts within its input, if it is one run of that input's bytes."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return None
    offsets = [0 if node.op is p.reshape else _slice_offset(node) for node in graph.nodes]
    return None if None in offsets else sum(filter(None, offsets))


def _slice_offset(node: Node) -> int | None:
    if node.op is not p.slice:
        return None
    x, shape = node.inputs[0], node.output.shape
    strides = [prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    for axis, (step, stride) in enumerate(zip(node.attrs.steps, strides, strict=True)):
        if shape[axis] != 1 and step * stride != prod(shape[axis + 1 :]):
            return None
    first: int = sum(start * stride for start, stride in zip(node.attrs.starts, strides, strict=True))
    return first * x.dtype.itemsize


def concatenation_offsets(graph: Graph) -> list[int] | None:
    """Where each operand lies within the graph's output, if it does nothing but lay them end to end."""
    node, *others = graph.nodes
    if others or node.op is not p.concat or prod(node.output.shape[: node.attrs.axis]) != 1:
        return None
    return list(accumulate((x.type.nbytes for x in node.inputs[:-1]), initial=0))


def needs_no_backend(node: Node) -> bool:
    return node.op is p.bind or is_void(node)
