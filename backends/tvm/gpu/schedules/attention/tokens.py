"""Attention with a block of threads for each query and head, as when a token is decoded. It needs no tensor cores.

A few neighbouring threads share a key, each with one wide load of it, and keep a running softmax over the keys that
they take. Keys and values are asked for together, so a short cache takes one trip to memory. The blocks of a cluster
take turns at a long one.
"""

from functools import partial
from itertools import product
from math import inf

from rabbet.backends.tvm.builder import Buffer, both
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.gpu.codegen.writer import Writer, power_of_two
from rabbet.backends.tvm.gpu.schedules.attention.keys import keys_seen, zero_times_values
from rabbet.backends.tvm.gpu.schedules.teams import across_lanes
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS
from rabbet.backends.tvm.index import Index, Position, unflatten
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import Node, Value, dims, dtypes
from rabbet.graph.conditions import provably

_FEW_QUERIES, _DEEPEST, _THREADS = 4, 256, 512
# Blocks take a microsecond to meet, which a cache with room for no more keys than this would not win back.
_SHORT, _MOST_SPLITS = 2048, 8


def has_few_queries(node: Node) -> bool:
    return provably(node.inputs[0].shape[1] <= _FEW_QUERIES)


def suits(node: Node) -> bool:
    """Whether it has few queries, or a cache that may be far longer than the part in use."""
    query, key, value, _, band, *_ = AttentionOperands.of(node)
    if dims.is_open(*query.shape[2:], *value.shape[2:]) or dtypes.accumulator(query.dtype) != dtypes.float32:
        return False
    has_cache = band is not None and not dims.same(query.shape[1], key.shape[1])
    return max(query.shape[3], value.shape[3]) <= _DEEPEST and (has_cache or has_few_queries(node))


