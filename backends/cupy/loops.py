"""Kernels for the work around a library call: laying out its operands, and the epilogue that it cannot fuse.

Each output element is one C expression, in float. A thread computes 16 bytes of them, which the compiler vectorises.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod

import numpy as np

from rabbet.backends.cuda.modules import AWAIT_INPUTS
from rabbet.backends.cupy.calls import ALIGNMENT, Loop
from rabbet.backends.cupy.fusions import dense_strides
from rabbet.graph import Graph, Node, Shape, Value

Index = Sequence[str]

BLOCK = 256

_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_PRELUDE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
__device__ float maximum(float x, float y) { return x > y || x != x ? x : y; }
__device__ float minimum(float x, float y) { return x < y || x != x ? x : y; }
__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ float silu(float x) { return x * sigmoid(x); }
__device__ float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
__device__ float gelu_tanh(float x) { return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x))); }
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
    "transpose": lambda node, index: [index[node.attrs["axes"].index(axis)] for axis in range(len(index))],
    "slice": lambda node, index: [
        f"({start} + {step} * {i})"
        for i, start, step in zip(index, node.attrs["starts"], node.attrs["steps"], strict=True)
    ],
}


def supports(node: Node) -> bool:
    known = node.op.name in _FORMULAS or node.op.name in _SOURCES or node.op.name == "pad"
    return known and all(x.dtype.name in _TYPES and x.size for x in (*node.inputs, *node.outputs))


def generate(graph: Graph) -> tuple[Loop, list[Value]]:
    """The kernel for a short graph with one output, and its operands."""
    (result,) = graph.outputs
    operands: dict[Value, str] = {}

    def element(value: Value, index: Index) -> str:
        index = [i if n > 1 else "0" for i, n in zip(index, value.shape, strict=True)]
        if value.is_constant and value.size == 1:
            return f"__uint_as_float({value.data.astype(np.float32).view(np.uint32).item():#x})"
        if value.is_constant or value in graph.inputs:
            return f"float({operands.setdefault(value, f'x{len(operands)}')}[{_flat(index, value.shape)}])"
        node = value.node
        assert node is not None
        if node.op.name in _SOURCES:
            return element(node.inputs[0], _SOURCES[node.op.name](node, index))
        if node.op.name == "pad":
            (x, fill), padding = node.inputs, node.attrs["padding"]
            inner = [f"({i} - {low})" for i, (low, _) in zip(index, padding, strict=True)]
            tests = [f"0 <= {i} && {i} < {n}" for i, n, pair in zip(inner, x.shape, padding, strict=True) if any(pair)]
            return f"({' && '.join(tests) or 1} ? {element(x, inner)} : {element(fill, ())})"
        formula = "gelu_tanh({})" if node.attrs.get("approximate") else _FORMULAS[node.op.name]
        return formula.format(*(element(x, index) for x in node.inputs), type=_TYPES[value.dtype.name])

    *outer, last = result.shape or (1,)
    lanes = gcd(last, ALIGNMENT // result.dtype.itemsize)
    *rows, run = _unflat("thread", (*outer, last // lanes))
    expression = element(result, [f"i{axis}" for axis in range(result.ndim)])
    operands[result] = "result"
    integer = "int" if max(x.size for x in graph.operands) < 2**30 else "long long"
    pointers = {name: f"{'' if x is result else 'const '}{_TYPES[x.dtype.name]} *" for x, name in operands.items()}
    parameters = ", ".join(f"{type}{name}" for name, type in pointers.items())
    lines = [
        f'extern "C" __global__ void __launch_bounds__({BLOCK}) loop({parameters}) {{{AWAIT_INPUTS}',
        *(f"  {name} = ({type})__builtin_assume_aligned({name}, {ALIGNMENT});" for name, type in pointers.items()),
        f"  const {integer} thread = ({integer})blockIdx.x * {BLOCK} + threadIdx.x;",
        "  __builtin_assume(thread >= 0);",
        f"  if (thread >= {result.size // lanes}) return;",
        *(f"  const {integer} i{axis} = {i};" for axis, i in enumerate(rows)),
        f"  struct alignas({lanes * result.dtype.itemsize}) Run {{ {_TYPES[result.dtype.name]} lanes[{lanes}]; }} run;",
        "#pragma unroll",
        f"  for (int lane = 0; lane < {lanes}; ++lane) {{",
        f"    const {integer} i{len(rows)} = {run} * {lanes} + lane;",
        f"    run.lanes[lane] = {expression};",
        "  }",
        "  ((Run *)result)[thread] = run;",
        "}",
    ]
    return Loop(_PRELUDE + "\n".join(lines), result.size // lanes), list(operands)
