"""The transforms of Winograd's algorithm: a convolution as polynomials, multiplied point by point and interpolated."""

from collections.abc import Sequence

import numpy as np

from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.expr import Expr
from rabbet.graph import NDArray

_POINTS = {4: (1.0,), 6: (0.5**0.5, 2**0.5), 8: (0.5, 1.0, 2.0)}
"""By number. Polynomials are evaluated at 0, at plus and minus each of these, and at infinity. These round least."""


def _finite_points(count: int) -> NDArray:
    return np.array([0, *(sign * point for point in _POINTS[count] for sign in (1, -1))])


def weight_matrix(count: int, taps: int) -> NDArray:
    """`[count, taps]`, which gives the window's polynomial at each point, over Lagrange's divisor."""
    points = _finite_points(count)
    divisors = [np.prod(point - np.delete(points, number)) for number, point in enumerate(points)]
    return np.vstack([np.vander(points, taps, increasing=True) / np.c_[divisors], np.eye(taps)[-1]])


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
    points = _finite_points(len(pixels))
    weights = [list(np.poly(np.delete(points, number))[::-1]) for number in range(len(points))]
    values = [_weighted(phase, pixels, weights[0])]
    for positive in weights[1::2]:
        even, odd = (_weighted(phase, pixels[parity::2], positive[parity::2]) for parity in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _weighted(phase, pixels, list(np.poly(points)[::-1]))]


def from_points(phase: Phase, products: Sequence[Expr], size: int) -> list[Expr]:
    """Result `i` weighs each point's product by the point to the power `i`."""
    points, let = _POINTS[len(products)], phase.builder.let
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    halves = [[let(combine(*pair)) for pair in pairs] for combine in (phase.math.add, phase.math.subtract)]
    return [
        _weighted(phase, [products[0], products[-1], *halves[i % 2]], [i == 0, i == size - 1, *np.power(points, i)])
        for i in range(size)
    ]
