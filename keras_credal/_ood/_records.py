"""Clusters near-duplicate rows, such as repeated visits or jittered copies, into source records.

Near-duplicates leave a gap in the distances: a row's copies lie within some radius, and all other
rows lie well beyond it. Rows are linked at the largest radius for which most records have such a
gap. Without near-duplicates, that radius is below the median nearest-neighbour distance.
"""

import numpy as np

from keras_credal._ood._groups import MIN_GROUP_SIZE

_GAP_RATIO = 1.5
"""The minimum ratio of the distance between records to the radius. A lower one tolerates more
jitter, but merges more of the distinct rows."""

_MIN_RECORD_COUNT = 3 * MIN_GROUP_SIZE
"""Fewer clusters than this, or than two for each class, are modes of the distribution."""

_MIN_MODE_SIZE = 64
"""A tight cluster with more rows than this, and than that many records would have each, is a mode
too, such as the readings of an idle sensor."""

_PROBE_COUNT, _RADIUS_COUNT = 128, 96
"""The numbers of rows and of candidate radii with which the radius is estimated."""

_MAX_WIDTH, _BLOCK_SIZE, _MAX_COMPARED = 128, 256, 8192
"""Bound the cost of a row: its projected width, and the rows that it is compared with."""


def find_records(x: np.ndarray, labels: np.ndarray, has_one_unit: bool) -> np.ndarray:
    """Returns, for each row, the index of the first row of its source record.

    Args:
        x: Distinct rows in random order, in which non-finite values are missing.
        labels: The class of each row. A large sample is compared in partitions of whole classes.
        has_one_unit: Whether the columns have a common unit, and so need no scaling.
    """
    parents = np.arange(len(x))
    partition_count = -(-len(x) // _MAX_COMPARED)
    for partition in np.array_split(np.argsort(labels, kind="stable"), partition_count):
        if len(indices := np.sort(partition)) > _MIN_RECORD_COUNT:
            points = embed_rows(x[indices], has_one_unit)
            min_count = max(_MIN_RECORD_COUNT, 2 * len(np.unique(labels[indices])))
            parents[indices] = indices[_link_rows(points, _estimate_radius(points, min_count))]
    while (parents != parents[parents]).any():
        parents = parents[parents]
    is_mode = np.bincount(parents)[parents] > max(_MIN_MODE_SIZE, len(x) / _MIN_RECORD_COUNT)
    return np.where(is_mode, np.arange(len(x)), parents)


def compute_squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the `(len(x), len(y))` squared Euclidean distances."""
    distances = (-2 * x) @ y.T
    distances += np.einsum("ij,ij->i", y, y)
    distances += np.einsum("ij,ij->i", x, x)[:, None]
    return distances


def embed_rows(x: np.ndarray, has_one_unit: bool) -> np.ndarray:
    """Centres, scales and clips the columns, and projects wide rows on random directions."""
    known = np.where(np.isfinite(x), x, np.nan)
    head = np.sort(known[: 4 * _BLOCK_SIZE], axis=0)
    middle = np.isfinite(head).sum(axis=0, keepdims=True) // 2
    centred = np.nan_to_num(known - np.take_along_axis(head, middle, axis=0), copy=False)
    # The median of the non-zero deviations is 1 for an indicator, however rare it is.
    deviations = np.abs(centred[: len(head)])
    deviations = np.sort(deviations.reshape(-1, 1) if has_one_unit else deviations, axis=0)
    middle = len(deviations) - 1 - np.count_nonzero(deviations, axis=0, keepdims=True) // 2
    scale = np.take_along_axis(deviations, middle, axis=0)
    scale[scale < 1e-20] = 1
    points = np.arcsinh(centred / (5 * scale), dtype="float32")
    if (width := x.shape[1]) > _MAX_WIDTH:
        return points @ np.random.default_rng(0).standard_normal((width, _MAX_WIDTH), "float32")
    return points


def _estimate_radius(points: np.ndarray, min_record_count: int) -> float:
    """Returns the largest squared radius that leaves a gap and `min_record_count` records."""
    distances = np.sort(compute_squared_distances(points[:_PROBE_COUNT], points), axis=1)
    distances[:, 0] = 0
    radii = np.median(distances[:, len(points) // 2]) * np.geomspace(
        1e-6, 1, _RADIUS_COUNT, dtype="float32"
    )
    inner, outer = (
        np.array([np.searchsorted(row, ratio * radii, "right") for row in distances])
        for ratio in (1, _GAP_RATIO**2)
    )
    weights = 1 / np.maximum(inner, 1)  # Each record counts once, however many rows it has.
    is_valid = np.average(inner == outer, axis=0, weights=weights) >= 0.5
    is_valid &= len(points) * weights.mean(axis=0) >= min_record_count
    if not is_valid.any():
        return 0.0
    index = np.flatnonzero(is_valid)[-1]
    # If most records have no copy, the gap is just the empty space around each row.
    has_copies = np.average(inner[:, index] > 1, weights=weights[:, index]) > 0.5
    return float(radii[index] if has_copies else radii[index] / 4)


def _link_rows(points: np.ndarray, squared_radius: float) -> np.ndarray:
    """Returns the first row within the radius of each row. Unlike single linkage, this does not
    join a dense region into one record, because chains of decreasing random indices are short."""
    parents = np.arange(len(points))
    for start in range(0, len(points) if squared_radius else 0, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        is_near = compute_squared_distances(points[block], points[: block.stop]) <= squared_radius
        np.fill_diagonal(is_near[:, start:], True)
        parents[block] = is_near.argmax(axis=1)
    return parents
