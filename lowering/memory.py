"""Packing buffers into an arena by their lifetimes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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


# An arena this close to its peak is good enough. The search for one ends after placing this many blocks, or sooner.
_SLACK, _MOST_PLACEMENTS, _MOST_ATTEMPTS = 0.02, 5000, 50


def pack(blocks: Sequence[Block], alignment: int) -> tuple[Arena, list[int]]:
    """An arena, and an aligned offset in it for each block.

    Large blocks are placed first. Where that leaves some above the peak, those move up the order for the next attempt.
    """
    blocks = [block._replace(size=-(-block.size // alignment) * alignment) for block in blocks]
    peak = max((sum(blocks[i].size for i in live) for live in _live_sets(blocks)), default=0)
    urgency = [float(block.size) for block in blocks]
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
