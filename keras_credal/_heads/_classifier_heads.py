"""Heads for ordinary classifiers, whose backbones output logits or probabilities."""

from collections.abc import Mapping, Sequence
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, to_numpy
from keras_credal._heads import Heads, HeadSample
from keras_credal._heads._correction import (
    compute_half_widths,
    estimate_shared_bias,
    fit_half_widths,
    fit_midpoints,
)
from keras_credal._tasks import Logits, LossOptions, Task
from keras_credal.layers._intervals import prefix_keys
from keras_credal.ops._softmax import compute_softplus


class SoftmaxHeads(Heads):
    """Point predictions, of which the bounds are the minimum and the maximum."""

    def __init__(
        self, task: Task, loss_options: LossOptions, from_logits: bool, needs_adapt: bool
    ) -> None:
        super().__init__(task, loss_options, needs_adapt)
        self.from_logits = from_logits

    def compute_logits(
        self,
        features: Sequence[Tensor],
        training: bool = False,
        sample_mask: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> Logits:
        x = ops.stack(features[: self.num_members])
        if x.shape[-1] < self.task.num_classes:  # One output represents two classes.
            x = ops.concatenate([ops.zeros_like(x) if self.from_logits else 1 - x, x], axis=-1)
        return Logits(x if self.from_logits else self.task.compute_logits(x))


class ClassifierHeads(SoftmaxHeads):
    """One classifier's logits, unchanged, with the half-widths of a `CreNet`.

    Before softplus, a half-width is a term for the row plus one for the class, so the cost does
    not grow with the product of features and classes.
    """

    fitted_feature_indices = (0, 1)
    has_point_estimate = True
    has_independent_widths = True

    def __init__(self, task: Task, width: int, from_logits: bool, interval_level: float) -> None:
        super().__init__(task, LossOptions((1.0,)), from_logits, needs_adapt=True)
        self.interval_level = interval_level
        self.kernel = self.add_state("kernel", (width, 1))
        self.bias = self.add_state("bias", (task.num_classes,))
        self.row_count = self.add_state("row_count", ())

    def get_keyed_weights(self) -> dict[str, keras.Variable]:
        return prefix_keys("correction", super().get_keyed_weights())

    def compute_corrected_logits(
        self, features: Sequence[Tensor], target: ExportTarget = ExportTarget.NONE
    ) -> Logits:
        midpoints = self.compute_logits(features).midpoints
        half_widths = compute_softplus(ops.matmul(features[1], self.kernel) + self.bias)
        return Logits(midpoints, ops.reshape(half_widths, (1, -1, self.task.num_classes)))

    def compute_default_prediction(self, logits: Logits) -> Tensor | None:
        midpoints = ops.reshape(logits.midpoints, (-1, self.task.num_classes))
        return self.task.predict_from_logits(midpoints)

    def fit_correction(self, sample: HeadSample, members: Mapping[int, Self]) -> None:
        sample = sample.with_earlier_rows(float(to_numpy(self.row_count)))
        logits = to_numpy(self.compute_logits([sample.features[0]]).midpoints)[0]
        fit = fit_midpoints(self.task, sample.features[1], logits, sample._replace(targets=None))
        squared_bias = estimate_shared_bias(self.task, [fit], sample)
        half_widths = compute_half_widths([fit], self.interval_level, squared_bias)
        class_terms = half_widths.mean(axis=0)
        kernel, bias = fit_half_widths(fit, (half_widths - class_terms).mean(1, keepdims=True))
        values = fit.components.basis @ kernel, bias + class_terms, sample.population_size
        self.set_weights([np.asarray(value, "float32") for value in values])
