"""The transforms of Winograd's algorithm: a convolution as polynomials, multiplied point by point and interpolated."""

from collections.abc import Sequence

import numpy as np

from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.expr import Expr
from rabbet.graph import NDArray

_POINTS = {4: (1.0,), 6: (0.5**0.5, 2**0.5), 8: (0.5, 1.0, 2.0)}
"""By number. Polynomials are evaluated at 0, at plus and minus each of these, and at infinity. These round least."""
_WHOLE_POINTS = {4: (1.0,), 6: (1.0, 2.0)}
"""The same for integers."""

DENOMINATORS = {4: 2, 6: 24}
"""The common one of the weights' fractions at whole points. With integers, so many times each result is computed."""
_LAST_FACTORS = {4: 1, 6: 4}
"""The part of that which the point at infinity gets only after its product, as its weights would pass 16 bits."""


def _finite_points(count: int, *, whole: bool) -> NDArray:
    return np.array([0, *(sign * point for point in (_WHOLE_POINTS if whole else _POINTS)[count] for sign in (1, -1))])


def weight_matrix(count: int, taps: int, *, whole: bool = False) -> NDArray:
    """`[count, taps]`, which gives the window's polynomial at each point, over Lagrange's divisor."""
    points = _finite_points(count, whole=whole)
    divisors = [np.prod(point - np.delete(points, number)) for number, point in enumerate(points)]
    finite, last = np.vander(points, taps, increasing=True) / np.c_[divisors], np.eye(taps)[-1]
    if whole:
        return np.asarray(np.vstack([finite, last / _LAST_FACTORS[count]]) * DENOMINATORS[count]).round()
    return np.vstack([finite, last])


def _weighted(phase: Phase, values: Sequence[Expr], weights: Sequence[float]) -> Expr:
    terms = sorted(
        ((x, float(k)) for x, k in zip(values, weights, strict=False) if abs(k) > 1e-9), key=lambda t: t[1] != 1
    )
    math, (total, k) = phase.math, terms[0]
    if k != 1:
        total = total * k if total.is_float else math.multiply(total, total.like(int(k)))
    for x, k in terms[1:]:
        total = multiply_add(x, k, total) if x.is_float else math.add(total, math.multiply(x, x.like(int(k))))
    return phase.builder.let(total)


def to_points(phase: Phase, pixels: Sequence[Expr]) -> list[Expr]:
    """Each point weighs the pixels by the polynomial whose roots are the others. Opposite points share the work."""
    points = _finite_points(len(pixels), whole=not pixels[0].is_float)
    weights = [list(np.poly(np.delete(points, number))[::-1]) for number in range(len(points))]
    values = [_weighted(phase, pixels, weights[0])]
    for positive in weights[1::2]:
        even, odd = (_weighted(phase, pixels[parity::2], positive[parity::2]) for parity in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _weighted(phase, pixels, list(np.poly(points)[::-1]))]


def from_points(phase: Phase, products: Sequence[Expr], size: int) -> list[Expr]:
    """Result `i` weighs each point's product by the point to the power `i`."""
    count, let = len(products), phase.builder.let
    points, last = (_POINTS[count], 1) if products[0].is_float else (_WHOLE_POINTS[count], _LAST_FACTORS[count])
    ends, pairs = (products[0], products[-1]), list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    halves = [[let(combine(*pair)) for pair in pairs] for combine in (phase.math.add, phase.math.subtract)]
    return [
        _weighted(phase, [*ends, *halves[i % 2]], [i == 0, last * (i == size - 1), *np.power(points, i)])
        for i in range(size)
    ]
