"""Open sizes agree with the ints that they stand for."""

import itertools
import operator
import random

import pytest

from rabbet.graph import dims
from rabbet.graph.conditions import Condition, Undecided, assume, provably
from rabbet.graph.dims import Symbol

N, M = Symbol("n", 1), Symbol("m", 1, 9)
K = Symbol("k", 0, N.dim * M.dim)
n, m, k = N.dim, M.dim, K.dim


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((n + 2 - 3) // 1 + 1, "n"),
        (((n - 1) // 2 + 1 - 1) // 2 + 1, "(n + 3) // 4"),
        (-(-n // 8), "(n + 7) // 8"),
        (n * m * 384 // (n * 12), "32 * m"),
        ((n + 1) * (m + 2) // (m + 2), "n + 1"),
        (4 * n % 2, "0"),
        (dims.minimum(n, 2**63 - 1), "n"),
        (dims.minimum(k, n * m), "k"),
        (dims.maximum(n - 4, 1) - dims.maximum(n, 5), "-4"),
    ],
)
def test_the_canonical_form(size, text):
    assert str(size) == text


def test_ranges_decide_what_they_can():
    facts = [n * m >= n, n // 2 <= n, n % 8 < 8, n % 8 >= 0, dims.minimum(n, 5) <= n, k <= n * m, 2 * n != 2 * m + 1]
    assert all(map(provably, facts))
    assert not provably(n >= 2) and assume(n >= 2) and n != m
    with pytest.raises(Undecided):
        bool(n >= 2)


def test_random_expressions_and_their_proofs():
    draw = random.Random(0)
    operations = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum, operator.floordiv, operator.mod]
    points = [{N: a, M: b, K: c} for a, b, c in itertools.product([1, 2, 7, 16], [1, 3, 9], [0, 1, 6]) if c <= a * b]

    def expression(depth):
        if not depth:
            size = draw.choice([n, m, k, draw.randint(-9, 9)])
            return size, [dims.substitute(size, point) for point in points]
        operation, (x, xs), (y, ys) = draw.choice(operations), expression(depth - 1), expression(draw.randrange(depth))
        if operation in operations[-2:] and not provably(y >= 1):
            ys = [y := draw.choice([-3, 2, 4, 6])] * len(points)
        return operation(x, y), list(map(operation, xs, ys))

    for _ in range(1500):
        size, values = expression(draw.randint(1, 4))
        assert [dims.substitute(size, point) for point in points] == values, size
        assert dims.lower_bound(size) <= min(values) and max(values) <= dims.upper_bound(size), size
        for compare in (operator.ge, operator.lt, operator.eq):
            answer, truths = compare(size, 0), [compare(value, 0) for value in values]
            assert isinstance(answer, Condition) or set(truths) == {answer}, size
            assert [dims.substitute(dims.indicator(answer), point) for point in points] == truths, size
