"""Computes the final outputs, for `predict`, metrics, `distill`, TF Serving and TFLite alike."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, Tree, read_scalar, to_numpy
from keras_credal._backend._workarounds import UnsavedAttributesMixin, WeightStore
from keras_credal._data._overlap import RowHashes, TrainingHistory
from keras_credal._data._weights import make_float_mask
from keras_credal._heads import Heads
from keras_credal._inference._checksum import WeightChecksum
from keras_credal._inference._feature_extractor import BackboneOutputs, flatten_positions
from keras_credal._ood import OODDetector, OODScores
from keras_credal._tasks import CredalBounds, Logits
from keras_credal._tasks._parameters import (
    CalibrationParameters,
    CalibrationStore,
    Flags,
    select_branch,
)
from keras_credal.layers._intervals import StateLayer, prefix_keys
from keras_credal.ops._bounds import contaminate_bounds

MAX_FINITE_TOTAL = 1e18
"""A larger sum or mean of features or logits counts as infinite."""

MAX_OOD_SCORE = 5e4
"""The score of a non-finite row. It is within the range of float16."""

_MAX_UNIFORM_WEIGHT = 0.999
"""Below 1, so that the most probable class of an outlier is still the network's."""

_OOD_OUTPUT_DTYPES = dict.fromkeys(("ood_score", "familiarity"), "float32")
_OOD_OUTPUT_DTYPES |= dict.fromkeys(("unfamiliar", "abstain"), "bool")


class UncalibratedOutputs(NamedTuple):
    """Everything that the network computes for a batch of rows, before calibration."""

    logits: Logits
    is_valid: Tensor | None = None
    """`(rows,)` floats: 0 where inputs or logits are not finite, or the weights are stale."""
    ood_scores: OODScores | None = None
    default_prediction: Tensor | None = None
    legacy: Tree = None
    """The tensors that `LegacyState.adjust_outputs` adds."""


class LegacyState(StateLayer):
    """Reproduces the outputs of a model from an earlier saved format, until its next `adapt`."""

    def adjust_outputs(
        self, outputs: UncalibratedOutputs, inputs: BackboneOutputs, target: ExportTarget
    ) -> UncalibratedOutputs:
        raise NotImplementedError

    def select_bounds(
        self,
        compute_bounds: Callable[[], CredalBounds],
        outputs: UncalibratedOutputs,
        temperature: Tensor,
        target: ExportTarget,
    ) -> CredalBounds:
        """Returns the earlier format's bounds, or after `reset_state` those of `compute_bounds`."""
        raise NotImplementedError

    def reset_state(self) -> None:
        raise NotImplementedError


