"""Signals that measure the distance to prototypes, and the one that does so on the features."""

from collections.abc import Callable
from typing import Self

import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood import _prototypes
from keras_credal._ood._added_prototypes import add_prototypes
from keras_credal._ood._groups import MIN_GROUP_SIZE
from keras_credal._ood._minorities import find_minorities, find_rare_classes, measure_rare_values
from keras_credal._ood._prototypes import Metric, Prototypes, Size
from keras_credal._ood._signal import (
    SAMPLE_SIZE,
    DetectorLayout,
    DistanceSignal,
    DistinctRows,
    RecordLayer,
)

_LARGE_NETWORK_FRACTION = 0.08
"""Of a large network's weights. An ensemble of five holds six detectors, which then add 10%."""

_SMALL_NETWORK_FACTOR, _MIN_BUDGET, _MAX_SMALL_BUDGET = 4, 10_000, 180_000
"""A small network gets relatively more. The minimum fits a microcontroller."""

_SMALL_RANK, _RANK = 64, 128
"""The maximum number of directions. Doubling it improves detection by 1%."""

_PROTOTYPES_PER_DIRECTION = 8

_FOLD_COUNT, _HELD_OUT_COUNT = 5, 300
"""Folds are held out in turn, until this many examples have been."""

_RESERVED_COUNT = 400
"""A full sample has enough rows to exclude this many from the fit, which saves a second fit."""

_COARSE_GROUP_SIZE = 64
"""The rows for each prototype in the search for minorities. Smaller groups would fit, and so hide,
a part of a minority."""

_MAX_SEARCHED_COUNT = 3 * SAMPLE_SIZE // 2
"""The number of representative rows that are searched for minorities: a full sample's."""

_RARE_VALUE_OVERLAP = 0.1
"""Rows with a rare value differ in one column, so they overlap the others more than a cluster."""

_MAX_VALUES = 2**24
"""The limit on rows times width in one fit, which bounds memory for very many classes."""


