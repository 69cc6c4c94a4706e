"""One view of every convolution and matrix product, of floats or of integers."""

from dataclasses import dataclass
from math import prod

from rabbet.frontend import composites as c
from rabbet.graph import Node, Value
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Conv

CONVOLUTIONS = (p.conv, c.integer_conv)
MATMULS = (p.matmul, c.integer_matmul)


@dataclass(frozen=True)
class Contraction:
    """`batches` products of a `[rows, depth]` matrix from `x` and a `[depth, columns]` matrix from `w`."""

    x: Value
    w: Value
    output: Value
    zero_points: tuple[Value, ...]
    """Those of `x` and `w`, if they are integers."""
    conv: Conv | None
    """None for a matmul."""

    @staticmethod
    def of(node: Node | None) -> "Contraction | None":
        if node is None or node.op not in (*CONVOLUTIONS, *MATMULS):
            return None
        x, w, *zero_points = node.inputs
        return Contraction(x, w, node.output, tuple(zero_points), node.attrs if node.op in CONVOLUTIONS else None)

    @staticmethod
    def at(node: Node) -> "Contraction":
        """As `of`, for a node that is known to be one."""
        product = Contraction.of(node)
        assert product is not None, f"{node.op} is no contraction"
        return product

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution in which each result reads one channel."""
        return self.conv is not None and self.w.shape[-2] == 1

    @property
    def batches(self) -> int:
        """Matrices on the left that all meet the same one on the right count as one tall matrix."""
        if self.conv is not None:
            return self.conv.groups
        return 1 if prod(self.w.shape[:-2]) == 1 else prod(self.output.shape[:-2])

    @property
    def rows(self) -> int:
        is_one_matrix = self.conv is not None or prod(self.w.shape[:-2]) == 1
        return prod(self.output.shape[:-1]) if is_one_matrix else self.output.shape[-2]

    @property
    def depth(self) -> int:
        return self.w.shape[-2] if self.conv is None else prod(self.w.shape[:-1])

    @property
    def columns(self) -> int:
        return self.output.shape[-1] // (1 if self.conv is None else self.conv.groups)
