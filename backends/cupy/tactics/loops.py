"""Kernels for the work around a library call: laying out its operands, and the epilogue that it cannot fuse.

Each output element is one C expression, in float. A thread computes up to 16 bytes of them, and stores them at once.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod

import numpy as np

from rabbet.backends.cuda.cubins import AWAIT_INPUTS
from rabbet.backends.cupy.specs import ALIGNMENT, ElementwiseSpec
from rabbet.backends.cupy.tactics.layouts import dense_strides
from rabbet.graph import Graph, Node, Shape, Value

Index = Sequence[str]

BLOCK = 256

_LANE = "(start + lane)"
_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_PRELUDE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run { T lanes[N]; };
__device__ float maximum(float x, float y) { return x > y || x != x ? x : y; }
__device__ float minimum(float x, float y) { return x < y || x != x ? x : y; }
__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ float silu(float x) { return x * sigmoid(x); }
__device__ float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
__device__ float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
"""
_FORMULAS = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "relu": "maximum({}, 0)",
    "relu6": "minimum(maximum({}, 0), 6)",
    "sigmoid": "sigmoid({})",
    "silu": "silu({})",
    "gelu": "gelu({})",
    "cast": "float({type}({}))",
}


def _flat(index: Index, shape: Shape) -> str:
    terms = [f"{i} * {stride}" for i, stride, n in zip(index, dense_strides(shape), shape, strict=True) if n > 1]
    return f"({' + '.join(terms) or 0})"


def _unflat(flat: str, shape: Shape) -> Index:
    strides = dense_strides(shape)
    return [f"({flat} / {strides[axis]}{f' % {n}' if axis else ''})" for axis, n in enumerate(shape)]


def _reshape(node: Node, index: Index) -> Index:
    """Axes are regrouped in the shortest runs that match, so that most of the arithmetic is shared or is none."""
    source, target = node.inputs[0].shape, node.output.shape
    result: list[str] = []
    start = 0
    for end in range(1, len(source) + 1):
        cuts = [cut for cut in range(len(target) + 1) if prod(target[:cut]) == prod(source[:end])]
        if cuts:
            result += _unflat(_flat(index[start : cuts[-1]], target[start : cuts[-1]]), source[len(result) : end])
            start = cuts[-1]
    return result


_SOURCES: dict[str, Callable[[Node, Index], Index]] = {
    "reshape": _reshape,
    "broadcast": lambda node, index: index,
    "transpose": lambda node, index: [index[node.attrs.axes.index(axis)] for axis in range(len(index))],
    "slice": lambda node, index: [
        f"({start} + {step} * {i})" for i, start, step in zip(index, node.attrs.starts, node.attrs.steps, strict=True)
    ],
}


def supports(node: Node) -> bool:
    known = node.op.name in _FORMULAS or node.op.name in _SOURCES or node.op.name == "pad"
    return known and all(x.dtype.name in _TYPES and x.size for x in (*node.inputs, *node.outputs))


class _Writer:
    """Writes the expression of one lane of a thread."""

    def __init__(self, graph: Graph) -> None:
        (self.result,) = graph.outputs
        self.shape = self.result.shape or (1,)
        self.lanes = gcd(self.shape[-1], ALIGNMENT // self.result.dtype.itemsize)
        self.operands: dict[Value, str] = {}
        self.runs: dict[str, str] = {}
        """The names of the loads that serve all the lanes at once."""
        self._stored = graph.inputs

    def run_type(self, value: Value) -> str:
        return f"Run<{_TYPES[value.dtype.name]}, {self.lanes}>"

    def element(self, value: Value, index: Index) -> str:
        index = [i if n > 1 else "0" for i, n in zip(index, value.shape, strict=True)]
        if value.is_constant or value in self._stored:
            return self._load(value, index)
        node = value.node
        assert node is not None
        if node.op.name in _SOURCES:
            return self.element(node.inputs[0], _SOURCES[node.op.name](node, index))
        if node.op.name == "pad":
            (x, fill), padding = node.inputs, node.attrs.padding
            inner = [f"({i} - {low})" for i, (low, _) in zip(index, padding, strict=True)]
            tests = [f"0 <= {i} && {i} < {n}" for i, n, pair in zip(inner, x.shape, padding, strict=True) if any(pair)]
            return f"({' && '.join(tests) or 1} ? {self.element(x, inner)} : {self.element(fill, ())})"
        formula = "gelu_tanh({})" if node.attrs.get("approximate") else _FORMULAS[node.op.name]
        return formula.format(*(self.element(x, index) for x in node.inputs), type=_TYPES[value.dtype.name])

    def _load(self, value: Value, index: Index) -> str:
        if value.is_constant and value.size == 1:
            return f"__uint_as_float({value.data.astype(np.float32).view(np.uint32).item():#x})"
        name = self.operands.setdefault(value, f"x{len(self.operands)}")
        if not index or index[-1] != _LANE:
            return f"float({name}[{_flat(index, value.shape)}])"
        load = f"*(const {self.run_type(value)} *)({name} + {_flat([*index[:-1], 'start'], value.shape)})"
        return f"float({self.runs.setdefault(load, f'run{len(self.runs)}')}.lanes[lane])"


def generate(graph: Graph) -> tuple[ElementwiseSpec, list[Value]]:
    """The kernel for a short graph with one output, and the tensors that it reads."""
    writer = _Writer(graph)
    result, lanes, (*outer, last) = writer.result, writer.lanes, writer.shape
    *rows, column = _unflat("thread", (*outer, last // lanes))
    expression = writer.element(result, [*(f"i{axis}" for axis in range(len(rows))), _LANE][: result.ndim])
    integer = "int" if max(x.size for x in graph.operands) < 2**30 else "long long"
    parameters = [f"const {_TYPES[x.dtype.name]} *{name}" for x, name in writer.operands.items()]
    parameters.append(f"{writer.run_type(result)} *result")
    lines = [
        f'extern "C" __global__ void __launch_bounds__({BLOCK}) loop({", ".join(parameters)}) {{{AWAIT_INPUTS}',
        f"  const {integer} thread = ({integer})blockIdx.x * {BLOCK} + threadIdx.x;",
        "  __builtin_assume(thread >= 0);",
        f"  if (thread >= {result.size // lanes}) return;",
        *(f"  const {integer} i{axis} = {i};" for axis, i in enumerate(rows)),
        f"  const {integer} start = {column} * {lanes};",
        *(f"  const auto {name} = {load};" for load, name in writer.runs.items()),
        f"  {writer.run_type(result)} run;",
        "#pragma unroll",
        f"  for (int lane = 0; lane < {lanes}; ++lane) run.lanes[lane] = {expression};",
        "  result[thread] = run;",
        "}",
    ]
    return ElementwiseSpec(_PRELUDE + "\n".join(lines), result.size // lanes), list(writer.operands)
