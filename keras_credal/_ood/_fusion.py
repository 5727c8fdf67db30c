"""Fuses the signals' scores into one OOD score.

Each score is standardised on held-out training rows: 0 at their median, and 1 (one *step*) at their
90th percentile. The distances' excesses over their medians are summed, and the sum is standardised
again. That plain sum and the range check decide whether a row is an outlier. For ranking, a
`Weighting` adds the confidence signals and weights each score. It flags no row.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood._signal import NEAR_ZERO, Namespace, multiply_last_axis

FAR = 3.0
"""The plain sum above which a row is an outlier, as are a few in-distribution rows in 1,000."""

_MAX_TAIL_SCORE = 2.5
"""The step is increased if the standardised 99th percentile would exceed this."""

_NEGATIVE_SLOPE = 0.1
"""The slope for negative standardised scores, so that a low score cannot cancel a high one."""

_MIN_STEP = 0.01
"""The minimum step of a score. Much smaller differences are float16 rounding errors."""

_MAX_MEDIAN = 1e4

_CONTAMINATION_SLOPE = 1 / 4
"""Of the fourth root of the contamination, above `FAR`. With many classes, entropy is steep near a
contamination of 0, so a sharper onset would amplify the score's float16 errors."""

_OUTLIER_SLOPE = 4.0
"""Below `FAR`, the floor that the plain sum puts on the weighted one falls off at this slope."""

_RANGE_SLOPE = 18.0
"""Score per unit of deviation. The score is `FAR` at a limit; contamination is 1 just past it."""

_KNOT_WEIGHTS = np.array([16] * 15 + [8, 4, 2, 1, 1], "float32") / 256
"""The fraction of in-distribution rows that each knot represents. The sum is exactly 1."""


class OODScores(NamedTuple):
    """Each has the shape of the features without their last axis."""

    contamination: Tensor
    """The weight of the vacuous set: 0 unless the row is an outlier, and 1 for extreme inputs."""
    ood_score: Tensor
    """The fused score, which keeps increasing where `contamination` is 1."""
    p_value: Tensor
    """An estimate of the fraction of in-distribution rows with at least this score."""
    is_outlier: Tensor


class Fusion(NamedTuple):
    """The fitted state. `medians` and `inverse_steps` have one entry for each signal's score."""

    medians: Tensor
    inverse_steps: Tensor
    gain: Tensor
    offset: Tensor
    knots: Tensor
    """Quantiles of the in-distribution fused score, between which the p-value is interpolated."""
    inverse_gaps: Tensor


def make_unfitted(signals: int) -> Fusion:
    shapes = (signals,), (signals,), (), (1,), _KNOT_WEIGHTS.shape, _KNOT_WEIGHTS.shape
    values = 0, NEAR_ZERO, NEAR_ZERO, 0, FAR, 20
    return Fusion(*(np.full(s, v, "float32") for s, v in zip(shapes, values, strict=True)))


def standardize_scores(state: Fusion, signals: Tensor, xp: Namespace = np) -> Tensor:
    scaling = state.inverse_steps * np.eye(signals.shape[-1], dtype="float32")
    # A product with a diagonal matrix plus a bias converts to one TFLite op.
    return multiply_last_axis(signals, scaling, xp) + state.medians * -state.inverse_steps


def _rectify_scores(z: np.ndarray) -> np.ndarray:
    return np.maximum(z, z * _NEGATIVE_SLOPE)


def compute_plain_score(state: Fusion, signals: np.ndarray) -> np.ndarray:
    """Returns the plain sum of the distances."""
    return _rectify_scores(standardize_scores(state, signals)).sum(-1) * state.gain + state.offset


class Weighting(NamedTuple):
    """The weighted sum minus the plain one, as an affine map of the rectified scores."""

    kernel: Tensor
    """One row for each distance, and then for each confidence score."""
    bias: Tensor
    medians: Tensor
    """Of the confidence scores, like the next."""
    inverse_steps: Tensor


def make_equal_weights(distance_count: int, confidence_count: int) -> Weighting:
    shapes = (distance_count + confidence_count, 1), 1, confidence_count, confidence_count
    values = NEAR_ZERO, 0, 0, NEAR_ZERO
    return Weighting(*(np.full(s, v, "float32") for s, v in zip(shapes, values, strict=True)))


def fit_weighting(
    state: Fusion, weighting: Weighting, standardized: np.ndarray, weights: np.ndarray
) -> Weighting:
    """Gives the weighted sum of these rows' scores the median and the step of their plain sum."""
    rectified = _rectify_scores(standardized)
    plain_median, plain_step = _estimate_median_and_step(
        rectified @ _make_plain_weights(state, weighting)[:, 0]
    )
    median, step = _estimate_median_and_step(rectified @ weights)
    gain = plain_step / max(float(step), _MIN_STEP)
    kernel = gain * weights[:, None] - _make_plain_weights(state, weighting)
    return weighting._replace(kernel=kernel, bias=[plain_median - gain * median])


def _make_plain_weights(state: Fusion, weighting: Weighting) -> Tensor:
    weights = np.repeat([1, NEAR_ZERO], [state.medians.shape[0], weighting.medians.shape[0]])
    return state.gain * weights.astype("float32")[:, None]


def compute_contributions(state: Fusion, weighting: Weighting, z: np.ndarray) -> np.ndarray:
    """Returns each standardised score's term in the weighted sum."""
    return _rectify_scores(z) * (weighting.kernel + _make_plain_weights(state, weighting))[:, 0]


