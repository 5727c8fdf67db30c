"""The formulas, the sizes, and every transform of input."""

import tracemalloc

import numpy as np
import pytest
from keras import ops, tree
from scipy.spatial.distance import cdist

from keras_credal._backend import to_numpy
from keras_credal._ood import (
    DetectorLayout,
    DetectorSample,
    OODDetector,
    _fusion,
    _prototypes,
    fit_detectors,
    get_min_rows_per_class,
)
from keras_credal._ood._groups import split_groups
from keras_credal._ood._signal import InputSummary
from tests.helpers import make_blobs
from tests.ood.harness import SEEDS, DetectorHarness, load_digit_split


def summarize_inputs(detector, member_inputs, raw_inputs=()):
    return detector.summarize_inputs(
        *(list(map(ops.convert_to_tensor, x)) for x in (member_inputs, raw_inputs))
    )


def fit_on_arrays(detectors, features, labels, member_inputs, raw_inputs=()):
    summary = tree.map_structure(
        to_numpy, summarize_inputs(detectors[0], member_inputs, raw_inputs)
    )
    examples = np.repeat(np.arange(len(labels)), labels[0].size)
    sample = DetectorSample(summary, examples, labels.ravel(), examples)
    fit_detectors(
        detectors,
        [[features.reshape(labels.size, -1)]] * len(detectors),
        sample,
    )


def compute_scores(detector, features, *inputs):
    midpoints = ops.zeros((1, features[..., 0].size, 2))
    scores = detector.compute_scores(
        [ops.convert_to_tensor(features)], summarize_inputs(detector, *inputs), midpoints
    )
    return tree.map_structure(to_numpy, scores)


@pytest.mark.parametrize("rank", [8, 3], ids=["full", "reduced"])
def test_signals_follow_mahalanobis_distance_to_the_nearest_mean(rank, monkeypatch):
    monkeypatch.setattr(_prototypes, "_RADIUS_DISCOUNT", 0)
    rng, y = np.random.default_rng(0), np.arange(600) % 4
    x = np.float32(rng.normal(size=(600, 8)) @ rng.normal(size=(8, 8)) + 6 * np.eye(8)[y])
    state = _prototypes.fit_prototypes(
        _prototypes.Size(8, rank, 4), x, y, _prototypes.Metric(0.1, False)
    )

    u = np.float64(np.tanh((x - state.origin) * state.scale))
    leading = np.linalg.svd(u, full_matrices=False)[2][:rank]
    inside, outside = leading.T @ leading, np.eye(8) - leading.T @ leading
    means = np.stack([u[y == k].mean(axis=0) for k in range(4)]) @ inside
    scatter = u @ inside - means[y]
    covariance = scatter.T @ scatter / (600 - 4)
    covariance += outside * np.mean(np.square(u @ outside).sum(axis=1)) / max(8 - rank, 1)
    covariance += np.eye(8) * (0.1 * np.trace(covariance) / 8 + 1e-3 * np.mean(u * u))
    squares = (
        cdist(u, np.r_[means, np.zeros((1, 8))], "mahalanobis", VI=np.linalg.inv(covariance)) ** 2
    )
    squares /= squares[:, -1].mean()
    distance = squares[:, :-1].min(axis=1)

    actual = np.hstack(_prototypes.compute_distances(state, x, np))
    expected = np.c_[distance, distance / (squares[:, -1] + state.padding)]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_groups_follow_clusters_within_a_class():
    cluster = np.arange(120) % 6
    x = np.float32(
        np.c_[cluster**2, cluster % 2] + np.random.default_rng(0).normal(0, 0.01, (120, 2))
    )
    groups = split_groups(x, np.zeros(120, int), 6)
    assert len(set(zip(groups, cluster, strict=True))) == len(set(groups)) == 6


@pytest.mark.parametrize("seed", SEEDS)
def test_p_value_is_approximately_uniform_on_held_out_rows(seed):
    x, y = make_blobs(5000, seed=seed)
    scores = DetectorHarness(x[:2000], y[:2000], seed)(x[2000:])
    rates = [np.mean(scores.p_value < level) for level in (0.05, 0.2, 0.5, 0.8)]
    assert rates == pytest.approx([0.05, 0.2, 0.5, 0.8], rel=0.2, abs=0.035)
    assert scores.contamination.mean() < 0.03
    assert np.diff(scores.p_value[np.argsort(scores.ood_score)]).max() < 1e-6


