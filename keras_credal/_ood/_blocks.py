"""Groups dependent examples into blocks, which are held out together.

Examples are dependent if they are windows that share time steps, or if they are each other's
nearest neighbours. The neighbour graph of independent rows has one giant component, whereas that
of repeated measurements has a small one for each subject, even without a gap in the distances.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_credal._ood._groups import compute_group_means
from keras_credal._ood._records import compute_squared_distances

_NEIGHBOUR_COUNT = 3
"""The smallest for which the graph of independent rows is connected in two dimensions."""

_MAX_EDGE_RATIO = 1.5
"""The maximum squared length of an edge, relative to the longest edge from its target."""

_MIN_BLOCK_COUNT = 8
"""A component with more than the reciprocal of this fraction of the rows is not one subject."""

_CHUNK_SIZE = 256


def find_neighbour_blocks(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a block label for each row of `points`, from `embed_rows`."""
    singletons = np.arange(len(points))
    if len(points) <= _NEIGHBOUR_COUNT * _MIN_BLOCK_COUNT:
        return singletons
    neighbours = np.empty((len(points), _NEIGHBOUR_COUNT), int)
    lengths = np.empty(neighbours.shape)
    for start in range(0, len(points), _CHUNK_SIZE):
        chunk = singletons[start : start + _CHUNK_SIZE]
        distances = compute_squared_distances(points[chunk], points)
        nearest = chunk
        for rank in range(_NEIGHBOUR_COUNT):
            distances[chunk - start, nearest] = np.inf
            neighbours[chunk, rank] = nearest = distances.argmin(axis=1)
            lengths[chunk, rank] = distances[chunk - start, nearest]
    is_edge = lengths <= _MAX_EDGE_RATIO * lengths[neighbours, -1]
    blocks = _label_components(np.nonzero(is_edge)[0], neighbours[is_edge], len(points))
    sizes = np.bincount(blocks)[blocks]
    # A component that is most of a class is that class.
    is_block = (sizes > 1) & (2 * sizes <= np.bincount(labels)[labels])
    is_block &= sizes * _MIN_BLOCK_COUNT <= len(points)
    blocks = _label_components(singletons[is_block], _find_first(blocks)[is_block], len(points))
    # Rows that only share their categories still differ in the numeric columns.
    within = np.square(points - compute_group_means(points, blocks)[blocks]).mean(axis=0).sum()
    is_dependent = is_block.mean() > 0.5 and within < points.var(axis=0).sum() / 2
    return blocks if is_dependent else singletons


def find_overlap_blocks(shingles: np.ndarray) -> np.ndarray:
    """Returns a block label for each window, given its `(rows, k)` `hash_shingles`.

    A block is a whole recording, or a segment of it if there are too few recordings.
    """
    rows = np.arange(len(shingles))
    sources, targets = (
        np.repeat(rows, shingles.shape[1]),
        _find_first(shingles.ravel()) // shingles.shape[1],
    )
    targets = np.where(shingles.ravel() == 0, sources, targets)
    blocks = _label_components(sources, targets, len(rows))
    is_long = np.bincount(blocks)[blocks] * _MIN_BLOCK_COUNT > len(rows)
    earliest = targets.reshape(shingles.shape).min(axis=1)
    return _label_components(rows, np.where(is_long, earliest, _find_first(blocks)), len(rows))


def select_coarsest(partitions: list[np.ndarray]) -> np.ndarray:
    """Returns the partition with the fewest blocks, numbered in order of their first rows."""
    coarsest = min(partitions, key=lambda blocks: len(np.unique(blocks)))
    return np.unique_inverse(_find_first(coarsest)).inverse_indices


def _find_first(values: np.ndarray) -> np.ndarray:
    """Returns the index of the first occurrence of each value."""
    _, first, inverse, _ = np.unique_all(values)
    return first[inverse]


def _label_components(sources: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1])
