"""Flash attention on tensor cores, for halves with a band, or with open sizes, for each of which cuDNN would compile.

A block has 64 queries of one head, and takes the keys 64 at a time with a running softmax, so no scores are stored.
The threads' loads, the mask and the epilogue are written here; the products and the softmax are in attention.cuh.
"""

from functools import partial
from itertools import product
from math import inf, prod

from rabbet.backends.tvm.builder import both
from rabbet.backends.tvm.elements import Elements
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.gpu.codegen.arithmetic import GpuArithmetic
from rabbet.backends.tvm.gpu.codegen.threads import DeviceBuffer
from rabbet.backends.tvm.gpu.codegen.writer import Writer
from rabbet.backends.tvm.gpu.schedules import token_attention
from rabbet.backends.tvm.index import Index, IndexLike, unflatten
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import DType, Node, Value, dims, dtypes
from rabbet.graph.conditions import provably
from rabbet.lowering.sketches import Reads

_TILE, _THREADS, _VECTOR = 64, 128, 8
_DEEPEST = 128


def reads(node: Node, position: int) -> Reads:
    is_few = provably(node.inputs[0].shape[1] <= token_attention.FEW_QUERIES)
    return Reads.ANYTHING if is_few and position == 0 else Reads.VIEW


def refusal(node: Node) -> str | None:
    return None if token_attention.suits(node) else _flash_refusal(node)


def write_attention(writer: Writer) -> None:
    node = writer.anchor
    is_few = provably(node.inputs[0].shape[1] <= token_attention.FEW_QUERIES)
    if token_attention.suits(node) and (is_few or _flash_refusal(node) or not writer.target.tensor_cores):
        token_attention.write_token_attention(writer)
    else:
        _write_flash(writer)


def _flash_refusal(node: Node) -> str | None:
    (query, key, value, bias, band, sinks, softcap), dtype = AttentionOperands.of(node), node.output.dtype
    if dtype not in dtypes.HALVES or key.dtype != dtype or value.dtype != dtype or (bias and bias.dtype.itemsize > 4):
        return "it is not of halves"
    if sinks or softcap:
        return "it has sinks or a cap"
    if not (node.has_open_sizes or band) or dims.is_open(*query.shape[2:], *value.shape[2:]):
        return "its batch and lengths are fixed, or its heads are not"
    fits = all(0 < x.shape[3] <= _DEEPEST and x.shape[3] % _VECTOR == 0 for x in (query, value))
    return None if fits else f"its depth is not a multiple of {_VECTOR} up to {_DEEPEST}"


class _Bits(GpuArithmetic):
    """For elements that are only moved: halves stay as they are stored."""

    def loaded(self, x: Expr, dtype: DType) -> Expr:
        return x


