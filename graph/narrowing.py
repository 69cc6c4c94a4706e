"""What a condition on one symbol says about that symbol's range."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from rabbet.graph import dims
from rabbet.graph.conditions import Condition, Relation
from rabbet.graph.dims import Symbol


@lru_cache(maxsize=4096)
def allowed_range(symbol: Symbol, condition: Condition) -> tuple[int, int]:
    """The least and the greatest value for which the condition may hold. It has no other symbol."""
    (low, high), gap = symbol.bounds, condition.gap
    if condition.relation is Relation.NOT_NEGATIVE and not dims.is_open(constant := gap - symbol.dim):
        return max(low, -constant), high

    def fails(first: int, last: int) -> bool:
        within = first if first == last else replace(symbol, low=first, high=last).dim
        return dims.compared(dims.substitute(gap, {symbol: within}), condition.relation) is False

    below = _longest(lambda count: fails(low, low + count - 1), high - low)
    return low + below, high - _longest(lambda count: fails(high - count + 1, high), high - low - below)


def _longest(holds: Callable[[int], bool], most: int) -> int:
    """The greatest count up to `most` for which something holds that holds for all smaller ones."""
    if not most or not holds(1):
        return 0
    good, bad = 1, most + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
