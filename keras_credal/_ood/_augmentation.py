"""Relaxes a detector that was fitted on augmented rows, so that it accepts clean ones.

Noise, blur and interpolation change the filter responses by many standard deviations, in either
direction. That signal is therefore bounded: it still ranks rows, and flags only white noise.
"""

import numpy as np

from keras_credal._ood import _fusion, _prototypes
from keras_credal._ood._added_prototypes import decode_balls, is_fitted
from keras_credal._ood._columns import SortedColumns
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._filter_responses import (
    FilterResponseDistance,
    compute_noise_responses,
    count_filter_responses,
)
from keras_credal._ood._groups import MIN_GROUP_SIZE
from keras_credal._ood._range_check import compute_normalized_deviations
from keras_credal._ood._signal import NEAR_ZERO
from keras_credal._ood._signal_rows import DetectorRows, compute_signal_scores, get_signal_indices

_BOUNDED_SCORE = 0.5
"""The most that responses below those of white noise add to the fused score."""

_NOISE_SCORE = 8 * _fusion.FAR
"""What white noise in every channel adds to the fused score."""

_SATURATION = 6.0
"""The deviation of a response, in standard deviations, at which its score levels off."""

_NOISE_SLOPE = 6.0
"""Per unit of log response. The score of noise rises within a factor of 1.4 of its threshold."""

_SIZE_DIVISOR = 16.0
"""Jitter raises a quiet channel's range. Larger divisors would accept inputs divided by 255."""


def compute_outlier_rate(detector: OODDetector, rows: DetectorRows) -> float:
    """Returns an upper bound: the sum of the signals' rate and the range check's."""
    scores = compute_signal_scores(detector, rows)
    rate = np.mean(_fusion.compute_plain_score(detector.fusion.get_arrays(), scores) > _fusion.FAR)
    if detector.range_check is not None:
        limits = detector.range_check.get_arrays()
        rate += np.mean((compute_normalized_deviations(limits, rows.extremes, np) > 1).any(axis=1))
    return float(rate)


def relax_detector(
    detector: OODDetector, rows: DetectorRows, clean_rows: DetectorRows, is_extended: bool
) -> None:
    """Bounds the filter responses' score, and rescales the other scores to `clean_rows`.

    Args:
        detector: Fitted on `rows`, or extended to them.
        rows: The training sample.
        clean_rows: Inputs without augmentation, or an estimate of them.
        is_extended: Whether the detector also holds rows that are not in the sample.
    """
    if len(rows.repeats) < 2 * MIN_GROUP_SIZE:
        return
    _lower_size_limits(detector, rows)
    fusion, signal_indices = detector.fusion.get_arrays(), get_signal_indices(detector)
    is_selected = np.ones(len(signal_indices), bool)
    for index, signal in enumerate(detector.distances):
        if not isinstance(signal, FilterResponseDistance) or not is_fitted(signal.get_arrays()):
            continue
        columns = np.flatnonzero(signal_indices == index)
        is_selected[columns] = False
        if fusion.inverse_steps[columns[1]] < 2 * NEAR_ZERO:  # An earlier fit has bounded it.
            continue
        thresholds = _compute_noise_thresholds(signal, rows.signals[index].x, rows, is_extended)
        signal.assign_record(_fit_bounded_state(signal.size, rows.signals[index].x, thresholds))
        medians, inverse_steps = fusion.medians.copy(), fusion.inverse_steps.copy()
        medians[columns] = 0
        inverse_steps[columns] = _BOUNDED_SCORE / fusion.gain, NEAR_ZERO
        fusion = fusion._replace(medians=medians, inverse_steps=inverse_steps)
    scores = compute_signal_scores(detector, clean_rows)
    detector.fusion.assign_record(_fusion.rescale_fusion(fusion, scores, is_selected))


