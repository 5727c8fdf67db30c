"""The task with any number of labels for each row. Each label has its own binary credal set."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import metrics, ops
from numpy.typing import ArrayLike
from scipy.special import expit

from keras_credal._backend import ExportTarget, Tensor, to_numpy
from keras_credal._data._labels import make_class_weights
from keras_credal._data._weights import broadcast_weights
from keras_credal._tasks import (
    VACUOUS_SLOPE,
    CalibrationScores,
    CredalBounds,
    Logits,
    LossOptions,
    Task,
    make_output_specs,
)
from keras_credal._tasks._label_sets import MultiLabelSchema, validate_multi_hot
from keras_credal._tasks._parameters import (
    CalibrationParameters,
    select_rejection_rule,
    widen_bounds,
)
from keras_credal.losses._credal_loss import compute_top_k_mean
from keras_credal.metrics._interval_metrics import IntervalMetric
from keras_credal.ops._numerics import compute_entropy_terms, compute_safe_sigmoid

_TIE_TOLERANCE = 1e-5

_INITIAL_LABEL_COUNT = 3
"""The labels that an untrained head predicts for a row. Were it half of them, early training would
spend the features on lowering every logit."""


class MultiLabelTask(Task):
    """Encoded targets are float32 multi-hot rows. A soft label counts as present from 0.5."""

    is_multi_label = True
    uniform_probability = 0.5
    residual_precision = 0.4
    """Training leaves rare labels underfitted, so the refit must move their weights further."""

    def __init__(self, num_classes: int, class_names: Iterable[str | int] | None = None) -> None:
        super().__init__(num_classes, class_names)
        self.label_schema = MultiLabelSchema(num_classes, self.class_names)
        self.cost_shape = 2, 2, num_classes
        self.initial_logit = -math.log(max(num_classes / _INITIAL_LABEL_COUNT - 1, 1))
        self.output_specs = make_output_specs(
            num_classes, ["undecided", "conformal_set"], ["prediction"], (num_classes,)
        )

    def encode_targets(
        self, y: ArrayLike | None, rank: int, sample_weight: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if y is None:
            raise ValueError("Labels are missing: pass `y`, or a dataset of `(inputs, labels)`.")
        labels = to_numpy(self.label_schema.match_frame(y, sample_weight))
        weights = broadcast_weights(sample_weight, labels.shape[:rank])
        return validate_multi_hot(labels, self.num_classes, weights > 0), weights

    def get_hard_labels(self, targets: np.ndarray) -> np.ndarray:
        return targets >= 0.5

    def get_strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns each row's rarest label, or for a row with none the most frequent one."""
        is_present = self.get_hard_labels(targets)
        order = np.argsort(-is_present.reshape(-1, self.num_classes).sum(axis=0), kind="stable")
        rarity_ranks = np.argsort(order).astype("int32")
        return order[(is_present * rarity_ranks).max(axis=-1)]

    def make_weight_function(self, class_weight: Any) -> Callable[[np.ndarray], np.ndarray]:
        """A row has the mean weight of its labels, or 1 if it has none."""
        excess = make_class_weights(class_weight, self.num_classes, self.class_names) - 1
        return lambda targets: 1 + targets @ excess / np.maximum(targets.sum(axis=-1), 1)

    def compute_loss(
        self, y: Tensor, logits: Logits, weights: Tensor, options: LossOptions
    ) -> tuple[Tensor, ...]:
        """Sums the labels' binary losses. Each label selects its own hardest rows."""
        targets = ops.cast(y, "float32")
        if any(options.label_smoothing):
            smoothing = np.array(options.label_smoothing, "float32")[:, None, None]
            targets = targets * (1 - smoothing) + smoothing / 2

        def sum_label_means(losses: Tensor, deltas: tuple[float, ...]) -> Tensor:
            if min(deltas) == 1:
                return compute_top_k_mean(ops.sum(losses, axis=-1), weights, deltas)
            columns = ops.reshape(ops.swapaxes(losses, 1, 2), (len(deltas) * self.num_classes, -1))
            means = compute_top_k_mean(
                columns, weights, np.repeat(deltas, self.num_classes).tolist()
            )
            return ops.sum(ops.reshape(means, (len(deltas), -1)), axis=-1)

        midpoints, half_widths = logits
        if half_widths is None:
            return (sum_label_means(ops.softplus(midpoints) - targets * midpoints, options.deltas),)
        # `-log(sigmoid(z)) = softplus(z) - z`, so two softplus calls give all four log-bounds.
        low, high = midpoints - half_widths, midpoints + half_widths
        absent_upper, absent_lower = ops.softplus(low), ops.softplus(high)
        difference = absent_lower - absent_upper
        upper = absent_upper + targets * (difference - high)
        lower = absent_lower - targets * (difference + low)
        return sum_label_means(upper, (1.0,)), sum_label_means(ops.relu(lower), options.deltas)

    def compute_bounds(self, logits: Logits, target: ExportTarget) -> tuple[Tensor, Tensor]:
        sigmoid = compute_safe_sigmoid if target is ExportTarget.EDGE else ops.sigmoid
        midpoints, half_widths = logits
        if half_widths is None:
            probabilities = sigmoid(midpoints)
            return probabilities, probabilities
        return sigmoid(midpoints - half_widths), sigmoid(midpoints + half_widths)

    def compute_probabilities(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower + upper) * 0.5

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        return super().compute_logits(probabilities) - super().compute_logits(1 - probabilities)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        return logits

    def compute_free_mass(self, lower: Tensor, upper: Tensor) -> Tensor:
        return ops.sum(upper - lower, axis=-1)

    def compute_outputs(
        self,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> dict[str, Tensor]:
        rule = _DecisionRule(bounds, parameters)
        undecided = rule.is_undecided()
        # Binary entropy is symmetric, and increases up to 0.5.
        total = _sum_entropies(ops.minimum(ops.minimum(rule.upper, 1 - rule.lower), 0.5))
        aleatoric = _sum_entropies(ops.minimum(rule.lower, 1 - rule.upper))
        thresholds = rule.limit_if_vacuous(parameters.thresholds)
        return {
            "lower": rule.lower,
            "upper": rule.upper,
            "probabilities": bounds.probabilities,
            "prediction": ops.cast(rule.prediction, "int32"),
            "undecided": undecided,
            "conformal_set": bounds.probabilities - thresholds >= 0,
            "total_uncertainty": total,
            "aleatoric_uncertainty": aleatoric,
            "epistemic_uncertainty": ops.relu(total - aleatoric),
            "ambiguous": ops.max(ops.cast(undecided, "float32"), axis=-1) > 0.5,
        }

    def make_accuracy_metric(self, name: str) -> keras.Metric:
        return metrics.BinaryAccuracy(name=name)

    def format_metric_inputs(
        self, metric: keras.Metric, y: Tensor, bounds: CredalBounds
    ) -> tuple[Tensor, Tensor]:
        """An interval metric receives each label as a two-class problem."""
        targets = ops.cast(y, "float32")
        if isinstance(metric, metrics.Accuracy):
            return targets, ops.cast(bounds.probabilities > 0.5, "float32")
        if not isinstance(metric, IntervalMetric):
            return targets, bounds.probabilities
        lower = ops.stack([1 - bounds.upper, bounds.lower], axis=-1)
        upper = ops.stack([1 - bounds.lower, bounds.upper], axis=-1)
        return ops.stack([1 - targets, targets], axis=-1), ops.stack([lower, upper], axis=-2)

    def expand_targets(self, y: np.ndarray) -> np.ndarray:
        return y

    def compute_log_normalizer(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clipped = logits.clip(-60, 60)  # Subnormal numbers are slow.
        terms = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(clipped)))
        return terms.sum(axis=-1), expit(clipped)

    def compute_log_loss(self, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        present, absent = (np.log(x.clip(min=1e-12)) for x in (probabilities, 1 - probabilities))
        return -(y * present + (1 - y) * absent).sum(axis=-1)

    def compute_calibration_scores(
        self,
        y: np.ndarray,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: np.ndarray | None,
    ) -> CalibrationScores:
        rule, is_present = _DecisionRule(bounds, parameters), self.get_hard_labels(y)
        lower, upper, probabilities = map(to_numpy, bounds[:3])
        margins = (probabilities - to_numpy(rule.threshold)) * np.where(is_present, 1, -1)
        is_referred = rule.exceeds_referral_cost() if parameters.has_referral else y < 0
        top = np.arange(len(y)), probabilities.argmax(axis=-1)
        return CalibrationScores(
            strata=is_present.nonzero()[1],
            conformity=probabilities[is_present],
            confidence=to_numpy(rule.compute_confidence()).min(axis=-1),
            is_error=(margins <= _TIE_TOLERANCE).any(axis=-1),
            is_referred=to_numpy(is_referred).any(axis=-1),
            top_class=CredalBounds(lower[top], upper[top], probabilities[top]),
            is_top_class_correct=is_present[top],
            target_counts=is_present.sum(axis=-1),
        )


def _sum_entropies(probabilities: Tensor) -> Tensor:
    terms = compute_entropy_terms(probabilities) + compute_entropy_terms(1 - probabilities)
    return ops.sum(terms, axis=-1)


class _DecisionRule:
    """The calibrated decisions for each label, shared by the outputs and by calibration."""

    def __init__(self, bounds: CredalBounds, parameters: CalibrationParameters) -> None:
        self._bounds = bounds
        self._parameters = parameters
        # Without `costs`, the stored ones are 0, and either error costs 1.
        default_cost = 1.0 - parameters.has_costs
        costs = np.zeros((2, 2), "float32") if np.isscalar(parameters.costs) else parameters.costs
        self._false_positive_cost = costs[0, 1] + default_cost
        self._false_negative_cost = costs[1, 0] + default_cost
        total_cost = self._false_positive_cost + self._false_negative_cost
        self.threshold = self._false_positive_cost / total_cost
        self.prediction = bounds.probabilities - self.threshold > 0
        self.lower, self.upper = widen_bounds(bounds.lower, bounds.upper, parameters)

    def limit_if_vacuous(self, values: Tensor) -> Tensor:
        """Returns `values` unchanged, but at most 0 where a label's interval is [0, 1]."""
        lower, upper, _, distance = self._bounds
        distance = 1 - upper + lower if distance is None else distance
        return ops.minimum(distance * VACUOUS_SLOPE, values)

    def compute_confidence(self) -> Tensor:
        """Returns the probability of each label's prediction."""
        is_absent = 1 - ops.cast(self.prediction, "float32")
        return self.limit_if_vacuous(ops.abs(self._bounds.probabilities - is_absent))

    def exceeds_referral_cost(self) -> Tensor:
        """Whether the expected cost of a label's prediction exceeds that of a referral."""
        is_present = ops.cast(self.prediction, "float32")
        ratios = is_present * (self._false_positive_cost / self._parameters.referral_cost)
        ratios += (1 - is_present) * (self._false_negative_cost / self._parameters.referral_cost)
        return (1 - self.compute_confidence()) * ratios > 1

    def is_undecided(self) -> Tensor:
        """Applies the referral and error-limit rules. Without either, it tests the interval."""
        parameters = self._parameters

        def contains_threshold() -> Tensor:
            return ops.minimum(self.upper - self.threshold, self.threshold - self.lower) >= 0

        def is_below_minimum() -> Tensor:
            return self.compute_confidence() < parameters.min_probability

        return select_rejection_rule(
            parameters, self.exceeds_referral_cost, is_below_minimum, contains_threshold
        )
