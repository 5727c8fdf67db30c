"""Corrupted inputs get vacuous bounds, and valid inputs with irregular distributions do not."""

import keras
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, make_moons

import keras_credal as kc
from tests.helpers import (
    assert_vacuous,
    build_sequential,
    compute_auroc,
    make_blobs,
    predict_outputs,
    train_ensemble,
)
from tests.ood.harness import (
    SEEDS,
    DetectorHarness,
    load_digit_split,
    make_sensor_windows,
    split_dataset,
)

parametrize_seeds = pytest.mark.parametrize("seed", SEEDS)


def assert_full_contamination(harness, *inputs):
    for x in inputs:
        scores = harness(x)
        assert scores.is_outlier.all()
        assert (scores.contamination == 1).all()


@parametrize_seeds
@pytest.mark.parametrize("outlier_count", [1, 25])
def test_training_outliers_do_not_mask_ood_inputs(seed, outlier_count):
    x, y, x_test, _ = load_digit_split(seed)
    x[:outlier_count, 20] = 999
    harness = DetectorHarness(x, y, seed)
    assert harness.compute_outlier_rate(x_test) < 0.02
    assert_full_contamination(harness, 10 * x_test, 1 - x_test, x_test / 255)


@parametrize_seeds
def test_each_column_has_its_own_scale(seed):
    x, y, x_test, _ = split_dataset(*load_breast_cancer(return_X_y=True), seed, 400)
    harness, smallest = DetectorHarness(x, y, seed), np.arange(30) == 9
    assert harness.compute_outlier_rate(x_test) < 0.04
    assert_full_contamination(
        harness, 0 * x_test, x_test / 255, x_test / 10, x_test * np.where(smallest, 10, 1)
    )
    assert_full_contamination(harness, x_test * ~smallest)


@parametrize_seeds
def test_zero_or_constant_channels_are_outliers(seed):
    (x, y), (x_test, _) = make_sensor_windows(500, seed), make_sensor_windows(300, seed + 10)
    dead = [0 * x_test, x_test * [1, 0, 1]]
    fixed, varying = DetectorHarness(x, y, seed), DetectorHarness(x, y, seed, shape=(None, 3))
    assert max(fixed.compute_outlier_rate(x_test), varying.compute_outlier_rate(x_test)) < 0.03
    assert_full_contamination(fixed, *dead, x_test[:, :1] + 0 * x_test)
    assert_full_contamination(varying, *dead)


def make_irregular_tables(rng, row_count=3000):
    return {
        "long tails": rng.lognormal(0, 2, (row_count, 10)),
        "no mean": rng.standard_cauchy((row_count, 10)),
        "sparse": rng.random((row_count, 300)) * (rng.random((row_count, 300)) < 0.02),
        "often all zero": 1.0 * (rng.random((row_count, 8)) < 0.2),
        "rare categories": np.c_[
            np.eye(200)[rng.zipf(1.5, row_count) % 200], rng.random(row_count) / 100
        ],
        "timestamps": np.c_[1.7e18 + 1e15 * rng.random(row_count), rng.normal(size=(row_count, 5))],
        "curves": make_moons(row_count, noise=0.1, random_state=rng.integers(99))[0] + 3,
    }


@parametrize_seeds
def test_irregular_tables_are_inliers_and_have_range_checks(seed):
    for name, x in make_irregular_tables(np.random.default_rng(seed)).items():
        harness = DetectorHarness(x[:1000], np.arange(1000) % 2, seed)
        assert harness.compute_outlier_rate(x[1000:]) < 0.03, name
        assert harness.compute_outlier_rate(1000 * x[x.any(axis=1)]) > 0.98, name


