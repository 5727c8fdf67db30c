"""Two confidence scores, both negated so that they are high for OOD rows.

The *margin* is the largest logit minus the mean logit. The other score is fDBD: the margin over the
distance to the mean feature. The margin replaces the paper's mean distance to the decision
boundaries, which needs a table of weight differences for each pair of classes.

References:
    Liu and Qin, "Fast Decision Boundary based Out-of-Distribution Detector", ICML 2024.
    Hendrycks et al., "Scaling Out-of-Distribution Detection for Real-World Settings", ICML 2022.
"""

from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood._signal import (
    NEAR_ZERO,
    ConfidenceSignal,
    DetectorLayout,
    HeadOutputs,
    RecordLayer,
    multiply_last_axis,
)

_NORM_WEIGHTS = np.array([1, NEAR_ZERO], "float32")
_NORM_OFFSETS = np.array([0.01, 1], "float32")
"""Each score divides the margin by the root of `weight * squared norm + offset`. The first offset
gives a row at the mean feature a finite score."""


class FeatureScaling(NamedTuple):
    origin: Tensor
    scale: Tensor


class LogitMargin(RecordLayer[FeatureScaling], ConfidenceSignal):
    num_scores = 2

    @classmethod
    def from_layout(cls, layout: DetectorLayout, budget: float) -> Self:
        return cls(FeatureScaling(np.zeros(layout.width), np.full(1, NEAR_ZERO)), "confidence")

    def compute_scores(self, x: HeadOutputs) -> list[Tensor]:
        state, width = self.get_tensors(), x.features.shape[-1]
        squares = ops.square((ops.convert_to_tensor(x.features) - state.origin) * state.scale)
        kernel = np.tile(_NORM_WEIGHTS / width, (width, 1))
        norms = multiply_last_axis(squares, kernel, ops) + _NORM_OFFSETS
        margins = ops.mean(x.logits, -1, keepdims=True) - ops.max(x.logits, -1, keepdims=True)
        return [margins / ops.sqrt(norms)]

    def fit_state(self, x: HeadOutputs) -> None:
        origin = x.features.mean(axis=0, dtype="float64").astype("float32")
        deviation = np.sqrt(np.square(x.features - origin).mean())
        deviation = max(deviation, 1e-3 * np.abs(origin).mean())
        self.assign_record(FeatureScaling(origin, [1 / (deviation + 1e-15)]))
