"""No training row, and no single row's value, is stored."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer

from keras_credal._ood import _prototypes
from keras_credal._ood._groups import merge_rare_classes, split_groups
from tests.ood.harness import SEEDS, DetectorHarness, split_dataset

parametrize_seeds = pytest.mark.parametrize("seed", SEEDS)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=30), st.integers(1, 80), st.booleans())
def test_every_group_has_five_rows(counts, max_groups, are_identical):
    labels = np.repeat(np.arange(len(counts) + 1), [5, *counts])
    x = np.random.default_rng(max_groups).normal(size=(len(labels), 3)).astype("float32")
    groups = split_groups(0 * x if are_identical else x, merge_rare_classes(labels), max_groups)
    assert np.bincount(groups).min() >= 5
    assert groups.max() < max_groups


def reconstruct_prototypes(harness):
    """Inverts the stored transforms, to recover the prototypes in input space."""
    state = harness.detector.distances[1].get_arrays()
    rank = len(state.origin)
    kernel = state.kernel[:rank, state.bias > -100]
    clipped = (kernel.T * rank / 2 / state.gains[:rank] ** 2) @ state.basis[:, :rank].T
    return np.arctanh(clipped) / state.scale + state.origin


def assert_no_row_is_stored(harness, x):
    prototypes = reconstruct_prototypes(harness)
    # Validates the inversion: means of disjoint groups of similar size average to the data's mean.
    np.testing.assert_allclose(prototypes.mean(axis=0), x.mean(axis=0), atol=0.3)
    assert cdist(prototypes, x).min() > 0.4 * np.sqrt(x.shape[1])


@parametrize_seeds
def test_classes_of_one_row_and_repeated_rows_are_not_stored(seed):
    x = np.random.default_rng(seed).normal(size=(200, 40))
    y = np.r_[np.zeros(150, int), 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, np.arange(5, 45)]
    assert_no_row_is_stored(DetectorHarness(np.tile(x, (10, 1)), np.tile(y, 10), seed), x)


@pytest.mark.parametrize(
    ("copy_counts", "deviation"),
    [([5], 0.001), ([30], 0.05), ([1, 2, 7, 20], 0.02), ([1] * 19 + [40], 0.02)],
    ids=["five", "thirty", "uneven", "few_records"],
)
def test_no_stored_vector_is_near_a_record_with_near_duplicates(copy_counts, deviation):
    x, y, _, _ = split_dataset(*load_breast_cancer(return_X_y=True), 0, 100)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    records = np.repeat(np.arange(100), np.resize(copy_counts, 100))
    copies = x[records] + np.random.default_rng(0).normal(0, deviation, (len(records), 30))
    harness = DetectorHarness(copies, y[records])
    state = harness.detector.distances[1].get_arrays()
    tolerances = 0.05 * np.sort(cdist(x, x), axis=1)[:, 1]

    prototypes = reconstruct_prototypes(harness)
    np.testing.assert_allclose(prototypes.mean(axis=0), 0, atol=0.3)
    anchors, slopes = harness.detector.range_check.get_arrays()
    limits = np.reshape([anchors, anchors + 1 / slopes], (4, 31))[:, :30]
    assert (cdist(np.r_[prototypes, limits, [state.origin]], x) > tolerances).all()
    # A basis vector has no length, so each record is compared with its own projection on it.
    u = np.tanh((x - state.origin) * state.scale)
    for vector in state.basis.T:
        decoded = np.arctanh(np.outer(u @ vector, vector).clip(-0.999, 0.999)) / state.scale
        assert (np.linalg.norm(decoded + state.origin - x, axis=1) > tolerances).all()


@parametrize_seeds
def test_no_weight_is_a_value_of_the_data(seed):
    x = np.random.default_rng(seed).lognormal(3, 1, (101, 6)).astype("float32")
    harness = DetectorHarness(np.tile(x, (6, 1)), np.tile(np.arange(101) % 2, 6), seed)
    anchors, slopes = harness.detector.range_check.get_arrays()
    stored = np.concatenate([anchors + 1 / slopes, *map(np.ravel, harness.detector.get_weights())])
    assert not np.isin(np.r_[x.ravel(), np.ptp(x, axis=1)], stored).any()


def test_range_limits_do_not_depend_on_outlier_magnitude():
    x = np.random.default_rng(0).normal(size=(500, 6))
    limits = []
    for value in (999, 77777):
        x[0, 0] = value
        limits.append(DetectorHarness(x, np.arange(500) % 2).detector.range_check.get_arrays())
    np.testing.assert_array_equal(*limits)


def test_basis_does_not_span_few_high_dimensional_rows():
    x = np.random.default_rng(0).normal(size=(20, 300)).astype("float32")
    size, metric = _prototypes.Size(300, 128, 700), _prototypes.Metric(0.03, False)
    state = _prototypes.fit_prototypes(size, x, np.zeros(20, int), metric)
    u = np.tanh((x - state.origin) * state.scale)
    assert (np.square(u @ state.basis).sum(axis=1) / np.square(u).sum(axis=1)).max() < 0.8


def test_fewer_than_five_rows_leave_state_unchanged():
    x = np.random.default_rng(0).normal(size=(300, 6))
    harness = DetectorHarness(x, np.arange(300) % 2)
    before = harness.detector.get_weights()
    harness.adapt(np.tile(x[:4] + 50, (8, 1)), np.zeros(32, int), allow_extend=True)
    np.testing.assert_equal(harness.detector.get_weights(), before)
    one, other = (
        DetectorHarness(part, np.arange(4) % 2).detector.get_weights() for part in (x[:4], x[4:8])
    )
    np.testing.assert_equal(one, other)
