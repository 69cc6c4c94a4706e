"""Rounding weights to a few bits, in blocks that each have a scale and a zero point."""

from typing import NamedTuple

import numpy as np

from rabbet.graph import NDArray

_SHRINKS = {4: (1.0, 0.95, 0.9, 0.85, 0.8), 8: (1.0,)}
"""The ranges that are tried for a block, as shares of its own."""
_ELEMENTS_AT_ONCE = 1 << 17
_COLUMNS_AT_ONCE = 64


class Blocks(NamedTuple):
    """`weights = scales * (steps - zero_points)`, as `nn.blockwise_linear` takes them."""

    steps: NDArray
    scales: NDArray
    zero_points: NDArray


def round_blocks(
    w: NDArray, bits: int, block_size: int, importance: NDArray | None = None, moments: NDArray | None = None
) -> Blocks:
    """Weights `[outputs, depth]` in blocks along the depth.

    Args:
        importance: The mean square of the input that each column meets. A block's range is the one of least error.
        moments: The mean product of each two inputs. With it, each column makes up for the errors of those before.
    """
    depth, top = w.shape[1], 2**bits - 1
    padding = (0, -depth % block_size)
    importance = np.ones(depth) if importance is None else importance + max(importance.mean() / 100, 1e-30)
    by_block = np.pad(importance / importance.max(), padding).astype(np.float32).reshape(-1, block_size)
    chunks = np.array_split(w, min(len(w), -(-w.size // _ELEMENTS_AT_ONCE)))
    found = [_best_grids(np.pad(x, ((0, 0), padding)).reshape(len(x), *by_block.shape), bits, by_block) for x in chunks]
    scales, zero_points = (np.concatenate(part) for part in zip(*found, strict=True))
    each_scale, each_zero = (np.repeat(x, block_size, axis=1)[:, :depth] for x in (scales, zero_points))
    if moments is None:
        steps = np.clip(np.rint(w / each_scale) + each_zero, 0, top)
    else:
        steps = _compensated(w, each_scale, each_zero, top, moments)
    halves = scales.astype(np.float16) if scales.max() < 65504 else scales
    smallest = halves if np.array_equal(halves, scales) else scales
    return Blocks(np.ascontiguousarray(steps, np.uint8), smallest, zero_points.astype(np.uint8))


def _best_grids(blocks: NDArray, bits: int, importance: NDArray) -> tuple[NDArray, NDArray]:
    """The scale and the zero point of each of `[outputs, blocks, block_size]`."""
    # With a block's elements along the first axis, NumPy's loops are long.
    blocks, top = np.ascontiguousarray(blocks.transpose(2, 0, 1)), 2**bits - 1
    low, high = np.minimum(blocks.min(axis=0), 0), np.maximum(blocks.max(axis=0), 0)
    span = np.where(high > low, high - low, 1)
    grids, errors = [], []
    for shrink in _SHRINKS[bits]:
        scale = _as_half(span * np.float32(shrink / top))
        zero_point = np.clip(np.rint(top / 2 - (high + low) / (2 * scale)), 0, top)
        exact = blocks / scale
        gap = np.clip(np.rint(exact), -zero_point, top - zero_point) - exact
        grids.append((scale, zero_point))
        errors.append(np.einsum("kob,kob,bk->ob", gap, gap, importance) * (scale / span) ** 2)
    scales, zero_points = np.take_along_axis(np.array(grids), np.argmin(errors, axis=0)[None, None], axis=0)[0]
    return scales, zero_points


def _as_half(scale: NDArray) -> NDArray:
    """Scales with float16's digits, so that they are stored in half the room, unless that would lose too many."""
    scale = np.maximum(scale, np.finfo(np.float32).tiny)
    fits = (scale > 2e-6) & (scale < 6e4)
    return np.where(fits, np.where(fits, scale, 1).astype(np.float16), scale)


def _compensated(w: NDArray, scales: NDArray, zero_points: NDArray, top: int, moments: NDArray) -> NDArray:
    """GPTQ (Frantar et al., 2022): columns are rounded, those of large inputs first, and the rest take up the error."""
    order = np.argsort(-np.diag(moments), kind="stable")
    shares = _error_shares(moments[np.ix_(order, order)])
    w, scales, zero_points = (np.ascontiguousarray(x.T[order], np.float32) for x in (w, scales, zero_points))
    steps = np.empty_like(w)
    for start in range(0, len(w), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(w))
        errors = np.empty_like(w[start:end])
        for column in range(start, end):
            wanted = w[column] - shares[start:column, column] @ errors[: column - start]
            steps[column] = np.minimum(np.maximum(np.rint(wanted / scales[column]) + zero_points[column], 0), top)
            errors[column - start] = wanted - (steps[column] - zero_points[column]) * scales[column]
        w[end:] -= shares[start:end, end:].T @ errors
    return steps[np.argsort(order)].T


def _error_shares(moments: NDArray) -> NDArray:
    """Row `i` says how much of column `i`'s error each later column takes up."""
    from scipy.linalg import cholesky, lapack  # It takes longer to import than rabbet does.

    diagonal = np.diag(moments).astype(float)
    # Correlations are drawn towards 0, as a few thousand rows cannot tell small ones from chance.
    damped = moments + np.diag(0.1 * diagonal + max(0.01 * np.median(diagonal), 1e-6 * diagonal.mean(), 1e-30))
    # The upper Cholesky factor of the inverse is the inverse of the factor that is taken from the far corner.
    factor, _ = lapack.dtrtri(cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1])
    return np.asarray(factor / np.diag(factor)[:, None], np.float32)
