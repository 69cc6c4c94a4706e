"""Matrix products as problems for `gemm`, and the staging and packing of any product's operands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import gcd, prod

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.amx import TileGemm, tile_dot
from rabbet.backends.tvm.cpu.schedules.byte_pairs import PairGemm, pair_dot
from rabbet.backends.tvm.cpu.schedules.dots import ByteDot, Dot, choose_dot
from rabbet.backends.tvm.cpu.schedules.elementwise import cuts_of, fill
from rabbet.backends.tvm.cpu.schedules.fast_inner_product import FastInnerGemm, fast_cost
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem, Rows
from rabbet.backends.tvm.cpu.schedules.pipelining import PipelinedGemm, gains_by_pipelining
from rabbet.backends.tvm.cpu.schedules.sparse import SparseGemm
from rabbet.backends.tvm.expr import Expr, literal, shuffle
from rabbet.backends.tvm.index import ZERO, Index, Position, flatten, lane, stretch, unflatten
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Kind, NDArray, Node, Shape, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding
from rabbet.graph.conditions import provably
from rabbet.graph.dims import known_divisor
from rabbet.graph.primitives import elementwise as e

_CHAINS = 8

Arrange = Callable[[NDArray], NDArray]
"""Puts weights into the shape `[batches, taps, depth, columns]`."""


def write_matmul(writer: Writer) -> None:
    node = writer.anchor
    x, w = node.inputs[:2]
    shape, depth = node.output.shape, x.shape[-1]
    dot, gemm_for = choose_engine(writer, depth)
    # With one right operand for the whole batch, the batch is just more rows.
    batch_shape = shape[:-2] if prod(w.shape[:-2]) != 1 else ()
    row_shape = shape[len(batch_shape) : -1]
    gemm = gemm_for(
        Problem(prod(batch_shape), prod(row_shape), (), depth, shape[-1], sums_rows=needs_row_sums(node, dot))
    )
    left = stage_left(writer, dot, ((0, 0),) * x.ndim, depth, tuple(range(x.ndim)))
    right = Right.of(writer, gemm, lambda w: w.reshape(-1, 1, *w.shape[-2:]))

    def place(batch: Index, row: Index) -> Position:
        return (*unflatten(batch, batch_shape), *unflatten(row, row_shape))

    def offset(batch: Index, row: Index, tap: Position, k: Index) -> Index:
        return left.offset((*stretch(place(batch, row), x.shape[:-1]), k))

    def which_weights(batch: Index) -> Index:
        return flatten(stretch(unflatten(batch, batch_shape), w.shape[:-2]), w.shape[:-2]) if batch_shape else ZERO

    def finish(phase: Phase, batch: Index, row: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
        total = right.corrected(phase, which_weights(batch) * shape[-1] + column, column, total, row_sum)
        phase.elements.write((*place(batch, row), column), total)

    def addends(phase: Phase, batch: Index, column: Index) -> list[Expr]:
        return right.addends(phase, which_weights(batch) * shape[-1] + column, column)

    operands = Operands(Rows(left.memory, offset, depth), right.memory, finish, which_weights, left.memory)
    gemm.write(
        writer,
        replace(operands, dense_results=dense_results(writer), takes_wide=keeps_columns(writer), addends=addends),
    )


def choose_engine(writer: Writer, depth: int, *, by_panels: bool = False) -> tuple[Dot, Callable[[Problem], Gemm]]:
    """How the operands are held, and what multiplies them: AMX where it can, and otherwise vectors.

    With `by_panels`, each panel is wanted on its own, so no work can be shared among them.
    """
    dot = tile_dot(writer.anchor, writer.machine, depth)
    if dot and not needs_row_sums(writer.anchor, dot) and writer.knob("amx", [True, False]):
        return dot, partial(TileGemm, dot)
    if (dot := pair_dot(writer.anchor, writer.machine)) and writer.knob("byte_pairs", [True, False]):
        return dot, partial(PairGemm, writer, dot)
    dot = choose_dot(writer.anchor, writer.machine)
    if writer.sketch.is_sparse and writer.knob("skip_zeros", [True, False]):
        return dot, partial(SparseGemm, writer, dot)

    def dense(problem: Problem) -> Gemm:
        pays = not by_panels and fast_cost(writer, dot, problem) < 1
        if pays and writer.knob("fast_inner_product", [True, False]):
            return FastInnerGemm(writer, dot, problem)
        is_pipelined = gains_by_pipelining(writer, dot, problem) and writer.knob("pipeline", [True, False])
        return (PipelinedGemm if is_pipelined else Gemm)(writer, dot, problem)

    return dot, dense


def keeps_columns(writer: Writer) -> bool:
    """Whether neighbouring columns are neighbours in all that the epilogue reads and writes."""
    columns, epilogue = writer.anchor.output.shape[-1], writer.sketch.epilogue
    beside = (x for node in epilogue for x in node.inputs if x.node not in (*epilogue, writer.anchor))
    views = Graph(writer.sketch.graph.inputs, tuple(beside)).nodes
    return all(
        node.op.kind is Kind.ELEMENTWISE or (node.op is p.reshape and node.output.shape[-1:] in ((columns,), (1,)))
        for node in (*epilogue, *views)
    )


def dense_results(writer: Writer) -> list[Memory]:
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


def zero_point(phase: Phase) -> Expr:
    """What padding holds."""
    x, _, *zeros = phase.writer.anchor.inputs
    return phase.elements.read(zeros[0], (ZERO,) * zeros[0].ndim) if zeros else literal(0, held_as(x.dtype))


def integer_bias(phase: Phase, column: Index) -> list[Expr]:
    """Some columns of the bias with which the epilogue of an integer product starts, if it has one."""
    sums, epilogue = phase.writer.anchor.output, phase.writer.sketch.epilogue
    first = epilogue[0].inputs if epilogue and epilogue[0].op is e.add and sums.dtype == dtypes.int32 else ()
    biases = [x for x in first if x.is_constant and x.shape[-1:] == (x.size,) == sums.shape[-1:]]
    return [phase.elements.read(x, (*[ZERO] * (x.ndim - 1), column)) for x in biases]


def stored_left(writer: Writer) -> Value | None:
    """The tensor that has the left operand's bytes, if there is one."""
    source = writer.anchor.inputs[0]
    while source not in writer.sketch.graph.inputs and (reshape := source.made_by(p.reshape)):
        source = reshape.inputs[0]
    return source if source.is_constant or source in writer.sketch.graph.inputs else None


