"""Selects the rows that a uniform sample would miss, by cheap statistics of the inputs."""

import numpy as np

from keras_credal._data._sample import rank_within_strata
from keras_credal._ood._minorities import MIN_MINORITY_SIZE
from keras_credal._ood._records import compute_squared_distances

_LANDMARK_COUNT = 64

_UNUSUAL_QUANTILE, _UNUSUAL_DEVIATION = 0.95, 5.0
"""A row is unusual above this quantile of the distances, or this many standard deviations in one
column. The second holds for any category of under 4%, however many of them there are."""


def select_unusual_rows(reference: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of at most `count` of `rows` that are far from every reference row.

    Args:
        reference: A uniform sample in random order. Its first rows serve as landmarks.
        rows: The candidates, in random order. Non-finite values count as missing.
        count: The maximum number of rows to select.
    """
    x = np.concatenate([reference, rows], dtype="float64")
    is_known = np.isfinite(x)
    x[~is_known] = 0
    x -= x.sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    x[~is_known] = 0
    x = (x / np.maximum(x.std(axis=0), 1e-20)).astype("float32")
    landmark_count = min(_LANDMARK_COUNT, len(reference) // 2 + 1)
    # The second nearest landmark, because one landmark can belong to a minority by chance.
    distances = compute_squared_distances(x, x[:landmark_count])
    distances[np.arange(len(x)), distances.argmin(axis=1)] = np.inf
    nearest, scores = distances.argmin(axis=1), distances.min(axis=1)
    threshold = max(np.quantile(scores[: len(reference)], _UNUSUAL_QUANTILE, method="lower"), 1e-9)
    is_unusual = (scores > threshold) | (np.abs(x).max(axis=1) > _UNUSUAL_DEVIATION)
    indices = len(reference) + np.flatnonzero(is_unusual[len(reference) :])
    residuals = x[indices] - x[nearest[indices]]
    directions = np.hstack([residuals, -residuals]).argmax(axis=1)
    octaves = np.log2(np.maximum(scores[indices] / threshold, 1)).astype(int)
    ranks = rank_within_strata(indices, octaves * 2 * x.shape[1] + directions)
    order = np.lexsort((-scores[indices], ranks > MIN_MINORITY_SIZE + 1))
    return indices[order[:count]] - len(reference)
