"""Corrects trained heads on the host, so that their intervals contain the true probability.

The robust loss is not a proper scoring rule, so `fit_midpoints` refits the logits by log loss. Its
widths follow label noise, so `fit_half_widths` replaces them with a multiple of the standard
deviation of each class's log-odds. Both results are affine in the features. Time and memory are
linear in the rows, the features and the classes.

The constants were chosen on the tuning tasks of the interval benchmark.

References:
    Kristiadi, Hein and Hennig, "Being Bayesian, Even Just a Bit, Fixes Overconfidence in ReLU
    Networks", ICML 2020.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit, ndtri

from keras_credal._heads import HeadSample
from keras_credal._heads._lack_of_fit import estimate_squared_bias
from keras_credal._tasks import Task
from keras_credal.ops._svd import compute_truncated_svd

MAX_RANK = 64
"""The principal directions that are refitted. The others share one variance."""

_MIN_ROWS_PER_DIRECTION = 5
"""With one direction for each row, the rows could be reconstructed from the kernel."""

_MAX_MOMENT_ROWS = 2048
"""The rows that suffice for the principal directions and for the regression of the widths."""

_PRIOR_PRECISION = 0.4
"""Of a class's weights, for features of total variance 1 and up to ten classes. A lower value
covers more on small data sets, with wider intervals."""

_MAX_PRIOR_RATIO = 0.2
"""The prior variance is at most this fraction of that of the fitted log-odds between rows.
Otherwise inputs that predict nothing would get the width of ones that do."""

_MAX_PRIOR_WEIGHT = 0.1
"""That limit never makes the prior count for more than this fraction of the training rows."""

_VARIANCE_FACTOR = 3.0
"""The backbone is fitted to the same rows, so the last layer has only part of the variance."""

_SEED_VARIANCE = 0.3
"""The prior for the variance between members, as a fraction of the variance between rows, at one
parameter per row. It has the weight of one member, so a single network depends on it most."""

_MAX_ITERATIONS = 6
_EPSILON = 1e-7


class Affine(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray


class PrincipalComponents:
    """A member's features, centred and scaled to a total variance of 1.

    Attributes:
        basis: `(width, rank)`, which projects centred features on the principal directions.
        coordinates: `(rows, rank + 1)`, of which the last column is 1, for the bias.
        variances: The mean square of each of those columns.
        remainders: The squared norm outside those directions, for the first rows.
        remainder_variance: The mean variance of one of the other directions.
    """

    def __init__(self, features: np.ndarray) -> None:
        rows = features[:_MAX_MOMENT_ROWS]
        self._mean = rows.mean(axis=0, dtype="float64").astype("float32")
        rows = rows - self._mean
        norms = np.square(rows, dtype="float64").sum(axis=1)
        # Rounding errors on constant features differ between runtimes, so they are not amplified.
        total = norms.mean() + 1e-4 * np.square(self._mean, dtype="float64").sum() + 1e-12
        rank = min(MAX_RANK, rows.shape[1], len(rows) // _MIN_ROWS_PER_DIRECTION)
        scale = np.float32(total**-0.5)
        basis = compute_truncated_svd(rows * scale, max(rank, 1))[1][:, :rank]
        self.basis = basis.astype("float32") * scale
        projections = features @ self.basis - self._mean @ self.basis
        self.coordinates = np.hstack([projections, np.ones((len(features), 1), "float32")])
        self.variances = np.square(self.coordinates[: len(rows)]).mean(axis=0)
        self.remainders = np.maximum(norms / total - np.square(projections[: len(rows)]).sum(1), 0)
        self.remainder_variance = self.remainders.mean() / max(rows.shape[1] - rank, 1)

    def to_affine(self, coefficients: np.ndarray) -> Affine:
        """Returns the map from features to `coordinates @ coefficients`."""
        kernel = self.basis @ coefficients[:-1]
        return Affine(kernel, coefficients[-1] - self._mean @ kernel)


class MemberFit(NamedTuple):
    """The corrected logits are `scale * logits + residual`. Arrays are `(rows, classes)`."""

    components: PrincipalComponents
    scale: float
    residual: Affine
    probabilities: np.ndarray
    log_odds: np.ndarray
    """Of the first rows only, like the next."""
    variances: np.ndarray
    """Of the log-odds, due to the finite number of training rows."""
    seed_variance: float


def fit_midpoints(
    task: Task, features: np.ndarray, logits: np.ndarray, sample: HeadSample
) -> MemberFit:
    """Refits one member's logits, and estimates their variance.

    Args:
        task: Defines the likelihood.
        features: The input of the member's last layer, for each row of `sample`.
        logits: That layer's output.
        sample: Without targets, the logits are unchanged.
    """
    components = PrincipalComponents(features)
    weights = (sample.weights / sample.weights.mean(dtype="float64")).astype("float32")
    row_count = max(sample.population_size / np.mean(np.square(weights)), 1)  # Kish's.
    weights /= sample.multiplicity
    first = slice(_MAX_MOMENT_ROWS)

    def compute_curvatures(probabilities: np.ndarray) -> np.ndarray:
        return np.average(probabilities * (1 - probabilities), 0, weights[first]) + _EPSILON

    curvatures = compute_curvatures(task.compute_log_normalizer(logits[first])[1])
    variances = _compute_laplace_variances(components, row_count * curvatures)
    parameters_per_row = float(variances.mean(axis=0) @ curvatures) * (1 - 1 / task.num_classes)
    scale, coefficients = 1.0, np.zeros((len(components.variances), task.num_classes), "float32")
    sampling_variances: np.ndarray | float = 0.0
    if sample.targets is not None:
        # A sample that lacks earlier training data would bias the residual towards its classes.
        has_residual = not sample.is_extension
        information = weights.sum() * components.variances[:, None] * curvatures
        gains = has_residual / np.sqrt(information + task.residual_precision)
        targets = task.expand_targets(sample.targets)
        scale, coefficients = _minimize_log_loss(
            task, components.coordinates, logits, targets, weights, gains, parameters_per_row
        )
        unsampled = max(1 - weights.sum() / sample.population_size, 0)
        squares = np.square(components.coordinates[first])
        sampling_variances = squares @ (unsampled * information * gains**4)

    logits = scale * logits + components.coordinates @ coefficients
    probabilities = task.compute_log_normalizer(logits)[1]
    # In float32, the log-odds of a probability near 1 would be mostly rounding error.
    precise = task.compute_log_normalizer(logits[first].astype("float64"))[1]
    log_odds = logit(precise.clip(_EPSILON, 1 - _EPSILON)).astype("float32")
    signal_variance = float(log_odds.var(axis=0).mean())
    counts = row_count * compute_curvatures(probabilities[first])
    variances = _compute_laplace_variances(components, counts, _MAX_PRIOR_RATIO * signal_variance)
    return MemberFit(
        components,
        scale,
        components.to_affine(coefficients),
        probabilities,
        log_odds,
        _VARIANCE_FACTOR * variances + sampling_variances,
        _SEED_VARIANCE * signal_variance * min(parameters_per_row, 1) ** 0.5,
    )


def _compute_laplace_variances(
    components: PrincipalComponents, counts: np.ndarray, max_prior_variance: float = np.inf
) -> np.ndarray:
    """The posterior variance of each logit, for a Kronecker-factored Hessian of the last layer.

    `counts` is each class's sum of `p * (1 - p)` over the training rows.
    """
    precision = _PRIOR_PRECISION * max(len(counts) / 10, 1) ** 0.5
    max_precision = max(counts.mean() * _MAX_PRIOR_WEIGHT, precision)
    slope_precision = np.clip(1 / (max_prior_variance + _EPSILON), precision, max_precision)
    precisions = np.full(len(components.variances) + 1, slope_precision)
    precisions[-2] = precision  # That of the bias.
    remainders = components.remainders
    squares = np.c_[np.square(components.coordinates[: len(remainders)]), remainders]
    variances = np.r_[components.variances, components.remainder_variance]
    return squares.astype("float32") @ np.float32(
        1 / (variances[:, None] * counts + precisions[:, None])
    )


def _minimize_log_loss(
    task: Task,
    coordinates: np.ndarray,
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    gains: np.ndarray,
    parameters_per_row: float,
) -> tuple[float, np.ndarray]:
    """Returns the scale and the residual's coefficients, which `gains` precondition.

    The scale's prior has one unit of precision for each effective parameter of the network's last
    layer. Without it, a network that fits every training row would get an infinite scale.
    """
    penalty = float(weights.sum()) * parameters_per_row
    scale_gain = (float(weights.sum()) / 4 + penalty) ** -0.5

    def unpack_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = gains * parameters[1:].reshape(gains.shape)
        return float(1 + scale_gain * parameters[0]), coefficients.astype("float32")

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, coefficients = unpack_parameters(parameters)
        corrected = scale * logits + coordinates @ coefficients
        normalizers, probabilities = task.compute_log_normalizer(corrected)
        losses = normalizers - np.einsum("ij,ij->i", targets, corrected)
        loss = losses @ weights.astype("float64")
        loss += penalty / 2 * (scale - 1) ** 2
        loss += task.residual_precision / 2 * np.square(coefficients).sum()
        errors = (probabilities - targets) * weights[:, None]
        scale_gradient = np.vdot(errors, logits) + penalty * (scale - 1)
        gradient = coordinates.T @ errors + task.residual_precision * coefficients
        return loss, np.append(scale_gain * scale_gradient, gains * gradient)

    # The gradient is in standard errors. Below this, rounding would steer the line search.
    options = {"maxiter": _MAX_ITERATIONS, "gtol": 0.02}
    result = minimize(
        compute_objective, np.zeros(1 + gains.size), jac=True, method="L-BFGS-B", options=options
    )
    scale, coefficients = unpack_parameters(result.x)
    return max(scale, 1e-2), coefficients  # A scale of 0 or less would change the classes.


def estimate_shared_bias(task: Task, members: Sequence[MemberFit], sample: HeadSample) -> float:
    """Returns the mean squared bias of the ensemble's log-odds."""
    if sample.targets is None:
        return 0.0
    coordinates = np.hstack([member.components.coordinates[:, :-1] for member in members])
    probabilities = np.mean([member.probabilities for member in members], axis=0)
    targets, weights = task.expand_targets(sample.targets), sample.weights / sample.weights.mean()
    return estimate_squared_bias(coordinates, probabilities, targets, weights, sample.multiplicity)


def compute_half_widths(
    members: Sequence[MemberFit], level: float, squared_bias: float = 0.0
) -> np.ndarray:
    """Returns the half-widths of an ensemble's log-odds before softplus, `(rows, classes)`."""
    mean = sum(member.log_odds for member in members) / len(members)
    variances = sum(
        member.variances + np.square(member.log_odds - mean) + member.seed_variance / len(members)
        for member in members
    )
    deviations = np.sqrt(variances / len(members) + squared_bias)
    half_widths = float(ndtri((1 + level) / 2)) * deviations + _EPSILON
    return half_widths + np.log(-np.expm1(-half_widths))


def fit_half_widths(member: MemberFit, half_widths: np.ndarray) -> Affine:
    """Regresses the result of `compute_half_widths` on `features @ member.components.basis`."""
    coordinates = member.components.coordinates[: len(half_widths)]
    precisions = member.components.variances + 1e-3  # The columns are uncorrelated.
    coefficients = coordinates.T @ half_widths / (len(half_widths) * precisions[:, None])
    return Affine(coefficients[:-1], member.components.to_affine(coefficients).bias)
