"""Tests `calibrate(distribution_coverage=...)` on simulated votes."""

import keras
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import expit, logit, softmax

import keras_credal as kc
from keras_credal._calibration._cells import RowLayout
from keras_credal._calibration._distribution import fit_distribution_scale, fit_distribution_shape
from keras_credal._calibration._options import restore_options
from keras_credal._calibration._tuning import rank_groups
from keras_credal._tasks import CredalBounds
from keras_credal._tasks._distribution_widening import widen_to_distributions
from keras_credal._tasks._multiclass import MulticlassTask
from keras_credal._tasks._parameters import CalibrationParameters
from tests.helpers import (
    ArrayDataset,
    assert_same_outputs,
    assert_vacuous,
    make_votes,
    predict_outputs,
    train_ensemble,
)

X, Y = make_votes(800, seed=1)
X_TEST, Y_TEST = make_votes(4000, seed=2)
SHAPED = CalibrationParameters(
    distribution_exponent=0.5, distribution_offset=0.003, distribution_lower_ratio=2.0
)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return train_ensemble(*make_votes(600), epochs=5, classes=5)


@pytest.fixture(scope="module")
def model_without_detector():
    keras.utils.set_random_seed(0)
    return train_ensemble(*make_votes(600), epochs=5, classes=5, members=1, distance_aware=False)


def is_covered(labels, lower, upper):
    """Has no tolerance, so a label of 0 or 1 requires a bound of exactly 0 or 1."""
    return ((np.asarray(lower) <= labels) & (labels <= np.asarray(upper))).all(axis=-1)


def compute_coverage(model):
    outputs = predict_outputs(model, X_TEST)
    return is_covered(Y_TEST, outputs["lower"], outputs["upper"]).mean()


def simulate_rows(row_count, classes, rng, vote_count=50):
    """Returns vote shares, and narrow bounds around noisy estimates of their probabilities."""
    logits = 4 * rng.normal(size=(row_count, classes))
    labels = rng.multinomial(vote_count, softmax(logits, axis=-1)) / vote_count
    estimates = np.float32(softmax(logits + 0.7 * rng.normal(size=logits.shape), axis=-1))
    return np.float32(labels), CredalBounds(0.999 * estimates, 0.999 * estimates + 0.001, estimates)


def take_rows(bounds, indices):
    return CredalBounds(*(x[indices] for x in bounds[:3]))


def fit_widening(labels, bounds, coverage):
    """Fits the shape on the first quarter of the rows, and the scale on the others."""
    task, count = MulticlassTask(labels.shape[-1]), len(labels) // 4
    parameters = CalibrationParameters(distribution_coverage=coverage)
    parameters = fit_distribution_shape(
        task, labels[:count], take_rows(bounds, slice(count)), parameters
    )
    scores = task.compute_distribution_scores(labels, bounds, parameters)
    cells = RowLayout.make_independent(len(labels), count).list_cells()
    scale = fit_distribution_scale(scores, cells, coverage, len(labels), lambda n: n - n // 4)
    return parameters._replace(distribution_scale=scale)


def test_widened_bounds_match_linear_programs():
    _, bounds = simulate_rows(6, 4, np.random.default_rng(0))
    actual = widen_to_distributions(bounds, SHAPED._replace(distribution_scale=0.2))
    for index, (lower, upper, p) in enumerate(zip(*bounds[:3], strict=True)):
        shifts = 0.2 * np.sqrt(p * (1 - p) + 0.003)
        limits = np.stack([lower - 2 * shifts, upper + shifts], axis=-1).clip(0, 1)
        for sign, bound in zip([1, -1], actual, strict=True):
            programs = [
                linprog(sign * c, A_eq=[[1] * 4], b_eq=[1], bounds=limits) for c in np.eye(4)
            ]
            np.testing.assert_allclose(bound[index], [sign * x.fun for x in programs], atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3, 100])
