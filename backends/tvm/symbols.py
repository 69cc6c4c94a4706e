"""A sketch in symbols of its own, so that its kernel serves like layers and knows all that it can of its sizes."""

from rabbet.graph import dims
from rabbet.graph.conditions import Condition
from rabbet.graph.dims import Symbol
from rabbet.graph.narrowing import allowed_range
from rabbet.lowering.sketches import Sketch


def generalized(sketch: Sketch) -> tuple[Sketch, dict[Symbol, int]]:
    """A copy whose symbols are numbered as they appear, and the size that each stands for.

    No extent is negative, and a kernel is not launched for an empty output, which narrows the symbols' ranges.
    """
    graph = sketch.graph
    if not graph.symbols:
        return sketch, {}
    least = {n: 0 for x in graph.operands for n in x.shape if dims.is_open(n)}
    least |= {n: 1 for n in sketch.output.shape if dims.is_open(n)}
    groups = [*(dims.symbols_in([n]) for n in least), *(node.symbols for node in graph.nodes)]
    order = dict.fromkeys(symbol for group in groups for symbol in sorted(group, key=lambda x: x.name))
    renamed: dict[Symbol, int] = {}
    meanings: dict[Symbol, int] = {}
    for number, symbol in enumerate(order):
        facts = [n >= floor for n, floor in least.items() if dims.symbols_in([n]) == {symbol}]
        lows = [allowed_range(symbol, fact)[0] for fact in facts if isinstance(fact, Condition)]
        low, high = max(lows, default=symbol.low), symbol.bounds[1]
        own = Symbol(f"n{number}", min(low, high), high, max(low, symbol.typical))
        renamed[symbol], meanings[own] = own.dim, symbol.dim
    return Sketch(graph.with_sizes(renamed)), meanings
