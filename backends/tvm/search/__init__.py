"""Loop nests for products that TVM's MetaSchedule finds.

MetaSchedule tiles, orders and unrolls a bare sum of products. What it gives is then written again with a kernel's own
operands, arithmetic and epilogue, so a searched kernel is fused and rounds as any other.
"""

from dataclasses import dataclass
from typing import Literal

TRIALS = {"rapid": 0, "normal": 32, "exhaustive": 256}
"""The most candidates that are tried for one kernel, by the level of tuning."""


@dataclass(frozen=True)
class Nest:
    """`sums[batch, row, panel, column] += left[batch, row, tap, step] * right[batch, panel, tap, step, column]`.

    On a processor an element of `right` or of `sums` is a whole vector.
    """

    batches: int
    rows: int
    panels: int
    columns: int
    taps: int
    steps: int
    device: Literal["cpu", "gpu"]
    threads: int
    """Those that share the work on a processor, or the most in a GPU's block."""
    registers: int
    """How many sums a thread can keep in registers."""
    shared_elements: int = 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "left": (self.batches, self.rows, self.taps, self.steps),
            "right": (self.batches, self.panels, self.taps, self.steps, self.columns),
            "sums": (self.batches, self.rows, self.panels, self.columns),
        }