class PredictionLayer(UnsavedAttributesMixin, StateLayer):
    """Features -> logits and OOD scores -> bounds -> calibrated outputs.

    Attributes:
        detector: The OOD detector, or `None` for a model that is not distance-aware.
        detector_indices: The indices of the features that it scores.
        legacy: Present only in a model that was loaded from an earlier format.
        allow_missing: Whether non-finite inputs are left to the backbone.
        on_loaded: Called once Keras has loaded the weights of all earlier layers.
    """

    unsaved_attributes = ("heads", "detector", "legacy", "checksum", "calibration")

    def __init__(
        self,
        heads: Heads,
        detector: OODDetector | None,
        detector_indices: Sequence[int],
        checksum: WeightChecksum,
        allow_missing: bool,
    ) -> None:
        super().__init__(name="credal_prediction")
        self.task = heads.task
        self.heads = heads
        self.detector = detector
        self.detector_indices = tuple(detector_indices)
        self.checksum = checksum
        self.allow_missing = allow_missing
        self.calibration = CalibrationStore(self.task.num_classes, self.task.cost_shape)
        self.is_detector_fitted = self.add_state("is_detector_fitted", ())
        self.legacy: LegacyState | None = None
        self._history = TrainingHistory()
        self.on_loaded: Callable[[], None] = lambda: None

    @property
    def has_fitted_detector(self) -> bool:
        return bool(to_numpy(self.is_detector_fitted))

    @property
    def is_calibrated(self) -> bool:
        return bool(to_numpy(self.calibration.is_calibrated))

    def read_flags(self) -> Flags:
        """Returns the scalar weights that are 0 or 1, which determine the structure of a graph."""
        scalars = [x for x in (self.is_detector_fitted, *self.calibration.weights) if not x.ndim]
        read_values = self.checksum.get_function(
            "flags", lambda _: ops.stack([x.value for x in scalars]), ()
        )
        pairs = zip(scalars, to_numpy(read_values(())).tolist(), strict=True)
        return tuple((weight.name, value) for weight, value in pairs if value in (0, 1))

    def get_training_data(self) -> tuple[RowHashes, ...]:
        """Returns the data that the current weights were fitted or adapted on, in this process."""
        datasets = self._history.get_datasets(to_numpy(self.checksum.digest))
        return datasets if datasets and self.checksum.is_current() else ()

    def set_training_data(self, datasets: Iterable[RowHashes]) -> None:
        self._history.set_datasets(to_numpy(self.checksum.digest), datasets)

    def with_parameters(self, parameters: CalibrationParameters) -> PredictionLayer:
        """Returns a layer with the same heads and detector, and another calibration."""
        other = PredictionLayer(
            self.heads, self.detector, self.detector_indices, self.checksum, self.allow_missing
        )
        other.legacy = self.legacy
        other.is_detector_fitted.assign(self.has_fitted_detector)
        other.calibration.set_parameters(parameters)
        return other

    def call(
        self,
        tensors: list[list[Tensor]],
        training: bool = False,
        mask: Tree = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> dict[str, Tensor]:
        """`predict_outputs` for a Keras graph, which abstains if the weights are stale."""
        inputs = BackboneOutputs(*tensors).cast_to_float32()
        if target is not ExportTarget.NONE:
            return self.predict_outputs(inputs, target)
        training = bool(training and self.trainable)
        sample_mask = make_float_mask(mask and mask[0][0], inputs.features[0][..., 0])
        outputs = self.compute_uncalibrated(inputs, training, flatten_positions(sample_mask))
        if not training:
            is_valid = ops.greater(outputs.is_valid, 0) & self.checksum.is_current_in_graph()
            outputs = outputs._replace(is_valid=ops.cast(is_valid, "float32"))
        return unflatten_positions(self.compute_outputs(outputs, training), inputs)

    def predict_outputs(
        self,
        inputs: BackboneOutputs,
        target: ExportTarget = ExportTarget.NONE,
        flags: Flags = (),
    ) -> dict[str, Tensor]:
        """Returns all outputs in inference mode. The caller has verified the checksum."""
        outputs = self.compute_uncalibrated(inputs, target=target)
        final = self.compute_outputs(outputs, False, target, flags)
        return unflatten_positions(final, inputs)

    def compute_uncalibrated(
        self,
        inputs: BackboneOutputs,
        training: bool = False,
        sample_mask: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> UncalibratedOutputs:
        """Runs the heads, and outside training, where it would be stale, the OOD detector."""
        features = inputs.flatten_features()
        if training:
            logits = self.heads.compute_logits(features, training, sample_mask)
        else:
            logits = self.heads.compute_corrected_logits(features, target)
        checked = logits if self.heads.has_independent_widths else logits[:1]
        # A mean propagates NaN on every runtime, unlike a maximum, and fits float16, unlike a sum.
        totals = [
            ops.mean(ops.mean(x, axis=0), -1, keepdims=True) for x in checked if x is not None
        ]
        scores = None
        if not training and self.detector is not None:
            summary = self.detector.summarize_inputs(inputs.member_inputs, inputs.raw_inputs)
            features = [inputs.features[index] for index in self.detector_indices]
            scores = self.detector.compute_scores(features, summary, logits.midpoints)
            scores = OODScores(*map(flatten_positions, scores))
            totals.append(ops.reshape(scores.ood_score, (-1, 1)))
        is_finite = ops.abs(functools.reduce(ops.add, totals)) < MAX_FINITE_TOTAL
        is_valid = ops.cast(is_finite, "float32")
        is_valid = (
            flatten_positions(is_valid) if self.allow_missing else inputs.mask_non_finite(is_valid)
        )
        prediction = self.heads.compute_default_prediction(logits)
        outputs = UncalibratedOutputs(logits, is_valid, scores, prediction)
        if training or self.legacy is None:
            return outputs
        return self.legacy.adjust_outputs(outputs, inputs, target)

    def compute_bounds(
        self,
        outputs: UncalibratedOutputs,
        temperature: Tensor | None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> CredalBounds:
        """Returns the bounds before widening, and the network's own probabilities.

        `temperature=None` gives those of training.
        """

        def compute_current_bounds() -> CredalBounds:
            logits = outputs.logits
            logits = logits if temperature is None else logits.divide(temperature)
            lower, upper = self.heads.aggregate_bounds(*self.task.compute_bounds(logits, target))
            if self.heads.has_point_estimate:
                points, _ = self.task.compute_bounds(Logits(logits.midpoints), target)
                probabilities = ops.sum(points * _make_member_weights(points.shape[0]), axis=0)
            else:
                probabilities = self.task.compute_probabilities(lower, upper)
            if outputs.ood_scores is None:
                return CredalBounds(lower, upper, probabilities)
            epsilon = _get_contamination(outputs, target)
            weight = 1 - epsilon if self.legacy is None and self.heads.has_point_estimate else None
            return CredalBounds(*contaminate_bounds(lower, upper, epsilon), probabilities, weight)

        if self.legacy is None or temperature is None:
            bounds = compute_current_bounds()
        else:
            bounds = self.legacy.select_bounds(compute_current_bounds, outputs, temperature, target)
        if outputs.is_valid is None:
            return bounds
        is_valid = _get_validity_mask(outputs)
        fills = 0.0, 1.0, self.task.uniform_probability
        pairs = zip(bounds[:3], fills, strict=True)
        lower, upper, probabilities = (_replace_invalid(is_valid, *pair, target) for pair in pairs)
        return bounds._replace(lower=lower, upper=upper, probabilities=probabilities)

    def compute_outputs(
        self,
        outputs: UncalibratedOutputs,
        training: bool = False,
        target: ExportTarget = ExportTarget.NONE,
        flags: Flags = (),
    ) -> dict[str, Tensor]:
        """The one function that applies the calibration and returns the final outputs.

        `flags` replace conditionals, which are slow to trace, and keep unused outputs in a graph.
        """
        parameters = self.calibration.get_graph_parameters(target, flags)
        if not training:
            logits = outputs.logits
            midpoints = select_branch(
                parameters.has_class_offsets > 0,
                lambda: logits.shift_midpoints(parameters.class_offsets).midpoints,
                lambda: logits.midpoints,
            )
            outputs = outputs._replace(logits=logits._replace(midpoints=midpoints))
        bounds = self.compute_bounds(outputs, None if training else parameters.temperature, target)
        final = self.task.compute_outputs(bounds, parameters, outputs.default_prediction, target)
        score = final["epistemic_uncertainty"]
        if (scores := outputs.ood_scores) is not None:
            is_fitted = read_scalar(self.is_detector_fitted, target)
            is_fitted = dict(flags).get("is_detector_fitted") or is_fitted
            score = select_branch(is_fitted > 0, lambda: scores.ood_score, lambda: score)
        is_valid = _get_validity_mask(outputs)
        score = _replace_invalid(is_valid, ops.reshape(score, (-1, 1)), MAX_OOD_SCORE, target)
        p_value, is_ood = select_branch(
            parameters.is_calibrated > 0,
            lambda: _test_ood_score(score, outputs.is_valid, parameters),
            lambda: _estimate_p_value(outputs, target),
        )
        if scores is not None:
            weight = _get_contamination(outputs, target) * _MAX_UNIFORM_WEIGHT
            weight = _replace_invalid(ops.reshape(is_ood, (-1, 1)), weight, 0.0, target)
            difference = self.task.uniform_probability - bounds.probabilities
            final["probabilities"] = bounds.probabilities + weight * difference
        decisions = {"unfamiliar": is_ood, "abstain": is_ood | final["ambiguous"]}
        return final | decisions | {"ood_score": ops.reshape(score, (-1,)), "familiarity": p_value}

    def compute_output_spec(self, tensors: Tree, **kwargs: object) -> dict[str, keras.KerasTensor]:
        shape = tensors[0][0].shape[:-1]
        specs = {key: keras.KerasTensor(shape, dtype) for key, dtype in _OOD_OUTPUT_DTYPES.items()}
        for key, spec in self.task.output_specs.items():
            specs[key] = keras.KerasTensor((*shape, *spec.shape), spec.dtype)
        return specs

    def compute_mask(self, tensors: Tree, previous_mask: Tree) -> None:
        return None

    def get_keyed_weights(self) -> dict[str, keras.Variable]:
        weights = {"is_detector_fitted": self.is_detector_fitted}
        for part in filter(None, (self.heads, self.detector, self.legacy, self.calibration)):
            weights |= prefix_keys(part.name, part.get_keyed_weights())
        return weights

    def save_own_variables(self, store: WeightStore) -> None:
        """The model saves this layer's weights, under the keys of `get_keyed_weights`."""

    def load_own_variables(self, store: WeightStore) -> None:
        callback, self.on_loaded = self.on_loaded, lambda: None
        callback()

    def get_config(self) -> dict[str, object]:
        raise NotImplementedError(
            "A credal model cannot be cloned layer by layer. For an untrained copy, use "
            "`type(model).from_config(model.get_config())`."
        )


def unflatten_positions(outputs: dict[str, Tensor], inputs: BackboneOutputs) -> dict[str, Tensor]:
    """Restores the axes of steps or pixels that `inputs` has."""
    if inputs.features[0].ndim == 2:
        return outputs
    shape = ops.shape(inputs.features[0])[:-1]
    return {key: ops.reshape(x, (*shape, *x.shape[1:])) for key, x in outputs.items()}


def _get_validity_mask(outputs: UncalibratedOutputs) -> Tensor:
    """Returns `(rows, 1)` booleans. One expression for all uses is one TFLite op."""
    is_valid: Tensor = outputs.is_valid
    return is_valid[:, None] > 0


def _get_contamination(outputs: UncalibratedOutputs, target: ExportTarget) -> Tensor:
    """Returns it as `(rows, 1)`, with 1 for an invalid row."""
    assert outputs.ood_scores is not None
    contamination = outputs.ood_scores.contamination[:, None]
    return _replace_invalid(_get_validity_mask(outputs), contamination, 1.0, target)


def _make_member_weights(count: int) -> np.ndarray:
    """Nearly equal weights. With equal ones, rounding would decide between saturated members."""
    weights = 1 + 2e-5 * np.sqrt(np.arange(count))
    return (weights / weights.sum()).astype("float32").reshape(-1, 1, 1)


def _replace_invalid(is_valid: Tensor, x: Tensor, fill: float, target: ExportTarget) -> Tensor:
    """Returns `fill` where `is_valid` is false, even if `x` is NaN there."""
    if target is not ExportTarget.SERVER:
        return ops.where(is_valid, x, fill)
    # The ONNX converter rewrites `where` as a product, which keeps NaN, unless it sees infinity.
    return ops.where(is_valid, ops.minimum(ops.where(is_valid, x, np.inf), MAX_FINITE_TOTAL), fill)


def _test_ood_score(
    score: Tensor, is_valid: Tensor, parameters: CalibrationParameters
) -> tuple[Tensor, Tensor]:
    """Returns the conformal p-value of each score, and whether it is at most `false_alarms`."""
    is_within_level = ops.cast(score <= parameters.levels, "float32")
    p_value = ops.max(is_within_level * parameters.p_values, axis=-1)
    p_value = ops.maximum(p_value, parameters.least_p_value) * is_valid
    return p_value, p_value <= parameters.false_alarms


def _estimate_p_value(outputs: UncalibratedOutputs, target: ExportTarget) -> tuple[Tensor, Tensor]:
    """Returns the detector's own p-value and outlier flag, for an uncalibrated model."""
    is_invalid = ops.less(outputs.is_valid, 0.5)
    if (scores := outputs.ood_scores) is None:
        return outputs.is_valid, is_invalid
    p_value = _replace_invalid(ops.greater(outputs.is_valid, 0), scores.p_value, 0.0, target)
    return p_value, is_invalid | ops.cast(scores.is_outlier, "bool")
