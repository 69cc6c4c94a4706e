"""Winograd's algorithm: `m` results of a window of `r` take `m + r - 1` products, not `m * r`.

There are three steps: each tile of the input is transformed; each of the tile's points is one matrix product over the
channels; and the products are transformed back. A tile is a square (squares.py) or lies along one axis (lines.py).
"""

from math import prod

from rabbet.backends.tvm.cpu.codegen.writer import Block, Phase, Writer
from rabbet.backends.tvm.cpu.schedules.dots import Dot, choose_dot
from rabbet.backends.tvm.cpu.schedules.fast_inner_product import fast_cost
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands, Problem, Rows
from rabbet.backends.tvm.cpu.schedules.sparse import SPARSE_COST
from rabbet.backends.tvm.cpu.schedules.winograd import lines, squares
from rabbet.backends.tvm.cpu.schedules.winograd.tiling import Points, Tiling
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import ZERO, Index, Position, flatten
from rabbet.graph import NDArray
from rabbet.graph.dims import ceil_divide, estimate

# In the time of one vector multiply-add, main memory delivers about this many weights.
_WEIGHTS_A_STEP = 1.0
# A group's products are so short that starting and storing each counts.
_STEPS_A_GROUP = 12
# A block's points fit the second-level cache, and the weights that it meets the third.
_BLOCK_BYTES, _SMALL_WEIGHT_BYTES, _MOST_BLOCKED_WEIGHT_BYTES = 256 << 10, 1 << 20, 4 << 20


def choose_tiling(writer: Writer) -> Tiling | None:
    """None if the direct schedule is better."""
    node, lanes = writer.anchor, writer.lanes("float32")
    w, rows = node.inputs[1], estimate(prod(node.output.shape[:-1]))
    tilings = {x.name: x for x in squares.tilings(writer) or lines.tilings(writer)}

    def steps(name: object) -> float:
        if (tiling := tilings.get(name)) is None:
            dot, groups = choose_dot(node, writer.machine), node.attrs.groups
            direct = Problem(groups, rows, w.shape[:-2], w.shape[-2], w.shape[-1] // groups)
            share = SPARSE_COST if writer.sketch.is_sparse else fast_cost(writer, dot, direct)
            return estimate(w.size) * max(share * rows / lanes, 1 / _WEIGHTS_A_STEP) / _products_a_step(dot, writer)
        count, outputs = estimate(tiling.count), node.output.shape[-1]
        transforms = count * (tiling.inputs / writer.lanes(tiling.dot.left) + outputs / lanes) * tiling.effort
        depth = tiling.inputs // node.attrs.groups + (_STEPS_A_GROUP if node.attrs.groups > 1 else 0)
        slowest = max(count / lanes, tiling.waiting / _WEIGHTS_A_STEP)
        products = depth * outputs * slowest / _products_a_step(tiling.dot, writer)
        return float(tiling.points * (transforms + products) * tiling.handicap)

    return tilings.get(writer.knob("winograd", sorted([1, *tilings], key=steps)))


def _products_a_step(dot: Dot, writer: Writer) -> int:
    """In a lane. Without VNNI, a step of integers takes two instructions."""
    return dot.depth if writer.machine.has_vnni else 1


def write_winograd(writer: Writer, tiling: Tiling) -> None:
    node, dot, points, count, inputs = writer.anchor, tiling.dot, tiling.points, tiling.count, tiling.inputs
    (_, w, *zeros), outputs, groups = node.inputs, node.output.shape[-1], node.attrs.groups
    depth, columns = inputs // groups, outputs // groups
    gemm = Gemm(writer, dot, Problem(points * groups, count, (), depth, columns, piece=tiling.piece))
    block = writer.knob("winograd_block", _block_sizes(gemm, writer.threads))
    tiling.prepare(writer)
    spread, products = (
        Points.of(writer, name, dtype, (points, block or count, channels), per_thread=bool(block))
        for name, dtype, channels in (("transformed", dot.left, inputs), ("products", dot.total, outputs))
    )

    def offset(matrix: Index, tile: Index, tap: Position, k: Index) -> Index:
        point, group = divmod(matrix, groups)
        return spread.slot(point, tile, group * depth + k)

    def finish(phase: Phase, matrix: Index, tile: Index, column: Index, total: Expr, row_sum: Expr | None) -> None:
        point, group = divmod(matrix, groups)
        phase.store(products.memory, products.slot(point, tile, group * columns + column), total)

    def pack(*data: NDArray) -> NDArray:
        by_group = transform(dot.pack_right(*data)).reshape(points, depth, groups, columns).swapaxes(1, 2)
        return gemm.pack(by_group.reshape(-1, 1, depth, columns))

    transform = tiling.weight_transform()
    weights = writer.packed(f"winograd {tiling.name} {groups} {gemm.layout}", dot.right, pack, w, *zeros[1:])
    operands = Operands(Rows(spread.memory, offset, inputs), weights, finish)
    work = count * points * 8 // writer.lanes("float32")
    if not block:
        with writer.phase(count, work * inputs) as phase:
            tiling.transform_input(phase, spread, phase.item, phase.item)
        gemm.write(writer, operands)
        with writer.phase(count, work * outputs) as phase:
            tiling.transform_output(phase, products, phase.item, phase.item)
        return
    with writer.phase(ceil_divide(count, block), work * (inputs + outputs + depth * outputs // 8)) as phase:
        b, tiles = phase.builder, phase.block(phase.item, block, count)
        with b.loop(tiles.count) as tile:
            tiling.transform_input(phase, spread, tiles.existing(tile), tile)
        # The last rows of a block that overhangs multiply what the memory held before, and are not read.
        rows = (Index.of(tiles.count) + gemm.height - 1) // gemm.height
        with b.loops((points * groups, gemm.columns.panels)) as (matrix, panel), b.loop(rows) as row:
            turns = (points * groups, gemm.columns.panels, ceil_divide(block, gemm.height))
            tiling.prefetch(phase, (phase.item + 1) * block, block, flatten((matrix, panel, row), turns), prod(turns))
            gemm.write_tile(phase, operands, (matrix, ZERO, panel), Block(phase, row * gemm.height, gemm.height))
        with b.loop(tiles.count) as tile:
            tiling.transform_output(phase, products, tiles.existing(tile), tile)


def _block_sizes(gemm: Gemm, threads: int) -> list[int]:
    """How many tiles a thread may take through all three steps, best first. With 0, each step is a phase.

    A block's points stay in the cache, but every block reads all the weights, so it pays unless those are large.
    """
    problem = gemm.problem
    inputs, outputs, count = problem.depth, problem.columns, estimate(problem.rows)
    tiles = _BLOCK_BYTES // (4 * problem.batches * (inputs + outputs))
    sizes = [max(1, n // gemm.height) * gemm.height for n in (tiles, tiles // 2, tiles * 2)]
    sizes = [n for n in dict.fromkeys(sizes) if n * 4 * threads <= count]
    weight_bytes = 4 * problem.batches * inputs * outputs
    # With one block for each thread, no points pass between cores, which costs more than reading small weights twice.
    if not sizes and threads > 1 and count >= threads * gemm.height and weight_bytes <= _SMALL_WEIGHT_BYTES:
        sizes = [ceil_divide(count, threads * gemm.height) * gemm.height]
    return [*sizes, 0] if weight_bytes <= _MOST_BLOCKED_WEIGHT_BYTES else [0, *sizes]