def test_score_is_minimum_covering_scale(classes):
    labels, bounds = simulate_rows(500, classes, np.random.default_rng(0), vote_count=5)
    scores = MulticlassTask(classes).compute_distribution_scores(labels, bounds, SHAPED)[:, None]
    widened = widen_to_distributions(bounds, SHAPED._replace(distribution_scale=scores))
    assert is_covered(labels, *widened).all()
    narrower = widen_to_distributions(bounds, SHAPED._replace(distribution_scale=0.97 * scores))
    assert not is_covered(labels, *narrower)[scores[:, 0] > 0.01].any()


@pytest.mark.parametrize("trial_count", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("population_size", [12, 2000], ids=["tied", "untied"])
def test_coverage_holds_over_repeated_draws(population_size, trial_count):
    rng = np.random.default_rng(0)
    labels, bounds = simulate_rows(population_size, 5, rng, vote_count=10)
    assert np.mean(labels == 0) > 0.5
    rates = []
    for _ in range(trial_count):
        indices = rng.integers(population_size, size=80)
        parameters = fit_widening(labels[indices], take_rows(bounds, indices), 0.8)
        # Inference has other rounding errors than calibration.
        rounded = CredalBounds(
            *(x * np.float32(1 + rng.uniform(-3e-7, 3e-7, x.shape)) for x in bounds[:3])
        )
        rates.append(is_covered(labels, *widen_to_distributions(rounded, parameters, np)).mean())
    standard_error = np.std(rates) / trial_count**0.5
    max_excess = 1 / 61 + 1 / population_size
    assert 0.8 - 3 * standard_error <= np.mean(rates) <= 0.8 + max_excess + 3 * standard_error


@pytest.mark.parametrize("classes", [3, 10])
def test_widening_is_narrower_than_constant_widenings(classes):
    rng = np.random.default_rng(0)
    parameters = fit_widening(*simulate_rows(2000, classes, rng), 0.9)
    labels, bounds = simulate_rows(4000, classes, rng)
    lower, upper = widen_to_distributions(bounds, parameters, np)
    coverage = is_covered(labels, lower, upper).mean()
    assert coverage == pytest.approx(0.9, abs=0.025)
    for transform, invert in [(np.float64, np.float64), (logit, expit)]:
        # The baselines are tuned on the test rows, and have a tolerance so that log-odds cover 0.
        below = transform(bounds.lower) - transform(np.minimum(labels + 1e-3, 1))
        above = transform(np.maximum(labels - 1e-3, 0)) - transform(bounds.upper.clip(max=1 - 1e-7))
        shift = np.quantile(np.maximum(below, above).max(axis=-1), coverage)
        baseline = kc.ops.reachable_bounds(
            np.float32(invert(transform(bounds.lower) - shift).clip(0, 1)),
            np.float32(invert(transform(bounds.upper.clip(max=1 - 1e-7)) + shift).clip(0, 1)),
        )
        assert np.mean(upper - lower) < 0.9 * np.mean(np.subtract(*baseline[::-1]))


@pytest.mark.parametrize("uses_dataset", [False, True])
def test_calibrated_model_covers_new_distributions(model, uses_dataset):
    order = np.argsort(Y.max(axis=-1))  # The tuning rows must not depend on the order.
    data = [ArrayDataset(X[order], Y[order])] if uses_dataset else [X[order], Y[order]]
    model.calibrate(*data, distribution_coverage=0.9, verbose=0)
    assert compute_coverage(model) == pytest.approx(0.9, abs=0.04)
    outputs = predict_outputs(model, X_TEST)
    lower, upper = outputs["lower"], outputs["upper"]
    assert (lower.min(), upper.max()) == (0, 1)
    is_nearly_covered = is_covered(Y_TEST, lower - 1e-6, upper + 1e-6)
    assert (is_nearly_covered != is_covered(Y_TEST, lower, upper)).sum() <= 1
    assert ((lower <= outputs["probabilities"]) & (outputs["probabilities"] <= upper)).all()
    np.testing.assert_allclose(kc.ops.reachable_bounds(lower, upper), [lower, upper], atol=1e-5)
    assert outputs["conformal_set"][np.arange(len(Y_TEST)), Y_TEST.argmax(axis=-1)].mean() > 0.87
    assert_vacuous(predict_outputs(model, np.full((2, 6), np.nan, "float32")))


def test_guarantees_hold_together(model):
    options = {"max_error": 0.15, "referral_cost": 0.7, "distribution_coverage": 0.8}
    report = kc.evaluate(model.calibrate(X, Y, **options, verbose=0), X_TEST, Y_TEST, verbose=False)
    assert compute_coverage(model) == pytest.approx(0.8, abs=0.07)
    assert report["accepted_error"] <= 0.15
    assert report["coverage"] > 0.87


def test_entropy_threshold_uses_widened_bounds(model_without_detector):
    model = model_without_detector
    model.calibrate(X, Y, distribution_coverage=0.8, false_alarms=0.2, verbose=0)
    assert compute_coverage(model) == pytest.approx(0.8, abs=0.07)
    assert predict_outputs(model, X_TEST)["unfamiliar"].mean() == pytest.approx(0.2, abs=0.06)


def test_scale_is_independent_of_rows_whose_scores_use_it(model_without_detector):
    """The labels of the rows that set the OOD threshold must not affect the widening."""
    model = model_without_detector
    expected = model.calibrate(X, Y, distribution_coverage=0.8, verbose=0).calibration
    is_held_out = rank_groups(np.arange(len(X)), None) > len(X) // 2
    labels = np.where(is_held_out[:, None], Y[:, ::-1], Y)
    actual = model.calibrate(X, labels, distribution_coverage=0.8, verbose=0).calibration
    assert actual.thresholds != expected.thresholds
    assert actual.distribution_scale == expected.distribution_scale


def test_calibration_is_recorded_saved_and_replaced(model, tmp_path):
    record = model.calibrate(X, Y, distribution_coverage=0.9, verbose=0).calibration
    assert (
        record.distribution_coverage == restore_options(record, True).distribution_coverage == 0.9
    )
    assert restore_options(record, False).distribution_coverage is None
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.calibration == record
    assert_same_outputs(predict_outputs(loaded, X), predict_outputs(model, X))
    report = kc.evaluate(model, X_TEST, Y_TEST, verbose=False)
    assert "whole label distribution lies within the bounds at least 90%" in repr(report)

    model.calibrate(X, false_alarms=0.1, verbose=0)
    assert model.calibration.distribution_scale == record.distribution_scale
    assert "distribution" not in repr(model.calibrate(X, Y, verbose=0).calibration)


@pytest.mark.parametrize(
    ("labels", "coverage", "message"),
    [
        (Y.argmax(axis=-1), 0.9, "requires soft labels.*800 hard labels"),
        (np.eye(5)[Y.argmax(axis=-1)], 0.9, "requires soft labels.*800 hard labels"),
        (None, 0.9, "Without labels.*`distribution_coverage`"),
        (Y, 90, "`distribution_coverage` must be between 0 and 1"),
        (Y, 0.9999, "at least 10999 calibration samples.*Received: 800"),
    ],
)
def test_invalid_request_leaves_model_unchanged(model, labels, coverage, message):
    expected = model.calibration
    with pytest.raises(ValueError, match=message):
        model.calibrate(X, labels, distribution_coverage=coverage, verbose=0)
    assert model.calibration == expected


@pytest.mark.parametrize(("name", "required"), [("model", 11), ("model_without_detector", 26)])
def test_error_gives_exact_required_row_count(name, required, request):
    model = request.getfixturevalue(name)
    options = {"distribution_coverage": 0.9, "coverage": 0.5, "false_alarms": 0, "verbose": 0}
    is_soft = Y.max(axis=-1) < 1
    x, y = X[is_soft], Y[is_soft]
    for row_count in (1, 3, required - 1):
        with pytest.raises(ValueError, match=f"at least {required} .*Received: {row_count},"):
            model.calibrate(x[:row_count], y[:row_count], **options)
    assert model.calibrate(x[:required], y[:required], **options).calibration.distribution_scale > 0