def _write_flash(writer: Writer) -> None:
    builder, node = writer.builder, writer.anchor
    (query, key, value, bias, band, *_), dtype = AttentionOperands.of(node), node.output.dtype.name.upper()
    (batch, queries, heads, _), (_, keys, shared_heads, width) = query.shape, value.shape
    padded_depth, padded_width = (n + -n % 16 for n in (query.shape[3], width))
    blocks = batch, heads, dims.ceil_divide(queries, _TILE)
    block, thread = builder.grid(prod(blocks), _THREADS)
    (item, head, tile), (warp, line, quarter) = unflatten(block, blocks), unflatten(thread, (4, 8, 4))
    rows = [tile * _TILE + warp * 16 + half + line for half in (0, 8)]
    key_tile, value_tile = (builder.shared("uint16", _TILE * (n + _VECTOR)) for n in (padded_depth, padded_width))
    bits = Elements(writer.sketch, builder, _Bits(builder), writer.elements.buffer)

    def stage(x: Value, head: Index, first: Index, end: IndexLike, target: DeviceBuffer) -> None:
        """Bring 64 rows of one head to shared memory, with zeros beyond their ends."""
        pitch = target.size // _TILE

        def read(row: Index, column: Index) -> Expr:
            element = bits.read(x, (item, row, head, column))
            return writer.math.storable(element, x.dtype) if element.is_float else element

        for start in range(0, _TILE * (pitch // _VECTOR - 1), _THREADS):
            row, vector = divmod(thread + start, pitch // _VECTOR - 1)
            for column in (vector * _VECTOR + step for step in range(_VECTOR)):
                inside = both(builder.less(first + row, end), builder.less(column, x.shape[3]))
                found = builder.choose(inside, partial(read, first + row, column), lambda: literal(0, "uint16"), 1)
                builder.store(target, row * pitch + column, found)

    own_queries, scores = builder.allocate("uint32", padded_depth // 4), builder.allocate("int32", _TILE // 2)
    sums = builder.allocate("int32", padded_width // 2)
    greatest, totals = builder.allocate("float32", 2), builder.allocate("float32", 2)
    for buffer, count, start in ((sums, padded_width // 2, 0), (greatest, 2, -inf), (totals, 2, 0)):
        for place in range(count):
            builder.store(buffer, place, literal(start, buffer.dtype))
    with builder.vectorized_stores():
        stage(query, head, tile * _TILE, queries, key_tile)
    builder.barrier()
    builder.call(f"take_queries<{padded_depth}>", own_queries, key_tile)
    real_rows = [builder.clamp(row, 0, queries - 1) for row in rows]

    def seen(row: Index) -> list[Expr]:
        assert band is not None
        return [builder.let(writer.read(band, (item, row, Index(side))).astype(builder.index_dtype)) for side in (0, 1)]

    first, end = Index(0), Index.of(keys)
    if band is not None:
        bands, ends = dict(zip(real_rows, map(seen, real_rows), strict=True)), [builder.size(keys), builder.size(0)]
        least, most = (builder.cell(builder.index_dtype, 1, x) for x in ends)
        with builder.loop(_TILE) as other:
            own_low, own_high = seen(builder.clamp(tile * _TILE + other, 0, queries - 1))
            least.set(least.get().at_most(own_low))
            most.set(most.get().at_least(own_high))
        first, end = (
            builder.variable(builder.let(x.get().at_least(0)).at_most(ends[0]), 0, keys) for x in (least, most)
        )
    with builder.loop(first // _TILE, (end + _TILE - 1) // _TILE) as turn:
        builder.barrier()
        with builder.vectorized_stores():
            stage(key, head // (heads // shared_heads), turn * _TILE, end, key_tile)
            stage(value, head // (heads // shared_heads), turn * _TILE, end, value_tile)
        owned = [(real_rows[half], turn * _TILE + quarter * 2 + group + step) for group, half, step in _owned(_TILE)]
        # The mask is asked for now, and arrives while the scores are made. It also hides the keys past the last.
        addends = [
            builder.choose(
                builder.less(column, keys),
                partial(writer.read, bias, (item, head, row, column)) if bias else lambda: literal(0, "float32"),
                lambda: literal(-inf, "float32"),
                1,
            )
            for row, column in owned
        ]
        if band is not None:
            places = [(builder.render(column), *bands[row]) for row, column in owned]
            addends = [
                select((x >= low) & (x < high), y, -inf) for (x, low, high), y in zip(places, addends, strict=True)
            ]
        builder.barrier()
        builder.call(f"score<{dtype}, {padded_depth}>", scores, own_queries, key_tile)
        for place, addend in enumerate(addends):
            scaled = builder.load(scores, place).view("float32") * node.attrs.scale + addend
            builder.store(scores, place, scaled.view("int32"))
        builder.call(f"attend<{dtype}, {padded_width}>", sums, greatest, totals, scores, value_tile)

    for half, row in enumerate(rows):
        total = builder.load(totals, half)
        for distance in (1, 2):
            total = builder.let(total + builder.exchange(total, distance))
        # The weights are NaN if every key is hidden. A sum over no keys at all is 0.
        is_zero = (total > 0).negated() if node.attrs.nan_to_zero else builder.size(keys).equals(0)
        is_zero, factor = builder.let(is_zero), builder.let(1 / total)
        with builder.below(row, queries) as row, builder.vectorized_stores():
            for place, (group, own_half, step) in enumerate(_owned(width)):
                if own_half == half:
                    result = select(is_zero, literal(0, "float32"), builder.load(sums, place).view("float32") * factor)
                    writer.write((item, row, head, quarter * 2 + group + step), result)


def _owned(columns: int) -> list[tuple[int, int, int]]:
    """For each sum in a thread's registers: its group of 8 columns, which of its two rows, and which of two columns."""
    return list(product(range(0, columns, 8), (0, 1), (0, 1)))