def _splits(writer: Writer, blocks: int, keys: int) -> int:
    if not writer.target.clusters or dims.is_open(blocks, keys) or keys <= _SHORT:
        return 1
    return min(power_of_two(writer.target.units // blocks + 1) // 2, _MOST_SPLITS) or 1


def write(writer: Writer) -> None:
    b, math, node, target, let = writer.builder, writer.math, writer.anchor, writer.target, writer.builder.let
    query, key, value, bias, _, sinks, softcap = AttentionOperands.of(node)
    (batch, queries, heads, depth), (_, keys, shared, width) = query.shape, value.shape
    vector = WIDEST_ACCESS // key.dtype.itemsize
    lanes = min(power_of_two(-(-max(depth, width) // vector)), target.warp)
    threads = min(
        _THREADS if target.warp > 1 else 32, target.threads, target.warp * target.shared_bytes // (8 * width + 16)
    )
    threads = 1 << threads.bit_length() - 1
    groups, warps, at_once = threads // lanes, threads // target.warp, 4 if target.warp > 1 else 1
    splits = _splits(writer, batch * queries * heads, keys)
    block, thread = b.grid(batch * queries * heads * splits, threads, splits)
    (sample, row, head, split), (group, lane) = unflatten(block, (batch, queries, heads, splits)), divmod(thread, lanes)
    zero, hidden = literal(0, "float32"), literal(-inf, "float32")

    def own(extent: int) -> list[Index]:
        return [lane * vector + start + n for start in range(0, extent, lanes * vector) for n in range(vector)]

    def read(x: Value, position: Position, exists: Expr | bool = True) -> list[Expr]:
        return [
            b.choose(both(exists, b.less(k, x.shape[3])), partial(writer.read, x, (*position, k)), lambda: zero, 1)
            for k in own(x.shape[3])
        ]

    def powers(scores: list[Expr], top: Expr) -> list[Expr]:
        """While every key is hidden, taking off -inf would give NaN."""
        shift = let(select(top.equals(-inf), zero, top))
        return [let(math.library("exp", x - shift)) for x in scores]

    # While the kernel before ends, the first keys and values are brought nearer, whatever it may still write to them.
    for n, cache in product(range(at_once * (not dims.is_open(keys))), (key, value)):
        position = (
            sample,
            b.clamp((split * at_once + n) * groups + group, 0, keys - 1),
            head // (heads // shared),
            b.clamp(lane * vector, 0, cache.shape[3] - 1),
        )
        b.prefetch(partial(writer.read, cache), position, near=False)
    b.await_inputs()
    first, end = keys_seen(writer, sample, row, 1)
    own_query = read(query, (sample, row, head))
    greatest, total = b.cell("float32", 1, hidden), b.cell("float32", 1, zero)
    sums = [b.cell("float32", 1, zero) for _ in own(width)]
    count = b.variable(let(b.render(end - first)).at_least(0), 0, keys)
    with b.loop((count + (splits - split) * groups * at_once - 1) // (splits * groups * at_once)) as turn:
        wanted = [
            b.let(b.render(first + ((turn * splits + split) * at_once + n) * groups + group)) for n in range(at_once)
        ]
        places = [b.variable(x.at_most(b.render(end - 1)), 0, keys - 1) for x in wanted]
        exist = [let(x < b.render(end)) for x in wanted]
        # Past the end there are zeros, since a weight of 0 would not hide an infinity.
        found = [
            [read(x, (sample, place, head // (heads // shared)), is_key) for x in (key, value)]
            for is_key, place in zip(exist, places, strict=True)
        ]
        scores = []
        for is_key, place, (elements, _) in zip(exist, places, found, strict=True):
            score = zero
            for x, y in zip(own_query, elements, strict=True):
                score = let(math.multiply_add(x, y, score))
            score = across_lanes(writer, score, 1, lanes) * node.attrs.scale
            if softcap is not None:
                score = math.library("tanh", score / (cap := writer.read(softcap, ()))) * cap
            score = score if bias is None else score + writer.read(bias, (sample, head, row, place)).astype("float32")
            scores.append(let(select(is_key, score, hidden)))
        top = before = greatest.get()
        for score in scores:
            top = let(math.library("fmax", top, score))
        kept, *weights = powers([before, *scores], top)
        greatest.set(top)
        total.set(sum(weights, total.get() * kept))
        for n, cell in enumerate(sums):
            result = cell.get() * kept
            for weight, (_, elements) in zip(weights, found, strict=True):
                result = math.multiply_add(weight, elements[n], result)
            cell.set(result)

    # Each warp leaves a record: its weighted values, the sum of its weights, and its greatest score.
    top = across_lanes(writer, greatest.get(), lanes, target.warp, "max")
    (share,), record = powers([greatest.get()], top), width + 2
    *values, weight = (across_lanes(writer, let(cell.get() * share), lanes, target.warp) for cell in (*sums, total))
    table, start = b.shared("float32", warps * record), thread // target.warp * record
    with b.when(b.less(thread % target.warp, lanes)):
        for k, result in zip(own(width), values, strict=True):
            with b.below(k, width) as k:
                b.store(table, start + k, result)
        with b.when(b.less(lane, 1)):
            b.store(table, start + width, weight)
            b.store(table, start + width + 1, top)
    b.barrier()

    def merged(table: Buffer, count: int, k: Index, sink: Expr) -> tuple[Expr, Expr, Expr]:
        """One record of several, with one of its weighted values."""
        tops, top = [*(b.load(table, n * record + width + 1) for n in range(count)), sink], hidden
        for score in tops:
            top = let(math.library("fmax", top, score))
        (*shares, weight), result = powers(tops, top), zero
        for n, share in enumerate(shares):
            weight = let(math.multiply_add(b.load(table, n * record + width), share, weight))
            result = let(math.multiply_add(b.load(table, k + n * record), share, result))
        return result, weight, top

    if splits > 1:
        of_blocks = b.shared("float32", splits * record)
        with b.below(thread, width) as k:
            result, *rest = merged(table, warps, k, hidden)
            b.store_in_cluster(of_blocks, split * record + k, result)
            with b.when(b.less(k, 1)):
                for field, x in enumerate(rest, width):
                    b.store_in_cluster(of_blocks, split * record + field, x)
        b.barrier(of_cluster=True)
        table, warps = of_blocks, splits
    with b.when(b.less(split, 1)), b.loop(-(-width // threads)) as turn, b.below(turn * threads + thread, width) as k:
        result, weight, _ = merged(
            table, warps, k, hidden if sinks is None else writer.read(sinks, (head,)).astype("float32")
        )
        is_zero = (weight > 0).negated() if node.attrs.nan_to_zero else b.size(keys).equals(0)
        mean = b.cell("float32", 1, result / weight)
        with b.when(is_zero):
            mean.set(*zero_times_values(writer, sample, head, first, end, [k]))
        writer.write((sample, row, head, k), mean.get())
