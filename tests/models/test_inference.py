from unittest import mock

import keras
import numpy as np
import pytest

from tests.helpers import (
    assert_same_outputs,
    build_ensemble,
    build_sequential,
    compute_finite_differences,
    compute_gradient,
    make_blobs,
    make_tf_dataset,
    needs_tensorflow,
)

X, Y = make_blobs(70, seed=1)


@pytest.mark.parametrize("batch_size", [None, 1, 32, 100])
def test_predict_matches_keras_predict_loop(ensemble, batch_size):
    expected = keras.Model.predict(ensemble, X, verbose=0)
    assert_same_outputs(ensemble.predict(X, batch_size, verbose=0), expected)


@needs_tensorflow
def test_predict_reports_progress_for_unknown_cardinality(ensemble, capsys):
    outputs = ensemble.predict(make_tf_dataset(X, Y).filter(lambda x, y: True), verbose=2)
    assert capsys.readouterr().out.startswith("3/3")
    assert_same_outputs(outputs, ensemble.predict(X, verbose=0))
    assert not capsys.readouterr().out


def test_predict_supports_steps_and_callbacks(ensemble):
    class BatchSizeRecorder(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs):
            batch_sizes.append(len(logs["lower"]))

    batch_sizes = []
    ensemble.predict(X, 32, verbose=0, callbacks=[BatchSizeRecorder()])
    assert batch_sizes == [32, 32, 6]
    assert len(ensemble.predict(X, 32, verbose=0, steps=2)["lower"]) == 64


@needs_tensorflow
def test_variable_length_batches_give_ragged_outputs():
    model = build_ensemble(lambda: build_sequential((None, 6), keras.layers.Dense(4)), members=1)
    short_sequence, long_sequence = X[None, :2], X[None, :5]
    outputs = model.predict(
        make_tf_dataset(long_sequence)
        .map(lambda x: (x[:, :2],))
        .concatenate(make_tf_dataset(long_sequence)),
        verbose=0,
    )
    for index, x in enumerate([short_sequence, long_sequence]):
        expected = model.predict_on_batch(x)["upper"][0]
        np.testing.assert_allclose(outputs["upper"][index].numpy(), expected, atol=1e-6)


@needs_tensorflow
def test_predict_does_not_retrace_for_new_batch_sizes():
    class TraceCounter(keras.layers.Identity):
        def call(self, x):
            traces.append(1)
            return x

    traces = []
    model = build_ensemble(lambda: build_sequential((6,), TraceCounter()), members=1)
    model._feature_extractor.random_layers.find_problem()  # It traces a custom layer once.
    traces.clear()
    for batch_size in (2, 3, 4):
        model.predict(X[:batch_size], verbose=0)
    assert len(traces) == 1


def test_eager_call_gradient_matches_finite_differences(ensemble):
    def sum_upper_bounds(x):
        return keras.ops.sum(ensemble(x)["upper"][:, 0])

    x = 0.3 * X[:1]
    expected = compute_finite_differences(
        lambda x: float(sum_upper_bounds(np.float32(x))), np.float64(x), 1e-2
    )
    np.testing.assert_allclose(
        compute_gradient(sum_upper_bounds, x), expected, atol=0.05 * np.abs(expected).max()
    )


def test_negative_batch_size_raises_error(ensemble):
    with pytest.raises(ValueError, match="`batch_size` must be positive"):
        ensemble.predict(X, -1)


def test_predict_computes_only_the_requested_outputs(own_ensemble):
    x, y = make_blobs(300, seed=1, spread=3)
    keys = ["prediction", "abstain"]
    for _ in range(2):  # The second pass reuses the graph, with another calibration.
        actual = own_ensemble.predict(x, verbose=0, outputs=keys)
        expected = own_ensemble.predict(x, verbose=0)
        np.testing.assert_equal(actual, {key: expected[key] for key in keys})
        own_ensemble.calibrate(x, y, verbose=0)
    with pytest.raises(ValueError, match="non-empty subset"):
        own_ensemble.predict(x, outputs=["label"])


@needs_tensorflow
@pytest.mark.slow
def test_unrequested_entropies_are_not_executed(own_ensemble):
    import tensorflow as tf

    calls = []

    def count_call(lower):
        calls.append(len(lower))
        return lower[:, 0]

    def compute_uncertainties(lower, upper, target):
        values = tf.numpy_function(count_call, [lower], tf.float32, stateful=False)
        values.set_shape([None])
        return {f"{name}_uncertainty": values for name in ("total", "aleatoric", "epistemic")}

    x = make_blobs(5)[0]
    with mock.patch("keras_credal._tasks._multiclass.compute_uncertainties", compute_uncertainties):
        own_ensemble.predict(x, verbose=0, outputs=["prediction", "abstain"])
        assert not calls
        own_ensemble.predict(x, verbose=0, outputs=["total_uncertainty"])
        assert calls == [5]


@pytest.mark.slow
def test_cached_graph_follows_calibration_that_is_assigned_directly(own_ensemble):
    uncalibrated_weights = own_ensemble.get_weights()
    expected = own_ensemble.predict(X, verbose=0)
    own_ensemble.calibrate(*make_blobs(300, seed=2), referral_cost=1e-6, verbose=0)
    assert own_ensemble.predict(X, verbose=0)["ambiguous"].sum() > expected["ambiguous"].sum()
    for weight, value in zip(own_ensemble.weights, uncalibrated_weights, strict=True):
        weight.assign(value)
    assert_same_outputs(own_ensemble.predict(X, verbose=0), expected)
