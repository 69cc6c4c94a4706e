"""Reduced precision: products run in halves, and other nodes follow them where that cannot overflow.

A tensor that a product reads is narrowed. Any other node runs in halves only if all that it reads is narrow already,
its constants fit, and its result is about as large as its operands. So masks, exponentials and sums stay in float32.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod

import ml_dtypes
import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import DType, Graph, Kind, Node, Op, Value, dtypes, origin
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.halves import widen_halves
from rabbet.lowering.options import Options

_HALVES = {"float16": dtypes.float16, "bfloat16": dtypes.bfloat16}

_FACTORS: dict[Op, int] = {p.conv: 2, p.matmul: 2, c.attention: 3, c.blockwise_matmul: 1}
"""The products, with how many of their operands are multiplied. Attention's mask is not."""

# Softmax and the norms compute in float32 whatever they read.
_TAME = frozenset(
    {
        e.abs, e.add, e.erf, e.maximum, e.minimum, e.negative, e.subtract, e.tanh, p.where,
        c.gelu, c.prelu, c.relu, c.relu6, c.sigmoid, c.silu,
        c.group_norm, c.layer_norm, c.rms_norm, c.softmax, c.update_slice,
    }
)  # fmt: skip

_LIFT = 2.0**14
_MOST_PEAKS = 4096
_peaks: dict[str, float] = {}


def apply_precision(
    graph: Graph,
    options: Options,
    *,
    halves_are_faster: bool = False,
    gains: Callable[[Node, DType], bool] = lambda product, half: True,
) -> Graph:
    """The graph with its float32 work done in `options.precision`. Its inputs and outputs keep their types.

    Work that is float16 already stays so by the same rules, where that is faster or was asked for, and else is float32.
    A product is left in float32 unless it `gains` by the half type.
    """
    narrow = halves_are_faster or options.precision == "float16"

    def may_stay(node: Node) -> bool:
        return narrow and not any(layer.name in options.float32_layers for layer in node.layers)

    def is_product(node: Node) -> bool:
        return may_stay(node) and node.op in _FACTORS and gains(node, dtypes.float16)

    graph = widen_halves(graph, is_product, lambda x: may_stay(x) and _is_tame(x))
    if options.precision not in _HALVES:
        return graph
    half = _HALVES[options.precision]
    idle = {node for node in graph.nodes if node.op in _FACTORS and not gains(node, half)}
    return _Narrowing(graph, half, frozenset(options.float32_layers), idle).result()


def _is_tame(node: Node) -> bool:
    if node.op is e.multiply:
        return node.inputs[0] is not node.inputs[1]
    if node.op is e.divide:
        return node.inputs[1].is_constant
    if node.op in (p.reduce, p.window_reduce):
        return node.attrs.reducer in ("max", "min")
    return node.op.kind is Kind.INDEX or node.op in _TAME


def _peak(constant: Value) -> float:
    """The greatest finite magnitude. It is remembered, since a folded weight is computed anew each time it is read."""
    if (peak := _peaks.get(constant.key)) is None:
        data = constant.data
        if not np.isfinite(peak := max(data.max(initial=0), -data.min(initial=0))):
            peak = np.abs(data[np.isfinite(data)]).max(initial=0)
        if len(_peaks) >= _MOST_PEAKS:
            _peaks.clear()
        _peaks[constant.key] = peak
    return float(peak)


def _softened(mask: Value) -> Value:
    """Flash attention scales a mask up, which makes the least float infinite. A milder one hides as much."""
    if mask.dtype != dtypes.float32 or mask.ndim < 4:
        return mask
    x = Array(mask)
    return xp.where(x == -np.inf, x, xp.maximum(x, -(2.0**64))).value


