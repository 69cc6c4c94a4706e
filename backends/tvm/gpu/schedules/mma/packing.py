"""Weights in the order in which a tiling reads them."""

from collections.abc import Iterator

import numpy as np

from rabbet.backends.tvm.gpu.schedules.mma.tilings import CHUNK, Gemm, MmaTiling
from rabbet.graph import NDArray, Node, dtypes

WEIGHT_SCALE = 2.0**24
"""What float32 weights are multiplied by, so that even the last part of a subnormal one is a normal number."""


def layout(node: Node, tiling: MmaTiling) -> tuple[int, int, int, bool]:
    """All that `packed` depends on, besides the weights."""
    gemm = Gemm.of(node)
    return gemm.groups, tiling.warp_columns, tiling.slices * tiling.rounds(gemm) * tiling.ahead, tiling.grouped


def packed(node: Node, tiling: MmaTiling) -> NDArray:
    """Halves, as `[span, chunk, part, column, step]`, with zeros for padding."""
    gemm = Gemm.of(node)
    spans, (_, _, chunks, _) = tiling.spans(gemm), layout(node, tiling)
    w = node.inputs[1].data.reshape(gemm.taps, gemm.channels, gemm.groups, gemm.columns)
    w = np.pad(w, [(0, 0), (0, gemm.pitch - gemm.channels), (0, 0), (0, spans * tiling.warp_columns - gemm.columns)])
    w = np.pad(w.reshape(gemm.taps * gemm.pitch, -1), [(0, chunks * CHUNK - gemm.taps * gemm.pitch), (0, 0)])
    w = w.reshape(chunks, CHUNK, -1, tiling.warp_columns).transpose(2, 0, 3, 1)
    w = w[:, :, _columns(gemm, tiling)[:, None], _steps(gemm, tiling)]
    return np.stack([x.view(np.uint16) for x in (split(w) if gemm.parts > 1 else [w])], axis=2).ravel()


def split(w: NDArray) -> Iterator[NDArray]:
    """Three bfloat16 arrays, greatest first, whose sum is `w * WEIGHT_SCALE`, or half a step further from zero.

    Tensor cores round towards zero. Every layer would shrink its results by half a step on average, and a deep network
    adds that up. The half step cancels it. Weights that two parts hold, such as integers, stay exact.
    """
    rest = w * np.float32(WEIGHT_SCALE)
    half_steps = np.spacing(rest) / 2
    for _ in range(2):
        yield (part := rest.astype(dtypes.bfloat16))
        rest -= part.astype(np.float32)
    yield (rest + half_steps * (rest != 0)).astype(dtypes.bfloat16)


def dealt(place: int, run: int) -> int:
    """Where thread 0's element of some number lies, when four threads take `run` neighbours each by turns."""
    return place // run * 4 * run + place % run


def _columns(gemm: Gemm, tiling: MmaTiling) -> NDArray:
    """Tensor cores give a thread 2 columns in every 8. In this order of filters, those are longer runs of results."""
    run = tiling.neighbours(gemm)
    places = np.ndindex(tiling.warp_columns // 8, 4, 2)
    return np.array([dealt(2 * tile + second, run) + thread * run for tile, thread, second in places])


def _steps(gemm: Gemm, tiling: MmaTiling) -> NDArray:
    """For each column, the steps of a chunk in the order in which the threads hold those of the left operand."""
    own = np.array([[dealt(place, gemm.vector) + thread * gemm.vector for place in range(8)] for thread in range(4)])
    if not tiling.grouped:
        return np.tile(own.ravel(), (tiling.warp_columns, 1))
    # A group wants the threads' pairs by turns, and a row's four vectors shuffled so that they lie in different banks.
    vectors = own.reshape(4, 4, 2).swapaxes(0, 1).reshape(4, 8)
    return np.array([vectors[np.arange(4) ^ column // 2 % 4].ravel() for column in range(tiling.warp_columns)])
