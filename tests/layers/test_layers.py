import keras
import numpy as np
import pytest
from keras import ops

import keras_credal as kc
from keras_credal._backend import ExportTarget
from keras_credal.layers._interval_dense import compute_interval_logits
from tests import oracles
from tests.helpers import (
    build_sequential,
    compile_with_xla,
    compute_finite_differences,
    compute_gradient,
    make_blobs,
)

LAYERS = [
    (lambda: kc.layers.IntervalDense(3), (5,)),
    (lambda: kc.layers.IntervalDense(3, normalize="batch"), (4, 5)),
    (lambda: kc.layers.IntervalDense(3, normalize=False, use_bias=False), (5,)),
    (kc.layers.IntervalSoftmax, (2, 3)),
]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize(("make_layer", "shape"), LAYERS)
def test_layer_supports_dtype_policies_xla_and_saving(make_layer, shape, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    layer = make_layer()
    model = build_sequential(shape, layer)
    x = np.sort(np.random.default_rng(0).normal(size=(7, *shape)), axis=1).astype("float32")
    model(x, training=True)
    expected = np.asarray(model(x))
    assert expected.dtype == "float32"
    assert (None, *expected.shape[1:]) == model.output_shape
    assert (expected[..., 0, :] <= expected[..., 1, :]).all()
    np.testing.assert_allclose(compile_with_xla(model)(x), expected, atol=1e-5)
    assert type(layer).from_config(layer.get_config()).get_config() == layer.get_config()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(x, 3, verbose=0), expected, atol=1e-5)


def test_normalize_batch_matches_batch_normalization():
    layer = kc.layers.IntervalDense(3, normalize="batch")
    x, _ = make_blobs(32)
    actual = layer(x, training=True)
    raw = np.float64(x @ layer.kernel.numpy())
    midpoints, half_widths = np.split((raw - raw.mean(0)) / np.sqrt(raw.var(0) + 1e-3), 2, axis=1)
    half_widths = np.logaddexp(0, half_widths)
    np.testing.assert_allclose(
        actual, np.stack([midpoints - half_widths, midpoints + half_widths], 1), atol=1e-4
    )


def test_default_normalization_prevents_interval_collapse():
    layer = kc.layers.IntervalDense(3)
    x, _ = make_blobs(128)
    layer.build(x.shape)
    for weight in layer.trainable_weights:
        weight.assign(np.full(weight.shape, -5.0))
    logits = np.asarray(layer(np.abs(x), training=True))
    assert (logits[:, 1] - logits[:, 0]).mean() >= 2 * np.logaddexp(0, -1) - 1e-4


def test_initializers_regularizers_and_constraints_are_applied():
    layer = kc.layers.IntervalDense(
        2,
        kernel_initializer="ones",
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L1(1.0),
        bias_regularizer=keras.regularizers.L1(10.0),
        kernel_constraint="non_neg",
    )
    layer(np.ones((1, 3), "float32"))
    assert float(sum(layer.losses)) == 12 + 20
    assert isinstance(layer.kernel.constraint, keras.constraints.NonNeg)


def test_masked_steps_and_frozen_heads_do_not_update_moments():
    x = make_blobs(12)[0].reshape(2, 6, 6)
    moments = []
    for padding in (0, 3):
        head = kc.layers.IntervalDense(3, kernel_initializer="ones")
        model = build_sequential((None, 6), keras.layers.Masking(7.0), head)
        model(np.pad(x, [(0, 0), (0, padding), (0, 0)], constant_values=7), training=True)
        moments.append(head.moments.numpy())
    np.testing.assert_allclose(*moments, rtol=1e-5)
    head.trainable = False
    model(5 * x, training=True)
    np.testing.assert_array_equal(head.moments.numpy(), moments[1])


