"""The schedule for attention with a lone query, as when a token is decoded, and what it shares with that for many.

Its time goes into reading the cache, so the heads that share keys are taken together, and read them once. Where there
are too few heads for the threads, each takes a part of the keys, and a second phase joins the parts' softmaxes.
"""

from collections.abc import Callable
from math import gcd, inf, prod

from rabbet.backends.tvm.arithmetic import held_as
from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase, Writer
from rabbet.backends.tvm.cpu.schedules.reductions import across_lanes
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.index import ZERO, Index, Position, lane, unflatten
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph.dims import LARGEST, estimate

FEW_QUERIES = 2
_MOST_HEADS, _MOST_PARTS, _KEYS_AT_ONCE = 4, 16, 4


def key_range(phase: Phase, sample: Index, query: Callable[[Index], Index], count: int) -> tuple[Index, Index]:
    """The first key that any of some queries sees, and the one after the last."""
    operands, b = AttentionOperands.of(phase.writer.anchor), phase.builder
    keys = operands.key.shape[1]
    if operands.band is None:
        return ZERO, Index.of(keys)
    first, end = b.cell("int64", initial=b.size(keys)), b.cell("int64", initial=0)
    with b.loop(count) as number:
        low, high = (phase.elements.read(operands.band, (sample, query(number), Index(side))) for side in (0, 1))
        first.set(first.get().at_most(low))
        end.set(end.get().at_least(high))
    start = b.let(first.get().at_least(0))
    return b.variable(start, 0, keys), b.variable(b.let(end.get().at_least(start)).at_most(b.size(keys)), 0, keys)


def bias_at(phase: Phase, position: Position) -> Expr | None:
    bias = AttentionOperands.of(phase.writer.anchor).bias
    return None if bias is None else phase.elements.read(bias, position)


def adjusted(phase: Phase, score: Expr, bias: Expr | None) -> Expr:
    """A scaled score, capped and with its bias."""
    if (softcap := AttentionOperands.of(phase.writer.anchor).softcap) is not None:
        cap = phase.elements.read(softcap, ()).astype(score.dtype)
        score = phase.math.library("tanh", score / cap) * cap
    return phase.builder.let(score if bias is None else score + bias.astype(score.dtype))


def sink_score(phase: Phase, head: Index) -> Expr:
    node = phase.writer.anchor
    sinks, dtype = AttentionOperands.of(node).sinks, held_as(node.output.dtype)
    return literal(-inf, dtype) if sinks is None else phase.elements.read(sinks, (head,)).astype(dtype)


def normaliser(phase: Phase, total: Expr, greatest: Expr, head: Index) -> Expr:
    """What the weights are multiplied by. A sum over no keys at all is 0."""
    node, b = phase.writer.anchor, phase.builder
    if AttentionOperands.of(node).sinks is not None:
        total = b.let(total + phase.math.exp_of_negative(sink_score(phase, head) - greatest))
    is_blind = total.equals(0) if node.attrs.nan_to_zero else b.size(node.inputs[1].shape[1]).equals(0)
    return b.let(select(is_blind, total.like(0), 1 / total))


