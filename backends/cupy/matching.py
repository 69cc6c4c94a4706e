"""Which nodes go into which library call: an anchor, with what it does as it reads and as it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from rabbet.backends.cupy import loops
from rabbet.backends.cupy.calls import RELU, Activation
from rabbet.graph import Graph, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.groups import Group, form_groups

HALVES = (dtypes.float16, dtypes.bfloat16)
FLOATS = (*HALVES, dtypes.float32)

_FEW_CHANNELS = 4
_LONGEST_PROLOGUE = 4
_ACTIVATIONS = {
    "relu": RELU,
    "relu6": Activation("clip", 0.0, 6.0),
    **{name: Activation(name) for name in ("gelu", "sigmoid", "silu")},
}


@dataclass(frozen=True)
class Product:
    """A convolution or a matmul, with as much of its epilogue as the libraries know: sums, and then an activation."""

    nodes: Group
    linear: Value
    """The result before the activation."""
    bias: Value | None = None
    residual: Value | None = None
    activation: Activation | None = None

    @classmethod
    def of(cls, group: Sequence[Node]) -> "Product":
        product = cls((group[0],), group[0].output)
        for node in group[1:] if group[0].output.dtype in FLOATS else ():
            if (longer := product._with(node)) is None:
                break
            product = replace(longer, nodes=(*product.nodes, node))
        return product

    @property
    def anchor(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    def addends(self, pixels: int = 1) -> list[Value]:
        """The bias, for a result that holds so many pixels in its channels, and the residual; those that it has."""
        bias = self.bias
        if bias is not None and pixels > 1:
            bias = p.broadcast(p.reshape(bias, shape=(1, bias.size)), shape=(pixels, bias.size))
        return [x for x in (bias, self.residual) if x is not None]

    def _with(self, node: Node) -> "Product | None":
        name, others = node.op.name, [x for x in node.inputs if x is not self.result]
        if name in _ACTIVATIONS and self.activation is None:
            approximate = node.attrs.get("approximate")
            return replace(self, activation=Activation("gelu_tanh") if approximate else _ACTIVATIONS[name])
        if len(others) != 1:
            return None
        (other,) = others
        if name == "add" and self.activation is None:
            if self.bias is None and other.size == other.shape[-1] == node.output.shape[-1]:
                return replace(self, bias=other, linear=node.output)
            if self.residual is None and other.shape == node.output.shape:
                return replace(self, residual=other, linear=node.output)
        if name in ("maximum", "minimum") and other.is_constant and other.size == 1:
            clip, bound = self.activation or Activation("clip"), float(other.data.item())
            if clip.name == "clip" and clip.low < bound < clip.high:
                clip = replace(clip, low=bound) if name == "maximum" else replace(clip, high=bound)
                return replace(self, activation=clip)
        return None


def is_depthwise(conv: Node) -> bool:
    return bool(conv.attrs.groups > 1 and conv.inputs[1].shape[-2] == 1)


def is_stem(node: Node) -> bool:
    """Whether it is a convolution whose input has too few channels for tensor cores, and so is laid out anew."""
    if node.op is not p.conv or node.attrs.groups > 1:
        return False
    return node.inputs[0].shape[-1] <= _FEW_CHANNELS and node.output.dtype in HALVES


def prologues(node: Node) -> Iterator[list[Node]]:
    """For each operand that a call reads by strides or lays out anew, the nodes that can be part of that."""
    if node.op.name == "attention":
        yield from (_producers(x, ("reshape", "slice", "transpose")) for x in node.inputs[:3])
    elif is_stem(node):
        yield _producers(node.inputs[0], ("cast", "pad", "reshape", "transpose"))


def _producers(value: Value, names: Sequence[str]) -> list[Node]:
    chain: list[Node] = []
    while len(chain) < _LONGEST_PROLOGUE and not value.is_constant and (node := value.node) is not None:
        if node.op.name not in names or not loops.supports(node):
            break
        chain.append(node)
        value = node.inputs[0]
    return chain


@dataclass(frozen=True)
class Unit:
    """The nodes of one kernel."""

    group: Group
    prologue: Group = ()


def split(region: Graph) -> list[Unit]:
    """Every node of a region in one unit, in running order."""
    members, outputs = set(region.nodes), set(region.outputs)

    def is_private(node: Node) -> bool:
        return node in members and len(region.readers[node.output]) == 1 and node.output not in outputs

    groups = form_groups(region)
    before = {
        group[0]: tuple(node for chain in prologues(group[0]) for node in takewhile(is_private, chain))
        for group in groups
    }
    absorbed = {node for nodes in before.values() for node in nodes}
    units = []
    for group in groups:
        head = Product.of(group).nodes if group[0].op in (p.conv, p.matmul) else group[:1]
        units += [Unit(head, before[group[0]]), *(Unit((node,)) for node in group[len(head) :])]
    return [unit for unit in units if unit.group[0] not in absorbed]
