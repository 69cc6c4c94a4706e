"""Counted loops, such as a scan's: how many passes they make is known before the first."""

from typing import NamedTuple

from rabbet.graph import Node, Value, dims, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise
from rabbet.graph.primitives.control import results_of


class Counted(NamedTuple):
    counter: Value
    """The body's input that goes from 0 to `passes - 1`."""
    passes: int

    @staticmethod
    def of(loop: Node) -> "Counted | None":
        """For a loop that carries a counter first, and goes on while that is below a size."""
        body, (starts, *first) = loop.attrs.body, loop.inputs
        go_on, *results = results_of(body)
        if not results or results[0].type != ((), dtypes.int64) or _size(first[0]) != 0:
            return None
        counter, step, test = body.inputs[1], results[0].made_by(elementwise.add), go_on.made_by(elementwise.less)
        if step is None or test is None or step.inputs[0] is not counter or test.inputs[0] is not results[0]:
            return None
        if _size(step.inputs[1]) != 1 or (passes := _size(test.inputs[1])) is None:
            return None
        is_known = dims.symbols_in([passes]) <= body.symbols and dims.lower_bound(passes) >= 0
        return Counted(counter, passes) if is_known and _size(starts) == dims.minimum(passes, 1) else None

    def covers(self, index: Value) -> bool:
        """Whether an index is the counter, or the counter taken from its last value."""
        reverse = index.made_by(elementwise.subtract)
        counts_down = reverse and reverse.inputs[1] is self.counter and _size(reverse.inputs[0]) == self.passes - 1
        return index is self.counter or bool(counts_down)


def _size(scalar: Value) -> int | None:
    if scalar.is_constant:
        return int(scalar.data.item()) if scalar.size == 1 else None
    node = scalar.made_by(p.sizes)
    return node.attrs.sizes[0] if node and scalar.size == 1 else None
