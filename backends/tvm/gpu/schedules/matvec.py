"""Products of one row, or a few, with weights that are floats or 4-bit or 8-bit blocks.

A team of threads spans the depth, and takes a few columns. Each thread loads all its weights at once, before it waits
for the kernel ahead, so the memory stays busy from one layer to the next. It then reads its own part of the row.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from math import prod

from rabbet.backends.tvm.elements import Elements
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.gpu.codegen.threads import DeviceBuffer
from rabbet.backends.tvm.gpu.codegen.writer import Writer, power_of_two
from rabbet.backends.tvm.gpu.schedules.teams import team_sums
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS
from rabbet.backends.tvm.index import ZERO, Index, Position, flatten, unflatten
from rabbet.frontend import composites as c
from rabbet.frontend.nn.compressed import LEAST_PEAK, group_size
from rabbet.graph import Node

_LEAST_THREADS, _MOST_THREADS, _MOST_COLUMNS, _MOST_LOADS = 64, 256, 8, 16
# The least float is 2 to the minus this. Inputs are raised so that their products with such numbers keep their digits.
_LEAST_EXPONENT, _RAISED = 149, 75

Multiply = Callable[[list[Expr], Expr], Expr]
"""Adds to a total the products of some of a row with the weights that were loaded for it."""


def write_matvec(writer: Writer) -> None:
    _Matvec(writer).write()


class _Matvec:
    def __init__(self, writer: Writer) -> None:
        self.writer, self.builder, self.node, target = writer, writer.builder, writer.anchor, writer.target
        self.x, self.weights = self.node.inputs[:2]
        self.has_subnormals = target.language == "cuda"
        self.is_blockwise, self.count = self.node.op is c.blockwise_matmul, self.node.output.shape[-1]
        if self.is_blockwise:
            self.span, self.depth = (
                group_size(self.node.attrs.block_size),
                self.weights.shape[1] * 8 // self.node.attrs.bits,
            )
        else:
            self.span, self.depth = WIDEST_ACCESS // self.weights.dtype.itemsize, self.x.shape[-1]
        spans, rows = self.depth // self.span, prod(self.x.shape[:-1])
        steps = -(-spans // min(_MOST_THREADS if target.warp > 1 else 64, target.threads))
        members = -(-spans // steps)
        self.team = power_of_two(members) if members <= target.warp else -(-members // target.warp) * target.warp
        self.teams = max(min(_LEAST_THREADS, target.threads) // self.team, 1)
        self.columns = min(_MOST_COLUMNS, 1 << self.team.bit_length() - 1)
        while self.columns > 1 and (
            self.columns * steps > _MOST_LOADS or rows * self.count < self.columns * self.teams * target.units
        ):
            self.columns //= 2
        each = self.teams * self.columns
        block, self.thread = self.builder.grid(-(-self.count // each) * rows, self.teams * self.team)
        self.first, self.row = block // rows * each, unflatten(block % rows, self.x.shape[:-1])
        self.own_team, member = divmod(self.thread, self.team)
        # A thread past the row's end repeats its last part, and multiplies that by zeros.
        places = [member + step * self.team for step in range(steps)]
        self.parts = [(self.builder.clamp(x, 0, spans - 1), self.builder.less(x, spans)) for x in places]
        self.statistics = literal(0, "float32"), literal(1, "float32")
        self.elements = Elements(writer.sketch, self.builder, writer.math, writer.elements.buffer, self._normalised)

    def write(self) -> None:
        writer, b, load = self.writer, self.builder, self._blocks if self.is_blockwise else self._floats
        own = [b.clamp(self.first + self.own_team * self.columns + n, 0, self.count - 1) for n in range(self.columns)]
        loaded = [[load(column, part) for column in own] for part, _ in self.parts]
        self._prefetch_constants()
        b.await_inputs()
        if (norm := writer.sketch.inlined) is not None:
            self._measure(norm)
        # What the epilogue reads, such as a residual, is on its way while the sums are made.
        column = b.clamp(self.first + self.thread, 0, self.count - 1)
        b.prefetch(lambda position: writer.write(position, literal(0, "float32")), (*self.row, column))
        totals = [literal(0, "float32")] * self.columns
        for (part, is_real), multipliers in zip(self.parts, loaded, strict=True):
            inputs = self._inputs(partial(self._element, self.row), part, is_real)
            if self.is_blockwise:
                inputs = self._for_steps(self._rounded(inputs) if self.node.attrs.rounds else inputs)
            totals = [multiply(inputs, total) for multiply, total in zip(multipliers, totals, strict=True)]
        sums = team_sums(writer, self.thread, self.team, totals)
        with b.below(self.thread, self.teams * self.columns) as n, b.below(self.first + n, self.count) as column:
            writer.write((*self.row, column), sums(*divmod(n, self.columns)))

    def _element(self, row: Position, k: Index) -> Expr:
        return self.elements.read(self.x, (*row, k))

    def _inputs(self, read: Callable[[Index], Expr], part: Index, is_real: Expr | bool) -> list[Expr]:
        b, zero = self.builder, literal(0, "float32")
        places = (part * self.span + n for n in range(self.span))
        found = [b.choose(b.less(k, self.x.shape[-1]), partial(read, k), lambda: zero, 1) for k in places]
        return found if is_real is True else [b.let(select(is_real, x, zero)) for x in found]  # type: ignore[arg-type]

    def _prefetch_constants(self) -> None:
        """Those that the row is multiplied by, such as a norm's scales, would otherwise be waited for."""
        b, writer = self.builder, self.writer
        constants = set(map(writer.elements.buffer, writer.sketch.weights))
        for part, _ in self.parts if self.depth == self.x.shape[-1] and writer.sketch.inlined else ():
            b.prefetch(partial(self.elements.read, self.x), (*self.row, part * self.span), among=constants)

    def _measure(self, norm: Node) -> None:
        """Find the mean and the factor of the norm that comes before."""
        b, (source,) = self.builder, norm.inputs
        row = unflatten(flatten(self.row, self.x.shape[:-1]), source.shape[:-1])

        def average(term: Callable[[Expr], Expr]) -> Expr:
            def read(k: Index) -> Expr:
                return b.let(term(self.elements.read(source, (*row, k))))

            first, *others = (x for part, is_real in self.parts for x in self._inputs(read, part, is_real))
            total = team_sums(self.writer, self.thread, self.team, [b.let(sum(others, first))])(self.own_team, ZERO)
            return b.let(total / source.shape[-1])

        mean = average(lambda x: x) if norm.op is c.layer_norm else literal(0, "float32")
        variance = average(lambda x: b.let(x - mean) * b.let(x - mean))
        self.statistics = mean, b.let(1 / self.writer.math.library("sqrt", variance + norm.attrs.epsilon))

    def _normalised(self, norm: Node, position: Position) -> Expr:
        mean, factor = self.statistics
        return self.builder.let((self.elements.read(norm.inputs[0], position) - mean) * factor)

    def _rounded(self, group: list[Expr]) -> list[Expr]:
        math, let, peak = self.writer.math, self.builder.let, literal(LEAST_PEAK, "float32")
        for x in group:
            peak = let(math.library("fmax", peak, math.abs(x)))
        inverse, scale = let(127 / peak), let(peak / 127)
        return [let(math.library("rint", x * inverse) * scale) for x in group]

    def _for_steps(self, group: list[Expr]) -> list[Expr]:
        """The inputs, each over the place value that its step has where it lies in a word; and last, minus their sum.

        A step that is only masked out of its word is a subnormal float, which NVIDIA's GPUs multiply at full speed.
        """
        shifts, raised = cycle(range(0, 16, self.node.attrs.bits)), _RAISED * self.has_subnormals
        scaled = [self.builder.let(x * 2.0 ** (raised - shift)) for x, shift in zip(group, shifts, strict=False)]
        return [*scaled, self.builder.let(0 - sum(group[1:], group[0]))]

    def _words(self, start: Index, count: int) -> list[Expr]:
        """Weights stay as they are stored until they are used, which takes the fewest registers."""
        stored = self.writer.elements.buffer(self.weights)
        assert isinstance(stored, DeviceBuffer)
        words = DeviceBuffer(stored.words[1], "uint32", self.weights.type.nbytes // 4, stored.words)
        return [self.builder.load(words, start * count + n) for n in range(count)]

    def _floats(self, column: Index, part: Index) -> Multiply:
        math, dtype = self.writer.math, self.weights.dtype
        words = self._words(column * (self.depth // self.span) + part, WIDEST_ACCESS // 4)

        def multiply(inputs: list[Expr], total: Expr) -> Expr:
            if dtype.itemsize == 4:
                weights = [word.view("float32") for word in words]
            else:
                weights = [math.loaded((word >> shift).astype("uint16"), dtype) for word in words for shift in (0, 16)]
            for x, weight in zip(inputs, weights, strict=True):
                total = self.builder.let(math.multiply_add(x, weight, total))
            return total

        return multiply

    def _blocks(self, column: Index, part: Index) -> Multiply:
        math, let, bits = self.writer.math, self.builder.let, self.node.attrs.bits
        words = self._words(column * (self.depth // self.span) + part, self.span * bits // 32)
        block = column, part // (self.node.attrs.block_size // self.span)
        scale, *zeros = (self.writer.read(x, block) for x in self.node.inputs[2:])

        def multiply(inputs: list[Expr], total: Expr) -> Expr:
            sums, places = [literal(0, "float32")] * 2, iter(inputs)
            for half in (x for word in words for x in (word, let(word >> 16))):
                for number, shift in enumerate(range(0, 16, bits)):
                    masked = half & (2**bits - 1) << shift
                    step = masked.view("float32") if self.has_subnormals else masked.astype("float32")
                    sums[number % 2] = let(math.multiply_add(next(places), step, sums[number % 2]))
            zero = zeros[0].astype("float32") if zeros else literal(2 ** (bits - 1), "float32")
            unit = 2.0 ** (_LEAST_EXPONENT - _RAISED) if self.has_subnormals else 1.0
            centred = math.multiply_add(next(places), zero, (sums[0] + sums[1]) * unit)
            return let(math.multiply_add(centred, scale.astype("float32"), total))

        return multiply
