"""Matrix products and convolutions, each put as a problem for `gemm`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.amx import TileGemm, fills_tiles, tile_dot
from rabbet.backends.tvm.cpu.schedules.dots import ByteDot, Dot, choose_dot
from rabbet.backends.tvm.cpu.schedules.elementwise import cuts_of, fill
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm, Operands, Problem, Rows
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import ZERO, Index, Position, flatten, lane, stretch, unflatten
from rabbet.graph import NDArray, Node, Shape, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding
from rabbet.graph.conditions import provably
from rabbet.lowering.contraction import Contraction

Arrange = Callable[[NDArray], NDArray]
"""Puts weights into the shape `[batches, taps, depth, columns]`."""


def write_matmul(writer: Writer) -> None:
    node = writer.anchor
    x, w = node.inputs[:2]
    shape, depth = node.output.shape, x.shape[-1]
    dot, gemm_for = _engine(writer, depth)
    # With one right operand for the whole batch, the batch is just more rows.
    batch_shape = shape[:-2] if prod(w.shape[:-2]) != 1 else ()
    row_shape = shape[len(batch_shape) : -1]
    gemm = gemm_for(Problem(prod(batch_shape), prod(row_shape), (), depth, shape[-1], sums_rows=_sums_rows(node, dot)))
    left = stage_left(writer, dot, ((0, 0),) * x.ndim, depth, tuple(range(x.ndim)))
    right = _Right.of(writer, gemm, lambda w: w.reshape(-1, 1, *w.shape[-2:]))

    def place(batch: Index, row: Index) -> Position:
        return (*unflatten(batch, batch_shape), *unflatten(row, row_shape))

    def offset(batch: Index, row: Index, tap: Position, k: Index) -> Index:
        return left.offset((*stretch(place(batch, row), x.shape[:-1]), k))

    def which_weights(batch: Index) -> Index:
        return flatten(stretch(unflatten(batch, batch_shape), w.shape[:-2]), w.shape[:-2]) if batch_shape else ZERO

    def finish(phase: Phase, batch: Index, row: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
        total = right.corrected(phase, which_weights(batch) * shape[-1] + column, column, total, row_sum)
        phase.elements.write((*place(batch, row), column), total)

    rows = Rows(left.memory, offset, depth)
    gemm.write(writer, Operands(rows, right.memory, finish, which_weights, left.memory, _dense_results(writer)))


def write_conv(writer: Writer) -> None:
    node = writer.anchor
    *window, inputs, outputs = node.inputs[1].shape
    strides, dilation, groups = node.attrs.strides, node.attrs.dilation, node.attrs.groups
    pixels, columns = node.output.shape[:-1], outputs // groups
    merged = merged_taps(node)
    spare = spare_channels(node, writer.machine) if node.output.dtype == dtypes.bfloat16 else 0
    inputs += spare
    dot, gemm_for = _engine(writer, merged * inputs)
    order = _planar_order(writer, dot) or tuple(range(node.output.ndim))
    merged = merged if order == tuple(sorted(order)) else 1
    taps, depth = (*window[:-1], window[-1] // merged), merged * inputs
    left = stage_left(writer, dot, ((0, 0), *node.attrs.padding, (0, spare)), depth, order)
    is_flat = left.shape[:-1] == pixels
    run = 0 if is_flat or prod(pixels) == pixels[-1] else pixels[-1]
    gemm = gemm_for(Problem(groups, prod(pixels), taps, depth, columns, run, _sums_rows(node, dot)))

    def arrange(w: NDArray) -> NDArray:
        w = np.insert(w, w.shape[-2], 0, axis=-2) if spare else w
        return w.reshape(prod(taps), depth, groups, columns).transpose(2, 0, 1, 3)

    right = _Right.of(writer, gemm, arrange)

    def offset(group: Index, row: Index, tap: Position, k: Index) -> Index:
        image, *pixel = unflatten(row, pixels)
        along = (i * stride + j * gap for i, stride, j, gap in zip(pixel, strides, tap, dilation, strict=True))
        return left.offset((image, *along, group * inputs + k))

    def finish(phase: Phase, group: Index, row: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
        channel = group * columns + column
        phase.elements.write(
            (*unflatten(row, pixels), channel), right.corrected(phase, channel, channel, total, row_sum)
        )

    gemm.write(
        writer,
        Operands(
            Rows(left.memory, offset, left.shape[-1] * (1 if is_flat else strides[-1])),
            right.memory,
            finish,
            dense_left=left.memory if is_flat else None,
            dense_results=_dense_results(writer),
        ),
    )


def merged_taps(node: Node) -> int:
    """How many taps are one run of the innermost loop: a window's row, if that is one stretch of memory."""
    conv = Contraction.at(node).conv
    return node.inputs[1].shape[-3] if conv and conv.groups == 1 and conv.dilation[-1] == 1 else 1


