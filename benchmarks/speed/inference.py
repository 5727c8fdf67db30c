"""Every inference interface, against a plain ensemble of five in one model."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_credal as kc
from benchmarks.speed.models import (
    ModelFactory,
    build_application,
    build_classifier,
    build_credal_ensemble,
    build_mlp,
    build_plain_ensemble,
    build_pooled_cnn,
    make_blobs,
)
from benchmarks.speed.timing import Job, TableRows, format_overhead, format_speedup, measure_medians

ROW_COUNT = 20_000
DECISIONS = ["prediction", "abstain"]


def make_serving_job(path: Path, x: np.ndarray) -> Job:
    loaded = tf.saved_model.load(str(path))
    signature = loaded.signatures["serving_default"]
    (name,) = signature.structured_input_signature[1]
    request = {name: tf.constant(x)}
    # The signature does not keep its variables alive, so the job holds a reference to `loaded`.
    return lambda _loaded=loaded: signature(**request)


def _make_tflite_job(path: Path, x: np.ndarray) -> Job:
    """Returns only `invoke`, which excludes the Python overhead of reading each output."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    return interpreter.invoke


def _make_jobs(
    model: keras.Model, x: np.ndarray, batch_size: int, directory: Path, **options: list[str]
) -> dict[str, Job]:
    """Exports `model`, and returns one job for each interface."""
    serving_path = Path(tempfile.mkdtemp(dir=directory), "model")
    tflite_path = serving_path.with_suffix(".tflite")
    if hasattr(model, "calibrate"):
        serving_path = kc.export.to_serving(model, serving_path, **options)
        kc.export.to_tflite(model, tflite_path, representative_data=x[:8], **options)
    else:
        model.export(serving_path, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(serving_path))
        tflite_path.write_bytes(converter.convert())
    return {
        f"`predict`, {len(x):,} rows": partial(model.predict, x, batch_size, verbose=0, **options),
        "`model(x)`, 1 row": partial(model, x[:1]),
        "SavedModel, 1 row": make_serving_job(serving_path, x[:1]),
        f"SavedModel, {batch_size} rows": make_serving_job(serving_path, x[:batch_size]),
        "TFLite, 1 row": _make_tflite_job(tflite_path, x[:1]),
    }


def _compare_models(
    name: str,
    build_backbone: ModelFactory,
    num_classes: int,
    row_count: int,
    batch_size: int,
    member_counts: list[int],
) -> TableRows:
    arrays = make_blobs(row_count + 400, build_backbone().input_shape[1:], num_classes)
    (x, y), held_out = zip(*(np.split(array, [row_count]) for array in arrays), strict=True)
    train = slice(max(8 * batch_size, min(row_count, 5 * num_classes)))
    models = {"plain ensemble": build_plain_ensemble(build_backbone, num_classes)}
    for count in member_counts:
        model = build_credal_ensemble(build_backbone, num_classes, count)
        model.fit(x[train], y[train], batch_size, verbose=0)
        models[f"{count} member{'s' * (count > 1)}"] = model
    if 1 in member_counts:
        classifier = build_classifier(build_backbone, num_classes)
        classifier.fit(x[train], y[train], batch_size, verbose=0)
        models["`from_classifier`"] = kc.from_classifier(classifier, x[train], y[train], verbose=0)
        models["1 plain network"] = classifier  # The upper bound on a single network's speedup.
    with tempfile.TemporaryDirectory() as directory:
        jobs = [_make_jobs(model, x, batch_size, Path(directory)) for model in models.values()]
        labels = [*list(models)[1:], "1 member, decisions only"]
        jobs.append(
            _make_jobs(models["1 member"], x, batch_size, Path(directory), outputs=DECISIONS)
        )
        calibrated = build_credal_ensemble(build_backbone, num_classes, 1)
        calibrated.set_weights(models["1 member"].get_weights())
        calibrated.calibrate(*held_out, verbose=0)
        labels.append("1 member, calibrated, decisions only")
        jobs.append(_make_jobs(calibrated, x, batch_size, Path(directory), outputs=DECISIONS))
        for interface in jobs[0]:
            baseline_time, *times = measure_medians(
                *(model_jobs[interface] for model_jobs in jobs), min_repeats=3, min_seconds=1
            )
            for label, seconds in zip(labels, times, strict=True):
                workload = f"{name}, {label}: {interface}"
                yield format_speedup(workload, "plain ensemble of 5", seconds, baseline_time)
    if 5 in member_counts:
        model = models["5 members"]
        x, y = x[train.stop :], y[train.stop :]
        times = measure_medians(
            partial(model.calibrate, x, y, verbose=0),
            partial(model.predict, x, verbose=0),
            min_repeats=1,
        )
        workload = f"{name}, 5 members: `calibrate`, {len(x):,} rows"
        yield format_overhead(workload, "our `predict`", *times)


def measure_all(args: Namespace) -> TableRows:
    for input_dim, num_classes in [(64, 10), (384, 1000)]:
        name = f"heads, {input_dim} inputs, {num_classes:,} classes"
        build_backbone = partial(build_mlp, input_dim, 256)
        yield from _compare_models(name, build_backbone, num_classes, ROW_COUNT, 256, [5, 1])
    yield from _compare_models("CNN", build_pooled_cnn, 10, 4096, 256, [1])
    build_mobilenet = partial(build_application, "MobileNetV2", 96)
    yield from _compare_models("MobileNetV2, 96 x 96", build_mobilenet, 10, 128, 16, [1])
