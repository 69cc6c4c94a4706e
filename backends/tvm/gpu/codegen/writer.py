"""The state of a kernel that is being written, and the ways to deal its elements out to threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import gcd, prod

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.builder import pointer
from rabbet.backends.tvm.elements import Elements
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.gpu.codegen.arithmetic import GpuArithmetic, stored_bits
from rabbet.backends.tvm.gpu.codegen.operands import depthwise_result
from rabbet.backends.tvm.gpu.codegen.threads import ThreadBuilder
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Target
from rabbet.backends.tvm.index import Index, Position, unflatten
from rabbet.graph import Node, Shape, Value
from rabbet.graph import primitives as p
from rabbet.graph.conditions import possibly
from rabbet.graph.dims import ceil_divide, estimate, is_open, known_divisor
from rabbet.graph.primitives.reductions import identity
from rabbet.lowering.backend import Choice
from rabbet.lowering.sketches import Sketch


class Writer:
    """What a schedule is given: the sketch, the device, a builder, and `read` and `write` for fused elements."""

    def __init__(self, sketch: Sketch, target: Target, choice: Choice | None, index_dtype: str) -> None:
        self.sketch, self.target, self.choice = sketch, target, choice
        self.builder = ThreadBuilder(index_dtype)
        self.math = GpuArithmetic(self.builder)
        self.operands = [*sketch.graph.inputs, *sketch.weights, sketch.output]
        self.parameters = [pointer(f"tensor{i}", stored_bits(x.dtype)) for i, x in enumerate(self.operands)]
        buffers = {
            x: self.builder.tensor(parameter, stored_bits(x.dtype), x.size)
            for x, parameter in zip(self.operands, self.parameters, strict=True)
        }
        self.elements = Elements(sketch, self.builder, self.math, buffers.__getitem__, partial(depthwise_result, self))
        self.read, self.write = self.elements.read, self.elements.write

    @property
    def anchor(self) -> Node:
        assert self.sketch.anchor is not None
        return self.sketch.anchor

    def bits(self, x: Value, position: Position) -> Expr:
        """An element as it would be stored, in the low bits of a word."""
        return self.math.storable(self.read(x, position), x.dtype).view(f"uint{8 * x.dtype.itemsize}").astype("uint32")

    def zero_unless(self, condition: Expr | bool, x: Value, read: Callable[[], Expr], zero: Expr) -> Expr:
        """`read()`, which only gives or packs elements of `x`, where a condition holds."""
        if self.is_view(x):
            return self.builder.masked(condition, read, zero)
        return self.builder.choose(condition, read, lambda: zero, 1)

    def is_view(self, x: Value) -> bool:
        """Whether reading an element of a value does nothing but load it from an input."""
        while x not in self.sketch.graph.inputs:
            if x.is_constant or x.node is None or x.node.op not in (p.reshape, p.transpose, p.slice, p.broadcast):
                return False
            x = x.node.inputs[0]
        return True

    def identity(self, reducer: str) -> Expr:
        """The value with which a reduction of the anchor's operand starts."""
        dtype = self.anchor.inputs[0].dtype
        return literal(identity(reducer, dtype), held_as(dtype))  # type: ignore[arg-type]

    def vector_width(self, extent: int, work: int) -> int:
        """How many neighbours along an axis a thread should take, in a kernel that has `work` elements to deal out.

        That is one wide access to the large tensors, but less where it would leave most of the device idle.
        """
        sizes = {x: estimate(x.size) for x in self.operands}
        large = [x for x, size in sizes.items() if size * 16 >= max(sizes.values())]
        vector = WIDEST_ACCESS // max(2, min(x.dtype.itemsize for x in large))
        # With open sizes, the large calls are those that take the time.
        while vector > 2 and not is_open(work) and not self.fills_device(work // vector):
            vector //= 2
        return gcd(known_divisor(extent), vector)

    def fills_device(self, threads: int, per_unit: int = 128) -> bool:
        return estimate(threads) >= self.target.units * per_unit

    @contextmanager
    def each_thread(self, count: int) -> Iterator[Index]:
        """Run straight-line code in `count` threads that do not cooperate."""
        size = self.target.block if is_open(count) else min(self.target.block, count)
        block, thread = self.builder.grid(ceil_divide(count, size), size)
        number = self.builder.variable(self.builder.render(block * size + thread), 0, self.builder.blocks * size - 1)
        with self.builder.below(number, count) as number, self.builder.vectorized_stores():
            yield number

    @contextmanager
    def each_tile(self, shape: Shape, tile: Shape) -> Iterator[list[Position]]:
        """Give each thread the positions of one tile. Along an open axis, the last tile may reach past the end."""
        counts = [ceil_divide(extent, size) for extent, size in zip(shape, tile, strict=True)]
        with self.each_thread(prod(counts)) as number:
            yield positions_in(unflatten(number, counts), tile)


def positions_in(which: Sequence[Index], tile: Shape) -> list[Position]:
    """The elements of a tile, given its place among the tiles."""
    return list(
        product(*([index * size + step for step in range(size)] for index, size in zip(which, tile, strict=True)))
    )


def last_long_axis(shape: Shape) -> int:
    """The axis along which elements are neighbours in memory; -1 if there is only one element."""
    return max((axis for axis, extent in enumerate(shape) if possibly(extent > 1)), default=-1)


def power_of_two(least: int) -> int:
    """The first power of two from `least` on."""
    return 1 << max(least - 1, 0).bit_length()