@pytest.mark.parametrize("from_logits", [False, True])
def test_layers_loss_and_metric_train_in_sequential_model(from_logits):
    x, y = make_blobs(400)
    output_layers = [] if from_logits else [kc.layers.IntervalSoftmax()]
    model = build_sequential(
        (6,), keras.layers.Dense(16, "relu"), kc.layers.IntervalDense(3), *output_layers
    )
    loss = kc.losses.CredalCrossentropy(from_logits=from_logits)
    metric = kc.metrics.MaximinAccuracy(from_logits=from_logits)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=[metric])
    model.fit(x, y, epochs=4, verbose=0)
    value, accuracy = model.evaluate(x, y, batch_size=400, verbose=0)
    bounds = np.moveaxis(ops.convert_to_numpy(model(x)), 1, 0)
    bounds = oracles.compute_interval_softmax(*bounds) if from_logits else bounds
    assert value == pytest.approx(oracles.compute_credal_loss(*bounds, np.eye(3)[y], 200), abs=1e-4)
    assert accuracy > 0.9


@pytest.mark.parametrize("normalize", [True, "batch"])
def test_gradient_flows_through_batch_statistics(normalize):
    rng = np.random.default_rng(0)
    layer = kc.layers.IntervalDense(2, normalize=normalize)
    x = 3 * rng.normal(size=(64, 1))
    weights = np.float32(rng.normal(1, 1, (64, 2, 2)))
    layer.build(x.shape)

    def sum_outputs(x):
        with keras.StatelessScope():  # With 64 rows, only batch statistics are used.
            return ops.sum(layer(ops.cast(x, "float32"), training=True) * weights)

    expected = compute_finite_differences(lambda x: float(sum_outputs(x)), x, 0.05)
    np.testing.assert_allclose(
        compute_gradient(sum_outputs, x), expected, atol=0.01 * np.abs(expected).max()
    )


@pytest.mark.parametrize("target", ExportTarget)
@pytest.mark.parametrize("normalizations", [(True, True), (True, "batch", False)])
def test_stacked_heads_match_individual_layers(normalizations, target):
    x = ops.convert_to_tensor(make_blobs(16)[0])
    heads = [kc.layers.IntervalDense(3, normalize=normalize) for normalize in normalizations]
    for head in heads:
        head(x, training=True)
    midpoints, half_widths = compute_interval_logits(heads, [x] * len(heads), target=target)
    actual = np.stack([midpoints - half_widths, midpoints + half_widths], axis=-2)
    np.testing.assert_allclose(actual, [head(x) for head in heads], atol=1e-5)


@pytest.mark.parametrize("normalize", [True, "batch", False])
def test_low_rank_half_widths_match_their_full_kernel(normalize):
    x = ops.convert_to_tensor(make_blobs(80)[0])
    low_rank = kc.layers.IntervalDense(5, normalize=normalize, width_rank=2)
    full = kc.layers.IntervalDense(5, normalize=normalize)
    for layer in (low_rank, full):
        layer.build(x.shape)
    width_kernel = low_rank.width_basis.numpy() @ low_rank.width_kernel.numpy()
    full.kernel.assign(np.c_[low_rank.kernel.numpy(), width_kernel])
    for training in (True, False):
        np.testing.assert_allclose(*(f(x, training=training) for f in (low_rank, full)), atol=1e-4)
    exported, expected = (
        compute_interval_logits([layer], [x], target=ExportTarget.SERVER)
        for layer in (low_rank, full)
    )
    np.testing.assert_allclose(exported, expected, atol=1e-4)


@pytest.mark.parametrize("width_rank", [0, 1.5, "auto"])
def test_invalid_width_rank_raises_error(width_rank):
    with pytest.raises(ValueError, match="`width_rank` must be a positive integer"):
        kc.layers.IntervalDense(3, width_rank=width_rank)


def test_training_requires_sample_mask():
    with pytest.raises(ValueError, match="requires a `sample_mask`"):
        compute_interval_logits([kc.layers.IntervalDense(3)], [np.ones((1, 2))], training=True)
