"""What calibration keeps of a site's input. Its size does not depend on the number of samples."""

import numpy as np

from rabbet.graph import NDArray

_ROWS = 512
_MOST_ROWS_A_SAMPLE = 4096


class Statistics:
    """Of a tensor's rows, which have an element for each channel.

    Samples go to two halves in turn. Rows are kept from the second, and the first has ranges of its own, so that a
    choice of ranges can be tried on rows that it has not seen.
    """

    def __init__(self, channels: int, with_covariance: bool) -> None:
        self.low, self.high = np.full(channels, np.inf, np.float32), np.full(channels, -np.inf, np.float32)
        self.first_low, self.first_high = self.low, self.high
        self.count, self._samples = 0, 0
        self._sum, self._squares = np.zeros(channels), np.zeros(channels)
        self._products = np.zeros((channels, channels), np.float32) if with_covariance else None
        self._rows, self._weights, self._priorities = np.empty((0, channels), np.float32), np.empty(0), np.empty(0)
        self._random = np.random.default_rng(0)

    def add(self, x: NDArray) -> None:
        if not (rows := x.reshape(-1, self.low.size).astype(np.float32, copy=False)).size:
            return
        low, high = _along_rows(np.minimum, rows), _along_rows(np.maximum, rows)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        if not self.is_finite:
            return
        self.count += len(rows)
        self._sum += _along_rows(np.add, rows)
        self._squares += np.einsum("rc,rc->c", rows, rows)
        if self._products is not None:
            self._products += rows.T @ rows
        if self._samples % 2:
            self._keep_some(rows)
        else:
            self.first_low, self.first_high = np.minimum(self.first_low, low), np.maximum(self.first_high, high)
        self._samples += 1

    @property
    def is_finite(self) -> bool:
        """Whether squares of its numbers can be summed in float32."""
        return bool((self.low > -1e15).all() and (self.high < 1e15).all())

    @property
    def is_enough(self) -> bool:
        return self._samples >= 2 and self.is_finite

    @property
    def mean(self) -> NDArray:
        return self._sum / self.count

    @property
    def mean_square(self) -> NDArray:
        return self._squares / self.count

    @property
    def variance(self) -> NDArray:
        return np.asarray(np.maximum(self.mean_square - self.mean**2, 0))

    def second_moments(self) -> NDArray | None:
        """The mean product of each two channels."""
        return None if self._products is None else self._products / self.count

    def rows(self) -> tuple[NDArray, NDArray]:
        """Some rows, and the share of all rows that each stands for."""
        threshold = self._priorities.min() if len(self._rows) == _ROWS else 0
        shares = np.maximum(1, threshold / self._weights)
        return self._rows, (shares / shares.sum()).astype(np.float32)

    def _keep_some(self, rows: NDArray) -> None:
        """Priority sampling, which favours the rare rows near the ends of the ranges, as those decide on clipping."""
        if len(rows) > _MOST_ROWS_A_SAMPLE:
            rows = rows[self._random.integers(len(rows), size=_MOST_ROWS_A_SAMPLE)]
        reach = np.maximum(self.high, -self.low)
        peaks = (np.abs(rows) / np.maximum(reach, max(reach.max() / 4, 1e-30))).max(axis=1)
        weights = 0.01 + peaks.astype(float) ** 4
        priorities = weights / (1 - self._random.random(len(rows)))
        best = np.argsort(-priorities)[:_ROWS]
        priorities = np.concatenate([self._priorities, priorities[best]])
        kept = np.argsort(-priorities)[:_ROWS]
        self._rows = np.concatenate([self._rows, rows[best]])[kept]
        self._weights, self._priorities = np.concatenate([self._weights, weights[best]])[kept], priorities[kept]


def _along_rows(operation: np.ufunc, rows: NDArray) -> NDArray:
    """A reduction over the rows. NumPy is slow on short ones, so several are first taken as one."""
    together = int(np.gcd(len(rows), 64)) if rows.shape[1] < 256 else 1
    return np.asarray(operation.reduce(operation.reduce(rows.reshape(len(rows) // together, -1)).reshape(together, -1)))
