"""Robust column statistics, none of which is determined by a single row."""

from typing import NamedTuple

import numpy as np

from keras_credal._ood._groups import MIN_GROUP_SIZE

_SPARSE_BELOW = 50
"""A column with at most this many non-median values gives no reliable estimate of its range."""


class SortedColumns:
    """The sorted columns of `(rows, k)` values. Non-finite values count as missing."""

    def __init__(self, x: np.ndarray) -> None:
        is_finite = np.isfinite(x)
        self._sorted = np.sort(np.where(is_finite, x, np.nan).T, axis=1)
        self.counts = is_finite.sum(axis=0)
        self.centre = self.get_local_means(self.counts // 2)

    def get_local_means(self, indices: np.ndarray) -> np.ndarray:
        """Returns each column's mean of five sorted values around `indices`, or 0 if too few."""
        last = np.maximum(self.counts - MIN_GROUP_SIZE, 0)
        first = np.clip(indices.astype(int) - MIN_GROUP_SIZE // 2, 0, last)
        values = np.take_along_axis(
            self._sorted, first[:, None] + np.arange(MIN_GROUP_SIZE), axis=1
        )
        return np.where(self.counts >= MIN_GROUP_SIZE, values.mean(axis=1, dtype="float64"), 0)

    def get_range(self, skipped: np.ndarray) -> Range:
        """Returns the range that excludes `skipped` values at each end of each column."""
        margin = skipped + MIN_GROUP_SIZE // 2
        return Range(self.get_local_means(margin), self.get_local_means(self.counts - 1 - margin))

    def get_trimmed_range(self) -> Range:
        """Excludes up to four values at each end, so five similar rows are in distribution."""
        return self.get_range(np.minimum(self.counts // 20, MIN_GROUP_SIZE - 1))

    def get_medians(self) -> np.ndarray:
        """Returns each column's middle value, for comparisons. It must not be stored."""
        return np.take_along_axis(self._sorted, self.counts[:, None] // 2, axis=1)[:, 0]

    def is_sparse(self) -> np.ndarray:
        """Returns whether each column is nearly constant, as for rare words or categories."""
        others = self.counts - (self._sorted == self.get_medians()[:, None]).sum(axis=1)
        return others <= np.minimum(_SPARSE_BELOW, self.counts // 4)


class Range(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    @property
    def length(self) -> np.ndarray:
        return self.high - self.low
