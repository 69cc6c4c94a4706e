"""Sites: the layers that can be quantised. A site is known by its weights, which are the same for every shape."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np

from rabbet.graph import Graph, NDArray, Node, Value, constant, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.cost import operations

_LEAST_TABLE = 4096
"""A smaller table is not worth quantising."""


@dataclass(eq=False)
class Site:
    """A convolution, a matrix product or a lookup in a table, with constant weights, wherever the network uses them."""

    name: str
    layers: tuple[str, ...]
    """The user's layers that it stands for. There are several where a norm was folded into it."""
    kind: str
    """ "conv", "matmul" or "embedding"."""
    weights: Value
    bias: NDArray
    groups: int
    is_pointwise: bool
    """Whether each result comes from one row of the input, and no padding."""
    operations: int
    """In a typical call."""
    refusal: str | None
    """Why it cannot be quantised at all."""
    siblings: list["Site"] = field(default_factory=list)
    """The sites that read the same tensor, with this one among them."""
    has_other_readers: bool = False
    """Whether its input also goes to something else, such as a residual sum."""
    is_inner: bool = False
    """Whether it is used inside a loop or a branch, where calibration cannot see its input."""

    @property
    def channels(self) -> int:
        return self.weights.shape[-2] * self.groups

    @property
    def depth(self) -> int:
        """How many weights go into each result, or the length of a table's rows."""
        return self.weights.shape[-1] if self.kind == "embedding" else prod(self.weights.shape[:-1])

    def grouped(self) -> NDArray:
        """A product's weights as `[taps, groups, a group's inputs, a group's outputs]`."""
        *_, inputs, outputs = self.weights.shape
        data = self.weights.data.astype(np.float32, copy=False)
        return data.reshape(-1, inputs, self.groups, outputs // self.groups).transpose(0, 2, 1, 3)

    def rows(self) -> NDArray:
        """The weights as `[outputs, depth]`."""
        data = self.weights.data.astype(np.float32, copy=False)
        return data if self.kind == "embedding" else data.reshape(self.depth, -1).T


class Sites:
    """Those of one network, in the order in which they were first met."""

    def __init__(self) -> None:
        self._sites: dict[Hashable, Site] = {}
        self._contents: dict[str, str] = {}
        """By a deferred weight's fingerprint, that of its data. Two ways to fold a weight may give the same."""
        self._other_bytes = 0

    @property
    def weight_bytes(self) -> int:
        """Of all the network's constants."""
        return self._other_bytes + sum(site.weights.type.nbytes for site in self)

    def __iter__(self) -> Iterator[Site]:
        return iter(list(self._sites.values()))

    def find(self, graph: Graph) -> dict[Node, Site]:
        """The nodes that are known sites."""
        keys = {node: self._key(node) for node in graph.nodes}
        return {node: self._sites[key] for node, key in keys.items() if key in self._sites}

    def add(self, graph: Graph, is_inner: bool = False) -> None:
        """Get to know a graph's sites."""
        new: dict[Node, Site] = {}
        for node in graph.nodes:
            for body in node.subgraphs.values():
                self.add(body, is_inner=True)
            if (key := self._key(node)) is not None:
                if key not in self._sites:
                    self._sites[key] = new[node] = _site(node, graph)
                self._sites[key].is_inner |= is_inner
        others = set(graph.constants).difference(map(_weights, graph.nodes))
        self._other_bytes = max(self._other_bytes, sum(x.type.nbytes for x in others))
        products = {node: site for node, site in new.items() if site.kind != "embedding" and not site.refusal}
        for node, site in products.items():
            readers = graph.readers[node.inputs[0]]
            site.siblings = [products[x] for x in readers if x in products and products[x].kind == site.kind]
            site.has_other_readers = len(site.siblings) < len(readers)

    def _key(self, node: Node) -> Hashable:
        if (weights := _weights(node)) is None:
            return None
        if weights.key not in self._contents:
            self._contents[weights.key] = constant(weights.data.reshape(-1, *weights.shape[-2:])).key
        return node.op, self._contents[weights.key], _groups(node), _is_pointwise(node)


def biased(node: Node, graph: Graph) -> tuple[Node, NDArray]:
    """The node that adds a bias to a product, and that bias; or else the product itself, and zeros."""
    y, readers = node.output, graph.readers[node.output]
    if node.op is not p.gather and len(readers) == 1 and readers[0].op is e.add and y not in graph.outputs:
        for bias in readers[0].inputs:
            if bias.is_constant and bias.size == bias.shape[-1] == y.shape[-1] and np.isfinite(bias.data).all():
                return readers[0], bias.data.astype(float).reshape(-1)
    return node, np.zeros(y.shape[-1])


def _weights(node: Node) -> Value | None:
    if node.op is p.gather:
        weights = node.inputs[0]
        fits = len(node.inputs) == 2 and node.attrs.axis == 0 and weights.ndim == 2 and weights.is_constant
        return weights if fits and weights.size >= _LEAST_TABLE and dtypes.is_float(weights.dtype) else None
    if node.op not in (p.conv, p.matmul) or not (weights := node.inputs[1]).is_constant or not weights.size:
        return None
    return weights if dtypes.is_float(weights.dtype) and not node.inputs[0].is_constant else None


def _groups(node: Node) -> int:
    return int(node.attrs.groups) if node.op is p.conv else 1


def _is_pointwise(node: Node) -> bool:
    if node.op is not p.conv:
        return True
    return prod(node.inputs[1].shape[:-2]) == 1 and all(dims.same(n, 0) for pair in node.attrs.padding for n in pair)


def _site(node: Node, graph: Graph) -> Site:
    weights = _weights(node)
    assert weights is not None
    layers = tuple(layer.name for layer in node.layers) or (node.op.name,)
    kind, refusal = node.op.name if Contraction.of(node) else "embedding", None
    if node.op is p.matmul and prod(weights.shape[:-2]) > 1:
        refusal = "its weights are a stack of matrices"
    elif not np.abs(weights.data).max() <= np.finfo(np.float32).max:
        refusal = "its weights are not all finite float32 numbers"
    bias, work = biased(node, graph)[1], dims.estimate(operations(node))
    return Site(layers[0], layers, kind, weights, bias, _groups(node), _is_pointwise(node), work, refusal)
