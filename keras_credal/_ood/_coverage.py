"""Tests whether a sample represents the rows that a detector's prototypes were fitted on."""

from typing import NamedTuple

import numpy as np
import scipy.stats

from keras_credal._ood._added_prototypes import (
    compute_pairwise_distances,
    decode_balls,
    is_fitted,
    whiten_rows,
)
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._distance import PrototypeSignal
from keras_credal._ood._prototypes import Prototypes
from keras_credal._ood._signal import NEAR_ZERO, SAMPLE_SIZE, DistinctRows
from keras_credal._ood._signal_rows import DetectorRows, get_signal_indices

HIGH_SCORE = 2.5
"""A standardised score above this exceeds 99% of in-distribution rows."""

TAIL_RATE = 0.02
"""The fraction of in-distribution rows for which either of a signal's scores is high."""

_SIGNIFICANCE = 1e-3

_MIN_OCCUPANCY = 0.75
"""Prototypes have nearly equal masses, so this approximates the covered fraction of the data."""

_MAX_VACANCY = 0.01
"""A smaller missing cluster is detected only by its gaps."""

_MAX_ROWS = 2 * SAMPLE_SIZE


class _Match(NamedTuple):
    gaps: np.ndarray
    """Each prototype's standardised distance to the rows. It is small for its own rows."""
    occupancy: float
    """The fraction of prototypes that are the nearest of some inlier."""
    inlier_count: int
    vacancy: float
    """The fraction that are unoccupied along with their two neighbours, as in a missing cluster."""


_EXACT_MATCH = _Match(np.zeros(1), 1, 0, 0)


class Coverage(NamedTuple):
    is_complete: bool
    """Whether the rows cover every prototype, so that a refit on them forgets nothing."""
    is_representative: bool
    """Whether most rows are familiar, and spread over the prototypes as a random sample is."""


def compute_coverage(detector: OODDetector, rows: DetectorRows, is_current: bool) -> Coverage:
    """Compares `rows` with the prototypes of each signal.

    Args:
        detector: An unfitted one is covered by any rows.
        rows: The sample.
        is_current: Whether the features are from the weights that the detector was fitted for.
            If not, they are compared only if there is no input signal.
    """
    fusion, signal_indices = detector.fusion.get_arrays(), get_signal_indices(detector)
    fitted = {
        index: signal
        for index, signal in enumerate(detector.distances)
        if isinstance(signal, PrototypeSignal) and is_fitted(signal.get_arrays())
    }
    has_inputs = not all(signal.reads_features for signal in fitted.values())
    has_all_classes = len(np.unique(rows.distinct[0].labels)) >= detector.layout.classes
    is_complete = is_representative = True
    for index, signal in fitted.items():
        is_secondary = signal.reads_features and has_inputs
        if is_secondary and not is_current:
            continue
        x = rows.signals[index].x
        column = np.searchsorted(signal_indices, index)
        scale = fusion.medians[column], 1 / fusion.inverse_steps[column]
        match = _match_prototypes(signal.get_arrays(), x, *scale)
        if not is_secondary:
            expected_occupancy = 1 - (1 - 1 / len(match.gaps)) ** match.inlier_count
            is_representative &= match.inlier_count >= min(len(x), _MAX_ROWS) / 2
            is_representative &= match.occupancy >= _MIN_OCCUPANCY * expected_occupancy
        elif has_all_classes:
            # After an extension, these prototypes lag behind the weights, so some are empty.
            match = match._replace(occupancy=1, vacancy=0)
        is_complete &= match.occupancy >= _MIN_OCCUPANCY**2
        if is_complete and not _is_match_expected(match, _EXACT_MATCH):
            # A mean of discrete rows can be far from all of them, as a refit then shows too.
            state = _compute_refitted_state(
                signal, x, rows.distinct[0 if signal.reads_features else 1]
            )
            is_complete = is_fitted(state) and _is_match_expected(
                match, _match_prototypes(state, x, *scale)
            )
    return Coverage(is_complete, bool(is_representative))


def _compute_refitted_state(
    signal: PrototypeSignal, x: np.ndarray, rows: DistinctRows
) -> Prototypes:
    state = signal.get_weights()
    try:
        signal.fit_state(x, rows._replace(indices=np.arange(len(x))))
        return Prototypes(*map(np.copy, signal.get_arrays()))
    finally:
        signal.set_weights(state)


def _is_match_expected(match: _Match, reference: _Match) -> bool:
    """Whether no part of the data is missing, allowing for twice the mismatch of `reference`."""
    return bool(
        match.gaps.max() <= max(HIGH_SCORE, 2 * reference.gaps.max())
        and np.sum(match.gaps > HIGH_SCORE) <= 2 * np.sum(reference.gaps > 1)
        and match.vacancy <= _MAX_VACANCY + 2 * reference.vacancy
        and match.occupancy >= _MIN_OCCUPANCY * reference.occupancy
    )


def _match_prototypes(state: Prototypes, x: np.ndarray, median: float, step: float) -> _Match:
    """`median` and `step` standardise the distances."""
    centres, offsets = decode_balls(state)
    y = whiten_rows(state, x[:_MAX_ROWS])
    distances = compute_pairwise_distances(y, centres) - offsets
    scores = distances.min(axis=1)
    is_inlier = scores <= median + HIGH_SCORE * step
    # In many dimensions, prototypes near the mean are the nearest of most rows, but not in angle.
    directions = centres / (np.linalg.norm(centres, axis=1, keepdims=True) + NEAR_ZERO)
    is_empty = np.ones(len(centres), bool)
    is_empty[distances[is_inlier].argmin(axis=1)] = False
    is_empty[(y[is_inlier] @ directions.T).argmax(axis=1)] = False
    neighbours = np.argsort(-directions @ directions.T, axis=1)[:, :3]
    vacancy = float(is_empty[neighbours].all(axis=1).mean())
    # A prototype of tail rows is far from its own rows. Many outliers are new data instead.
    has_new_rows = is_rate_above(~is_inlier, TAIL_RATE)
    baselines = median if has_new_rows else np.maximum(scores, median)[:, None]
    spacings = compute_pairwise_distances(centres, centres)
    np.fill_diagonal(spacings, np.inf)
    # An ordinary prototype may lie between two clusters. An added one has a larger offset.
    spacing = np.where((offsets <= median) & (len(centres) > 1), spacings.min(axis=1), 0)
    gaps = ((distances - baselines).min(axis=0) - spacing) / step
    return _Match(gaps, float(1 - is_empty.mean()), int(is_inlier.sum()), vacancy)


def is_rate_above(is_flagged: np.ndarray, rate: float) -> bool:
    """A one-sided binomial test of whether rows are flagged more often than `rate`."""
    return bool(scipy.stats.binom.sf(is_flagged.sum() - 1, len(is_flagged), rate) < _SIGNIFICANCE)
