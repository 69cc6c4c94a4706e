"""The transforms of Winograd's algorithm: a convolution as polynomials, multiplied point by point and interpolated."""

from collections.abc import Sequence

import numpy as np

from rabbet.backends.tvm.cpu.codegen.vector_math import multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.expr import Expr
from rabbet.graph import NDArray

POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}
"""By tile size. Polynomials are evaluated at 0, at plus and minus each of these, and at infinity. These round least."""


def _finite_points(size: int) -> NDArray:
    return np.array([0, *(sign * point for point in POINTS[size] for sign in (1, -1))])


def transform_weights(w: NDArray, size: int) -> NDArray:
    """`[3, 3, in, out]` as `[points, 1, in, out]`: the kernel's polynomial at each point, over Lagrange's divisor."""
    points = _finite_points(size)
    divisors = [np.prod(point - np.delete(points, number)) for number, point in enumerate(points)]
    matrix = np.vstack([np.vander(points, 3, increasing=True) / np.c_[divisors], [0, 0, 1]])
    return np.reshape(np.kron(matrix, matrix).astype(w.dtype) @ w.reshape(9, -1), (-1, 1, *w.shape[2:]))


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
    points = _finite_points(len(pixels) - 2)
    weights = [list(np.poly(np.delete(points, number))[::-1]) for number in range(len(points))]
    values = [_weighted(phase, pixels, weights[0])]
    for positive in weights[1::2]:
        even, odd = (_weighted(phase, pixels[parity::2], positive[parity::2]) for parity in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _weighted(phase, pixels, list(np.poly(points)[::-1]))]


def from_points(phase: Phase, products: Sequence[Expr]) -> list[Expr]:
    """Result `i` weighs each point's product by the point to the power `i`."""
    size, let = len(products) - 2, phase.builder.let
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    halves = [[let(combine(*pair)) for pair in pairs] for combine in (phase.math.add, phase.math.subtract)]
    return [
        _weighted(
            phase, [products[0], products[-1], *halves[i % 2]], [i == 0, i == size - 1, *np.power(POINTS[size], i)]
        )
        for i in range(size)
    ]
