import re

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import metrics as sklearn_metrics

import keras_credal as kc
from tests import oracles
from tests.helpers import (
    ON_TENSORFLOW,
    ArrayDataset,
    assert_same_weights,
    build_ensemble,
    build_mlp,
    build_sequential,
    clone_with_weights,
    make_blobs,
    make_tf_dataset,
    needs_tensorflow,
    predict_outputs,
    train_ensemble,
)

X, Y = make_blobs(97)  # With `batch_size=32`, the last batch has one row.
NO_ADAPTATION = {"distance_aware": False, "sharpen": False}
FIT_OPTIONS = {"verbose": 0, "shuffle": False}


DATASET_FACTORIES = [make_tf_dataset, ArrayDataset, lambda *arrays: iter(ArrayDataset(*arrays))]


def build_sgd_ensemble(**options):
    return build_ensemble(optimizer=keras.optimizers.SGD(0.1), **NO_ADAPTATION | options)


def train_clone(initial_model, *data, **options):
    model = clone_with_weights(initial_model, build_sgd_ensemble)
    model.fit(*data, **FIT_OPTIONS | options)
    return model.get_weights()


@pytest.fixture(scope="module")
def initial_model():
    return build_sgd_ensemble()


@pytest.fixture(scope="module")
def expected_weights(initial_model):
    return train_clone(initial_model, X, Y)


def test_logged_loss_matches_paper_formula():
    model = kc.CreNet(build_mlp(kernel_regularizer="l2"), 3, delta=0.7)
    model.compile()
    x, y, sample_weight = X[:93], Y[:93], np.r_[np.zeros(3), np.linspace(0.5, 2, 90)]
    logits = np.asarray(model.head(model.backbone(x)))
    lower, upper = oracles.compute_interval_softmax(logits[:, 0], logits[:, 1])
    expected = oracles.compute_credal_loss(lower, upper, np.eye(3)[y], 63, sample_weight)
    logs = model.evaluate(x, y, 93, 0, sample_weight, return_dict=True)
    assert logs["upper_loss"] + logs["lower_loss"] == pytest.approx(expected, rel=1e-5)
    assert logs["upper_loss"] == pytest.approx(
        -sample_weight @ np.log(upper[range(93), y]) / 90, rel=1e-5
    )
    penalty = 0.01 * np.square(model.backbone.layers[0].kernel.numpy()).sum()
    assert logs["loss"] == pytest.approx(expected + penalty, rel=1e-5)


@pytest.mark.parametrize("clipping", [{}, {"clipnorm": 0.05}, {"clipvalue": 0.01}])
def test_member_updates_match_standalone_training(clipping):
    def build_member():
        return kc.CreNet(build_mlp(kernel_regularizer="l2", activity_regularizer="l1"), 3)

    ensemble = kc.CredalEnsemble([build_member(), build_member()])
    standalone_member = clone_with_weights(ensemble.members[1], build_member)
    for model in (ensemble, standalone_member):
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5, **clipping))
        model.fit(X, Y, epochs=2, **FIT_OPTIONS)
    assert_same_weights(ensemble.members[1].trainable_weights, standalone_member.trainable_weights)


def test_shared_model_receives_sum_of_member_gradients():
    shared = build_sequential((6,), keras.layers.Dense(6))
    members, shared_weights = [kc.CreNet(build_mlp(), 3) for _ in range(2)], shared.get_weights()
    member_weights, updates = [member.get_weights() for member in members], []
    for member_subset in (members[:1], members[1:], members):
        for model, weights in zip(
            [shared, *members], [shared_weights, *member_weights], strict=True
        ):
            model.set_weights(weights)
        model = kc.CredalEnsemble(member_subset, shared=shared)
        model.compile(keras.optimizers.SGD(0.1))
        model.train_on_batch(X, Y)
        updates.append(shared.get_weights()[0] - shared_weights[0])
    assert np.abs(updates[2]).max() > 1e-3
    np.testing.assert_allclose(updates[0] + updates[1], updates[2], atol=1e-6)


@needs_tensorflow
@pytest.mark.parametrize("trainable", [False, True])
def test_backpropagation_skips_frozen_shared_model(trainable):
    gradient_calls = []

    @keras.ops.custom_gradient
    def record_backward_pass(x):
        return x, lambda upstream: gradient_calls.append(1) or upstream

    layers = keras.layers.Dense(6), keras.layers.Lambda(record_backward_pass, output_shape=(6,))
    shared = build_sequential((6,), *layers)
    shared.trainable = trainable
    build_sgd_ensemble(shared=shared).train_on_batch(X, Y)
    assert bool(gradient_calls) == trainable


