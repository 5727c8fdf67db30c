"""Compares the corrected intervals with known probabilities, on scikit-learn's regressions."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression

from keras_credal._heads import HeadSample
from keras_credal._heads._correction import compute_half_widths, fit_half_widths, fit_midpoints
from keras_credal._heads._lack_of_fit import estimate_squared_bias
from keras_credal._tasks._multiclass import MulticlassTask


def sample_dataset(rng, coefficients, row_count):
    x = np.float32(rng.normal(size=(row_count, len(coefficients))) + 1)
    probabilities = softmax((x - 1) @ coefficients, axis=1)
    return x, rng.multinomial(1, probabilities).argmax(axis=1), probabilities


def fit_member(x, logits, y, population_size=None, weights=None, is_extension=False):
    weights = np.ones(len(x), "float32") if weights is None else weights
    sample = HeadSample({}, y, weights, population_size or len(x), is_extension=is_extension)
    task = MulticlassTask(logits.shape[1])
    return fit_midpoints(task, np.float32(x), np.float32(logits), sample)


def predict_probabilities(fit, x, logits):
    return softmax(fit.scale * logits + x @ fit.residual.kernel + fit.residual.bias, axis=1)


def predict_half_widths(fit, x, level=0.9):
    kernel, bias = fit_half_widths(fit, compute_half_widths([fit], level))
    kernel = fit.components.basis @ kernel
    return np.logaddexp(0, x @ kernel + bias)


@pytest.mark.parametrize(
    ("class_count", "feature_count", "row_count"), [(2, 5, 1000), (4, 6, 1000), (2, 80, 4000)]
)
def test_intervals_cover_true_probabilities(class_count, feature_count, row_count):
    """A regression has no backbone, whose variance the intervals allow for, so they are wider."""
    rng = np.random.default_rng(class_count)
    coefficients = rng.normal(size=(feature_count, class_count)) * 1.5 / np.sqrt(feature_count)
    ratios = []
    for _ in range(200 // feature_count + 3):
        x, y, _ = sample_dataset(rng, coefficients, row_count)
        test_inputs, _, expected = sample_dataset(rng, coefficients, 200)
        regression = LogisticRegression(alpha=1e-4).fit(x, y)
        fit = fit_member(x, regression.predict_log_proba(x), y)
        actual = predict_probabilities(fit, test_inputs, regression.predict_log_proba(test_inputs))
        ratios.append(abs(logit(actual) - logit(expected)) / predict_half_widths(fit, test_inputs))
    assert 0.25 < np.quantile(ratios, 0.9) < 1


def test_sampling_variance_is_inversely_proportional_to_row_count():
    coefficients = np.random.default_rng(0).normal(size=(5, 3))
    x, _, _ = sample_dataset(np.random.default_rng(1), coefficients, 2000)
    small, large = (fit_member(x, (x - 1) @ coefficients, None, size) for size in (2000, 200_000))
    np.testing.assert_allclose(small.variances / large.variances, 100, rtol=0.15)


@pytest.mark.parametrize("amplitude", [0, 0.4])
def test_lack_of_fit_estimates_squared_bias(amplitude):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(30_000, 2)))
    bias = amplitude * np.cos(2 * x[:, :1])
    y = np.float32(rng.random((30_000, 1)) < expit(bias - bias.mean()))
    estimate = estimate_squared_bias(x, np.full_like(y, 0.5), y, np.ones(30_000))
    assert estimate == pytest.approx(bias.var(), rel=0.2)


def test_missed_rare_cluster_leaves_other_rows_informative():
    x = np.float32(np.random.default_rng(0).normal(size=(5000, 2)))
    x[:30] += 20
    y = np.float32(np.arange(5000) < 30)[:, None]
    squared_bias = estimate_squared_bias(x, np.full_like(y, 1e-3), y, np.ones(5000))
    assert 1e-3 < expit(logit(1e-3) + 1.645 * squared_bias**0.5) < 0.01


def test_biased_logits_are_refitted_as_by_logistic_regression():
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(5, 3))
    x, y, expected = sample_dataset(rng, coefficients, 20_000)
    logits = 0.5 * (x - 1) @ coefficients + [0.5, 0, 0] + 0.2 * x[:, :3]
    actual = predict_probabilities(fit_member(x, logits, y), x, logits)
    regression_error = abs(LogisticRegression().fit(x, y).predict_proba(x) - expected).mean()
    assert abs(actual - expected).mean() < 2 * regression_error < 0.01


def test_soft_labels_and_weights_determine_probability():
    x = np.random.default_rng(0).normal(size=(4000, 3))
    logits = np.zeros((4000, 2))
    soft = fit_member(x, logits, np.tile(np.float32([0.7, 0.3]), (4000, 1)))
    y = np.arange(4000) % 2
    weighted = fit_member(x, logits, y, weights=np.float32([0.7, 0.3])[y])
    for fit in (soft, weighted):
        assert predict_probabilities(fit, x, logits)[:, 1].mean() == pytest.approx(0.3, abs=0.01)


def test_scale_stays_bounded_if_every_training_row_is_fitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 100))
    logits = np.c_[0 * x[:, 0], 2 * np.sign(x[:, 0])]
    fit = fit_member(x, logits, np.int32(x[:, 0] > 0), is_extension=True)
    assert expit(2 * fit.scale) < 0.97
    assert not fit.residual.kernel.any()


def test_kernels_do_not_leak_single_row():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 300))
    fit = fit_member(x, rng.normal(size=(60, 40)), np.arange(60) % 40)
    width_kernel, _ = fit_half_widths(fit, compute_half_widths([fit], 0.9))
    kernels = np.c_[fit.residual.kernel, fit.components.basis @ width_kernel]
    assert np.linalg.matrix_rank(np.float32(kernels)) <= 60 // 5


def test_rounding_noise_in_features_is_not_amplified():
    rng = np.random.default_rng(0)
    x, other = 1 + 2e-7 * rng.normal(size=(2, 200, 30))
    fit = fit_member(x, 1e-7 * rng.normal(size=(200, 3)), np.arange(200) % 3)
    np.testing.assert_allclose(predict_half_widths(fit, x), predict_half_widths(fit, other), 1e-5)
    assert abs((x - other) @ fit.residual.kernel).max() < 1e-6


def test_half_widths_are_finite_for_constant_features_and_saturated_logits():
    fit = fit_member(np.ones((9, 3)), np.tile([0.0, 900.0], (9, 1)), np.arange(9) % 2)
    assert np.isfinite(predict_half_widths(fit, np.eye(3))).all()