def spare_channels(node: Node, machine: Machine) -> int:
    """AMX takes bfloat16 in pairs, so a convolution with an odd run gets one more channel, of zeros."""
    product, taps = Contraction.at(node), merged_taps(node)
    channels = product.w.shape[-2]
    is_odd = product.conv and product.w.is_constant and product.batches == 1 and taps * channels % 2
    return int(bool(is_odd) and fills_tiles(product, taps * (channels + 1) // 2, machine))


def _engine(writer: Writer, depth: int) -> tuple[Dot, Callable[[Problem], Gemm]]:
    """How the operands are held, and what multiplies them: AMX where it can, and otherwise vectors."""
    dot = tile_dot(writer.anchor, writer.machine, depth)
    if dot and not _sums_rows(writer.anchor, dot) and writer.knob("amx", [True, False]):
        return dot, partial(TileGemm, dot)
    dot = choose_dot(writer.anchor, writer.machine)
    return dot, partial(Gemm, writer, dot)


def _dense_results(writer: Writer) -> list[Memory]:
    """The output, and the epilogue's inputs that are as large, unless it transposes."""
    sketch, shape = writer.sketch, writer.anchor.output.shape
    if any(node.op is p.transpose for node in sketch.epilogue):
        return []
    read = {x for node in sketch.epilogue for x in node.inputs if x.shape == shape}
    return [writer.stored(x) for x in (*(x for x in sketch.graph.inputs if x in read), sketch.output)]


@dataclass(frozen=True)
class Left:
    """A product's left operand, dense in memory."""

    memory: Memory
    shape: Shape
    order: tuple[int, ...]
    """Its axes, from the outermost in memory."""

    def offset(self, position: Position) -> Index:
        return flatten([position[axis] for axis in self.order], [self.shape[axis] for axis in self.order])


def _planar_order(writer: Writer, dot: Dot) -> tuple[int, ...] | None:
    """For an image that comes with its few channels first, that order: interleaving them is slow."""
    x = writer.anchor.inputs[0]
    if dot.depth == 1 and provably(x.shape[-1] <= 4):
        for node in writer.sketch.graph.nodes:
            if node.op is p.transpose and node.output.shape == x.shape and node not in writer.sketch.epilogue:
                return tuple(map(int, np.argsort(node.attrs.axes)))
    return None


def zero_point(phase: Phase) -> Expr:
    """What padding holds."""
    x, _, *zeros = phase.writer.anchor.inputs
    return phase.elements.read(zeros[0], (ZERO,) * zeros[0].ndim) if zeros else literal(0, held_as(x.dtype))


def stage_left(writer: Writer, dot: Dot, padding: Padding, depth: int, order: tuple[int, ...]) -> Left:
    """The operand itself if it will do, or else a copy with its padding and with whatever is fused before it."""
    x = source = writer.anchor.inputs[0]
    while source not in writer.sketch.graph.inputs and (reshape := source.made_by(p.reshape)):
        source = reshape.inputs[0]
    is_stored = source.is_constant or source in writer.sketch.graph.inputs
    # A step that overhangs a row meets zero weights, but must not read past the end of memory.
    if is_stored and not any(map(any, padding)) and dot.takes_as_stored(writer.anchor) and depth % dot.depth == 0:
        return Left(writer.stored(source), x.shape, order)
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, padding, strict=True))
    left = Left(writer.scratch("staged", dot.left, prod(shape) + dot.depth), shape, order)
    cuts = {axis: {low, n - high} for axis, (n, (low, high)) in enumerate(zip(shape, padding, strict=True))}
    for axis, more in cuts_of(writer.sketch, x).items():
        cuts[axis] |= {cut + padding[axis][0] for cut in more}

    def copy(phase: Phase, ordered: Position) -> None:
        position = tuple(ordered[order.index(axis)] for axis in range(x.ndim))
        element = phase.elements.read_padded(x, position, padding, lambda: zero_point(phase))
        phase.store(left.memory, left.offset(position), dot.stage_left(phase, element, zero_point(phase)))

    lanes = writer.lanes(dot.left if is_stored else "float32")
    fill(writer, tuple(shape[axis] for axis in order), copy, dict(enumerate(cuts[axis] for axis in order)), lanes=lanes)
    return left