def needs_staging(writer: Writer, dot: Dot, padding: Padding, depth: int) -> bool:
    # A step that overhangs a row meets zero weights, but must not read past the end of memory.
    is_ready = not any(map(any, padding)) and dot.takes_as_stored(writer.anchor) and provably(depth % dot.depth == 0)
    return not (is_ready and stored_left(writer))


def staging_lanes(writer: Writer, dot: Dot) -> int:
    return writer.lanes(dot.left if stored_left(writer) else "float32")


def stage_left(writer: Writer, dot: Dot, padding: Padding, depth: int, order: tuple[int, ...]) -> Left:
    """The operand itself if it will do, or else a copy with its padding and with whatever is fused before it."""
    x = writer.anchor.inputs[0]
    if (source := stored_left(writer)) and not needs_staging(writer, dot, padding, depth):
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

    lanes = staging_lanes(writer, dot)
    # An activation is a long chain of steps, so the processor is given several chains at once.
    is_long = any(node.op in (c.gelu, c.silu) for node in Graph(writer.sketch.graph.inputs, (x,)).nodes)
    if is_long and writer.machine.vector_bytes == 64 and not cuts_of(writer.sketch, x):
        lanes *= gcd(known_divisor(shape[-1]) // lanes if known_divisor(shape[-1]) % lanes == 0 else 1, _CHAINS)
    fill(writer, tuple(shape[axis] for axis in order), copy, dict(enumerate(cuts[axis] for axis in order)), lanes=lanes)
    return left


def _right_zero(w_zero: NDArray) -> NDArray:
    """The weights' zero point once they are signed bytes."""
    return w_zero.astype(np.int32).reshape(-1) - (128 if w_zero.dtype == dtypes.uint8 else 0)


def needs_row_sums(node: Node, dot: Dot) -> bool:
    return isinstance(dot, ByteDot) and bool(_right_zero(node.inputs[3].data).any())


@dataclass(frozen=True)
class Right:
    """A product's right operand in panels, with what it takes to correct sums of raw bytes.

    For zero points `a` and `b`, `sum((x - a) * (w - b))` is `sum(x * w) - a * sum(w - b) - b * sum(x)`.
    """

    memory: Memory
    dot: Dot
    column_sums: Memory | None = None
    zero_points: Memory | None = None
    """For each column. An operand that is known only at run time has one for all."""

    @classmethod
    def of(cls, writer: Writer, gemm: Gemm, arrange: Arrange) -> "Right":
        dot, problem = gemm.dot, gemm.problem
        _, w, *zeros = writer.anchor.inputs
        if not w.is_constant:
            panels, sums = _stage_right(writer, gemm)
            return cls(panels, dot, sums)
        layout = f"{writer.anchor.op} {problem.batches} {gemm.layout}"
        memory = gemm.packed(writer, layout, lambda *data: arrange(dot.pack_right(*data)), w, *zeros[1:])
        if not isinstance(dot, ByteDot):
            return cls(memory, dot)

        def column_sums(w: NDArray, zero: NDArray) -> NDArray:
            return np.asarray(arrange(w.astype(np.int16) - zero.astype(np.int16)).sum(axis=(1, 2), dtype=np.int32))

        def zero_points(zero: NDArray) -> NDArray:
            return np.broadcast_to(_right_zero(zero), columns)

        columns = w.shape[-1]
        sums = writer.packed(f"column sums {layout}", "int32", column_sums, w, zeros[1])
        return cls(memory, dot, sums, writer.packed(f"zero points {columns}", "int32", zero_points, zeros[1]))

    def addends(self, phase: Phase, matrix_column: Index, column: Index) -> list[Expr]:
        """What `corrected` and then the epilogue add to all of a column's sums."""
        return [*self._correction(phase, matrix_column), *integer_bias(phase, column)]

    def _correction(self, phase: Phase, matrix_column: Index) -> list[Expr]:
        if not isinstance(self.dot, ByteDot):
            return []
        assert self.column_sums is not None
        negated = -self.dot.left_shift - zero_point(phase).astype("int32")
        return [phase.math.multiply(negated, phase.load(self.column_sums, matrix_column))]

    def corrected(self, phase: Phase, matrix_column: Index, column: Index, total: Expr, row_sum: Expr | None) -> Expr:
        math = phase.math
        total = reduce(math.add, self._correction(phase, matrix_column), total)
        if row_sum is None:
            return total
        if self.zero_points is None:
            zero = literal(int(_right_zero(phase.writer.anchor.inputs[3].data)[0]), "int32")
        else:
            zero = phase.load(self.zero_points, column)
        return math.subtract(total, math.multiply(row_sum, zero))


def _stage_right(writer: Writer, gemm: Gemm) -> tuple[Memory, Memory | None]:
    """Pack a right operand that is known only at run time. Raw bytes also get their `Right.column_sums`."""
    problem, columns, dot, (_, w, *zeros) = gemm.problem, gemm.columns, gemm.dot, writer.anchor.inputs
    is_conv, width = writer.anchor.op is p.conv, columns.lanes * dot.depth
    batches, steps = problem.batches if is_conv else prod(w.shape[:-2]), prod(problem.taps) * gemm.steps
    depth = prod(problem.taps) * problem.depth
    panels = writer.scratch("panels", dot.right, batches * columns.panels * gemm.panel_size)
    sums = writer.scratch("column sums", "int32", batches * problem.columns) if isinstance(dot, ByteDot) else None
    with writer.phase(batches * columns.panels, batches * columns.panels * depth * columns.vectors * 4) as phase:
        b, (batch, panel), nothing = phase.builder, divmod(phase.item, columns.panels), literal(0, dot.right)
        zero = [phase.elements.read(x, (ZERO,) * x.ndim) for x in zeros[1:]]
        totals = [b.cell("int32", columns.used_lanes, 0) for _ in range(columns.vectors if sums else 0)]
        vectors = [columns.column(phase, panel * columns.vectors + n) for n in range(columns.vectors)]

        def read(k: Index, vector: int) -> Expr:
            row, column = (k, batch * problem.columns) if is_conv else (batch * depth + k, ZERO)
            element = phase.elements.read(w, (*unflatten(row, w.shape[:-1]), column + vectors[vector]))
            if sums:
                totals[vector].set(totals[vector].get() + (element.astype("int32") - zero[0].astype("int32")))
            return dot.stage_right(phase, element, *zero)

        def put(step: Index, vector: int, lanes: int, term: Callable[[Index], Expr]) -> None:
            """A step's terms for one column are neighbours. Those beyond the depth are zeros."""
            terms = [
                b.choose(b.less(k, depth), partial(term, k), lambda: nothing, lanes).spread(lanes)
                for k in (step * dot.depth + n for n in range(dot.depth))
            ]
            start = phase.item * gemm.panel_size + step * gemm.step_size + vector * width
            if lanes < columns.lanes:
                phase.store(panels, start + lane(width), nothing)
            order = [n * lanes + column for column in range(lanes) for n in range(dot.depth)]
            phase.store(panels, start + lane(len(order)), shuffle(terms, order))

        with b.loop(steps) as step:
            for vector in range(columns.vectors):
                put(step, vector, columns.used_lanes, partial(read, vector=vector))
            if problem.sums_rows:
                put(step, columns.vectors, columns.lanes, lambda k: nothing.like(1))
        for column, total in zip(vectors, totals, strict=False):
            assert sums is not None
            phase.store(sums, batch * problem.columns + column, total.get())
    return panels, sums
