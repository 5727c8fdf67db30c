"""The detector's effect on the outputs, its weights, and its explanations."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import keras_credal as kc
from keras_credal._ood._weighting import compute_gini_coefficients
from tests.helpers import build_ensemble, build_sequential, make_blobs, predict_outputs

X, Y = make_blobs(600)
SCALED_INPUTS = make_blobs(400, seed=1)[0] * np.float32(np.geomspace(1, 100, 400))[:, None]


def test_detector_changes_no_class_and_no_familiar_row(own_ensemble):
    plain = build_ensemble(distance_aware=False)
    for source, target in zip(own_ensemble.members, plain.members, strict=True):
        target.backbone.set_weights(source.backbone.get_weights())
        target.head.set_weights(source.head.get_weights())
    actual, expected = (
        predict_outputs(model.adapt(X, Y, verbose=0), SCALED_INPUTS)
        for model in (own_ensemble, plain)
    )
    is_familiar = ~actual["unfamiliar"]
    assert 0.05 < is_familiar.mean() < 0.5
    np.testing.assert_array_equal(actual["prediction"], expected["prediction"])
    np.testing.assert_array_equal(actual["probabilities"].argmax(axis=1), expected["prediction"])
    for key in ("probabilities", "lower", "upper"):
        np.testing.assert_allclose(actual[key][is_familiar], expected[key][is_familiar], atol=1e-6)


def test_ood_score_does_not_saturate_and_survives_calibration(own_ensemble):
    x = np.r_[X[:1] + np.float32([[30], [100], [1000]]), SCALED_INPUTS]
    before = predict_outputs(own_ensemble, x)["ood_score"]
    assert before[0] < before[1] < before[2]
    after = predict_outputs(own_ensemble.calibrate(*make_blobs(400, seed=2), verbose=0), x)
    np.testing.assert_array_equal(after["ood_score"], before)
    assert (np.diff(after["familiarity"][np.argsort(before)]) <= 0).all()


def test_gini_coefficients_match_auroc():
    known, unknown = (
        np.random.default_rng(0).integers(0, 5, (2, 50, 3)) + np.arange(2)[:, None, None]
    )
    is_unknown = np.repeat([0, 1], 50)
    expected = [2 * roc_auc_score(is_unknown, x) - 1 for x in np.r_[known, unknown].T]
    np.testing.assert_allclose(compute_gini_coefficients(known, unknown), expected)


@pytest.mark.slow
def test_unseen_class_is_detected_among_many_noise_columns():
    rng = np.random.default_rng(0)
    y = rng.integers(7, size=5000)
    x = np.float32(
        np.c_[4 * np.eye(7, 6)[y] + rng.normal(size=(5000, 6)), rng.normal(size=(5000, 200))]
    )
    model = kc.CreNet(build_sequential((206,), keras.layers.Dropout(0.1)), 6)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x[1000:][y[1000:] < 6], y[1000:][y[1000:] < 6], epochs=5, verbose=0)
    scores = predict_outputs(model, x[:1000])["ood_score"]
    assert roc_auc_score(y[:1000] == 6, scores) > 0.9


@pytest.mark.parametrize("has_shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_explanation_names_modified_column(own_ensemble, has_shared):
    names = list("fedcba")
    model = own_ensemble
    if has_shared:
        model = build_ensemble(shared=build_sequential((6,), keras.layers.Dense(6)))
        model.fit(X, Y, verbose=0)
    model.adapt(pd.DataFrame(X, columns=names), Y, verbose=0)
    columns = np.arange(60) % 6
    x = make_blobs(60, seed=1)[0] + np.eye(6)[columns] * np.repeat([10, 1000, 0], 20)[:, None]
    x[np.arange(40, 60), columns[40:]] = np.nan
    explanation = model.explain_ood(pd.DataFrame(x, columns=names)[names[::-1]])
    assert np.mean(explanation["top_column"] == np.array(names)[columns]) > 0.95
    assert (explanation["top_signal"][20:] == "range_check").all()
    assert explanation["signals"].keys() == {
        "features",
        "downsampled_input",
        "confidence",
        "range_check",
    }
    assert explanation["columns"].keys() == set(names)


def test_explanation_requires_fitted_detector():
    with pytest.raises(ValueError, match="fitted OOD detector"):
        build_ensemble().explain_ood(X)


def test_low_confidence_alone_flags_no_row(own_ensemble):
    """A network that overfits is less confident on every new row than on its training rows."""
    x = make_blobs(400, seed=1)[0]
    before = predict_outputs(own_ensemble, x)
    weighting = own_ensemble._prediction_layer.detector.weighting
    state = weighting.get_arrays()
    weighting.assign_record(state._replace(medians=state.medians - 100))
    after = predict_outputs(own_ensemble, x)
    assert np.median(after["ood_score"]) > 3
    for key in ("unfamiliar", "lower", "upper", "probabilities"):
        np.testing.assert_array_equal(after[key], before[key])
