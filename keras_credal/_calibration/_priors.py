"""Corrects the class priors, which class weights, resampling or a balanced training set shift.

Each of those adds a constant to each class's logit. The constants are fitted with a temperature,
under a Gaussian prior whose scale maximizes the evidence. Without evidence of a shift they are 0.

References:
    Alexandari, Kundaje and Shrikumar, "Maximum Likelihood with Bias-Corrected Calibration is
    Hard-To-Beat at Label Shift Adaptation", 2020.
"""

import math

import numpy as np
from scipy.optimize import minimize

from keras_credal._tasks import Task

MAX_LOG_TEMPERATURE = 3.0

TEMPERATURE_PENALTY = 2.0
"""Times the squared log-temperature. It keeps a sample without errors from driving that to -inf."""

_PRIOR_SCALES = (0.3, 1.0, 3.0)
"""Standard deviations of the offsets, for priors that are off by factors from 1.3 to hundreds."""

_MIN_LOG_BAYES_FACTOR = 1.0
"""With less evidence, the noise in the offsets would cost more than the shift."""

_MAX_LOGIT = 1e3
"""A row with a larger logit would dominate the likelihood."""


def fit_class_offsets(
    task: Task, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> np.ndarray | None:
    """Returns the offsets to add to the logits, or `None` if there is no evidence of a shift.

    Args:
        task: Defines the likelihood.
        logits: `(rows, classes)`, before any temperature.
        targets: The encoded targets.
        groups: Each row's group.
    """
    is_used = np.abs(logits).max(axis=-1) < _MAX_LOGIT
    if len(np.unique(groups[is_used])) < 2:
        return None
    logits = logits[is_used].astype("float64")
    labels = task.expand_targets(targets[is_used])
    label_counts, label_logit_total = labels.sum(axis=0, dtype="float64"), np.vdot(labels, logits)

    def fit_model(prior_scale: float, weight: float, start: np.ndarray) -> np.ndarray:
        """The parameters are the log-temperature, then the offsets in units of `prior_scale`."""
        bounds = [(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)] + [(None, None)] * task.num_classes
        arguments = prior_scale, weight
        return minimize(compute_objective, start, arguments, jac=True, bounds=bounds, tol=1e-6).x

    def compute_objective(
        parameters: np.ndarray, prior_scale: float, weight: float
    ) -> tuple[float, np.ndarray]:
        log_temperature, offsets = parameters[0], parameters[1:]
        scaled = logits / math.exp(log_temperature)
        log_normalizer, probabilities = task.compute_log_normalizer(scaled + prior_scale * offsets)
        label_total = label_logit_total / math.exp(log_temperature)
        loss = weight * (log_normalizer.sum() - label_total - prior_scale * label_counts @ offsets)
        loss += TEMPERATURE_PENALTY * log_temperature**2 + offsets @ offsets / 2
        slope = 2 * TEMPERATURE_PENALTY * log_temperature
        slope -= weight * (np.einsum("ij,ij", probabilities, scaled) - label_total)
        excess_counts = probabilities.sum(axis=0) - label_counts
        return loss, np.append(slope, weight * prior_scale * excess_counts + offsets)

    def predict_probabilities(parameters: np.ndarray, prior_scale: float) -> np.ndarray:
        corrected = logits / math.exp(parameters[0]) + prior_scale * parameters[1:]
        return task.compute_log_normalizer(corrected)[1]

    unshifted = fit_model(0.0, 1.0, np.zeros(1 + task.num_classes))
    residuals = predict_probabilities(unshifted, 0.0) - labels
    weight = 1 / _estimate_design_effect(residuals, groups[is_used])
    unshifted = fit_model(0.0, weight, unshifted)
    best_evidence = _MIN_LOG_BAYES_FACTOR - compute_objective(unshifted, 0.0, weight)[0]
    best_offsets = None
    for prior_scale in _PRIOR_SCALES:
        parameters = fit_model(prior_scale, weight, unshifted)
        probabilities = predict_probabilities(parameters, prior_scale)
        # Laplace's approximation, with the diagonal of the Hessian.
        curvatures = weight * prior_scale**2 * (probabilities * (1 - probabilities)).sum(axis=0)
        evidence = -compute_objective(parameters, prior_scale, weight)[0]
        evidence -= np.log1p(curvatures).sum() / 2
        if evidence > best_evidence:
            best_evidence = evidence
            best_offsets = math.exp(parameters[0]) * prior_scale * parameters[1:]
    return None if best_offsets is None else best_offsets.astype("float32")


def _estimate_design_effect(residuals: np.ndarray, groups: np.ndarray) -> float:
    """Returns the factor by which dependence within groups inflates the variance of a sum."""
    codes = np.unique(groups, return_inverse=True)[1]
    centered = residuals - residuals.mean(axis=0)
    totals = np.zeros((codes.max() + 1, residuals.shape[1]))
    np.add.at(totals, codes, centered)
    ratio = np.sum(totals**2) / (np.sum(centered**2) + 1e-30)
    return max(float(ratio) * (1 - 1 / len(codes)) / (1 - 1 / len(totals)), 1.0)
