"""What a graph should give, and how far rounding alone could move each element.

No one tolerance suits a random graph, whose differences may cancel and whose quotients may blow up. So the graph is
also run with a few ulps of noise in every step that rounds, and an element may be off by as much as that moved it.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rabbet.frontend import composites as c
from rabbet.graph import Graph, Kind, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives.control import compute
from rabbet.lowering.transform import expand_layers
from tests.fuzz.drawing import rounds

_ULPS = 2
_MARGIN = 4
_WHOLE = (c.prelu, c.suppress, c.top_places, c.true_places)
_SUMS = {"add", "subtract", "matmul", "conv", "reduce", "window_reduce", "cumulative"}


@dataclass(frozen=True)
class Expected:
    values: np.ndarray
    slack: np.ndarray
    """Infinite where rounding decides whether an element is finite."""

    def problem(self, got):
        if (got.shape, got.dtype) != (self.values.shape, self.values.dtype):
            return f"is {got.dtype}{got.shape}, not {self.values.dtype}{self.values.shape}"
        wrong = _distance(got, self.values) > self.slack
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        first = f"at {at} it is {got[at]}, not {self.values[at]} ± {self.slack[at]:.2g}"
        return f"has {wrong.sum()} of {wrong.size} elements wrong: {first}"


def _distance(x, y):
    if not dtypes.is_float(x.dtype):
        return np.asarray(x != y, float)
    with np.errstate(all="ignore"):
        gap = np.abs(x.astype(float) - y.astype(float))
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.where(np.isnan(gap), np.inf, gap))


@lru_cache(16)
def expect(case, trials):
    wanted = case.graph.interpret(case.inputs)
    # Noise may take an element to the other side of prelu's kink, where the same error counts for more.
    graph, rng = expand_layers(case.graph, keep=lambda node: node.op in _WHOLE), np.random.default_rng(0)
    # Integers come only from floats that are exact, so noise must not reach them, as it would through a quantiser.
    whole = tuple(x for node in graph.nodes for x in node.outputs if not dtypes.is_float(x.dtype))
    exact = dict(zip(whole, Graph(graph.inputs, whole).interpret(case.inputs), strict=True))
    noisy = [graph.interpret(case.inputs, _noisy(rng, exact)) for _ in range(trials)]

    def slack(want, results):
        return np.asarray(_MARGIN * np.max([_distance(result, want) for result in results], axis=0))

    return [Expected(want, slack(want, results)) for want, *results in zip(wanted, *noisy, strict=True)]


def _noisy(rng, exact):
    def run(node, operands):
        if all(x in exact for x in node.outputs):
            return [exact[x] for x in node.outputs]
        if node.op is p.cond:
            return compute(node.attrs["then" if operands[0] else "otherwise"], operands[1:], run)
        if node.op is p.loop:
            while operands[0]:
                operands[: len(node.outputs)] = compute(node.attrs["body"], operands, run)
            return operands[: len(node.outputs)]
        results = node.evaluate(operands)
        if node.op.kind is Kind.INDEX or len(results) > 1 or not dtypes.is_float(results[0].dtype):
            return results
        (result,) = results
        signs = rng.choice([-1.0, 1.0], result.shape)
        with np.errstate(all="ignore"):
            # A step may be off by little or nothing, so that a difference can cancel to zero and stay there.
            shares = rng.uniform(-0.5, 1, result.shape).clip(0)
            moved = result + signs * shares * _rounding(node, operands, result)
            # The sign of a computed zero is left open.
            return [np.where(moved == 0, signs * 0.0, moved).astype(result.dtype)]

    return run


def _rounding(node, operands, result):
    """How far a node's own rounding may move each element. A sum's goes with the size of its terms."""
    if not rounds(node):
        return 0.0
    size = np.abs(operands[0].astype(float) if node.op is p.cast else result)
    if node.op.name in _SUMS:
        terms = [np.abs(x) for x in operands]
        size = sum(terms) if node.op.kind is Kind.ELEMENTWISE else node.evaluate(terms)[0]
    limits = np.finfo(result.dtype)
    ulps = _ULPS * (float(limits.eps) * size.astype(float) + float(limits.smallest_subnormal) * (size > 0))
    return np.where(np.isfinite(ulps), ulps, 0)


def _is_same(got, want):
    return (got.shape, got.dtype) == (want.shape, want.dtype) and not _distance(got, want).any()


def disagreement(case, outputs):
    """What is wrong with the outputs, or None. A few trials' noise may cancel by chance, so many have the last word."""
    if all(map(_is_same, outputs, case.graph.interpret(case.inputs))):
        return None
    for trials in (3, 20, 200):
        problems = (want.problem(np.asarray(got)) for got, want in zip(outputs, expect(case, trials), strict=True))
        if not (found := [f"output {i} {problem}" for i, problem in enumerate(problems) if problem]):
            return None
    return found[0]
