import numpy as np
import pytest

from rabbet.graph import dims
from rabbet.lowering.memory import Block, lay_out, pack, validate


@pytest.mark.parametrize("seed", range(20))
def test_live_blocks_never_share_a_byte(seed):
    rng = np.random.default_rng(seed)
    blocks = [Block(int(rng.integers(0, 500)), first, first + int(rng.integers(0, 6))) for first in range(40)]
    arena, offsets = pack(blocks, 64)
    uses = np.zeros((50, arena.size), int)
    for block, offset in zip(blocks, offsets, strict=True):
        assert offset % 64 == 0 and offset + block.size <= arena.size
        uses[block.first : block.last + 1, offset : offset + block.size] += 1
    assert uses.max() == 1
    assert arena.peak <= arena.size <= 1.25 * arena.peak


def test_the_validator_finds_an_overlap():
    validate([Block(8, 0, 1), Block(8, 2, 3)], [0, 4])
    with pytest.raises(AssertionError, match="overlaps"):
        validate([Block(8, 0, 2), Block(8, 2, 3)], [0, 4])


def test_a_residual_network_packs_to_its_peak_though_largest_first_would_not():
    blocks = [Block(32, 0, 1), Block(8, 1, 5), Block(8, 2, 3), Block(8, 3, 4), Block(36, 3, 3), Block(32, 4, 5)]
    for start in (5, 8):
        bottleneck = [Block(8, start + 1, start + 2), Block(8, start + 2, start + 3), Block(36, start + 2, start + 2)]
        blocks += [Block(32, start, start + 3), *bottleneck]
    arena, _ = pack([*blocks, Block(32, 11, 12)], 1)
    assert arena.size == arena.peak == 84


@pytest.mark.parametrize("seed", range(10))
def test_blocks_of_open_sizes_never_overlap_at_any_size(seed):
    rng, symbols = np.random.default_rng(seed), [dims.Symbol(name, 0, 1000, 10) for name in "nm"]
    n, m = (symbol.dim for symbol in symbols)
    sizes = [n, m, n * m, n * n + 3, 700, dims.maximum(100 - n, 0), m // 3]
    blocks = [Block(sizes[rng.integers(7)], first, first + int(rng.integers(0, 6))) for first in range(30)]
    _, offsets, definitions = lay_out(blocks, 64, 2**62, "host")
    for given in [(0, 0), (10, 10), (1, 1000), (997, 2)]:
        values = dict(zip(symbols, given, strict=True))
        for symbol, ends in definitions:
            values[symbol] = max(dims.substitute(ends, values))
        places = [dims.substitute(offset, values) for offset in offsets]
        validate([block._replace(size=dims.substitute(block.size, values)) for block in blocks], places)
        assert all(place % 64 == 0 for place in places)