def _lower_size_limits(detector: OODDetector, rows: DetectorRows) -> None:
    """Lowers the minimum peak-to-peak range of each channel. A range of 0 stays outside it."""
    if detector.range_check is None:
        return
    anchors, slopes = map(np.copy, detector.range_check.get_arrays())
    end = 0
    for (kind, levels, sizes), x in zip(detector.ranges, rows.extremes, strict=True):
        end += 2 * (levels + sizes)
        if kind == "grid":
            part = slice(end - sizes, end)
            # Relative to the rows, so that repeated fits do not lower it further.
            anchor = SortedColumns(x[:, levels:]).get_trimmed_range().low / _SIZE_DIVISOR
            is_lowered = (anchor > 0) & (anchor < anchors[part])
            factors = np.divide(anchor, anchors[part], out=np.ones(sizes), where=is_lowered)
            anchors[part] *= factors
            slopes[part] /= factors
    detector.range_check.assign_record([anchors, slopes])


def _compute_noise_thresholds(
    signal: FilterResponseDistance, x: np.ndarray, rows: DetectorRows, is_extended: bool
) -> np.ndarray:
    """Returns a threshold for each channel's highest frequency, and NaN for other responses.

    It is half the response to uniform noise over the channel's range, unless familiar rows come
    near that.
    """
    noise = []
    for shape, extremes in zip(signal.layout.member_inputs, rows.extremes, strict=False):
        if count_filter_responses(shape):
            columns = SortedColumns(extremes)
            highs = columns.get_range(columns.counts // 10).high
            # With missing values, the statistics are magnitudes, and then their maximum.
            ranges = highs[:-1] if signal.layout.allow_missing else highs[len(highs) // 2 :]
            noise.append(compute_noise_responses(ranges, shape))
    highest = SortedColumns(x).get_trimmed_range().high
    if is_extended:
        state = signal.get_arrays()
        centres = decode_balls(state).centres
        matrix = state.rest * np.eye(x.shape[1]) + state.basis * state.gains @ state.basis.T
        scaled = np.clip(centres @ np.linalg.pinv(matrix), -0.999, 0.999).max(axis=0)
        highest = np.maximum(highest, state.origin + np.arctanh(scaled) / state.scale + np.log(2))
    return np.maximum(np.concatenate(noise) - np.log(2), highest + 2 / _NOISE_SLOPE)


def _fit_bounded_state(
    size: _prototypes.Size, x: np.ndarray, thresholds: np.ndarray
) -> _prototypes.Prototypes:
    """Returns a state with one prototype, whose clipping does the rest.

    A response with a threshold is clipped to -1 below it, where the prototype is, and to 1 above.
    The other responses add at most 1 to the distance.
    """
    has_threshold, columns = ~np.isnan(thresholds), SortedColumns(x)
    deviations = np.maximum(columns.get_range(columns.counts // 6).length / 2, 0.01)
    bounded_gain = np.sqrt(1 / np.mean(~has_threshold))
    noise_gain = np.sqrt(_NOISE_SCORE / _BOUNDED_SCORE / 4 / np.mean(has_threshold))
    # The basis is of coordinate axes, first those with a threshold.
    axes = np.argsort(~has_threshold, kind="stable")[: size.rank]
    gains = np.where(has_threshold, noise_gain, bounded_gain)[axes]
    state = _prototypes.make_unfitted(size)
    state.origin[:] = np.where(has_threshold, thresholds, columns.centre)
    state.scale[:] = np.where(has_threshold, _NOISE_SLOPE, 1 / (_SATURATION * deviations))
    state.basis[axes, np.arange(size.rank)] = 1
    state.rest[...] = bounded_gain if size.rank < size.width else 0
    state.gains[: size.rank] = gains - state.rest
    state.kernel[: size.rank, 0] = -2 * gains**2 * has_threshold[axes] / size.width
    state.bias[:] = _prototypes.UNUSED_BIAS
    state.bias[0] = state.padding[0] - noise_gain**2 * np.mean(has_threshold)
    return state
