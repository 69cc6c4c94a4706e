"""Which nodes go into which library call: an anchor, with what it does as it reads and as it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from rabbet.backends.cupy.specs import GELU, GELU_TANH, RELU, Activation, OpType
from rabbet.backends.cupy.tactics.layouts import Convolution
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Node, Op, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.groups import Group, form_groups

HALVES = (dtypes.float16, dtypes.bfloat16)
FLOATS = (*HALVES, dtypes.float32)

ACTIVATIONS: dict[Op, Activation] = {
    c.relu: RELU,
    c.relu6: Activation(OpType.CLIP, 0.0, 6.0),
    c.gelu: GELU,
    c.sigmoid: Activation(OpType.SIGMOID),
    c.silu: Activation(OpType.SILU),
}
"""The layers that the libraries can do at the end of a product."""

_GENERATED = {
    *ACTIVATIONS, e.add, e.subtract, e.multiply, e.maximum, e.minimum,
    p.cast, p.reshape, p.broadcast, p.transpose, p.slice, p.pad,
}  # fmt: skip
_FEW_CHANNELS = 4
_LONGEST_PROLOGUE = 4


@dataclass(frozen=True)
class FusedProduct:
    """A convolution or a matmul, with as much of its epilogue as the libraries know: sums, activation and gate."""

    nodes: Group
    linear: Value
    """The result before the activation."""
    bias: Value | None = None
    residual: Value | None = None
    activation: Activation | None = None
    scale: float = 1.0
    """What the product is multiplied by first."""
    gate: Value | None = None
    """The tensor that it is multiplied by last, as in a gated linear unit. Only cuDNN does that."""

    @classmethod
    def of(cls, group: Sequence[Node]) -> "FusedProduct":
        """The longest start of a group that one call can compute. A group is an anchor, then its epilogue."""
        product = cls((group[0],), group[0].output)
        for node in group[1:] if group[0].output.dtype in FLOATS else ():
            if (longer := product._with(node)) is None:
                break
            product = replace(longer, nodes=(*product.nodes, node))
        return product._added_to_float32(group[len(product.nodes) :]) or product

    @property
    def anchor(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def ungated(self) -> Value:
        return self.nodes[-2 if self.gate else -1].output

    @property
    def needs_cublaslt(self) -> bool:
        return self.scale != 1 or self.result.dtype != self.anchor.output.dtype

    @property
    def _is_gemm(self) -> bool:
        return self.anchor.op is p.matmul or (Convolution.of(self.anchor).is_pointwise and not is_stem(self.anchor))

    @property
    def _can_gate(self) -> bool:
        return self.anchor.op is p.matmul and self.result.dtype in HALVES and not self.anchor.has_open_sizes

    def _added_to_float32(self, rest: Sequence[Node]) -> "FusedProduct | None":
        """This product of halves, if all that is left is to add it to a float32 tensor, as to a residual stream."""
        if [node.op for node in rest] != [p.cast, e.add] or self.residual or self.activation or self.gate:
            return None
        wide, total = (node.output for node in rest)
        is_widened = self.result.dtype in HALVES and wide.dtype == dtypes.float32 and not self.anchor.has_open_sizes
        others = [x for x in rest[1].inputs if x is not wide and x.shape == total.shape]
        if not (is_widened and others and self._is_gemm):
            return None
        bias = self.bias and p.cast(self.bias, dtype=wide.dtype)
        return replace(self, nodes=(*self.nodes, *rest), linear=total, bias=bias, residual=others[0])

    def addends(self, pixels: int = 1) -> list[Value]:
        """The bias, for a result that holds so many pixels in its channels, and the residual; those that it has."""
        bias = self.bias
        if bias is not None and pixels > 1:
            bias = p.broadcast(p.reshape(bias, shape=(1, bias.size)), shape=(pixels, bias.size))
        return [x for x in (bias, self.residual) if x is not None]

    def _with(self, node: Node) -> "FusedProduct | None":
        """This product with the next node of its epilogue taken into its fields, if the libraries can do that."""
        if self.gate:
            return None
        if node.op in ACTIVATIONS and self.activation is None:
            approximate = node.op is c.gelu and node.attrs.approximate
            return replace(self, activation=GELU_TANH if approximate else ACTIVATIONS[node.op])
        others = [x for x in node.inputs if x is not self.result]
        if len(others) != 1:
            return None
        (other,) = others
        is_number = other.is_constant and other.size == 1
        if node.op is e.multiply and is_number and len(self.nodes) == 1 and self._is_gemm:
            # With a factor of 0 the library would skip the product, and so lose its NaN.
            return replace(self, scale=scale, linear=node.output) if (scale := float(other.data.item())) else None
        if node.op is e.multiply and other.shape == node.output.shape and self._can_gate:
            return replace(self, gate=other)
        if node.op is e.add and self.activation is None:
            if self.bias is None and other.size == other.shape[-1] == node.output.shape[-1]:
                return replace(self, bias=other, linear=node.output)
            if self.residual is None and other.shape == node.output.shape:
                return replace(self, residual=other, linear=node.output)
        if node.op in (e.maximum, e.minimum) and is_number:
            clip, bound = self.activation or Activation(OpType.CLIP), float(other.data.item())
            if clip.type is OpType.CLIP and clip.low < bound < clip.high:
                clip = replace(clip, low=bound) if node.op is e.maximum else replace(clip, high=bound)
                return replace(self, activation=clip)
        return None


def is_generated(node: Node) -> bool:
    """Whether a node is of the kinds that surround library calls, and so gets a generated kernel."""
    return node.op in _GENERATED and all(x.dtype in FLOATS and x.size for x in (*node.inputs, *node.outputs))


def is_stem(node: Node) -> bool:
    """Whether a node is a convolution whose input has too few channels for tensor cores, and so is laid out anew."""
    if node.op is not p.conv or node.attrs.groups > 1:
        return False
    return node.inputs[0].shape[-1] <= _FEW_CHANNELS and node.output.dtype in HALVES


def prologues(node: Node) -> Iterator[list[Node]]:
    """For each operand that a call reads by strides or lays out anew, the nodes that can be part of that."""
    if node.has_open_sizes:
        return
    if node.op is c.attention:
        yield from (_producers(x, (p.reshape, p.slice, p.transpose)) for x in node.inputs[:3])
    elif is_stem(node):
        yield _producers(node.inputs[0], (p.cast, p.pad, p.reshape, p.transpose))


def _producers(value: Value, ops: Sequence[Op]) -> list[Node]:
    chain: list[Node] = []
    while len(chain) < _LONGEST_PROLOGUE and not value.is_constant and (node := value.node) is not None:
        if node.op not in ops or not is_generated(node):
            break
        chain.append(node)
        value = node.inputs[0]
    return chain


@dataclass(frozen=True)
class Match:
    """The nodes of one kernel: an anchor with its epilogue or a lone node, and those that it does as it reads."""

    group: Group
    prologue: Group = ()


def matches(region: Graph) -> list[Match]:
    """Every node of a region in one match, in running order."""
    members, outputs = set(region.nodes), set(region.outputs)

    def is_private(node: Node) -> bool:
        return node in members and len(region.readers[node.output]) == 1 and node.output not in outputs

    groups = form_groups(region)
    before = {
        group[0]: tuple(node for chain in prologues(group[0]) for node in takewhile(is_private, chain))
        for group in groups
    }
    absorbed = {node for nodes in before.values() for node in nodes}
    found = []
    for group in groups:
        head = FusedProduct.of(group).nodes if Contraction.of(group[0]) else group[:1]
        found += [Match(head, before[group[0]]), *(Match((node,)) for node in group[len(head) :])]
    return [match for match in found if match.group[0] not in absorbed]