def _apply_line(x: Tensor, slope: float, intercept: float, xp: Namespace) -> Tensor:
    """Takes `(..., 1)` values. A product with a matrix plus a bias is one TFLite op."""
    kernel, bias = np.full((1, 1), slope, "float32"), np.full(1, intercept, "float32")
    return multiply_last_axis(x, kernel, xp) + bias


def compute_range_score(deviation: Tensor, xp: Namespace = np) -> Tensor:
    return _apply_line(deviation, _RANGE_SLOPE, FAR - _RANGE_SLOPE, xp)


def standardize_signals(
    state: Fusion, weighting: Weighting, signals: Tensor, xp: Namespace = np
) -> Tensor:
    """Takes the distances, followed by the confidence scores."""
    medians = xp.concatenate([state.medians, weighting.medians])
    inverse_steps = xp.concatenate([state.inverse_steps, weighting.inverse_steps])
    state = state._replace(medians=medians, inverse_steps=inverse_steps)
    return standardize_scores(state, signals, xp)


def fuse_scores(
    state: Fusion, weighting: Weighting, signals: Tensor, deviation: Tensor | None
) -> OODScores:
    """Fuses `(..., k)` scores with `deviation`, the `(..., 1)` maximum from the range check."""
    rectified = ops.leaky_relu(standardize_signals(state, weighting, signals, ops), _NEGATIVE_SLOPE)
    weights = _make_plain_weights(state, weighting)
    plain, steep, weighted = (
        multiply_last_axis(rectified, kernel, ops) + bias
        for kernel, bias in [
            (weights, state.offset),
            (weights * _OUTLIER_SLOPE, (state.offset - FAR) * _OUTLIER_SLOPE + FAR),
            (weights + weighting.kernel, state.offset + weighting.bias),
        ]
    )
    outlier_score = ops.minimum(plain, steep)
    if deviation is not None:
        outlier_score = ops.maximum(outlier_score, compute_range_score(deviation, ops))
    score = ops.maximum(weighted, outlier_score)
    slopes = ops.reshape(-state.inverse_gaps, (1, -1))
    bounded = ops.minimum(score, 100.0)  # Infinity would become NaN on a GPU.
    above = ops.sigmoid(multiply_last_axis(bounded, slopes, ops) + state.knots * state.inverse_gaps)
    p_value = ops.squeeze(multiply_last_axis(above, _KNOT_WEIGHTS[:, None], ops), -1)
    ramp = _apply_line(outlier_score, _CONTAMINATION_SLOPE, -FAR * _CONTAMINATION_SLOPE, ops)
    ramp = ops.squeeze(ops.minimum(ops.relu(ramp), 1.0), -1)
    return OODScores(ops.square(ops.square(ramp)), ops.squeeze(score, -1), p_value, ramp > 0)


def fit_fusion(signals: np.ndarray) -> Fusion:
    """Fits the standardisation on held-out scores. Rows that were not held out are NaN."""
    is_used = ~np.isnan(signals).all(axis=0)
    state = make_unfitted(len(is_used))
    if not is_used.any():
        return state
    signals = np.where(is_used, signals, 0)
    signals = signals[~np.isnan(signals).any(axis=1)]
    medians, steps = _estimate_median_and_step(signals)
    inverse_steps = np.where(is_used, 1 / np.maximum(steps, _MIN_STEP), NEAR_ZERO)
    state = state._replace(medians=medians, inverse_steps=inverse_steps, gain=1.0)
    fused = compute_plain_score(state, signals)
    median, step = _estimate_median_and_step(fused)
    gain = 1 / max(float(step), 0.5)
    scores, ends = (fused - median) * gain, np.cumsum(_KNOT_WEIGHTS)
    gaps = np.diff(np.quantile(scores, np.r_[0, ends]))
    return state._replace(
        gain=gain,
        offset=[-median * gain],
        knots=np.minimum(np.quantile(scores, ends - _KNOT_WEIGHTS / 2), FAR),
        inverse_gaps=2 / np.clip(gaps, 0.1, 0.5),
    )


def cover_rows(state: Fusion, signals: np.ndarray) -> Fusion:
    """Scales the fused score down, if over 2% of these training rows are nearly outliers."""
    top = float(np.quantile(compute_plain_score(state, signals), 0.98))
    factor = _MAX_TAIL_SCORE / max(top, _MAX_TAIL_SCORE)
    return state._replace(gain=state.gain * factor, offset=np.multiply(state.offset, factor))


def _estimate_median_and_step(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    median, high, top = np.quantile(x, [0.5, 0.9, 0.99], axis=0)
    step = np.clip((top - median) / _MAX_TAIL_SCORE, high - median, 3 * (high - median))
    return median, step * (1 + (16 / len(x)) ** 2)  # Small samples underestimate the step.


def rescale_fusion(state: Fusion, signals: np.ndarray, is_selected: np.ndarray) -> Fusion:
    """Rescales the `is_selected` scores by a lower confidence bound on their median's increase."""
    excess = np.median(standardize_scores(state, signals), axis=0) - 2 / np.sqrt(len(signals))
    medians = state.medians + np.where(is_selected, np.maximum(excess, 0), 0) / state.inverse_steps
    growth = np.maximum(medians, _MIN_STEP) / np.maximum(state.medians, _MIN_STEP)
    return limit_steps(state, medians, state.inverse_steps / growth)


def limit_steps(state: Fusion, medians: np.ndarray, inverse_steps: np.ndarray) -> Fusion:
    """Replaces the standardisation. A score is disabled before its median overflows float16."""
    is_disabled = medians > _MAX_MEDIAN
    inverse_steps = np.where(is_disabled, NEAR_ZERO, np.maximum(inverse_steps, NEAR_ZERO))
    return state._replace(medians=np.minimum(medians, _MAX_MEDIAN), inverse_steps=inverse_steps)
