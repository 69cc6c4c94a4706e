"""The right answer for a graph, and how far from it honest rounding can lead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rabbet.graph import Error, Graph, Kind, Layer, NDArray, Node, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives.control import compute
from rabbet.lowering.transform import expand_layers

# Rounding is blamed for up to this many times the error that the simulated rounding causes.
_MARGIN = 4
_PATTERNS = 2
_EPSILONS = {dtypes.float16: 2.0**-10, dtypes.bfloat16: 2.0**-7}
_FLOAT16_MAX = 65504.0
# Attention masks are this low or lower, and stay in float32 by themselves.
_MASKS = -5e8


@dataclass(frozen=True)
class Limits:
    tolerance: float
    """The relative error that is accepted in floats without a second look. Integers get none."""
    roundoff: float
    """How far, relatively, a backend may be from the exact result of one operation."""


class Oracle:
    """Judges the outputs that something else computed for a graph, on the same inputs."""

    def __init__(self, graph: Graph, inputs: Sequence[NDArray], limits: Limits) -> None:
        self.graph, self.inputs, self.limits = graph, inputs, limits
        self.outputs: list[NDArray] = compute(graph, inputs)

    def errors(self, got: Sequence[NDArray]) -> list[float]:
        """The relative error of each of the first outputs."""
        return list(map(relative_error, got, self.outputs))

    def beyond_tolerance(self, got: Sequence[NDArray]) -> dict[int, float]:
        """The errors that exceed the tolerance, by output."""
        return {
            position: error
            for position, error in enumerate(self.errors(got))
            if error > (self.limits.tolerance if _is_inexact(got[position]) else 0)
        }

    def fault(self, got: Sequence[NDArray]) -> float | None:
        """The greatest error that exceeds the tolerance and that rounding does not explain, if there is one."""
        errors = self.beyond_tolerance(got).items()
        return max((error for position, error in errors if error > _MARGIN * self.sensitivity[position]), default=None)

    @cached_property
    def sensitivity(self) -> list[float]:
        """For each output, the error that comes of rounding every operation differently.

        It is large where sums cancel, and where floats feed a quantiser, a comparison or a sort. Each random pattern
        is tried with both signs, so that a value close to a threshold crosses it in one of them.
        """
        graph = expand_layers(self.graph)
        trials = [self._disturbed(graph, seed, sign) for seed in range(_PATTERNS) for sign in (1, -1)]
        return [max(filter(math.isfinite, errors), default=0.0) for errors in zip(*trials, strict=True)]

    def _disturbed(self, graph: Graph, seed: int, sign: int) -> list[float]:
        generator = np.random.default_rng(seed)

        def disturb(node: Node, x: NDArray) -> NDArray:
            if not _is_inexact(x) or not x.size or node.op.kind is Kind.INDEX:
                return x
            wide = x.astype(dtypes.accumulator(x.dtype))
            scale = np.nan_to_num(np.abs(wide), posinf=0)
            if node.op in (p.conv, p.matmul):
                # A sum's error goes with the size of its terms, however small the sum turns out.
                scale += scale.mean()
            step = sign * max(self.limits.roundoff, _EPSILONS.get(x.dtype, 0.0))
            noise = step * scale * generator.choice(np.array([-1, 1], np.int8), x.shape)
            # A whole number is taken to be exact, as it is after `round` or a cast.
            return np.where(wide == np.round(wide), wide, wide + noise).astype(x.dtype)

        def run(node: Node, operands: list[NDArray]) -> list[NDArray]:
            return [disturb(node, x) for x in node.evaluate(operands)]

        try:
            with np.errstate(all="ignore"):
                return self.errors(compute(graph, self.inputs, run))
        except (Error, ValueError, IndexError):
            # Rounding has moved an index out of its range, or changed a size that a guard relies on.
            return [math.inf] * len(self.outputs)


def relative_error(got: NDArray, want: NDArray) -> float:
    """`norm(got - want) / norm(want)`. A NaN or an infinity that only one side has makes it infinite."""
    if got.shape != want.shape:
        return math.inf
    wide = dtypes.complex128 if want.dtype.kind == "c" else dtypes.float64
    a, b = got.astype(wide), want.astype(wide)
    differs = (got != want) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return 0.0
    if not (np.isfinite(a[differs]) & np.isfinite(b[differs])).all():
        return math.inf
    scale = max(np.abs(x[np.isfinite(x)]).max() for x in (a, b))
    difference, length = (
        np.linalg.norm(a[differs] / scale - b[differs] / scale),
        np.linalg.norm(b[np.isfinite(b)] / scale),
    )
    # 64-bit integers can differ by less than a float64 shows.
    return max(float(difference / length) if length else 1.0, math.ulp(1.0))


def beyond_float16(graph: Graph, inputs: Sequence[NDArray]) -> list[Layer]:
    """The layers of a float32 graph that read or give a finite number that float16 cannot hold."""
    found: dict[Layer, None] = {}

    def run(node: Node, operands: list[NDArray]) -> Sequence[NDArray]:
        results = node.evaluate(operands)
        computed = [x for x, value in zip(operands, node.inputs, strict=True) if not value.is_constant]
        if any(map(_overflows, (*computed, *results))):
            found.update(dict.fromkeys(node.layers))
        return results

    graph.interpret(inputs, run)
    return list(found)


def overflows_inside(graph: Graph, inputs: Sequence[NDArray]) -> bool:
    """Whether a float16 node makes an infinity of finite numbers. A kernel that fuses it may rightly not."""
    seen = []

    def run(node: Node, operands: list[NDArray]) -> Sequence[NDArray]:
        results = node.evaluate(operands)
        if any(x.dtype == dtypes.float16 and np.isinf(x).any() for x in results):
            seen.append(all(np.isfinite(x).all() for x in operands))
        return results

    graph.interpret(inputs, run)
    return any(seen)


def _overflows(x: NDArray) -> bool:
    return x.dtype == dtypes.float32 and bool(((x > _MASKS) & (x < np.inf) & (np.abs(x) > _FLOAT16_MAX)).any())


def _is_inexact(x: NDArray) -> bool:
    return dtypes.category(x.dtype) in dtypes.Category.INEXACT
