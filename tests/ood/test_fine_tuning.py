"""A later `fit` and `adapt(extend=True)` keep earlier inputs familiar. `adapt` replaces them."""

import keras
import numpy as np
import pytest

from tests.helpers import build_sequential, make_blobs, predict_outputs, train_ensemble
from tests.ood.harness import SEEDS, DetectorHarness, load_digit_split
from tests.ood.test_corrupted_inputs import make_irregular_tables

parametrize_seeds = pytest.mark.parametrize("seed", SEEDS)


@parametrize_seeds
@pytest.mark.parametrize("has_inputs", [True, False], ids=["numbers", "tokens"])
def test_fine_tuning_on_subset_retains_inliers_under_feature_drift(seed, has_inputs):
    x, y, x_test, _ = load_digit_split(seed)
    harness = DetectorHarness(x, y, seed, has_inputs=has_inputs)
    for subset in (slice(3), slice(16), y == 3):
        harness.kernel += np.random.default_rng(seed).normal(0, 0.015, harness.kernel.shape)
        assert harness.adapt(x[subset], y[subset], allow_extend=True)
        assert harness.compute_outlier_rate(x_test) < 0.03
        assert harness.compute_outlier_rate(1 - x_test) > 0.98


@parametrize_seeds
def test_fine_tuning_compensates_for_large_feature_drift(seed):
    x, y, x_test, _ = load_digit_split(seed)
    harness = DetectorHarness(x, y, seed)
    harness.kernel += np.random.default_rng(seed).normal(0, 0.5, harness.kernel.shape)
    assert np.median(harness(x_test).ood_score) > 1
    harness.adapt(x[:16], y[:16], allow_extend=True)
    assert np.median(harness(x_test).ood_score) < 0.5
    assert harness(x_test).contamination.mean() < 0.03


@parametrize_seeds
def test_fine_tuning_adds_new_distributions_and_retains_previous_ones(seed):
    x, y, x_test, _ = load_digit_split(seed)
    harness, transforms = DetectorHarness(x, y, seed), [lambda x: x]
    for transform in (lambda x: 1 - x, lambda x: x - 5):
        assert harness.compute_outlier_rate(transform(x_test)) == 1
        assert harness.adapt(transform(x[:30]), y[:30], allow_extend=True)
        transforms.append(transform)
        assert max(harness.compute_outlier_rate(apply(x_test)) for apply in transforms) < 0.1
        assert harness.compute_outlier_rate(np.random.default_rng(seed).random(x_test.shape)) > 0.95


def test_fine_tuning_extends_state_without_free_prototypes():
    x, y, x_test, _ = load_digit_split(0)
    harness = DetectorHarness(x, y)
    for shift in range(1, 7):
        harness.adapt(np.roll(x[:40], shift, axis=1), y[:40], allow_extend=True)
    assert (
        max(harness.compute_outlier_rate(np.roll(x_test, shift, axis=1)) for shift in range(7))
        < 0.1
    )
    assert harness.compute_outlier_rate(10 * x_test) == 1


@parametrize_seeds
@pytest.mark.parametrize("row_count", [100, 700])
def test_adapt_replaces_state(seed, row_count):
    x, y, x_test, _ = load_digit_split(seed)
    harness = DetectorHarness(x, y, seed)
    harness.adapt(1 - x[:row_count], y[:row_count])
    assert harness.compute_outlier_rate(1 - x_test) < 0.04
    assert harness.compute_outlier_rate(x_test) == 1


@pytest.mark.parametrize("has_inputs", [True, False], ids=["numbers", "tokens"])
def test_large_sample_of_new_distribution_retains_previous_one(has_inputs):
    x, y, x_test, _ = load_digit_split(0)
    harness = DetectorHarness(x[:500], y[:500], has_inputs=has_inputs)
    assert harness.adapt(1 - x, y, allow_extend=True)
    assert harness.compute_outlier_rate(1 - x_test) < 0.04
    assert harness.compute_outlier_rate(x_test) < 0.04


@pytest.mark.parametrize("has_inputs", [True, False], ids=["numbers", "tokens"])
def test_same_rows_after_any_drift_give_fresh_detector(has_inputs):
    x, y, _, _ = load_digit_split(0)
    harness, fresh = (DetectorHarness(x, y, seed, has_inputs=has_inputs) for seed in (0, 1))
    harness.kernel = fresh.kernel
    assert not harness.adapt(x, y, allow_extend=True)
    np.testing.assert_equal(harness.detector.get_weights(), fresh.detector.get_weights())


@pytest.mark.parametrize("name", ["sparse", "rare categories"])
def test_irregular_table_covers_its_own_prototypes(name):
    x = make_irregular_tables(np.random.default_rng(0), 4000)[name]
    y = np.arange(len(x)) % 2
    assert not DetectorHarness(x, y).adapt(x, y, allow_extend=True)


@pytest.mark.parametrize("class_count", [10, 2], ids=["a class", "part of a class"])
def test_sample_without_one_digit_does_not_replace_state(class_count):
    x, y, x_test, y_test = load_digit_split(0)
    harness = DetectorHarness(x, y % class_count)
    expected = harness.compute_outlier_rate(x_test[y_test == 4])
    assert harness.adapt(x[y != 4], y[y != 4] % class_count, allow_extend=True)
    assert harness.compute_outlier_rate(x_test[y_test == 4]) <= expected


