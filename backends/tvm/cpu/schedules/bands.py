"""Convolutions in bands of rows, so that what lies between two steps stays in the cache of one core.

A convolution that has to stage its input stages one band at a time. A pointwise convolution that only a depthwise one
reads, as in an inverted residual block, gives it one band of one panel at a time, and its result is never stored whole.
"""

from collections import Counter
from collections.abc import Sequence
from math import prod, sqrt

from rabbet.backends.tvm.arithmetic import stored_as
from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.amx import tile_dot
from rabbet.backends.tvm.cpu.schedules.convolutions import Convolution
from rabbet.backends.tvm.cpu.schedules.depthwise import Depthwise, is_depthwise
from rabbet.backends.tvm.cpu.schedules.elementwise import cuts_of, runs_between
from rabbet.backends.tvm.cpu.schedules.products import Left, needs_staging, staging_lanes, zero_point
from rabbet.backends.tvm.expr import Expr, bits
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.graph import Graph, Node, Value
from rabbet.graph import primitives as p
from rabbet.graph.dims import estimate, is_open
from rabbet.lowering.contraction import CONVOLUTIONS
from rabbet.lowering.sketches import Sketch

# Half of the second-level cache, for each byte of a vector: processors with wider ones have larger caches.
_ROOM_A_VECTOR_BYTE = 8 << 10
# A band of this many pixels pays for reading all the weights again, and for a tile that overlaps its neighbour.
_ENOUGH_PIXELS = 128
_MOST_WASTE, _MOST_BANDS = 1.04, 4096
# A tensor between two convolutions costs little if it is smaller than this, or if each element takes many products.
_LEAST_JOINED_BYTES, _MOST_JOINED_DEPTH = 128 << 10, 128


def _span(node: Node, height: int) -> int:
    """How many rows of its padded input a convolution reads for so many of its result."""
    return int((height - 1) * node.attrs.strides[0] + (node.inputs[1].shape[0] - 1) * node.attrs.dilation[0] + 1)


def write_conv(writer: Writer) -> None:
    conv = Convolution(writer)
    if height := writer.knob("band", _staging_heights(conv)):
        _write_staged_bands(conv, height)
    else:
        conv.write()


