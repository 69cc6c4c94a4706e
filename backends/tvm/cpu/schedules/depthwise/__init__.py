"""The schedule for depthwise convolutions, and for those whose groups fit a vector. Vectors run along the channels."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from math import prod

from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.depthwise.steps import Pixels, Steps, byte_dot, column_of
from rabbet.backends.tvm.cpu.schedules.products import integer_bias, stored_left
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import Index, IndexLike, Position, lane, unflatten
from rabbet.graph import Node, dtypes
from rabbet.graph.dims import ceil_divide, estimate, is_open, maximum, minimum

# Wider windows, and more padding, would unroll into too much code.
_WIDEST_WINDOW = 32
_MOST_PADDING = 32
# Each sum of a group takes many steps in a row, so it takes more of them to keep the multipliers busy.
_MOST_PIXELS, _MOST_PIXELS_OF_GROUPS = 8, 14


def is_depthwise(node: Node) -> bool:
    """Whether each channel is a group, and `write_depthwise` takes this convolution."""
    w = node.inputs[1]
    return _has_its_window(node) and w.shape[-2] == 1 and w.shape[-1] == node.attrs.groups


def has_narrow_groups(writer: Writer) -> bool:
    """Whether a vector holds whole groups. As a matrix product, one would leave lanes idle, or load for every step."""
    node, lanes = writer.anchor, writer.lanes("float32")
    _, w, *zeros = node.inputs
    if not (_has_its_window(node) and w.is_constant and stored_left(writer) and w.shape[-1] >= lanes):
        return False
    taps, inputs, outputs = *w.shape[-3:-1], w.shape[-1] // node.attrs.groups
    if (
        lanes % outputs
        or not 0 < inputs <= 2 * outputs
        or (outputs == lanes and not (taps > 1 and writer.machine.is_x86))
    ):
        return False
    return inputs == 1 or (inputs % 4 == 0 and byte_dot(writer) is not None) if zeros else w.dtype == dtypes.float32


def _has_its_window(node: Node) -> bool:
    x, w, *zeros = node.inputs
    return (
        not is_open(*w.shape)
        and node.attrs.groups > 1
        and w.shape[-3] <= _WIDEST_WINDOW
        and all(is_open(n) or n <= _MOST_PADDING for n in node.attrs.padding[-1])
        and (x.dtype.itemsize == w.dtype.itemsize == 1 if zeros else dtypes.is_float(x.dtype))
    )


def write_depthwise(writer: Writer) -> None:
    """An item is a row of the result, or a part of a long one.

    A row is done in tiles of neighbouring pixels, which share their loads. The tiles that touch the padding are written
    out one by one, with the taps that fall outside left out, so that no padded copy is made and no load is guarded.
    """
    node, kernel = writer.anchor, Depthwise(writer)
    *outer, width, channels = node.output.shape
    parts = 1 if estimate(prod(outer)) >= 4 * writer.threads else ceil_divide(width, 16 * kernel.pixels)
    # All channels of a tile are done before the next tile, or only so many that their weights stay near.
    vectors = -(-channels // kernel.lanes)
    together = writer.knob("channel_vectors", [vectors, *(n for n in (2, 4, 1) if n < vectors and vectors % n == 0)])
    with writer.phase(prod(outer) * parts, kernel.work) as phase:
        row, part = divmod(phase.item, parts)
        is_regular = not is_open(width, node.inputs[0].shape[-2], *node.attrs.padding[-1])
        read = partial(phase.elements.read, node.inputs[0])
        with phase.builder.loop(vectors // together) as group:
            for first, count in (kernel.tiles if is_regular else kernel.open_tiles)(phase, part, parts):
                with phase.builder.loop(together) as vector:
                    channel = phase.block_start(group * together + vector, kernel.lanes, channels) + lane(kernel.lanes)
                    kernel.write_tile(phase, unflatten(row, outer), first, count, channel, read)


class Depthwise:
    """The tiles of the writer's anchor."""

    def __init__(self, writer: Writer, lanes: int = 0) -> None:
        self.node, self._steps = node, steps = writer.anchor, Steps.of(writer, lanes)
        (_, w, *zeros), width, self.lanes = node.inputs, node.output.shape[-2], steps.lanes
        typical = max(estimate(width), 32) if is_open(width) else width
        # A line's weights stay in registers, beside the sums and what is being multiplied.
        spare = writer.machine.registers - w.shape[-3] - (4 if zeros else 1)
        # The elements that are shuffled for several groups stay in registers too.
        apart = node.attrs.strides[-1] if steps.outputs < steps.lanes else 1
        most = _MOST_PIXELS if steps.inputs == 1 else ceil_divide(_MOST_PIXELS_OF_GROUPS, apart)
        widest = min(typical, most, max(spare, writer.machine.registers // 4))
        sizes = sorted(range(max(1, widest // 2), widest + 1), key=lambda size: -(-typical // size) * (size + 2))
        self.pixels = writer.knob("pixels", sizes)
        self.work = node.output.size // self.lanes * (prod(w.shape[:-1]) + 4)

    def tiles(self, phase: Phase, part: Index, parts: int) -> Iterator[tuple[Index, IndexLike]]:
        """Each tile's first pixel and length. Those at the edges are constants, and those between are a loop."""
        x, w = self.node.inputs[:2]
        b, width = phase.builder, self.node.output.shape[-2]
        starts = [min(start, width - self.pixels) for start in range(0, width, self.pixels)]
        inner = [
            start
            for start in starts
            if start % self.pixels == 0
            and column_of(self.node, Index(start), 0).low >= 0
            and column_of(self.node, Index(start + self.pixels - 1), w.shape[-3] - 1).high < x.shape[-2]
        ]

        def edges(chosen: list[int]) -> Iterator[tuple[Index, int]]:
            with b.when(b.less(part, 1)):
                yield from ((Index(start), self.pixels) for start in chosen)

        yield from edges(starts[: starts.index(inner[0])] if inner else starts)
        if inner:
            each = -(-len(inner) // parts)
            with b.loop(part * each, b.clamp(part * each + each, 0, len(inner))) as number:
                yield inner[0] + number * self.pixels, self.pixels
            yield from edges(starts[starts.index(inner[-1]) + 1 :])

    def open_tiles(self, phase: Phase, part: Index, parts: int) -> Iterator[tuple[Index, IndexLike]]:
        """For a width that is open, one loop. Its tiles are bounded, or else their loads are guarded."""
        (x, w, *_), b, width = self.node.inputs, phase.builder, self.node.output.shape[-2]
        stride, count = self.node.attrs.strides[-1], ceil_divide(width, self.pixels)
        lowest = -(column_of(self.node, Index(0), 0).offset // stride)
        highest = (x.shape[-2] - 1 - column_of(self.node, Index(self.pixels - 1), w.shape[-3] - 1).offset) // stride
        with phase.part(part, ceil_divide(count, parts), count) as (_, number):
            first = b.clamp(number * self.pixels, 0, maximum(width - self.pixels, 0))
            is_inner = b.let(b.render(first) >= b.size(lowest)) & (b.render(first) <= b.size(highest))
            with b.when(is_inner):
                yield b.variable(b.render(first), lowest, highest), self.pixels
            with b.when(is_inner.negated()):
                yield first, minimum(width, self.pixels)

    def write_tile(
        self,
        phase: Phase,
        row: Position,
        first: Index,
        count: IndexLike,
        channel: Index,
        read: Callable[[Position], Expr],
    ) -> None:
        """`read` gives the elements of the input."""
        b, total = phase.builder, self._steps.dot.total
        sums = self._steps.sums(Pixels(phase, row, first, self.pixels, channel, read))
        stack = b.allocate(total, self.pixels * self.lanes)
        for pixel, cell in enumerate(sums):
            b.store(stack, pixel * self.lanes + lane(self.lanes), cell.get())
        with b.loop(count) as place:
            result = b.load(stack, place * self.lanes + lane(self.lanes))
            # The epilogue adds the bias again, and LLVM cancels the two steps.
            result = reduce(phase.math.subtract, integer_bias(phase, channel), result)
            phase.elements.write((*row, first + place, channel), result)
