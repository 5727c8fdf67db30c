"""Updates a fitted detector for further rows, without the rows that it was fitted on."""

from collections.abc import Sequence

import numpy as np

from keras_credal._ood import _fusion
from keras_credal._ood._added_prototypes import (
    apply_whitening,
    compute_pairwise_distances,
    whiten_rows,
)
from keras_credal._ood._coverage import HIGH_SCORE, TAIL_RATE, compute_coverage, is_rate_above
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._distance import PrototypeSignal
from keras_credal._ood._extended_limits import extend_limits
from keras_credal._ood._fitting import fit_detectors
from keras_credal._ood._groups import MIN_GROUP_SIZE
from keras_credal._ood._signal import DetectorSample, Signal
from keras_credal._ood._signal_rows import (
    DetectorRows,
    compute_signal_scores,
    get_signal_indices,
    read_rows,
)

type MemberFeatures = Sequence[Sequence[np.ndarray]]
"""For each detector, `(rows, width)` from each of its members."""


def update_detectors(
    detectors: Sequence[OODDetector],
    current: tuple[MemberFeatures, DetectorSample],
    previous: tuple[MemberFeatures, DetectorSample] | None,
) -> list[bool]:
    """Refits each detector if that forgets nothing, and otherwise extends it.

    Args:
        detectors: They have the same member inputs.
        current: The sample, from the current weights.
        previous: The same rows from the weights that the detectors were fitted for, if known.

    Returns:
        For each detector, whether it was extended.
    """
    features, sample = current
    is_extended = []
    for index, detector in enumerate(detectors):
        rows = read_rows(detector, features[index], sample)
        previous_rows = (
            read_rows(detector, previous[0][index], previous[1], rows) if previous else None
        )
        coverage = compute_coverage(detector, previous_rows or rows, previous_rows is not None)
        is_extended.append(not coverage.is_complete)
        if not coverage.is_complete:
            _compensate_drift(detector, rows, previous_rows, coverage.is_representative)
            extend_detector(detector, rows)
    if refitted := [index for index, flag in enumerate(is_extended) if not flag]:
        fit_detectors([detectors[i] for i in refitted], [features[i] for i in refitted], sample)
    return is_extended


def extend_detector(detector: OODDetector, rows: DetectorRows) -> None:
    """Widens the range limits, and extends each signal to the rows that it scores high."""
    if len(rows.repeats) < MIN_GROUP_SIZE:
        return
    if (layer := detector.range_check) is not None:
        limits = extend_limits(layer.get_arrays(), detector.ranges, rows.extremes, rows.repeats)
        layer.assign_record(limits)
    fusion, signal_indices = detector.fusion.get_arrays(), get_signal_indices(detector)
    standardized = _fusion.standardize_scores(fusion, compute_signal_scores(detector, rows))
    for index, (x, labels, indices) in enumerate(rows.signals):
        scores = np.zeros(len(x))
        scores[indices] = standardized[:, signal_indices == index].max(axis=1)
        signal, is_new = detector.distances[index], scores > HIGH_SCORE
        if np.median(scores) > 1:  # If most rows are new, so are those just below the threshold.
            is_new = scores > 1
        elif not is_rate_above(is_new, TAIL_RATE):
            is_new[is_new] = _find_clustered_rows(signal, x[is_new])
        if is_new.any():
            signal.extend_state(
                x[is_new], labels[is_new], fusion.medians[signal_indices == index][0]
            )
    is_selected = np.ones(len(signal_indices), bool)
    scores = compute_signal_scores(detector, rows)
    detector.fusion.assign_record(_fusion.rescale_fusion(fusion, scores, is_selected))


def _find_clustered_rows(signal: Signal, x: np.ndarray) -> np.ndarray:
    """Selects the outliers that have five others nearer than any prototype, unlike a tail's."""
    if not isinstance(signal, PrototypeSignal) or len(x) <= MIN_GROUP_SIZE:
        return np.zeros(len(x), bool)
    y = whiten_rows(signal.get_arrays(), x)
    radii = np.sort(compute_pairwise_distances(y, y), axis=1)[:, MIN_GROUP_SIZE]
    return radii < np.ravel(signal.compute_scores(x)[0])


def _compensate_drift(
    detector: OODDetector,
    rows: DetectorRows,
    previous: DetectorRows | None,
    is_representative: bool,
) -> None:
    """Rescales the scores by as much as training has raised those of the earlier rows.

    A representative sample shows that increase. Any other shows only how far rows have moved, and
    the triangle inequality then bounds the increase. If neither is known, all of the new rows'
    excess counts as drift.
    """
    fusion, signal_indices = detector.fusion.get_arrays(), get_signal_indices(detector)
    if previous is None or is_representative:
        is_selected = np.array([signal.reads_features for signal in detector.distances])
        if previous is not None:
            pairs = zip(rows.signals, previous.signals, strict=True)
            is_selected = np.array([not np.array_equal(a.x, b.x, True) for a, b in pairs])
        scores = compute_signal_scores(detector, rows)
        fusion = _fusion.rescale_fusion(fusion, scores, is_selected[signal_indices])
        detector.fusion.assign_record(fusion)
        return
    medians, inverse_steps = fusion.medians.copy(), fusion.inverse_steps.copy()
    for index, signal in enumerate(detector.distances):
        if not isinstance(signal, PrototypeSignal):
            continue
        state = signal.get_arrays()
        # Without clipping, which would hide the movement of rows far from the earlier ones.
        movement = np.nan_to_num(rows.signals[index].x - previous.signals[index].x) * state.scale
        shift = np.square(apply_whitening(state, movement), dtype="float64").mean()
        distance, novelty = np.flatnonzero(signal_indices == index)
        radius = max(medians[distance], 1 / inverse_steps[distance])
        growth = (1 + np.sqrt(shift / radius)) ** 2
        medians[distance] += (growth - 1) * radius
        medians[novelty] += (1 - medians[novelty]) * (1 - 1 / growth)
        inverse_steps[[distance, novelty]] /= growth
    detector.fusion.assign_record(_fusion.limit_steps(fusion, medians, inverse_steps))
