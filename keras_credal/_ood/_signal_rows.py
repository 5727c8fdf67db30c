"""A sample as each of a detector's signals reads it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_credal._ood._deduplication import deduplicate_rows
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._fitting import MAX_RANGE_EXAMPLES, mix_features
from keras_credal._ood._signal import DetectorSample, DistinctRows


class SignalRows(NamedTuple):
    """The distinct rows of the features, or the distinct examples of an input signal."""

    x: np.ndarray
    labels: np.ndarray
    indices: np.ndarray
    """For each distinct row of the sample, its index in `x`."""


class DetectorRows(NamedTuple):
    signals: list[SignalRows]
    extremes: list[np.ndarray]
    """The range check's statistics, for each distinct example."""
    repeats: np.ndarray
    distinct: tuple[DistinctRows, DistinctRows]
    """The selected rows of the features, and of the summary."""


def read_rows(
    detector: OODDetector,
    members: Sequence[np.ndarray],
    sample: DetectorSample,
    like: DetectorRows | None = None,
) -> DetectorRows:
    """Takes `(rows, width)` features from each of the detector's members. `like` fixes the rows."""
    rows, examples = like.distinct if like else deduplicate_rows(sample, detector, members[0])
    features = mix_features(detector, members)[rows.indices]
    signals = [
        SignalRows(features, rows.labels, np.arange(len(features)))
        if x.reads_features
        else SignalRows(
            sample.summary.signals[x.name][examples.indices], examples.labels, rows.ranks
        )
        for x in detector.distances
    ]
    indices = examples.indices[:MAX_RANGE_EXAMPLES]
    extremes = [x[indices] for x in sample.summary.extremes[: len(detector.ranges)]]
    return DetectorRows(signals, extremes, examples.repeats[:MAX_RANGE_EXAMPLES], (rows, examples))


def compute_signal_scores(detector: OODDetector, rows: DetectorRows) -> np.ndarray:
    """Returns `(rows, scores)`, before standardisation."""
    pairs = zip(detector.distances, rows.signals, strict=True)
    return np.hstack([np.hstack(signal.compute_scores(x.x))[x.indices] for signal, x in pairs])


def get_signal_indices(detector: OODDetector) -> np.ndarray:
    """Returns the index of the signal that computes each score."""
    return np.repeat(np.arange(len(detector.distances)), [x.num_scores for x in detector.distances])
