"""The decisions of a model with one class for each row."""

import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, compute_argmax
from keras_credal._tasks import (
    VACUOUS_SLOPE,
    CredalBounds,
)
from keras_credal._tasks._distribution_widening import (
    widen_to_distributions,
)
from keras_credal._tasks._parameters import (
    MAX_COST_CLASSES,
    CalibrationParameters,
    select_branch,
    select_rejection_rule,
    widen_bounds,
)
from keras_credal.ops._bounds import (
    compute_upper_expectation,
)

_MAX_SCALED_COST = 100.0
"""Costs are scaled to this, so that float16 neither overflows nor underflows."""


class MulticlassRule:
    """The calibrated decisions for a batch, shared by the outputs and by calibration."""

    def __init__(
        self,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: Tensor | None,
        target: ExportTarget,
    ) -> None:
        self._bounds = bounds
        self._probabilities = bounds.probabilities
        self._parameters = parameters
        self._target = target
        self._num_classes = bounds.lower.shape[-1]
        self._has_costs = self._num_classes <= MAX_COST_CLASSES and parameters.has_costs > 0
        self.lower, self.upper = select_branch(
            parameters.distribution_scale > 0,
            lambda: widen_to_distributions(bounds, parameters),
            lambda: widen_bounds(bounds.lower, bounds.upper, parameters),
        )
        if default_prediction is None:
            self.prediction = compute_argmax(self.compute_expected_utility())
        else:
            self.prediction = select_branch(
                self._has_costs | (parameters.has_class_offsets > 0),
                lambda: compute_argmax(self.compute_expected_utility()),
                lambda: default_prediction,
            )

    def compute_expected_utility(self) -> Tensor:
        """Returns each class's probability, or with costs its negated, scaled expected cost."""
        return select_branch(
            self._has_costs,
            lambda: ops.matmul(self._probabilities, self._parameters.costs * -self._cost_scale),
            lambda: self._probabilities,
        )

    def compute_confidence(self) -> Tensor:
        """Returns the probability of the predicted class, or 0 for the vacuous set."""
        confidence = select_branch(
            self._has_costs,
            lambda: ops.sum(self._probabilities * self._encode_prediction(), -1, keepdims=True),
            lambda: ops.max(self._probabilities, axis=-1, keepdims=True),
        )
        return ops.reshape(_limit_if_vacuous(confidence, self._bounds), (-1,))

    def exceeds_referral_cost(self) -> Tensor:
        """Whether the prediction's expected cost exceeds that of a referral, or the set is vacuous.

        Without a point estimate of its own, a model uses the upper expected cost.
        """
        referral_cost = self._parameters.referral_cost

        def compare_expected_cost() -> Tensor:
            utility = ops.max(self.compute_expected_utility(), axis=-1)
            return (utility < -referral_cost * self._cost_scale) | (self.compute_confidence() <= 0)

        return select_branch(
            self._parameters.has_point_estimate > 0,
            lambda: select_branch(
                self._has_costs,
                compare_expected_cost,
                lambda: self.compute_confidence() < 1 - referral_cost,
            ),
            self._compare_upper_cost,
        )

    def _compare_upper_cost(self) -> Tensor:
        one_hot = self._encode_prediction()
        referral_cost = self._parameters.referral_cost

        def compare_expected_cost() -> Tensor:
            scale = self._cost_scale
            costs = ops.matmul(one_hot, ops.transpose(self._parameters.costs * scale))
            expected_cost = compute_upper_expectation(self.lower, self.upper, costs, self._target)
            return expected_cost > referral_cost * scale

        return select_branch(
            self._has_costs,
            compare_expected_cost,
            lambda: ops.sum(self.lower * one_hot, axis=-1) < 1 - referral_cost,
        )

    def is_ambiguous(self, undominated: Tensor, conformal_set: Tensor) -> Tensor:
        """Applies the referral and error-limit rules. Without either, it tests the set's size."""
        parameters = self._parameters

        def has_multiple_classes() -> Tensor:
            has_sets = parameters.has_sets > 0
            candidates = select_branch(has_sets, lambda: conformal_set, lambda: undominated)
            return ops.sum(ops.cast(candidates, "float32"), axis=-1) > 1.5

        def is_below_threshold() -> Tensor:
            confidence = self.compute_confidence()
            thresholds = parameters.class_min_probabilities
            return select_branch(
                parameters.has_class_min_probabilities > 0,
                lambda: confidence < ops.sum(self._encode_prediction() * thresholds, axis=-1),
                lambda: confidence < parameters.min_probability,
            )

        return select_rejection_rule(
            parameters, self.exceeds_referral_cost, is_below_threshold, has_multiple_classes
        )

    def _encode_prediction(self) -> Tensor:
        """A one-hot encoding without the `ONE_HOT` op, which TFLite Micro lacks."""
        indices = ops.reshape(ops.cast(self.prediction, "float32"), (-1, 1))
        return ops.relu(1 - ops.abs(indices - np.arange(self._num_classes, dtype="float32")))

    @property
    def _cost_scale(self) -> Tensor:
        costs = self._parameters.costs
        if isinstance(costs, np.ndarray):
            return _MAX_SCALED_COST / float(np.abs(costs).max())
        return _MAX_SCALED_COST / ops.max(ops.abs(costs))


def threshold_probabilities(bounds: CredalBounds, thresholds: Tensor) -> Tensor:
    """Also includes the most probable class, and every class of a vacuous set."""
    top = ops.max(bounds.probabilities, axis=-1, keepdims=True)
    thresholds = ops.minimum(_limit_if_vacuous(top, bounds), thresholds)
    return bounds.probabilities - thresholds >= 0  # As in `compute_undominated`.


def _limit_if_vacuous(probability: Tensor, bounds: CredalBounds) -> Tensor:
    """Returns `(rows, 1)` probabilities unchanged, unless the set is nearly vacuous: then 0."""
    distance = bounds.network_weight
    distance = ops.max(bounds.lower, axis=-1, keepdims=True) if distance is None else distance
    return ops.minimum(probability, distance * VACUOUS_SLOPE)
