"""Estimates the bias that all members share, which no variance shows and no further rows reduce.

The training residuals of an unbiased network are unpredictable. This is a score test of whether
random nonlinear functions of the features predict them.
"""

import numpy as np

_PROBE_COUNT = 128
_MIN_ROWS_PER_PROBE = 8

_MAX_SQUARED_BIAS = 1.0
"""The test linearises the probabilities, which holds only for a small bias. A few confident errors
in nearly noiseless data would otherwise make every row vacuous."""


def estimate_squared_bias(
    coordinates: np.ndarray,
    probabilities: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    multiplicity: float = 1.0,
) -> float:
    """Returns a lower confidence bound on the mean squared bias of the log-odds.

    Args:
        coordinates: Centred features, `(rows, k)`.
        probabilities: The predictions, `(rows, classes)`.
        targets: The labels, of the same shape.
        weights: `(rows,)`, with a mean of 1.
        multiplicity: The mean number of copies of a row, whose residuals are equal.
    """
    if len(weights) / multiplicity < _MIN_ROWS_PER_PROBE * _PROBE_COUNT or not coordinates.size:
        return 0.0
    rng = np.random.default_rng(0)
    probes = coordinates @ rng.standard_normal((coordinates.shape[1], _PROBE_COUNT), "float32")
    probes /= probes.std() + 1e-3
    probes = np.tanh(probes + rng.standard_normal(_PROBE_COUNT, "float32"))
    probes -= probes.mean(axis=0)
    squares, axes = np.linalg.eigh(probes.T @ probes)
    probes = probes @ (axes / np.sqrt(np.maximum(squares, 0) + 1e-4 * squares.mean() + 1e-6))
    residuals = (targets - probabilities) * weights[:, None]
    curvatures = weights @ (probabilities * (1 - probabilities)) + 1
    statistic = np.square(probes.T @ residuals).sum(axis=0) / curvatures
    leverages = np.square(probes).sum(axis=1)
    expected = multiplicity * leverages @ np.square(residuals) / curvatures
    # Two standard deviations of chi-squared terms, of which two classes' are perfectly correlated.
    deviation = 2 * np.sqrt(4 * np.square(expected).sum() / max(leverages.sum(), 1))
    excess = (statistic - expected).sum() - deviation
    return float(np.clip(excess * len(weights) / curvatures.sum(), 0, _MAX_SQUARED_BIAS))