@needs_tensorflow
def test_saved_model_backbone_trains_like_source_model(tmp_path):
    source = build_mlp()
    source.export(tmp_path, verbose=False)
    loaded = build_sequential((6,), keras.layers.TFSMLayer(str(tmp_path)))
    models = [kc.CreNet(backbone, 3, **NO_ADAPTATION) for backbone in (source, loaded)]
    models[1].head.set_weights(models[0].head.get_weights())
    for model in models:
        model.compile("adam")
        model.train_on_batch(X, Y)
    assert_same_weights(source.get_weights(), loaded.get_weights())


@pytest.mark.parametrize("y", [Y[:, None], np.eye(3)[Y], pd.Series(np.float64(Y)), list(Y)])
def test_label_formats_give_same_weights(initial_model, expected_weights, y):
    assert_same_weights(train_clone(initial_model, X, y), expected_weights)


@pytest.mark.parametrize("make_dataset", DATASET_FACTORIES)
def test_datasets_and_arrays_give_same_weights(initial_model, expected_weights, make_dataset):
    assert_same_weights(train_clone(initial_model, make_dataset(X, Y)), expected_weights)


@pytest.mark.parametrize("convert_inputs", [np.asarray, scipy.sparse.csr_matrix])
def test_shuffle_order_changes_per_epoch_and_depends_on_seed(convert_inputs):
    def get_epoch_orders(seed, shuffle=True):
        def record_labels(labels, probabilities):
            recorded_labels.extend(np.asarray(labels).tolist() if len(probabilities) == 8 else [])
            return probabilities[:, 0]

        model, recorded_labels = build_sgd_ensemble(classes=8, members=1), []
        model.compile("sgd", metrics=[record_labels], run_eagerly=True)
        keras.utils.set_random_seed(seed)
        model.fit(convert_inputs(X[:8]), np.arange(8), epochs=2, shuffle=shuffle, verbose=0)
        return recorded_labels[-16:-8], recorded_labels[-8:]

    first_order, second_order = get_epoch_orders(1)
    assert sorted(first_order) == sorted(second_order) == list(range(8))
    assert first_order != second_order
    assert get_epoch_orders(1) == (first_order, second_order) != get_epoch_orders(2)
    assert get_epoch_orders(1, shuffle=False) == (list(range(8)),) * 2


def test_class_weight_matches_equivalent_sample_weight(initial_model):
    expected = train_clone(initial_model, X, Y, sample_weight=np.array([3, 1, 0])[Y])
    for data in [(X, Y), (make_tf_dataset(X, np.eye(3)[Y]),)]:
        assert_same_weights(train_clone(initial_model, *data, class_weight={0: 3, 2: 0}), expected)


def test_zero_weight_rows_do_not_affect_training(initial_model):
    sample_weight = np.r_[np.ones(50), np.zeros(47)]
    y = np.where(sample_weight, Y, -1)
    actual = train_clone(initial_model, X, y, sample_weight=sample_weight, batch_size=97)
    assert_same_weights(actual, train_clone(initial_model, X[:50], Y[:50], batch_size=97))


@pytest.mark.parametrize("make_dataset", [None, *DATASET_FACTORIES])
def test_invalid_labels_raise_error_before_weight_update(initial_model, make_dataset):
    model = clone_with_weights(initial_model, build_sgd_ensemble)
    data = (X, Y + 1) if make_dataset is None else (make_dataset(X, Y + 1),)
    with pytest.raises(ValueError, match=r"0\.\.2.*3 was found.*subtract 1"):
        model.fit(*data, **FIT_OPTIONS)
    assert_same_weights(model.get_weights(), initial_model.get_weights(), atol=0)