def write_token_attention(writer: Writer) -> None:
    node = writer.anchor
    query, key, value = node.inputs[:3]
    (batch, queries, heads, depth), (_, keys, shared, width) = query.shape, value.shape
    dtype = held_as(query.dtype)
    lanes = writer.lanes(dtype)
    together = max(n for n in range(1, _MOST_HEADS + 1) if heads // shared % n == 0)
    teams = (batch, queries, heads // together)
    typical = estimate(batch) * heads // together
    parts = 1 if typical >= 4 * writer.threads else min(writer.threads // gcd(writer.threads, typical), _MOST_PARTS)
    # For each head and part: the weighted values, the greatest score, and the sum of the weights.
    record = width + 2
    partial = writer.scratch("partial", dtype, prod(teams) * together * parts * record)
    scores = writer.scratch("scores", dtype, together * (keys + lanes), per_thread=True)

    with writer.phase(prod(teams) * parts, prod(teams) * together * keys * (depth + width + 64) // lanes) as phase:
        b, read = phase.builder, phase.elements.read
        number, part = divmod(phase.item, parts)
        sample, row, team = unflatten(number, teams)
        own, head = [team * together + n for n in range(together)], team // (heads // shared // together)
        low, high = key_range(phase, sample, lambda _: row, 1)
        first, end = (
            b.variable(b.render(low) + b.render(high - low) * b.render(part + n) / parts, 0, keys) for n in (0, 1)
        )
        count = b.variable(b.render(end - first), 0, LARGEST)
        records = [((number * together + n) * parts + part) * record for n in range(together)]

        def slot(n: int, place: Index) -> Index:
            return place + n * (keys + lanes)

        def at(place: Index) -> Index:
            """Lanes past the last key repeat it."""
            index = b.let(b.render(first + place))
            return b.variable(index.at_most(b.render(end - 1)) if place.varies_by_lane else index, 0, keys - 1)

        scaled = b.allocate(dtype, together * depth)
        for n, which in enumerate(own):
            for k in phase.vectors(depth, lanes):
                b.store(scaled, k + n * depth, read(query, (sample, row, which, k)))
            for k in phase.vectors(width, lanes):
                phase.store(partial, records[n] + k, literal(0, dtype))
        with b.loop(count) as place:
            sums = [dict[int, Expr]() for _ in own]
            for start in range(0, depth, lanes):
                k = lane(size := min(lanes, depth - start)) + start
                element = read(key, (sample, at(place), head, k)).spread(size)
                for n, by_size in enumerate(sums):
                    before = by_size.get(size, literal(0, dtype))
                    by_size[size] = b.let(multiply_add(element, b.load(scaled, k + n * depth), before))
            for n, by_size in enumerate(sums):
                total, *rest = (across_lanes(phase, "sum", x) for x in by_size.values())
                phase.store(scores, slot(n, place), sum(rest, total) * node.attrs.scale)

        for n, which in enumerate(own):
            top, total_weight = b.cell(dtype, lanes, -inf), b.cell(dtype, lanes, 0)
            with b.loop((count + lanes - 1) // lanes) as vector:
                places = vector * lanes + lane(lanes)
                bias = bias_at(phase, (sample, which, row, at(places)))
                score = adjusted(phase, phase.load(scores, slot(n, places)), bias)
                score = b.let(select(b.render(places) < b.render(count), score, -inf))
                phase.store(scores, slot(n, places), score)
                top.set(top.get().at_least(score))
            greatest = b.let(across_lanes(phase, "max", top.get()))
            # A part whose keys are all hidden has no weight, and is no fault while another has some.
            base = b.let(select(greatest.equals(-inf), greatest.like(0), greatest))
            with b.loop((count + lanes - 1) // lanes) as vector:
                places = slot(n, vector * lanes + lane(lanes))
                power = b.let(phase.math.exp_of_negative(phase.load(scores, places) - base))
                phase.store(scores, places, power)
                total_weight.set(total_weight.get() + power)
            phase.store(partial, records[n] + width, greatest)
            phase.store(partial, records[n] + width + 1, across_lanes(phase, "sum", total_weight.get()))

        def weigh(places: list[Index]) -> None:
            weights = [[phase.load(scores, slot(n, place)) for place in places] for n in range(together)]
            rows = list(map(at, places))
            for k in phase.vectors(width, lanes):
                elements = [read(value, (sample, index, head, k)) for index in rows]
                for start, factors in zip(records, weights, strict=True):
                    total = phase.load(partial, start + k)
                    for element, factor in zip(elements, factors, strict=True):
                        total = multiply_add(element, factor, total)
                    phase.store(partial, start + k, total)

        with b.loop(count // _KEYS_AT_ONCE) as turn:
            weigh([turn * _KEYS_AT_ONCE + n for n in range(_KEYS_AT_ONCE)])
        with b.loop(count - count % _KEYS_AT_ONCE, count) as place:
            weigh([place])

    with writer.phase(batch * queries * heads, batch * queries * heads * parts * (width // lanes + 16)) as phase:
        b, position = phase.builder, unflatten(phase.item, (batch, queries, heads))
        starts = [(phase.item * parts + n) * record for n in range(parts)]
        tops = [phase.load(partial, start + width) for start in starts]
        greatest = sink_score(phase, position[2])
        for found in tops:
            greatest = b.let(found.at_least(greatest))
        shares = [b.let(phase.math.exp_of_negative(found - greatest)) for found in tops]

        def joined(offset: Index | int) -> Expr:
            term, *terms = (phase.load(partial, x + offset) * y for x, y in zip(starts, shares, strict=True))
            return b.let(sum(terms, term))

        factor = normaliser(phase, joined(width + 1), greatest, position[2])
        is_lost = phase.math.isnan(factor) if node.attrs.nan_to_zero else b.size(keys).equals(0)
        for k in phase.vectors(width, lanes):
            weighted = phase.math.rounded_product(joined(k), factor)
            result = b.cell(dtype, weighted.lanes, weighted)
            with b.when(is_lost):
                result.set(_with_no_weights(phase, position, k, weighted.lanes))
            phase.elements.write((*position, k), result.get())


def _with_no_weights(phase: Phase, position: Position, k: Index, lanes: int) -> Expr:
    """Zero times the values, which is NaN where one of them is not finite."""
    (query, _, value, *_), b, (sample, row, head) = phase.writer.anchor.inputs, phase.builder, position
    total = b.cell(held_as(query.dtype), lanes, 0)
    with b.loop(*key_range(phase, sample, lambda _: row, 1)) as key:
        element = phase.elements.read(value, (sample, key, head // (query.shape[2] // value.shape[2]), k))
        total.set(multiply_add(element.spread(lanes), total.get().like(0), total.get()))
    return total.get()
