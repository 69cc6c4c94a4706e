"""Random graphs with open dimensions, computed sizes and loops, each of which is run at several sizes."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod
from random import Random

import numpy as np

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend import sizes
from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, labels_of
from rabbet.frontend.replay import replay, sizes_from
from rabbet.frontend.shapes import with_shapes
from rabbet.graph import Graph, TensorType, Value, constant, dims
from rabbet.graph import primitives as p
from rabbet.graph.ir import evaluating_at
from rabbet.graph.primitives.control import results_of
from rabbet.lowering.counted import Counted
from tests.fuzz.drawing import FLOATS, NUMBERS, Case, Draw, is_moderate
from tests.fuzz.judging import disagreement
from tests.fuzz.steps import ACTIVATIONS, STEPS

SYMBOLS = [dims.Symbol(name) for name in ("batch", "length", "width")]
_LARGEST, _MOST_PASSES = 60_000, 200


class OpenDraw(Draw):
    """An input's extent may be a symbol. The graph is evaluated for one value of each as it grows."""

    def __init__(self, seed):
        super().__init__(seed)
        self.sizes = {symbol: self.choice([2, 3, 5, 9]) for symbol in SYMBOLS}
        self.scope, self.redrawn = sizes.Scope(), set()

    def now(self, size):
        if dims.is_open(size := dims.substitute(size, self.sizes)):
            raise rb.UnsupportedError("the size has not been computed yet")
        return size

    def shape(self, rank):
        shape = super().shape(rank)
        shape = tuple(
            self.choice(SYMBOLS).dim if self.chance(0.25 if i == rank - 1 else 0.5) else n for i, n in enumerate(shape)
        )
        return shape if np.prod([self.now(n) for n in shape]) <= 2000 else self.shape(rank)

    def fresh(self, shape, dtype):
        if not all(n in [x.dim for x in SYMBOLS] for n in shape if dims.is_open(n)):
            return self._patterned(shape, dtype)
        value = Value(TensorType(tuple(shape), np.dtype(dtype)))
        self.data[value] = self.elements(tuple(map(self.now, shape)), dtype, self.has_special)
        self.redrawn.add(value)
        return Array(value)

    def _patterned(self, shape, dtype):
        """An input can have only symbols of its own, so any other shape is filled from a short one."""
        return xp.reshape(xp.take(self.fresh((11,), dtype), xp.arange(prod(shape)) * 7 % 11), shape)

    def weights(self, shape, dtype):
        return self.fresh(shape, dtype) if dims.is_open(*shape) else super().weights(shape, dtype)

    def factors(self, size, rank):
        if not dims.is_open(size):
            return super().factors(size, rank)
        (atoms, number), *others = dims.terms_of(size)
        shape = list(super().factors(dims.known_divisor(size), rank))
        for part in [size // dims.known_divisor(size)] if others or number < 0 else [atom.dim for atom in atoms]:
            shape[self.randrange(rank)] *= part
        return tuple(shape)

    def keep(self, result):
        with evaluating_at(self.sizes):
            Graph(tuple(self.data), tuple(self.scope.binds)).interpret(list(self.data.values()))
            super().keep(result)


def filtered(draw):
    x = draw.tensor(NUMBERS, (1, 2, 3), exact=True)
    rows = xp.any(x > 0, axis=tuple(range(1, x.ndim)))
    return draw.choice(
        [lambda: x[x > 0], lambda: x[rows], lambda: xp.stack(xp.nonzero(x > 1)), lambda: xp.unique_values(x)]
    )()


def counted(draw):
    x = draw.tensor(NUMBERS)
    axis, number = draw.axis(x), sizes.sizes_of(draw.input(np.asarray(draw.randrange(-2, 12))))[0]
    before, most = [slice(None)] * axis, dims.clamp(number, 0, x.shape[axis])
    return draw.choice(
        [
            lambda: x[*before, :number],
            lambda: x[*before, number::2],
            lambda: xp.arange(dims.clamp(number, 0, 20)),
            lambda: nn.pad(x, [(0, most) if i == axis else (0, 0) for i in range(x.ndim)]),
            lambda: x[*before, ::-1][*before, :most],
        ]
    )()


def ranked(draw):
    x = draw.tensor(NUMBERS, exact=True)
    axis = draw.axis(x)
    return nn.top_k(x, dims.minimum(x.shape[axis], draw.choice([1, 2, 7, 50])), axis=axis, largest=draw.chance())


def suppressed(draw):
    count = draw.choice(SYMBOLS).dim
    boxes, scores = (draw.fresh(shape, "float32") for shape in ((count, 4), (draw.randint(1, 3), count)))
    boxes, scores = (xp.round(xp.where(xp.isfinite(x), x, 1) * 4) for x in (boxes, scores))
    limit = dims.minimum(count, draw.choice([1, 3, 99]))
    return tuple(nn.non_max_suppression(boxes, scores, limit, iou_threshold=0.21, score_threshold=draw.choice([-9, 0])))


def scanned(draw):
    x, activation, is_filtered = draw.tensor(FLOATS, (2, 3), exact=True), draw.choice(ACTIVATIONS), draw.chance(0.3)

    def step(total, row):
        return activation(total) + row, xp.sum(row[row > 0]) if is_filtered else total * 2

    return nn.scan(step, xp.zeros(x.shape[1:], dtype=x.dtype), x, reverse=draw.chance())


def swapped(draw):
    """A loop whose carried values change places, and of which one is updated in place."""
    x = draw.tensor(NUMBERS, (1, 2))
    trips, other = draw.input(np.asarray(draw.randrange(4))), xp.flip(x)

    def body(i, a, b):
        return i + 1, b, nn.scatter_nd(a, xp.reshape(i % dims.maximum(x.shape[0], 1), (1, 1)), b[:1], "max")

    return nn.while_loop(lambda i, *_: i < trips, body, (xp.asarray(0), x, other))[1:]


def ragged(draw):
    x = draw.tensor(NUMBERS, (1,), exact=True)
    return nn.cond(draw.fresh((), "bool"), lambda: x[x > 0], lambda: xp.concat([x, x[:2]]))


_STEPS = STEPS | {filtered: 3, counted: 2, ranked: 1, suppressed: 0.4, scanned: 1.5, swapped: 0.7, ragged: 0.7}


@dataclass(frozen=True)
class OpenCase:
    draw: OpenDraw
    graph: Graph

    def network(self):
        def recipe(inputs, state):
            values = [x.value for x in inputs.values()]
            results = replay(self.graph, values, sizes_from([x.shape for x in self.graph.inputs], values))
            return Built({f"y{i}": Array(y) for i, y in enumerate(results)})

        specs = [rb.Spec(f"x{i}", labels_of(x.shape, SYMBOLS), x.dtype) for i, x in enumerate(self.graph.inputs)]
        # Without ranges, a GPU would give the first few shapes plans of their own.
        ranges = {n: range(dims.LARGEST + 1) for spec in specs for n in spec.shape if isinstance(n, str)}
        return with_shapes(rb.Network.from_recipe(recipe, specs, []), ranges)

    def at(self, given):
        """The graph and some inputs at these sizes; None if it does not hold for them, or its numbers are extreme."""
        draw, values = self.draw, dict(given)
        if any(dims.substitute(x.size, given) > 100 * _LARGEST for x in self.graph.inputs):
            return None
        inputs = [
            draw.elements(dims.substitute(x.shape, given), x.dtype, draw.has_special)
            if x in draw.redrawn
            else draw.data[x]
            for x in self.graph.inputs
        ]

        def run(node, operands):
            if any(dims.substitute(x.size, values) > _LARGEST for x in node.outputs):
                raise rb.UnsupportedError("it is too large")
            if node.op is p.loop and (scan := Counted.of(node)) and dims.substitute(scan.passes, values) > _MOST_PASSES:
                raise rb.UnsupportedError("it would take minutes to judge")
            if not all(map(is_moderate, results := node.evaluate(operands))):
                raise rb.UnsupportedError("its numbers are extreme")
            return results

        with suppress(rb.Error, ValueError, IndexError), evaluating_at(values):
            self.graph.interpret(inputs, run)
            with sizes.within(sizes.Scope()):
                replay(self.graph, list(map(constant, inputs)), dict(given))
            outermost = {x for node in self.graph.nodes if node.op is p.bind for x in node.attrs.symbols}
            results = Graph(self.graph.inputs, results_of(self.graph))
            return Case(results.with_sizes({x: values[x] for x in (*given, *outermost)}), tuple(inputs))
        return None


def generate(seed):
    draw = OpenDraw(seed)
    length = draw.randint(2, 9)
    with sizes.within(draw.scope):
        while len(draw.tensors) < length:
            (chosen,) = draw.choices(list(_STEPS), list(_STEPS.values()))
            bound = len(draw.scope.binds)
            try:
                results = chosen(draw)
                for result in results if isinstance(results, tuple) else [results]:
                    draw.keep(result)
            except (rb.Error, ValueError, IndexError):
                # The step needs a size as a number, or does not hold at the sizes that the graph grows with.
                kept = set(dims.symbols_in(x.shape for x in draw.tensors)).union(Graph((), tuple(draw.tensors)).symbols)
                draw.scope.binds[bound:] = [x for x in draw.scope.binds[bound:] if kept & set(x.node.attrs.symbols)]
    outputs = (*draw.scope.binds, *draw.case().graph.outputs)
    return OpenCase(draw, Graph(tuple(Graph((), outputs).unbound), outputs))


def trials(seed, case):
    """The sizes that the graph grew with; then ones, equal sizes, primes, and a mix with a zero."""
    rng = Random(seed)
    primes = rng.sample([2, 3, 5, 7, 11, 13, 17, 29, 37, 67], 3)
    mixes = [rng.sample([1, rng.choice([4, 8, 16, 24]), rng.choice([0, 1, 6, 50])], 3) for _ in range(2)]
    for values in ([case.draw.sizes[x] for x in SYMBOLS], [1] * 3, [rng.choice([4, 8, 12])] * 3, primes, *mixes):
        given = dict(zip(SYMBOLS, values, strict=True))
        if (fixed := case.at(given)) is not None:
            yield given, fixed


def failures(seed, chosen):
    """A report for each way in which this seed's graph fails at some size. One model serves all sizes."""
    case = generate(seed)
    runs = list(trials(seed, case))
    for way in chosen:
        with way.compiled(case.network(), seed) as model:
            for given, fixed in runs:
                try:
                    outputs = list(model.run({f"x{i}": x for i, x in enumerate(fixed.inputs)}).values())
                except Exception as error:
                    problem = f"{type(error).__name__}: {error}"
                else:
                    with evaluating_at({}):
                        problem = disagreement(fixed, outputs)
                if problem:
                    yield f"seed {seed}, {way}, at { ({x.name: n for x, n in given.items()}) }: {problem}\n{case.graph}"
                    break