@needs_tensorflow
def test_invalid_labels_in_later_epoch_raise_error():
    import tensorflow as tf

    batch_counter = tf.Variable(0, dtype=tf.int64)
    dataset = make_tf_dataset(X, Y).map(lambda x, y: (x, y + batch_counter.assign_add(1) // 9))
    with pytest.raises(ValueError, match="3 was found"):
        build_ensemble(members=1).fit(dataset, epochs=3, verbose=0)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # `MeanIoU`, on JAX.
def test_keras_metrics_receive_point_probabilities():
    x, y = make_blobs(300, classes=2, spread=4)
    metrics = ["accuracy", keras.metrics.AUC(name="auc"), keras.metrics.Recall(name="recall")]
    metrics += ["sparse_categorical_crossentropy", keras.metrics.F1Score("macro", name="f1")]
    metrics += [keras.metrics.MeanIoU(2, name="iou"), kc.metrics.MeanUncertainty()]
    model = build_ensemble(classes=2, metrics=metrics)
    history = model.fit(x, y == 1, epochs=2, validation_split=0.5, verbose=0).history
    outputs, y = predict_outputs(model, x[150:]), y[150:]
    probabilities = outputs["probabilities"]
    predictions = probabilities.argmax(axis=1)
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y, predictions),
        "auc": sklearn_metrics.roc_auc_score(y, probabilities[:, 1]),
        "recall": sklearn_metrics.recall_score(y, predictions),
        "sparse_categorical_crossentropy": sklearn_metrics.log_loss(y, probabilities),
        "f1": sklearn_metrics.f1_score(y, predictions, average="macro"),
        "iou": sklearn_metrics.jaccard_score(y, predictions, average="macro"),
        "epistemic_uncertainty": outputs["epistemic_uncertainty"].mean(),
    }
    _, *values = model.evaluate(x[150:], y, verbose=0)
    assert values == pytest.approx(list(expected.values()), abs=3e-3)
    assert values == pytest.approx([history[f"val_{name}"][-1] for name in expected], abs=1e-5)


@pytest.mark.parametrize("monitor", ["val_accuracy", "val_maximin_accuracy"])
@pytest.mark.slow
def test_early_stopping_maximizes_accuracy_metrics(monitor):
    model = build_sgd_ensemble(metrics=["accuracy", kc.metrics.MaximinAccuracy()])
    early_stopping = keras.callbacks.EarlyStopping(monitor, patience=9)
    history = model.fit(
        X, Y, epochs=3, validation_split=0.3, callbacks=[early_stopping], verbose=0
    ).history
    assert early_stopping.best == max(history[monitor]) > min(history[monitor])


def test_inference_accuracy_matches_training_accuracy_after_40_steps():
    x, y = make_blobs(1280)
    model = build_ensemble(metrics=["accuracy"], **NO_ADAPTATION)
    fit_accuracy = model.fit(x + 5, y, batch_size=128, epochs=4, verbose=0).history["accuracy"][-1]
    assert fit_accuracy > 0.9
    assert np.mean(predict_outputs(model, x + 5)["maximin"] == y) >= fit_accuracy - 0.01


@pytest.mark.slow
def test_rare_class_with_small_batches_matches_softmax_baseline():
    rng = np.random.default_rng(0)
    y = np.int32(rng.random(14_000) < 0.03)
    x = np.float32(rng.normal(size=(14_000, 6)) + 1.5 * y[:, None])
    baseline, credal_model = (
        keras.Sequential([build_mlp(), keras.layers.Dense(2, "softmax")]),
        kc.CreNet(build_mlp(), 2),
    )
    baseline.compile("adam", "sparse_categorical_crossentropy")
    credal_model.compile("adam")
    for model in (baseline, credal_model):
        model.fit(x[:4000], y[:4000], batch_size=8, epochs=5, verbose=0)
    baseline_scores, credal_scores = (
        predict_outputs(baseline, x[4000:])[:, 1],
        predict_outputs(credal_model, x[4000:])["probabilities"][:, 1],
    )
    average_precision = sklearn_metrics.average_precision_score
    assert (
        average_precision(y[4000:], credal_scores)
        > average_precision(y[4000:], baseline_scores) - 0.02
    )
    assert (
        sklearn_metrics.f1_score(y[4000:], credal_scores > 0.5)
        > sklearn_metrics.f1_score(y[4000:], baseline_scores > 0.5) - 0.05
    )


