"""Tests the computations behind the published quality results."""

from functools import partial

import keras
import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import keras_credal as kc
from benchmarks.quality import credal, summary
from benchmarks.quality.baselines import compute_classification_metrics
from benchmarks.quality.splits import LEFT_OUT, Split
from benchmarks.quality.tasks import BATCH_SIZE, Task, build_mlp
from tests.helpers import make_blobs


def test_validation_split_excludes_test_rows_and_left_out_classes():
    x = np.arange(600)  # Each row is its own index, and its class is the last digit.
    data = {"x_train": x[:400], "y_train": x[:400] % 10, "x_test": x[400:], "y_test": x[400:] % 10}
    test = Split.from_dataset(data, 400, 200).drop_classes([0, 5])
    validation = test.to_validation().drop_classes([0])

    assert set(test.unknown[LEFT_OUT] % 10) == {0, 5}
    assert set(validation.unknown[LEFT_OUT] % 10) == {1}
    assert set(validation.get_queries()) <= set(test.x) - set(validation.x)
    np.testing.assert_array_equal(np.array([2, 3, 4, 6, 7, 8, 9])[validation.y], validation.x % 10)


def test_each_unknown_set_is_scored_against_known_rows():
    split = Split(*[np.zeros(2)] * 4, {"near": np.zeros(2), "far": np.zeros(1)})
    assert split.compute_aurocs(np.array([1, 3, 2, 4, 9])) == {"near": 0.75, "far": 1}


def test_calibration_error_weights_bins_by_row_count():
    probabilities = np.array([[0.9, 0.1]] * 3 + [[0.45, 0.55]])
    y = np.array([0, 0, 1, 1])
    expected = {
        "accuracy": 0.75,
        "log_loss": log_loss(y, probabilities),
        "ece": 0.75 * (0.9 - 2 / 3) + 0.25 * 0.45,
    }
    assert compute_classification_metrics(probabilities, y) == pytest.approx(expected)


def test_detection_error_is_geometric_mean_with_floor():
    assert summary.compute_detection_error(np.array([[0.8, 0.88], [1, 1]])) == pytest.approx(0.04)


def test_best_detector_is_selected_per_pair_not_per_seed():
    def make_seed_results(*aurocs):
        return {"task": [{"auroc": {"a": a, "b": b}} for a, b in aurocs]}

    runs = {
        "KNN on network": make_seed_results((0.9, 0.5), (0.7, 0.5)),
        "KNN on table": make_seed_results((0.75, 0.6)),
    }
    best = summary.collect_aurocs(runs)[summary.BEST_DETECTOR]
    assert {pair[1]: x.tolist() for pair, x in best.items()} == {"a": [0.9, 0.7], "b": [0.6]}


@pytest.mark.slow
def test_five_member_results_equal_those_of_default_fit(tmp_path):
    # With many rows and classes, `fit` adapts on a sample that has few rows per class.
    x, y = make_blobs(20_000, 100)
    x_test, y_test = make_blobs(200, 100, seed=1)
    unknown = x_test + 1  # Overlaps the known rows, so that the AUROC is not saturated.
    split = Split(x, y, x_test, y_test, {"shifted": unknown})
    task = Task(split, partial(build_mlp, x.shape[1], 16), epochs=1)
    keras.utils.set_random_seed(1)
    actual = credal.evaluate_ensemble(task, tmp_path / "task")["five members"]

    keras.utils.set_random_seed(1)
    model = kc.CredalEnsemble.from_backbone(task.build_backbone, num_classes=100)
    model.compile("adam")
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=1, verbose=0)
    outputs = model.predict(np.concatenate([x_test, unknown]), verbose=0)
    expected_auroc = roc_auc_score(np.repeat([0, 1], 200), outputs["ood_score"])
    expected = compute_classification_metrics(outputs["probabilities"][:200], y_test)

    assert actual.pop("auroc") == pytest.approx({"shifted": expected_auroc})
    assert actual == pytest.approx(expected)
