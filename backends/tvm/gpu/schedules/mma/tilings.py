"""Which products this schedule takes, the ways to cut them into blocks and warps, and which way is the fastest."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import gcd, hypot, prod

import numpy as np

from rabbet.backends.bounded import Bounded
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Target
from rabbet.graph import Node, Value, dtypes
from rabbet.graph import primitives as p
from rabbet.lowering.contraction import Contraction

CHUNK = 32
"""The steps along the depth that are fetched together: 8 by each of the 4 threads that share a row."""
STAGES = 4
"""The chunks of weights that a block of warp groups keeps in shared memory."""

GREATEST_WEIGHT = 2.0**16
"""Up to here, the scaled parts of float32 cannot overflow. See `split` in products.cuh."""

_MOST_ELEMENTS = 2**29
_FEWEST_ROWS, _FEWEST_COLUMNS, _SHALLOWEST = 16, 8, 16
_are_moderate = Bounded[bool](4096)


@dataclass(frozen=True)
class Gemm:
    """For each group, a `[rows, depth]` matrix times a `[depth, columns]` one. The depth is taps times channels."""

    groups: int
    rows: int
    columns: int
    taps: int
    channels: int
    itemsize: int

    @staticmethod
    def of(node: Node) -> "Gemm":
        x = Contraction.at(node)
        channels = x.w.shape[-2]
        return Gemm(x.batches, x.rows, x.columns, x.depth // channels, channels, x.x.dtype.itemsize)

    @property
    def parts(self) -> int:
        return 3 if self.itemsize == 4 else 1

    @property
    def vector(self) -> int:
        """The elements of one wide access."""
        return WIDEST_ACCESS // self.itemsize

    @property
    def pitch(self) -> int:
        """The steps from one tap to the next. The channels are padded, so that no access spans a tap's end."""
        return self.channels + -self.channels % (4 if self.channels <= 4 else self.vector)

    @property
    def chunks(self) -> int:
        return -(-self.taps * self.pitch // CHUNK)


def takes(node: Node) -> bool:
    """Whether a node is a product that this schedule can write. That of float32 also has to be worth splitting."""
    if node.op not in (p.conv, p.matmul) or node.has_open_sizes:
        return False
    found, (x, w) = Contraction.at(node), node.inputs
    if found.is_depthwise or x.is_constant or not w.is_constant or (found.conv is None and found.batches > 1):
        return False
    if not all(0 < v.size < _MOST_ELEMENTS for v in (x, w, node.output)):
        return False
    if w.size == 1:
        return False
    if x.dtype != dtypes.float32:
        return x.dtype in dtypes.HALVES
    is_large = found.rows >= _FEWEST_ROWS and found.columns >= _FEWEST_COLUMNS and found.depth >= _SHALLOWEST
    return is_large and _is_moderate(w)


def _is_moderate(w: Value) -> bool:
    """It is remembered, since a folded weight is computed anew each time it is read."""
    if (known := _are_moderate.get(w.key)) is None:
        known = _are_moderate.add(w.key, bool(np.abs(w.data).max() <= GREATEST_WEIGHT))
    return known


@dataclass(frozen=True)
class MmaTiling:
    """A block has `down * across * slices` warps. Each sums a tile of results over its slice of the depth."""

    warp_rows: int
    warp_columns: int
    down: int
    across: int = 1
    slices: int = 1
    ahead: int = 1
    """The chunks that a warp fetches in a round, while it multiplies those of the round before."""
    grouped: bool = False
    """Whether warps work in groups of four, on weights in shared memory, and not alone on weights in registers."""

    @property
    def warps(self) -> int:
        return self.down * self.across * self.slices

    def neighbours(self, gemm: Gemm) -> int:
        """How many of a thread's results lie side by side in a row."""
        return gcd(self.warp_columns // 4, gemm.vector)

    def spans(self, gemm: Gemm) -> int:
        """The warps' tiles that cover one group's columns."""
        return -(-gemm.columns // self.warp_columns)

    def blocks(self, gemm: Gemm) -> tuple[int, int]:
        return -(-gemm.rows // (self.warp_rows * self.down)), -(-gemm.groups * self.spans(gemm) // self.across)

    def rounds(self, gemm: Gemm) -> int:
        return -(-gemm.chunks // (self.slices * self.ahead))

    def registers(self, gemm: Gemm) -> int:
        """An estimate, for one thread."""
        sums, left = self.warp_rows * self.warp_columns // 32, self.warp_rows * gemm.itemsize // 4
        if self.grouped:
            return 2 * sums + 56
        fetched = self.ahead * (left + self.warp_columns // 2 * gemm.parts)
        return sums + fetched * min(self.rounds(gemm), 2) + 8 * gemm.parts + 24

    def costs(self, gemm: Gemm, target: Target) -> dict[str, float]:
        """How much of each kind of work the busiest multiprocessor has."""
        blocks = -(-prod(self.blocks(gemm)) // target.units)
        resident = max(min(2048 // (self.warps * self.registers(gemm)), 64 // self.warps), 1)
        waves, rounds = -(-blocks // resident), self.rounds(gemm)
        chunks, lines, spans = rounds * self.ahead, self.warp_rows / 16, self.warp_columns / 8
        # Of the four schedulers, the busiest counts.
        warps = -(-blocks * self.warps // 4)
        rows = self.warp_rows * self.down * (self.across if gemm.groups > 1 else 1)
        loads = gemm.vector / gcd(gemm.channels, gemm.vector)
        stores = gemm.vector / gcd(gemm.columns, self.neighbours(gemm))
        results = gemm.groups * gemm.rows * gemm.columns / target.units
        return {
            "waves": waves,
            "rounds": waves * rounds,
            "rounds of windows": waves * chunks * lines * (gemm.taps > 1),
            "latency of products": waves * chunks * lines * spans,
            "latency of rows": waves * chunks * lines,
            "products": warps * chunks * lines * spans,
            "rows": warps * chunks * lines,
            "narrow loads": warps * chunks * lines * (loads - 1),
            "windows": warps * chunks * lines * (gemm.taps > 1),
            "weights": warps * chunks * spans,
            "rows from L2": blocks * self.slices * chunks * rows / 16,
            "weights from L2": blocks * self.slices * chunks * self.across * spans,
            "stores": results * stores / 128,
            "results": results / 128,
            "sums": warps * lines * spans,
            "meetings": (self.slices > 1) * warps * lines * spans,
            "operand": gemm.groups * gemm.rows * gemm.channels / target.units / 128,
        }

    def nanoseconds(self, gemm: Gemm, target: Target) -> float:
        """A model of the time, fitted on an H200. Its limits overlap in part, so the greatest counts most."""
        costs, (launch, limits) = self.costs(gemm, target), _WEIGHTS[gemm.parts, self.grouped]
        return launch + hypot(*(sum(costs[name] * weight for name, weight in limit.items()) for limit in limits))


# By the number of parts, and whether warps work in groups: the nanoseconds of a launch, and what each kind of work adds
# to five limits. Those are latency, instructions, the L1 cache, the L2 cache and memory.
_WEIGHTS: dict[tuple[int, bool], tuple[float, list[dict[str, float]]]] = {
    (1, False): (848, [
        {"rounds": 124, "latency of products": 16.9, "latency of rows": 26.5},
        {"products": 5.42, "rows": 10.1, "weights": 11.6, "sums": 2.62, "meetings": 18.1},
        {"rows": 38.4, "narrow loads": 11.4, "stores": 4.47},
        {"rows from L2": 5.99, "weights from L2": 2.29},
        {"operand": 9.08, "results": 9.41},
    ]),
    (3, False): (598, [
        {"waves": 718, "rounds": 186, "latency of rows": 208},
        {"products": 33.2, "rows": 121, "weights": 24.1, "meetings": 57},
        {"weights": 25.8, "stores": 14.4},
        {"rows from L2": 20, "weights from L2": 2.82},
        {"operand": 13.2, "results": 16.5},
    ]),
    (3, True): (1230, [
        {"rounds of windows": 29.3, "latency of products": 23.9, "latency of rows": 216},
        {"rows": 197, "narrow loads": 15, "windows": 23.2},
        {"rows": 71.2, "weights": 18.4, "stores": 22.6},
        {"weights from L2": 22, "stores": 3.54},
        {"operand": 14.7},
    ]),
}  # fmt: skip
GROUP_COLUMNS = (32, 48, 64, 96, 128)
_WARP_COLUMNS = (8, 16, 24, 32, 48, 64)
_MOST_REGISTERS, _MOST_MEETING_BYTES = 216, 48 * 1024


@lru_cache(maxsize=1024)
def tilings(gemm: Gemm, target: Target) -> list[MmaTiling]:
    """The tilings that fit the device, likeliest first."""
    arrangements = [x for x in product((1, 2, 4), (1, 2, 4), (1, 2, 3, 4, 6, 8, 12, 16)) if 2 <= prod(x) <= 16]
    found = [
        MmaTiling(rows, columns, *warps, ahead)
        for rows, columns, warps, ahead in product((16, 32, 64), _WARP_COLUMNS, arrangements, (1, 2, 3, 4))
    ]
    found = [x for x in found if _suits(x, gemm)]
    if target.warp_groups and gemm.parts > 1:
        found += [MmaTiling(16, columns, down, grouped=True) for columns in GROUP_COLUMNS for down in (4, 8)]
    return sorted(found, key=lambda tiling: tiling.nanoseconds(gemm, target))


def _suits(tiling: MmaTiling, gemm: Gemm) -> bool:
    """Whether it fits a multiprocessor, and gives each warp something to do."""
    meeting = 4 * tiling.warps * tiling.warp_rows * tiling.warp_columns * (tiling.slices > 1)
    idle = tiling.slices * tiling.rounds(gemm) * tiling.ahead - gemm.chunks
    return (
        tiling.registers(gemm) <= min(_MOST_REGISTERS, 2048 // (tiling.warps + -tiling.warps % 4))
        and meeting <= _MOST_MEETING_BYTES
        and idle <= gemm.chunks // 3
        and (tiling.warp_rows * tiling.down <= max(2 * gemm.rows, 16) or tiling.warp_rows * tiling.warps == 32)
        and tiling.warp_columns < 2 * gemm.columns + 8
        and tiling.across <= gemm.groups * tiling.spans(gemm)
    )