@pytest.mark.filterwarnings("ignore:Layer 'gru.*mask")  # Keras 3.16.0 warns at build time.
@pytest.mark.slow
def test_masked_timesteps_do_not_affect_logs_or_reports():
    def build_model():
        def build_backbone():
            embedding = keras.layers.Embedding(7, 8, mask_zero=True)
            recurrent = keras.layers.GRU(4, return_sequences=True)
            return build_sequential((None,), embedding, recurrent, dtype="int32")

        return build_ensemble(build_backbone, metrics=["accuracy", kc.metrics.IntervalWidth()])

    x = np.random.default_rng(0).integers(1, 7, (40, 5))
    padded = np.pad(x, [(0, 0), (0, 4)])
    models = [model := build_model(), clone_with_weights(model, build_model)]
    options = {"class_weight": {1: 3}, "epochs": 2, **FIT_OPTIONS}
    logs = [
        m.fit(tokens, tokens % 3, **options).history
        for m, tokens in zip(models, (x, padded), strict=True)
    ]
    for name in logs[0]:
        assert logs[1][name] == pytest.approx(logs[0][name], rel=1e-4)
    assert predict_outputs(models[1], padded)["abstain"].shape == (40, 9)
    reports = [
        kc.evaluate(model, tokens, tokens % 3, verbose=False).overall for tokens in (x, padded)
    ]
    assert reports[1] == pytest.approx(reports[0], abs=1e-5)


def test_seeded_factory_gives_distinct_members_and_keeps_pretrained_weights():
    pretrained_kernel = np.full((6, 6), 0.5, "float32")

    def build_backbone():
        keras.utils.set_random_seed(1)
        seeded_layer = keras.layers.Dense(8, kernel_initializer=keras.initializers.HeNormal(seed=1))
        model = build_sequential(
            (6,), keras.layers.Dense(6), seeded_layer, keras.layers.Dropout(0.5, seed=1)
        )
        model.layers[0].kernel.assign(pretrained_kernel)
        return model

    first, second = kc.CredalEnsemble.from_backbone(build_backbone, 3, num_members=2).members
    np.testing.assert_array_equal(second.backbone.get_weights()[0], pretrained_kernel)
    assert not np.allclose(first.backbone.get_weights()[2], second.backbone.get_weights()[2])
    assert not np.allclose(first.head.kernel.numpy(), second.head.kernel.numpy())
    dropout_masks = [
        np.asarray(member.backbone(X, training=True)) == 0 for member in (first, second)
    ]
    assert (dropout_masks[0] != dropout_masks[1]).any()


def test_seeded_attention_gives_distinct_members():
    def build_backbone():
        keras.utils.set_random_seed(1)
        x, initializer = keras.Input((3, 8)), keras.initializers.GlorotUniform(seed=1)
        attention = keras.layers.MultiHeadAttention(2, 4, kernel_initializer=initializer)
        return keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(attention(x, x), x))

    members = kc.CredalEnsemble.from_backbone(build_backbone, 3, num_members=2).members
    for first_weight, second_weight in zip(
        *(member.backbone.get_weights() for member in members), strict=True
    ):
        assert not first_weight.any() or not np.allclose(first_weight, second_weight)
        assert second_weight.std() == pytest.approx(first_weight.std(), rel=0.3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_and_keeps_float32_outputs(policy):
    keras.config.set_dtype_policy(policy)
    x, y = make_blobs(400)
    outputs = predict_outputs(train_ensemble(x, y), x)
    assert {values.dtype.name for values in outputs.values()} == {"float32", "int32", "bool"}
    assert np.mean(outputs["maximin"] == y) > 0.9


@pytest.mark.parametrize("options", [{"jit_compile": True}, {"run_eagerly": True}])
@pytest.mark.slow
def test_execution_modes_give_same_weights(initial_model, expected_weights, options):
    model = clone_with_weights(initial_model, build_sgd_ensemble)
    model.compile(keras.optimizers.SGD(0.1), **options)
    model.fit(X, Y, **FIT_OPTIONS)
    assert_same_weights(model.get_weights(), expected_weights)
    np.testing.assert_allclose(predict_outputs(model, X)["lower"], model(X)["lower"], atol=1e-5)


def test_gradient_accumulation_trains_with_batch_size_one():
    model = build_ensemble(optimizer=keras.optimizers.Adam(0.02, gradient_accumulation_steps=4))
    model.fit(X, Y, batch_size=1, epochs=3, verbose=0)
    assert np.mean(predict_outputs(model, X)["maximin"] == Y) > 0.9


def test_automatic_steps_per_execution_preserves_step_count_and_callbacks():
    model, recorded_values = build_sgd_ensemble(), []
    model.fit(X, Y, verbose=0)
    model.fit(make_tf_dataset(X, Y).repeat(), steps_per_epoch=38, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 80
    batch_callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: recorded_values.append(step)
    )
    model.fit(X, Y, callbacks=[batch_callback], verbose=0)
    assert recorded_values == [0, 1, 2, 3]
    epoch_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: recorded_values.append(model.steps_per_execution)
    )
    model.fit(X, Y, callbacks=[epoch_callback], verbose=0)
    assert recorded_values[-1] == (32 if ON_TENSORFLOW else 1)
    assert int(model.optimizer.iterations) == 88


