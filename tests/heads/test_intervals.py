"""The meaning of the default bounds, on simulations whose true probabilities are known."""

import keras
import numpy as np
import pytest
from scipy.special import softmax

import keras_credal as kc
from tests.helpers import (
    assert_same_weights,
    build_ensemble,
    build_mlp,
    build_sequential,
    make_blobs,
    make_votes,
    predict_outputs,
    train_ensemble,
)


def sample_dataset(row_count, seed, offsets=(0, 0, 0)):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(row_count, 6)))
    probabilities = softmax(2 * np.tanh(x[:, :3] + 0.5 * x[:, 3:]) + offsets, axis=1)
    return x, rng.multinomial(1, probabilities).argmax(axis=1), probabilities


def build_wide_mlp():
    return build_sequential((6,), keras.layers.Dense(32, "tanh"), keras.layers.Dense(32, "tanh"))


def measure_intervals(model, offsets=(0, 0, 0)):
    """Returns each class's coverage, and the mean width."""
    x, _, expected = sample_dataset(2000, 100, offsets)
    outputs = predict_outputs(model, x)
    is_covered = (outputs["lower"] - 1e-3 <= expected) & (expected <= outputs["upper"] + 1e-3)
    return is_covered.mean(axis=0), np.mean(outputs["upper"] - outputs["lower"])


@pytest.mark.slow
def test_intervals_cover_true_probabilities_and_narrow_with_data():
    widths = []
    for row_count, epochs in [(300, 30), (30_000, 5)]:
        model = build_ensemble(build_wide_mlp, members=5)
        x, y, _ = sample_dataset(row_count, 0)
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
        coverage, width = measure_intervals(model)
        assert coverage.mean() > 0.8
        assert measure_intervals(model.members[0])[0].mean() > 0.8
        widths.append(width)
    assert widths[0] > 3 * widths[1]


@pytest.mark.slow
def test_intervals_allow_for_bias_of_underfitted_network():
    model = build_ensemble()
    model.fit(*sample_dataset(30_000, 0)[:2], batch_size=256, epochs=4, verbose=0)
    assert measure_intervals(model)[0].mean() > 0.8


@pytest.mark.slow
def test_fair_coin_has_narrow_interval_around_one_half():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(41_000, 6)))
    model = build_ensemble(classes=2, members=5, optimizer="adam")
    model.fit(x[1000:], rng.integers(2, size=40_000), batch_size=128, epochs=3, verbose=0)
    outputs = predict_outputs(model, x[:1000])
    assert np.mean(outputs["upper"] - outputs["lower"]) < 0.06
    assert np.mean((outputs["lower"] <= 0.5) & (outputs["upper"] >= 0.5)) > 0.85


@pytest.mark.slow
def test_converted_classifier_covers_rare_classes():
    offsets = (3, 0, -2)
    x, y, _ = sample_dataset(5000, 0, offsets)
    classifier = build_sequential((6,), build_mlp(), keras.layers.Dense(3, "softmax"))
    classifier.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    classifier.fit(x, y, batch_size=128, epochs=10, verbose=0)
    coverage, width = measure_intervals(kc.from_classifier(classifier, x, y, verbose=0), offsets)
    assert coverage.min() > 0.8
    assert width < 0.2


@pytest.mark.slow
def test_student_keeps_coverage_and_probabilities():
    x, y, _ = sample_dataset(3000, 0)
    teacher = train_ensemble(x, y, backbone=build_wide_mlp, members=5)
    backbone = build_sequential((6,), keras.layers.Dense(64, "relu"))
    student = kc.distill(teacher, backbone, x, epochs=15, batch_size=128, verbose=0)
    coverage, width = measure_intervals(student)
    teacher_coverage, teacher_width = measure_intervals(teacher)
    assert coverage.mean() > max(teacher_coverage.mean() - 0.05, 0.8)
    assert width == pytest.approx(teacher_width, rel=0.15)
    expected, actual = (predict_outputs(model, x)["probabilities"] for model in (teacher, student))
    assert np.abs(actual - expected).mean() < 0.02


@pytest.mark.slow
def test_soft_labels_are_not_sharpened_to_their_mode():
    x, votes = make_votes(3000, classes=3)
    probabilities = predict_outputs(train_ensemble(x, votes), x)["probabilities"]
    expected = votes[np.arange(3000), probabilities.argmax(axis=1)].mean()
    assert probabilities.max(axis=1).mean() == pytest.approx(expected, abs=0.02)


def test_interval_level_changes_only_widths(ensemble):
    x, y = make_blobs(600)
    results = []
    for level in (0.5, 0.99):
        source = ensemble.members[0]
        model = kc.CreNet(source.backbone, 3, interval_level=level, distance_aware=False)
        model.head.set_weights(source.head.get_weights())
        results.append(predict_outputs(model.adapt(x, y, verbose=0), x))
        assert_same_weights(model.trainable_weights, source.trainable_weights, atol=0)
    narrow, wide = results
    np.testing.assert_array_equal(narrow["probabilities"], wide["probabilities"])
    assert (wide["upper"] - wide["lower"] >= narrow["upper"] - narrow["lower"]).all()
    assert np.mean(wide["upper"] - wide["lower"]) > 2 * np.mean(narrow["upper"] - narrow["lower"])


@pytest.mark.parametrize("level", [0, 1, 90, "0.9", np.nan])
def test_invalid_interval_level_raises_error(level):
    with pytest.raises(ValueError, match="interval_level"):
        kc.CreNet(build_mlp(), 3, interval_level=level)