class PrototypeSignal(RecordLayer[Prototypes], DistanceSignal):
    """The absolute and the relative squared distance to the nearest prototype."""

    num_scores = 2
    metric: Metric

    def __init__(self, layout: DetectorLayout, size: Size, name: str) -> None:
        super().__init__(_prototypes.make_unfitted(size), name)
        self.layout = layout
        self.size = size
        self.get_min_distance: Callable[[], Tensor] = lambda: 0.0
        self.budget_used = size.weights

    def compute_scores(self, x: Tensor) -> list[Tensor]:
        allow_missing = self.layout.allow_missing and not self.reads_features
        state = self.get_tensors()
        return _prototypes.compute_distances(state, x, ops, allow_missing, self.get_min_distance())

    def compute_masked_scores(
        self, x: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return _prototypes.compute_masked_distances(self.get_arrays(), x, labels)

    def fit_state(self, x: np.ndarray, rows: DistinctRows) -> np.ndarray:
        scores = np.full((len(rows.indices), 2), np.nan, "float32")
        if rows.is_representative.sum() < 2 * MIN_GROUP_SIZE:
            self.assign_record(_prototypes.make_unfitted(self.size))
            return scores
        is_selected = _select_rows(max(_MAX_VALUES // self.size.width, SAMPLE_SIZE), rows.labels)
        is_used = is_selected & rows.is_representative
        minorities = np.where(find_rare_classes(rows.labels, is_used), rows.labels, -1)
        metric = self.metric
        if rows.has_rare_values:
            metric = metric._replace(max_overlap=_RARE_VALUE_OVERLAP)
        if not metric.has_one_unit and all(len(shape) < 2 for shape in self.layout.member_inputs):
            metric = metric._replace(
                rare_magnitudes=measure_rare_values(x[rows.indices[is_selected]])
            )

        def fit_without(is_held_out: np.ndarray) -> Prototypes:
            mask = is_used & ~is_held_out
            state = _prototypes.fit_prototypes(
                self.size, x[rows.indices[mask]], rows.labels[mask], metric, minorities[mask]
            )
            held_out = np.flatnonzero(is_held_out)
            for start in range(0, len(held_out), _prototypes.BLOCK_SIZE):
                block = held_out[start : start + _prototypes.BLOCK_SIZE]
                scores[block] = np.hstack(
                    _prototypes.compute_distances(state, x[rows.indices[block]], np, True)
                )
            return state

        found = self._find_minorities(x, rows, is_used, metric)
        minorities = np.where(found >= 0, rows.labels.max() + 1 + found, minorities)
        is_used |= found >= 0
        if not self.reads_features:
            rows.subpopulations.extend(rows.ranks[found == i] for i in range(found.max() + 1))
        block_count = rows.blocks[rows.is_representative].max() + 1
        is_full = block_count > SAMPLE_SIZE - 2 * _RESERVED_COUNT
        self.assign_record(fit_without(is_full & (rows.blocks < _RESERVED_COUNT)))
        fold_count = min(_FOLD_COUNT, -(-_HELD_OUT_COUNT * _FOLD_COUNT // block_count))
        for fold in range(0 if is_full else fold_count):
            is_held_out = (rows.blocks % _FOLD_COUNT == fold) & (
                rows.blocks < 2 * _HELD_OUT_COUNT * _FOLD_COUNT
            )
            if is_held_out.any() and (is_used & ~is_held_out).sum() >= MIN_GROUP_SIZE:
                fit_without(is_held_out)
        return scores

    def _find_minorities(
        self, x: np.ndarray, rows: DistinctRows, is_used: np.ndarray, metric: Metric
    ) -> np.ndarray:
        """Returns each row's minority index or -1, from a coarse fit on the `is_used` rows."""
        labels = rows.labels[is_used]
        count = max(len(labels) // _COARSE_GROUP_SIZE, int(labels.max()) + 1)
        size = self.size._replace(prototypes=min(self.size.prototypes, count))
        state = _prototypes.fit_prototypes(size, x[rows.indices[is_used]], labels, metric)
        is_searched = ~rows.is_representative
        is_searched[:_MAX_SEARCHED_COUNT] = True
        searched = x[rows.indices[is_searched]]
        minorities = np.full(len(rows.indices), -1)
        minorities[is_searched] = find_minorities(
            *_prototypes.compute_residuals(state, searched),
            rows.is_representative[is_searched],
            [np.flatnonzero(np.isin(rows.ranks[is_searched], x)) for x in rows.subpopulations],
            max_count=self.size.prototypes // 4,
        )
        return minorities

    def extend_state(self, x: np.ndarray, labels: np.ndarray, median_score: float) -> None:
        self.assign_record(add_prototypes(self.get_arrays(), x, labels, median_score))


class FeatureDistance(PrototypeSignal):
    """Scores the members' features, whose low-variance directions are noise."""

    reads_features = True
    metric = Metric(ridge=4.0, has_one_unit=True)

    @classmethod
    def from_layout(cls, layout: DetectorLayout, budget: float) -> Self:
        return cls(layout, choose_size(layout, layout.width, budget), "features")


def compute_budget(layout: DetectorLayout) -> float:
    """Returns the number of weights that a detector may have."""
    small = min(max(_SMALL_NETWORK_FACTOR * layout.network_size, _MIN_BUDGET), _MAX_SMALL_BUDGET)
    return max(_LARGE_NETWORK_FRACTION * layout.network_size, small)


def choose_size(layout: DetectorLayout, width: int, budget: float) -> Size:
    """Reduces the rank and the number of prototypes together, until they fit `budget`."""
    is_large = _LARGE_NETWORK_FRACTION * layout.network_size >= compute_budget(layout)
    for rank in range(_RANK if is_large else _SMALL_RANK, 3, -4):
        count = _PROTOTYPES_PER_DIRECTION * max(rank, 2 * rank - width)  # More if `width` is small.
        size = Size(width, min(rank, width), max(count, 2 * layout.classes * rank // _RANK))
        if size.weights <= budget:
            break
    return size


def _select_rows(count: int, labels: np.ndarray) -> np.ndarray:
    """Selects the first `count` rows, with priority for one prototype's worth of every class."""
    order = np.argsort(labels, kind="stable")
    index_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    order = order[np.lexsort((order, np.minimum(index_in_class, MIN_GROUP_SIZE + 1)))]
    return np.argsort(order) < count
