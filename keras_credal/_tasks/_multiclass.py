"""The task with one class for each row."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import metrics, ops
from numpy.typing import ArrayLike

from keras_credal._backend import ExportTarget, Tensor, compute_argmax, to_numpy
from keras_credal._backend._workarounds import get_wrapped_function
from keras_credal._data import _labels
from keras_credal._tasks import (
    CalibrationScores,
    CredalBounds,
    Logits,
    LossOptions,
    Task,
    make_output_specs,
)
from keras_credal._tasks._distribution_widening import (
    compute_covering_scales,
    widen_to_distributions,
)
from keras_credal._tasks._multiclass_rule import MulticlassRule, threshold_probabilities
from keras_credal._tasks._parameters import (
    CalibrationParameters,
    select_branch,
)
from keras_credal.losses import _credal_loss
from keras_credal.metrics._interval_metrics import IntervalMetric
from keras_credal.ops._bounds import (
    compute_intersection_probability,
    compute_reachable_bounds,
    compute_undominated,
)
from keras_credal.ops._measures import compute_uncertainties
from keras_credal.ops._softmax import compute_interval_softmax, compute_log_odds

_ALWAYS_CONFORMING = 2.0
"""The conformity score of a class that is in the set at any threshold."""

_UNDOMINATED_MARGIN = 0.01
"""Calibration counts a class as undominated only by this margin, which exceeds rounding errors."""

_UTILITY_TIE_TOLERANCE = 1e-5

THRESHOLD_METRICS = (
    *(metrics.AUC, metrics.Precision, metrics.Recall, metrics.BinaryIoU),
    *(metrics.TruePositives, metrics.TrueNegatives, metrics.FalsePositives, metrics.FalseNegatives),
    *(metrics.PrecisionAtRecall, metrics.RecallAtPrecision),
    *(metrics.SensitivityAtSpecificity, metrics.SpecificityAtSensitivity),
)


class MulticlassTask(Task):
    """Encoded targets are int32 class indices or float32 distributions."""

    supports_distributions = True

    def __init__(self, num_classes: int, class_names: Iterable[str | int] | None = None) -> None:
        super().__init__(num_classes, class_names)
        self.uniform_probability = 1 / num_classes
        self.accepts_class_indices = class_names is None
        self.output_specs = make_output_specs(
            num_classes, ["undominated", "conformal_set"], ["prediction", "maximin", "maximax"], ()
        )

    def encode_targets(
        self, y: ArrayLike | None, rank: int, sample_weight: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        y = self.label_schema.match_frame(y, sample_weight)
        return _labels.encode_labels(y, self.num_classes, rank, sample_weight, self.class_names)

    def get_strata(self, targets: np.ndarray) -> np.ndarray:
        return _labels.get_class_indices(targets)

    def make_weight_function(self, class_weight: Any) -> Callable[[np.ndarray], np.ndarray]:
        weights = _labels.make_class_weights(class_weight, self.num_classes, self.class_names)
        return lambda targets: targets @ weights if targets.dtype.kind == "f" else weights[targets]

    def compute_loss(
        self, y: Tensor, logits: Logits, weights: Tensor, options: LossOptions
    ) -> tuple[Tensor, ...]:
        targets = _labels.expand_labels(y, self.num_classes, 1)
        deltas, renormalize, label_smoothing = options
        targets = _credal_loss.smooth_labels(targets, label_smoothing)
        if renormalize is None:
            losses = -ops.sum(ops.log_softmax(logits.midpoints) * targets, axis=-1)
            return (_credal_loss.compute_top_k_mean(losses, weights, deltas),)
        is_soft = any(label_smoothing) or _labels.has_soft_labels(y.shape, 1, self.num_classes)
        one_hot_labels = None if is_soft or any(renormalize) else targets
        bounds = _credal_loss.compute_negative_log_bounds(*logits, one_hot_labels)
        return _credal_loss.compute_credal_loss(bounds, targets, weights, deltas, renormalize)

    def compute_bounds(self, logits: Logits, target: ExportTarget) -> tuple[Tensor, Tensor]:
        if logits.half_widths is None:
            probabilities = ops.softmax(logits.midpoints)
            return probabilities, probabilities
        return compute_reachable_bounds(*compute_interval_softmax(*logits, target))

    def compute_probabilities(self, lower: Tensor, upper: Tensor) -> Tensor:
        return compute_intersection_probability(lower, upper)

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        return compute_argmax(logits)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        return compute_log_odds(logits)

    def compute_free_mass(self, lower: Tensor, upper: Tensor) -> Tensor:
        return 1 - ops.sum(compute_reachable_bounds(lower, upper)[0], axis=-1)

    def compute_outputs(
        self,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> dict[str, Tensor]:
        rule = MulticlassRule(bounds, parameters, default_prediction, target)
        undominated = compute_undominated(rule.lower, rule.upper)
        # The guarantees use the bounds before widening, so the widening can be fitted on all rows.
        conformal_set = select_branch(
            parameters.has_point_estimate > 0,
            lambda: threshold_probabilities(bounds, parameters.thresholds),
            lambda: undominated | (bounds.upper >= parameters.thresholds),
        )
        return compute_uncertainties(rule.lower, rule.upper, target) | {
            "lower": rule.lower,
            "upper": rule.upper,
            "probabilities": bounds.probabilities,
            "prediction": rule.prediction,
            "maximin": compute_argmax(rule.lower),
            "maximax": compute_argmax(rule.upper),
            "undominated": undominated,
            "conformal_set": conformal_set,
            "ambiguous": rule.is_ambiguous(undominated, conformal_set),
        }

    def make_accuracy_metric(self, name: str) -> keras.Metric:
        return metrics.CategoricalAccuracy(name=name)

    def format_metric_inputs(
        self, metric: keras.Metric, y: Tensor, bounds: CredalBounds
    ) -> tuple[Tensor, Tensor]:
        targets = _labels.expand_labels(y, self.num_classes, 1)
        if isinstance(metric, IntervalMetric):
            return targets, ops.stack([bounds.lower, bounds.upper], axis=1)
        is_wrapper = type(metric) is metrics.MeanMetricWrapper
        source = get_wrapped_function(metric) if is_wrapper else metric
        config = {} if is_wrapper else metric.get_config()
        name = getattr(source, "__name__", type(source).__name__).lower()
        is_binary = name.startswith("binary")
        if isinstance(metric, THRESHOLD_METRICS):
            has_class_option = any(config.get(x) is not None for x in _PER_CLASS_OPTIONS)
            is_binary = not (has_class_option or config.get("multi_label"))
        elif isinstance(metric, metrics.Accuracy) or config.get("sparse_y_pred"):
            return ops.argmax(targets, axis=-1), ops.argmax(bounds.probabilities, axis=-1)
        elif name.startswith("sparse") or config.get("sparse_y_true"):
            return ops.argmax(targets, axis=-1), bounds.probabilities
        if is_binary and self.num_classes == 2:
            return targets[:, 1:], bounds.probabilities[:, 1:]
        is_built_in = isinstance(metric, THRESHOLD_METRICS) or source.__module__.startswith(
            "keras."
        )
        return targets if is_built_in else y, bounds.probabilities

    def expand_targets(self, y: np.ndarray) -> np.ndarray:
        """Normalises soft labels, whose sums `encode_targets` accepts with a tolerance."""
        if y.ndim == 1:
            return (y[:, None] == np.arange(self.num_classes)).astype("float32")
        return y / y.sum(axis=-1, keepdims=True)

    def compute_log_normalizer(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        maximum = logits.max(axis=-1, keepdims=True)
        terms = np.exp(np.maximum(logits - maximum, -60))  # Subnormal numbers are slow.
        total = terms.sum(axis=-1, keepdims=True)
        return (maximum + np.log(total))[:, 0], terms / total

    def compute_log_loss(self, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return -np.log(probabilities[np.arange(len(y)), self.get_strata(y)] + 1e-12)

    def compute_calibration_scores(
        self,
        y: np.ndarray,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: np.ndarray | None,
    ) -> CalibrationScores:
        rule = MulticlassRule(bounds, parameters, default_prediction, ExportTarget.NONE)
        labels = self.get_strata(y)
        lower, upper, probabilities = map(to_numpy, bounds[:3])
        utilities = to_numpy(rule.compute_expected_utility())
        true = np.arange(len(labels)), labels
        top = np.arange(len(labels)), probabilities.argmax(axis=-1)
        low, high = (probabilities,) * 2 if parameters.has_point_estimate else (lower, upper)
        is_undominated = high[true] >= _compute_max_of_others(low, labels) + _UNDOMINATED_MARGIN
        margin = utilities[true] - _compute_max_of_others(utilities, labels)
        is_tied = abs(margin) <= _UTILITY_TIE_TOLERANCE * abs(utilities[true])
        is_referred = rule.exceeds_referral_cost() if parameters.has_referral else labels < 0
        return CalibrationScores(
            strata=labels,
            conformity=np.where(is_undominated, _ALWAYS_CONFORMING, high[true]),
            confidence=to_numpy(rule.compute_confidence()),
            is_error=(to_numpy(rule.prediction) != labels) | is_tied,
            is_referred=to_numpy(is_referred),
            top_class=CredalBounds(lower[top], upper[top], probabilities[top]),
            is_top_class_correct=top[1] == labels,
            prediction=to_numpy(rule.prediction),
        )

    def is_distribution(self, y: np.ndarray) -> np.ndarray:
        return _labels.is_soft_label(y)

    def compute_distribution_loss(self, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return -(self.expand_targets(y) * np.log(probabilities + 1e-12)).sum(axis=-1)

    def compute_distribution_scores(
        self, y: np.ndarray, bounds: CredalBounds, parameters: CalibrationParameters
    ) -> np.ndarray:
        return compute_covering_scales(self.expand_targets(y), bounds, parameters)

    def compute_distribution_width(
        self, bounds: CredalBounds, parameters: CalibrationParameters
    ) -> float:
        lower, upper = widen_to_distributions(bounds, parameters, np)
        return float(np.mean(upper - lower))


_PER_CLASS_OPTIONS = ("class_id", "top_k", "num_labels")


def _compute_max_of_others(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    others = values.copy()
    others[np.arange(len(labels)), labels] = -np.inf
    return others.max(axis=-1)
