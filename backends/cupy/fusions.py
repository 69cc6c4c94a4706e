"""The cuDNN graphs of convolution, matmul and attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from rabbet.backends.cupy.calls import Activation, Fusion, Operation, Tensor, Window
from rabbet.graph import DType, Shape, TensorType, dtypes


def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in an operand, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> "Layout":
        return cls(shape, dense_strides(shape))

    def transposed(self, *axes: int) -> "Layout":
        return Layout(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes), self.offset)

    def channels_second(self) -> "Layout":
        """A channels-last tensor with its axes in the order in which cuDNN lists them."""
        last = len(self.shape) - 1
        return self.transposed(0, last, *range(1, last))


class _Builder:
    """Operands are numbered in the order in which they are declared."""

    def __init__(self) -> None:
        self._numbers, self._operands = count(1), count()
        self._operations: list[Operation] = []

    def operand(self, dtype: DType, layout: Layout) -> Tensor:
        return Tensor(next(self._numbers), dtype, layout.shape, layout.strides, next(self._operands), layout.offset)

    def scalar(self, value: float) -> Tensor:
        return Tensor(next(self._numbers), dtypes.float32, (1, 1, 1, 1), (1, 1, 1, 1), scalar=value)

    def apply(
        self,
        name: str,
        *inputs: Tensor,
        layout: Layout | None = None,
        dtype: DType = dtypes.float32,
        detail: Window | Activation | None = None,
    ) -> Tensor:
        like = layout or inputs[0]
        output = Tensor(next(self._numbers), dtype, like.shape, like.strides)
        self._operations.append(Operation(name, inputs, output, detail))
        return output

    def finish(self, dtype: DType, *, tensor_cores: bool) -> Fusion:
        """The graph whose result is that of the last operation."""
        *steps, last = self._operations
        output = replace(last.output, dtype=dtype, operand=next(self._operands))
        return Fusion((*steps, replace(last, output=output)), tensor_cores)


def product(
    dtype: DType,
    layouts: Sequence[Layout],
    window: Window | None,
    bias: bool = False,
    residual: bool = False,
    activation: Activation | None = None,
    *,
    tf32: bool,
) -> Fusion:
    """A convolution, or without a window a matmul, with the operands of a `Gemm`. The layouts are x's, w's and y's."""
    graph, (x, w, y) = _Builder(), layouts
    factors = graph.operand(dtype, x), graph.operand(dtype, w)
    result = graph.apply("conv" if window else "matmul", *factors, layout=y, detail=window)
    row = Layout.dense((1,) * (len(y.shape) - 1) + (y.shape[1 if window else -1],))
    addends = [graph.operand(dtype, row.channels_second() if window else row)] if bias else []
    addends += [graph.operand(dtype, y)] if residual else []
    # cuDNN's precompiled kernels are found only with the residual before the bias.
    for addend in reversed(addends):
        result = graph.apply("add", result, addend)
    if activation:
        graph.apply(activation.name, result, detail=activation)
    return graph.finish(dtype, tensor_cores=tf32 or dtype != dtypes.float32)


def attention(dtype: DType, layouts: Sequence[Layout], bias: TensorType | None, scale: float) -> Fusion:
    """The pattern that cuDNN runs as flash attention. The layouts, of query, key and value, are the layer's."""
    graph, (query, key, value) = _Builder(), layouts
    batch, length, heads, _ = query.shape
    q = graph.operand(dtype, query.transposed(0, 2, 1, 3))
    k = graph.operand(dtype, key.transposed(0, 2, 3, 1))
    v = graph.operand(dtype, value.transposed(0, 2, 1, 3))
    scores = graph.apply("matmul", q, k, layout=Layout.dense((batch, heads, length, key.shape[1])))
    scores = graph.apply("multiply", scores, graph.scalar(scale))
    if bias:
        scores = graph.apply("add", scores, graph.operand(bias.dtype, Layout.dense(bias.shape)))
    column = Layout.dense((batch, heads, length, 1))
    greatest = graph.apply("max", scores, layout=column)
    powers = graph.apply("exp", graph.apply("subtract", scores, greatest))
    total = graph.apply("sum", powers, layout=column)
    # Only training reads these statistics, but the pattern has them.
    graph.apply("add", greatest, graph.apply("log", total))
    weights = graph.apply("divide", powers, total, dtype=dtype)
    result = Layout.dense((batch, length, heads, value.shape[3]))
    graph.apply("matmul", weights, v, layout=result.transposed(0, 2, 1, 3))
    return graph.finish(dtype, tensor_cores=True)
