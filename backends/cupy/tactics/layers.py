"""The tactics of each kind of layer: a library call, with generated kernels before and after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from rabbet.backends.cupy.specs import (
    ALIGNMENT,
    GELU,
    GELU_TANH,
    GEMM_ACTIVATIONS,
    RELU,
    Activation,
    ElementwiseSpec,
    GemmSpec,
    Spec,
    Tactic,
    Window,
)
from rabbet.backends.cupy.tactics import cudnn_graphs
from rabbet.backends.cupy.tactics.layouts import Convolution, Layout, pad_last, strided
from rabbet.backends.cupy.tactics.matching import HALVES, FusedProduct, is_stem
from rabbet.graph import Graph, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Attention
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.options import Precision
from rabbet.lowering.sketches import Sketch
from rabbet.lowering.transform import expand_layers

# How many of a tactic's algorithms are timed. One that cuDNN has to compile costs half a second, and others nothing.
_PRECOMPILED, _COMPILED, _RESERVE = 8, 4, 0


@dataclass
class _Steps:
    """A tactic that is being written."""

    stored: list[Value]
    """The tensors that are in memory so far."""
    steps: list[tuple[Spec, Sequence[Value]]] = field(default_factory=list)

    def add(self, spec: Spec, inputs: Sequence[Value], result: Value) -> None:
        self.steps.append((spec, [*map(self.operand, inputs), result]))
        self.stored.append(result)

    def operand(self, value: Value) -> Value:
        """A tensor in memory with this one's bytes, after a kernel that computes it if there is none."""
        while value not in self.stored and (reshape := value.made_by(p.reshape)):
            value = reshape.inputs[0]
        if not value.is_constant and value not in self.stored:
            self.compute(value, value)
        return value

    def compute(self, value: Value, into: Value) -> None:
        """Add a generated kernel that computes a value from what is stored."""
        graph = expand_layers(Graph(tuple(self.stored), (value,)))
        sketch = Sketch(Graph(tuple(x for x in graph.operands if x in self.stored), graph.outputs))
        self.add(ElementwiseSpec(sketch), [*sketch.graph.inputs, *sketch.weights], into)


def elementwise(node: Node, graph: Graph) -> Tactic:
    """A lone node as a generated kernel, which reports call a loop."""
    steps = _Steps(list(graph.inputs))
    steps.compute(node.output, node.output)
    return Tactic("loop", steps.steps, _RESERVE)


def attention(node: Node[Attention], graph: Graph) -> Tactic:
    """Flash attention. It reads query, key and value in place if they are strided views, as of one product."""
    steps = _Steps(list(graph.inputs))
    bases, layouts = zip(*(strided(x, graph.inputs) for x in node.inputs[:3]), strict=True)
    bias = list(node.inputs[3:])
    if bias and bias[0].shape[3] != (keys := node.inputs[1].shape[1]):
        bias = [p.broadcast(bias[0], shape=(*bias[0].shape[:3], keys))]
    spec = cudnn_graphs.attention(node.output.dtype, layouts, bias[0].type if bias else None, node.attrs.scale)
    steps.add(spec, [*bases, *bias], node.output)
    return Tactic("cudnn", steps.steps, _COMPILED)