def _staging_heights(conv: Convolution) -> list[int]:
    """The rows that a band may have, best first. With 0, staging is a phase of its own."""
    writer, (x, w, *_), (batch, rows, *rest, _) = conv.writer, conv.node.inputs, conv.node.output.shape
    prologue = set(writer.sketch.graph.nodes) - set(writer.sketch.epilogue)
    if conv.on_amx or is_open(*x.shape[1:], *w.shape, rows, *rest) or not w.is_constant:
        return [0]
    if not needs_staging(writer, conv.dot, conv.padding, conv.depth) or any(conv.padding[-1]):
        return [0]
    if x.shape[-1] < writer.lanes("float32") or any(node.op in (p.transpose, p.gather) for node in prologue):
        return [0]
    row_bytes, room = prod(x.shape[2:]) * bits(conv.dot.left) // 8, _ROOM_A_VECTOR_BYTE * writer.machine.vector_bytes
    stride = conv.node.attrs.strides[0]

    def size(height: int) -> int:
        return _span(conv.node, height) * row_bytes

    # A band also spares threads from reading what another has staged, which is worth smaller ones.
    is_threaded = writer.threads > 1
    enough = _ENOUGH_PIXELS // 2 if is_threaded and w.type.nbytes <= room else _ENOUGH_PIXELS

    def suits(height: int) -> bool:
        bands = -(-rows // height)
        items = estimate(batch) * bands
        is_shared = items % writer.threads == 0 or items >= 8 * writer.threads
        is_large = height * prod(rest) >= enough and _span(conv.node, height) <= 2 * height * stride
        return is_shared and is_large and bands * height <= rows * _MOST_WASTE and size(height) <= 4 * room

    # Small weights are cheap to read again, so their bands may be small enough for the first-level cache.
    wanted = room // 4 if w.type.nbytes <= room // 2 else room
    found = sorted(filter(suits, _even_heights(rows) - {rows}), key=lambda n: (abs(size(n) - wanted), n))[:3]
    return [*found, 0] if is_threaded or rows * stride * row_bytes > room // 2 else [0, *found]


def _even_heights(rows: int) -> set[int]:
    return {-(-rows // bands) for bands in range(1, min(rows, _MOST_BANDS) + 1)}


def _write_staged_bands(conv: Convolution, height: int) -> None:
    writer, x, (batch, rows, *rest, _) = conv.writer, conv.node.inputs[0], conv.node.output.shape
    padded = (n + low + high for n, (low, high) in zip(x.shape[2:], conv.padding[2:], strict=True))
    shape, pixels, bands = (1, _span(conv.node, height), *padded), (1, height, *rest), -(-rows // height)
    left = Left(writer.scratch("band", conv.dot.left, prod(shape) + conv.dot.depth, per_thread=True), shape, conv.order)
    gemm = conv.gemm(left, pixels)
    with writer.phase(batch * bands, batch * bands * gemm.work) as phase:
        image, band = divmod(phase.item, bands)
        top = phase.block_start(band, height, rows)

        def take(phase: Phase, row: Index, channel: Index, result: Expr) -> None:
            _, down, *across = unflatten(row, pixels)
            phase.elements.write((image, top + down, *across, channel), result)

        _stage_band(phase, conv, left, image, top * conv.node.attrs.strides[0])
        operands = conv.operands(left, conv.right(gemm), pixels, take)
        gemm.write_panels(phase, operands)


def _stage_band(phase: Phase, conv: Convolution, left: Left, image: Index, top: Index) -> None:
    b, x = phase.builder, conv.node.inputs[0]
    lanes, cuts = staging_lanes(phase.writer, conv.dot), cuts_of(phase.writer.sketch, x)

    def stage(pixel: Position, source: Sequence[Index] | None) -> None:
        zero = zero_point(phase)
        for start, end in runs_between(x.shape, x.ndim - 1, cuts if source else {}):
            width = min(lanes, 1 << (end - start).bit_length() - 1)
            with b.loop(-(-(end - start) // width)) as vector:
                channel = phase.block_start(vector, width, end - start) + start + lane(width)
                element = phase.elements.read(x, (image, *source, channel)) if source else zero
                element = conv.dot.stage_left(phase, element, zero)
                phase.store(left.memory, left.offset((ZERO, *pixel, channel)), element)

    with b.loops(left.shape[1:-1]) as pixel:
        source = [i - low for i, (low, _) in zip((top + pixel[0], *pixel[1:]), conv.padding[1:], strict=False)]
        inside = both(*(b.inside(index, extent) for index, extent in zip(source, x.shape[1:], strict=False)))
        b.branch(inside, lambda: stage(pixel, source), lambda: stage(pixel, None))


def join_expansions(sketches: Sequence[Sketch], outputs: Sequence[Value], machine: Machine) -> list[Sketch]:
    """Have depthwise convolutions absorb the pointwise ones before them, where that pays."""
    readers = Counter([*outputs, *(x for sketch in sketches for x in sketch.graph.inputs)])
    made: dict[Value, Sketch] = {}
    for sketch in sketches:
        if (x := _depthwise_input(sketch)) in made and readers[x] == 1 and _is_expansion(made[x], machine):
            sketch = sketch.absorbing(made.pop(x))
        made[sketch.output] = sketch
    return list(made.values())


def _depthwise_input(sketch: Sketch) -> Value | None:
    node = sketch.anchor
    if node is None or node.op not in CONVOLUTIONS or not is_depthwise(node) or node.output.ndim != 4:
        return None
    x = node.inputs[0]
    is_alone = sum(x is operand for reader in sketch.graph.nodes for operand in reader.inputs) == 1
    return x if is_alone and not is_open(*x.shape[1:], *node.output.shape[1:]) else None


def _is_expansion(sketch: Sketch, machine: Machine) -> bool:
    node, y = sketch.anchor, sketch.output
    if node is None or sketch.inlined or node.op not in CONVOLUTIONS or node.attrs.groups != 1:
        return False
    x, w = node.inputs[:2]
    if not w.is_constant or prod(w.shape[:-2]) != 1 or set(node.attrs.strides) != {1} or x.shape[:-1] != y.shape[:-1]:
        return False
    if y.shape != node.output.shape or any(other.op is p.transpose for other in sketch.graph.nodes):
        return False
    is_costly = prod(y.shape[1:]) * y.dtype.itemsize >= _LEAST_JOINED_BYTES and w.shape[-2] <= _MOST_JOINED_DEPTH
    is_plain = node.output.dtype.itemsize == 4 and not tile_dot(node, machine, w.shape[-2])
    return is_costly and is_plain and y.shape[-1] >= machine.vector_bytes // 4


def write_expanded_depthwise(writer: Writer) -> None:
    """An item is a panel of channels in a band of the result. Rows that two bands read are computed by both."""
    node, x = writer.anchor, writer.anchor.inputs[0]
    (batch, rows, _, _), (_, tall, wide, _) = node.output.shape, x.shape
    expansion = Sketch(Graph(writer.sketch.graph.inputs, (x,)))
    with writer.within(expansion):
        conv = Convolution(writer, by_panels=True)
        left = conv.staged()
        whole = conv.gemm(left, x.shape[:-1])
        right, columns = conv.right(whole), whole.columns
    width = columns.vectors * columns.lanes
    height = writer.knob("band", _joined_heights(writer, columns.panels, width))
    bands, span, kernel = -(-rows // height), min(_span(node, height), tall), Depthwise(writer, columns.lanes)
    between = writer.scratch("band", stored_as(x.dtype), span * wide * width, per_thread=True)
    with writer.phase(batch * bands * columns.panels, whole.work + kernel.work) as phase:
        b, (image, band, panel) = phase.builder, unflatten(phase.item, (batch, bands, columns.panels))
        top = b.clamp(band * height * node.attrs.strides[0] - node.attrs.padding[0][0], 0, tall - span)
        first = (image * tall + top) * wide

        def take(phase: Phase, row: Index, channel: Index, result: Expr) -> None:
            _, result = phase.elements.finish((*unflatten(row, x.shape[:-1]), channel), result)
            phase.store(between, (row - first) * width + channel - corner, phase.math.storable(result, x.dtype))

        def read(position: Position) -> Expr:
            _, down, across, channel = position
            return phase.math.loaded(
                phase.load(between, ((down - top) * wide + across) * width + channel - corner), x.dtype
            )

        # The last panel's vectors may have been moved back, but no further than the one that starts it.
        corner = columns.column(phase, panel * columns.vectors) - lane(columns.lanes)
        with writer.within(expansion):
            whole.write_panel(phase, conv.operands(left, right, x.shape[:-1], take), ZERO, panel, (first, span * wide))
        with b.loop(band * height, b.clamp(band * height + height, 0, rows)) as row:
            for start, count in kernel.tiles(phase, ZERO, 1):
                with b.loop(columns.vectors) as vector:
                    channel = columns.column(phase, panel * columns.vectors + vector)
                    kernel.write_tile(phase, (image, row), start, count, channel, read)


def _joined_heights(writer: Writer, panels: int, width: int) -> list[int]:
    """The rows that a band may have, best first: the most that fit the cache, and leave items for all threads."""
    node, x = writer.anchor, writer.anchor.inputs[0]
    batch, rows = node.output.shape[:2]
    row_bytes, room = x.shape[2] * width * x.dtype.itemsize, _ROOM_A_VECTOR_BYTE * writer.machine.vector_bytes

    def cost(height: int) -> float:
        items, span = estimate(batch) * -(-rows // height) * panels, min(_span(node, height), x.shape[1])
        return -(-items // writer.threads) * (span + height) * sqrt(sqrt(max(1.0, span * row_bytes / room)))

    return sorted(_even_heights(rows), key=lambda n: (cost(n), -n))[:4]
