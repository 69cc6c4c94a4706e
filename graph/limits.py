"""What a model file may ask for. A few bytes can name any size, which is refused before memory or time goes into it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

from rabbet.graph import dims
from rabbet.graph.errors import UnsupportedError
from rabbet.graph.ir import Node, Value

MOST_ELEMENTS = 2**32
MOST_FOLDED_ELEMENTS = 2**28
MOST_FOLDING_STEPS = 2**31
MOST_PASSES = 10_000_000

# A step is about the time that NumPy takes for an element. It does this many multiply-adds of a product in that time.
PRODUCTS_A_STEP = 16
_STEPS_A_NODE = 2**13


class Allowance:
    """For building one graph. `unfold` may give a cheaper result for a node that is about to be folded."""

    def __init__(self, unfold: Callable[[Node], Value | None] | None = None) -> None:
        self.unfold = unfold
        self._steps = 0

    def admit(self, node: Node, is_folded: bool) -> None:
        """Raise unless the node's results may exist, and if it `is_folded`, be computed now."""
        sizes = [prod(max(dims.lower_bound(n), 1) for n in x.shape) for x in node.outputs]
        if (size := max(sizes, default=0)) > MOST_ELEMENTS:
            type = node.outputs[sizes.index(size)].type
            raise UnsupportedError(f"it gives {type}, and a tensor has at most {MOST_ELEMENTS:,} elements")
        if not is_folded:
            return
        stored = sum(x.size for x in node.inputs if x.is_weight)
        if node.op.gives_view and not stored:
            return
        read = sum(x.size for x in node.inputs)
        if size > max(MOST_FOLDED_ELEMENTS, 2 * stored) or read - stored > 3 * MOST_FOLDED_ELEMENTS:
            raise _too_large(str(node.outputs[0].type))
        # Work on stored weights is done once for all shapes, and what goes with their size is no surprise.
        self.spend(max(size, read) * (not stored) + size * node.op.terms(node) // PRODUCTS_A_STEP)

    def admit_pass(self, nodes: int) -> None:
        """Of a loop that is being folded."""
        self.spend((1 + nodes) * _STEPS_A_NODE)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_FOLDING_STEPS:
            raise UnsupportedError(f"computing the model's constants takes over {MOST_FOLDING_STEPS:,} steps")


def _too_large(tensor: str) -> UnsupportedError:
    return UnsupportedError(
        f"it computes {tensor} from constants, and such a tensor and its operands have at most "
        f"{MOST_FOLDED_ELEMENTS:,} elements"
    )


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)
allowance = _allowance.get


@contextmanager
def held_to(allowance: Allowance | None) -> Iterator[None]:
    """Inside, new nodes count against the allowance. None lifts it."""
    token = _allowance.set(allowance)
    try:
        yield
    finally:
        _allowance.reset(token)


def admit_table(*shape: float) -> None:
    """Call this before NumPy makes an array whose size a file may have chosen."""
    if (current := allowance()) is not None:
        if not (size := prod(map(float, filter(None, shape)))) <= MOST_FOLDED_ELEMENTS:
            raise _too_large(f"a table of {size:,.0f} elements")
        current.spend(max(int(size), 0))
