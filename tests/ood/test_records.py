"""Near-duplicates and overlapping windows do not make new subjects unfamiliar."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import adjusted_rand_score

from keras_credal._ood._blocks import find_neighbour_blocks, find_overlap_blocks
from keras_credal._ood._records import find_records
from keras_credal._ood._shingles import hash_shingles
from tests.helpers import make_blobs
from tests.ood.harness import DetectorHarness, split_dataset


def make_windows(subject_count, stride, seed):
    """Returns shuffled windows and their subjects, each with its own amplitudes and offsets."""
    rng, shape = np.random.default_rng(seed), (subject_count, 1, 3)
    waves = np.sin(np.arange(240)[:, None] / 5 + rng.uniform(0, 7, shape))
    series = waves * rng.lognormal(0, 0.3, shape) + rng.normal(0, 0.5, shape)
    series += rng.normal(0, 0.1, series.shape)
    windows = np.concatenate([series[:, start : start + 40] for start in range(0, 200, stride)])
    order = rng.permutation(len(windows))
    return np.float32(windows[order]), order % subject_count


def test_records_are_recovered_from_uneven_copies():
    rng = np.random.default_rng(0)
    sources = rng.permutation(np.repeat(np.arange(150), rng.integers(1, 20, 150)))
    x = rng.normal(size=(150, 12))[sources] + rng.normal(0, 0.03, (len(sources), 12))
    x *= 10.0 ** np.arange(-6, 6)
    records = find_records(np.float32(x), sources % 2, has_one_unit=False)
    assert adjusted_rand_score(sources, records) == 1


@pytest.mark.parametrize(("classes", "spread"), [(3, 1.0), (3, 0.01), (100, 0.01)])
def test_independent_rows_and_tight_classes_are_not_merged(classes, spread):
    x, y = make_blobs(1500, classes, spread=spread)
    assert len(np.unique(find_records(x, y, has_one_unit=False))) > 1400
    assert len(np.unique(find_neighbour_blocks(x, y))) == 1500


def test_tight_mode_is_not_one_record():
    x, y = make_blobs(1000)
    x[:400] *= 0.001
    assert len(np.unique(find_records(x, y, has_one_unit=False)[:400])) == 400


def test_overlapping_windows_are_grouped_by_recording_despite_padding():
    x, subjects = make_windows(20, 4, seed=0)
    signatures = hash_shingles(np.pad(x, [(0, 0), (0, 30), (0, 0)]))
    assert adjusted_rand_score(subjects, find_overlap_blocks(signatures)) == 1
    assert len(np.unique(find_overlap_blocks(hash_shingles(make_windows(20, 40, 0)[0])))) == 100


@pytest.mark.parametrize("deviation", [0.02, 0.15, 0.3])
def test_new_patients_are_familiar_after_repeated_visits(deviation):
    x, y = load_breast_cancer(return_X_y=True)
    x, y, x_test, _ = split_dataset((x - x.mean(axis=0)) / x.std(axis=0), y, 0, 150)
    rng = np.random.default_rng(0)
    visits = np.repeat(x, 10, axis=0) + rng.normal(0, deviation, (1500, 30))
    harness = DetectorHarness(visits, np.repeat(y, 10))
    assert harness.compute_outlier_rate(x_test + rng.normal(0, deviation, x_test.shape)) < 0.05
    assert harness.compute_outlier_rate(rng.uniform(-5, 5, (200, 30))) == 1


def test_new_subjects_are_familiar_after_overlapping_windows():
    x, subjects = make_windows(20, 4, seed=0)
    harness, x_test = DetectorHarness(x, subjects % 2), make_windows(300, 200, seed=1)[0]
    assert harness.compute_outlier_rate(x_test) < 0.05
    assert harness.compute_outlier_rate(np.random.default_rng(0).normal(0, 2, x_test.shape)) == 1


def test_frequent_records_without_a_prototype_are_familiar():
    """Three records are a sixth of the rows, but too few to be stored as a mean."""
    x, y = make_blobs(1000)
    frequent = np.float32(7 * np.eye(6)[:3] + x[:3])
    harness = DetectorHarness(
        np.r_[x, np.repeat(frequent, 70, axis=0)], np.r_[y, np.repeat(y[:3], 70)]
    )
    assert harness.compute_outlier_rate(frequent) == 0
    assert harness.compute_outlier_rate(100 * x) == 1


def test_few_tight_clusters_are_modes_and_not_records():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 5, (6, 8))[np.arange(480) % 6] + rng.normal(0, 0.05, (480, 8))
    harness = DetectorHarness(x[:240], np.arange(240) % 2)
    assert harness.compute_outlier_rate(x[240:]) < 0.02
    assert harness.compute_outlier_rate(x[240:] + 1) == 1


def test_idle_readings_are_familiar_among_near_duplicates():
    rng = np.random.default_rng(0)
    x, y = make_blobs(1000, features=10)
    x = np.r_[np.repeat(x[:100], 6, axis=0), np.full((800, 10), 9)]
    x += rng.normal(0, 0.01, x.shape)
    assert DetectorHarness(x[:1000], y).compute_outlier_rate(x[1000:]) < 0.02


def test_single_visits_do_not_join_other_subjects():
    rng = np.random.default_rng(0)
    subjects = np.r_[np.repeat(np.arange(100), 6), np.arange(100, 250)]
    x = rng.normal(size=(250, 20))[subjects] + rng.normal(0, 0.35, (750, 20))
    assert adjusted_rand_score(subjects, find_neighbour_blocks(np.float32(x), subjects % 2)) > 0.5