@needs_tensorflow
@pytest.mark.parametrize("has_known_length", [True, False])
def test_exhausted_dataset_emits_warning(has_known_length):
    model, dataset = build_sgd_ensemble(members=1), make_tf_dataset(X, Y).repeat(10)
    with pytest.warns(UserWarning, match="ran out of data"):
        model.fit(
            dataset if has_known_length else dataset.filter(lambda *_: True),
            steps_per_epoch=64,
            verbose=0,
        )
    assert int(model.optimizer.iterations) == 40


def test_fit_respects_max_steps_per_epoch():
    model = build_sgd_ensemble(members=1)
    keras.config.set_max_steps_per_epoch(3)
    try:
        with pytest.warns(UserWarning, match="Limiting"):
            model.fit(X, Y, batch_size=2, epochs=2, verbose=0)
    finally:
        keras.config.set_max_steps_per_epoch(None)
    assert int(model.optimizer.iterations) == 6


def build_masked_pooling_backbone():
    tokens = keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.GlobalAveragePooling1D()
    return build_sequential((3,), *tokens, keras.layers.BatchNormalization(), dtype="int32")


def build_infinite_gradient_backbone():
    return build_sequential(
        (3,), keras.layers.Dense(4, use_bias=False), keras.layers.Lambda(lambda x: abs(x) ** 0.5)
    )


@pytest.mark.parametrize(
    "build_backbone", [build_masked_pooling_backbone, build_infinite_gradient_backbone]
)
def test_non_finite_step_is_skipped_with_warning(build_backbone):
    def build_model():
        return build_ensemble(build_backbone, metrics=["accuracy"], **NO_ADAPTATION)

    x = np.random.default_rng(0).integers(1, 5, (96, 3))
    x[40] = 0
    reference_model = clone_with_weights(model := build_model(), build_model)
    with pytest.warns(UserWarning, match="1 training step.*skipped"):
        logs = model.fit(x, Y[:96], **FIT_OPTIONS).history
    finite_indices = np.r_[:32, 64:96]
    expected = reference_model.fit(x[finite_indices], Y[finite_indices], **FIT_OPTIONS).history
    assert logs == {name: pytest.approx(values) for name, values in expected.items()}
    with pytest.warns(UserWarning, match="skipped"):
        assert np.isnan(model.train_on_batch(x, Y[:96])[0])
    assert_same_weights(model.get_weights(), reference_model.get_weights())
    assert_same_weights(model.optimizer.variables, reference_model.optimizer.variables)


def test_batch_normalized_head_trains_with_batch_size_one():
    model = build_ensemble(members=1, normalize="batch", **NO_ADAPTATION)
    model.fit(X, Y, batch_size=1, epochs=3, verbose=0)
    assert np.mean(predict_outputs(model, X)["maximin"] == Y) > 0.9


def test_progress_bar_stops_at_last_step(capsys):
    build_sgd_ensemble().fit(X, Y, verbose=1)
    assert max(map(int, re.findall(r"(\d+)/4", capsys.readouterr().out))) == 4


@needs_tensorflow
@pytest.mark.parametrize(
    ("metric", "computes_entropy"), [("accuracy", False), (kc.metrics.MeanUncertainty, True)]
)
def test_training_computes_entropies_only_for_uncertainty_metrics(
    metric, computes_entropy, monkeypatch
):
    from keras_credal.ops._measures import RowMeasure

    model, calls, original = build_sgd_ensemble(metrics=[metric]), [], RowMeasure.measure_reachable
    monkeypatch.setattr(
        RowMeasure, "measure_reachable", lambda *args: calls.append(1) or original(*args)
    )
    model.fit(X, Y, verbose=0)
    assert bool(calls) == computes_entropy