def test_p_value_is_approximately_uniform_after_single_fit_on_full_sample():
    x, y = make_blobs(7000)
    p_value = DetectorHarness(x[:4096], y[:4096])(x[4096:]).p_value
    assert [np.mean(p_value < level) for level in (0.1, 0.5)] == pytest.approx([0.1, 0.5], abs=0.05)


def test_fusion_downweights_scores_below_median():
    state = _fusion.fit_fusion(np.random.default_rng(0).normal(size=(2000, 2)))
    state = _fusion.Fusion(*(ops.convert_to_tensor(x, "float32") for x in state))
    signals = ops.convert_to_tensor([[0, 0, 0, 0], [6, 0, 0, 0], [6, -6, 0, 0]], "float32")
    baseline, high, mixed = to_numpy(
        _fusion.fuse_scores(state, _fusion.make_equal_weights(2, 2), signals, None).ood_score
    )
    assert mixed - baseline == pytest.approx(0.9 * (high - baseline), rel=0.02)


def test_only_outliers_are_contaminated():
    x, y = make_blobs(600)
    scores = DetectorHarness(x, y)(x * np.geomspace(1, 20, 600)[:, None])
    np.testing.assert_array_equal(scores.contamination > 0, scores.ood_score > 3)
    np.testing.assert_array_equal(scores.is_outlier, scores.ood_score > 3)
    np.testing.assert_array_equal(scores.contamination == 1, scores.ood_score >= 7)
    assert 0.1 < scores.is_outlier.mean() < 0.9


def test_features_of_any_member_can_flag_outlier():
    x, y = make_blobs(600, features=12)
    members = [x, np.sin(x), -x]
    detector, summary = (
        OODDetector(DetectorLayout(12, 3, (), (), 1000, False, 3)),
        InputSummary([], {}),
    )
    fit_detectors([detector], [members], DetectorSample(summary, np.arange(600), y, np.arange(600)))

    def compute_outlier_rate(members):
        return to_numpy(
            detector.compute_scores(
                list(map(ops.convert_to_tensor, members)), summary, ops.zeros((1, 600, 3))
            ).is_outlier
        ).mean()

    assert compute_outlier_rate(members) < 0.02
    for index in range(3):
        assert (
            compute_outlier_rate([x + 20 * (other == index) for other, x in enumerate(members)])
            == 1
        )


def test_scores_are_invariant_to_duplicates_and_order():
    x, y, _, _ = load_digit_split(0)
    order = np.random.default_rng(0).permutation(np.tile(np.arange(300), 3))
    harness = DetectorHarness(x[:300], y[:300])
    once = harness(x[300:]).ood_score
    harness.adapt(x[order], y[order])
    np.testing.assert_allclose(harness(x[300:]).ood_score, once, atol=1e-3)


def test_rounding_noise_in_features_gives_no_contamination():
    class Collapsed(DetectorHarness):
        def compute_features(self, x):
            return np.float32(1 + 3e-7 * super().compute_features(x))

    x = np.random.default_rng(0).normal(size=(500, 6))
    harness = Collapsed(x, np.arange(500) % 2, width=1280, has_inputs=False)
    assert not harness(100 * x).contamination.any()


def test_unfitted_detector_gives_no_contamination():
    detector, x = (
        OODDetector(DetectorLayout(6, 3, ((6,),), (), 1000, False)),
        1e6 * make_blobs(5)[0],
    )
    scores = compute_scores(detector, x, [x])
    np.testing.assert_array_equal(scores, np.broadcast_to([[0], [0], [1], [0]], (4, 5)))


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(), (2, 3)],
        [(5000,), (None,)],
        [(30, 40), (None, None, 3)],
        [(130, 140, 3)],
        [(4, 9, 9, 1)],
    ],
    ids=str,
)
def test_every_input_has_range_check(shapes, allow_missing):
    rng = np.random.default_rng(0)
    inputs = [rng.random((40, *(n or 7 for n in shape)), "float32") for shape in shapes]
    features, labels = make_blobs(40)
    detector = OODDetector(DetectorLayout(6, 3, tuple(shapes), (), 1000, allow_missing))
    fit_on_arrays([detector], features, labels, inputs)
    assert not compute_scores(detector, features, inputs).is_outlier.any()
    for index, x in enumerate(inputs):
        corrupted = [*inputs[:index], x + 100, *inputs[index + 1 :]]
        assert (compute_scores(detector, features, corrupted).contamination == 1).all()


