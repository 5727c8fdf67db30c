"""A minimal multi-label task, defined in this file alone, runs through the unmodified model."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import expit

import keras_credal as kc
from keras_credal._heads._interval_heads import IntervalHeads, MemberOptions
from keras_credal._tasks import CalibrationScores, CredalBounds, Task
from keras_credal.losses._credal_loss import compute_top_k_mean
from keras_credal.models._assembly import build_feature_extractor, build_prediction_layer
from tests.helpers import build_mlp, make_tf_dataset, needs_tensorflow, predict_outputs


class MultiLabelTask(Task):
    uniform_probability = 0.5

    def __init__(self, num_classes):
        super().__init__(num_classes)
        per_label = dict.fromkeys(CredalBounds._fields[:3], "float32") | {"conformal_set": "bool"}
        self.output_specs = {
            key: keras.KerasTensor((num_classes,), x) for key, x in per_label.items()
        }
        self.output_specs["epistemic_uncertainty"] = keras.KerasTensor(())
        self.output_specs["ambiguous"] = keras.KerasTensor((), "bool")

    def encode_targets(self, y, rank, sample_weight=None):
        return np.float32(y), np.ones(len(y), "float32")

    def get_strata(self, targets):
        return targets.argmax(axis=-1)

    def make_weight_function(self, class_weight):
        return lambda targets: np.ones(len(targets), "float32")

    def compute_loss(self, y, logits, weights, options):
        margins = (2 * y - 1) * logits.midpoints
        upper = ops.sum(ops.softplus(-margins - logits.half_widths), axis=-1)
        lower = ops.sum(ops.softplus(-margins + logits.half_widths), axis=-1)
        upper_term = compute_top_k_mean(upper, weights, [1.0])
        return upper_term, compute_top_k_mean(lower, weights, options.deltas)

    def compute_bounds(self, logits, target):
        midpoints, half_widths = logits.midpoints, logits.half_widths
        half_widths = 0 if half_widths is None else half_widths
        return ops.sigmoid(midpoints - half_widths), ops.sigmoid(midpoints + half_widths)

    def compute_probabilities(self, lower, upper):
        return (lower + upper) / 2

    def compute_outputs(self, bounds, parameters, default_prediction=None, target=None):
        return bounds._asdict() | {
            "conformal_set": bounds.upper >= parameters.thresholds,
            "epistemic_uncertainty": ops.sum(bounds.upper - bounds.lower, axis=-1),
            "ambiguous": ops.any((bounds.lower < 0.5) & (bounds.upper > 0.5), axis=-1),
        }

    def compute_log_odds(self, logits):
        return logits

    def compute_free_mass(self, lower, upper):
        return ops.sum(upper - lower, axis=-1)

    def make_accuracy_metric(self, name):
        return keras.metrics.BinaryAccuracy(name)

    def format_metric_inputs(self, metric, y, bounds):
        return y, bounds.probabilities

    def expand_targets(self, y):
        return y

    def compute_log_normalizer(self, logits):
        return np.logaddexp(0, logits).sum(axis=-1), expit(logits)

    def compute_log_loss(self, y, probabilities):
        return -np.log(np.where(y, probabilities, 1 - probabilities) + 1e-12).sum(axis=-1)

    def compute_calibration_scores(self, y, bounds, parameters, default_prediction):
        lower, upper, probabilities = map(np.asarray, bounds[:3])
        return CalibrationScores(
            strata=self.get_strata(y),
            conformity=np.where(y, upper, 1).min(axis=-1),
            confidence=np.maximum(probabilities, 1 - probabilities).min(axis=-1),
            is_error=((probabilities > 0.5) != y).any(axis=-1),
            is_referred=np.zeros(len(y), bool),
            top_class=CredalBounds(lower[:, 0], upper[:, 0], probabilities[:, 0]),
            is_top_class_correct=y[:, 0] > 0,
        )


@pytest.mark.parametrize("uses_dataset", [False, pytest.param(True, marks=needs_tensorflow)])
def test_multi_label_task_trains_calibrates_and_predicts(uses_dataset):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(4000, 6)))
    y = np.float32(x[:, :3] + 0.3 * rng.normal(size=(4000, 3)) > 0)
    head = kc.layers.IntervalDense(3)
    head.build((None, 16))
    heads = IntervalHeads(MultiLabelTask(3), [head], [MemberOptions(0.5, False, True, True)])
    extractor = build_feature_extractor([build_mlp()])
    model = kc.CredalModel(extractor, build_prediction_layer(extractor, heads, [0], 200, False))
    model.compile(keras.optimizers.Adam(0.02), metrics=["binary_accuracy"])
    data = [make_tf_dataset(x[:1000], y[:1000])] if uses_dataset else [x[:1000], y[:1000]]
    model.fit(*data, epochs=4, verbose=0)
    model.calibrate(x[1000:2500], y[1000:2500], coverage=0.9, verbose=0)

    outputs = predict_outputs(model, x[2500:])
    accuracy = np.mean((outputs["probabilities"] > 0.5) == y[2500:])
    assert accuracy > 0.85
    assert model.evaluate(x[2500:], y[2500:], verbose=0)[1] == pytest.approx(accuracy, abs=1e-3)
    assert np.mean((outputs["conformal_set"] >= y[2500:]).all(axis=-1)) == pytest.approx(
        0.9, abs=0.03
    )
    assert predict_outputs(model, 100 * x[:5])["abstain"].all()