class _Narrowing:
    """Each old value has a new one in its own type, or in halves, or both. `idle` products gain nothing by halves."""

    def __init__(self, graph: Graph, half: DType, pinned: frozenset[str], idle: Collection[Node]) -> None:
        self._graph, self._half, self._pinned, self._idle = graph, half, pinned, idle
        self._wide: dict[Value, Value] = {x: x for x in graph.inputs}
        self._narrow: dict[Value, Value] = {}
        self._factors = set[Value]()
        # What those read is widened ahead of any view of it, where the cast costs no kernel of its own.
        self._wanted_wide = set[Value]()
        for node in reversed(graph.nodes):
            if node in idle or (node.op.kind is Kind.INDEX and node.output in self._wanted_wide):
                self._wanted_wide.update(node.inputs)
            if self._is_product(node):
                self._factors.update(node.inputs[: _FACTORS[node.op]])
            elif node.op in (p.reshape, p.transpose) and node.output in self._factors:
                self._factors.update(node.inputs)

    def result(self) -> Graph:
        for node in self._graph.nodes:
            with origin(node.layers):
                self._convert(node)
        outputs = []
        for x in self._graph.outputs:
            with origin(x.node.layers if x.node else ()):
                outputs.append(self._widened(x))
        return Graph(self._graph.inputs, tuple(outputs))

    def _convert(self, node: Node) -> None:
        if (result := self._faint_product(node) or self._average_pool(node)) is not None:
            self._narrow[node.output], result.name = result, node.output.name
            return
        floats = [x for x in node.inputs if x.dtype == dtypes.float32]
        if self._is_product(node):
            narrowed = {*node.inputs[: _FACTORS[node.op]], *(x for x in floats if x in self._narrow)}
        else:
            narrowed = set(floats) if self._follows(node, floats) else set()
        operands = [self._narrowed(x) if x in narrowed else self._widened(x) for x in node.inputs]
        if node.op is c.attention and narrowed:
            operands[3:] = map(_softened, operands[3:])
        outputs = node.rebuild(operands)
        for old, new in zip(node.outputs, outputs, strict=True):
            (self._wide if new.dtype == old.dtype else self._narrow)[old] = new
            new.name = new.name or old.name

    def _faint_product(self, node: Node) -> Value | None:
        """A product whose weights are too small for the type, but only adjust a narrow tensor, as after a layer scale.

        The weights are scaled up, and the result down again. What that loses, the sum would lose anyway.
        """
        if node.op not in (p.conv, p.matmul) or node.output.dtype != dtypes.float32 or not node.inputs[1].is_constant:
            return None
        (x, w), result = node.inputs, node.output
        if x not in self._narrow or self._fits(w, node) or not self._is_added_to_narrow(result):
            return None
        if not self._allows(node, [lifted := (Array(w) * _LIFT).value]):
            return None
        (product,) = node.rebuild([self._narrow[x], self._narrowed(lifted)])
        return (Array(product) * (1 / _LIFT)).value

    def _is_added_to_narrow(self, value: Value) -> bool:
        """Whether a value's only use, after any bias, is in a sum with a tensor in halves."""
        readers = self._graph.readers.get(value, ())
        if value in self._graph.outputs or len(readers) != 1 or readers[0].op is not e.add:
            return False
        other = next((x for x in readers[0].inputs if x is not value), value)
        if other.is_constant:
            return self._is_added_to_narrow(readers[0].output)
        return other in self._narrow and other not in self._wide

    def _average_pool(self, node: Node) -> Value | None:
        """The division that ends an average pool of halves: its sums stay in float32, but their mean fits again."""
        pool = node.inputs[0].made_by(p.window_reduce) if node.op is e.divide and node.inputs[1].is_constant else None
        if pool is None or pool.attrs.reducer != "sum" or pool.inputs[0] not in self._narrow:
            return None
        is_mean = node.inputs[1].size == 1 and node.inputs[1].data.item() == prod(pool.attrs.window)
        if not is_mean or pool.inputs[0].node is None or not self._allows(node, ()):
            return None
        return p.cast(node.rebuild([*map(self._widened, node.inputs)])[0], dtype=self._half)

    def _is_product(self, node: Node) -> bool:
        factors = node.inputs[: _FACTORS.get(node.op, 0)]
        is_wide = bool(factors) and factors[0].dtype == dtypes.float32
        return is_wide and node not in self._idle and self._allows(node, factors)

    def _follows(self, node: Node, floats: Sequence[Value]) -> bool:
        varying = [x for x in floats if not x.is_constant]
        ready = bool(varying) and all(x in self._narrow or x in self._factors for x in varying)
        return ready and _is_tame(node) and self._wanted_wide.isdisjoint(node.outputs) and self._allows(node, floats)

    def _allows(self, node: Node, operands: Sequence[Value]) -> bool:
        pinned = any(layer.name in self._pinned for layer in node.layers)
        return not pinned and all(self._fits(x, node) for x in operands if x.is_constant)

    def _fits(self, constant: Value, reader: Node) -> bool:
        """A bias may underflow, but not a factor or an epsilon."""
        limits, peak = ml_dtypes.finfo(self._half), _peak(constant)  # type: ignore[no-untyped-call]
        negligible = not peak or (reader.op is e.add and constant.size > 1)
        return peak <= float(limits.max) and (negligible or peak >= float(limits.smallest_normal))

    def _narrowed(self, value: Value) -> Value:
        if value.is_constant:
            return p.cast(value, dtype=self._half)
        if value not in self._narrow:
            self._narrow[value] = p.cast(self._wide[value], dtype=self._half)
        return self._narrow[value]

    def _widened(self, value: Value) -> Value:
        if value.is_constant:
            return value
        if value not in self._wide:
            self._wide[value] = p.cast(self._narrow[value], dtype=value.dtype)
            self._wide[value].name = value.name
        return self._wide[value]
