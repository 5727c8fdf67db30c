"""A subpopulation of 20 training rows is flagged at most at twice the overall rate plus 0.05."""

import keras
import numpy as np
import pytest

import keras_credal as kc
from keras_credal._data._sample import StratifiedReservoir
from keras_credal._ood import _distance
from keras_credal._ood._sensitivity import select_unusual_rows
from tests.helpers import build_sequential, make_blobs, predict_outputs
from tests.ood.harness import DetectorHarness

KINDS = ["category", "sparse_column", "cluster", "class"]


def make_table(kind, row_count, minority_size, seed):
    """The first `minority_size` rows are the minority."""
    rng, is_minority = np.random.default_rng(seed), np.arange(row_count) < minority_size
    x, y = make_blobs(row_count, seed=seed + 100, features=10)
    if kind == "category":
        x = np.c_[x, is_minority, ~is_minority]
    elif kind == "sparse_column":
        x = np.c_[x, is_minority * rng.uniform(5, 15, row_count)]
    elif kind == "cluster":
        x[is_minority] = rng.normal(5, 1, (minority_size, 10))
    else:
        x[is_minority], y[is_minority] = rng.normal(-4, 2, (minority_size, 10)), 3
    return np.float32(x), y


def sample_stream(x, y, batch_size):
    reservoir = StratifiedReservoir(4, 4096, 64, select_unusual_rows)
    for start in range(0, len(x), batch_size):
        labels = y[start : start + batch_size]
        reservoir.add_batch(x[start : start + batch_size], labels, np.ones(len(labels)))
    (uniform,) = reservoir.iterate_groups()
    (unusual,) = reservoir.list_unusual_groups([uniform])
    return uniform, unusual


class SamplingHarness(DetectorHarness):
    def sample_rows(self, x, y):
        uniform, unusual = sample_stream(x, y, len(x))
        x, y = np.r_[uniform.x, unusual.x], np.r_[uniform.strata, unusual.strata]
        return x, y, np.arange(len(x)) < len(uniform.x)


def assert_within_limit(minority_scores, scores):
    """Checks the default threshold, and the one that calibration gives."""
    for threshold in (3, np.quantile(scores, 0.95)):
        assert np.mean(minority_scores > threshold) <= 2 * np.mean(scores > threshold) + 0.05


@pytest.mark.parametrize(
    ("harness_type", "row_count"), [(DetectorHarness, 1000), (SamplingHarness, 30_000)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_minority_is_familiar_and_other_inputs_are_not(kind, harness_type, row_count):
    harness = harness_type(*make_table(kind, row_count, 20, seed=0))
    x, _ = make_table(kind, 2500, 500, seed=1)
    assert_within_limit(*np.split(harness(x).ood_score, [500]))
    assert harness.compute_outlier_rate(x[500:]) < 0.02
    assert harness.compute_outlier_rate(100 * x) == 1
    x[:, :10] = np.random.default_rng(0).uniform(-12, 12, (2500, 10))
    assert harness.compute_outlier_rate(x) > 0.95


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_reservoir_retains_small_minority_beside_large_one(order):
    x, y = make_table("category", 100_000, 20, seed=0)
    x[1000:3000, 0] += 50
    uniform, unusual = sample_stream(x[::order], y[::order], 500)
    assert uniform.x[:, 10].sum() + unusual.x[:, 10].sum() == 20
    assert np.mean(uniform.x[:, 0] > 25) == pytest.approx(0.02, abs=0.007)
    assert len(unusual.x) <= 1024


def test_scattered_outliers_are_no_minority(monkeypatch):
    x, y = make_blobs(3000, features=10)
    rng = np.random.default_rng(0)
    x[:30, 0] = rng.uniform(10, 20, 30)
    x[:30, 1:] = rng.normal(0, 10, (30, 9))
    unknown = x[30:] + 15 * np.eye(10)[0]
    actual = DetectorHarness(x, y)(unknown).ood_score
    monkeypatch.setattr(_distance, "find_minorities", lambda x, *_, **__: np.full(len(x), -1))
    np.testing.assert_array_equal(actual, DetectorHarness(x, y)(unknown).ood_score)


@pytest.mark.slow
def test_rare_category_is_familiar_before_and_after_calibration():
    keras.utils.set_random_seed(0)
    x, y = make_table("category", 20_000, 20, seed=0)
    scaling = keras.layers.Normalization(mean=x.mean(axis=0), variance=x.var(axis=0))
    model = kc.CreNet(build_sequential((12,), scaling, keras.layers.Dense(16, "relu")), 3)
    model.compile("adam")
    model.fit(x, y, batch_size=256, verbose=0)
    x, _ = make_table("category", 2500, 500, seed=1)
    for _ in range(2):
        minority, others = np.split(predict_outputs(model, x)["unfamiliar"], [500])
        assert minority.mean() <= 2 * others.mean() + 0.05
        model.calibrate(make_table("category", 1000, 1, seed=2)[0], verbose=0)


def append_categories(x, categories, category_count):
    return np.float32(np.c_[x, np.eye(category_count)[categories]])


def test_unseen_category_is_familiar_if_many_occur_once():
    weights = np.arange(1, 151) ** -1.6
    categories = np.random.default_rng(0).choice(150, 4000, p=weights / weights.sum())
    x, y = make_blobs(4000)
    x = append_categories(x, categories, 150)
    is_unseen = ~np.isin(categories, categories[:1000])
    assert DetectorHarness(x[:1000], y[:1000]).compute_outlier_rate(x[is_unseen]) < 0.1


def test_reservoir_retains_each_of_many_rare_categories():
    x, y = make_blobs(12_000)
    categories = np.r_[np.repeat(np.arange(1, 81), 20), np.zeros(10_400, int)]
    x = append_categories(x, np.random.default_rng(0).permutation(categories), 81)
    uniform, unusual = sample_stream(x, y, 2000)
    assert np.r_[uniform.x, unusual.x][:, -80:].sum(axis=0).min() >= 10
