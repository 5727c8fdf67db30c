"""Finds the subpopulations of the training rows that a first fit scores as unusual.

Candidates are rare classes, rare values of a column, and clusters of residuals. Each minority then
gets prototypes of its own, with an offset that gives its rows ordinary scores.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_credal._ood._columns import SortedColumns
from keras_credal._ood._groups import MIN_GROUP_SIZE

MIN_MINORITY_SIZE = 2 * MIN_GROUP_SIZE
"""Half of the 20 rows that must be familiar, because some of those are not sampled or found."""

RARE_FRACTION = 0.05
"""A column's value is rare if at most this fraction of the rows have it."""

_MAX_UNSEEN_FRACTION = 0.005
"""If more of the new rows will have a value that training rows lack, such values are ordinary."""

_HIGH_QUANTILE = 0.8
"""Rows above this quantile score high. A minority has twice the overall rate of such rows."""

_MAX_CANDIDATE_COUNT, _MAX_SEED_COUNT = 1024, 48
"""The numbers of high-scoring rows that are clustered, and of clusters that are tested."""


def find_rare_classes(labels: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Returns whether each row's class is under a quarter of the size of a typical row's class."""
    sizes = np.bincount(labels, is_counted)[labels]
    return np.asarray(sizes < np.median(sizes) / 4)


def measure_rare_values(table: np.ndarray) -> np.ndarray | None:
    """Returns the size of each nearly constant column's deviations as a power of 2, and else 0.

    Returns `None` if typical rows have several rare values, as in a bag of words.
    """
    deviations = table - SortedColumns(table).get_medians()
    deviations = np.nan_to_num(np.abs(deviations, out=deviations), copy=False, posinf=0)
    counts = np.count_nonzero(deviations, axis=0)
    is_rare = (counts > 1) & (counts <= RARE_FRACTION * len(table))
    if not 0 < counts[is_rare].sum() <= 2 * len(table):
        return None
    means = deviations.sum(axis=0, dtype="float64") / np.maximum(counts, 1)
    # The fraction of values that occur once estimates that of unseen values (Good and Turing).
    if np.sum(counts == 1) > _MAX_UNSEEN_FRACTION * len(table):
        means[counts <= 1] = np.median(means[is_rare])
        is_rare |= counts <= 1
    return np.ldexp(1.0 * is_rare, np.frexp(means)[1])


def list_rare_values(table: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the indices of the non-modal rows of each column that is nearly constant."""
    table = np.where(np.isnan(table), np.inf, table).T  # A missing value is a category.
    middle = table.shape[1] // 2
    is_non_modal = table != np.sort(table, axis=1)[:, [middle]]
    counts = is_non_modal.sum(axis=1)
    max_size = min(max(RARE_FRACTION * table.shape[1], 4 * MIN_MINORITY_SIZE), middle / 2)
    return map(np.flatnonzero, is_non_modal[(counts >= MIN_MINORITY_SIZE) & (counts <= max_size)])


def find_minorities(
    scores: np.ndarray,
    residuals: np.ndarray,
    is_representative: np.ndarray,
    subpopulations: Sequence[np.ndarray],
    max_count: int,
) -> np.ndarray:
    """Returns each row's minority index, or -1.

    Args:
        scores: The `(rows, k)` scores from a first fit.
        residuals: Each whitened row minus its nearest prototype.
        is_representative: Marks the rows from which quantiles are estimated.
        subpopulations: The row indices of each known candidate.
        max_count: The maximum number of minorities. Those with the highest scores are kept.
    """
    median, high = np.quantile(scores[is_representative], [0.5, _HIGH_QUANTILE], axis=0)
    excess = np.max((scores - high) / np.maximum(high - median, 1e-6), axis=1)
    threshold = np.quantile(excess[is_representative], _HIGH_QUANTILE)
    is_high = excess > threshold
    found = [x for x in subpopulations if is_high[x].sum() > 2 * (1 - _HIGH_QUANTILE) * len(x)]
    found.sort(key=lambda indices: -np.median(excess[indices]))
    minorities, count = np.full(len(scores), -1), 0

    def add_minorities(groups: Sequence[np.ndarray] | Iterator[np.ndarray]) -> None:
        nonlocal count
        for indices in groups:
            unassigned = indices[minorities[indices] < 0]
            if count < max_count and len(unassigned) >= MIN_MINORITY_SIZE:
                minorities[unassigned] = count
                count += 1

    add_minorities(found)
    candidates = np.flatnonzero(is_high & (minorities < 0))
    candidates = candidates[np.argsort(-excess[candidates])[:_MAX_CANDIDATE_COUNT]]
    add_minorities(_list_residual_clusters(residuals, candidates))
    return minorities


def _list_residual_clusters(residuals: np.ndarray, candidates: np.ndarray) -> Iterator[np.ndarray]:
    """Yields groups of rows whose residuals share a direction, and form a mode along it.

    The tail of a distribution also has such directions, but its density only decreases. A
    group must also be compact: a region around scattered outliers would cover unknown inputs.
    """
    if len(candidates) < MIN_MINORITY_SIZE:
        return
    points = residuals[candidates]
    directions = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-20)
    # A row's nearest neighbours by inner product are the most extreme rows in its direction.
    products = directions @ points.T
    neighbours = np.argpartition(-products, MIN_MINORITY_SIZE - 1, axis=1)[:, :MIN_MINORITY_SIZE]
    strengths = np.take_along_axis(products, neighbours, axis=1).min(axis=1)
    typical_scatter = np.median(np.einsum("ij,ij->i", residuals, residuals))
    is_visited = np.zeros(len(residuals), bool)
    for _ in range(_MAX_SEED_COUNT):
        strengths[is_visited[candidates]] = 0
        if strengths[seed := strengths.argmax()] <= 0:
            return
        members = candidates[neighbours[seed]]
        is_visited[members] = is_visited[candidates[seed]] = True
        for _ in range(3):  # Mean shift.
            centre = residuals[members].mean(axis=0)
            positions = residuals @ centre / max(centre @ centre, 1e-20)
            members = np.flatnonzero(positions > 0.5)
            if len(members) > max(RARE_FRACTION * len(residuals), 4 * MIN_MINORITY_SIZE):
                break
        else:
            is_visited[members] = True
            is_mode = 2 * np.sum(np.abs(positions - 0.45) < 0.15) <= len(members)
            scatter = np.square(residuals[members] - centre).sum(axis=1).mean()
            if is_mode and scatter <= 2 * typical_scatter + centre @ centre / 8:
                yield members