def test_features_are_scored_per_step_and_ranges_per_example():
    features, labels = (a.reshape(100, 4, 3, *a.shape[1:]) for a in make_blobs(1200))
    x = features[..., :2]
    detector = OODDetector(DetectorLayout(6, 3, ((4, 3, 2),), (), 5000, False))
    fit_on_arrays([detector], features, labels, [x])
    perturbed = features.copy()
    perturbed[:, 1, 2] += 30
    is_outlier = compute_scores(detector, perturbed, [x]).is_outlier
    assert is_outlier[:, 1, 2].all()
    assert is_outlier.mean() < 1 / 12 + 0.02
    assert compute_scores(detector, features, [100 * x]).is_outlier.all()


def test_scores_are_invariant_to_zero_padding():
    (features, labels), x = (
        make_blobs(100),
        np.random.default_rng(0).random((100, 8, 2), "float32") + 50,
    )
    detector = OODDetector(DetectorLayout(6, 3, ((None, 2),), (), 1000, False))
    fit_on_arrays([detector], features, labels, [x])
    padded = np.pad(x, [(0, 0), (0, 5), (0, 0)])
    np.testing.assert_array_equal(
        compute_scores(detector, features, [padded]), compute_scores(detector, features, [x])
    )


def test_only_ensemble_has_range_check_on_raw_inputs():
    x, y = make_blobs(300)
    layout = DetectorLayout(6, 3, ((6,),), ((6,),), 1000, False)
    ensemble, copy = OODDetector(layout), OODDetector(layout)
    member = OODDetector(layout._replace(raw_inputs=()))
    fit_on_arrays([ensemble, member], x, y, [x], [x])
    copy.copy_from(member)
    assert compute_scores(ensemble, x, [x], [100 * x]).is_outlier.all()
    np.testing.assert_array_equal(
        compute_scores(copy, x, [2 * x], [100 * x]), compute_scores(member, x, [2 * x])
    )


@pytest.mark.parametrize(
    ("width", "classes", "backbone"),
    [(1280, 2, 2_257_984), (1280, 1000, 2_257_984), (2048, 1000, 23_587_712)],
)
def test_six_copies_add_a_tenth_to_five_mobilenets_or_resnets(width, classes, backbone):
    network = backbone + 2 * classes * width
    detector = OODDetector(DetectorLayout(width, classes, ((224, 224, 3),), (), network, False))
    assert 6 * detector.count_params() <= 0.1 * 5 * network


def test_small_network_state_is_at_most_40_kilobytes():
    assert OODDetector(DetectorLayout(16, 4, ((128, 3),), (), 1500, False)).count_params() <= 10_000


@pytest.mark.slow
def test_ten_thousand_classes_need_little_memory():
    rng, labels = (
        np.random.default_rng(0),
        np.arange(10_000 * get_min_rows_per_class(10_000)) % 10_000,
    )
    x = rng.standard_normal((10_000, 256), "float32")[labels]
    x += 0.3 * rng.standard_normal(x.shape, "float32")
    layout = DetectorLayout(256, 10_000, ((256,),), (), 5_200_000, False)
    detector = OODDetector(layout)
    assert detector.distances[0].size.prototypes < 10_000
    summary = tree.map_structure(to_numpy, summarize_inputs(detector, [x]))
    sample = DetectorSample(summary, np.arange(len(x)), labels, rng.permutation(len(x)))
    tracemalloc.start()
    fit_detectors([detector], [[x]], sample)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3e9
    assert compute_scores(detector, x[:500], [x[:500]]).is_outlier.mean() < 0.02
    assert compute_scores(detector, 2 * x[:500], [2 * x[:500]]).is_outlier.all()
