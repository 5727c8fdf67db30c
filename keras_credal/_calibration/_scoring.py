"""Runs the prediction layer on calibration rows, with candidate parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.optimize import minimize_scalar

from keras_credal._backend import Tensor, Tree, to_numpy
from keras_credal._calibration._priors import (
    MAX_LOG_TEMPERATURE,
    TEMPERATURE_PENALTY,
    fit_class_offsets,
)
from keras_credal._calibration._rows import Rows, map_arrays
from keras_credal._inference._feature_extractor import BackboneOutputs
from keras_credal._inference._function_cache import InferenceFunctionCache
from keras_credal._inference._prediction_layer import (
    MAX_OOD_SCORE,
    PredictionLayer,
    UncalibratedOutputs,
)
from keras_credal._tasks import CalibrationScores, CredalBounds
from keras_credal._tasks._parameters import CalibrationParameters

type FeatureFunction = Callable[[Tree], tuple[BackboneOutputs, Tensor]]


class RowScores(NamedTuple):
    """One value a row in each array. A field is `None` if its inputs or its option are absent."""

    example_indices: np.ndarray
    ood_scores: np.ndarray
    is_outlier: np.ndarray
    """The detector's own flag."""
    label_scores: CalibrationScores | None = None
    distribution_scores: np.ndarray | None = None
    is_distribution: np.ndarray | None = None


class RowScorer(NamedTuple):
    """Computes outputs and scores without modifying `layer`."""

    layer: PredictionLayer
    cache: InferenceFunctionCache
    extract_features: FeatureFunction | None = None

    def run_network(self, inputs: Tree) -> tuple[UncalibratedOutputs, np.ndarray]:
        """Returns a batch's outputs, with the rows on axis 0, and its mask."""

        def compute_uncalibrated(features: BackboneOutputs, mask: Tensor) -> Tree:
            return _swap_member_axis(self.layer.compute_uncalibrated(features)), mask

        if self.extract_features:
            return map_arrays(to_numpy, compute_uncalibrated(*self.extract_features(inputs)))
        return self.cache.run_batch("calibrate", compute_uncalibrated, inputs)

    def compute_bounds(
        self, rows: Rows, parameters: CalibrationParameters, with_intervals: bool = True
    ) -> CredalBounds:
        """Applies the class offsets and the temperature, but not the widening.

        Without intervals, `lower` and `upper` are `None`, and the graph omits them.
        """
        layout = map_arrays(lambda _: 0, rows.outputs)

        def compute_bounds(tensors: list[Tensor]) -> CredalBounds:
            temperature, offsets, *leaves = map(ops.convert_to_tensor, tensors)
            outputs = _swap_member_axis(map_arrays(lambda _: leaves.pop(0), layout))
            outputs = outputs._replace(logits=outputs.logits.shift_midpoints(offsets[0]))
            bounds = self.layer.compute_bounds(outputs, temperature[0])
            return bounds if with_intervals else bounds._replace(lower=None, upper=None)

        arrays = [
            np.full(1, parameters.temperature, "float32"),
            np.full((1, self.layer.task.num_classes), parameters.class_offsets, "float32"),
            *(x for x in keras.tree.flatten(rows.outputs) if x is not None),
        ]
        specs = [keras.KerasTensor((None, *x.shape[1:]), x.dtype.name) for x in arrays]
        return self.cache.get_function(("bounds", with_intervals), compute_bounds, specs)(arrays)

    def score_rows(self, rows: Rows, parameters: CalibrationParameters) -> RowScores:
        task, detector_scores = self.layer.task, rows.outputs.ood_scores
        bounds = self.compute_bounds(rows, parameters)
        if detector_scores is None or parameters.ranks_by_entropy:
            without_costs = parameters._replace(has_costs=False, has_referral=False)
            ood_scores = task.compute_outputs(bounds, without_costs)["epistemic_uncertainty"]
            is_outlier = np.zeros(len(rows.example_indices), bool)
        else:
            ood_scores = detector_scores.ood_score
            is_outlier = np.asarray(detector_scores.is_outlier, bool)
        ood_scores = np.nan_to_num(to_numpy(ood_scores), nan=np.inf)
        ood_scores = np.clip(ood_scores, -MAX_OOD_SCORE, MAX_OOD_SCORE)
        scores = RowScores(rows.example_indices, ood_scores, is_outlier)
        if (y := rows.targets) is None:
            return scores
        if parameters.distribution_coverage:
            arrays = map_arrays(to_numpy, bounds)
            scores = scores._replace(
                distribution_scores=task.compute_distribution_scores(y, arrays, parameters),
                is_distribution=task.is_distribution(y),
            )
        prediction = rows.outputs.default_prediction
        label_scores = task.compute_calibration_scores(y, bounds, parameters, prediction)
        return scores._replace(label_scores=label_scores)

    def fit_probabilities(
        self, rows: Rows, groups: np.ndarray, parameters: CalibrationParameters
    ) -> CalibrationParameters:
        """Returns `parameters` with the temperature, and with class offsets if they lower the loss.

        The offsets are fitted on the members' mean logits, and checked on the actual probabilities.
        """
        candidates = [parameters]
        logits = rows.outputs.logits.midpoints.mean(axis=1)
        offsets = fit_class_offsets(self.layer.task, logits, rows.targets, groups)
        if offsets is not None:
            candidates.append(parameters._replace(has_class_offsets=True, class_offsets=offsets))
        return min((self._fit_temperature(rows, x) for x in candidates), key=lambda x: x[0])[1]

    def _fit_temperature(
        self, rows: Rows, parameters: CalibrationParameters
    ) -> tuple[float, CalibrationParameters]:
        """Returns the minimum loss, and the parameters that attain it."""
        task = self.layer.task
        is_soft = parameters.distribution_coverage
        compute_loss = task.compute_distribution_loss if is_soft else task.compute_log_loss

        def compute_objective(log_temperature: float) -> float:
            candidate = parameters._replace(temperature=math.exp(log_temperature))
            probabilities = to_numpy(
                self.compute_bounds(rows, candidate, with_intervals=False).probabilities
            )
            loss = float(compute_loss(rows.targets, probabilities).sum(dtype="float64"))
            return loss + TEMPERATURE_PENALTY * log_temperature**2

        bounds = -MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE
        result = minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 2e-2})
        return result.fun, parameters._replace(temperature=math.exp(result.x))


def _swap_member_axis(outputs: UncalibratedOutputs) -> UncalibratedOutputs:
    """Converts between `(members, rows, ...)` and `(rows, members, ...)`."""
    return map_arrays(lambda x: ops.swapaxes(x, 0, 1) if x.ndim > 1 else x, outputs)
