"""What the libraries can be asked for, on one device and at one precision."""

from collections.abc import Iterator
from dataclasses import dataclass

from rabbet.backends.cupy.specs import Tactic
from rabbet.backends.cupy.tactics import layers
from rabbet.backends.cupy.tactics.layouts import Convolution
from rabbet.backends.cupy.tactics.matching import FLOATS, HALVES, FusedProduct, Match, is_generated
from rabbet.frontend import composites as c
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import Graph, Node, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.options import Precision


@dataclass(frozen=True)
class Capabilities:
    """All that decides a layer's tactics, besides the layer."""

    precision: Precision
    capability: int
    cudnn: bool

    def __repr__(self) -> str:
        """The text that goes into tuning keys. Any change to it, its first word too, orphans users' records."""
        return f"Planner(precision={self.precision!r}, capability={self.capability}, cudnn={self.cudnn})"

    def has_flash_attention_for(self, node: Node) -> bool:
        if node.has_open_sizes or not AttentionOperands.of(node).is_plain:
            return False
        dtype = node.output.dtype
        fits = all(x.size and x.shape[3] % 8 == 0 and x.shape[3] <= 128 and x.dtype == dtype for x in node.inputs[:3])
        halves = dtype in HALVES and all(x.dtype in FLOATS for x in node.inputs)
        return fits and halves and self.cudnn and self.capability >= 80

    def has_call_for(self, node: Node) -> bool:
        """For a convolution or a matmul. Only cuBLASLt has algorithms that serve many sizes, and only of rows."""
        product = Contraction.at(node)
        if node.has_open_sizes:
            return product.conv is None and not product.w.type.is_open and product.batches == 1
        if product.conv is None:
            return True
        return 3 <= node.output.ndim <= 5 and (self.cudnn or Convolution.of(node).is_pointwise)

    def tactics(self, match: Match, graph: Graph) -> Iterator[Tactic]:
        """The tactics of a match, whose graph this is, likeliest first. With none, CuPy's functions are left."""
        node = match.group[0]
        if not all(x.size for x in node.inputs):
            return
        if node.op is p.matmul and node.output.dtype in (*FLOATS, dtypes.float64) and self.has_call_for(node):
            yield from layers.ProductTactics(FusedProduct.of(match.group), graph, self.precision, self.cudnn).matmul()
        elif node.op is p.conv and node.output.dtype in FLOATS and self.has_call_for(node):
            yield from layers.ProductTactics(FusedProduct.of(match.group), graph, self.precision, self.cudnn).conv()
        elif node.op is c.attention:
            yield layers.attention(node, graph)
        elif is_generated(node):
            yield layers.elementwise(node, graph)
