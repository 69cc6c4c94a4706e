"""The ways to compute a unit with the libraries, likeliest first. Nothing here needs a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from rabbet.backends.cupy import cublaslt, fusions, loops
from rabbet.backends.cupy.calls import ALIGNMENT, Activation, Call, Gemm, Recipe, Window
from rabbet.backends.cupy.fusions import Layout
from rabbet.backends.cupy.matching import FLOATS, HALVES, Product, Unit, is_stem
from rabbet.backends.cupy.shaping import Convolution, pad_last, strided
from rabbet.graph import Graph, Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.options import Precision


@dataclass
class _Steps:
    """A recipe that is being written."""

    stored: list[Value]
    """The tensors that are in memory so far."""
    steps: list[tuple[Call, Sequence[Value]]] = field(default_factory=list)

    def add(self, call: Call, inputs: Sequence[Value], result: Value) -> None:
        self.steps.append((call, [*map(self.operand, inputs), result]))
        self.stored.append(result)

    def operand(self, value: Value) -> Value:
        """A tensor in memory with this one's bytes, after a loop that computes it if there is none."""
        while value not in self.stored and (reshape := value.made_by(p.reshape)):
            value = reshape.inputs[0]
        if not value.is_constant and value not in self.stored:
            self.compute(value, value)
        return value

    def compute(self, value: Value, into: Value) -> None:
        loop, operands = loops.generate(Graph(tuple(self.stored), (value,)))
        self.add(loop, operands, into)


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
        """`graph` is the unit's. Where there is no recipe, CuPy's own functions are left."""
        node = unit.group[0]
        if not all(x.size for x in node.inputs):
            return
        if node.op is p.matmul:
            yield from self._matmul(Product.of(unit.group), graph)
        elif node.op is p.conv and node.output.dtype in FLOATS and 3 <= node.output.ndim <= 5:
            yield from self._conv(Product.of(unit.group), graph)
        elif node.op.name == "attention":
            yield _attention(node, graph)
        elif loops.supports(node):
            steps = _Steps(list(graph.inputs))
            steps.compute(node.output, node.output)
            yield Recipe("loop", steps.steps)

    def _matmul(self, product: Product, graph: Graph) -> Iterator[Recipe]:
        x, y = product.anchor.inputs
        *batch, rows, columns = product.result.shape
        if y.size == prod(y.shape[-2:]) and x.dtype in (*FLOATS, dtypes.float64):
            yield from self._flat(product, graph, x, p.reshape(y, shape=y.shape[-2:]))
        elif x.dtype in FLOATS:
            x, y = (
                v if prod(v.shape[:-2]) in (1, prod(batch)) else p.broadcast(v, shape=(*batch, *v.shape[-2:]))
                for v in (x, y)
            )
            batches = prod(x.shape[:-2]), prod(y.shape[:-2])
            gemm = Gemm(x.dtype, rows, x.shape[-1], columns, batches, tf32=self._tf32(x))
            yield from self._gemm("cublaslt", product, graph, gemm, x, y)

    def _flat(self, product: Product, graph: Graph, x: Value, y: Value, prefix: str = "") -> Iterator[Recipe]:
        """All the rows of `x` times one matrix. Weights are stored transposed, which tensor cores read fastest."""
        (depth, columns), transposed = y.shape, y.is_constant
        y = p.transpose(y, axes=(1, 0)) if transposed else y
        rows = x.size // depth
        gemm = Gemm(x.dtype, rows, depth, columns, transposed=transposed, tf32=self._tf32(x))
        by_cublaslt = list(self._gemm(f"{prefix}cublaslt", product, graph, gemm, x, y))
        whole = self._cublaslt_activation(product.activation) in cublaslt.ACTIVATIONS
        yield from by_cublaslt if whole else ()
        if self.cudnn and x.dtype in HALVES and not (depth | columns) % (ALIGNMENT // x.dtype.itemsize):
            w = Layout.dense((1, *y.shape))
            layouts = [Layout.dense((1, rows, depth)), w.transposed(0, 2, 1) if transposed else w]
            yield self._fusion(
                f"{prefix}cudnn matmul", product, graph, x, y, [*layouts, Layout.dense((1, rows, columns))], None
            )
        yield from () if whole else by_cublaslt

    def _cublaslt_activation(self, activation: Activation | None) -> Activation | None:
        # The library has only the tanh form of GELU. That is within 5e-4, which a caller who asked for halves accepts.
        if activation == Activation("gelu") and self.precision in ("float16", "bfloat16"):
            return Activation("gelu_tanh")
        return activation

    def _gemm(self, name: str, product: Product, graph: Graph, gemm: Gemm, x: Value, y: Value) -> Iterator[Recipe]:
        activation = self._cublaslt_activation(product.activation) if x.dtype in HALVES else product.activation
        fused = activation in cublaslt.ACTIVATIONS
        addends = [v for v in (product.bias, product.residual) if v is not None]
        call = replace(
            gemm,
            bias=product.bias is not None,
            residual=product.residual is not None,
            activation=activation if fused else None,
        )
        yield _finished(name, product, graph, call, [x, y, *addends], product.result if fused else product.linear)
        if call != gemm:
            yield _finished(f"{name} unfused", product, graph, gemm, [x, y], product.anchor.output)

    def _conv(self, product: Product, graph: Graph) -> Iterator[Recipe]:
        plain = Convolution.of(product.anchor)
        lanes = ALIGNMENT // plain.x.dtype.itemsize if plain.x.dtype in HALVES and plain.groups == 1 else 1
        forms = {"": plain.with_channels(lanes)}
        if is_stem(product.anchor):
            forms = {"4 channels ": plain.with_channels(4), "8 channels ": plain.with_channels(lanes)}
            if plain.folds:
                folded = plain.folded(lanes)
                forms = {"folded ": folded, "folded overlapping ": folded, **forms}
        for prefix, conv in forms.items():
            if conv.is_pointwise and "overlapping" not in prefix:
                yield from self._flat(product, graph, conv.x, p.reshape(conv.w, shape=conv.w.shape[-2:]), prefix)
            if self.cudnn:
                yield from self._cudnn_conv(f"{prefix}cudnn", product, graph, conv, lanes)

    def _cudnn_conv(self, name: str, product: Product, graph: Graph, conv: Convolution, lanes: int) -> Iterator[Recipe]:
        w = pad_last(conv.w, lanes)
        filters = p.transpose(w, axes=(w.ndim - 1, *range(w.ndim - 1)))
        shapes = (conv.x.shape, filters.shape, (*conv.result_shape[:-1], w.shape[-1]))
        layouts = [Layout.dense(shape).channels_second() for shape in shapes]
        if "overlapping" in name:
            if conv.x.ndim != 4 or conv.is_pointwise:
                return
            n, h, _, c = conv.x.shape
            o, kh, kw, _ = filters.shape
            layouts[0] = Layout((n, h, shapes[2][2], kw * c), Layout.dense(conv.x.shape).strides).channels_second()
            layouts[1] = Layout.dense((o, kh, 1, kw * c)).channels_second()
        if w.shape == conv.w.shape:
            yield self._fusion(name, product, graph, conv.x, filters, layouts, conv.window)
        bare = fusions.product(w.dtype, layouts, conv.window, tf32=self._tf32(w))
        if w.shape != conv.w.shape or len(product.nodes) > 1:
            yield _finished(f"{name} unfused", product, graph, bare, [conv.x, filters], product.anchor.output, lanes)

    def _fusion(
        self,
        name: str,
        product: Product,
        graph: Graph,
        x: Value,
        w: Value,
        layouts: Sequence[Layout],
        window: Window | None,
    ) -> Recipe:
        bias, residual = product.bias is not None, product.residual is not None
        call = fusions.product(x.dtype, layouts, window, bias, residual, product.activation, tf32=self._tf32(x))
        addends = [v for v in (product.bias, product.residual) if v is not None]
        return _finished(name, product, graph, call, [x, w, *addends], product.result)

    def _tf32(self, x: Value) -> bool:
        return self.precision == "tf32" and x.dtype == dtypes.float32


def _finished(
    name: str, product: Product, graph: Graph, call: Call, inputs: Sequence[Value], gives: Value, lanes: int = 1
) -> Recipe:
    """A call that gives one of the product's values, with its channels padded to `lanes`, and a loop for the rest."""
    steps = _Steps(list(graph.inputs))
    if gives.shape[-1] % lanes:
        wide = Value(pad_last(gives, lanes).type)
        steps.add(call, inputs, wide)
        narrow = p.slice(wide, starts=(0,) * wide.ndim, steps=(1,) * wide.ndim, shape=gives.shape)
        (result,) = Graph((gives, *graph.inputs), graph.outputs).inline((narrow, *graph.inputs))
        steps.compute(result, product.result)
    else:
        steps.add(call, inputs, gives)
        steps.operand(product.result)
    return Recipe(name, steps.steps)


def _attention(node: Node, graph: Graph) -> Recipe:
    """Query, key and value are read where they are, if they are strided views of something, as of one product."""
    steps = _Steps(list(graph.inputs))
    bases, layouts = zip(*(strided(x, graph.inputs) for x in node.inputs[:3]), strict=True)
    bias = list(node.inputs[3:])
    if bias and bias[0].shape[3] != (keys := node.inputs[1].shape[1]):
        bias = [p.broadcast(bias[0], shape=(*bias[0].shape[:3], keys))]
    call = fusions.attention(node.output.dtype, layouts, bias[0].type if bias else None, node.attrs["scale"])
    steps.add(call, [*bases, *bias], node.output)
    return Recipe("cudnn", steps.steps)
