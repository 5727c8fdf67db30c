"""Fits detectors on a training sample."""

from collections.abc import Sequence

import numpy as np

from keras_credal._backend import to_numpy
from keras_credal._ood import _fusion, _range_check
from keras_credal._ood._deduplication import deduplicate_rows
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._groups import MIN_GROUP_SIZE
from keras_credal._ood._signal import (
    SAMPLE_SIZE,
    DetectorSample,
    DistanceSignal,
)

MAX_RANGE_EXAMPLES = 2 * SAMPLE_SIZE

_MIN_DISTINCT_FRACTION = 0.9
"""Below this, a few records that have no prototype of their own can be many of the rows."""

_MAX_SCORED_ROWS = 1024


def get_min_rows_per_class(num_classes: int) -> int:
    """Returns the number of rows that the sample needs of each class, rare ones included."""
    return int(np.clip(SAMPLE_SIZE // 2 // num_classes, 8, 64))


def fit_detectors(
    detectors: Sequence[OODDetector],
    features: Sequence[Sequence[np.ndarray]],
    sample: DetectorSample,
) -> None:
    """Fits the detectors on a sample. It replaces their state.

    Args:
        detectors: They have the same member inputs. The sample's summary is the first one's.
        features: For each detector, `(rows, width)` from each of its members.
        sample: Repeated examples and near-duplicates count once.
    """
    rows, examples = deduplicate_rows(sample, detectors[0], features[0][0])
    extremes = [x[examples.indices[:MAX_RANGE_EXAMPLES]] for x in sample.summary.extremes]
    repeats = examples.repeats[:MAX_RANGE_EXAMPLES]
    limits = _range_check.make_unfitted(detectors[0].ranges)
    if extremes and len(examples.indices) >= MIN_GROUP_SIZE:
        limits = _range_check.fit_limits(detectors[0].ranges, extremes, repeats)
    fitted: dict[
        object, tuple[DistanceSignal, np.ndarray]
    ] = {}  # Equal input signals are fitted once.
    for detector, members in zip(detectors, features, strict=True):
        if detector.member_mask is not None:
            columns = np.arange(detector.layout.width) % len(members)
            detector.member_mask.assign(np.eye(len(members))[:, columns])
        scores = {}
        for signal in sorted(detector.distances, key=lambda signal: signal.reads_features):
            if signal.reads_features:
                scores[signal.name] = signal.fit_state(mix_features(detector, members), rows)
                continue
            if (key := (signal.name, *(tuple(x.shape) for x in signal.weights))) not in fitted:
                fitted[key] = (
                    signal,
                    signal.fit_state(sample.summary.signals[signal.name], examples),
                )
            signal.set_weights(fitted[key][0].get_weights())
            scores[signal.name] = fitted[key][1][rows.ranks]
        if detector.range_check is not None:
            size = detector.range_check.weights[0].shape[0]
            detector.range_check.assign_record([values[:size] for values in limits])
        held_out_scores = np.hstack([scores[signal.name] for signal in detector.distances])
        fusion = _fusion.fit_fusion(held_out_scores[rows.is_representative])
        if len(rows.indices) < _MIN_DISTINCT_FRACTION * len(sample.labels):
            fusion = _fusion.cover_rows(fusion, _score_rows(detector, members, sample))
        detector.fusion.assign_record(fusion)


def _score_rows(
    detector: OODDetector, members: Sequence[np.ndarray], sample: DetectorSample
) -> np.ndarray:
    """Returns the distances of random representative rows, duplicates included."""
    rows = select_random_rows(sample)[:_MAX_SCORED_ROWS]
    features = mix_features(detector, [x[rows] for x in members])
    pairs = pair_distances_with_values(detector, features, sample, rows)
    return np.hstack([signal.compute_host_scores(x) for signal, x in pairs])


def pair_distances_with_values(
    detector: OODDetector, features: np.ndarray, sample: DetectorSample, rows: np.ndarray
) -> list[tuple[DistanceSignal, np.ndarray]]:
    """Returns each distance signal with what it reads of `rows`, whose `features` are given."""
    inputs = {key: x[sample.example_indices[rows]] for key, x in sample.summary.signals.items()}
    return [(signal, inputs.get(signal.name, features)) for signal in detector.distances]


def select_random_rows(sample: DetectorSample) -> np.ndarray:
    """Returns the indices of the representative rows, in random order."""
    rows = np.arange(len(sample.labels))
    rows = rows if sample.is_representative is None else rows[sample.is_representative]
    return np.random.default_rng(0).permutation(rows)


def mix_features(detector: OODDetector, members: Sequence[np.ndarray]) -> np.ndarray:
    """Takes each column from one member. That detects more than one member's, at the same cost."""
    if detector.member_mask is None:
        return members[0]
    pairs = zip(members, to_numpy(detector.member_mask), strict=True)
    return np.asarray(sum(x * mask for x, mask in pairs))
