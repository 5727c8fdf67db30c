"""A new OOD signal needs only a `Signal` subclass and an entry in `SIGNAL_TYPES`."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import logsumexp
from scipy.stats import spearmanr

import keras_credal as kc
from keras_credal._ood import _detector
from keras_credal._ood._signal import NEAR_ZERO, ConfidenceSignal, DistanceSignal
from tests.helpers import assert_same_outputs, build_mlp, make_blobs, predict_outputs


class QuantizationError(DistanceSignal):
    """Scores the inputs' mean distance to the nearest integer, relative to the training mean."""

    budget_used = 1

    def __init__(self):
        super().__init__(name="quantization_error")
        self.inverse_mean = self.add_state("inverse_mean", (), NEAR_ZERO)

    @classmethod
    def from_layout(cls, layout, budget):
        return cls() if layout.member_inputs else None

    def summarize_inputs(self, member_inputs):
        x = member_inputs[0]
        return ops.mean(ops.abs(x - ops.round(x)), axis=1, keepdims=True)

    def compute_scores(self, x):
        return [x * self.inverse_mean]

    def fit_state(self, x, rows):
        errors = x[rows.indices]
        self.inverse_mean.assign(1 / errors.mean())
        return errors / errors.mean()


class Energy(ConfidenceSignal):
    @classmethod
    def from_layout(cls, layout, budget):
        return cls(name="energy")

    def compute_scores(self, x):
        return [-ops.logsumexp(x.logits, axis=-1, keepdims=True)]


def make_quantized_blobs(row_count, seed):
    x, y = make_blobs(row_count, seed=seed, spread=3.0)
    return np.float32(np.round(x) + np.random.default_rng(seed).normal(0, 0.01, x.shape)), y


def train_model():
    keras.utils.set_random_seed(0)
    model = kc.CreNet(build_mlp(), 3)
    model.compile("adam")
    model.fit(*make_quantized_blobs(640, seed=0), verbose=0)
    return model


@pytest.mark.slow
def test_new_signal_flags_inputs_that_default_detector_accepts(monkeypatch, tmp_path):
    quantized, _ = make_quantized_blobs(300, seed=1)
    continuous, _ = make_blobs(300, seed=1, spread=3.0)
    assert predict_outputs(train_model(), continuous)["unfamiliar"].mean() < 0.04

    monkeypatch.setattr(_detector, "SIGNAL_TYPES", [*_detector.SIGNAL_TYPES, QuantizationError])
    model = train_model()
    assert predict_outputs(model, quantized)["unfamiliar"].mean() < 0.04
    assert predict_outputs(model, continuous)["unfamiliar"].all()

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for x in (quantized, continuous):
        assert_same_outputs(predict_outputs(loaded, x), predict_outputs(model, x))


@pytest.mark.slow
def test_new_confidence_signal_is_weighted_and_explained(monkeypatch):
    monkeypatch.setattr(_detector, "SIGNAL_TYPES", [*_detector.SIGNAL_TYPES, Energy])
    keras.utils.set_random_seed(0)
    x, y = make_blobs(640, seed=0)
    classifier = keras.Sequential([build_mlp(), keras.layers.Dense(3)])
    classifier.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    classifier.fit(x, y, epochs=10, verbose=0)
    amounts = kc.from_classifier(classifier, x, y, verbose=0).explain_ood(x)["signals"]["energy"]
    assert spearmanr(amounts, -logsumexp(classifier(x), axis=1)).statistic > 0.999
