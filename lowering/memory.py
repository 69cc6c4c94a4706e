"""Packing buffers into an arena by their lifetimes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


class Block(NamedTuple):
    """Bytes that must keep their contents from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True)
class Arena:
    """The working memory that a plan needs in one space."""

    size: int
    peak: int
    """The most bytes that are live at once, which no packing can go below."""


# No one order packs every network best.
_ORDERS: tuple[Callable[[Block], tuple[int, int]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (-block.size, -block.last),
    lambda block: (-block.size * len(block.steps), block.first),
    lambda block: (block.first, -block.size),
)


def pack(blocks: Sequence[Block], alignment: int) -> tuple[Arena, list[int]]:
    """An arena, and an aligned offset in it for each block."""
    blocks = [block._replace(size=-(-block.size // alignment) * alignment) for block in blocks]
    peak = max((sum(blocks[i].size for i in live) for live in _live_sets(blocks)), default=0)
    attempts = []
    for order in _ORDERS:
        offsets = _fit(blocks, sorted(range(len(blocks)), key=lambda i: order(blocks[i])))
        size = max((offset + block.size for offset, block in zip(offsets, blocks, strict=True)), default=0)
        attempts.append((size, offsets))
        if size == peak:
            break
    size, offsets = min(attempts)
    validate(blocks, offsets)
    return Arena(size, peak), offsets


def validate(blocks: Sequence[Block], offsets: Sequence[int]) -> None:
    """Prove that no two blocks share a byte while both are live."""
    for live in _live_sets(blocks):
        for lower, upper in pairwise(sorted((i for i in live if blocks[i].size), key=offsets.__getitem__)):
            if offsets[lower] + blocks[lower].size > offsets[upper]:
                raise AssertionError(
                    f"{blocks[lower]} at {offsets[lower]} overlaps {blocks[upper]} at {offsets[upper]}"
                )


def _live_sets(blocks: Sequence[Block]) -> Iterable[list[int]]:
    live = defaultdict(list)
    for index, block in enumerate(blocks):
        for step in block.steps:
            live[step].append(index)
    return live.values()


def _fit(blocks: Sequence[Block], order: Iterable[int]) -> list[int]:
    """Put each block in the tightest gap between those that are placed and live with it, or else above them all."""
    offsets = [0] * len(blocks)
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in order:
        block, top, gaps = blocks[index], 0, []
        for start, end in sorted({extent for step in block.steps for extent in taken[step]}):
            if start - top >= block.size:
                gaps.append((start - top, top))
            top = max(top, end)
        offsets[index] = offset = min(gaps)[1] if gaps else top
        for step in block.steps:
            taken[step].append((offset, offset + block.size))
    return offsets