@parametrize_seeds
def test_central_class_is_in_distribution(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(5, size=3000)
    x = np.array([[0, 0], [5, 0], [-5, 0], [0, 5], [0, -5]])[y] + rng.normal(0, 0.5, (3000, 2))
    harness = DetectorHarness(x[:1000], y[:1000], seed)
    assert harness.compute_outlier_rate(x[y == 0]) < 0.02
    assert harness.compute_outlier_rate(x[y == 1] + [0, 5]) > 0.98


@parametrize_seeds
def test_rare_class_with_extreme_values_is_in_distribution(seed):
    x, y = make_blobs(12_000, seed=seed)
    x[::50, 0], y[::50] = np.random.default_rng(seed).normal(500, 20, 240), 3
    assert DetectorHarness(x[:3000], y[:3000], seed).compute_outlier_rate(x[3000::50]) < 0.15


@parametrize_seeds
def test_allow_missing_accepts_nan_values(seed):
    x, y = make_blobs(2000, seed=seed)
    x = np.where(np.random.default_rng(seed).random(x.shape) < 0.1, np.nan, x + 50)
    harness = DetectorHarness(x[:1000], y[:1000], seed, allow_missing=True)
    assert harness.compute_outlier_rate(x[1000:]) < 0.02
    assert_full_contamination(harness, 10 * x, 0 * x)


@parametrize_seeds
@pytest.mark.parametrize("row_count", [12, 40])
def test_detector_fits_on_few_rows(seed, row_count):
    x, y = make_blobs(500, seed=seed)
    harness = DetectorHarness(x[:row_count], y[:row_count], seed)
    assert harness.compute_outlier_rate(x[row_count:]) < 0.1
    assert_full_contamination(harness, 1000 * x)


@pytest.mark.slow
@parametrize_seeds
def test_detects_corrupted_inputs_before_normalization_layer(seed):
    keras.utils.set_random_seed(seed)
    x, y, x_test, _ = split_dataset(*load_breast_cancer(return_X_y=True), seed, 400)

    def build_backbone():
        scaling = keras.layers.Normalization(mean=x.mean(axis=0), variance=x.var(axis=0))
        return build_sequential((30,), scaling, keras.layers.Dense(16, "relu"))

    model = train_ensemble(x, y, backbone=build_backbone, classes=2, members=1)
    assert predict_outputs(model, x_test)["unfamiliar"].mean() < 0.04
    assert_vacuous(predict_outputs(model, np.r_[0 * x_test, x_test / 255]))


@pytest.mark.slow
@parametrize_seeds
def test_saturating_shared_model_does_not_mask_ood_inputs(seed):
    keras.utils.set_random_seed(seed)
    x, y, x_test, _ = load_digit_split(seed)
    shared = build_sequential((64,), keras.layers.Dense(6, "tanh"))
    model = train_ensemble(x, y, classes=10, members=1, shared=shared, epochs=2)
    assert compute_auroc(model, x_test, 10 * x_test) > 0.99
    assert_vacuous(predict_outputs(model, 10 * x_test))


@pytest.mark.slow
@parametrize_seeds
def test_binary_cnn_abstains_on_noise_and_ood_images(seed):
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    y, (v, u) = rng.integers(2, size=600), np.mgrid[-1:1:28j, -1:1:28j]
    tissue = np.kron(rng.normal(0.4, 0.1, (600, 7, 7)), np.ones((4, 4))) - 0.2 * v
    lump = np.hypot(v - rng.uniform(-0.4, 0.4, (600, 1, 1)), u) < 0.3
    x = np.float32(tissue - 0.2 * lump * y[:, None, None] + rng.normal(0, 0.03, tissue.shape))
    discs = (np.hypot(v, u) < 0.9) * rng.uniform(0.3, 0.7, (100, 1, 1))
    layers = keras.layers.Conv2D(8, 3, 2, activation="relu"), keras.layers.GlobalAveragePooling2D()
    model = kc.CreNet(build_sequential((28, 28, 1), *layers), 2)
    model.compile("adam")
    model.fit(x[:400, ..., None], y[:400], epochs=5, verbose=0)
    assert predict_outputs(model, x[400:, ..., None])["unfamiliar"].mean() < 0.04
    assert_vacuous(predict_outputs(model, np.r_[rng.random((100, 28, 28)), discs][..., None]))


def test_sparse_heavy_tailed_columns_are_inliers():
    rng = np.random.default_rng(0)
    x = (rng.random((2500, 300)) < 0.02) * rng.lognormal(0, 1, (2500, 300))
    assert DetectorHarness(x[:500], np.arange(500) % 2).compute_outlier_rate(x[500:]) < 0.02


def test_short_padded_sequence_passes_range_check():
    x = np.random.default_rng(0).normal(size=(1600, 30, 3))
    harness = DetectorHarness(x[:600], np.arange(600) % 2, shape=(None, 3))
    x[600:, 4:] = 0
    features = harness.compute_features(x[600:])
    summary, midpoints = harness.summarize_inputs(x[600:]), np.zeros((1, 1000, 2), "float32")
    _, deviations = harness.detector.compute_signals([features], summary, midpoints)
    assert np.mean(np.max(deviations, axis=1) > 1) < 0.01
