"""The primitives, each with its type rule and its NumPy meaning. They are strict: `xp` is the forgiving surface."""

from rabbet.graph.primitives import elementwise
from rabbet.graph.primitives.control import bind, cond, loop
from rabbet.graph.primitives.elementwise import bitcast, cast, where
from rabbet.graph.primitives.movement import (
    broadcast,
    concat,
    gather,
    iota,
    pad,
    reshape,
    scatter,
    sizes,
    slice,
    transpose,
)
from rabbet.graph.primitives.products import conv, matmul, window_reduce
from rabbet.graph.primitives.reductions import arg_reduce, cumulative, fft, reduce, sort

__all__ = [
    "arg_reduce", "bind", "bitcast", "broadcast", "cast", "concat", "cond", "conv", "cumulative", "elementwise", "fft",
    "gather", "iota", "loop", "matmul", "pad", "reduce", "reshape", "scatter", "sizes", "slice", "sort", "transpose",
    "where", "window_reduce",
]  # fmt: skip