@pytest.mark.parametrize("row_count", [20, 200])
def test_small_site_survives_fit_on_first_site(row_count):
    x, y = make_blobs(2500)
    harness = DetectorHarness(x[:2000], y[:2000])
    harness.adapt(x[:row_count] + 15, y[:row_count], allow_extend=True)
    harness.adapt(x[:2000], y[:2000], allow_extend=True)
    assert harness.compute_outlier_rate(x[2000:] + 15) < 0.1


def test_minority_site_in_later_sample_becomes_familiar():
    x, y = make_blobs(2500)
    harness = DetectorHarness(x[:2000] + 15, y[:2000])
    harness.adapt(x[:2000], y[:2000], allow_extend=True)
    harness.adapt(np.r_[x[:1970], x[1970:2000] - 8], y[:2000], allow_extend=True)
    assert max(harness.compute_outlier_rate(x[2000:] + shift) for shift in (15, 0, -8)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("width", [6, 200], ids=["full rank", "low rank"])
def test_more_sites_than_spare_prototypes_stay_familiar(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1200, width)), np.arange(1200) % 2
    shifts = np.r_[np.zeros((1, width)), rng.normal(0, 8 if width < 10 else 2, (20, width))]
    harness = DetectorHarness(x[:1000], y[:1000])
    for shift in shifts[1:]:
        assert harness.adapt(x[:500] + shift, y[:500], allow_extend=True)
    assert max(harness.compute_outlier_rate(x[1000:] + shift) for shift in shifts) < 0.05
    assert harness.compute_outlier_rate(rng.normal(0, 30, (200, width))) > 0.95


@pytest.mark.slow
def test_fit_retains_sites_and_adapt_replaces_them_unless_extended(monkeypatch):
    x, y = make_blobs(1800)
    model = train_ensemble(x[:1500], y[:1500], epochs=1, members=2)
    heads, extensions = model._prediction_layer.heads, []
    fit_correction = type(heads).fit_correction

    def record_sample(self, sample, members):
        extensions.append(sample.is_extension)
        fit_correction(self, sample, members)

    def list_familiar_shifts():
        rates = {v: predict_outputs(model, x[1500:] + v)["unfamiliar"].mean() for v in (0, 15, -15)}
        assert all(rate < 0.05 or rate > 0.95 for rate in rates.values()), rates
        return [shift for shift, rate in rates.items() if rate < 0.05]

    monkeypatch.setattr(type(heads), "fit_correction", record_sample)
    model.fit(x[:1500], y[:1500], epochs=10, verbose=0)
    for _ in range(3):
        model.fit(x[:1500] + 15, y[:1500], verbose=0)
    assert list_familiar_shifts() == [0, 15]
    assert extensions == [False, True, True, True]
    model.adapt(x[:1500] - 15, y[:1500], extend=True, verbose=0)
    assert list_familiar_shifts() == [0, 15, -15]
    assert len(extensions) == 4  # No weight has changed.
    model.adapt(x[:1500] - 15, y[:1500], verbose=0)
    assert list_familiar_shifts() == [-15]


@parametrize_seeds
@pytest.mark.slow
def test_fine_tuning_extends_state_of_reloaded_model(seed, tmp_path):
    keras.utils.set_random_seed(seed)
    x, y, x_test, _ = load_digit_split(seed)
    model = train_ensemble(
        x, y, backbone=lambda: build_sequential((64,), keras.layers.Dense(64, "relu")), classes=10
    )
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.optimizer.learning_rate = 1e-3
    for subset in (slice(16), y == 3):
        model.fit(x[subset], y[subset], epochs=2, verbose=0)
        assert predict_outputs(model, x_test)["unfamiliar"].mean() < 0.04
        assert predict_outputs(model, 1 - x_test)["abstain"].mean() > 0.98
    model.adapt(x[y == 3], y[y == 3])
    assert predict_outputs(model, x_test)["unfamiliar"].mean() > 0.5


@pytest.mark.parametrize("digit", [1, 9])
def test_sample_without_part_of_a_class_extends_state(digit):
    x, y, _, _ = load_digit_split(0)
    assert DetectorHarness(x, y % 2).adapt(x[y != digit], y[y != digit] % 2, allow_extend=True)


def test_sample_without_a_few_of_many_classes_extends_state():
    x, y = make_blobs(3000, 100, features=8)
    assert DetectorHarness(x, y).adapt(x[y >= 5], y[y >= 5], allow_extend=True)


def test_few_corrupted_rows_in_later_fits_stay_outliers():
    x, y, x_test, _ = load_digit_split(0)
    harness, noise = DetectorHarness(x, y), np.random.default_rng(0).random(x_test.shape)
    for rows, corrupted in zip(np.split(x_test[:400], 4), np.split(noise[:12], 4), strict=True):
        harness.adapt(np.r_[rows, corrupted], np.arange(103) % 10, allow_extend=True)
    assert harness.compute_outlier_rate(noise[12:]) > 0.98
