import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

import keras_credal as kc
from tests import oracles
from tests.helpers import (
    assert_same_outputs,
    assert_vacuous,
    build_ensemble,
    build_mlp,
    build_sequential,
    make_blobs,
    predict_outputs,
    train_ensemble,
)

X, Y = make_blobs(60, seed=1, spread=2)


def test_outputs_match_values_derived_from_bounds(ensemble):
    outputs = predict_outputs(ensemble, X)
    lower, upper = bounds = outputs["lower"], outputs["upper"]
    np.testing.assert_allclose(kc.ops.reachable_bounds(*bounds), bounds, atol=1e-6)
    total, aleatoric = (
        np.float32([oracle(*row) for row in zip(*bounds, strict=True)])
        for oracle in (oracles.compute_upper_entropy, oracles.compute_min_vertex_entropy)
    )
    undominated = upper >= lower.max(axis=1, keepdims=True)
    layers = ensemble._prediction_layer.heads.corrected_layers
    midpoints = [
        member.backbone(X) @ layer.get_maps().kernel + layer.get_maps().bias
        for layer, member in zip(layers, ensemble.members, strict=True)
    ]
    probabilities = scipy.special.softmax(midpoints, axis=-1).mean(axis=0)
    epsilon = np.clip((outputs["ood_score"][:, None] - 3) / 4, 0, 1) ** 4
    expected = {
        "lower": lower,
        "upper": upper,
        "probabilities": probabilities + 0.999 * epsilon * (1 / 3 - probabilities),
        "prediction": np.int32(outputs["probabilities"].argmax(axis=1)),
        "maximin": np.int32(lower.argmax(axis=1)),
        "maximax": np.int32(upper.argmax(axis=1)),
        "undominated": undominated,
        "total_uncertainty": total,
        "aleatoric_uncertainty": aleatoric,
        "epistemic_uncertainty": total - aleatoric,
        "conformal_set": np.ones_like(undominated),
        "ood_score": outputs["ood_score"],
        "familiarity": outputs["familiarity"],
        "unfamiliar": outputs["unfamiliar"],
        "ambiguous": undominated.sum(axis=1) > 1,
        "abstain": outputs["unfamiliar"] | (undominated.sum(axis=1) > 1),
    }
    assert_same_outputs(outputs, expected, atol=2e-5)
    assert_same_outputs(ensemble(X), expected, atol=2e-5)


def test_paper_preset_gives_trained_bounds_and_their_intersection_probability():
    model = train_ensemble(X, Y, members=1, distance_aware=False, sharpen=False, normalize="batch")
    member, outputs = model.members[0], predict_outputs(model, X)
    logits = np.moveaxis(np.asarray(member.head(member.backbone(X))), 1, 0)
    lower, upper = map(np.asarray, kc.ops.reachable_bounds(*kc.ops.interval_softmax(*logits)))
    fraction = (1 - lower.sum(axis=1)) / (upper - lower).sum(axis=1)
    expected = lower, upper, lower + fraction[:, None] * (upper - lower)
    actual = outputs["lower"], outputs["upper"], outputs["probabilities"]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_ensemble_bounds_are_mean_or_union_of_member_bounds():
    ensemble = train_ensemble(X, Y, distance_aware=False)
    member_outputs = [member(X) for member in ensemble.members]
    lower, upper = (
        np.array([outputs[key] for outputs in member_outputs]) for key in ("lower", "upper")
    )
    mean, union = (kc.CredalEnsemble(ensemble.members, aggregation=x)(X) for x in ("mean", "union"))
    np.testing.assert_allclose(
        [mean["lower"], mean["upper"]], [lower.mean(0), upper.mean(0)], atol=1e-5
    )
    np.testing.assert_allclose(
        [union["lower"], union["upper"]], [lower.min(0), upper.max(0)], atol=1e-5
    )


def test_heterogeneous_members_train_and_predict():
    narrow_backbone = build_sequential((6,), keras.layers.Dense(4))
    members = [
        kc.CreNet(build_mlp(), 3),
        kc.CreNet(
            narrow_backbone, 3, delta=1, renormalize=True, normalize="batch", distance_aware=False
        ),
    ]
    model = kc.CredalEnsemble(members)
    model.compile("adam")
    model.fit(X, Y, verbose=0)
    member_without_detector = kc.CreNet(members[0].backbone, 3, distance_aware=False)
    member_without_detector.head.set_weights(members[0].head.get_weights())
    expected = (
        member_without_detector.adapt(X, Y, verbose=0)(X)["probabilities"]
        + members[1](X)["probabilities"]
    ) / 2
    assert np.median(np.abs(model(X)["probabilities"] - expected)) < 1e-4
    assert_vacuous(predict_outputs(model, 1000 * X))


@pytest.mark.parametrize(
    "convert_inputs",
    [np.float64, np.ndarray.tolist, pd.DataFrame, scipy.sparse.coo_matrix, lambda x: {"x": x}],
)
def test_input_formats_give_same_outputs(ensemble, convert_inputs):
    assert_same_outputs(predict_outputs(ensemble, convert_inputs(X)), predict_outputs(ensemble, X))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 1e30])
def test_non_finite_or_overflowing_input_makes_only_its_row_vacuous(ensemble, invalid_value):
    x = X.copy()
    x[3, 2] = invalid_value
    outputs, baseline_outputs = predict_outputs(ensemble, x), predict_outputs(ensemble, X)
    assert_vacuous(outputs, 3)
    for key, values in outputs.items():
        assert np.isfinite(values).all()
        np.testing.assert_array_equal(
            np.delete(values, 3, 0), np.delete(baseline_outputs[key], 3, 0)
        )


def test_non_finite_logits_give_vacuous_outputs():
    model = kc.CreNet(build_sequential((6,), keras.layers.Lambda(keras.ops.log)), 3)
    outputs = predict_outputs(model, np.float32([[1] * 6, [-1] * 6]))
    assert_vacuous(outputs, 1)
    assert outputs["lower"][0].min() > 0


def test_allow_missing_passes_nan_to_backbone():
    def build_backbone():
        return build_sequential(
            (6,), keras.layers.Lambda(keras.ops.nan_to_num), keras.layers.Dense(16, "relu")
        )

    x, y = make_blobs(300)
    x[::3, 0] = np.nan
    outputs = predict_outputs(train_ensemble(x, y, backbone=build_backbone, allow_missing=True), x)
    assert np.mean(outputs["maximin"][::3] == y[::3]) > 0.85


def test_call_disables_augmentation_by_default():
    model = kc.CreNet(
        build_sequential((2, 3, 1), keras.layers.RandomFlip(), keras.layers.Flatten()), 3
    )
    images = X.reshape(-1, 2, 3, 1)
    assert_same_outputs(model(images), predict_outputs(model, images))


def test_shared_model_runs_once_per_call():
    calls = []

    class CallCounter(keras.layers.Identity):
        def call(self, x):
            calls.append(1)
            return x

    model = build_ensemble(members=3, shared=build_sequential((6,), CallCounter()))
    model._feature_extractor.random_layers.find_problem()  # It traces a custom layer once.
    calls.clear()
    model(X)
    assert len(calls) == 1


def test_summary_counts_each_weight_once(ensemble, capsys):
    ensemble.summary()
    trainable_count = 2 * (6 * 16 + 16 + 16 * 6 + 3 + 3)
    assert f"Trainable params: {trainable_count}" in capsys.readouterr().out
