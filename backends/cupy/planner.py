"""What the libraries can be asked for, on one device and at one precision. Nothing here needs a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

from rabbet.backends.cupy import loops, recipes
from rabbet.backends.cupy.calls import Recipe
from rabbet.backends.cupy.matching import FLOATS, HALVES, Product, Unit
from rabbet.backends.cupy.shaping import Convolution
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Node, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.options import Precision


@dataclass(frozen=True)
class Planner:
    precision: Precision
    capability: int
    cudnn: bool

    def has_flash_attention_for(self, node: Node) -> bool:
        dtype = node.output.dtype
        fits = all(x.size and x.shape[3] % 8 == 0 and x.shape[3] <= 128 and x.dtype == dtype for x in node.inputs[:3])
        halves = dtype in HALVES and all(x.dtype in FLOATS for x in node.inputs)
        return fits and halves and self.cudnn and self.capability >= 80

    def has_call_for(self, conv: Node) -> bool:
        return 3 <= conv.output.ndim <= 5 and (self.cudnn or Convolution.of(conv).is_pointwise)

    def recipes(self, unit: Unit, graph: Graph) -> Iterator[Recipe]:
        """The ways to compute a unit, whose graph this is, likeliest first. With none, CuPy's functions are left."""
        node = unit.group[0]
        if not all(x.size for x in node.inputs):
            return
        if node.op is p.matmul and node.output.dtype in (*FLOATS, dtypes.float64):
            yield from recipes.ProductRecipes(Product.of(unit.group), graph, self.precision, self.cudnn).matmul()
        elif node.op is p.conv and node.output.dtype in FLOATS and self.has_call_for(node):
            yield from recipes.ProductRecipes(Product.of(unit.group), graph, self.precision, self.cudnn).conv()
        elif node.op is c.attention:
            yield recipes.attention(node, graph)
        elif loops.supports(node):
            yield recipes.loop(node, graph)
