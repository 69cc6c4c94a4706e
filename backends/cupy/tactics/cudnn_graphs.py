"""The cuDNN graphs of convolution, matmul and attention."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from rabbet.backends.cupy.specs import Activation, CudnnOperation, CudnnSpec, CudnnTensor, OpType, Window
from rabbet.backends.cupy.tactics.layouts import Layout
from rabbet.graph import DType, TensorType, dtypes


class _Graph:
    """A cuDNN graph that is being written. Its operands are numbered in the order in which they are declared."""

    def __init__(self) -> None:
        self._numbers, self._operands = count(1), count()
        self._operations: list[CudnnOperation] = []

    def operand(self, dtype: DType, layout: Layout) -> CudnnTensor:
        return CudnnTensor(
            next(self._numbers), dtype, layout.shape, layout.strides, next(self._operands), layout.offset
        )

    def scalar(self, value: float) -> CudnnTensor:
        return CudnnTensor(next(self._numbers), dtypes.float32, (1, 1, 1, 1), (1, 1, 1, 1), scalar=value)

    def apply(
        self,
        type: OpType,
        *inputs: CudnnTensor,
        layout: Layout | None = None,
        dtype: DType = dtypes.float32,
        detail: Window | Activation | None = None,
    ) -> CudnnTensor:
        like = layout or inputs[0]
        output = CudnnTensor(next(self._numbers), dtype, like.shape, like.strides)
        self._operations.append(CudnnOperation(type, inputs, output, detail))
        return output

    def finish(self, dtype: DType, *, tensor_cores: bool) -> CudnnSpec:
        """The graph whose result is that of the last operation."""
        *steps, last = self._operations
        output = replace(last.output, dtype=dtype, operand=next(self._operands))
        return CudnnSpec((*steps, replace(last, output=output)), tensor_cores)


def product(
    dtype: DType,
    layouts: Sequence[Layout],
    window: Window | None,
    bias: bool = False,
    residual: bool = False,
    activation: Activation | None = None,
    gate: bool = False,
    *,
    tf32: bool,
) -> CudnnSpec:
    """A convolution, or without a window a matmul, on a `GemmSpec`'s operands. The layouts are x's, w's and y's."""
    graph, (x, w, y) = _Graph(), layouts
    factors = graph.operand(dtype, x), graph.operand(dtype, w)
    result = graph.apply(OpType.CONV if window else OpType.MATMUL, *factors, layout=y, detail=window)
    row = Layout.dense((1,) * (len(y.shape) - 1) + (y.shape[1 if window else -1],))
    addends = [graph.operand(dtype, row.channels_second() if window else row)] if bias else []
    addends += [graph.operand(dtype, y)] if residual else []
    # cuDNN's precompiled kernels are found only with the residual before the bias.
    for addend in reversed(addends):
        result = graph.apply(OpType.ADD, result, addend)
    if activation:
        result = graph.apply(activation.type, result, detail=activation)
    if gate:
        graph.apply(OpType.MULTIPLY, result, graph.operand(dtype, y))
    return graph.finish(dtype, tensor_cores=tf32 or dtype != dtypes.float32)


def attention(dtype: DType, layouts: Sequence[Layout], bias: TensorType | None, scale: float) -> CudnnSpec:
    """The pattern that cuDNN runs as flash attention. The layouts, of query, key and value, are the layer's."""
    graph, (query, key, value) = _Graph(), layouts
    batch, length, heads, _ = query.shape
    q = graph.operand(dtype, query.transposed(0, 2, 1, 3))
    k = graph.operand(dtype, key.transposed(0, 2, 3, 1))
    v = graph.operand(dtype, value.transposed(0, 2, 1, 3))
    scores = graph.apply(OpType.MATMUL, q, k, layout=Layout.dense((batch, heads, length, key.shape[1])))
    scores = graph.apply(OpType.MULTIPLY, scores, graph.scalar(scale))
    if bias:
        scores = graph.apply(OpType.ADD, scores, graph.operand(bias.dtype, Layout.dense(bias.shape)))
    column = Layout.dense((batch, heads, length, 1))
    greatest = graph.apply(OpType.MAX, scores, layout=column)
    powers = graph.apply(OpType.EXP, graph.apply(OpType.SUBTRACT, scores, greatest))
    total = graph.apply(OpType.SUM, powers, layout=column)
    # Only training reads these statistics, but the pattern has them.
    graph.apply(OpType.ADD, greatest, graph.apply(OpType.LOG, total))
    weights = graph.apply(OpType.DIVIDE, powers, total, dtype=dtype)
    result = Layout.dense((batch, length, heads, value.shape[3]))
    graph.apply(OpType.MATMUL, weights, v, layout=result.transposed(0, 2, 1, 3))
    return graph.finish(dtype, tensor_cores=True)
