"""Packing buffers into an arena by their lifetimes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rabbet.graph import dims
from rabbet.lowering.plan import Arena, Offset


class Block(NamedTuple):
    """Bytes that must keep their contents from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int
    epoch: int = 0
    """How many steps must have bound symbols before its size is known."""
    is_topmost: bool = False
    """It is placed after the others."""

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


# An arena this close to its peak is good enough. The search for one ends after placing this many blocks, or sooner.
_SLACK, _MOST_PLACEMENTS, _MOST_ATTEMPTS = 0.02, 5000, 50


def lay_out(blocks: Sequence[Block], alignment: int, largest: int, space: str) -> tuple[Arena, list[int], list[Offset]]:
    """An arena, each block's offset in it, and what those offsets are that depend on symbols.

    Blocks are packed once, at their typical sizes. At any others they keep that order, each resting on those below it.
    No block crosses a multiple of `largest`, so that the arena can be made of several allocations.
    """
    typical = [block._replace(size=min(max(dims.estimate(block.size), 0), 2**48)) for block in blocks]
    arena, offsets = pack(typical, alignment)
    if arena.size <= largest and not dims.is_open(*(block.size for block in blocks)):
        return arena, offsets, []
    definitions: list[Offset] = []
    skyline: dict[int, int] = {}
    ends: dict[int, int] = {}
    for index in sorted(range(len(blocks)), key=lambda i: (blocks[i].epoch, offsets[i])):
        block, size = blocks[index], dims.ceil_divide(blocks[index].size, alignment) * alignment
        below = tuple(dict.fromkeys(ends[skyline[step]] for step in block.steps if step in skyline)) or (0,)
        if dims.is_open(*below):
            symbol = dims.Symbol(f"{space} offset {index}", 0, 2**62, max(map(dims.estimate, below)))
            definitions.append(Offset(symbol, below))
        start = symbol.dim if dims.is_open(*below) else max(below)
        if largest < 2**62:
            start = dims.maximum(start, (start + dims.minimum(size, largest) - 1) // largest * largest)
        offsets[index], ends[index] = start, start + size
        skyline.update(dict.fromkeys(block.steps, index))
    return arena._replace(size=max(map(dims.estimate, ends.values()))), offsets, definitions


def pack(blocks: Sequence[Block], alignment: int) -> tuple[Arena, list[int]]:
    """An arena, and an aligned offset in it for each block.

    Large blocks are placed first. Where that leaves some above the peak, those move up the order for the next attempt.
    """
    blocks = [block._replace(size=-(-block.size // alignment) * alignment) for block in blocks]
    peak = max((sum(blocks[i].size for i in live) for live in _live_sets(blocks)), default=0)
    urgency = [0.0 if block.is_topmost else float(block.size) for block in blocks]
    attempts = []
    for _ in range(min(_MOST_ATTEMPTS, 3 + _MOST_PLACEMENTS // (len(blocks) or 1))):
        offsets = _fit(blocks, sorted(range(len(blocks)), key=lambda i: -urgency[i]))
        ends = [offset + block.size for offset, block in zip(offsets, blocks, strict=True)]
        attempts.append((max(ends, default=0), offsets))
        if attempts[-1][0] <= peak * (1 + _SLACK):
            break
        urgency = [old * 2 if end > peak else old for old, end in zip(urgency, ends, strict=True)]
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
    offsets, placed = [0] * len(blocks), np.empty((4, len(blocks)), np.int64)
    for count, index in enumerate(order):
        block, (firsts, lasts, starts, ends) = blocks[index], placed[:, :count]
        live = np.flatnonzero((firsts <= block.last) & (lasts >= block.first))
        live = live[np.lexsort((ends[live], starts[live]))]
        tops = np.maximum.accumulate(np.append(0, ends[live]))
        gaps = starts[live] - tops[:-1]
        fitting = np.flatnonzero(gaps >= block.size)
        offsets[index] = offset = int(tops[fitting[gaps[fitting].argmin()] if fitting.size else -1])
        placed[:, count] = block.first, block.last, offset, offset + block.size
    return offsets
