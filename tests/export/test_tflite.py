import logging
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import keras_credal as kc
from tests.export import devices
from tests.helpers import (
    assert_same_outputs,
    assert_same_weights,
    assert_vacuous,
    build_mlp,
    build_sequential,
    make_blobs,
    make_tf_dataset,
    predict_outputs,
    train_ensemble,
)

slow = pytest.mark.slow
X, Y = make_blobs(300, seed=1)


@pytest.fixture(scope="module")
def wide_model():
    def build_backbone():
        return build_sequential((64,), layers.Dense(256, "relu"), layers.Dense(32, "relu"))

    return train_ensemble(
        *make_blobs(600),
        backbone=build_backbone,
        shared=build_sequential((6,), layers.Dense(64, "relu")),
    )


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        pytest.param("float16", "float16", marks=slow),
        pytest.param("dynamic", "int8", marks=slow),
        ("int8", "int8"),
    ],
)
def test_quantized_file_has_valid_sets_and_detects_ood_inputs(
    wide_model, mode, dtype, tmp_path, caplog
):
    with caplog.at_level(logging.INFO, "keras_credal"):
        path = kc.export.to_tflite(
            wide_model, tmp_path / "a.tflite", quantize=mode, representative_data=X
        )
    assert "largest error" in caplog.text
    assert dtype in {np.dtype(t["dtype"]).name for t in Interpreter(str(path)).get_tensor_details()}
    tflite_model = kc.export.TFLiteModel(path)
    outputs = tflite_model.predict(X)
    kc.ops.reachable_bounds(outputs["lower"], outputs["upper"])  # Raises for an empty set.
    assert np.abs(outputs["lower"] - predict_outputs(wide_model, X)["lower"]).mean() < 0.005
    assert (
        kc.evaluate(tflite_model, X, Y, unknown={"far": 10 * X})["unknown"]["far"]["auroc"] > 0.99
    )
    assert_vacuous(tflite_model.predict(1000 * X))


@slow
def test_fixed_batch_size_predicts_any_row_count(ensemble, tmp_path):
    path = kc.export.to_tflite(ensemble, tmp_path / "new" / "a.tflite", batch_size=4)
    assert Interpreter(str(path)).get_input_details()[0]["shape_signature"].tolist() == [4, 6]
    assert_same_outputs(
        kc.export.TFLiteModel(path).predict(X[:7]), predict_outputs(ensemble, X[:7]), 1e-4
    )


@slow
@pytest.mark.parametrize("classes", [7, 11, 16])
def test_class_counts_prone_to_integer_relu_fusion_convert(classes, tmp_path):
    model = kc.CreNet(build_mlp(), classes)
    tflite_model = kc.export.TFLiteModel(kc.export.to_tflite(model, tmp_path / "a.tflite"))
    assert_same_outputs(tflite_model.predict(X), predict_outputs(model, X), 1e-4)


def test_failed_verification_preserves_existing_file(wide_model, tmp_path):
    (path := tmp_path / "a.tflite").write_bytes(b"old")
    with pytest.raises(ValueError, match="disagrees"):
        kc.export.to_tflite(
            wide_model,
            path,
            quantize="dynamic",
            representative_data=X,
            outputs=["abstain"],
            tolerance=1e-7,
        )
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_error_names_flex_ops(tmp_path):
    model = kc.CreNet(build_sequential((6,), layers.Lambda(tf.math.erfinv)), 3)
    with pytest.raises(ValueError, match="Flex: Erfinv"):
        kc.export.to_tflite(model, tmp_path / "a.tflite")


@slow
def test_predict_is_thread_safe(default_file):
    tflite_model = kc.export.TFLiteModel(default_file)
    requests = [X[start : start + 1 + start % 5] for start in range(100)]
    expected = [tflite_model.predict(x)["lower"] for x in requests]
    with ThreadPoolExecutor(4) as pool:
        actual = [outputs["lower"] for outputs in pool.map(tflite_model.predict, requests)]
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))


def test_file_has_metadata_and_sorted_outputs(calibrated_model, default_file):
    tflite_model, model = kc.export.TFLiteModel(default_file), devices.read_model(default_file)
    assert tflite_model.class_names == calibrated_model.class_names
    assert tflite_model.calibration == calibrated_model.calibration
    entries = {x.name: bytes(model.buffers[x.buffer].data) for x in model.metadata}
    assert entries.keys() == {b"min_runtime_version", b"CONVERSION_METADATA", b"keras_credal"}
    assert entries[b"min_runtime_version"].startswith(b"2.")
    names = [
        model.subgraphs[0].tensors[index].name.decode() for index in model.subgraphs[0].outputs
    ]
    assert names == sorted(calibrated_model.output)


def test_buffers_are_aligned_and_constants_are_folded(default_file):
    content = default_file.read_bytes()
    model = devices.schema.ModelT.InitFromPackedBuf(content, 0)
    start, graph = np.frombuffer(content, "uint8").ctypes.data, model.subgraphs[0]
    assert {(x.data.ctypes.data - start) % 16 for x in model.buffers[1:]} == {0}
    assert all(
        any(not graph.tensors[i].buffer for i in op.inputs if i >= 0) for op in graph.operators
    )


