"""The bounds of formats 1 and 2, which cannot be converted without the training rows.

A calibration holds only for the bounds that it was fitted on, so they are retained, in later files
too, until the next `adapt`. Only `prediction` differs: it is the network's class on every row.
"""

from collections.abc import Callable

import keras
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, read_scalar
from keras_credal._heads._classifier_heads import ClassifierHeads
from keras_credal._heads._interval_heads import IntervalHeads
from keras_credal._inference._feature_extractor import BackboneOutputs
from keras_credal._inference._prediction_layer import (
    LegacyState,
    PredictionLayer,
    UncalibratedOutputs,
)
from keras_credal._migrations._format1 import Format1Distances
from keras_credal._tasks import CredalBounds, Logits
from keras_credal._tasks._parameters import select_branch
from keras_credal.layers._intervals import prefix_keys
from keras_credal.ops._bounds import contaminate_bounds

_MAX_RANK, _MAX_HALF_WIDTH = 64, 100.0
_MAX_DISTANCE = 1e4
_PROBABILITY_LOSS, _MIN_CONFIDENCE = 0.025, 0.25
_TIE_BREAK_MARGIN = 2e-5
"""Makes the network's class the most probable one, in the vacuous set too."""


class LegacyOutputs(LegacyState):
    """Scaled trained logits, or a classifier's standard errors, with contamination on most rows."""

    def __init__(self, layer: PredictionLayer) -> None:
        super().__init__(name="legacy")
        self._get_heads = lambda heads=layer.heads: heads  # Keras would track them as a sublayer.
        self.is_replaced = self.add_state("is_replaced", ())
        self.distances: Format1Distances | None = None
        # A distance, less its prototype's offset, could be negative.
        for signal in layer.detector.distances if layer.detector else ():
            signal.get_min_distance = lambda: (self.is_replaced - 1) * _MAX_DISTANCE
        if isinstance(layer.heads, IntervalHeads):
            self.logit_scale = self.add_state("logit_scale", (layer.heads.num_members, 1, 1), 1.0)
        elif isinstance(layer.heads, ClassifierHeads):
            width = layer.heads.kernel.shape[0]
            self.directions = self.add_state("directions", (width, min(width, _MAX_RANK)))
            self.offsets = self.add_state("offsets", (min(width, _MAX_RANK),))
            self.base_variance = self.add_state("base_variance", ())

    def get_keyed_weights(self) -> dict[str, keras.Variable]:
        distances = self.distances.get_keyed_weights() if self.distances else {}
        own = {x.name: x for x in self.weights if x.name not in distances}
        return own | (prefix_keys(self.distances.name, distances) if self.distances else {})

    def reset_state(self) -> None:
        self.is_replaced.assign(1.0)

    def adjust_outputs(
        self, outputs: UncalibratedOutputs, inputs: BackboneOutputs, target: ExportTarget
    ) -> UncalibratedOutputs:
        heads = self._get_heads()
        is_replaced = read_scalar(self.is_replaced, target)
        logits = outputs.logits
        if isinstance(heads, IntervalHeads):
            logits = logits.divide(1 / (self.logit_scale * (1 - is_replaced) + is_replaced))
        elif isinstance(heads, ClassifierHeads):
            half_widths = select_branch(
                is_replaced > 0,
                lambda: outputs.logits.half_widths,
                lambda: self._compute_standard_errors(inputs) + ops.zeros_like(outputs.logits[1]),
            )
            logits = logits._replace(half_widths=half_widths)
        outputs = outputs._replace(logits=logits)
        if outputs.ood_scores is not None:  # `select_bounds` contaminates the probabilities.
            scores = outputs.ood_scores
            # The TFLite converter miscompiles a product with a constant 0.
            contamination = select_branch(
                is_replaced > 0,
                lambda: scores.contamination,
                lambda: ops.minimum(scores.contamination, 0.0),
            )
            outputs = outputs._replace(ood_scores=scores._replace(contamination=contamination))
        if self.distances is not None:
            contamination = self.distances.compute_contamination(inputs)
            is_finite = ops.sum(contamination, axis=0) <= heads.num_members
            is_valid = select_branch(
                is_replaced > 0,
                lambda: outputs.is_valid,
                lambda: outputs.is_valid * ops.cast(is_finite, "float32"),
            )
            outputs = outputs._replace(is_valid=is_valid, legacy=contamination)
        return outputs

    def _compute_standard_errors(self, inputs: BackboneOutputs) -> Tensor:
        projection = ops.matmul(inputs.flatten_features()[1], self.directions) + self.offsets
        variance = ops.sum(projection * projection, axis=-1, keepdims=True) + self.base_variance
        return ops.reshape(ops.sqrt(ops.minimum(variance, _MAX_HALF_WIDTH**2)), (1, -1, 1))

    def select_bounds(
        self,
        compute_bounds: Callable[[], CredalBounds],
        outputs: UncalibratedOutputs,
        temperature: Tensor,
        target: ExportTarget,
    ) -> CredalBounds:
        return select_branch(
            read_scalar(self.is_replaced, target) > 0,
            compute_bounds,
            lambda: self._compute_bounds(outputs, outputs.logits.divide(temperature), target),
        )

    def _compute_bounds(
        self, outputs: UncalibratedOutputs, logits: Logits, target: ExportTarget
    ) -> CredalBounds:
        heads = self._get_heads()
        members = heads.task.compute_bounds(logits, target)
        lower, upper = heads.aggregate_bounds(*members)
        network = heads.task.compute_probabilities(lower, upper)
        if outputs.legacy is not None:
            members = contaminate_bounds(members[0], members[1], outputs.legacy[..., None])
            lower, upper = heads.aggregate_bounds(*members)
        if outputs.ood_scores is not None:
            epsilon = _compute_contamination(outputs.ood_scores.ood_score, lower)
            lower, upper = contaminate_bounds(lower, upper, epsilon)
        probabilities = heads.task.compute_probabilities(lower, upper)
        # Raises the network's class just above any class that contamination has put ahead of it.
        is_top = ops.cast(network - ops.max(network, axis=-1, keepdims=True) >= 0, "float32")
        maximum = ops.max(probabilities, axis=-1, keepdims=True)
        top = ops.max(probabilities * is_top, axis=-1, keepdims=True)
        weight = ops.minimum(_TIE_BREAK_MARGIN + maximum - top, 1.0)
        probabilities += weight * (is_top / ops.sum(is_top, -1, keepdims=True) - probabilities)
        return CredalBounds(lower, upper, probabilities)


def _compute_contamination(ood_score: Tensor, lower: Tensor) -> Tensor:
    """Grows with the square of a positive score, and faster for an unconfident prediction."""
    uniform = 1 / lower.shape[-1]
    rate = _PROBABILITY_LOSS / (1 - uniform)
    contamination = ops.minimum(ops.square(ops.relu(ood_score)) * rate, 1.0)
    margin = ops.relu(ops.max(lower, axis=-1, keepdims=True) - uniform)
    confidence = margin * ((0.998 - _MIN_CONFIDENCE) / (1 - uniform)) + _MIN_CONFIDENCE
    return ops.minimum(contamination[:, None] / confidence, 1.0)