def _right_zero(w_zero: NDArray) -> NDArray:
    """The weights' zero point once they are signed bytes."""
    return w_zero.astype(np.int32).reshape(-1) - (128 if w_zero.dtype == dtypes.uint8 else 0)


def _sums_rows(node: Node, dot: Dot) -> bool:
    return isinstance(dot, ByteDot) and bool(_right_zero(node.inputs[3].data).any())


@dataclass(frozen=True)
class _Right:
    """A product's right operand in panels, with what it takes to correct sums of raw bytes.

    For zero points `a` and `b`, `sum((x - a) * (w - b))` is `sum(x * w) - a * sum(w - b) - b * sum(x)`.
    """

    memory: Memory
    dot: Dot
    column_sums: Memory | None = None
    zero_points: Memory | None = None

    @classmethod
    def of(cls, writer: Writer, gemm: Gemm, arrange: Arrange) -> "_Right":
        dot, problem = gemm.dot, gemm.problem
        _, w, *zeros = writer.anchor.inputs
        if not w.is_constant:
            return cls(_stage_right(writer, gemm, w), dot)
        layout = f"{writer.anchor.op} {problem.batches} {gemm.layout}"
        memory = writer.packed(
            layout, dot.right, lambda *data: gemm.pack(arrange(dot.pack_right(*data))), w, *zeros[1:]
        )
        if not isinstance(dot, ByteDot):
            return cls(memory, dot)

        def column_sums(w: NDArray, zero: NDArray) -> NDArray:
            return np.asarray(arrange(w.astype(np.int16) - zero.astype(np.int16)).sum(axis=(1, 2), dtype=np.int32))

        def zero_points(zero: NDArray) -> NDArray:
            return np.broadcast_to(_right_zero(zero), columns)

        columns = w.shape[-1]
        sums = writer.packed(f"column sums {layout}", "int32", column_sums, w, zeros[1])
        return cls(memory, dot, sums, writer.packed(f"zero points {columns}", "int32", zero_points, zeros[1]))

    def corrected(self, phase: Phase, matrix_column: Index, column: Index, total: Expr, row_sum: Expr | None) -> Expr:
        if not isinstance(self.dot, ByteDot):
            return total
        assert self.column_sums is not None and self.zero_points is not None
        math, left_zero = phase.math, zero_point(phase).astype("int32") + self.dot.left_shift
        total = math.subtract(total, math.multiply(left_zero, phase.load(self.column_sums, matrix_column)))
        return (
            total
            if row_sum is None
            else math.subtract(total, math.multiply(row_sum, phase.load(self.zero_points, column)))
        )


def _stage_right(writer: Writer, gemm: Gemm, w: Value) -> Memory:
    """Pack a right operand that is known only at run time."""
    problem, columns = gemm.problem, gemm.columns
    is_conv = writer.anchor.op is p.conv
    batches, steps = problem.batches if is_conv else prod(w.shape[:-2]), prod(problem.taps) * problem.depth
    panels = writer.scratch("panels", gemm.dot.right, batches * columns.panels * gemm.panel_size)
    with writer.phase(batches * columns.panels, batches * columns.panels * steps * columns.vectors * 4) as phase:
        batch, panel = divmod(phase.item, columns.panels)
        with phase.builder.loop(steps) as step, phase.builder.loop(columns.vectors) as vector:
            column = columns.column(phase, panel * columns.vectors + vector)
            row, column = (step, batch * problem.columns + column) if is_conv else (batch * steps + step, column)
            element = phase.elements.read(w, (*unflatten(row, w.shape[:-1]), column))
            start = phase.item * gemm.panel_size + step * gemm.step_size + vector * columns.lanes
            if columns.used_lanes < columns.lanes:
                phase.store(panels, start + lane(columns.lanes), element.like(0))
            phase.store(panels, start + lane(columns.used_lanes), element)
    return panels