@dataclass(frozen=True)
class ProductTactics:
    """The tactics of a convolution or a matmul, likeliest first. Tuning records hold their names."""

    product: FusedProduct
    graph: Graph
    precision: Precision
    cudnn: bool

    @property
    def _tf32(self) -> bool:
        return self.precision == "tf32" and self.product.anchor.output.dtype == dtypes.float32

    @property
    def _lanes(self) -> int:
        """The multiple of channels that tensor cores want."""
        dtype = self.product.anchor.output.dtype
        return ALIGNMENT // dtype.itemsize if dtype in HALVES else 1

    @property
    def _halves_were_asked_for(self) -> bool:
        return self.product.anchor.output.dtype in HALVES and self.precision in ("float16", "bfloat16")

    @property
    def _gemm_activation(self) -> Activation | None:
        # cuBLASLt has only the tanh form of GELU. That is within 5e-4, which a caller who asked for halves accepts.
        if self._halves_were_asked_for and self.product.activation == GELU:
            return GELU_TANH
        return self.product.activation

    @property
    def _gemm_fuses(self) -> bool:
        # Each algorithm's ReLU has to be tried on NaN, which those of all buckets of an open size are too many for.
        is_untried = self._gemm_activation == RELU and self.product.result.type.is_open
        return self._gemm_activation in GEMM_ACTIVATIONS and not is_untried

    def matmul(self) -> Iterator[Tactic]:
        contraction = Contraction.at(self.product.anchor)
        x, y = contraction.x, contraction.w
        *batch, rows, columns = self.product.result.shape
        if contraction.batches == 1:
            yield from self._flat("", x, p.reshape(y, shape=y.shape[-2:]))
            return
        x, y = (
            v if prod(v.shape[:-2]) in (1, prod(batch)) else p.broadcast(v, shape=(*batch, *v.shape[-2:]))
            for v in (x, y)
        )
        gemm = GemmSpec(x.dtype, rows, x.shape[-1], columns, (prod(x.shape[:-2]), prod(y.shape[:-2])), tf32=self._tf32)
        yield from self._gemm("", gemm, x, y, _PRECOMPILED)

    def conv(self) -> Iterator[Tactic]:
        for prefix, conv in self._forms(Convolution.of(self.product.anchor)):
            if conv.is_pointwise and conv.pixels == 1:
                yield from self._flat(prefix, conv.x, p.reshape(conv.w, shape=conv.w.shape[-2:]))
            elif self.cudnn:
                yield from self._cudnn_conv(prefix, conv)

    def _forms(self, conv: Convolution) -> Iterator[tuple[str, Convolution]]:
        # Folding pads the window with zeros, and those carry a NaN or an infinity to results that should not see it.
        may_pad, is_patches = self._halves_were_asked_for, conv.w.shape[:-2] == conv.window.strides
        if not is_stem(self.product.anchor):
            yield "", conv.with_channels(self._lanes if conv.groups == 1 else 1)
        elif conv.folds and (may_pad or is_patches) and (folded := conv.folded(self._lanes)).is_pointwise:
            yield "folded ", folded
        else:
            for pixels in (4, 2) if conv.folds and may_pad and conv.w.shape[-1] % self._lanes == 0 else ():
                if conv.result_shape[-2] % pixels == 0:
                    yield f"folded by {pixels} ", conv.widened(pixels).folded(32)
            yield "padded ", conv.with_channels(4)

    def _flat(self, prefix: str, x: Value, y: Value) -> Iterator[Tactic]:
        """All the rows of `x` times one matrix. Weights are stored transposed, which tensor cores read fastest."""
        (depth, columns), transposed = y.shape, y.is_constant
        y, rows = p.transpose(y, axes=(1, 0)) if transposed else y, x.size // depth
        gemm = GemmSpec(x.dtype, rows, depth, columns, transposed=transposed, tf32=self._tf32)
        if x.type.is_open:
            yield from self._gemm(prefix, gemm, x, y, _RESERVE)
            return
        is_aligned = depth % self._lanes == columns % self._lanes == 0
        if not (self.cudnn and x.dtype in HALVES and is_aligned and not self.product.needs_cublaslt):
            yield from self._gemm(prefix, gemm, x, y, _PRECOMPILED)
            return
        w = Layout.dense((1, *y.shape)).transposed(*((0, 2, 1) if transposed else (0, 1, 2)))
        layouts = [Layout.dense((1, rows, depth)), w, Layout.dense((1, rows, columns))]
        if self._gemm_activation in GEMM_ACTIVATIONS:
            yield from self._gemm(prefix, gemm, x, y, _PRECOMPILED)
            # On the few rows of one short sequence, cuDNN's smaller kernels are often a microsecond or two faster.
            timed = 2 if self.product.anchor.op is p.matmul and 16 < rows <= 256 else _RESERVE
            yield self._cudnn(f"{prefix}cudnn", x, y, layouts, None, _COMPILED if self.product.gate else timed)
        else:
            yield self._cudnn(f"{prefix}cudnn", x, y, layouts, None, _COMPILED)
            yield from self._gemm(prefix, gemm, x, y, _RESERVE)

    def _gemm(self, prefix: str, gemm: GemmSpec, x: Value, y: Value, timed: int) -> Iterator[Tactic]:
        product, fused = self.product, self._gemm_fuses
        bias, residual = product.bias is not None, product.residual is not None
        activation = self._gemm_activation if fused else None
        spec = replace(gemm, bias=bias, residual=residual, activation=activation, scale=product.scale)
        spec = replace(spec, widens=product.result.dtype != gemm.dtype)
        gives = product.ungated if fused else product.linear
        yield self._tactic(f"{prefix}cublaslt", spec, [x, y, *product.addends()], gives, timed)
        if spec != gemm:
            yield self._tactic(f"{prefix}cublaslt unfused", gemm, [x, y], product.anchor.output, _RESERVE)

    def _cudnn_conv(self, prefix: str, conv: Convolution) -> Iterator[Tactic]:
        lanes = self._lanes if conv.groups == 1 else 1
        w = pad_last(conv.w, lanes)
        filters = p.transpose(w, axes=(w.ndim - 1, *range(w.ndim - 1)))
        shapes = (conv.x.shape, filters.shape, (*conv.result_shape[:-1], w.shape[-1]))
        layouts = [Layout.dense(shape).channels_second() for shape in shapes]
        fuses = w.shape == conv.w.shape
        precompiled = fuses and self.product.activation in (None, RELU)
        if fuses:
            # cuDNN's compiled convolutions are slower than its precompiled ones, often by more than fusing saves.
            timed = _PRECOMPILED if precompiled else 1
            yield self._cudnn(f"{prefix}cudnn", conv.x, filters, layouts, conv.window, timed, conv.pixels)
        if not fuses or len(self.product.nodes) > 1:
            bare = cudnn_graphs.product(w.dtype, layouts, conv.window, tf32=self._tf32)
            gives, timed = self.product.anchor.output, _RESERVE if precompiled else _PRECOMPILED
            yield self._tactic(f"{prefix}cudnn unfused", bare, [conv.x, filters], gives, timed, lanes)

    def _cudnn(
        self, name: str, x: Value, w: Value, layouts: list[Layout], window: Window | None, timed: int, pixels: int = 1
    ) -> Tactic:
        product = self.product
        bias, residual = product.bias is not None, product.residual is not None
        gates = [product.gate] if product.gate else []
        epilogue = bias, residual, product.activation, bool(gates)
        spec = cudnn_graphs.product(x.dtype, layouts, window, *epilogue, tf32=self._tf32)
        return self._tactic(name, spec, [x, w, *product.addends(pixels), *gates], product.result, timed)

    def _tactic(
        self, name: str, spec: Spec, inputs: Sequence[Value], gives: Value, timed: int, lanes: int = 1
    ) -> Tactic:
        """A call that gives one of the product's values, its channels padded to `lanes`, and a kernel for the rest."""
        steps, graph = _Steps(list(self.graph.inputs)), self.graph
        if gives.shape[-1] % lanes:
            wide = Value(pad_last(gives, lanes).type)
            steps.add(spec, inputs, wide)
            narrow = p.slice(wide, starts=(0,) * wide.ndim, steps=(1,) * wide.ndim, shape=gives.shape)
            (result,) = Graph((gives, *graph.inputs), graph.outputs).inline((narrow, *graph.inputs))
            steps.compute(result, self.product.result)
        else:
            steps.add(spec, inputs, gives)
            steps.operand(self.product.result)
        return Tactic(name, steps.steps, timed)