def test_calibration_data_calibrates_file_but_not_model(calibrated_model, int8_file):
    tflite_model = kc.export.TFLiteModel(int8_file)
    assert tflite_model.calibration.coverage == 0.95
    assert tflite_model.calibration.temperature != calibrated_model.calibration.temperature
    assert calibrated_model.calibration.labelled_rows == 400


def test_calibration_uses_quantized_outputs(tmp_path):
    """Outliers widen the int8 range, so quantized inputs differ measurably from Keras's."""
    model = train_ensemble(*make_blobs(600), members=1)
    x, _ = make_blobs(1000, seed=4)
    options = {"quantize": "int8", "representative_data": np.r_[X, 40 * X[:8]], "tolerance": 9}
    path = kc.export.to_tflite(model, tmp_path / "a.tflite", calibration_data=x, **options)
    assert model.calibration is None
    assert 0.04 <= kc.export.TFLiteModel(path).predict(x)["unfamiliar"].mean() <= 0.05


def test_tflite_model_uses_input_schema_of_keras_model(tmp_path):
    inputs = [keras.Input((2,), name="z"), keras.Input((2,), name="a")]
    model = kc.CreNet(keras.Model(inputs, layers.Dense(8)(layers.Concatenate()(inputs))), 3)
    z, a = pd.DataFrame(X[:, :2], columns=["p", "q"]), X[:, 2:4]
    model.compile("adam")
    model.fit({"z": z, "a": a}, Y, verbose=0)
    path = kc.export.to_tflite(model, tmp_path / "a.tflite", representative_data=[z, a])
    tflite_model = kc.export.TFLiteModel(path)
    assert (tflite_model.calibration, tflite_model.class_names) == (None, None)
    expected = predict_outputs(model, [z, a])
    for x in ([z, a], {"a": a, "z": z[["q", "p"]]}):
        assert_same_outputs(tflite_model.predict(x), expected, atol=1e-4)
    with pytest.raises(ValueError, match="lacks"):
        tflite_model.predict([z.rename(columns={"p": "r"}), a])


def test_per_step_outputs_have_no_loop_at_fixed_batch_size(tmp_path):
    model = kc.CreNet(build_sequential((4, 6), layers.Dense(8), name="x"), 5)
    x = X[:40].reshape(10, 4, 6)
    path = kc.export.to_tflite(model, tmp_path / "a.tflite", batch_size=1)
    assert "WHILE" not in devices.count_ops(path)
    assert_same_outputs(devices.run_on_micro(path, {"x": x}), predict_outputs(model, x), atol=1e-4)


@pytest.mark.parametrize("odds", [1.0, pytest.param(2.0, marks=slow)])
def test_conversion_preserves_widened_bounds(odds, own_ensemble, tmp_path):
    store = own_ensemble._prediction_layer.calibration
    store.set_parameters(store.get_parameters()._replace(widening_odds=odds, widening_share=0.1))
    path = kc.export.to_tflite(
        own_ensemble, tmp_path / "a.tflite", representative_data=X, outputs=["lower", "upper"]
    )
    assert kc.export.TFLiteModel(path).predict(X)["upper"].min() > 0.099


@slow
def test_calibration_data_accepts_per_step_dataset(tmp_path):
    x, y = make_blobs(4800, spread=2.0)
    x, y = x.reshape(-1, 4, 6), y.reshape(-1, 4)
    model = train_ensemble(
        x[:200], y[:200], backbone=lambda: build_sequential((4, 6), layers.Dense(8), name="x")
    )
    model.calibrate(x[200:400], y[200:400], coverage=0.98)
    weights, options = model.get_weights(), {"quantize": "int8", "representative_data": x}
    data = make_tf_dataset(x[400:800], y[400:800])
    path = kc.export.to_tflite(model, tmp_path / "a.tflite", calibration_data=data, **options)
    tflite_model = kc.export.TFLiteModel(path)
    assert (tflite_model.calibration.coverage, tflite_model.calibration.labelled_rows) == (
        0.98,
        1600,
    )
    sets = tflite_model.predict(x[800:])["conformal_set"]
    assert np.take_along_axis(sets, y[800:, :, None], -1).mean() > 0.965
    assert_same_weights(model.get_weights(), weights, atol=0)
    with pytest.raises(ValueError, match="calibrated with labels"):
        kc.export.to_tflite(model, path, calibration_data=x)


def test_calibrated_decisions_omit_the_bounds(calibrated_model, export_tflite):
    path = export_tflite(outputs=["prediction", "abstain"])
    assert devices.count_ops(path)["LOGISTIC"] == 0  # Interval SoftMax has two.
    x = make_blobs(200, seed=2)[0] * np.float32(np.geomspace(1, 8, 200))[:, None]
    actual, expected = (
        kc.export.TFLiteModel(path).predict(x),
        calibrated_model.predict(x, verbose=0),
    )
    for key in actual:
        np.testing.assert_array_equal(actual[key], expected[key])
