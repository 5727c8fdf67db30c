"""Weights the signals for each model, by how well they would detect a class that it never saw.

Each training row is scored twice: as it is, and with its own class's prototypes and logit masked.
A score's weight is the Gini coefficient, `2 * AUROC - 1`, with which it separates the two.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from keras_credal._ood import _fusion
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._fitting import mix_features, pair_distances_with_values, select_random_rows
from keras_credal._ood._signal import SAMPLE_SIZE, DetectorSample, HeadOutputs

_MAX_LOGIT_ROWS, _MAX_LOGIT_VALUES = 1024, 2**20

_MIN_ROWS = 50
"""Fewer rows estimate the weights too poorly to improve on equal ones."""

_CONFIDENCE_GAIN = 2.0
"""Raises the confidence weights by this times the best distance's shortfall from a Gini of 1. Where
classes overlap, an unknown class lies between them, and masking overrates the distances."""

_MIN_RELATIVE_STEP = 0.05
"""Of a confidence score's median. Much smaller differences are rounding errors."""


def select_weighting_rows(sample: DetectorSample, num_classes: int) -> tuple[np.ndarray, int]:
    """Returns representative rows in random order, and how many of them need logits."""
    logit_count = int(np.clip(_MAX_LOGIT_VALUES // num_classes, 2 * _MIN_ROWS, _MAX_LOGIT_ROWS))
    return select_random_rows(sample)[:SAMPLE_SIZE], logit_count


def fit_weights(
    detector: OODDetector,
    members: Sequence[np.ndarray],
    midpoints: np.ndarray,
    sample: DetectorSample,
    rows: np.ndarray,
    is_multi_label: bool,
) -> None:
    """Fits the confidence signals and the weights, once the other signals are fitted.

    Args:
        detector: Is modified.
        members: The features of `rows`, from each of its members.
        midpoints: `(members, rows, classes)` logits of the first of those rows.
        sample: The training sample.
        rows: From `select_weighting_rows`.
        is_multi_label: Such a row keeps its other labels when one is masked, which shows nothing
            about the signals. All scores then get the same weight.
    """
    features, labels = mix_features(detector, members), sample.labels[rows]
    fusion, count = detector.fusion.get_arrays(), midpoints.shape[1]
    distance_count = len(fusion.medians)
    weighting = _fusion.make_equal_weights(
        distance_count, len(detector.weighting.get_arrays().medians)
    )
    if count >= _MIN_ROWS and midpoints.shape[-1] > 2:  # One remaining class has no boundary.
        outputs = HeadOutputs(features[:count], midpoints.mean(axis=0))
        pairs = [
            signal.compute_masked_scores(x, labels)
            for signal, x in pair_distances_with_values(detector, features, sample, rows)
        ]
        for signal in detector.confidences:
            signal.fit_state(outputs)
            pairs.append(signal.compute_masked_scores(outputs, labels[:count]))
        scores = [np.hstack([x[:count] for x in parts]) for parts in zip(*pairs, strict=True)]
        medians, high = np.quantile(scores[0][:, distance_count:], [0.5, 0.9], axis=0)
        steps = np.maximum(high - medians, _MIN_RELATIVE_STEP * np.abs(medians)).clip(min=0.1)
        weighting = weighting._replace(medians=medians, inverse_steps=1 / steps)
        known, unknown = (_fusion.standardize_signals(fusion, weighting, x) for x in scores)
        weights = compute_gini_coefficients(known, unknown).clip(min=0)
        weights[distance_count:] *= 1 + _CONFIDENCE_GAIN * (1 - weights[:distance_count].max())
        if is_multi_label:
            weights[:] = 1
        if weights.any():
            weighting = _fusion.fit_weighting(fusion, weighting, known, weights)
    detector.weighting.assign_record(weighting)


def extend_weights(
    detector: OODDetector, members: Sequence[np.ndarray], midpoints: np.ndarray
) -> None:
    """Raises the medians of the confidence scores to those of new training rows."""
    features = mix_features(detector, members)[: midpoints.shape[1]]
    outputs = HeadOutputs(features, midpoints.mean(axis=0))
    scores = np.hstack([signal.compute_host_scores(outputs) for signal in detector.confidences])
    weighting = detector.weighting.get_arrays()
    medians = np.maximum(weighting.medians, np.median(scores, axis=0))
    detector.weighting.assign_record(weighting._replace(medians=medians))


def compute_gini_coefficients(known: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Takes `(rows, k)` scores of equally many rows. Returns each column's `2 * AUROC - 1`."""
    ranks = rankdata(np.concatenate([known, unknown]), axis=0)
    return (ranks[len(known) :].mean(axis=0) - ranks[: len(known)].mean(axis=0)) / len(known)
